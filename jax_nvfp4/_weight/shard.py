"""`shard`: a weight over the devices of a mesh, each shard a packed weight in its own right."""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import overload

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._base import meshes
from jax_nvfp4._formats import FORMATS, fp4, ggml
from jax_nvfp4._formats.base import Fields, bytes_to_units, units_to_bytes
from jax_nvfp4._weight.weight import QuantizedWeight, stack_shape, weight_specs, wrap

# The inputs that share a scale, and so a device.
_BLOCK = {kind.format.name: kind.inputs for kind in ggml.TYPES.values()} | {"nvfp4": 16, "fp8_block": 128}


def _strands(format: str, codes: jax.Array, side: jax.Array) -> list[jax.Array]:
    """`Fields` as arrays `[N, chunks, items]` that can be cut along K at the end of any block."""
    if format == "nvfp4":
        return [part.reshape(*codes.shape[:2], -1) for part in fp4.nvfp4_parts(codes, side)]
    if format == "MXFP4":
        return [codes, units_to_bytes(side)]
    return [codes, *jnp.split(side, 2 if format in ("Q4_1", "Q5_1") else 1, axis=-1)]


def _fields(format: str, codes: jax.Array, *side: jax.Array) -> Fields:
    """The inverse of `_strands`."""
    if format == "nvfp4":
        return fp4.nvfp4_fields(codes.reshape(len(codes), -1), side[0].reshape(len(codes), -1))
    return codes, bytes_to_units(side[0]) if format == "MXFP4" else jnp.concatenate(side, axis=-1)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _repack(w: QuantizedWeight, outputs: range, counts: tuple[int, int]) -> jax.Array:
    """The packed leaf of some `outputs` of `w`, as `counts` pieces along K and N that are each padded."""
    if len(w.shape) > 2:
        return jax.vmap(lambda one: _repack(one, outputs, counts))(w)
    format = FORMATS[w.format]
    block_n, block_k, _ = format.block_shape
    (k, n), (old_k, old_n), (new_k, new_n) = w.shape, w._pieces, counts
    piece_k, piece_n = k // new_k, len(outputs) // new_n
    rows, chunks = piece_n + -piece_n % block_n, -(-piece_k // block_k)

    def recut(strand: jax.Array) -> jax.Array:
        items = strand.shape[-1]
        old = strand.reshape(old_n, len(strand) // old_n, old_k, strand.shape[1] // old_k * items)
        used = (k + -k % _BLOCK.get(w.format, 1)) * items // block_k  # "fp8_block" may end inside a block
        plain = old[:, : n // old_n, :, : used // old_k].reshape(n, used)
        new = plain[outputs.start : outputs.stop].reshape(new_n, piece_n, new_k, used // new_k)
        new = jnp.pad(new, ((0, 0), (0, rows - piece_n), (0, 0), (0, chunks * items - new.shape[-1])))
        return new.reshape(new_n * rows, new_k * chunks, items)

    return format.pack(*_fields(w.format, *map(recut, _strands(w.format, *format.unpack(w._packed)))))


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


def _cut(w: QuantizedWeight, outputs: range, counts: tuple[int, int]) -> QuantizedWeight:
    """Some `outputs` of `w`, as a weight that can be split into `counts` shards along K and N."""
    *stack, k, n = w.shape
    piece = (k // counts[0], len(outputs) // counts[1])
    block_n, block_k, _ = FORMATS[w.format].block_shape
    laid_out = all(
        old == new or not (padding or size % block)
        for old, new, padding, size, block in zip(w._pieces, counts, w._padding, piece, (block_k, block_n), strict=True)
    )
    packed, scale = w._packed, w._scale
    if len(outputs) < n or not laid_out:
        w = _gathered(w)
        packed = _repack(w, outputs, counts)
        scale = w._scale[..., outputs.start : outputs.stop] if scale.ndim > len(stack) else w._scale
    one = wrap(w.format, piece, packed, scale, w._pre_quant_scale)
    sizes = [size if count > 1 else own for size, count, own in zip(piece, counts, one._piece, strict=True)]
    return dataclasses.replace(one, _piece=(sizes[0], sizes[1]), _split=(counts[0] > 1, counts[1] > 1))


def whole(w: QuantizedWeight) -> QuantizedWeight:
    """The weight as it was before `shard`, for code that reads all of its leaves. This gathers it."""
    return _cut(_gathered(w), range(w.shape[-1]), (1, 1))


def _ranges(sections: Sequence[int], n: int) -> list[range]:
    try:
        widths = [operator.index(width) for width in sections]
    except TypeError:
        raise TypeError(f"shard: sections is {sections!r}; it must be a tuple of integers") from None
    if sum(widths) != n or min(widths) < 1:
        raise ValueError(f"shard: sections is {sections}; they must be positive and add up to the weight's {n} outputs")
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(widths, initial=0))]


@overload
def shard(w: QuantizedWeight, sharding: NamedSharding | PartitionSpec, *, sections: None = None) -> QuantizedWeight: ...
@overload
def shard(
    w: QuantizedWeight, sharding: NamedSharding | PartitionSpec, *, sections: Sequence[int]
) -> tuple[QuantizedWeight, ...]: ...
def shard(
    w: QuantizedWeight, sharding: NamedSharding | PartitionSpec, *, sections: Sequence[int] | None = None
) -> QuantizedWeight | tuple[QuantizedWeight, ...]:
    """Places a weight on a mesh as `jax.device_put` would its `(K, N)` matrix. No value changes.

    Args:
      w: a weight, or a stack of them. With several processes, each passes the whole of it.
      sharding: a `NamedSharding`, or a `PartitionSpec` for the current mesh. `P(None, "tp")` splits the outputs and
        `P("tp", None)` the inputs, in whole blocks of the format. A stack takes an entry for each axis of its shape.
      sections: widths that add up to N, such as those of Q, K and V in a joined weight. Each section is placed by
        itself, and the result is a tuple, which `fused_qkv` takes.
    """
    *stack, k, n = stack_shape("shard", w)
    sharding = meshes.named_sharding("shard: sharding", sharding)
    mesh, given = sharding.mesh, len(sharding.spec)
    if given > len(w.shape) or (stack and 0 < given < len(w.shape)):
        raise ValueError(f"shard: the spec is {sharding.spec}; it must have an entry for each axis of {w.shape}")
    splits = meshes.entries(sharding.spec, len(w.shape))
    *stack_counts, k_count, n_count = (meshes.count(mesh, split) for split in splits)
    for size, count in zip(stack, stack_counts, strict=True):
        meshes.check_split("shard: a stacked axis", size, count)
    meshes.check_split("shard: K", k, k_count, _BLOCK.get(w.format, 1) if k_count > 1 else 1)

    placed = []
    for outputs in [range(n)] if sections is None else _ranges(sections, n):
        meshes.check_split("shard: N" if sections is None else "shard: a section's width", len(outputs), n_count)
        cut = _cut(w, outputs, (k_count, n_count))
        specs = weight_specs(cut, splits)
        placed.append(jax.tree.map(lambda leaf, spec: meshes.place(leaf, NamedSharding(mesh, spec)), cut, specs))
    return placed[0] if sections is None else tuple(placed)
