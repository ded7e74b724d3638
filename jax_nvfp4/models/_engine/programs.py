"""The two programs that advance sequences: prefill, and several steps of decode.

Shapes are written with B rows of S tokens each. In decode a row has its newest token, and then its drafts.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_nvfp4 import log_softmax
from jax_nvfp4.models import _decoder
from jax_nvfp4.models._decoder import Tables
from jax_nvfp4.models._engine.drafters import Drafter, Newest, Stored
from jax_nvfp4.models._engine.per_device import per_device
from jax_nvfp4.models._engine.plan import Pace
from jax_nvfp4.models._engine.rows import Rows
from jax_nvfp4.models._network import Flat
from jax_nvfp4.models._weights import Weights

Cache = list[Any]  # the model's entries, and then the drafter's


class Models(NamedTuple):
    weights: Flat[Weights]
    ropes: list[jax.Array]
    drafter: Drafter | None = None
    drafter_ropes: list[jax.Array] | None = None


class Inputs(NamedTuple):
    """What the next step of each row, or of each seat, starts from."""

    tokens: jax.Array  # [B, 1 + the most drafts], with -1 for no draft
    positions: jax.Array  # [B]: that of the first, or -1 once the sequence has ended


class Seating(NamedTuple):
    """The device keeps each sequence's `Inputs` in a seat, so a call can begin before the host has seen the last."""

    seats: jax.Array  # [B], negative for padding
    resumes: jax.Array  # [B]: whether a row takes its inputs from its seat
    given: Inputs  # or else these


class _Step(NamedTuple):
    stored: Stored  # with the drawn tokens as `following`
    is_kept: jax.Array  # [B, S]: whether a drawn token is part of its sequence
    newest: Inputs  # without drafts
    results: jax.Array


@functools.partial(jax.jit, donate_argnames="cache")
@per_device
def prefill(
    models: Models, cache: Cache, tables: Tables, tokens: jax.Array, positions: jax.Array, following: Any = None
) -> tuple[jax.Array, Cache]:
    """Stores the tokens, and gives their residual stream. A drafter needs the `following` token of each."""
    weights = models.weights.tree()
    own, drafters = _split(weights, cache)
    x, own = _decoder.forward(weights, own, models.ropes, tables, tokens, positions)
    if models.drafter is not None:
        stored = Stored(tables, positions, tokens, following, _decoder.last_hidden(weights, x))
        _, drafters = models.drafter.follow(drafters, models.drafter_ropes or [], stored)
    return x, own + drafters


@functools.partial(jax.jit, donate_argnames=("cache", "seated"), static_argnames=("pace", "top_logprobs"))
@per_device
def decode(
    models: Models, cache: Cache, seated: Inputs, seating: Seating, rows: Rows, pace: Pace, top_logprobs: int
) -> tuple[jax.Array, Cache, Inputs]:
    """Takes `pace.rounds` steps. Their results are one array, [rounds, B, S, fields], to reach the host at once."""
    kept = jax.tree.map(lambda leaf: jnp.take(leaf, seating.seats, axis=0, mode="clip"), seated)
    inputs = Inputs(
        tokens=jnp.where(seating.resumes[:, None], kept.tokens, seating.given.tokens),
        positions=jnp.where(seating.resumes, kept.positions, seating.given.positions),
    )
    steps = _steps_with_drafts if pace.drafts else _plain_steps
    results, cache, inputs = steps(models, cache, inputs, rows, pace, top_logprobs)

    def seat(leaf: jax.Array, new: jax.Array) -> jax.Array:
        return leaf.at[seating.seats].set(new, mode="drop", wrap_negative_indices=False)

    return results, cache, jax.tree.map(seat, seated, inputs)


def _plain_steps(
    models: Models, cache: Cache, inputs: Inputs, rows: Rows, pace: Pace, top_logprobs: int
) -> tuple[jax.Array, Cache, Inputs]:
    """A drafter that has been backed off follows all the steps at once, after them."""
    weights = models.weights.tree()
    own, drafters = _split(weights, cache)

    def step(carry: tuple[Cache, Inputs], _: None) -> tuple[tuple[Cache, Inputs], Any]:
        done, own = _step(weights, models.ropes, *carry, rows, top_logprobs)
        return (own, done.newest), (done.results, None if models.drafter is None else done.stored[1:])

    first = inputs._replace(tokens=inputs.tokens[:, :1])
    (own, newest), (results, each_step) = jax.lax.scan(step, (own, first), length=pace.rounds)
    if models.drafter is not None:
        positions, *rest = (array[:, :, 0].swapaxes(0, 1) for array in each_step)
        stored = Stored(rows.tables(positions), positions, *rest)
        _, drafters = models.drafter.follow(drafters, models.drafter_ropes or [], stored)
    no_drafts = jnp.full_like(inputs.tokens[:, 1:], -1)
    return results, own + drafters, newest._replace(tokens=jnp.concatenate([newest.tokens, no_drafts], axis=1))


def _steps_with_drafts(
    models: Models, cache: Cache, inputs: Inputs, rows: Rows, pace: Pace, top_logprobs: int
) -> tuple[jax.Array, Cache, Inputs]:
    """Each step checks the drafts that the last one left, and leaves new ones."""
    weights, drafter, ropes = models.weights.tree(), models.drafter, models.drafter_ropes or []
    assert drafter is not None

    def step(carry: tuple[Cache, Inputs], _: None) -> tuple[tuple[Cache, Inputs], jax.Array]:
        own, drafters = _split(weights, carry[0])
        done, own = _step(weights, models.ropes, own, carry[1], rows, top_logprobs)
        stream, drafters = drafter.follow(drafters, ropes, done.stored)
        newest = Newest(done.newest.tokens[:, 0], done.newest.positions, _last_kept(stream, done.is_kept))
        drafts, drafters = drafter.propose(drafters, ropes, rows, newest, pace.drafts)
        drafts = jnp.where(drafts < weights.vocabulary, drafts, -1)
        tokens = jnp.concatenate([done.newest.tokens, drafts], axis=1)
        return (own + drafters, done.newest._replace(tokens=tokens)), done.results

    (cache, inputs), results = jax.lax.scan(step, (cache, inputs), length=pace.rounds)
    return results, cache, inputs


def _step(
    weights: Weights, ropes: list[jax.Array], cache: Cache, inputs: Inputs, rows: Rows, top_logprobs: int
) -> tuple[_Step, Cache]:
    """Draws the token after each input. It is kept if every draft before it is what a plain step would have drawn.

    What a rejected draft has stored lies past its sequence's end, where nothing reads before it has written.
    """
    positions = jnp.where(_all_so_far(inputs.tokens >= 0), rows.positions(inputs.positions, inputs.tokens.shape[1]), -1)
    tokens, tables = jnp.maximum(inputs.tokens, 0), rows.tables(positions)
    x, cache = _decoder.forward(weights, cache, ropes, tables, tokens, positions)
    logits = _decoder.logits(weights, x)
    drawn = rows.draw(logits, positions)
    logprobs = log_softmax(logits)
    own_logprobs = jnp.take_along_axis(logprobs, drawn[..., None], axis=-1, mode="clip")[..., 0]
    own_logprobs, drawn = jnp.where(drawn < 0, jnp.nan, own_logprobs), jnp.maximum(drawn, 0)  # a row with no answer

    ends = jnp.isnan(own_logprobs) | jnp.any(drawn[..., None] == rows.end_tokens[:, None], axis=-1)
    was_drafted = (tokens[:, 1:] == drawn[:, :-1]) & ~ends[:, :-1]
    is_kept = _all_so_far((positions >= 0) & jnp.pad(was_drafted, [(0, 0), (1, 0)], constant_values=True))
    newest = Inputs(
        tokens=jnp.where(is_kept[:, :1], _last_kept(drawn, is_kept), inputs.tokens[:, :1]),
        positions=jnp.where(jnp.any(is_kept & ends, axis=1), -1, inputs.positions + is_kept.sum(1, dtype=jnp.int32)),
    )

    # The fields of a result, as int32: the token or -1, the top tokens, and then the bits of their log-probabilities.
    chosen, scores = jnp.where(is_kept, drawn, -1)[..., None], own_logprobs[..., None]
    if top_logprobs:
        top_scores, top_tokens = jax.lax.top_k(logprobs, top_logprobs)
        chosen, scores = jnp.concatenate([chosen, top_tokens], -1), jnp.concatenate([scores, top_scores], -1)
    results = jnp.concatenate([chosen, scores.view(jnp.int32)], axis=-1)
    stored = Stored(tables, positions, tokens, drawn, _decoder.last_hidden(weights, x))
    return _Step(stored, is_kept, newest, results), cache


def _split(weights: Weights, cache: Cache) -> tuple[Cache, Cache]:
    return cache[: len(weights.layers)], cache[len(weights.layers) :]


def _all_so_far(flags: jax.Array) -> jax.Array:
    return jax.lax.associative_scan(jnp.logical_and, flags, axis=1)


def _last_kept(values: jax.Array, is_kept: jax.Array) -> jax.Array:
    """From [B, S, ...] to [B, 1, ...]."""
    last = jnp.maximum(is_kept.sum(axis=1, dtype=jnp.int32) - 1, 0)
    return jnp.take_along_axis(values, last.reshape(-1, *[1] * (values.ndim - 1)), axis=1, mode="clip")
