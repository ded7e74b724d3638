"""`jax-nvfp4 generate` and `jax-nvfp4 chat`. The answers alone go to stdout."""

import argparse
import contextlib
import functools
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path

import jax

from jax_nvfp4.models import _source
from jax_nvfp4.models._commands import inputs
from jax_nvfp4.models._engine.engine import Engine
from jax_nvfp4.models._engine.settings import FILTERS_OFF, check_settings
from jax_nvfp4.models._load import load
from jax_nvfp4.models._text.load import load_tokenizer
from jax_nvfp4.models._text.stop_strings import StopStrings
from jax_nvfp4.models._text.tokenizer import TextStream

_SETTINGS = ("max_new_tokens", "temperature", "top_k", "top_p", "min_p", "seed")
_LIMITS = {"length": "--max-new-tokens", "context": "the context"}  # by a request's reason for ending


def _find_draft(draft: str | None) -> str | Path | None:
    if draft in (None, "lookup", "mtp"):
        return draft
    try:
        return _source.find(draft, None)[0]
    except (OSError, ValueError) as error:
        raise ValueError(f"--draft is {draft!r}; it must be lookup, mtp or a model, but {error}") from None


class _Speaker:
    """A model with its tokenizer and its settings. It checks all that it can before it reads the weights."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._settings = {name: getattr(options, name) for name in _SETTINGS}
        for name in check_settings(options.command, **self._settings).idle_filters:
            flag = "--" + name.replace("_", "-")
            warnings.warn(f"{flag} does nothing at temperature 0; add --temperature 1 to sample", stacklevel=1)
            self._settings[name] = FILTERS_OFF[name]
        if "" in options.stop:
            raise ValueError("--stop is empty; it needs the text at which to stop")
        self._path, self._config = _source.find(options.model, options.revision)
        self._draft = _find_draft(options.draft)
        self.tokenizer = load_tokenizer(options.tokenizer or self._path)
        self._ends = {*self._config.end_tokens, *self.tokenizer.end_tokens}
        self.opening = [] if options.system is None else [{"role": "system", "content": options.system}]
        # Of the latest answer, even if it was interrupted:
        self.text = ""
        self.cut_short_by: str | None = None
        self._times: list[float] = []  # when it was asked for, and when each token came

    @functools.cached_property
    def engine(self) -> Engine:
        draft = load(self._draft) if isinstance(self._draft, Path) else self._draft
        return Engine(inputs.load_model(self._path, self._options), max_sequences=1, draft=draft)

    def check_length(self, what: str, prompt: list[int]) -> None:
        if not 0 < len(prompt) < self._config.context:
            raise ValueError(f"{what} has {len(prompt)} tokens; this model takes 1 to {self._config.context - 1}")

    def answer(self, prompt: list[int], stream: TextStream) -> None:
        """Prints the text that follows `prompt` as it arrives, and ends the line."""
        engine, stops = self.engine, StopStrings(self._options.stop)
        self.text, self.cut_short_by, self._times = "", None, [time.perf_counter()]
        request = engine.submit(prompt, **self._settings, end_tokens=self._ends)

        def show(text: str) -> None:
            self.text += text
            print(text, end="", flush=True)

        try:
            while request.finish_reason is None and not stops.found:
                engine.step()
                for token in request.tokens[len(self._times) - 1 :]:
                    self._times.append(time.perf_counter())
                    if token not in self._ends:
                        show(stops.add(stream.add(token)))
        finally:
            request.cancel()
            if len(self._times) > 1:
                show(stops.add(stream.flush()) + stops.flush())
                print(flush=True)
        if request.error is not None:
            raise request.error
        if request.tokens and not stops.found:
            self.cut_short_by = _LIMITS.get(str(request.finish_reason))

    def speed(self) -> str:
        """Counted from the first token, so that compiling is left out."""
        asked, *arrivals = self._times
        report = f"{len(arrivals)} new on {jax.devices()[0].device_kind}"
        if arrivals:
            report += f"; the first after {arrivals[0] - asked:.1f} s, compiling included"
        if len(arrivals) > 1:
            report += f", then {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens per second"
        return report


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
    ending = f"; stopped by {speaker.cut_short_by}" if speaker.cut_short_by else ""
    print(f"{len(prompt)} prompt tokens and {speaker.speed()}{ending}", file=sys.stderr)


def chat(options: argparse.Namespace) -> None:
    """Each line of standard input is a message. The engine still holds the earlier turns, and reads only the new."""
    speaker = _Speaker(options)
    messages = list(speaker.opening)
    # A template or weights that fail must do so before the user has typed anything.
    speaker.tokenizer.encode_chat([*messages, {"role": "user", "content": "Hello"}])
    _ = speaker.engine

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
            if speaker.cut_short_by:
                print(f"(stopped by {speaker.cut_short_by})", file=sys.stderr)
        except KeyboardInterrupt:
            if not at_terminal:
                raise
        messages += [question, {"role": "assistant", "content": speaker.text}]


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
