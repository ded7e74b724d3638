"""Turns an operation's contract, implementations and rules into a JAX primitive."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from jax_nvfp4 import _extension


def choose(caller: str, implementation: str | None) -> str | None:
    """Checks an `implementation` argument, and fills in the process's default."""
    if implementation is None:
        return _extension.default_implementation()
    if implementation not in _extension.IMPLEMENTATIONS:
        raise ValueError(f"{caller}: implementation is {implementation!r}; it must be 'cuda', 'xla' or None")
    return implementation


def define(
    name: str,
    *,
    contract: Callable[..., jax.core.ShapedArray],
    reference: Callable[..., jax.Array],
    kernel: Callable[..., jax.Array],
    batch: Callable[..., tuple[jax.Array, int]],
) -> Primitive:
    """A primitive with one result and an `implementation` parameter, which picks `reference` or `kernel`.

    The choice waits for lowering, where the platform is known. Only `batch` is given that parameter.
    """
    primitive = Primitive(f"jax_nvfp4_{name}")
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(lambda *operands, implementation, **params: contract(*operands, **params))
    batching.primitive_batchers[primitive] = batch

    def on_cuda(*operands: jax.Array, implementation: str | None, **params: Any) -> jax.Array:
        if implementation == "xla":
            return reference(*operands, **params)
        _extension.load()
        return kernel(*operands, **params)

    def elsewhere(*operands: jax.Array, implementation: str | None, **params: Any) -> jax.Array:
        if implementation == "cuda":
            raise RuntimeError(
                f"{name}: implementation 'cuda' needs an NVIDIA GPU, but this call is being compiled for another "
                f"platform (JAX's default is {jax.default_backend()!r}). Install JAX's CUDA plugin and put the "
                "arrays on the GPU, or use implementation='xla'."
            )
        return reference(*operands, **params)

    mlir.register_lowering(primitive, mlir.lower_fun(on_cuda, multiple_results=False), platform="cuda")
    mlir.register_lowering(primitive, mlir.lower_fun(elsewhere, multiple_results=False))
    return primitive


def vary_alike(*operands: jax.Array) -> list[jax.Array]:
    """Inside `shard_map`, marks each operand as varying over every axis that any of them varies over."""
    varying = [jax.typeof(operand).manual_axis_type.varying for operand in operands]
    union = frozenset().union(*varying)
    return [
        operand if own == union else jax.lax.pcast(operand, tuple(union - own), to="varying")
        for operand, own in zip(operands, varying, strict=True)
    ]
