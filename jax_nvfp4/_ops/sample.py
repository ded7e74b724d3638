"""`sample`: each row's next token, from its logits, its settings, its seed and its position."""

import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_nvfp4._base import checks, meshes
from jax_nvfp4._ops.sample_reference import IN_RANGE, MOST_TOKENS, reference
from jax_nvfp4._runtime.declaration import Access, Buffer, Launch
from jax_nvfp4._runtime.operation import Operation

PerRow = ArrayLike | Sequence[Any]

_RULES = {
    "temperature": "it must be 0, or from 1e-30 to 1e30",
    "top_k": "it must be at least 1, or 0 or None to keep every token",
    "top_p": "it must be from 0 to 1",
    "min_p": "it must be from 0 to 1",
}
_OFF = {"top_k": 0, "top_p": 1, "min_p": 0}


def _contract(spec: None, logits: Any, **per_row: Any) -> list[jax.ShapeDtypeStruct]:
    """`sample` itself gives the other operands their shapes and dtypes."""
    checks.dtype("sample: logits", logits.dtype, checks.FLOATS)
    if logits.ndim and jax.export.is_symbolic_dim(logits.shape[-1]):
        raise ValueError(f"sample: logits has shape {logits.shape}; its last axis must be a number, not a symbol")
    if logits.ndim == 0 or not 1 <= logits.shape[-1] <= MOST_TOKENS:
        raise ValueError(f"sample: logits has shape {logits.shape}; its last axis must hold 1 to {MOST_TOKENS} tokens")
    return [jax.ShapeDtypeStruct(logits.shape[:-1], jnp.int32)]


_SAMPLE: Operation = Operation(
    name="sample",
    operands=dict.fromkeys(["logits", "seeds", "positions", *IN_RANGE], Buffer(Access.AWAITED, rows=True)),
    results=("tokens",),
    options={"length": int},
    contract=_contract,
    reference=reference,
    launch=lambda spec, logits, **per_row: Launch({"length": logits.shape[-1]}),
    jvp=lambda spec, implementation, operands, tangents: (_SAMPLE(spec, implementation, **operands), [None]),
)


def _integers(name: str, value: Any) -> checks.Array:
    data = checks.array(f"sample: {name}", value)
    if not jnp.issubdtype(data.dtype, jnp.integer):
        raise TypeError(f"sample: {name} is {data.dtype}; it must be an integer type")
    return data


def _python_seeds(seeds: Any) -> Any:
    """Python's integers as uint64, since NumPy would make floats or objects of some. Anything else stays as it is."""
    leaves = jax.tree.leaves(seeds)
    if not all(isinstance(leaf, numbers.Integral) and not isinstance(leaf, bool) for leaf in leaves):
        return seeds
    for leaf in leaves:
        if not 0 <= int(leaf) < 2**64:
            raise ValueError(f"sample: seeds has {leaf}; a seed must be from 0 to 2**64 - 1")
    return jax.tree.map(np.uint64, seeds)


def _seed_words(seeds: Any, rows: tuple[int, ...]) -> checks.Array:
    """uint32 `[..., 2]`: each seed's low word, and then its high word."""
    data = _integers("seeds", _python_seeds(seeds))
    if data.ndim > len(rows):
        if data.dtype != np.uint32 or data.shape[len(rows) :] != (2,):
            raise ValueError(
                f"sample: seeds is {data.dtype} {data.shape}; it must be integers that broadcast to the rows, {rows}, "
                f"or uint32 {(*rows, 2)}, with each seed's low and high word"
            )
        return data
    if jnp.issubdtype(data.dtype, jnp.signedinteger):
        checks.values("sample: seeds", data, lambda seed: seed < 0, "is negative", "a seed must be from 0 to 2**64 - 1")
    xp: Any = jnp if isinstance(data, jax.Array) else np
    high = data >> 32 if data.dtype.itemsize == 8 else xp.zeros_like(data)
    return xp.stack([data.astype(np.uint32), high.astype(np.uint32)], axis=-1)


def _positions(positions: Any) -> checks.Array:
    data = _integers("positions", positions)
    if not np.can_cast(data.dtype, np.int32):
        checks.values("sample: positions", data, lambda at: at >= np.uint32(2**31), "is too large", "it must fit int32")
        if jnp.issubdtype(data.dtype, jnp.signedinteger):
            checks.values("sample: positions", data, lambda at: at < -(2**31), "is too small", "it must fit int32")
    return data.astype(np.int32)


def _setting(name: str, value: Any) -> checks.Array | None:
    """A setting in the kernel's dtype, or `None` for a filter that is known to be off in every row."""
    what = f"sample: {name}"
    given = checks.array(what, value)
    if name != "top_k" and jnp.issubdtype(given.dtype, jnp.integer):
        given = given.astype(np.float32)  # such as `temperature=0`
    data = checks.int32_indices(what, given) if name == "top_k" else checks.real(what, given)
    if isinstance(given, jax.core.Tracer):
        return data
    given = np.asarray(given)
    bad = ~IN_RANGE[name](given if name == "top_k" else data)
    if name == "temperature":
        bad |= (data == 0) & (given != 0)  # it would turn greedy by underflow
    if bad.any():
        checks.values(what, bad, np.asarray, f"is {given[bad][0]}", _RULES[name])
    return None if name in _OFF and given.ndim == 0 and given == _OFF[name] else data


def _broadcast(name: str, data: checks.Array, rows: tuple[int, ...], *trailing: int) -> jax.Array:
    shape = data.shape[: data.ndim - len(trailing)]
    if len(shape) > len(rows) or any(own not in (1, size) for own, size in zip(shape[::-1], rows[::-1], strict=False)):
        raise ValueError(f"sample: the shape of {name} is {shape}; it must broadcast to the rows of logits, {rows}")
    return jnp.broadcast_to(data, (*rows, *trailing))


def sample(
    logits: ArrayLike,
    seeds: PerRow,
    positions: PerRow,
    *,
    temperature: PerRow = 1.0,
    top_k: PerRow | None = None,
    top_p: PerRow = 1.0,
    min_p: PerRow = 0.0,
    implementation: str | None = None,
) -> jax.Array:
    """Draws a token for each row. The draw depends on that row's logits, settings, seed and position alone.

    Every argument after `logits` broadcasts to the rows, `[...]`, and may be traced. The settings apply in the order
    below. Each filter keeps the tokens that tie with the last one that it keeps, and a logit of `-inf` is never drawn.

    Args:
      logits: bfloat16, float16 or float32 `[..., V]`, with V up to 2**20.
      seeds: integers from 0 to 2**64 - 1. With as many axes as `logits` it is instead uint32 `[..., 2]`, each seed's
        low and high word, which is how 64 bits pass through `jit`. A key of `jax.random` is no seed.
      positions: int32 of any sign, such as the token's place in its sequence. Rows with the same seed and position get
        the same random numbers, and any others get independent ones.
      temperature: divides the logits, and is from 1e-30 to 1e30. Or 0, for the largest logit, with ties to the lower
        index.
      top_k: keeps the `top_k` largest logits. `None` or 0 keeps all.
      top_p: of those, keeps the fewest whose share of their probability reaches `top_p`, and at least one.
      min_p: of those, keeps the ones whose probability is at least `min_p` times the largest.
      implementation: as in `matmul`.

    Returns:
      int32 `[...]`. A row gets -1 if its logits have a NaN, `+inf` or nothing finite, or if a traced setting is out of
      range. A concrete one is an error.
    """
    logits = checks.operand("sample: logits", logits)
    rows = _contract(None, logits)[0].shape
    given = {"temperature": temperature, "top_k": 0 if top_k is None else top_k, "top_p": top_p, "min_p": min_p}
    per_row = {"positions": _positions(positions)} | {name: _setting(name, value) for name, value in given.items()}
    operands = {name: _broadcast(name, data, rows) for name, data in per_row.items() if data is not None}
    operands |= {"logits": logits, "seeds": _broadcast("seeds", _seed_words(seeds, rows), rows, 2)}

    def on_device(**operands: jax.Array) -> jax.Array:
        return _SAMPLE(None, implementation, **operands)[0]

    if (mesh := meshes.explicit("sample", logits, operands)) is None:
        return on_device(**operands)
    whole_rows = meshes.spec(*meshes.axes(logits)[:-1])
    placed = {name: meshes.Placed(array, whole_rows) for name, array in operands.items()}
    return meshes.per_shard(mesh, on_device, whole_rows, **placed)
