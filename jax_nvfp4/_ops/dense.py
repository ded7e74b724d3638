"""`dense_matmul`: a row-invariant product with a dense matrix that is being trained, such as an adapter's."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_nvfp4._base import meshes
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._ops.norm import rms_norm
from jax_nvfp4._ops.projection import normalized_dtype
from jax_nvfp4._weight.convert import from_dense
from jax_nvfp4._weight.weight import QuantizedWeight


def pack(w: jax.Array) -> QuantizedWeight:
    """A bfloat16, float16 or float32 `[K, N]`, without loss."""
    return from_dense(w, inputs_first=True)


def dense_matmul(
    x: jax.Array, w: jax.Array, *, norm: jax.Array | None = None, eps: float = 1e-6, out_dtype: Any = None
) -> jax.Array:
    """`matmul(x, pack(w), ...)`, bit for bit, but differentiable in `w` too. It packs `w` at every call.

    On an explicit mesh `w`, which is small, is gathered, and so is each row of `x`. The outputs are split as `w`'s are.
    """
    out_dtype = jnp.dtype(x.dtype if out_dtype is None else out_dtype)
    if norm is not None:  # a step of its own, which XLA can share with the product that an adapter adds to
        x = rms_norm(x, norm, eps=eps, out_dtype=normalized_dtype(x.dtype))
    if (mesh := meshes.explicit("matmul", x, w)) is None:
        return _product(x, w, out_dtype)
    rows, outputs = meshes.axes(x)[:-1], meshes.axes(w)[-1]
    whole_rows, whole_w = meshes.moved(mesh, x, meshes.spec(*rows)), meshes.moved(mesh, w, meshes.spec())
    y = _product(whole_rows, whole_w, out_dtype)
    return meshes.moved(mesh, y, meshes.spec(*meshes.row_axes(x, 1, outputs), outputs))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _product(x: jax.Array, w: jax.Array, out_dtype: Any) -> jax.Array:
    return matmul(x, pack(w), out_dtype=out_dtype)


@_product.defjvp
def _jvp(out_dtype: Any, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[jax.Array, Any]:
    """Gradients are outside the promise of invariance, so they are XLA's."""

    def plain(x: jax.Array, w: jax.Array) -> jax.Array:
        # With this precision XLA drops the conversions, and still sums in float32, which a bfloat16 product may not.
        is_narrow = x.dtype == w.dtype == out_dtype == jnp.bfloat16
        precision = jax.lax.DotAlgorithmPreset.BF16_BF16_F32 if is_narrow else None
        return jnp.matmul(x.astype(jnp.float32), w.astype(jnp.float32), precision=precision).astype(out_dtype)

    return _product(*primals, out_dtype), jax.jvp(plain, primals, tangents)[1]
