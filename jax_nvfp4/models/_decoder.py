"""The forward pass of every family, in public operations but for training's `dense_matmul` and `recomputed`.

Every sum is inside one of those operations, and XLA only looks values up. So on the GPU a token's result has the same
bits in a prompt as in a decode step, whatever shares the call. `_weights.py` has what it reads. Shapes are written with
B rows of S tokens each.

On a mesh each device runs this on its part of the weights, and `split` is not None. The residual stream is whole on
every device, so the products that add to it are first summed over the devices, in a fixed order.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_nvfp4 import (
    DeltaState,
    PagedKVCache,
    QuantizedWeight,
    chain,
    embed,
    expert_matmul,
    fused_qkv,
    gated_delta_rule,
    log_softmax,
    matmul,
    paged_attention,
    rms_norm,
    route,
)
from jax_nvfp4._ops.dense import dense_matmul
from jax_nvfp4._ops.recompute import recomputed
from jax_nvfp4._weight.weight import pre_quant_scale
from jax_nvfp4.models._mesh import collectives
from jax_nvfp4.models._pages import NO_WINDOW, PAGE_SIZE
from jax_nvfp4.models._weights import Adapted, Attention, DeltaNet, Layer, Mlp, Mtp, Router, Split, Weights

# A decode step makes one custom call of this many layers. More save launches, and hold more intermediate results.
LAYERS_PER_CALL = 4
_MOST_TOKENS_IN_ONE_CALL = 2  # up to which all layers share one, for the resident kernel
_MOST_STEP_TOKENS = 8  # in a row of a decode step, drafts included. A call with more is a prefill.

KV = tuple[jax.Array, jax.Array]  # pages of keys and of values
Cache = list[KV | DeltaState]  # what each layer remembers of the sequences
Product = Callable[..., jax.Array]  # a `matmul` or an `expert_matmul` that lacks its last arguments


class Tables(NamedTuple):
    """Where each row's sequence is in the cache. Layers with a window have a table of their own, to keep less."""

    pages: dict[int, jax.Array]  # by window: page tables [B, pages]
    states: jax.Array | None = None  # [B]: the slot that a delta net continues from
    saved_states: jax.Array | None = None  # [B, S]: as `save_slots`; by default a row ends in the slot it began in


class _Places(NamedTuple):
    """Where the tokens are, in their sequences and in the cache. Every layer reads the same."""

    tables: Tables
    positions: jax.Array  # [B, S], negative for padding
    slots: dict[int, jax.Array]  # by window: [B, S], in the pages
    ropes: list[tuple[jax.Array, jax.Array]]  # for each table, cosines and sines [B, S, angles]
    starts: jax.Array  # [B]: the position of its first token
    lengths: jax.Array  # [B]: how many tokens come before its padding


def forward(
    weights: Weights, cache: Cache, ropes: list[jax.Array], tables: Tables, tokens: jax.Array, positions: jax.Array
) -> tuple[jax.Array, Cache]:
    """Stores `tokens` [B, S] in the cache, and gives their float32 residual stream [B, S, hidden].

    Each of `ropes` is a table of cosines and sines, [2, positions, angles]. With delta nets, each row must continue a
    sequence of its own from where it stopped.
    """
    x = _embed(weights, tokens)
    return _all_layers(x, weights, cache, _places(ropes, tables, positions))


def forward_recomputed(
    weights: Weights,
    cache: Cache,
    ropes: list[jax.Array],
    tables: Tables,
    tokens: jax.Array,
    positions: jax.Array,
    keep_products: bool,
) -> jax.Array:
    """`forward`'s stream, for a gradient: the backward pass keeps little of each layer, and runs it again."""
    x, at = _embed(weights, tokens), _places(ropes, tables, positions)
    for layer, memory in zip(weights.layers, cache, strict=True):
        x = _recomputed_layer(x, layer, memory, at, weights.eps, keep_products)
    return x


def forward_mtp(
    mtp: Mtp,
    cache: Cache,
    ropes: list[jax.Array],
    tables: Tables,
    hidden: jax.Array,
    following: jax.Array,
    positions: jax.Array,
) -> tuple[jax.Array, Cache]:
    """`forward` for the MTP head. From a token's `last_hidden` and the `following` token, it predicts the one after."""
    own = mtp.decoder
    embedded = rms_norm(_embed(own, following), mtp.embedding_norm, eps=own.eps)
    both = jnp.concatenate([embedded, rms_norm(hidden, mtp.hidden_norm, eps=own.eps)], axis=-1)
    x = matmul(both.astype(jnp.bfloat16), mtp.mix, out_dtype=jnp.float32)
    return _all_layers(x, own, cache, _places(ropes, tables, positions))


def last_hidden(weights: Weights, x: jax.Array) -> jax.Array:
    """The residual stream after the final norm."""
    return rms_norm(x, weights.norm, eps=weights.eps)


def logits(weights: Weights, x: jax.Array) -> jax.Array:
    """Float32 [..., vocabulary], from the residual stream."""
    scores = matmul(x, weights.head, norm=weights.norm, eps=weights.eps)
    if weights.split is not None:
        scores = collectives.all_logits(weights.split, scores)
    if weights.logit_cap is None:
        return scores
    # Without the barrier, XLA could fuse the product into what follows, and round differently in each program.
    return jax.lax.optimization_barrier(weights.logit_cap * jnp.tanh(scores / weights.logit_cap))


def logprobs(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """The log-probability of one token per row of `logits`."""
    return jnp.take_along_axis(log_softmax(logits), tokens[..., None], axis=-1, mode="clip")[..., 0]


def slots_in_pages(page_table: jax.Array, positions: jax.Array) -> jax.Array:
    """Where `positions` [B, S] are among all the pages' tokens, or -1 for padding."""
    page, offset = jnp.divmod(jnp.maximum(positions, 0), PAGE_SIZE)
    slots = jnp.take_along_axis(page_table, page, axis=1, mode="clip") * PAGE_SIZE + offset
    return jnp.where(positions < 0, -1, slots)


def _embed(weights: Weights, tokens: jax.Array) -> jax.Array:
    if weights.split is None:
        return embed(weights.embedding, tokens, dtype=jnp.float32)
    return collectives.look_up(weights.split, weights.embedding, tokens)


def _places(ropes: list[jax.Array], tables: Tables, positions: jax.Array) -> _Places:
    look_up = functools.partial(jnp.take, indices=positions, axis=0, mode="clip")
    return _Places(
        tables=tables,
        positions=positions,
        slots={window: slots_in_pages(table, positions) for window, table in tables.pages.items()},
        ropes=[(look_up(cos), look_up(sin)) for cos, sin in ropes],
        starts=positions[:, 0],
        lengths=jnp.sum(positions >= 0, axis=1, dtype=jnp.int32),
    )


def _all_layers(x: jax.Array, weights: Weights, cache: Cache, at: _Places) -> tuple[jax.Array, Cache]:
    count = LAYERS_PER_CALL if x.shape[1] <= _MOST_STEP_TOKENS else 1
    if x.shape[0] * x.shape[1] <= _MOST_TOKENS_IN_ONE_CALL:
        count = len(cache)
    updated = []
    for i in range(0, len(cache), count):
        x, written = _layers(x, weights.layers[i : i + count], cache[i : i + count], at, weights.eps, weights.split)
        updated += written
    return x, updated


@functools.partial(jax.jit, static_argnames=("eps", "keep_products"))  # so that layers of one shape are traced once
def _recomputed_layer(
    x: jax.Array, layer: Layer, memory: Any, at: _Places, eps: float, keep_products: bool
) -> jax.Array:
    unchained = inspect.unwrap(_layers)  # so that `recomputed` sees the operations
    return recomputed(
        lambda *arguments: unchained(*arguments, eps, None)[0], x, [layer], [memory], at, keep_products=keep_products
    )


@chain
def _layers(
    x: jax.Array, layers: list[Layer], cache: list[Any], at: _Places, eps: float, split: Split | None
) -> tuple[jax.Array, Cache]:
    updated = []
    for layer, memory in zip(layers, cache, strict=True):
        if isinstance(layer.mixer, Attention):
            y, memory = _attention(x, layer.norm, layer.mixer, memory, at, eps)
        else:
            y, memory = _delta_net(x, layer.norm, layer.mixer, memory, at, eps)
        updated.append(memory)
        x = _add(x, functools.partial(_linear, y, layer.out, bias=layer.out_bias), layer.mixer_post_norm, eps, split)
        x = _feed_forward(x, layer, eps, split)
    return x, updated


def _linear(x: jax.Array, w: Any, *, norm: jax.Array | None = None, eps: float = 1e-6, **options: Any) -> jax.Array:
    """`matmul`, for a weight that may have an adapter."""
    if norm is not None:
        options.setdefault("out_dtype", x.dtype)
        x, norm = _shared_norm(x, w, norm, eps)
    w, addend = _with_adapter(x, w, norm, eps)
    return matmul(x, w, norm=norm, eps=eps, addend=addend, **options)


def _shared_norm(x: jax.Array, w: Any, norm: jax.Array, eps: float) -> tuple[jax.Array, jax.Array | None]:
    """Applies the norm ahead of the products, if a weight and its adapter would each repeat it."""
    if not isinstance(w, Adapted):
        return x, norm
    weights = w.weight if isinstance(w.weight, tuple) else [w.weight]
    if any(pre_quant_scale(one) is not None for one in weights):  # which is folded into the gains
        return x, norm
    return rms_norm(x, norm, eps=eps, out_dtype=jnp.bfloat16), None


def _with_adapter(x: jax.Array, w: Any, norm: jax.Array | None, eps: float) -> tuple[Any, jax.Array | None]:
    """The weight itself, and its adapter's term if it has one."""
    if not isinstance(w, Adapted):
        return w, None
    product: Any = matmul if isinstance(w.a, QuantizedWeight) else dense_matmul  # the same bits
    return w.weight, product(product(x, w.a, norm=norm, eps=eps, out_dtype=jnp.bfloat16), w.b)


def _add(
    total: jax.Array | None, product: Product, post_norm: jax.Array | None, eps: float, split: Split | None
) -> jax.Array:
    """`total` plus a product, or plus its norm. On one device, whichever kernel comes last does the adding."""
    if post_norm is None and split is None:
        return product(residual=total, out_dtype=jnp.float32)
    y = product(out_dtype=jnp.float32)
    if split is not None:
        y = collectives.add_up(split, y)
    if post_norm is None:
        return y if total is None else total + y
    return rms_norm(y, post_norm, eps=eps, residual=total)


def _attention(x: jax.Array, gain: jax.Array, w: Attention, kv: KV, at: _Places, eps: float) -> tuple[jax.Array, KV]:
    window = w.heads.window or NO_WINDOW
    gate = None if w.gate is None else _linear(x, w.gate, norm=gain, eps=eps)
    inputs, norm = _shared_norm(x, w.qkv, gain, eps)
    qkv, addend = _with_adapter(inputs, w.qkv, norm, eps)
    q, cache = fused_qkv(
        inputs,
        qkv,
        PagedKVCache(*kv, w.k_scale, w.v_scale),
        at.slots[window],
        norm=norm,
        bias=w.qkv_bias,
        addend=addend,
        q_norm=w.q_norm,
        k_norm=w.k_norm,
        v_norm=w.heads.v_norm,
        rope=at.ropes[w.heads.rope],
        eps=eps,
        out_dtype=x.dtype,
    )
    y = paged_attention(
        q,
        cache,
        at.tables.pages[window],
        at.positions,
        softmax_scale=w.heads.softmax_scale,
        window=w.heads.window,
        sinks=w.sinks,
        gate=None if gate is None else gate.reshape(q.shape),
        out_dtype=jnp.bfloat16,
    )
    return y.reshape(*x.shape[:2], -1), (cache.k, cache.v)


def _delta_net(
    x: jax.Array, gain: jax.Array, w: DeltaNet, state: DeltaState, at: _Places, eps: float
) -> tuple[jax.Array, DeltaState]:
    assert at.tables.states is not None
    return gated_delta_rule(
        [_linear(x, projection, norm=gain, eps=eps) for projection in w.projections],
        state,
        at.tables.states,
        at.starts,
        lengths=at.lengths,
        save_slots=at.tables.saved_states,
        conv=w.conv,
        a_log=w.a_log,
        dt_bias=w.dt_bias,
        norm=w.norm,
        eps=eps,
        tiled_heads=w.heads.tiled,
        out_dtype=jnp.bfloat16,
    )


def _feed_forward(x: jax.Array, layer: Layer, eps: float, split: Split | None) -> jax.Array:
    """The MLPs add to the stream itself, unless their sum goes through a norm first.

    Two MLPs take turns, so that the resident kernel works on one while the other's results cross the GPU.
    """
    scored = [None if mlp.router is None else _score(x, mlp.router, mlp, eps) for mlp in layer.mlps]
    downs = [
        _dense(x, mlp, eps) if own is None else _experts(*own, mlp) for mlp, own in zip(layer.mlps, scored, strict=True)
    ]
    total: Any = x if layer.mlps_post_norm is None else None
    for mlp, down in zip(layer.mlps, downs, strict=True):
        total = _add(total, down, mlp.post_norm, eps, split)
    if layer.mlps_post_norm is None:
        return total
    return rms_norm(total, layer.mlps_post_norm, eps=eps, residual=x, scale=layer.scale)


def _dense(x: jax.Array, mlp: Mlp, eps: float) -> Product:
    hidden = _gated(functools.partial(_linear, x, norm=mlp.norm, eps=eps), mlp)
    return functools.partial(_linear, hidden, mlp.down, bias=mlp.down_bias)


def _score(x: jax.Array, router: Router, mlp: Mlp, eps: float) -> tuple[jax.Array, jax.Array]:
    """The experts' input, and the router's scores."""
    normed = rms_norm(x, mlp.norm, eps=eps, out_dtype=jnp.bfloat16)
    seen = normed if router.norm is None else x
    return normed, matmul(seen, router.weight, norm=router.norm, eps=eps, bias=router.bias, out_dtype=jnp.float32)


def _experts(normed: jax.Array, scores: jax.Array, mlp: Mlp) -> Product:
    router = mlp.router
    assert router is not None
    ids, gates = route(scores, router.top_k, normalize=router.normalize, shared=router.shared)
    if router.own_ids is not None:
        ids = jnp.take(router.own_ids, ids, mode="clip")
    hidden = _gated(functools.partial(expert_matmul, normed, ids=ids), mlp)
    return functools.partial(expert_matmul, hidden, mlp.down, ids, gates=gates, bias=mlp.down_bias)


def _gated(project: Product, mlp: Mlp) -> jax.Array:
    """What goes into `mlp.down`. A gate and an up of different formats, which is rare, leave their unit to XLA."""
    if not isinstance(mlp.gate_up, tuple):
        return project(mlp.gate_up, bias=mlp.gate_up_bias, glu=mlp.glu, out_dtype=jnp.bfloat16)
    biases = mlp.gate_up_bias or (None, None)
    gate, up = (project(w, bias=bias, out_dtype=jnp.float32) for w, bias in zip(mlp.gate_up, biases, strict=True))
    if mlp.glu == "clamped_silu":
        gate, up = jnp.minimum(gate, 7), jnp.clip(up, -7, 7)
        return (gate * jax.nn.sigmoid(1.702 * gate) * (up + 1)).astype(jnp.bfloat16)
    return ({"silu": jax.nn.silu, "gelu": jax.nn.gelu}[mlp.glu](gate) * up).astype(jnp.bfloat16)
