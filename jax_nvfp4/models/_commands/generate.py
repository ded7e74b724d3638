"""`jax-nvfp4 generate` and `jax-nvfp4 chat`. The answers alone go to stdout."""

import argparse
import contextlib
import functools
import sys
import time
import warnings
from collections.abc import Iterator

import jax

from jax_nvfp4.models import _source
from jax_nvfp4.models._commands import inputs
from jax_nvfp4.models._engine.settings import check_settings
from jax_nvfp4.models._model import Model
from jax_nvfp4.models._text.load import load_tokenizer
from jax_nvfp4.models._text.tokenizer import TextStream


class _Speaker:
    """A model with its tokenizer and its settings. It checks all that it can before it reads the weights."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._settings = check_settings(options.max_new_tokens, options.temperature, options.top_p, options.seed)
        if self._settings.ignores_top_p:
            warnings.warn("--top-p does nothing at temperature 0; add --temperature 1 to sample", stacklevel=1)
            self._settings = self._settings._replace(top_p=1.0)
        self._path, self._config = _source.find(options.model, options.revision)
        self.tokenizer = load_tokenizer(options.tokenizer or self._path)
        self._ends = {*self._config.end_tokens, *self.tokenizer.end_tokens}
        self.opening = [] if options.system is None else [{"role": "system", "content": options.system}]
        # Of the latest answer, even if it was interrupted:
        self.tokens: list[int] = []
        self._times: list[float] = []  # when it was asked for, and when each token came

    @functools.cached_property
    def model(self) -> Model:
        return inputs.load_model(self._path, self._options)

    def check_length(self, what: str, prompt: list[int]) -> None:
        if not 0 < len(prompt) < self._config.context:
            raise ValueError(f"{what} has {len(prompt)} tokens; this model takes 1 to {self._config.context - 1}")

    def answer(self, prompt: list[int], stream: TextStream) -> None:
        """Prints the text that follows `prompt` as it arrives, and ends the line."""
        model = self.model
        self.tokens, self._times = [], [time.perf_counter()]

        def show(_: int, token: int) -> None:
            self._times.append(time.perf_counter())
            self.tokens.append(token)
            if token not in self._ends:
                print(stream.add(token), end="", flush=True)

        try:
            model.generate([prompt], **self._settings._asdict(), end_tokens=self._ends, on_token=show)
        finally:
            if self.tokens:
                print(stream.flush(), flush=True)

    def text(self) -> str:
        return self.tokenizer.decode([token for token in self.tokens if token not in self._ends])

    def speed(self) -> str:
        """Counted from the first token, so that compiling is left out."""
        report, times = f"{len(self.tokens)} new on {jax.devices()[0].device_kind}", self._times
        if self.tokens:
            report += f"; the first after {times[1] - times[0]:.1f} s, compiling included"
        if len(self.tokens) > 1:
            report += f", then {(len(self.tokens) - 1) / (times[-1] - times[1]):.1f} tokens per second"
        return report

    def cut_short_by(self) -> str | None:
        if not self.tokens or self.tokens[-1] in self._ends:
            return None
        return "--max-new-tokens" if len(self.tokens) == self._settings.max_new_tokens else "the context"


def generate(options: argparse.Namespace) -> None:
    speaker = _Speaker(options)
    # The newline that ends a file or an `echo` is no part of the prompt.
    text = "".join(inputs.lines("-")).removesuffix("\n") if options.prompt == "-" else options.prompt
    if options.prompt == "-" and not text:
        raise ValueError("the prompt is -, but standard input is empty")
    if options.raw:
        prompt = speaker.tokenizer.encode(text)
    else:
        prompt = speaker.tokenizer.encode_chat([*speaker.opening, {"role": "user", "content": text}])
    speaker.check_length("the prompt", prompt)

    # Plain text goes on from the prompt, perhaps with a space. An answer is a text of its own.
    speaker.answer(prompt, TextStream(speaker.tokenizer, prompt if options.raw else ()))
    ending = f"; stopped by {limit}" if (limit := speaker.cut_short_by()) else ""
    print(f"{len(prompt)} prompt tokens and {speaker.speed()}{ending}", file=sys.stderr)


def chat(options: argparse.Namespace) -> None:
    """Each line of standard input is a message. Every turn reads the whole conversation again."""
    speaker = _Speaker(options)
    messages = list(speaker.opening)
    # A template or weights that fail must do so before the user has typed anything.
    speaker.tokenizer.encode_chat([*messages, {"role": "user", "content": "Hello"}])
    _ = speaker.model

    at_terminal = sys.stdin is not None and sys.stdin.isatty()
    for line in _typed_lines() if at_terminal else inputs.lines("-"):
        if not line.strip():
            continue
        question = {"role": "user", "content": line.removesuffix("\n")}
        try:
            prompt = speaker.tokenizer.encode_chat([*messages, question])
            speaker.check_length("with that message, the conversation", prompt)
        except ValueError as error:
            if not at_terminal:
                raise
            print(f"(not sent: {error})", file=sys.stderr)
            continue
        try:
            speaker.answer(prompt, TextStream(speaker.tokenizer))
            if limit := speaker.cut_short_by():
                print(f"(stopped by {limit})", file=sys.stderr)
        except KeyboardInterrupt:
            if not at_terminal:
                raise
        messages += [question, {"role": "assistant", "content": speaker.text()}]


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401, it gives `input` editing and a history
    print("Type a message. Ctrl-C stops an answer, and Ctrl-D leaves.", file=sys.stderr)
    while True:
        if not sys.stdout.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            yield input("> " if sys.stdout.isatty() else "")
        except EOFError:
            print(file=sys.stderr)
            return
