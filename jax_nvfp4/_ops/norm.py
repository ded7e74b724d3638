"""`rms_norm` by itself, for activations that several operations read."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._base import checks, meshes
from jax_nvfp4._ops import projection
from jax_nvfp4._runtime.declaration import Access, Buffer, Launch
from jax_nvfp4._runtime.operation import Operation


@dataclasses.dataclass(frozen=True)
class _Spec:
    eps: float
    out_dtype: np.dtype


def _contract(
    spec: _Spec, x: Any, gain: Any = None, residual: Any = None, scale: Any = None
) -> list[jax.ShapeDtypeStruct]:
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"rms_norm: x has shape {x.shape}; its last axis must hold at least one feature")
    checks.floats("rms_norm: gain", gain, x.shape[-1:], "one per feature")
    checks.floats("rms_norm: scale", scale, (), "a scalar")
    return [projection.result_type("rms_norm", x.shape, spec.out_dtype, residual)]


def _reference(spec: _Spec, x: jax.Array, gain: Any = None, residual: Any = None, scale: Any = None) -> list[jax.Array]:
    total = projection.plus(projection.rms_norm(x, gain, spec.eps), residual)
    total = total if scale is None else total * scale.astype(np.float32)
    is_bfloat16 = spec.out_dtype == jnp.bfloat16  # XLA would skip that rounding before a product
    return [projection.round_normalized(total, spec.out_dtype) if is_bfloat16 else total.astype(spec.out_dtype)]


def _jvp(spec: _Spec, implementation: str | None, operands: dict, tangents: dict) -> tuple[list, list]:
    """The kernel gives the result, and XLA its tangent."""
    varied = {name: operands[name] for name in tangents}
    _, changes = jax.jvp(lambda varied: _reference(spec, **(operands | varied)), [varied], [tangents])
    return _RMS_NORM(spec, implementation, **operands), changes


_RMS_NORM: Operation = Operation(
    name="rms_norm",
    operands={
        "x": Buffer(Access.AWAITED, rows=True),
        "gain": Buffer(Access.EARLY),
        "residual": Buffer(Access.AWAITED, rows=True),
        "scale": Buffer(Access.EARLY),
    },
    options={"features": int, "eps": float},
    contract=_contract,
    reference=_reference,
    launch=lambda spec, x, **_: Launch({"features": x.shape[-1], "eps": spec.eps}),
    jvp=_jvp,
)


def before_product(x: jax.Array, gain: jax.Array, eps: float, implementation: str | None) -> jax.Array:
    """What a product with `norm=gain` multiplies by its weight, on one device."""
    return _RMS_NORM(_Spec(eps, projection.normalized_dtype(x.dtype)), implementation, x=x, gain=gain)[0]


def rms_norm(
    x: ArrayLike,
    gain: ArrayLike | None = None,
    *,
    eps: float = 1e-6,
    residual: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`(residual + x / sqrt(mean(x**2) + eps) * gain) * scale` over the last axis, in float32 and rounded once.

    With the CUDA kernel, a row's bits depend on that row alone. It is differentiable in every array.

    Args:
      x: bfloat16, float16 or float32 `[..., features]`.
      gain: `[features]`; by default ones.
      eps: what is added to the mean square.
      residual: an array of `x`'s shape and the result's dtype.
      scale: a scalar, such as a Gemma layer's; by default 1.
      out_dtype: one of those three types; by default `residual`'s, or else `x`'s.
      implementation: as in `matmul`.
    """
    x = checks.operand("rms_norm: x", x)
    given = checks.operands("rms_norm", gain=gain, residual=residual, scale=scale)
    out_dtype = projection.result_dtype("rms_norm", out_dtype, x, given.get("residual"))
    spec = _Spec(checks.positive("rms_norm: eps", eps), out_dtype)
    _contract(spec, x, **given)

    def on_device(**operands: jax.Array) -> jax.Array:
        return _RMS_NORM(spec, implementation, **operands)[0]

    if (mesh := meshes.explicit("rms_norm", x, given)) is None:
        return on_device(x=x, **given)
    whole_rows = meshes.spec(*meshes.axes(x)[:-1])
    return meshes.per_shard(
        mesh,
        on_device,
        whole_rows,
        x=meshes.Placed(x, whole_rows),
        gain=meshes.Placed(given.get("gain"), meshes.spec()),
        residual=meshes.Placed(given.get("residual"), whole_rows),
        scale=meshes.Placed(given.get("scale"), meshes.spec()),
    )
