"""Chooses each sequence's next token from its logits."""

import jax
import jax.numpy as jnp


def choose(
    logits: jax.Array, positions: jax.Array, key: jax.Array | None, temperature: jax.Array, top_p: jax.Array | None
) -> jax.Array:
    """Int32 [B] from `logits` [B, vocabulary]. Without a `key` it is greedy, and without `top_p` nothing is sorted."""
    if key is None:
        return jnp.argmax(logits, axis=-1).astype(jnp.int32)
    scaled = (logits - logits.max(axis=-1, keepdims=True)) / temperature
    if top_p is not None:
        scaled = jnp.where(scaled >= _least_of_nucleus(scaled, top_p), scaled, -jnp.inf)

    def draw(row: jax.Array, position: jax.Array, scores: jax.Array) -> jax.Array:
        return jax.random.categorical(jax.random.fold_in(jax.random.fold_in(key, row), position), scores)

    return jax.vmap(draw)(jnp.arange(len(logits)), positions, scaled).astype(jnp.int32)


def _least_of_nucleus(scores: jax.Array, top_p: jax.Array) -> jax.Array:
    """The lowest score among the fewest tokens whose probabilities reach `top_p`."""
    ranked = jnp.sort(scores, axis=-1)[:, ::-1]
    running_total = jnp.cumsum(jax.nn.softmax(ranked), axis=-1)
    last_rank = (running_total < top_p).sum(axis=-1, keepdims=True)
    return jnp.take_along_axis(ranked, last_rank, axis=-1, mode="clip")
