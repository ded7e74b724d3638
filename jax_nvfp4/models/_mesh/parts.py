"""A device's part of the weights: some heads, some features of each MLP, some experts, and some of the vocabulary.

All devices run one program, so their parts have the same shapes. Where a count does not divide, the last parts are
padded, which an index of -1 marks. Padding computes something finite, and the next projection has zeros for it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_nvfp4 import QuantizedWeight
from jax_nvfp4._base import checks
from jax_nvfp4._formats.layout import BLOCK_N
from jax_nvfp4._weight.select import Indices, input_run, runs, select_inputs, select_outputs
from jax_nvfp4.models._mixers import DELTA_HEAD_DIM
from jax_nvfp4.models._weights import Attention, DeltaNet, Layer, Mlp


class Share(NamedTuple):
    """That of the device numbered `rank`, of `count`."""

    rank: int
    count: int  # type: ignore[assignment]

    def of(self, total: int) -> Indices:
        """Its run of so many things."""
        held = -(-total // self.count)
        own = self.rank * held + np.arange(held)
        return np.where(own < total, own, -1)

    def of_heads(self, groups: int, heads: int, tiled: bool = False) -> tuple[Indices, Indices]:
        """Its KV heads and the query heads that read them; or in a delta net, its key heads and their value heads.

        With more devices than `groups`, several have the same one and share out its heads. If `tiled`, head h is in
        group h % groups, and otherwise neighbours are in one group.
        """
        size, sharers = heads // groups, max(self.count // groups, 1)
        own_groups = Share(self.rank // sharers, self.count // sharers).of(groups)
        group, member = own_groups[:, None], Share(self.rank % sharers, sharers).of(size)
        own = np.where((group < 0) | (member < 0), -1, member * groups + group if tiled else group * size + member)
        return own_groups, (own.T if tiled else own).ravel()


def of_table(table: QuantizedWeight, share: Share) -> QuantizedWeight:
    """Of an embedding table or a head: a run of the vocabulary, in whole blocks."""
    return select_outputs(table, _features(share.of(-(-table.shape[1] // BLOCK_N)), BLOCK_N))


def of_layer(layer: Layer, share: Share) -> Layer:
    """Norms and routers stay whole."""
    if isinstance(layer.mixer, Attention):
        _check_whole_blocks(layer.mixer, layer.out, share.count)
        mixer, features = _attention(layer.mixer, layer.out.shape[0], share)
    else:
        mixer, features = _delta_net(layer.mixer, share)
    return layer._replace(
        mixer=mixer,
        out=select_inputs(layer.out, features),
        out_bias=_on_first_device(layer.out_bias, share),
        # A shared expert that is a stack by itself is split like a plain MLP.
        mlps=[(_by_experts if mlp.router and mlp.router.top_k else _by_features)(mlp, share) for mlp in layer.mlps],
    )


def _features(units: Indices, size: int) -> Indices:
    """Those of heads or blocks of `size` features each. They are negative for padding."""
    return (units[:, None] * size + np.arange(size)).ravel()


def _joined(*sections: tuple[Indices, int, int]) -> Indices:
    """Features of a joined projection. Each section is the device's heads, the number of all, and a head's size."""
    features, start = [], 0
    for own, heads, size in sections:
        features.append(start + _features(own % heads, size))  # padding repeats the last head
        start += heads * size
    return np.concatenate(features)


def _outputs_of_each(weights: Sequence[QuantizedWeight], outputs: Indices) -> list[QuantizedWeight]:
    """`outputs` count through all the weights, as if they were joined."""
    parts = []
    for w in weights:
        parts.append(select_outputs(w, outputs[(outputs >= 0) & (outputs < w.shape[1])]))
        outputs = outputs - w.shape[1]
    return parts


def _on_first_device(bias: Any, share: Share) -> Any:
    """A bias must join the sum over the devices once."""
    return bias if bias is None or share.rank == 0 else np.zeros_like(bias)


def _attention(w: Attention, width: int, share: Share) -> tuple[Any, Indices]:
    """The part, and which of the result's `width` features it gives."""
    size, kv_heads = w.heads.head_dim, w.heads.kv_heads
    kv, q = share.of_heads(kv_heads, width // size)
    outputs = _joined((q, width // size, size), (kv, kv_heads, size), (kv, kv_heads, size))
    is_joined = isinstance(w.qkv, QuantizedWeight)
    qkv: Any = _outputs_of_each([w.qkv] if isinstance(w.qkv, QuantizedWeight) else w.qkv, outputs)
    part = w._replace(
        qkv=qkv[0] if is_joined else tuple(qkv),
        qkv_bias=None if w.qkv_bias is None else w.qkv_bias[outputs],
        sinks=None if w.sinks is None else w.sinks[q],
        gate=None if w.gate is None else select_outputs(w.gate, _features(q, size)),
    )
    return part, _features(q, size)


def _check_whole_blocks(w: Attention, out: QuantizedWeight, count: int) -> None:
    """Heads of 64 are the one thing that can be smaller than a format's block. Every device's part is checked."""
    size, run = w.heads.head_dim, input_run(out.format)
    heads = out.shape[0] // size

    def works(count: int) -> bool:
        parts = (Share(rank, count).of_heads(w.heads.kv_heads, heads)[1] for rank in range(count))
        return all(runs(_features(part, size), run) is not None for part in parts)

    if not works(count):
        counts = [str(count) for count in range(1, heads + 1) if works(count)]
        raise ValueError(
            f"load: mesh has {count} devices, and to share out {heads} query heads of {size} over them would cut a "
            f"block of {run} inputs in attention's {out.format} output projection; "
            + (f"use a mesh of {checks.one_of(counts)} devices" if counts else "load this model without a mesh")
        )


def _delta_net(w: DeltaNet, share: Share) -> tuple[Any, Indices]:
    """The part, and which of the result's features it gives."""
    own_keys, own = share.of_heads(w.heads.key_heads, w.heads.value_heads, w.heads.tiled)
    keys = own_keys, w.heads.key_heads, DELTA_HEAD_DIM
    values, gates = (own, w.heads.value_heads, DELTA_HEAD_DIM), (own, w.heads.value_heads, 1)
    part = w._replace(
        projections=_outputs_of_each(w.projections, _joined(keys, keys, values, values, gates, gates)),  # q k v z a b
        conv=w.conv[_joined(keys, keys, values)],
        a_log=w.a_log[own],
        dt_bias=w.dt_bias[own],
    )
    return part, _features(own, DELTA_HEAD_DIM)


def _by_features(mlp: Mlp, share: Share) -> Mlp:
    run = input_run(mlp.down.format)
    features = _features(share.of(-(-mlp.down.shape[-2] // run)), run)
    if isinstance(mlp.gate_up, QuantizedWeight):
        outputs = _features(features, 2)  # a gate and an up for each
        gate_up: Any = select_outputs(mlp.gate_up, outputs)
    else:
        outputs, gate_up = features, tuple(select_outputs(w, features) for w in mlp.gate_up)
    return dataclasses.replace(
        mlp,
        gate_up=gate_up,
        gate_up_bias=jax.tree.map(lambda bias: bias.take(outputs, axis=-1, mode="clip"), mlp.gate_up_bias),
        down=select_inputs(mlp.down, features),
        down_bias=_on_first_device(mlp.down_bias, share),
    )


def _by_experts(mlp: Mlp, share: Share) -> Mlp:
    """No id leads to an expert that is padding."""
    assert mlp.router
    own, own_ids = share.of(mlp.down.shape[0]), np.full(mlp.down.shape[0], -1, np.int32)
    own_ids[own[own >= 0]] = np.flatnonzero(own >= 0)
    stacked = {name: getattr(mlp, name) for name in ("gate_up", "gate_up_bias", "down", "down_bias")}
    router = dataclasses.replace(mlp.router, own_ids=own_ids)  # type: ignore[arg-type]
    return dataclasses.replace(mlp, router=router, **jax.tree.map(lambda leaf: leaf[own], stacked))
