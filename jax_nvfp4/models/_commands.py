"""What `jax-nvfp4 generate` and `jax-nvfp4 quantize` do."""

import argparse
import signal
import sys
import time
from pathlib import Path

import jax

from jax_nvfp4.models import _export, _load, _model, _source
from jax_nvfp4.models._chat import Chat


def generate(options: argparse.Namespace) -> None:
    """The answer alone goes to stdout. Whatever can be checked without the weights is checked first."""
    _model.check_sampling(options.max_new_tokens, options.temperature, options.top_p, options.seed)
    path, config = _source.find(options.model)
    if path.is_file() and options.tokenizer is None:
        raise ValueError(f"{options.model} is a GGUF file; give --tokenizer its model's folder or Hugging Face id")
    chat = Chat(options.tokenizer or path)
    prompt = chat.plain(options.prompt) if options.raw else chat.question(options.prompt, options.system)
    if not 0 < len(prompt) < config.context:
        raise ValueError(f"the prompt has {len(prompt)} tokens; this model takes 1 to {config.context - 1}")
    model = _load.load(path, quantize=options.quantize, kv_dtype=options.kv_dtype)

    ends, text, times = {*config.end_tokens, *chat.end_tokens()}, chat.decoder(), [time.perf_counter()]

    def show(_: int, token: int) -> None:
        times.append(time.perf_counter())
        if token not in ends:
            print(text(token), end="", flush=True)

    try:
        [tokens] = model.generate(
            [prompt],
            options.max_new_tokens,
            temperature=options.temperature,
            top_p=options.top_p,
            seed=options.seed,
            end_tokens=ends,
            on_token=show,
        ).tokens
    finally:
        if len(times) > 1:
            print(flush=True)
    report = f"{len(prompt)} prompt tokens and {len(tokens)} new on {jax.devices()[0].device_kind}"
    if tokens:
        report += f"; the first after {times[1] - times[0]:.1f} s, compiling included"
    if len(tokens) > 1:
        report += f", then {(len(tokens) - 1) / (times[-1] - times[1]):.1f} tokens per second"
    if tokens and tokens[-1] not in ends:
        report += "; stopped by " + ("--max-new-tokens" if len(tokens) == options.max_new_tokens else "the context")
    print(report, file=sys.stderr)


def quantize(options: argparse.Namespace) -> None:
    def report(index: int, layers: int, errors: dict[str, float]) -> None:
        if index == 0:
            print("Relative L2 error of each linear")
            print(f"{'layer':>7}", *(f"{name:>9}" for name in errors))
        print(f"{f'{index + 1}/{layers}':>7}", *(f"{error:9.4f}" for error in errors.values()), flush=True)

    out = Path(options.out).expanduser()
    # Being told to stop must clean up as Ctrl-C does.
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _export.export(options.model, out, report)
    finally:
        signal.signal(signal.SIGTERM, before)
    print(f"Wrote {out}: {(out / 'model.safetensors').stat().st_size / 1e6:,.1f} MB of weights")
