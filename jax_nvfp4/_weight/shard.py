"""`shard`: a weight over the devices of a mesh, each shard a packed weight in its own right."""

import itertools
import operator
from collections.abc import Sequence
from typing import overload

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._base import meshes
from jax_nvfp4._weight import pieces
from jax_nvfp4._weight.weight import QuantizedWeight, stack_shape, weight_specs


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
    meshes.check_split("shard: K", k, k_count, pieces.scale_block(w.format) if k_count > 1 else 1)

    placed = []
    for outputs in [range(n)] if sections is None else _ranges(sections, n):
        meshes.check_split("shard: N" if sections is None else "shard: a section's width", len(outputs), n_count)
        cut = pieces.cut(w, outputs, pieces.Grid(k_count, n_count))
        specs = weight_specs(cut, splits)
        placed.append(jax.tree.map(lambda leaf, spec: meshes.place(leaf, NamedSharding(mesh, spec)), cut, specs))
    return placed[0] if sections is None else tuple(placed)
