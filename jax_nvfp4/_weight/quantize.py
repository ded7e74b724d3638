"""`quantize` and `quantize_vector`: from dense values to packed ones."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_nvfp4._base import checks
from jax_nvfp4._formats.floats import FP8
from jax_nvfp4._formats.recipes import METHODS, fp8_recipe, nvfp4_recipe
from jax_nvfp4._weight.convert import from_dense, pack_floats, pack_nvfp4
from jax_nvfp4._weight.matrices import check_values, matrices, per_matrix
from jax_nvfp4._weight.weight import QuantizedWeight, frozen, wrap

_SIXTEEN_BIT = {"bf16": jnp.bfloat16, "f16": jnp.float16}


@per_matrix
def _quantize_nvfp4(dense: jax.Array, *, method: str) -> tuple[jax.Array, jax.Array]:
    codes, scales, global_scale = nvfp4_recipe(dense.T, method)
    return pack_nvfp4(codes, scales), global_scale


@per_matrix
def _quantize_fp8(dense: jax.Array) -> tuple[jax.Array, jax.Array]:
    codes, scales = fp8_recipe(dense)
    return pack_floats(codes.T, format=FP8), scales


def quantize(dense: ArrayLike, format: str = "nvfp4", *, method: str = "search") -> QuantizedWeight:
    """Quantizes a matrix. Under `jit`, a NaN or infinity makes an NVFP4 weight all NaN, and its output of an FP8 one.

    Args:
      dense: bfloat16, float16 or float32 `[K, N]`, inputs by outputs. `[E, K, N]` gives a stack, each of whose
        matrices is quantized by itself.
      format: `"nvfp4"`, for which K is a multiple of 16; `"fp8"`, with a scale per output; or `"bf16"` or
        `"f16"`, which round to that type and so lose nothing of a matrix that has it.
      method: how NVFP4's block scales are chosen. `"search"` takes the one with the least error from several;
        `"absmax"` gives ModelOpt's bytes.
    """
    checks.choice("quantize: format", format, ["nvfp4", "fp8", *_SIXTEEN_BIT])
    checks.choice("quantize: method", method, METHODS)
    dense = matrices("quantize: dense", checks.canonical("quantize: dense", dense), checks.FLOATS, "[K, N]")
    dense = frozen("quantize", dense)
    k, n = dense.shape[-2:]
    if format == "nvfp4" and k % 16:
        raise ValueError(
            f"quantize: dense has shape {dense.shape}, inputs by outputs; for 'nvfp4' K must be a multiple of 16, "
            f"such as {k + -k % 16}"
        )
    check_values("quantize: dense", dense, checks.non_finite, "is NaN or infinite", "it must be finite")
    if format == "nvfp4":
        return wrap(format, (k, n), *_quantize_nvfp4(dense, method=method))
    if format == "fp8":
        return wrap(format, (k, n), *_quantize_fp8(dense))
    # Concrete data stays concrete, and so gets checked, inside a trace.
    with jax.ensure_compile_time_eval(), np.errstate(over="ignore"):
        rounded = dense.astype(_SIXTEEN_BIT[format])
    check_values("quantize: dense", rounded, checks.non_finite, f"overflows {format!r}", "use a wider format")
    return from_dense(rounded, inputs_first=True)


@functools.partial(jax.jit, static_argnums=1)
def _quantize_vectors(vectors: jax.Array, method: str) -> tuple[jax.Array, jax.Array, jax.Array]:
    if vectors.ndim > 1:
        return jax.vmap(lambda inner: _quantize_vectors(inner, method))(vectors)
    codes, scales, global_scale = nvfp4_recipe(vectors[None], method)
    return codes[0], scales[0].view(jnp.float8_e4m3fn), global_scale


def quantize_vector(x: ArrayLike, *, method: str = "absmax") -> tuple[jax.Array, jax.Array, jax.Array]:
    """Quantizes each vector of `x`, `[..., K]`, by itself, for `nvfp4_gemv`. `method` is as in `quantize`.

    Returns:
      uint8 codes `[..., K/2]`, E4M3 scales `[..., K/16]` and float32 global scales `[...]`. Under `jit`, a vector
      with a NaN or an infinity gets a global scale of NaN.
    """
    checks.choice("quantize_vector: method", method, METHODS)
    vectors = checks.canonical("quantize_vector: x", x)
    checks.dtype("quantize_vector: x", vectors.dtype, checks.FLOATS)
    if vectors.ndim == 0 or vectors.shape[-1] % 16 or not vectors.shape[-1]:
        raise ValueError(
            f"quantize_vector: x has shape {vectors.shape}; its last axis must be a positive multiple of 16"
        )
    checks.values("quantize_vector: x", vectors, checks.non_finite, "is NaN or infinite", "it must be finite")
    return _quantize_vectors(frozen("quantize_vector", vectors), method)
