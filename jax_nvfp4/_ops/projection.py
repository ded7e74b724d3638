"""What `matmul` and `fused_qkv` share: activations, perhaps normalized, times a packed weight."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jax_nvfp4._base import checks, extension
from jax_nvfp4._formats import FORMATS
from jax_nvfp4._runtime.custom_call import Launch
from jax_nvfp4._weight.decode import dense_rows
from jax_nvfp4._weight.weight import QuantizedWeight, check_one_piece, frozen, wrap


def inverse_rms(x: jax.Array, eps: float) -> jax.Array:
    x = x.astype(jnp.float32)
    return jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


def rms_norm(x: jax.Array, gain: jax.Array, eps: float) -> jax.Array:
    """Over the last axis, in float32."""
    return x.astype(jnp.float32) * inverse_rms(x, eps) * jnp.broadcast_to(gain.astype(jnp.float32), x.shape)


def _normalized_dtype(dtype: Any) -> np.dtype:
    return np.dtype(jnp.float16 if dtype == jnp.float16 else jnp.bfloat16)


def round_normalized(normalized: jax.Array, x_dtype: Any) -> jax.Array:
    """The kernels' rounding after the norm, which XLA may not skip."""
    narrow = jnp.finfo(_normalized_dtype(x_dtype))
    return jax.lax.reduce_precision(normalized, 8, narrow.nmant).astype(narrow.dtype)


def check_activations(caller: str, x: Any, k: int, n: int) -> None:
    checks.dtype(f"{caller}: x", x.dtype, checks.FLOATS)
    if x.ndim == 0 or x.shape[-1] != k:
        found = f"has {x.shape[-1]} features" if x.ndim else "is a scalar"
        raise ValueError(f"{caller}: x {found} but the weight takes {k} (weight shape {(k, n)}, inputs by outputs)")


def smoothed(caller: str, x: jax.Array, norm: ArrayLike | None, w: QuantizedWeight) -> tuple[jax.Array, Any]:
    """`x` and `norm`, with the weight's `pre_quant_scale` folded into one of them."""
    check_activations(caller, x, *w.shape)
    check_one_piece(caller, w)
    factors = frozen(caller, w._pre_quant_scale)
    if factors is None:
        return x, norm
    if norm is None:  # in float32, so that the product is neither rounded nor overflows
        return x.astype(jnp.float32) * jnp.broadcast_to(factors, x.shape), None
    gain = jnp.asarray(norm)
    checks.floats(f"{caller}: norm", gain, w.shape[:1], "one per input")
    return x, gain.astype(jnp.float32) * factors


@dataclasses.dataclass(frozen=True)
class Projection:
    """What a primitive knows of a product besides its operands."""

    format: str
    k: int
    n: int
    eps: float

    def check_inputs(self, caller: str, x: Any, norm: Any, bias: Any) -> None:
        check_activations(caller, x, self.k, self.n)
        checks.floats(f"{caller}: norm", norm, (self.k,), "one per input")
        checks.floats(f"{caller}: bias", bias, (self.n,), "one per output")

    def check_leaves(self, caller: str, packed: ShapedArray, scale: ShapedArray) -> None:
        k, n = self.k, self.n
        block_n, block_k, words = FORMATS[self.format].block_shape
        blocks = (-(-n // block_n), -(-k // block_k), words)
        fits = (packed.shape, packed.dtype, scale.dtype) == (blocks, np.uint32, np.float32)
        if not fits or scale.shape not in ((), (n,)):
            raise ValueError(
                f"{caller}: w's leaves are {packed.str_short()} and {scale.str_short()}, but a {self.format!r} weight "
                f"of shape {(k, n)} has uint32{list(blocks)} and float32[] or [{n}]; do not cast or reshape the leaves"
            )

    def reference(self, x: jax.Array, packed: jax.Array, scale: jax.Array, norm: jax.Array | None = None) -> jax.Array:
        """The specification: exact weights, a float32 sum, and then the global scale."""
        if norm is not None:
            x = round_normalized(rms_norm(x, norm, self.eps), x.dtype)
        rows = dense_rows(wrap(self.format, (self.k, self.n), packed, jnp.ones((), jnp.float32)))
        total = jnp.einsum("...k,nk->...n", x.astype(jnp.float32), rows, precision=jax.lax.Precision.HIGHEST)
        return total * jnp.broadcast_to(scale, total.shape)

    def launch(self, x: ShapedArray, norm: ShapedArray | None) -> Launch:
        zeros = -self.k % 8  # rows are copied 16 bytes at a time
        rows, k = math.prod(x.shape[:-1]), self.k + zeros
        fields: dict[str, int | float | str] = {"format": self.format, "k": k, "n": self.n}
        scratch = {}
        dtype = x.dtype
        if norm is not None:
            fields |= {"eps": self.eps, "features": self.k}
            scratch["normalized"] = jax.ShapeDtypeStruct((rows, k), jnp.bfloat16)
            dtype = _normalized_dtype(dtype)
        if extension.load().activation_terms(self.format, dtype.name) == 2:
            scratch["terms"] = jax.ShapeDtypeStruct((2 * rows, k), jnp.bfloat16)
        return Launch(fields, scratch=scratch, padding={"x": zeros, "norm": zeros})


def plus(total: jax.Array, addend: jax.Array | None) -> jax.Array:
    return total if addend is None else total + jnp.broadcast_to(addend.astype(jnp.float32), total.shape)
