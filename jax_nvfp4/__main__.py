"""The command line: `jax-nvfp4 info`, `generate` and `quantize`."""

import argparse
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import NoReturn

import jax
import jaxlib

from jax_nvfp4._base import extension
from jax_nvfp4.models import _commands


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}; see {self.prog} --help\n")


def _version() -> str:
    try:
        return importlib.metadata.version("jax_nvfp4")
    except importlib.metadata.PackageNotFoundError:
        return "a source tree, not installed"


def _info() -> Iterator[tuple[str, str]]:
    """What is installed and what a call would run. It raises where a call would."""
    yield "jax_nvfp4", _version()
    yield "jax", f"{jax.__version__} (jaxlib {jaxlib.__version__})"
    device = jax.devices()[0]
    on_cuda = "cuda" in device.client.platform_version.lower()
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
        yield "path", "cuda: " + ("tuned for sm_90a" if native.gpu()["wgmma"] else "portable mma.sync")
    elif requested == "cuda":
        raise RuntimeError("JAX_NVFP4_IMPLEMENTATION is 'cuda', but JAX finds no NVIDIA GPU")
    else:
        reason = "JAX_NVFP4_IMPLEMENTATION asks for it" if requested else "JAX finds no NVIDIA GPU"
        yield "path", f"xla: the plain JAX reference, since {reason}"


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jax-nvfp4", description="Quantized LLM decode kernels for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the build, the GPU and the path in use")

    add = commands.add_parser("generate", help="answer a prompt with a Llama, Qwen2 or Qwen3 model").add_argument
    add("model", metavar="MODEL", help="a checkpoint folder, a GGUF file, a Hugging Face id, or ID/FILE.gguf")
    add("prompt", metavar="PROMPT", help="the user's message")
    add("--tokenizer", metavar="MODEL", help="a folder or Hugging Face id with the tokenizer; a GGUF file needs one")
    add("--quantize", choices=["nvfp4"], help="convert unquantized linears as they load")
    add("--kv-dtype", choices=["float8_e4m3fn", "bfloat16", "float16"], help="by default the checkpoint's")
    add("--max-new-tokens", type=int, default=1024, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, the most likely token")
    add("--top-p", type=float, default=1.0, metavar="P", help="sample among the likeliest tokens that add up to P")
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    either = commands.choices["generate"].add_mutually_exclusive_group().add_argument
    either("--system", metavar="TEXT", help="a system message")
    either("--raw", action="store_true", help="continue the prompt as plain text, without the chat template")

    add = commands.add_parser("quantize", help="write an NVFP4 copy of an unquantized checkpoint").add_argument
    add("model", metavar="MODEL", help="a checkpoint folder or a Hugging Face id")
    add("out", metavar="OUT", help="the folder to create")
    return parser


def _complain(problem: object) -> None:
    print("jax-nvfp4:", " ".join(str(problem).split()), file=sys.stderr)


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _complain(f"warning: {message}")
            if options.command == "info":
                for name, value in _info():
                    print(f"{name:<10} {value}")
            elif options.command == "generate":
                _commands.generate(options)
            else:
                _commands.quantize(options)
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
