"""The three ways to draft tokens. Each runs on the device, inside the model's programs, with entries in its cache.

A drafter `follow`s every token that the model stores, in prefill and in decode, and after a step it can `propose` the
tokens that come next. It draws with the model's own seeds and settings, so where the two have like logits they draw
alike. A draft is only ever a guess: no result depends on anything here.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_nvfp4.models import _decoder
from jax_nvfp4.models._decoder import Tables
from jax_nvfp4.models._engine.rows import Rows
from jax_nvfp4.models._network import Flat
from jax_nvfp4.models._pages import NO_WINDOW
from jax_nvfp4.models._weights import Mtp, Weights

_LONGEST_MATCH = 8  # tokens that `Lookup` compares

Cache = list[Any]
Ropes = list[jax.Array]


class Stored(NamedTuple):
    """What the model has just stored: B rows of S tokens."""

    tables: Tables
    positions: jax.Array
    tokens: jax.Array
    following: jax.Array  # the token after each
    hidden: jax.Array  # the model's `last_hidden`


class Newest(NamedTuple):
    """Each row's token that is not stored yet, from which drafts go on."""

    tokens: jax.Array  # [B]
    positions: jax.Array  # [B]
    stream: jax.Array  # [B, 1, hidden]: what `follow` gave for the token before


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Lookup:
    """Drafts what came after the longest earlier match of a sequence's end. Its one entry is pages of token ids."""

    def follow(self, cache: Cache, ropes: Ropes, stored: Stored) -> tuple[jax.Array, Cache]:
        [pages] = cache
        slots = _decoder.slots_in_pages(stored.tables.pages[NO_WINDOW], stored.positions)
        written = pages.ravel().at[slots].set(stored.tokens, mode="drop", wrap_negative_indices=False)
        return stored.hidden, [written.reshape(pages.shape)]

    def propose(self, cache: Cache, ropes: Ropes, rows: Rows, newest: Newest, count: int) -> tuple[jax.Array, Cache]:
        table, end = rows.pages[NO_WINDOW], newest.positions[:, None]
        text = jnp.take(cache[0], table, axis=0, mode="clip").reshape(len(table), -1)
        length = text.shape[1]
        places = jnp.arange(length, dtype=jnp.int32)[None]
        text = jnp.where(places < end, text, jnp.where(places == end, newest.tokens[:, None], -1))

        def look_up(indices: jax.Array) -> jax.Array:
            return jnp.take_along_axis(text, indices, axis=1, mode="clip")

        # For each earlier place, how many of the tokens up to it equal those up to the end.
        still_equal, matched = places < end, jnp.zeros_like(text)
        for back in range(_LONGEST_MATCH):
            still_equal &= (places >= back) & (jnp.roll(text, back, axis=1) == look_up(end - back))
            matched += still_equal.astype(jnp.int32)
        best = jnp.max(matched * length + places, axis=1, keepdims=True)  # the longest, and of those the latest
        place = best % length
        # A match near the end has little after it. Then the text is taken to repeat.
        offsets = jnp.arange(count, dtype=jnp.int32)[None] % jnp.maximum(end - place, 1)
        drafts = look_up(place + 1 + offsets)
        return jnp.where(best >= length, drafts, -1), cache


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SmallerModel:
    """Drafts by decoding with another model."""

    weights: Flat[Weights]

    def follow(self, cache: Cache, ropes: Ropes, stored: Stored) -> tuple[jax.Array, Cache]:
        return self._forward(cache, ropes, stored.tables, stored.tokens, stored.positions)

    def propose(self, cache: Cache, ropes: Ropes, rows: Rows, newest: Newest, count: int) -> tuple[jax.Array, Cache]:
        def step(carry: tuple[jax.Array, Cache], positions: jax.Array) -> tuple[tuple[jax.Array, Cache], jax.Array]:
            x, cache = self._forward(carry[1], ropes, rows.tables(positions), carry[0], positions)
            tokens = rows.draw(_decoder.logits(self.weights.tree(), x), positions)
            return (tokens, cache), tokens[:, 0]

        positions = rows.positions(newest.positions, count).T[..., None]  # [count, B, 1]
        (_, cache), drafts = jax.lax.scan(step, (newest.tokens[:, None], cache), positions)
        return drafts.T, cache

    def _forward(
        self, cache: Cache, ropes: Ropes, tables: Tables, tokens: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, Cache]:
        weights = self.weights.tree()
        known = jnp.clip(tokens, 0, weights.vocabulary - 1)  # the larger model's vocabulary may be padded further
        return _decoder.forward(weights, cache, ropes, tables, known, positions)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MtpHead:
    """Drafts with the checkpoint's own head. Its stream at a position predicts the token two places on."""

    weights: Flat[Mtp]

    def follow(self, cache: Cache, ropes: Ropes, stored: Stored) -> tuple[jax.Array, Cache]:
        inputs = stored.tables, stored.hidden, stored.following, stored.positions
        return _decoder.forward_mtp(self.weights.tree(), cache, ropes, *inputs)

    def propose(self, cache: Cache, ropes: Ropes, rows: Rows, newest: Newest, count: int) -> tuple[jax.Array, Cache]:
        mtp, x, drafts = self.weights.tree(), newest.stream, []
        for positions in jnp.split(rows.positions(newest.positions, count), count, axis=1):
            drafts.append(rows.draw(_decoder.logits(mtp.decoder, x), positions))
            if len(drafts) < count:
                inputs = rows.tables(positions), _decoder.last_hidden(mtp.decoder, x), jnp.maximum(drafts[-1], 0)
                x, cache = _decoder.forward_mtp(mtp, cache, ropes, *inputs, positions)
        return jnp.concatenate(drafts, axis=1), cache


Drafter = Lookup | SmallerModel | MtpHead
