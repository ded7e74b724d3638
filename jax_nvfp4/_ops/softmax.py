"""`log_softmax`, whose sum has one order. XLA's own picks its order by the number of rows."""

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.typing import ArrayLike

from jax_nvfp4._base import checks, meshes
from jax_nvfp4._runtime.custom_call import Launch
from jax_nvfp4._runtime.primitive import Operation, result_like


def _contract(spec: None, x: ShapedArray) -> list[ShapedArray]:
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"log_softmax: logits has shape {x.shape}; its last axis must hold at least one")
    return [result_like(x, (*x.shape[:-1], 1), x.dtype)]


def _tangent(spec: None, _: str | None, operands: dict, moving: dict, out: jax.Array) -> jax.Array:
    """d logsumexp(x) = softmax(x) . dx"""
    return (jnp.exp(operands["x"] - out) * moving["x"]).sum(axis=-1, keepdims=True)


_LOGSUMEXP = Operation(
    "logsumexp",
    _contract,
    reference=lambda spec, x: [jax.nn.logsumexp(x, axis=-1, keepdims=True)],
    launch=lambda spec, x: Launch({"length": x.shape[-1]}),
    rows=frozenset({"x"}),
    tangent=_tangent,
)


def log_softmax(logits: ArrayLike, *, implementation: str | None = None) -> jax.Array:
    """Float32 log-probabilities over the last axis. With the CUDA kernel, a row's bits depend on that row alone."""
    x = checks.operand("log_softmax: logits", logits)
    checks.dtype("log_softmax: logits", x.dtype, checks.FLOATS)
    x = x.astype(jnp.float32)

    def logsumexp(x: jax.Array) -> jax.Array:
        return _LOGSUMEXP(None, implementation, x=x)[0]

    if (mesh := meshes.explicit("log_softmax", x)) is None:
        return x - logsumexp(x)
    whole_rows = meshes.spec(*meshes.axes(x)[:-1])
    return x - meshes.per_shard(mesh, logsumexp, whole_rows, x=(x, whole_rows))
