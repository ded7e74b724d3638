"""What `matmul`, `fused_qkv` and `expert_matmul` share: activations, perhaps normalized, times a packed weight."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._base import checks, extension
from jax_nvfp4._runtime.declaration import Access, Buffer, Launch
from jax_nvfp4._weight.decode import unscaled_rows
from jax_nvfp4._weight.weight import (
    QuantizedWeight,
    check_one_piece,
    frozen,
    global_scale,
    pre_quant_scale,
    with_pre_quant_scale,
)

OPTIONS: dict[str, type] = {"format": str, "k": int, "norm_eps": float, "norm_features": int}
SCRATCH = ("normalized", "terms")


def weight_buffers(prefix: str = "") -> dict[str, Buffer]:
    """Declares an operand that is a weight without a `pre_quant_scale`."""
    return {
        f"{prefix}packed": Buffer(Access.EARLY, bulky=True, frozen=True),
        f"{prefix}scale": Buffer(Access.EARLY, frozen=True),
    }


def inverse_rms(x: jax.Array, eps: float) -> jax.Array:
    x = x.astype(jnp.float32)
    return jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def rms_norm(x: jax.Array, gain: jax.Array | None, eps: float) -> jax.Array:
    """Over the last axis, in float32."""
    normalized = x.astype(jnp.float32) * inverse_rms(x, eps)
    return normalized if gain is None else normalized * jnp.broadcast_to(gain.astype(jnp.float32), x.shape)


def normalized_dtype(dtype: Any) -> np.dtype:
    return np.dtype(jnp.float16 if dtype == jnp.float16 else jnp.bfloat16)


def round_normalized(normalized: jax.Array, x_dtype: Any) -> jax.Array:
    """The kernels' rounding after the norm, which XLA may not skip."""
    narrow = jnp.finfo(normalized_dtype(x_dtype))
    return jax.lax.reduce_precision(normalized, 8, narrow.nmant).astype(narrow.dtype)


def check_activations(caller: str, x: Any, weight_shape: tuple[int, ...]) -> None:
    checks.dtype(f"{caller}: x", x.dtype, checks.FLOATS)
    k = weight_shape[-2]
    if x.ndim == 0 or x.shape[-1] != k:
        found = f"has {x.shape[-1]} features" if x.ndim else "is a scalar"
        raise ValueError(
            f"{caller}: x {found} but the weight takes {k} (weight shape {weight_shape}, inputs by outputs)"
        )


def check_inputs(caller: str, x: Any, norm: Any, bias: Any, addend: Any, k: int, n: int) -> None:
    check_activations(caller, x, (k, n))
    checks.floats(f"{caller}: norm", norm, (k,), "one per input")
    checks.floats(f"{caller}: bias", bias, (n,), "one per output")
    checks.floats(f"{caller}: addend", addend, (*x.shape[:-1], n), "one per row of x and output")


def result_dtype(caller: str, out_dtype: Any, x: jax.Array, residual: jax.Array | None) -> np.dtype:
    """The argument `out_dtype`, which is by default `residual`'s, or else `x`'s."""
    default = checks.dtype(f"{caller}: x", x.dtype, checks.FLOATS)
    if residual is not None:
        default = checks.dtype(f"{caller}: residual", residual.dtype, checks.FLOATS)
    return default if out_dtype is None else checks.dtype(f"{caller}: out_dtype", out_dtype, checks.FLOATS)


def result_type(caller: str, shape: tuple[int, ...], dtype: np.dtype, residual: Any) -> jax.ShapeDtypeStruct:
    """The result's type, which any `residual` must have too."""
    checks.floats(f"{caller}: residual", residual, shape, "that of the result")
    if residual is not None and residual.dtype != dtype:
        raise TypeError(f"{caller}: residual is {residual.dtype.name}; it must be {dtype.name}, as out_dtype is")
    return jax.ShapeDtypeStruct(shape, dtype)


def refuse_on_part_of_a_sum(caller: str, **arguments: Any) -> None:
    """Refuses any of these that was given, for a weight that is one shard of a split by inputs."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(
                f"{caller}: w is one shard of a weight split by inputs, so {name} would apply to a part of the sum; "
                "use out_dtype=jnp.float32 and jax.lax.psum, and do it in plain JAX"
            )


def fold_smoothing(
    caller: str, x: jax.Array, norm: jax.Array | None, w: QuantizedWeight
) -> tuple[jax.Array, jax.Array | None, QuantizedWeight]:
    """`x`, `norm` and `w`, with the weight's `pre_quant_scale` moved into one of the others. No kernel reads it."""
    check_activations(caller, x, w.shape)
    check_one_piece(caller, w)
    factors = frozen(caller, pre_quant_scale(w))
    if factors is None:
        return x, norm, w
    w = with_pre_quant_scale(w, None)
    if norm is None:  # in float32, so that the product is neither rounded nor overflows
        return x.astype(jnp.float32) * jnp.broadcast_to(factors, x.shape), None, w
    checks.floats(f"{caller}: norm", norm, w.shape[:1], "one per input")
    return x, norm.astype(jnp.float32) * factors, w


def product(x: jax.Array, w: QuantizedWeight) -> jax.Array:
    """The specification: exact weights, a float32 sum, and then the global scale."""
    rows = unscaled_rows(w)
    total = jnp.einsum("...k,nk->...n", x.astype(jnp.float32), rows, precision=jax.lax.Precision.HIGHEST)
    return total * jnp.broadcast_to(global_scale(w), total.shape)


def reference(x: jax.Array, w: QuantizedWeight, norm: jax.Array | None, eps: float) -> jax.Array:
    return product(x if norm is None else round_normalized(rms_norm(x, norm, eps), x.dtype), w)


def launch(x: Any, format: str, norm: Any, eps: float) -> Launch:
    """The part of a launch that has these `OPTIONS` and this `SCRATCH`."""
    rows, features = math.prod(x.shape[:-1]), x.shape[-1]
    zeros = -features % 8  # rows are copied 16 bytes at a time
    k = features + zeros
    options: dict[str, int | float | str] = {"format": format, "k": k}
    scratch = {}
    dtype = x.dtype
    if norm is not None:
        options |= {"norm_eps": eps, "norm_features": features}
        scratch["normalized"] = jax.ShapeDtypeStruct((rows, k), jnp.bfloat16)
        dtype = normalized_dtype(dtype)
    if extension.load().activation_terms(format, dtype.name) == 2:  # x enters as the sum of two 16-bit arrays
        scratch["terms"] = jax.ShapeDtypeStruct((2 * rows, k), jnp.bfloat16)
    return Launch(options, scratch, padding={"x": zeros, "norm": zeros})


def plus(total: jax.Array, addend: jax.Array | None) -> jax.Array:
    return total if addend is None else total + jnp.broadcast_to(addend.astype(jnp.float32), total.shape)
