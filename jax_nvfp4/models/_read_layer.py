"""Reads one layer's tensors, and arranges them so that the decoder needs nothing between its kernels."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import jax_nvfp4
from jax_nvfp4 import QuantizedWeight
from jax_nvfp4._weight.convert import from_dense
from jax_nvfp4._weight.join import join_stacks, take_outputs
from jax_nvfp4._weight.weight import global_scale, pre_quant_scale, with_global_scale
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._experts import StoredExperts
from jax_nvfp4.models._families import names as naming
from jax_nvfp4.models._layout import layer_shapes
from jax_nvfp4.models._quantize import DENSE_FORMATS, quantize_together
from jax_nvfp4.models._tensors import Tensors
from jax_nvfp4.models._weights import Attention, DeltaHeads, DeltaNet, Heads, Layer, Mlp, Router


def gains(tensors: Tensors, config: Config, name: str, shape: tuple[int, ...]) -> jax.Array:
    """A norm's. Where they are stored as their distance from 1, the sum needs float32."""
    if config.family.gains_from_zero and not tensors.is_gguf:
        return jax.device_put(1 + tensors.floats(name, shape))
    return tensors.take(name, shape)


def rescaled(w: QuantizedWeight, factors: Any) -> QuantizedWeight:
    """A matrix times a number, or a stack times one for each expert. The packed values are shared."""
    return with_global_scale(w, jax.device_put((np.asarray(global_scale(w)).T * np.float32(factors)).T))


class LayerReader:
    """`scaled_cache` says that the cache is FP8, and `quantize` is `load`'s."""

    def __init__(self, tensors: Tensors, config: Config, index: int, quantize: str | None, scaled_cache: bool) -> None:
        self._tensors, self._config, self._index = tensors, config, index
        self._quantize, self._scaled_cache = quantize, scaled_cache
        self._prefix = f"model.layers.{index}."
        self._shapes = layer_shapes(tensors, config, index)

    def layer(self) -> Layer:
        mlps = self._mlps()  # the largest first
        heads = self._config.mixers[self._index]
        out = naming.OUT if isinstance(heads, Heads) else naming.DELTA_OUT
        layer = Layer(
            norm=self._gains("input_layernorm"),
            mixer=self._attention(heads) if isinstance(heads, Heads) else self._delta_net(heads),
            out=self._linears(out)[0],
            out_bias=self._take(f"{out[0]}.bias"),
            mlps=mlps,
        )
        if not self._config.family.sandwich:
            return layer
        return layer._replace(
            mixer_post_norm=self._gains("post_attention_layernorm"),
            mlps_post_norm=self._gains("post_feedforward_layernorm"),
            scale=jax.device_put(self._floats("layer_scalar")),
        )

    # Tensors, by their names in the layer. One that this layer does not have is None, or is left out of a list.

    def _take(self, name: str) -> Any:
        return self._tensors.take(self._prefix + name, self._shapes[name]) if name in self._shapes else None

    def _floats(self, name: str) -> NDArray[np.float32]:
        return self._tensors.floats(self._prefix + name, self._shapes[name])

    def _gains(self, norm: str) -> Any:
        shape = self._shapes.get(f"{norm}.weight")
        return shape and gains(self._tensors, self._config, f"{self._prefix}{norm}.weight", shape)

    def _linears(self, names: Sequence[str]) -> list[QuantizedWeight]:
        weights = [self._take(f"{name}.weight") for name in names if f"{name}.weight" in self._shapes]
        return _as_asked(self._prefix + "/".join(names), weights, self._quantize)

    def _biases(self, names: Sequence[str]) -> list[jax.Array]:
        return [self._take(f"{name}.bias") for name in names if f"{name}.bias" in self._shapes]

    # Mixers

    def _attention(self, heads: Heads) -> Attention:
        weights, biases, gate = self._linears(naming.QKV), self._biases(naming.QKV), None
        if heads.v_from_k:
            weights, biases = weights + weights[1:], biases + biases[1:]
        if self._config.family.gated_attention:
            rows = np.arange(weights[0].shape[1]).reshape(-1, 2, heads.head_dim)
            weights[0], gate = (take_outputs(weights[0], rows[:, half].ravel()) for half in (0, 1))
        q, k, v = weights
        prefix = f"{self._prefix}self_attn."
        k_scale, v_scale = _kv_scales(self._tensors, prefix) if self._scaled_cache else jnp.ones(2, jnp.float32)
        return Attention(
            heads=heads,
            qkv=jax_nvfp4.concatenate(weights) if _joinable(q, k, v) else (q, k, v),
            qkv_bias=jnp.concatenate(biases) if biases else None,
            q_norm=self._gains("self_attn.q_norm"),
            k_norm=self._gains("self_attn.k_norm"),
            k_scale=k_scale,
            v_scale=v_scale,
            sinks=self._take(naming.SINKS),
            gate=gate,
        )

    def _delta_net(self, heads: DeltaHeads) -> DeltaNet:
        groups: list[list[QuantizedWeight]] = []
        for w in self._linears(naming.DELTA_IN) + [self._take(f"{name}.weight") for name in naming.DELTA_GATES]:
            if groups and _joinable(*groups[-1], w):
                groups[-1].append(w)
            else:
                groups.append([w])
        a_log = self._floats("linear_attn.A_log")
        if self._tensors.is_gguf:  # which holds -exp(A_log)
            if not (a_log < 0).all():
                raise ValueError(f"{self._tensors.path}: tensor 'blk.{self._index}.ssm_a' must be negative throughout")
            a_log = np.log(-a_log)
        return DeltaNet(
            heads=heads,
            projections=[jax_nvfp4.concatenate(group) for group in groups],
            conv=jax.device_put(self._floats(f"{naming.CONV}.weight")),
            a_log=jax.device_put(a_log),
            dt_bias=jax.device_put(self._floats("linear_attn.dt_bias")),
            norm=self._take("linear_attn.norm.weight"),  # the one norm of its family whose weights are its gains
        )

    # MLPs

    def _mlps(self) -> list[Mlp]:
        family = self._config.family
        norm = self._gains("pre_feedforward_layernorm" if family.sandwich else "post_attention_layernorm")
        if not self._config.has_experts(self._index):
            return [self._dense(norm, naming.GATE_UP, naming.DOWN)]
        assert family.experts
        if family.experts.beside_mlp:
            return self._mlp_and_experts(norm)
        routed = self._routed(norm)
        return _with_shared(routed, self._shared(norm)) if family.experts.shared else [routed]

    def _dense(self, norm: jax.Array, gate_up_names: Sequence[str], down_names: Sequence[str]) -> Mlp:
        gate_up, bias = _interleaved(self._linears(gate_up_names), self._biases(gate_up_names))
        return Mlp(
            norm=norm,
            gate_up=gate_up,
            gate_up_bias=bias,
            glu=self._config.family.glu,
            down=self._linears(down_names)[0],
            down_bias=self._take(f"{down_names[0]}.bias"),
        )

    def _routed(self, norm: jax.Array) -> Mlp:
        mixture, family = self._config.mixture, self._config.family
        assert mixture and family.experts
        stored = StoredExperts(self._tensors, self._config, self._prefix)
        gate_up, bias = _interleaved(_as_asked(stored.name, stored.gate_up(), self._quantize), stored.gate_up_biases())
        [down] = _as_asked(stored.name, [stored.down()], self._quantize)
        router = Router(
            weight=self._take(f"{family.experts.router}.weight"),
            bias=self._take(f"{family.experts.router}.bias"),
            top_k=mixture.top_k,
            normalize=mixture.normalize,
        )
        return Mlp(
            norm=norm,
            router=router,
            gate_up=gate_up,
            gate_up_bias=bias,
            glu=family.glu,
            down=down,
            down_bias=stored.down_bias(),
        )

    def _shared(self, norm: jax.Array) -> Mlp:
        """Qwen's shared expert, as a mixture of that one."""
        name = f"{naming.SHARED_GATE}.weight"
        # GGUF stores this matrix of one output as a vector.
        gate = from_dense(self._floats(name).T) if self._tensors.is_gguf else self._take(name)
        mlp = self._dense(norm, naming.SHARED_GATE_UP, naming.SHARED_DOWN)
        gate_up, down = jax.tree.map(lambda leaf: leaf[None], (mlp.gate_up, mlp.down))
        return dataclasses.replace(mlp, router=Router(weight=gate, top_k=0, shared=1), gate_up=gate_up, down=down)

    def _mlp_and_experts(self, norm: jax.Array) -> list[Mlp]:
        """Gemma's. The router's scale is the gain of a norm, and each expert's goes into its last product."""
        routed = self._routed(self._gains("pre_feedforward_layernorm_2"))
        assert routed.router
        router_gains = jax.device_put(self._floats("router.scale") * np.float32(self._config.hidden**-0.5))
        scales = self._floats(naming.EXPERT_SCALES) if naming.EXPERT_SCALES in self._shapes else 1
        routed = dataclasses.replace(
            routed,
            router=dataclasses.replace(routed.router, norm=router_gains),
            down=rescaled(routed.down, scales),
            post_norm=self._gains("post_feedforward_layernorm_2"),
        )
        dense = self._dense(norm, naming.GATE_UP, naming.DOWN)
        return [dataclasses.replace(dense, post_norm=self._gains("post_feedforward_layernorm_1")), routed]


def _with_shared(routed: Mlp, shared: Mlp) -> list[Mlp]:
    """A shared expert of the others' width and formats becomes the last of their stack, which saves its kernels."""
    assert routed.router and shared.router

    def stackable(a: Any, b: Any) -> bool:
        plain = all(isinstance(w, QuantizedWeight) and pre_quant_scale(w) is None for w in (a, b))
        return plain and (a.format, a.shape[1:]) == (b.format, b.shape[1:])

    routers = [routed.router.weight, shared.router.weight]
    if not (stackable(routed.gate_up, shared.gate_up) and stackable(routed.down, shared.down) and _joinable(*routers)):
        return [routed, shared]
    router = dataclasses.replace(routed.router, weight=jax_nvfp4.concatenate(routers), shared=1)
    gate_up, down = join_stacks(routed.gate_up, shared.gate_up), join_stacks(routed.down, shared.down)
    return [dataclasses.replace(routed, router=router, gate_up=gate_up, down=down)]


def _as_asked(name: str, weights: list[QuantizedWeight], quantize: str | None) -> list[QuantizedWeight]:
    """Linears that read the same activations. With `quantize`, those that are unquantized get that format."""
    dense = [w for w in weights if w.format in DENSE_FORMATS]
    if not (quantize and dense):
        return weights
    quantized = iter(quantize_together(name, dense, quantize))
    return [next(quantized) if w.format in DENSE_FORMATS else w for w in weights]


def _interleaved(weights: list[QuantizedWeight], biases: list[jax.Array]) -> tuple[Any, Any]:
    """`Mlp`'s `gate_up` and its bias, from a gate and an up, or from one weight that is interleaved already."""
    if len(weights) == 1:
        return weights[0], biases[0] if biases else None
    if not _joinable(*weights):
        return tuple(weights), tuple(biases) or None
    bias = jnp.stack(biases, axis=-1).reshape(*biases[0].shape[:-1], -1) if biases else None
    return jax_nvfp4.interleave(*weights), bias


def _joinable(first: QuantizedWeight, *others: QuantizedWeight) -> bool:
    smoothing: list[Any] = [pre_quant_scale(w) for w in (first, *others)]
    return all(w.format == first.format for w in others) and all(np.array_equal(smoothing[0], s) for s in smoothing)


def _kv_scales(tensors: Tensors, prefix: str) -> list[jax.Array]:
    """The scales of K and V in an FP8 cache. They are 1 for a checkpoint that has none."""
    names = [
        next((name for s in naming.KV_SCALES if (name := prefix + s.format(kind)) in tensors), "") for kind in "kv"
    ]
    values = dict.fromkeys(names, np.ones(1, np.float32))
    if all(names):
        values = {name: np.asarray(tensors.take(name), np.float32).ravel() for name in values}
    elif any(names):
        raise ValueError(f"{tensors.path}: tensor {''.join(names)!r} has no counterpart; K and V each need a scale")
    for name, value in values.items():
        if value.size != 1 or not 0 < value[0] < np.inf:
            raise ValueError(
                f"{tensors.path}: tensor {name!r} is {value[:4].tolist()}, but an FP8 cache takes one positive scale "
                "for all heads; use a bfloat16 cache"
            )
    return [jnp.asarray(values[name][0]) for name in names]
