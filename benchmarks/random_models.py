"""What `models.load` would make of a mixture of experts, but drawn on the device.

No weight has a mean, which would favour some experts.
"""

import dataclasses
import itertools
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from model_files import Shape, write_config
from random_weights import drawn

from jax_nvfp4 import QuantizedWeight, models
from jax_nvfp4._weight.convert import from_dense
from jax_nvfp4._weight.synthetic import rescaled
from jax_nvfp4.models import _config
from jax_nvfp4.models._mixers import DELTA_HEAD_DIM, DELTA_TAPS
from jax_nvfp4.models._weights import Attention, DeltaHeads, DeltaNet, Heads, Layer, Mlp, Router, Weights


class Formats(NamedTuple):
    """Routers and a delta net's gates are bf16."""

    experts: str  # a shared one too
    linears: str  # all others in the layers
    embedding: str
    head: str | None  # None is tied


def _ones(*size: int, dtype: Any = jnp.bfloat16) -> jax.Array:
    return jax.device_put(np.ones(size, dtype))


class _Drawer:
    def __init__(self, config: _config.Config, formats: Formats) -> None:
        assert config.mixture and config.family.experts
        self.config, self.formats, self.family, self.hidden = config, formats, config.family, config.hidden
        self.mixture, self.kind = config.mixture, config.family.experts
        self.rng, self.seeds = np.random.default_rng(0), itertools.count()

    def linear(self, inputs: int, outputs: int, joined: bool = False) -> QuantizedWeight:
        return drawn(self.formats.linears, (inputs, outputs), next(self.seeds), joined=joined)

    def small_linear(self, outputs: int) -> QuantizedWeight:
        return from_dense(self.rng.normal(0, self.hidden**-0.5, (outputs, self.hidden)).astype(jnp.bfloat16))

    def bias(self, *size: int) -> jax.Array | None:
        return jax.device_put(self.rng.normal(0, 0.01, size).astype(jnp.bfloat16)) if self.kind.biases else None

    def gate_up_bias(self, experts: int, width: int) -> jax.Array | None:
        """gpt-oss's unit adds 1 to each up, which this takes away again: an expert's result would have a mean."""
        bias = self.bias(experts, 2 * width)
        return None if bias is None else bias - np.tile([0, 1], width).astype(jnp.bfloat16)

    def attention(self, heads: Heads) -> tuple[Attention, int]:
        """It, and how many features it gives."""
        q, kv = self.config.heads * heads.head_dim, heads.kv_heads * heads.head_dim
        return Attention(
            heads=heads,
            qkv=self.linear(self.hidden, q + 2 * kv, joined=True),
            qkv_bias=self.bias(q + 2 * kv),
            q_norm=_ones(heads.head_dim) if self.family.qk_norm else None,
            k_norm=_ones(heads.head_dim) if self.family.qk_norm else None,
            k_scale=_ones(dtype=np.float32),
            v_scale=_ones(dtype=np.float32),
            sinks=_ones(self.config.heads, dtype=np.float32) if self.family.sinks else None,
            gate=self.linear(self.hidden, q) if self.family.gated_attention else None,
        ), q

    def delta_net(self, heads: DeltaHeads) -> tuple[DeltaNet, int]:
        """Its taps are small, since the SiLU of larger values would have a mean."""
        k, v = heads.key_heads * DELTA_HEAD_DIM, heads.value_heads * DELTA_HEAD_DIM
        return DeltaNet(
            heads=heads,
            projections=[
                self.linear(self.hidden, 2 * k + 2 * v, joined=True),
                self.small_linear(2 * heads.value_heads),
            ],
            conv=jax.device_put(self.rng.normal(0, 0.05, (2 * k + v, DELTA_TAPS)).astype(np.float32)),
            a_log=jax.device_put(np.full(heads.value_heads, -2, np.float32)),
            dt_bias=_ones(heads.value_heads, dtype=np.float32),
            norm=_ones(DELTA_HEAD_DIM),
        ), v

    def mlps(self) -> list[Mlp]:
        """A shared expert has the others' width, so it is the last of their stack."""
        hidden, inner, format, shared = self.hidden, self.mixture.width, self.formats.experts, int(self.kind.shared)
        count, own_norm = self.mixture.experts + shared, _ones(hidden) if self.kind.beside_mlp else None
        router = Router(
            weight=self.small_linear(count),
            bias=self.bias(count),
            norm=own_norm,
            top_k=self.mixture.top_k,
            shared=shared,
        )
        routed = Mlp(
            norm=_ones(hidden),
            router=router,
            gate_up=drawn(format, (count, hidden, 2 * inner), next(self.seeds), joined=format == "nvfp4"),
            gate_up_bias=self.gate_up_bias(count, inner),
            glu=self.family.glu,
            down=drawn(format, (count, inner, hidden), next(self.seeds)),
            down_bias=self.bias(count, hidden),
            post_norm=own_norm,
        )
        if not self.kind.beside_mlp:
            return [routed]
        width = self.config.intermediate
        gate_up, down = self.linear(hidden, 2 * width, joined=True), self.linear(width, hidden)
        return [dataclasses.replace(routed, router=None, gate_up=gate_up, down=down), routed]

    def layer(self, heads: Heads | DeltaHeads) -> Layer:
        hidden = self.hidden
        mixer, features = self.attention(heads) if isinstance(heads, Heads) else self.delta_net(heads)
        layer = Layer(_ones(hidden), mixer, self.linear(features, hidden), self.bias(hidden), self.mlps())
        if not self.family.sandwich:
            return layer
        return layer._replace(
            mixer_post_norm=_ones(hidden), mlps_post_norm=_ones(hidden), scale=_ones(dtype=np.float32)
        )


def random_model(shape: Shape, formats: Formats) -> models.Model:
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), shape)
        config = _config.from_folder(Path(folder))
    drawer, table, root = _Drawer(config, formats), (shape.hidden, shape.vocabulary), np.float32(shape.hidden**0.5)
    embedding = drawn(formats.embedding, table, next(drawer.seeds), gain=root)
    head = drawn(formats.head, table, next(drawer.seeds)) if formats.head else rescaled(embedding, 1 / root)
    layers = list(map(drawer.layer, config.mixers))
    weights = Weights(embedding, layers, _ones(shape.hidden), head, config.eps, config.logit_cap)
    return models.Model(config, weights, np.dtype(jnp.float8_e4m3fn if config.quantized_cache else jnp.bfloat16))
