"""Cuts a weight's packed leaf into a grid of pieces, one per device, and makes it whole again.

The kernels read whole blocks, so each piece is padded by itself. Pieces that need no padding are only moved.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_nvfp4._base import meshes
from jax_nvfp4._formats import FORMATS, fp4, ggml
from jax_nvfp4._formats.base import Fields, bytes_to_units, units_to_bytes
from jax_nvfp4._weight.matrices import per_matrix
from jax_nvfp4._weight.weight import QuantizedWeight, Side, wrap

_SCALE_BLOCKS = {kind.format.name: kind.inputs for kind in ggml.TYPES.values()} | {"nvfp4": 16, "fp8_block": 128}


class Grid(NamedTuple):
    """How many pieces there are along K and along N."""

    k: int
    n: int


def scale_block(format: str) -> int:
    """How many inputs share a scale, and so must share a piece."""
    return _SCALE_BLOCKS.get(format, 1)


def separate(format: str, codes: jax.Array, side: jax.Array) -> list[jax.Array]:
    """`Fields` as arrays `[N, chunks, items]` in the order of K, which can be cut at the end of any scale's block."""
    if format == "nvfp4":
        return [part.reshape(*codes.shape[:2], -1) for part in fp4.nvfp4_parts(codes, side)]
    if format == "MXFP4":  # two scales to a unit of side data
        return [codes, units_to_bytes(side)]
    if format in ("Q4_1", "Q5_1"):  # a chunk's scales, and then its offsets
        return [codes, *jnp.split(side, 2, axis=-1)]
    return [codes, side]


def combine(format: str, codes: jax.Array, *side: jax.Array) -> Fields:
    """The inverse of `separate`."""
    if format == "nvfp4":
        return fp4.nvfp4_fields(codes.reshape(len(codes), -1), side[0].reshape(len(codes), -1))
    if format == "MXFP4":
        return codes, bytes_to_units(side[0])
    return codes, jnp.concatenate(side, axis=-1)


def _without_padding(w: QuantizedWeight, field: jax.Array) -> jax.Array:
    """One of `separate`'s arrays for `w`, as a plain matrix `[N, items]`."""
    k, n = w._sides
    rows, chunks, items_per_chunk = field.shape
    inputs = k.size + -k.size % scale_block(w.format)  # an "fp8_block" weight may end inside a block
    items = inputs * items_per_chunk // k.block
    by_piece = field.reshape(n.pieces, rows // n.pieces, k.pieces, chunks // k.pieces * items_per_chunk)
    return by_piece[:, : n.size // n.pieces, :, : items // k.pieces].reshape(n.size, items)


def _with_padding(w: QuantizedWeight, matrix: jax.Array, items_per_chunk: int, grid: Grid) -> jax.Array:
    """The inverse of `_without_padding`, for another `grid` and perhaps fewer outputs."""
    k, n = w._sides
    outputs, items = matrix.shape[0] // grid.n, matrix.shape[1] // grid.k  # of each piece, as are the next two
    rows = outputs + -outputs % n.block
    chunks = -(-(k.size // grid.k) // k.block)
    by_piece = matrix.reshape(grid.n, outputs, grid.k, items)
    padded = jnp.pad(by_piece, ((0, 0), (0, rows - outputs), (0, 0), (0, chunks * items_per_chunk - items)))
    return padded.reshape(grid.n * rows, grid.k * chunks, items_per_chunk)


@per_matrix
def _repack(w: QuantizedWeight, *, outputs: range, grid: Grid) -> jax.Array:
    """The packed leaf of some `outputs` of `w`, in another `grid`."""
    format = FORMATS[w.format]
    fields = [
        _with_padding(w, _without_padding(w, field)[outputs.start : outputs.stop], field.shape[-1], grid)
        for field in separate(w.format, *format.unpack(w._packed))
    ]
    return format.pack(*combine(w.format, *fields))


def _is_laid_out(side: Side, pieces: int) -> bool:
    """Whether this side's padding is already that of so many `pieces`: the same pieces, or none before or after."""
    return side.pieces == pieces or (side.padding == 0 and side.size // pieces % side.block == 0)


def _is_elsewhere(leaf: jax.Array) -> bool:
    """Whether it is held to other devices than the current mesh's, so that JAX will not compute with it."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty or isinstance(leaf, jax.core.Tracer) or not getattr(leaf, "committed", False):
        return False
    return jax.typeof(leaf).sharding.mesh != mesh


def _gathered(w: QuantizedWeight) -> QuantizedWeight:
    w = jax.tree.map(lambda leaf: jax.device_get(leaf) if _is_elsewhere(leaf) else leaf, w)
    mesh = meshes.find(w)
    return w if mesh is None else jax.tree.map(lambda leaf: meshes.moved(mesh, leaf, PartitionSpec()), w)


def cut(w: QuantizedWeight, outputs: range, grid: Grid) -> QuantizedWeight:
    """Some `outputs` of `w`, as a weight whose leaves can be split evenly into `grid`."""
    *stack, k, n = w.shape
    packed, scale = w._packed, w._scale
    if len(outputs) < n or not all(map(_is_laid_out, w._sides, grid)):
        w = _gathered(w)
        packed, scale = _repack(w, outputs=outputs, grid=grid), w._scale
        if scale.ndim > len(stack):  # one per output
            scale = scale[..., outputs.start : outputs.stop]
    piece_k, piece_n = k // grid.k, len(outputs) // grid.n
    unsplit = wrap(w.format, (piece_k, piece_n), packed, scale, w._pre_quant_scale)
    piece = (piece_k if grid.k > 1 else unsplit._piece[0], piece_n if grid.n > 1 else unsplit._piece[1])
    return dataclasses.replace(unsplit, _piece=piece, _split=(grid.k > 1, grid.n > 1))


def whole(w: QuantizedWeight) -> QuantizedWeight:
    """The weight as it was before `shard`, for code that reads all of its leaves. This gathers it."""
    return cut(_gathered(w), range(w.shape[-1]), Grid(1, 1))


def with_zero_padding(w: QuantizedWeight) -> QuantizedWeight:
    """A weight in one piece with its padding cleared, as the kernels need it."""
    return dataclasses.replace(w, _packed=_repack(w, outputs=range(w.shape[-1]), grid=Grid(1, 1)))
