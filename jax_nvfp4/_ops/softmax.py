"""`log_softmax`, whose sum has one order. XLA's own picks its order by the number of rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_nvfp4._base import checks, meshes
from jax_nvfp4._runtime.declaration import Access, Buffer, Launch
from jax_nvfp4._runtime.operation import Operation


def _contract(spec: None, x: Any) -> list[jax.ShapeDtypeStruct]:
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"log_softmax: logits has shape {x.shape}; its last axis must hold at least one")
    return [jax.ShapeDtypeStruct((*x.shape[:-1], 1), x.dtype)]


def _jvp(spec: None, implementation: str | None, operands: dict, tangents: dict) -> tuple[list, list]:
    """d logsumexp(x) = softmax(x) . dx"""
    (out,) = _LOGSUMEXP(spec, implementation, **operands)
    return [out], [(jnp.exp(operands["x"] - out) * tangents["x"]).sum(axis=-1, keepdims=True)]


_LOGSUMEXP: Operation = Operation(
    name="logsumexp",
    operands={"x": Buffer(Access.AWAITED, rows=True)},
    options={"length": int},
    contract=_contract,
    reference=lambda spec, x: [jax.nn.logsumexp(x, axis=-1, keepdims=True)],
    launch=lambda spec, x: Launch({"length": x.shape[-1]}),
    jvp=_jvp,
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
    return x - meshes.per_shard(mesh, logsumexp, whole_rows, x=meshes.Placed(x, whole_rows))
