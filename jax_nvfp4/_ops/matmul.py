"""`matmul`: activations times a packed weight."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4 import _checks as checks
from jax_nvfp4._custom_call import Launch
from jax_nvfp4._ops.projection import Projection, plus, smoothed
from jax_nvfp4._primitive import Operation, result_like
from jax_nvfp4._weight import QuantizedWeight, matrix_shape


@dataclasses.dataclass(frozen=True)
class _Spec:
    projection: Projection
    out_dtype: np.dtype
    swiglu: bool


def _contract(
    spec: _Spec,
    x: ShapedArray,
    packed: ShapedArray,
    scale: ShapedArray,
    bias: ShapedArray | None = None,
    norm: ShapedArray | None = None,
    residual: ShapedArray | None = None,
) -> list[ShapedArray]:
    spec.projection.check_inputs("matmul", x, norm, bias)
    spec.projection.check_leaves("matmul", packed, scale)
    n = spec.projection.n
    if spec.swiglu and n % 2:
        raise ValueError(f"matmul: swiglu pairs the outputs, but the weight has {n}; make it with interleave(gate, up)")
    if spec.swiglu and residual is not None:
        raise ValueError("matmul: swiglu and residual were both given; use one, and do the other in plain JAX")
    shape = (*x.shape[:-1], n // 2 if spec.swiglu else n)
    checks.floats("matmul: residual", residual, shape, "that of the result")
    if residual is not None and residual.dtype != spec.out_dtype:
        raise TypeError(f"matmul: residual is {residual.dtype.name}; it must be {spec.out_dtype.name}, as out_dtype is")
    return [result_like(x, shape, spec.out_dtype)]


def _reference(
    spec: _Spec, bias: jax.Array | None = None, residual: jax.Array | None = None, **inputs: jax.Array
) -> list[jax.Array]:
    total = plus(plus(spec.projection.reference(**inputs), bias), residual)
    if spec.swiglu:
        total = jax.nn.silu(total[..., 0::2]) * total[..., 1::2]
    return [total.astype(spec.out_dtype)]


def _launch(spec: _Spec, x: ShapedArray, norm: ShapedArray | None = None, **_: Any) -> Launch:
    launch = spec.projection.launch(x, norm)
    return dataclasses.replace(launch, fields={**launch.fields, "swiglu": spec.swiglu})


_MATMUL = Operation("matmul", _contract, _reference, _launch, rows=frozenset({"x", "residual"}))


def matmul(
    x: ArrayLike,
    w: QuantizedWeight,
    *,
    bias: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    norm: ArrayLike | None = None,
    eps: float = 1e-6,
    swiglu: bool = False,
    residual: ArrayLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x @ dequantize(w) + bias`, summed in float32 and rounded once.

    With the CUDA kernels, a row's bits do not depend on the other rows or on their number.

    Args:
      x: bfloat16, float16 or float32 `[..., K]`.
      w: a weight of shape `(K, N)`.
      bias: bfloat16, float16 or float32 `[N]`.
      out_dtype: one of those three types; by default `residual`'s, or else `x`'s.
      norm: gains `[K]`. `x` first goes through RMSNorm in float32, and is rounded to bfloat16, or to float16 if it
        was that.
      eps: what that norm adds to the mean square.
      swiglu: outputs `2i` and `2i + 1` become `silu(first) * second`. `interleave(gate, up)` makes such a weight.
      residual: `[..., N]`, added before the rounding.
      implementation: `"cuda"`, `"xla"` for the plain JAX reference, or `None` for the kernels on an NVIDIA GPU
        and the reference elsewhere. `JAX_NVFP4_IMPLEMENTATION` sets the default.

    Returns:
      `[..., N]`, or `[..., N/2]` with `swiglu`.
    """
    k, n = matrix_shape("matmul", w)
    x = jnp.asarray(x)
    if out_dtype is None:
        out_dtype = (x if residual is None else jnp.asarray(residual)).dtype
    x, norm = smoothed("matmul", x, norm, w)
    out_dtype = checks.dtype("matmul: out_dtype", out_dtype, checks.FLOATS)
    if w.format == "f32":
        if implementation == "cuda":
            raise ValueError("matmul: format 'f32' has no kernel; leave implementation out, or quantize the weight")
        implementation = implementation or "xla"
    spec = _Spec(Projection(w.format, k, n, checks.positive("matmul: eps", eps)), out_dtype, bool(swiglu))
    return _MATMUL(
        spec, implementation, x=x, packed=w._packed, scale=w._scale, bias=bias, norm=norm, residual=residual
    )[0]
