"""The command line: `jax-nvfp4 info`."""

import argparse
import importlib.metadata
import sys
from collections.abc import Iterator, Sequence

import jax
import jaxlib

from jax_nvfp4 import _extension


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

    requested = _extension.default_implementation()
    uses_kernels = on_cuda and requested != "xla"
    try:
        native = _extension.load()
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


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jax-nvfp4", description="Quantized LLM decode kernels for JAX.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show the build, the GPU and the path in use")
    parser.parse_args(arguments)
    try:
        for name, value in _info():
            print(f"{name:<10} {value}")
    except (RuntimeError, ValueError) as error:
        print(f"jax-nvfp4: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
