"""`dequantize` and `embed`: a weight's values, all of them or some columns. XLA runs both everywhere."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._base import checks, meshes
from jax_nvfp4._formats import FORMATS
from jax_nvfp4._formats.base import Fields
from jax_nvfp4._weight.matrices import per_matrix
from jax_nvfp4._weight.pieces import whole
from jax_nvfp4._weight.weight import (
    QuantizedWeight,
    check_one_piece,
    frozen,
    matrix_shape,
    placed,
    stack_shape,
    weight_axes,
    wrap,
)


def _rows(w: QuantizedWeight, fields: Fields, scale: jax.Array) -> jax.Array:
    """The float32 values `[outputs, K]` of some outputs of `w`."""
    values = FORMATS[w.format].decode(*fields, jax.lax.broadcast_to_rank(scale[..., None, None], 3))
    rows = values.reshape(values.shape[0], values.shape[1] * values.shape[2])[:, : w.shape[0]]
    return rows if w._pre_quant_scale is None else rows * w._pre_quant_scale[None]


def dense_rows(w: QuantizedWeight) -> jax.Array:
    """The float32 values `[..., N, K]`."""
    if len(w.shape) > 2:
        return jax.vmap(dense_rows)(w)
    codes, side = FORMATS[w.format].unpack(w._packed)
    n = w.shape[1]
    return _rows(w, (codes[:n], side[:n]), w._scale)


@per_matrix
def float_codes(w: QuantizedWeight, *, dtype: DTypeLike) -> jax.Array:
    """The codes `[N, K]` of a weight whose codes are whole floats of `dtype`, as a file stores them."""
    format, (k, n) = FORMATS[w.format], w.shape
    codes, _ = format.unpack(w._packed)
    rows = codes.reshape(len(codes), -1)[:n, :k].astype(f"uint{format.bits}")
    return jax.lax.bitcast_convert_type(rows, dtype)


def unscaled_rows(w: QuantizedWeight) -> jax.Array:
    """`dense_rows` without the global scale or `pre_quant_scale`: the values that the kernels multiply by."""
    return dense_rows(wrap(w.format, (w.shape[-2], w.shape[-1]), w._packed, jnp.ones(w.shape[:-2], jnp.float32)))


def unscaled_slab(w: QuantizedWeight, first: tuple[ArrayLike, ArrayLike], size: tuple[int, int]) -> jax.Array:
    """Part of `unscaled_rows`, padding included. `first` and `size` count the format's blocks, along N and K."""
    block_n, block_k, words = FORMATS[w.format].block_shape
    slab = jax.lax.dynamic_slice(w._packed, (*first, 0), (*size, words))
    return dense_rows(wrap(w.format, (size[1] * block_k, size[0] * block_n), slab, jnp.ones((), jnp.float32)))


@per_matrix
def _dequantize(w: QuantizedWeight, *, dtype: np.dtype) -> jax.Array:
    stack_shape("dequantize", w)  # of a shard, perhaps
    return dense_rows(whole(w)).T.astype(dtype)


def dequantize(w: QuantizedWeight, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """The dense `[K, N]` matrix, with any `pre_quant_scale` folded in. A stack keeps its leading axes.

    On an explicit mesh, the matrix is split as the weight is.
    """
    stack_shape("dequantize", w)
    dtype = checks.dtype("dequantize: dtype", dtype, checks.FLOATS)
    w = jax.tree.map(functools.partial(frozen, "dequantize"), w)
    mesh = meshes.find(w)
    if mesh is None or meshes.automatic(mesh):
        return _dequantize(w, dtype=dtype)
    splits = weight_axes(w)
    return meshes.per_shard(mesh, lambda w: _dequantize(w, dtype=dtype), meshes.spec(*splits), w=placed(w, splits))


@functools.partial(jax.jit, static_argnums=2)
def _embed(w: QuantizedWeight, ids: jax.Array, dtype: np.dtype) -> jax.Array:
    k, n = w.shape
    flat = ids.reshape(-1).astype(jnp.int32) if ids.dtype.itemsize < 4 else ids.reshape(-1)
    valid = (flat >= 0) & (flat < n)
    outputs = jnp.where(valid, flat, 0).astype(jnp.int32)
    scale = w._scale[outputs] if w._scale.ndim else w._scale
    rows = _rows(w, FORMATS[w.format].take(w._packed, outputs), scale)
    return jnp.where(valid[:, None], rows, jnp.nan).astype(dtype).reshape(*ids.shape, k)


def _embed_on_mesh(mesh: meshes.AnyMesh, w: QuantizedWeight, ids: jax.Array, dtype: np.dtype) -> jax.Array:
    """With N split, each device looks up the ids that it holds, and gives zeros for the others."""
    k_axes, n_axes = weight_axes(w)
    n = w.shape[1]

    def on_shards(w: QuantizedWeight, ids: jax.Array) -> jax.Array:
        check_one_piece("embed", w)
        if not n_axes:
            return _embed(w, ids, dtype)
        ids = ids.astype(jnp.int32) if ids.dtype.itemsize < 4 else ids
        valid = (ids >= 0) & (ids < n)
        held = w.shape[1]
        own = jnp.where(valid, ids, 0).astype(jnp.int32) - jax.lax.axis_index(n_axes) * held
        is_here = (own >= 0) & (own < held)
        rows = jnp.where(is_here[..., None], _embed(w, own, np.dtype(jnp.float32)), 0)
        return jnp.where(valid[..., None], jax.lax.psum(rows, n_axes), jnp.nan).astype(dtype)

    rows = meshes.row_axes(ids, 0, k_axes + n_axes)
    return meshes.per_shard(
        mesh,
        on_shards,
        meshes.spec(*rows, k_axes),
        w=placed(w, [k_axes, n_axes]),
        ids=meshes.Placed(ids, meshes.spec(*rows)),
    )


def embed(w: QuantizedWeight, ids: ArrayLike, *, dtype: DTypeLike = jnp.bfloat16) -> jax.Array:
    """Columns `ids` of `w`, as `[..., K]`, so that a tied head shares its weight. It decodes no others.

    An id outside `0..N-1` gives a row of NaN.
    """
    matrix_shape("embed", w)
    ids = checks.array("embed: ids", ids)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"embed: ids is {ids.dtype.name}; it must be an integer type, such as int32")
    if isinstance(ids, np.ndarray):  # narrowing to int32 must not wrap a bad id round to a good one
        ids = np.where((ids >= 0) & (ids < w.shape[1]), ids.astype(np.int64), -1).astype(np.int32)
    dtype = checks.dtype("embed: dtype", dtype, checks.FLOATS)
    w = jax.tree.map(functools.partial(frozen, "embed"), w)
    if (mesh := meshes.explicit("embed", w, ids)) is not None:
        return _embed_on_mesh(mesh, w, jnp.asarray(ids), dtype)
    check_one_piece("embed", w)
    return _embed(w, ids, dtype)
