"""The decoder's weights, with the settings that go with them. A part that a family lacks is None."""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax.sharding import Mesh

from jax_nvfp4 import QuantizedWeight


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapted:
    """Stands in for a projection below, and adds `x @ a @ b` to its product. In training, those two are dense."""

    weight: Any
    a: QuantizedWeight | jax.Array
    b: QuantizedWeight | jax.Array


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class Heads:
    """The settings of one layer's attention."""

    kv_heads: int
    head_dim: int
    window: int | None  # how many tokens a query sees, its own included; None is all that came before
    rope: int  # which of the model's RoPE tables it reads
    softmax_scale: float | None  # None is 1 / sqrt(head_dim)
    v_norm: bool
    v_from_k: bool  # whether K's projection serves for V too


class Attention(NamedTuple):
    heads: Heads
    qkv: QuantizedWeight | tuple[QuantizedWeight, QuantizedWeight, QuantizedWeight]  # apart, if they cannot be joined
    qkv_bias: jax.Array | None
    q_norm: jax.Array | None
    k_norm: jax.Array | None
    k_scale: jax.Array
    v_scale: jax.Array
    sinks: jax.Array | None
    gate: QuantizedWeight | None  # the sigmoid of this projection multiplies the result


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaHeads:
    """The settings of a delta net."""

    key_heads: int
    value_heads: int
    tiled: bool  # whether the value heads are in GGUF's order


class DeltaNet(NamedTuple):
    """A recurrent layer, in the place of attention. The names are `gated_delta_rule`'s."""

    heads: DeltaHeads
    projections: list[QuantizedWeight]  # qkv, z, a and b, with neighbours joined where they can be
    conv: jax.Array
    a_log: jax.Array
    dt_bias: jax.Array
    norm: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Router:
    weight: QuantizedWeight
    bias: jax.Array | None = None
    norm: jax.Array | None = None  # gains of its own, if it does not read what its experts read
    own_ids: jax.Array | None = None  # on a mesh: each expert's place in this device's stack, or -1
    top_k: int = dataclasses.field(metadata={"static": True})
    normalize: bool = dataclasses.field(default=True, metadata={"static": True})
    shared: int = dataclasses.field(default=0, metadata={"static": True})  # the last experts, which every token takes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Mlp:
    """Matrices; or with a router, stacks of experts, whose biases have a row for each."""

    norm: jax.Array
    router: Router | None = None
    gate_up: QuantizedWeight | tuple[QuantizedWeight, QuantizedWeight]  # interleaved, or apart
    gate_up_bias: jax.Array | tuple[jax.Array, jax.Array] | None = None  # likewise
    glu: str = dataclasses.field(metadata={"static": True})
    down: QuantizedWeight
    down_bias: jax.Array | None = None
    post_norm: jax.Array | None = None


class Layer(NamedTuple):
    """A mixer, which moves information between tokens, and then MLPs. A `post_norm` is that of a result."""

    norm: jax.Array
    mixer: Attention | DeltaNet
    out: QuantizedWeight
    out_bias: jax.Array | None
    mlps: list[Mlp]  # they read the same stream, and their results are summed
    mixer_post_norm: jax.Array | None = None
    mlps_post_norm: jax.Array | None = None
    scale: jax.Array | None = None  # of the stream, at the layer's end; it comes with `mlps_post_norm`


class Split(NamedTuple):
    """Says that each device of a mesh has a part of the weights. The settings of the heads remain the whole model's."""

    mesh: Mesh
    vocabulary: int  # without the padding of the parts


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    embedding: QuantizedWeight
    layers: list[Layer]  # a list, because `scan` over stacked weights would copy them or lose the CUDA graph
    norm: jax.Array
    head: QuantizedWeight
    eps: float = dataclasses.field(metadata={"static": True})
    logit_cap: float | None = dataclasses.field(metadata={"static": True})
    split: Split | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def vocabulary(self) -> int:
        return self.head.shape[1] if self.split is None else self.split.vocabulary


class Mtp(NamedTuple):
    """Qwen3.5's head for multi-token prediction, which drafts tokens."""

    embedding_norm: jax.Array
    hidden_norm: jax.Array
    mix: QuantizedWeight  # from the two normed vectors, the embedding's first, to the residual stream
    decoder: Weights  # its one attention layer and its final norm, with the model's own embedding and head
