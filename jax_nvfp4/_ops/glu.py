"""The gated linear units, which turn outputs `2i` and `2i + 1` of a product, a gate and a value, into one."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_nvfp4._base import checks, meshes

NONE = "none"
_CLAMP = 7.0
_SLOPE = 1.702  # with it, x * sigmoid(slope * x) is close to GELU


def _clamped_silu(gate: jax.Array, up: jax.Array) -> jax.Array:
    """gpt-oss's."""
    gate = jnp.minimum(gate, _CLAMP)
    return gate * jax.nn.sigmoid(_SLOPE * gate) * (jnp.clip(up, -_CLAMP, _CLAMP) + 1)


_UNITS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "silu": lambda gate, up: jax.nn.silu(gate) * up,
    "gelu": lambda gate, up: jax.nn.gelu(gate, approximate=True) * up,
    "clamped_silu": _clamped_silu,
}


def name(caller: str, glu: str | None) -> str:
    """The argument `glu` as the kernels' option of that name."""
    if glu is None:
        return NONE
    checks.choice(f"{caller}: glu", glu, list(_UNITS))
    return glu


def apply(glu: str, total: jax.Array) -> jax.Array:
    return total if glu == NONE else _UNITS[glu](total[..., 0::2], total[..., 1::2])


def width(caller: str, glu: str, n: int, residual: Any) -> int:
    """How many results `n` outputs give."""
    if glu == NONE:
        return n
    if n % 2:
        raise ValueError(
            f"{caller}: a GLU pairs the outputs, but the weight has {n}; make it with interleave(gate, up)"
        )
    if residual is not None:
        raise ValueError(f"{caller}: a GLU and residual were both given; use one, and do the other in plain JAX")
    return n // 2


def check_split(caller: str, glu: str, n: int, mesh: meshes.AnyMesh, axes: meshes.Axes) -> None:
    devices = meshes.count(mesh, axes)
    if glu != NONE and n // devices % 2:
        raise ValueError(
            f"{caller}: a GLU pairs the outputs, but a split of {n} over {devices} devices parts a pair; "
            f"the number of devices must divide {n // 2}"
        )
