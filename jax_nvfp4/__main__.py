"""The command line: the options of every command, `jax-nvfp4 info`, and how errors are shown."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NoReturn

import jax
import jaxlib

import jax_nvfp4
from jax_nvfp4 import _check, _startup
from jax_nvfp4._base import extension
from jax_nvfp4.models._commands import generate, perplexity, quantize
from jax_nvfp4.models._load import QUANTIZE_FORMATS

# Flags whose abbreviations worked in a release, down to the one given here, before newer flags began the same way.
_ABBREVIATED = {"generate": {"--quantize": "--q", "--raw": "--r", "--max-new-tokens": "--m", "--top-p": "--top"}}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help\n")


def _has_cuda() -> bool:
    return "cuda" in jax.devices()[0].client.platform_version.lower()


def _info() -> Iterator[tuple[str, str]]:
    """What is installed and what a call would run. It raises where a call would."""
    yield "jax_nvfp4", jax_nvfp4.__version__
    yield "jax", f"{jax.__version__} (jaxlib {jaxlib.__version__})"
    device, on_cuda = jax.devices()[0], _has_cuda()
    capability = f", compute capability {device.compute_capability}" if on_cuda else ""
    yield "device", f"{device.device_kind}{capability}"

    requested = extension.default_implementation()
    uses_kernels = on_cuda and requested != "xla"
    try:
        native = extension.load()
    except RuntimeError as error:
        if uses_kernels:
            raise
        yield "build", f"no kernels: {error.__cause__ or error}"
    else:
        cuda = f"{native.CUDA_VERSION // 1000}.{native.CUDA_VERSION % 1000 // 10}"
        yield (
            "build",
            f"kernels for {native.ARCHITECTURES}, CUDA {cuda}, jaxlib {native.JAXLIB_VERSION} or newer",
        )

    if uses_kernels:
        gpu = native.gpu()
        yield "path", "cuda: " + ("tuned for sm_90a" if gpu["wgmma"] else "portable mma.sync")
        if "max_cluster" in gpu:
            yield "clusters", f"up to {gpu['max_cluster']} CTAs"
    elif requested == "cuda":
        raise RuntimeError("JAX_NVFP4_IMPLEMENTATION is 'cuda', but JAX finds no NVIDIA GPU")
    else:
        reason = "JAX_NVFP4_IMPLEMENTATION asks for it" if requested else "JAX finds no NVIDIA GPU"
        yield "path", f"xla: the plain JAX reference, since {reason}"


def _print(facts: Iterable[tuple[str, str]]) -> None:
    for name, value in facts:
        print(f"{name:<10} {value}", flush=True)


def _run_check(_: argparse.Namespace) -> None:
    _print(_info())
    if not _has_cuda():
        raise RuntimeError(
            "check runs the kernels, but JAX finds no NVIDIA GPU; if this machine has one, install JAX's CUDA plugin "
            "(the extra cuda13 or cuda12), and see that JAX_PLATFORMS and CUDA_VISIBLE_DEVICES do not hide it"
        )
    if extension.default_implementation() == "xla":
        raise RuntimeError("check runs the kernels, but JAX_NVFP4_IMPLEMENTATION is 'xla'; unset it")
    _print(_check.machine())
    print()
    _check.run(extension.load().gpu())


def _add_source(command: argparse.ArgumentParser, kinds: str) -> None:
    command.add_argument("model", metavar="MODEL", help=kinds)
    command.add_argument("--revision", metavar="NAME", help="a branch, tag or commit of MODEL, if that is an id")


def _add_model(command: argparse.ArgumentParser) -> None:
    _add_source(command, "a checkpoint folder, a GGUF file, a Hugging Face id, or ID/FILE.gguf")
    add = command.add_argument
    add("--tokenizer", metavar="MODEL", help="take the tokenizer from another model")
    add("--quantize", choices=QUANTIZE_FORMATS, help="convert the layers' unquantized linears and experts as they load")
    add("--quantize-head", choices=QUANTIZE_FORMATS, help="the same for the head")
    add("--no-strict", dest="strict", action="store_false", help="only warn of tensors that the model does not use")
    add("--kv-dtype", choices=["float8_e4m3fn", "bfloat16", "float16"], help="by default the checkpoint's")


def _add_sampling(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--max-new-tokens", type=int, default=1024, metavar="N", help="of an answer; default: %(default)s")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the most likely token")
    add("--top-p", type=float, default=1.0, metavar="P", help="with --temperature: among the likeliest that sum to P")
    add("--top-k", type=int, metavar="K", help="with --temperature: among the K likeliest")
    add("--min-p", type=float, default=0.0, metavar="P", help="with --temperature: at least P times the likeliest")
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    add("--stop", action="append", default=[], metavar="TEXT", help="end an answer before this text; may be repeated")
    add("--draft", metavar="HOW", help="guess tokens ahead, which changes no result: lookup, mtp or a smaller MODEL")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jax-nvfp4", description="Quantized LLM decode kernels for JAX.")
    parser.add_argument("--version", action="version", version=f"jax-nvfp4 {jax_nvfp4.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(name: str, run: Callable[[argparse.Namespace], None], purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.set_defaults(run=run)
        return command

    add_command("info", lambda _: _print(_info()), "show the build, the GPU and the path in use")
    add_command("check", _run_check, "test every operation on this GPU, and time a few")

    command = add_command("generate", generate.generate, "answer a prompt")
    _add_model(command)
    command.add_argument("prompt", metavar="PROMPT", help="the user's message, or - to read it from standard input")
    _add_sampling(command)
    either = command.add_mutually_exclusive_group().add_argument
    either("--system", metavar="TEXT", help="a system message")
    either("--raw", action="store_true", help="continue the prompt as plain text, without the chat template")

    command = add_command("chat", generate.chat, "hold a conversation, a line of standard input for each message")
    _add_model(command)
    _add_sampling(command)
    command.add_argument("--system", metavar="TEXT", help="a system message")

    command = add_command("perplexity", perplexity.perplexity, "measure how well a model predicts a text")
    _add_model(command)
    add = command.add_argument
    add("file", metavar="FILE", help="a UTF-8 text, or - for standard input")
    add("--reference", metavar="MODEL", help="a second model, as it is stored, to measure the KL divergence from")
    add("--window", type=int, metavar="N", help=f"tokens read at a time; default: up to {perplexity.DEFAULT_WINDOW}")

    command = add_command("quantize", quantize.quantize, "write a quantized copy of an unquantized checkpoint")
    _add_source(command, "a checkpoint folder or a Hugging Face id")
    command.add_argument("out", metavar="OUT", help="a new or empty folder")
    command.add_argument("--format", choices=quantize.FORMATS, default="nvfp4", help="default: %(default)s")

    for name, flags in _ABBREVIATED.items():
        spellings = commands.choices[name]._option_string_actions  # an alias from `add_argument` would show in --help
        for flag, shortest in flags.items():
            spellings.update({flag[:end]: spellings[flag] for end in range(len(shortest), len(flag))})
    return parser


def _complain(problem: object) -> None:
    print("jax-nvfp4:", " ".join(str(problem).split()), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a model can say what the terminal's encoding cannot
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _startup.finish()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
            options.run(options)
    except BrokenPipeError:  # the reader has gone, as `head` does; Python would flush again on its way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        return 130
    except (FloatingPointError, ImportError, OSError, RuntimeError, ValueError) as error:
        _complain(error)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
