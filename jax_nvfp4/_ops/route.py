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
    shared: int


def _contract(spec: _Spec, logits: Any) -> list[jax.ShapeDtypeStruct]:
    checks.dtype("route: logits", logits.dtype, checks.FLOATS)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(f"route: logits has shape {logits.shape}; its last axis must hold at least one expert")
    if not 0 <= spec.shared <= logits.shape[-1]:
        raise ValueError(
            f"route: shared is {spec.shared}; it must be from 0 to {logits.shape[-1]}, the number of logits"
        )
    experts = logits.shape[-1] - spec.shared
    if not min(1, experts) <= spec.top_k <= experts:
        raise ValueError(
            f"route: k is {spec.top_k}; it must be from {min(1, experts)} to {experts}, the number of routed experts"
        )
    shape = (*logits.shape[:-1], spec.top_k + spec.shared)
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


def _routed_and_shared(spec: _Spec, array: jax.Array) -> list[jax.Array]:
    return jnp.split(array, [array.shape[-1] - spec.shared], axis=-1)


def _reference(spec: _Spec, logits: jax.Array) -> list[jax.Array]:
    routed, shared = _routed_and_shared(spec, logits)
    ids = [routed.shape[-1] + jax.lax.broadcasted_iota(jnp.int32, shared.shape, shared.ndim - 1)]
    gates = [jax.nn.sigmoid(shared.astype(jnp.float32))]
    if spec.top_k:
        best = jnp.argsort(-_ranks(routed), axis=-1, stable=True)[..., : spec.top_k].astype(jnp.int32)
        routed = routed.astype(jnp.float32)
        ids.insert(0, best)
        gates.insert(
            0, jax.nn.softmax(_chosen(routed, best)) if spec.normalize else _chosen(jax.nn.softmax(routed), best)
        )
    return [jnp.concatenate(parts, axis=-1) if spec.shared else parts[0] for parts in (ids, gates)]


def _jvp(spec: _Spec, implementation: str | None, operands: dict, tangents: dict) -> tuple[list, list]:
    """A gate changes by itself times (its logit's change, less the mean change under the softmax that it is from).

    A sigmoid is the softmax of its logit and a zero.
    """
    ids, gates = _ROUTE(spec, implementation, **operands)
    change = tangents["logits"].astype(jnp.float32)
    own = _chosen(change, ids)
    weighted, shared_means = _routed_and_shared(spec, gates * own)
    if spec.top_k and not spec.normalize:
        routed, routed_change = (_routed_and_shared(spec, array)[0] for array in (operands["logits"], change))
        weighted = jax.nn.softmax(routed.astype(jnp.float32)) * routed_change
    means = weighted.sum(axis=-1, keepdims=True)
    if spec.shared:
        means = jnp.concatenate([jnp.repeat(means, spec.top_k, axis=-1), shared_means], axis=-1)
    return [ids, gates], [None, gates * (own - means)]


def _launch(spec: _Spec, logits: Any) -> Launch:
    return Launch({"experts": logits.shape[-1] - spec.shared, **dataclasses.asdict(spec)})


_ROUTE: Operation = Operation(
    name="route",
    operands={"logits": Buffer(Access.AWAITED, rows=True)},
    results=("ids", "gates"),
    options={"experts": int, "top_k": int, "normalize": bool, "shared": int},
    contract=_contract,
    reference=_reference,
    launch=_launch,
    jvp=_jvp,
)


def _static(name: str, count: int) -> int:
    try:
        return operator.index(count)
    except TypeError:
        raise TypeError(
            f"route: {name} is {count!r}; it must be a Python integer, so under jit make it a static argument"
        ) from None


def route(
    logits: ArrayLike, k: int, *, normalize: bool = True, shared: int = 0, implementation: str | None = None
) -> tuple[jax.Array, jax.Array]:
    """Chooses each token's `k` experts, and weighs them. The gates are differentiable in the logits.

    With the CUDA kernel, a token's bits depend on its own logits alone.

    Args:
      logits: bfloat16, float16 or float32 `[..., E + shared]`.
      k: how many experts a token takes, from 1 to E.
      normalize: whether the gates are the softmax over the chosen experts, or their share of the softmax over all.
      shared: how many logits follow the E, for experts that every token takes. Their ids, from E on, come after the
        `k` chosen, and their gates are the sigmoids of their logits. If all experts are shared, `k` is 0.
      implementation: as in `matmul`.

    Returns:
      int32 ids `[..., k + shared]`, by falling logit, with ties to the lower index; and float32 gates of that shape. A
      token's ids are always distinct and in range. A NaN logit ranks first, and makes its token's `k` gates NaN.
    """
    logits = checks.operand("route: logits", logits)
    spec = _Spec(_static("k", k), bool(normalize), _static("shared", shared))
    _contract(spec, logits)

    def on_device(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
        ids, gates = _ROUTE(spec, implementation, logits=logits)
        return ids, gates

    if (mesh := meshes.explicit("route", logits)) is None:
        return on_device(logits)
    whole_rows = meshes.spec(*meshes.axes(logits)[:-1])
    return meshes.per_shard(mesh, on_device, whole_rows, logits=meshes.Placed(logits, whole_rows))
