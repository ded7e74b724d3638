"""Where each of a layer's tensors goes. It mirrors `_read_layer.py`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4 import QuantizedWeight
from jax_nvfp4._weight.weight import global_scale, with_global_scale
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._families import names as naming
from jax_nvfp4.models._layout import linears, small_linears
from jax_nvfp4.models._update import joined
from jax_nvfp4.models._update.given import Given
from jax_nvfp4.models._update.joined import Columns, Piece, Target
from jax_nvfp4.models._weights import Attention, DeltaNet, Layer, Mlp

_FUSED, _DOWN = "gate_up_proj", "down_proj"


class LayerUpdater:
    """`scaled_cache` says that the cache is FP8."""

    def __init__(self, given: Given, config: Config, index: int, scaled_cache: bool) -> None:
        self._given, self._config, self._index, self._scaled_cache = given, config, index, scaled_cache
        self._prefix = f"model.layers.{index}."
        groups = (*linears(config, index), small_linears(config, index))
        self._shapes = {name: shape for group in groups for name, shape in group.items()}

    def layer(self, old: Layer) -> Layer:
        mixer, out = old.mixer, naming.OUT if isinstance(old.mixer, Attention) else naming.DELTA_OUT
        return Layer(
            norm=self._gains("input_layernorm", old.norm),
            mixer=self._attention(mixer) if isinstance(mixer, Attention) else self._delta_net(mixer),
            out=self._linears(out, old.out),
            out_bias=self._linears(out, old.out_bias),
            mlps=self._mlps(old.mlps),
            mixer_post_norm=self._gains("post_attention_layernorm", old.mixer_post_norm),
            mlps_post_norm=self._gains("post_feedforward_layernorm", old.mlps_post_norm),
            scale=self._vector("layer_scalar", old.scale),
        )

    # Each of these takes what the model has, which may be None, and gives what it will have.

    def _vector(self, name: str, old: Any, **change: float) -> Any:
        return joined.vector(self._given, self._prefix + name, old, **change)

    def _gains(self, norm: str, old: Any) -> Any:
        return self._vector(f"{norm}.weight", old, plus=int(self._config.family.gains_from_zero))

    def _linears(self, group: Sequence[str], old: Any, columns: Columns | None = None) -> Any:
        """`old` is the group's weight or its bias, or several in turn. By default they have its columns in order."""
        if old is None:
            return None
        own = self._columns(group)
        targets = joined.in_order(old, np.concatenate(own) if columns is None else columns)
        stems = [self._prefix + name for name in group]
        pieces = self._pieces(dict(zip(stems, own, strict=True)), targets[0].value)
        return _like(old, joined.replaced(self._given, targets, pieces))

    def _columns(self, group: Sequence[str]) -> list[Columns]:
        return joined.columns_of([self._shapes[name][1] for name in group])

    def _pieces(self, stems: Mapping[str, Columns], old: Any) -> list[Piece]:
        """The weights of these linears that were given; or if `old` is a bias, their biases."""
        pieces = []
        for stem, columns in stems.items():
            if isinstance(old, QuantizedWeight):
                value = self._given.matrix(name := f"{stem}.weight", (old.shape[-2], len(columns)))
            else:
                value = self._given.array(name := f"{stem}.bias", columns.shape)
            if value is not None:
                pieces.append(Piece([name], value, columns))
        return pieces

    # Mixers

    def _attention(self, old: Attention) -> Attention:
        group = naming.QKV[:2] if old.heads.v_from_k else naming.QKV
        q, k, *v = self._columns(group)
        keys_and_values = [k, *(v or [k])]
        bias = self._linears(group, old.qkv_bias, np.concatenate([q, *keys_and_values]))
        weights = [old.qkv] if isinstance(old.qkv, QuantizedWeight) else list(old.qkv)
        gate = None
        if old.gate is None:
            qkv = self._linears(group, weights, np.concatenate([q, *keys_and_values]))
        else:  # each head of the checkpoint's Q is followed by its gate
            q, gates = q.reshape(-1, 2, old.heads.head_dim).swapaxes(0, 1).reshape(2, -1)
            *qkv, gate = self._linears(group, [*weights, old.gate], np.concatenate([q, *keys_and_values, gates]))
        k_scale, v_scale = self._kv_scales(old)
        return old._replace(
            qkv=qkv[0] if len(qkv) == 1 else tuple(qkv),
            qkv_bias=bias,
            q_norm=self._gains("self_attn.q_norm", old.q_norm),
            k_norm=self._gains("self_attn.k_norm", old.k_norm),
            k_scale=k_scale,
            v_scale=v_scale,
            sinks=self._vector(naming.SINKS, old.sinks),
            gate=gate,
        )

    def _kv_scales(self, old: Attention) -> list[jax.Array]:
        """Any other cache has no use for them, here as in `load`."""
        scales = {"k": old.k_scale, "v": old.v_scale}
        for spelling in reversed(naming.KV_SCALES):  # the first one wins
            names = {kind: f"{self._prefix}self_attn.{spelling.format(kind)}" for kind in scales}
            for name in {name for name in names.values() if name in self._given}:
                if not self._scaled_cache:
                    self._given.discard(name)
                    continue
                scale = joined.vector(self._given, name, old.k_scale)
                self._given.require(scale > 0, [name], "is not positive, which the scale of an FP8 cache must be")
                scales |= {kind: scale for kind in scales if names[kind] == name}
        return list(scales.values())

    def _delta_net(self, old: DeltaNet) -> DeltaNet:
        is_reordered = old.heads.tiled and 1 < old.heads.key_heads < old.heads.value_heads
        if is_reordered and (names := self._given.left(f"{self._prefix}linear_attn.")):
            raise ValueError(
                f"{self._given.what(names[0])} belongs to a delta net whose heads a GGUF file has reordered; "
                "to update those, load the model from safetensors"
            )
        return old._replace(
            projections=self._linears(naming.DELTA_IN + naming.DELTA_GATES, old.projections),
            conv=self._vector(f"{naming.CONV}.weight", old.conv),
            a_log=self._vector("linear_attn.A_log", old.a_log),
            dt_bias=self._vector("linear_attn.dt_bias", old.dt_bias),
            norm=self._vector("linear_attn.norm.weight", old.norm),
        )

    # MLPs

    def _mlps(self, old: list[Mlp]) -> list[Mlp]:
        family = self._config.family
        norm = self._gains("pre_feedforward_layernorm" if family.sandwich else "post_attention_layernorm", old[0].norm)
        if not self._config.has_experts(self._index):
            return [self._dense(old[0], norm)]
        assert family.experts
        if family.experts.beside_mlp:
            return [self._dense(old[0], norm), self._beside_mlp(old[1])]
        mlps = [self._routed(old[0]), *old[1:]]
        if family.experts.shared:  # it is the last of the stack, or else a stack by itself
            mlps[-1] = self._shared(mlps[-1])
        return [dataclasses.replace(mlp, norm=norm) for mlp in self._routers(mlps)]

    def _dense(self, old: Mlp, norm: jax.Array) -> Mlp:
        columns = _gate_up_columns(old.gate_up, self._columns(naming.GATE_UP))
        return dataclasses.replace(
            old,
            norm=norm,
            gate_up=self._linears(naming.GATE_UP, old.gate_up, columns),
            gate_up_bias=self._linears(naming.GATE_UP, old.gate_up_bias, columns),
            down=self._linears(naming.DOWN, old.down),
            down_bias=self._linears(naming.DOWN, old.down_bias),
            post_norm=self._gains("post_feedforward_layernorm_1", old.post_norm),
        )

    def _routers(self, mlps: list[Mlp]) -> list[Mlp]:
        experts, routers = self._config.family.experts, [mlp.router for mlp in mlps if mlp.router]
        assert experts
        group = [experts.router, naming.SHARED_GATE] if experts.shared else [experts.router]
        weights = self._linears(group, [router.weight for router in routers])
        routers = [
            dataclasses.replace(router, weight=weight, bias=self._vector(f"{experts.router}.bias", router.bias))
            for router, weight in zip(routers, weights, strict=True)
        ]
        return [dataclasses.replace(mlp, router=router) for mlp, router in zip(mlps, routers, strict=True)]

    def _shared(self, old: Mlp) -> Mlp:
        last, width = old.down.shape[0] - 1, old.down.shape[1]

        def replaced(group: Sequence[str], weights: Any, columns: Columns) -> Any:
            targets, stems = joined.in_order(weights, columns), [self._prefix + name for name in group]
            pieces = self._pieces(dict(zip(stems, self._columns(group), strict=True)), targets[0].value)
            return _like(weights, joined.replaced_by_expert(self._given, targets, {last: pieces}))

        columns = _gate_up_columns(old.gate_up, joined.columns_of([width, width]))
        return dataclasses.replace(
            old,
            gate_up=replaced(naming.SHARED_GATE_UP, old.gate_up, columns),
            down=replaced(naming.SHARED_DOWN, old.down, np.arange(self._config.hidden)),
        )

    def _routed(self, old: Mlp) -> Mlp:
        assert self._config.mixture and self._config.family.experts
        halves = joined.columns_of([self._config.mixture.width] * 2)
        fused = np.stack(halves, axis=-1 if self._config.family.experts.interleaved else 0).ravel()
        gate_up = {"gate_proj": halves[0], "up_proj": halves[1], _FUSED: fused}
        columns = _gate_up_columns(old.gate_up, halves)
        down = {_DOWN: np.arange(self._config.hidden)}
        return dataclasses.replace(
            old,
            gate_up=self._experts(gate_up, old.gate_up, columns),
            gate_up_bias=self._experts(gate_up, old.gate_up_bias, columns),
            down=self._experts(down, old.down, down[_DOWN]),
            down_bias=self._experts(down, old.down_bias, down[_DOWN]),
        )

    def _experts(self, group: Mapping[str, Columns], old: Any, columns: Columns) -> Any:
        """Like `_linears`, from stacks and from single experts' tensors. `_experts.py` lists the layouts."""
        if old is None:
            return None
        assert self._config.mixture and self._config.family.experts
        targets, experts = joined.in_order(old, columns), range(self._config.mixture.experts)
        owners, like = [self._prefix + name for name in self._config.family.experts.names], targets[0].value
        stacks = self._stacks({f"{owner}.{name}": own for owner in owners for name, own in group.items()}, like)
        apart = {}
        for expert in experts:
            stems = {
                f"{owner}.{expert}.{name}": own for owner in owners for name, own in group.items() if name != _FUSED
            }
            if pieces := self._pieces(stems, like):
                apart[expert] = pieces
        for pieces in apart.values() or [[]]:
            self._refuse_overlap(stacks + pieces)
        targets = joined.replaced(self._given, targets, stacks, experts)
        return _like(old, joined.replaced_by_expert(self._given, targets, apart))

    def _stacks(self, stems: Mapping[str, Columns], old: Any) -> list[Piece]:
        """`_pieces` for all experts at once. Without ".weight", an array's axes are in transformers' order."""
        assert self._config.mixture and self._config.family.experts
        count, outputs_first = self._config.mixture.experts, not self._config.family.experts.inputs_first
        pieces = []
        for stem, columns in stems.items():
            if isinstance(old, QuantizedWeight):
                shape = (count, old.shape[-2], len(columns))
                values = {f"{stem}.weight": self._given.matrix(f"{stem}.weight", shape)}
                values[stem] = self._given.matrix(stem, shape, outputs_first=outputs_first)
            else:
                values = {f"{stem}_bias": self._given.array(f"{stem}_bias", (count, len(columns)))}
            pieces += [Piece([name], value, columns) for name, value in values.items() if value is not None]
        return pieces

    def _refuse_overlap(self, pieces: Sequence[Piece]) -> None:
        """Pieces are a gate, an up or both, so two overlap if one has the other's first column."""
        for i, piece in enumerate(pieces):
            for other in pieces[:i]:
                if piece.columns[0] in other.columns or other.columns[0] in piece.columns:
                    raise ValueError(f"{self._given.what(piece.names[0])} is in {other.names[0]!r} too; give only one")

    def _beside_mlp(self, old: Mlp) -> Mlp:
        """Gemma's. The model has each expert's scale only as a factor of its last product."""
        assert self._config.mixture and self._config.family.experts
        count, name = self._config.mixture.experts, self._prefix + naming.EXPERT_SCALES
        downs = [down for down in self._given.left(self._prefix) if f".{_DOWN}" in down and ".experts." in down]
        are_all = len(downs) == count or any(f".experts.{_DOWN}" in down for down in downs)
        if (downs or name in self._given) and not (are_all and name in self._given):
            raise ValueError(
                f"{self._given.what([*downs, name][0])} cannot be replaced by itself: the model holds only the product "
                f"of {name!r} and its experts' {_DOWN}, so give that tensor and all {count} of those together"
            )
        [new] = self._routers([self._routed(old)])
        assert new.router
        down = new.down
        if downs:
            factors = joined.vector(self._given, name, jax.ShapeDtypeStruct((count,), jnp.float32))
            down = with_global_scale(down, jax.vmap(jnp.multiply)(global_scale(down), factors))
        router_gains = self._vector("router.scale", new.router.norm, times=self._config.hidden**-0.5)
        return dataclasses.replace(
            new,
            norm=self._gains("pre_feedforward_layernorm_2", old.norm),
            router=dataclasses.replace(new.router, norm=router_gains),
            down=down,
            post_norm=self._gains("post_feedforward_layernorm_2", old.post_norm),
        )


def _gate_up_columns(gate_up: Any, halves: list[Columns]) -> Columns:
    """They alternate in one weight, and follow each other in two."""
    return np.stack(halves, axis=-1 if isinstance(gate_up, QuantizedWeight) else 0).ravel()


def _like(old: Any, targets: Sequence[Target]) -> Any:
    """The inverse of `joined.in_order`."""
    values = [target.value for target in targets]
    return type(old)(values) if isinstance(old, list | tuple) else values[0]
