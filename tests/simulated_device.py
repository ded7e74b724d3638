"""Stands in for the device under the engine's scheduler. It runs no model, and checks every read of the cache.

A slot holds a digest of the tokens up to its own, and so does a recurrent state. The "model" draws from that digest.
"""

import collections
import math
import zlib

import numpy as np

from jax_nvfp4.models._engine.plan import MOST_END_TOKENS, STATES, Drawn
from jax_nvfp4.models._engine.sizes import Span, calls_of_plan, prefill_shapes

PAGE, VOCABULARY = 64, 40
POISON = VOCABULARY  # a prompt that holds it fails at its third new token


def digests(tokens):
    """Of each prefix that is not empty."""
    out = [0]
    for token in tokens:
        out.append(extended(out[-1], token))
    return out[1:]


def extended(digest, token):
    return zlib.crc32(bytes([token]), digest)


def draw(digest, settings):
    return zlib.crc32(bytes([settings.seed]), digest) % VOCABULARY


def fails(prompt, count):
    return POISON in prompt and count == 2


def alone(prompt, settings, most):
    """The tokens that a request must get."""
    digest, tokens = digests(prompt)[-1], []
    while len(tokens) < most and not fails(prompt, len(tokens)) and not settings.end_tokens & set(tokens[-1:]):
        tokens.append(draw(digest, settings))
        digest = extended(digest, tokens[-1])
    return tokens


class Device:
    def __init__(self, pools, rng, acceptance):
        self.pools, self.rng, self.acceptance = pools, rng, acceptance
        self.blocks = {name: collections.defaultdict(lambda: np.full(PAGE, -1)) for name in pools}
        self.seats = {}  # the digests of a sequence's tokens, or None once it has ended
        self.tokens_read = 0

    def run(self, plan):
        spans = [Span(i, read.start, read.stop) for i, read in enumerate(plan.reads)]
        for call in calls_of_plan(spans, STATES in self.pools):
            assert call.shape in prefill_shapes(STATES in self.pools)
            assert (call.positions() >= 0).sum() == sum(span.stop - span.start for span in call.spans)
        self.copy(plan.early_copies)
        for read in plan.reads:
            text = digests(read.sequence.tokens[: read.stop])
            self.store(read.sequence, text, read.start, read.state, read.saved_states)
            self.tokens_read += read.stop - read.start
        saved = [slot for read in plan.reads for slot in read.saved_states.values()]
        assert len(saved) == len(set(saved))
        self.copy(plan.late_copies)
        assert len({row.sequence.seat for row in plan.rows}) == len(plan.rows)
        return [self.decode(row, plan.pace) for row in plan.rows]

    def block(self, pool, number):
        assert 0 <= number < self.pools[pool].size
        return self.blocks[pool][number]

    def copy(self, copies):
        """They are done at once, so none may read what another writes."""
        assert not {(copy.pool, copy.source) for copy in copies} & {(copy.pool, copy.target) for copy in copies}
        for pool, source, target in copies:
            self.block(pool, target)[:] = self.block(pool, source)

    def store(self, sequence, text, start, state, saved_states):
        """Stores `text[start:]`, and checks all that those tokens' queries read."""
        for window, pages in sequence.pages.items():
            for position in range(start, len(text)):
                self.block(window, pages[position // PAGE])[position % PAGE] = text[position]
            first = max(0, start - window + 1) if window else 0
            held = np.concatenate([self.block(window, page) for page in pages[first // PAGE : -(-len(text) // PAGE)]])
            assert held[first % PAGE :][: len(text) - first].tolist() == text[first:]
        if STATES in self.pools:
            assert start == 0 or self.block(STATES, state)[0] == text[start - 1]
            for position, slot in saved_states.items():
                self.block(STATES, slot)[0] = text[position]

    def decode(self, row, pace):
        sequence, settings, prompt = row.sequence, row.sequence.settings, row.sequence.request._prompt
        text = self.seats[sequence.seat] if row.resumes else digests(sequence.tokens)
        ends = settings.end_tokens if len(settings.end_tokens) <= MOST_END_TOKENS else ()
        tokens, logprobs, steps = [], [], 0
        while steps < pace.rounds and text and len(text) - 1 <= row.last_position:
            steps += 1
            start, guessed = len(text) - 1, list(text)
            for _ in range(min(pace.drafts, row.last_position - start)):
                is_right = self.rng.random() < self.acceptance
                guessed.append(extended(guessed[-1], draw(guessed[-1], settings) + (not is_right)))
            after = sequence.state_after if sequence.states else lambda _: None
            self.store(sequence, guessed, start, after(start), {at: after(at + 1) for at in range(start, len(guessed))})
            while text and text == guessed[: len(text)]:
                tokens.append(draw(text[-1], settings))
                logprobs.append(math.nan if fails(prompt, len(text) - len(prompt)) else -1.0)
                has_ended = tokens[-1] in ends or math.isnan(logprobs[-1])
                text = None if has_ended else [*text, extended(text[-1], tokens[-1])]
        self.seats[sequence.seat] = text
        return Drawn(tokens, logprobs, [], steps)
