"""Loads the compiled kernels, checks that they fit this JAX, and registers them with XLA."""

import functools
import importlib
import os
import re
from types import ModuleType

import jax
import jaxlib

from jax_nvfp4._base import sources

IMPLEMENTATIONS = ("cuda", "xla")
_VARIABLE = "JAX_NVFP4_IMPLEMENTATION"
TARGETS = ["chain"]
"""The custom calls; each operation adds its own. One handler serves all: the names tell them apart in a profile."""
_REINSTALL = (
    "Reinstall jax_nvfp4 on this machine (pip install --force-reinstall --no-deps --no-cache-dir, with the wheel, "
    f"URL or folder that you used), or choose the slow reference with implementation='xla' or {_VARIABLE}=xla."
)


@functools.cache
def default_implementation() -> str | None:
    """What the environment asks for, read once."""
    value = os.environ.get(_VARIABLE) or None
    if value not in (None, *IMPLEMENTATIONS):
        raise ValueError(f"{_VARIABLE} is {value!r}; it must be 'cuda', 'xla' or unset")
    return value


def chain_kernels() -> str:
    """Which kernels the environment wants for chains. It is read whenever one is lowered."""
    value = os.environ.get("JAX_NVFP4_CHAIN") or "auto"
    if value not in ("auto", "resident", "separate"):
        raise ValueError(f"JAX_NVFP4_CHAIN is {value!r}; it must be 'auto', 'resident', 'separate' or unset")
    return value


def choose_implementation(caller: str, implementation: str | None) -> str | None:
    """Checks an `implementation` argument, and fills in the process's default."""
    if implementation is None:
        return default_implementation()
    if implementation not in IMPLEMENTATIONS:
        raise ValueError(f"{caller}: implementation is {implementation!r}; it must be 'cuda', 'xla' or None")
    return implementation


def target(name: str) -> str:
    return f"jax_nvfp4_{name}"


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in re.findall(r"\d+", version)[:3])


def _check_sources(native: ModuleType) -> None:
    """A checkout's Python changes under its extension with every edit or pull. A wheel's two halves come together."""
    built_from = getattr(native, "SOURCE_DIGEST", None)
    if built_from is None:
        raise RuntimeError(f"jax_nvfp4's CUDA extension was built from another version's source. {_REINSTALL}")
    if sources.is_checkout() and built_from != sources.digest():
        raise RuntimeError(
            f"jax_nvfp4's CUDA extension, {native.__file__}, is stale: it was built from other sources than those now "
            f"in {sources.FOLDER}. {_REINSTALL}"
        )


@functools.cache
def load() -> ModuleType:
    """The extension, with its handlers registered; or an error that says how to get it."""
    try:
        native = importlib.import_module("jax_nvfp4._native")
    except ImportError as error:
        raise RuntimeError(f"jax_nvfp4's CUDA extension is missing or does not load ({error}). {_REINSTALL}") from error
    _check_sources(native)
    if _release(native.JAXLIB_VERSION) > _release(jaxlib.__version__):
        raise RuntimeError(
            f"jax_nvfp4's CUDA extension was built for jaxlib {native.JAXLIB_VERSION} or newer, but "
            f"{jaxlib.__version__} is installed. Upgrade JAX. Or: {_REINSTALL}"
        )
    for name in TARGETS:
        jax.ffi.register_ffi_target(target(name), native.handler(), platform="CUDA")
    return native
