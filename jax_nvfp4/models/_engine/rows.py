"""`Rows`: the sequences in a call of decode, as its program sees them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jax_nvfp4 import sample
from jax_nvfp4.models._decoder import Tables


class Sampling(NamedTuple):
    """Each row's arguments of `sample`."""

    seeds: jax.Array
    temperature: jax.Array
    top_k: jax.Array
    top_p: jax.Array
    min_p: jax.Array


class Rows(NamedTuple):
    """What stays the same from step to step. Shapes are written with B rows, and S tokens in a row of a step."""

    pages: dict[int, jax.Array]  # by window: page tables [B, pages]
    states: jax.Array | None  # [B, slots]: a row's slots of recurrent states, which its positions take in turn
    last_positions: jax.Array  # [B]: the last that it may store, or -1 for a row of padding
    end_tokens: jax.Array  # [B, some], padded with -1
    sampling: Sampling | None  # None compiles the greedy program

    def positions(self, first: jax.Array, count: int) -> jax.Array:
        """[B, count], from `first` on. They are -1 where a row has ended, or has no room."""
        positions = first[:, None] + jnp.arange(count, dtype=jnp.int32)[None]
        return jnp.where((first[:, None] >= 0) & (positions <= self.last_positions[:, None]), positions, -1)

    def tables(self, positions: jax.Array) -> Tables:
        """For storing these `positions` [B, S]. Delta nets keep the states after as many of the last as have slots."""
        if self.states is None:
            return Tables(self.pages)
        slots = self.states.shape[1]
        if slots == 1:
            return Tables(self.pages, self.states[:, 0])
        before = jnp.take_along_axis(self.states, (positions[:, :1] - 1) % slots, axis=1, mode="clip")[:, 0]
        after = jnp.take_along_axis(self.states, positions % slots, axis=1, mode="clip")
        is_kept = (positions >= 0) & (positions > positions.max(axis=1, keepdims=True) - slots)
        return Tables(self.pages, before, jnp.where(is_kept, after, -1))

    def draw(self, logits: jax.Array, positions: jax.Array) -> jax.Array:
        """The tokens [B, S] that follow `positions`, from `logits` [B, S, vocabulary]."""
        if self.sampling is None:
            return jnp.argmax(logits, axis=-1).astype(jnp.int32)
        each = jax.tree.map(lambda setting: jnp.repeat(setting, positions.shape[1], axis=0), self.sampling)
        tokens = sample(logits.reshape(positions.size, -1), positions=positions.ravel(), **each._asdict())
        return tokens.reshape(positions.shape)
