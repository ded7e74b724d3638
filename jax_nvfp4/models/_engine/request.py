"""`Request`: one prompt's continuation, as its owner sees it."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from jax_nvfp4.models._engine.settings import Settings


class Request:
    """What `Engine.submit` returns. Its results grow as the engine steps.

    Attributes:
      top_logprobs: for each new token, the likeliest tokens with their log-probabilities, if those were asked for.
      finish_reason: None until it ends. Then `"stop"` for an end token, `"length"` for `max_new_tokens`, `"context"`
        for the end of the model's context, `"cancelled"`, or `"error"`.
      error: the exception that says why it failed, if it did.
    """

    def __init__(self, prompt: NDArray[np.int32], settings: Settings, context: int, name: str) -> None:
        self._tokens: list[int] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.finish_reason: str | None = None
        self.error: Exception | None = None
        self._logprobs: list[float] = []
        self._prompt, self._settings, self._context, self._name = prompt, settings, context, name
        self._most_tokens = min(settings.max_new_tokens, context - len(prompt))
        self._most_stored = len(prompt) + self._most_tokens - 1  # the last token is never in the cache
        self._leave: Callable[[Request], None] | None = None  # takes it out of its engine
        self._settle()

    def __repr__(self) -> str:
        return f"Request({len(self._prompt)} + {len(self._tokens)} tokens, finish_reason={self.finish_reason!r})"

    @property
    def tokens(self) -> list[int]:
        """A copy of the new tokens, with any end token last."""
        return list(self._tokens)

    @property
    def logprobs(self) -> NDArray[np.float32]:
        """The model's own log-probability of each of `tokens`."""
        return np.array(self._logprobs, np.float32)

    def cancel(self) -> None:
        """Ends it at once and frees its part of the cache. It keeps its tokens. If it has ended, nothing happens."""
        if self.finish_reason is None:
            self.finish_reason = "cancelled"
            if self._leave:
                self._leave(self)

    def _with_stream(self, stream: int) -> "Request":
        """A new request like this one, with other random draws."""
        return Request(self._prompt, self._settings._replace(stream=stream), self._context, self._name)

    def _extend(self, tokens: list[int], logprobs: list[float], top_logprobs: list[dict[int, float]]) -> None:
        """Takes new tokens, up to an end token or a failure."""
        ends = self._settings.end_tokens
        has_failed = bool(logprobs) and math.isnan(logprobs[-1])
        sound = tokens[:-1] if has_failed else tokens
        count = next((i + 1 for i, token in enumerate(sound) if token in ends), len(sound))
        self._logprobs += logprobs[:count]
        self.top_logprobs += top_logprobs[:count]
        self._tokens += tokens[:count]
        self._settle()
        if has_failed and self.finish_reason is None:
            self.error = FloatingPointError(
                f"the logits of {self._name} are NaN at new token {len(self._tokens) + 1}; "
                "the checkpoint or an adapter holds a NaN, or the activations overflow"
            )
            self.finish_reason = "error"

    def _settle(self) -> None:
        """Makes the other results agree with `tokens`, even if Ctrl-C cut `_extend` short."""
        count = len(self._tokens)
        del self._logprobs[count:], self.top_logprobs[count:]
        if count and self._tokens[-1] in self._settings.end_tokens:
            self.finish_reason = "stop"
        elif count == self._most_tokens:
            self.finish_reason = "length" if count == self._settings.max_new_tokens else "context"
