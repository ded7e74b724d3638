"""The forward pass of every family, in public operations alone.

Every sum is inside one of those operations, and XLA only looks values up. So on the GPU a token's result has the same
bits in a prompt as in a decode step, whatever shares the call. Shapes are written with B rows of S tokens each.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_nvfp4 import (
    PagedKVCache,
    QuantizedWeight,
    chain,
    embed,
    expert_matmul,
    fused_qkv,
    log_softmax,
    matmul,
    paged_attention,
    rms_norm,
    route,
)

# A decode step makes one custom call of this many layers. More save launches, and hold more intermediate results.
LAYERS_PER_CALL = 4


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Attention:
    """The settings in which one layer's attention may differ from another's."""

    window: int | None  # how many tokens a query sees, its own included; None is all that came before
    rope: int  # which of the model's RoPE tables it reads


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mlp:
    """Matrices; or for a mixture of experts, stacks of them, whose biases have a row for each expert."""

    gate_up: QuantizedWeight | tuple[QuantizedWeight, QuantizedWeight]  # interleaved, or apart
    gate_up_bias: jax.Array | tuple[jax.Array, jax.Array] | None  # likewise
    down: QuantizedWeight
    down_bias: jax.Array | None
    glu: str = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Router:
    weight: QuantizedWeight
    bias: jax.Array | None
    top_k: int = dataclasses.field(metadata={"static": True})
    normalize: bool = dataclasses.field(metadata={"static": True})


class Layer(NamedTuple):
    attention: Attention
    attention_norm: jax.Array
    qkv: QuantizedWeight | tuple[QuantizedWeight, QuantizedWeight, QuantizedWeight]  # apart, if they cannot be joined
    qkv_bias: jax.Array | None
    q_norm: jax.Array | None
    k_norm: jax.Array | None
    k_scale: jax.Array
    v_scale: jax.Array
    sinks: jax.Array | None
    out: QuantizedWeight
    out_bias: jax.Array | None
    mlp_norm: jax.Array
    router: Router | None  # with one, `mlp` holds experts
    mlp: Mlp


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Weights:
    embedding: QuantizedWeight
    layers: list[Layer]  # a list, because `scan` over stacked weights would copy them or lose the CUDA graph
    norm: jax.Array
    head: QuantizedWeight
    eps: float = dataclasses.field(metadata={"static": True})


class Places(NamedTuple):
    """Where the tokens are, in their sequences and in the cache. Every layer reads the same."""

    page_table: jax.Array  # [B, pages]
    positions: jax.Array  # [B, S], negative for padding
    slots: jax.Array  # [B, S]
    ropes: list[tuple[jax.Array, jax.Array]]  # for each table, cosines and sines [B, S, head_dim / 2]


KV = tuple[jax.Array, jax.Array]  # one layer's pages of keys and of values


def forward(
    weights: Weights,
    cache: list[KV],
    ropes: list[jax.Array],
    page_table: jax.Array,
    tokens: jax.Array,
    positions: jax.Array,
) -> tuple[jax.Array, list[KV]]:
    """Stores `tokens` [B, S] in the cache, and gives their float32 residual stream [B, S, hidden].

    Each of `ropes` is a table of cosines and sines, [2, positions, head_dim / 2].
    """
    page_size = cache[0][0].shape[1]
    page, offset = jnp.divmod(jnp.maximum(positions, 0), page_size)
    slots = jnp.take_along_axis(page_table, page, axis=1, mode="clip") * page_size + offset
    look_up = functools.partial(jnp.take, indices=positions, axis=0, mode="clip")
    turns = [(look_up(cos), look_up(sin)) for cos, sin in ropes]
    places = Places(page_table, positions, jnp.where(positions < 0, -1, slots), turns)

    x = embed(weights.embedding, tokens, dtype=jnp.float32)
    count = LAYERS_PER_CALL if tokens.shape[1] == 1 else 1
    updated = []
    for i in range(0, len(cache), count):
        x, written = _layers(x, weights.layers[i : i + count], cache[i : i + count], places, weights.eps)
        updated += written
    return x, updated


def logits(weights: Weights, x: jax.Array) -> jax.Array:
    """Float32 [..., vocabulary], from the residual stream."""
    return matmul(x, weights.head, norm=weights.norm, eps=weights.eps)


def logprobs(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """The log-probability of one token per row of `logits`."""
    return jnp.take_along_axis(log_softmax(logits), tokens[..., None], axis=-1, mode="clip")[..., 0]


@chain
def _layers(x: jax.Array, layers: list[Layer], cache: list[KV], at: Places, eps: float) -> tuple[jax.Array, list[KV]]:
    updated = []
    for layer, kv in zip(layers, cache, strict=True):
        x, kv = _attention(x, layer, kv, at, eps)
        if layer.router is None:
            x = _mlp(x, layer.mlp_norm, layer.mlp, eps)
        else:
            x = _experts(x, layer.mlp_norm, layer.router, layer.mlp, eps)
        updated.append(kv)
    return x, updated


def _attention(x: jax.Array, layer: Layer, kv: KV, at: Places, eps: float) -> tuple[jax.Array, KV]:
    q, cache = fused_qkv(
        x,
        layer.qkv,
        PagedKVCache(*kv, layer.k_scale, layer.v_scale),
        at.slots,
        norm=layer.attention_norm,
        bias=layer.qkv_bias,
        q_norm=layer.q_norm,
        k_norm=layer.k_norm,
        rope=at.ropes[layer.attention.rope],
        eps=eps,
    )
    window = layer.attention.window
    y = paged_attention(q, cache, at.page_table, at.positions, window=window, sinks=layer.sinks, out_dtype=jnp.bfloat16)
    return matmul(y.reshape(*x.shape[:2], -1), layer.out, bias=layer.out_bias, residual=x), (cache.k, cache.v)


def _mlp(x: jax.Array, gain: jax.Array, mlp: Mlp, eps: float) -> jax.Array:
    hidden = _gated(functools.partial(matmul, x, norm=gain, eps=eps), mlp)
    return matmul(hidden, mlp.down, bias=mlp.down_bias, residual=x)


def _experts(x: jax.Array, gain: jax.Array, router: Router, mlp: Mlp, eps: float) -> jax.Array:
    normed = rms_norm(x, gain, eps=eps, out_dtype=jnp.bfloat16)
    scores = matmul(normed, router.weight, bias=router.bias, out_dtype=jnp.float32)
    ids, gates = route(scores, router.top_k, normalize=router.normalize)
    hidden = _gated(functools.partial(expert_matmul, normed, ids=ids), mlp)
    return expert_matmul(hidden, mlp.down, ids, gates=gates, bias=mlp.down_bias, residual=x)


def _gated(project: Callable[..., jax.Array], mlp: Mlp) -> jax.Array:
    """What goes into `mlp.down`. `project` multiplies the activations by a weight."""
    if isinstance(mlp.gate_up, QuantizedWeight):
        return project(mlp.gate_up, bias=mlp.gate_up_bias, glu=mlp.glu, out_dtype=jnp.bfloat16)
    biases = mlp.gate_up_bias or (None, None)
    gate, up = (project(w, bias=bias, out_dtype=jnp.float32) for w, bias in zip(mlp.gate_up, biases, strict=True))
    if mlp.glu == "silu":
        return (jax.nn.silu(gate) * up).astype(jnp.bfloat16)
    assert mlp.glu == "clamped_silu"
    gate, up = jnp.minimum(gate, 7), jnp.clip(up, -7, 7)
    return (gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)).astype(jnp.bfloat16)
