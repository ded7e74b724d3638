"""`gated_delta_rule`: all of a gated delta layer between its input projections and its output projection."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4 import _delta_state
from jax_nvfp4._base import checks, meshes
from jax_nvfp4._delta_state import HEAD_DIM, TAPS, DeltaState
from jax_nvfp4._ops.delta_backward import backward
from jax_nvfp4._ops.delta_reference import WEIGHTS, Spec, reference, stored_states, widths
from jax_nvfp4._runtime.declaration import Access, Buffer, Launch
from jax_nvfp4._runtime.operation import Operation
from jax_nvfp4._runtime.pullback import KEPT, Pullback

_NAME = "gated_delta_rule"


def _contract(spec: Spec, qkv: Any, state: DeltaState, **operands: Any) -> list[jax.ShapeDtypeStruct]:
    _delta_state.check_leaves(_NAME, state)
    rows, features = qkv.shape[:2], widths(state)
    for name, shape, meaning in (
        ("conv", (features["qkv"], TAPS), "four taps for each feature of qkv"),
        ("a_log", (features["a"],), "one per value head"),
        ("dt_bias", (features["a"],), "one per value head"),
        ("norm", (HEAD_DIM,), "one per feature of a head"),
    ):
        checks.floats(f"{_NAME}: {name}", operands[name], shape, meaning)
    for name, shape, meaning in (
        ("slots", rows[:1], "one per sequence"),
        ("starts", rows[:1], "the position of each sequence's first token here"),
        ("lengths", rows[:1], "one per sequence"),
        ("save_slots", rows, "one per token"),
    ):
        checks.floats(f"{_NAME}: {name}", operands.get(name), shape, meaning, [jnp.int32])
    pools = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in (state.recurrent, state.conv)]
    return [jax.ShapeDtypeStruct((*rows, features["z"]), spec.out_dtype), *pools]


def _launch(spec: Spec, qkv: Any, state: DeltaState, **_: Any) -> Launch:
    key_heads, value_heads = _delta_state.heads(state)
    options = {"key_heads": key_heads, "value_heads": value_heads, "tiled_heads": spec.tiled_heads, "eps": spec.eps}
    (sequences, tokens), channels = qkv.shape[:2], state.conv.shape[2]
    if isinstance(tokens, int) and tokens <= 1:
        return Launch(options)
    shapes = {  # what the three kernels hand each other, as `cc/delta/delta.h` describes it
        "mixed": (sequences, tokens, channels),
        "gates": (sequences, tokens, value_heads, 4),
        "carried": (sequences, TAPS - 1, channels),
    }
    return Launch(options, {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()})


def _jvp(spec: Spec, implementation: str | None, operands: dict, tangents: dict) -> tuple[list, list]:
    if "save_slots" in operands:
        raise TypeError(
            f"{_NAME} has no derivative with save_slots; leave it out, and end a call where you need the state"
        )
    results = _DELTA(spec, implementation, **operands)
    changes, kept = dict(tangents), dict(operands)
    if state := changes.pop("state", None):
        changes |= {"recurrent": state.recurrent, "history": state.conv}
    pool = kept.pop("state")  # to keep all of it, XLA would have to copy it before the kernels overwrite it
    stored = stored_states(pool, operands["slots"])
    return results, _PULLBACK((spec, pool.conv.shape[0]), changes, results, stored=stored, **kept)


_DELTA: Operation = Operation(
    name=_NAME,
    operands={
        # Where one of these is absent, its features follow those of the one before it, in the same array.
        **dict.fromkeys(("qkv", "z", "a", "b"), Buffer(Access.AWAITED)),
        "state": {
            "recurrent": Buffer(Access.UPDATED, result="recurrent_out", bulky=True),
            "history": Buffer(Access.UPDATED, result="history_out", bulky=True),
        },
        **dict.fromkeys(("slots", "starts", "lengths", "save_slots"), Buffer(Access.EARLY)),
        **dict.fromkeys(("conv", "a_log", "dt_bias", "norm"), Buffer(Access.EARLY)),
    },
    results=("out", "recurrent_out", "history_out"),
    options={"key_heads": int, "value_heads": int, "tiled_heads": bool, "eps": float},
    scratch=("mixed", "gates", "carried"),
    contract=_contract,
    reference=reference,
    launch=_launch,
    jvp=_jvp,
)

_PULLBACK = Pullback(
    name=_NAME,
    inputs=("qkv", "z", "a", "b", *WEIGHTS, "recurrent", "history"),
    outputs=_DELTA.results,
    kept={
        **dict.fromkeys(("qkv", "z", "a", "b", *WEIGHTS, "slots", "starts", "lengths"), KEPT),
        "stored": {"recurrent": KEPT, "history": KEPT},
    },
    backward=backward,
)


def _projections(x: Any, state: DeltaState) -> dict[str, jax.Array]:
    """The arrays of `x`, each under the name of the first projection in it."""
    named = {f"x[{i}]": part for i, part in enumerate(x)} if isinstance(x, tuple | list) else {"x": x}
    arrays = [checks.operand(f"{_NAME}: {name}", part) for name, part in named.items()]
    for name, array in zip(named, arrays, strict=True):
        checks.dtype(f"{_NAME}: {name}", array.dtype, checks.FLOATS)
        if array.ndim != 3 or array.shape[:2] != arrays[0].shape[:2]:
            raise ValueError(
                f"{_NAME}: {name} has shape {array.shape}; every array of x must be [sequences, tokens, features], "
                "with the same sequences and tokens"
            )
    features, given = widths(state), [array.shape[2] for array in arrays]
    name_at = dict(zip(itertools.accumulate(features.values(), initial=0), features, strict=False))
    *offsets, total = itertools.accumulate(given, initial=0)
    if total != sum(features.values()) or 0 in given or not set(offsets) <= set(name_at):
        key_heads, value_heads = _delta_state.heads(state)
        raise ValueError(
            f"{_NAME}: x has {given} features, but the state has {key_heads} key heads and {value_heads} value heads; "
            f"qkv, z, a and b must have {list(features.values())}, in that order, apart or joined to their neighbours"
        )
    return {name_at[offset]: array for offset, array in zip(offsets, arrays, strict=True)}


def _on_mesh(
    mesh: meshes.AnyMesh, spec: Spec, implementation: str | None, state: DeltaState, **operands: jax.Array
) -> list[jax.Array]:
    """Every copy of the pool must get every sequence, so each device does the whole call."""
    for name, leaf in (("recurrent", state.recurrent), ("conv", state.conv)):
        if any(meshes.axes(leaf)):
            raise ValueError(
                f"{_NAME}: state.{name} is {jax.typeof(leaf)}; it must be whole on each device. To give each device "
                "heads or slots of its own, call this inside jax.shard_map"
            )
    return meshes.per_shard(
        mesh,
        functools.partial(_DELTA, spec, implementation),
        meshes.spec(),
        state=meshes.Placed(state, meshes.spec(), bulky=True),
        **{name: meshes.Placed(array, meshes.spec()) for name, array in operands.items()},
    )


def gated_delta_rule(
    x: ArrayLike | Sequence[ArrayLike],
    state: DeltaState,
    slots: ArrayLike,
    starts: ArrayLike,
    *,
    conv: ArrayLike,
    a_log: ArrayLike,
    dt_bias: ArrayLike,
    norm: ArrayLike,
    eps: float = 1e-6,
    tiled_heads: bool = False,
    lengths: ArrayLike | None = None,
    save_slots: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> tuple[jax.Array, DeltaState]:
    """A gated delta layer between its projections: the causal convolution, the recurrence and the gated RMSNorm.

    Each of B rows continues a sequence of its own by up to S tokens. All is float32, and only the result is rounded.
    With the CUDA kernels, a token's bits depend on its sequence alone: not on the batch, nor on where calls cut it.
    It has gradients in every float array, the pool included, unless `save_slots` is given.

    Args:
      x: the projections `(qkv, z, a, b)`, each `[B, S, features]` of bfloat16, float16 or float32. `qkv` has all the
        Q heads, then K's, then V's, of 128 each; `z` has 128 per value head, and `a` and `b` one. Neighbours may
        be joined, as one `matmul` gives them: `(qkvz, ab)`, or a single array.
      state: the pool, whose shape gives the numbers of heads.
      slots: integers `[B]`: where each row's state is. A row whose slot is not in the pool gets NaN and stores nothing.
        If a row stores to a slot that another row reads or stores to, the results are undefined.
      starts: integers `[B]`: the position of each row's first token, which is how many tokens its state has seen. At
        0 the row starts from zeros, whatever its slot holds. A negative one makes the whole row padding.
      conv: `[qkv's features, 4]`: the convolution's taps, of which the last is the token's own.
      a_log, dt_bias: `[value_heads]`. A state decays by `exp(-exp(a_log) * softplus(a + dt_bias))`.
      norm: gains `[128]`, for RMSNorm of each head's result.
      eps: what that norm adds to the mean square.
      tiled_heads: value head `h` takes key head `h % key_heads`, as in GGUF files. By default, neighbours share one.
      lengths: integers `[B]`: a row's tokens from this one on are padding, which gives zeros and touches no state.
      save_slots: integers `[B, S]`: the slot that gets the state after each token, or a negative number for none. A
        slot may be named once, and a token whose slot is past the pool gets NaN. By default, each row's last token
        stores to `slots`.
      out_dtype: bfloat16, float16 or float32; by default `qkv`'s.
      implementation: as in `matmul`.

    Returns:
      `[B, S, 128 * value_heads]`, for the output projection; and the updated pool.
    """
    state = _delta_state.operand(_NAME, state)
    operands = _projections(x, state)
    for name, value in (("conv", conv), ("a_log", a_log), ("dt_bias", dt_bias), ("norm", norm)):
        operands[name] = checks.operand(f"{_NAME}: {name}", value)
    for name, value in (("slots", slots), ("starts", starts)):
        operands[name] = checks.int32_indices(f"{_NAME}: {name}", value)
    for name, optional in (("lengths", lengths), ("save_slots", save_slots)):
        if optional is not None:
            operands[name] = checks.int32_indices(f"{_NAME}: {name}", optional)
    if not isinstance(tiled_heads, bool):
        raise TypeError(f"{_NAME}: tiled_heads is {tiled_heads!r}; it must be True or False")
    out_dtype = operands["qkv"].dtype if out_dtype is None else out_dtype
    spec = Spec(
        checks.positive(f"{_NAME}: eps", eps),
        tiled_heads,
        checks.dtype(f"{_NAME}: out_dtype", out_dtype, checks.FLOATS),
    )
    _contract(spec, state=state, **operands)

    if (mesh := meshes.explicit(_NAME, operands, state)) is not None:
        out, *pools = _on_mesh(mesh, spec, implementation, state, **operands)
    else:
        out, *pools = _DELTA(spec, implementation, state=state, **operands)
    return out, DeltaState(*pools)
