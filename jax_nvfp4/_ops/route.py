"""`route`: each token's experts and their gates, from a router's logits."""

import dataclasses
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_nvfp4._base import checks, meshes
from jax_nvfp4._runtime.declaration import Access, Buffer, Launch
from jax_nvfp4._runtime.operation import Operation


@dataclasses.dataclass(frozen=True)
class _Spec:
    top_k: int
    normalize: bool


def _contract(spec: _Spec, logits: Any) -> list[jax.ShapeDtypeStruct]:
    checks.dtype("route: logits", logits.dtype, checks.FLOATS)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"route: logits has shape {logits.shape}; its last axis must hold at least one expert")
    if not 1 <= spec.top_k <= logits.shape[-1]:
        raise ValueError(f"route: k is {spec.top_k}; it must be from 1 to {logits.shape[-1]}, the number of experts")
    shape = (*logits.shape[:-1], spec.top_k)
    return [jax.ShapeDtypeStruct(shape, jnp.int32), jax.ShapeDtypeStruct(shape, jnp.float32)]


def _ranks(logits: jax.Array) -> jax.Array:
    """Integers in the order of the logits, with both zeros equal and every NaN above infinity.

    They come from the bits, since XLA may compare a subnormal number as zero.
    """
    signed = np.dtype(f"int{8 * logits.dtype.itemsize}")
    infinity = int(np.array(np.inf, logits.dtype).view(signed))
    bits = jax.lax.bitcast_convert_type(logits, signed).astype(jnp.int32)
    magnitude = bits & np.iinfo(signed).max
    return jnp.where(magnitude > infinity, infinity + 1, jnp.where(bits < 0, -magnitude, magnitude))


def _chosen(values: jax.Array, ids: jax.Array) -> jax.Array:
    return jnp.take_along_axis(values, ids, axis=-1, mode="promise_in_bounds")


def _reference(spec: _Spec, logits: jax.Array) -> list[jax.Array]:
    ids = jnp.argsort(-_ranks(logits), axis=-1, stable=True)[..., : spec.top_k].astype(jnp.int32)
    logits = logits.astype(jnp.float32)
    return [ids, jax.nn.softmax(_chosen(logits, ids)) if spec.normalize else _chosen(jax.nn.softmax(logits), ids)]


def _jvp(spec: _Spec, implementation: str | None, operands: dict, tangents: dict) -> tuple[list, list]:
    """A gate changes by itself times (its logit's change, less the mean change under the softmax that it is from)."""
    ids, gates = _ROUTE(spec, implementation, **operands)
    change = tangents["logits"].astype(jnp.float32)
    own = _chosen(change, ids)
    weighted = gates * own if spec.normalize else jax.nn.softmax(operands["logits"].astype(jnp.float32)) * change
    return [ids, gates], [None, gates * (own - weighted.sum(axis=-1, keepdims=True))]


def _launch(spec: _Spec, logits: Any) -> Launch:
    return Launch({"experts": logits.shape[-1], "top_k": spec.top_k, "normalize": spec.normalize})


_ROUTE: Operation = Operation(
    name="route",
    operands={"logits": Buffer(Access.AWAITED, rows=True)},
    results=("ids", "gates"),
    options={"experts": int, "top_k": int, "normalize": bool},
    contract=_contract,
    reference=_reference,
    launch=_launch,
    jvp=_jvp,
)


def route(
    logits: ArrayLike, k: int, *, normalize: bool = True, implementation: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """Chooses each token's `k` experts, and weighs them. The gates are differentiable in the logits.

    With the CUDA kernel, a token's bits depend on its own logits alone.

    Args:
      logits: bfloat16, float16 or float32 `[..., E]`.
      k: how many experts a token takes, from 1 to E.
      normalize: whether the gates are the softmax over the chosen experts, or their share of the softmax over all.
      implementation: as in `matmul`.

    Returns:
      int32 ids `[..., k]`, by falling logit, with ties to the lower index; and float32 gates `[..., k]`. A token's ids
      are always distinct and in range. A NaN logit ranks first, and makes all of its token's gates NaN.
    """
    logits = checks.operand("route: logits", logits)
    try:
        top_k = operator.index(k)
    except TypeError:
        raise TypeError(
            f"route: k is {k!r}; it must be a Python integer, so under jit make it a static argument"
        ) from None
    spec = _Spec(top_k, bool(normalize))
    _contract(spec, logits)

    def on_device(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        ids, gates = _ROUTE(spec, implementation, logits=logits)
        return ids, gates

    if (mesh := meshes.explicit("route", logits)) is None:
        return on_device(logits)
    whole_rows = meshes.spec(*meshes.axes(logits)[:-1])
    return meshes.per_shard(mesh, on_device, whole_rows, logits=meshes.Placed(logits, whole_rows))
