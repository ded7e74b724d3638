"""`ragged_dot`: `expert_matmul` for rows that are already sorted by expert."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._base import checks, meshes
from jax_nvfp4._ops import projection
from jax_nvfp4._ops.experts import expert_matmul, experts_shape
from jax_nvfp4._weight.weight import QuantizedWeight


def _ids(sizes: jax.Array, rows: int) -> jax.Array:
    """`[rows, 1]`: each row's group, or -1 past the last."""
    # A sum that saturates at `rows` cannot overflow, however large the sizes are.
    ends = jax.lax.associative_scan(lambda a, b: a + jnp.minimum(b, rows - a), jnp.clip(sizes, 0, rows))
    groups = (jnp.arange(rows, dtype=jnp.int32)[:, None] >= ends[None]).sum(axis=1, dtype=jnp.int32, keepdims=True)
    return jnp.where(groups < len(sizes), groups, -1)


def ragged_dot(
    x: ArrayLike,
    w: QuantizedWeight,
    group_sizes: ArrayLike,
    *,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot` for a quantized stack: the first `group_sizes[0]` rows of `x` times `w[0]`, and so on.

    It is `expert_matmul` with one id a row, and has its bits, derivatives and sharding.

    Args:
      x: bfloat16, float16 or float32 `[M, K]`.
      w: a stack of shape `(E, K, N)`.
      group_sizes: integers `[E]`, none negative. Rows past the last group give zeros.
      out_dtype: one of those three types; by default `x`'s.
      implementation: as in `matmul`.

    Returns:
      `[M, N]`.
    """
    experts, k, _ = experts_shape("ragged_dot", w)
    x = checks.operand("ragged_dot: x", x)
    out_dtype = projection.result_dtype("ragged_dot", out_dtype, x, None)
    if x.ndim != 2:
        raise ValueError(f"ragged_dot: x has shape {x.shape}; it must be a matrix, [rows, {k}]")
    projection.check_activations("ragged_dot", x, w.shape)
    sizes = checks.int32_indices("ragged_dot: group_sizes", group_sizes)
    if sizes.shape != (experts,):
        raise ValueError(f"ragged_dot: group_sizes has shape {sizes.shape}; it must be {(experts,)}, one per expert")
    given = checks.array("ragged_dot: group_sizes", group_sizes)
    checks.values("ragged_dot: group_sizes", given, lambda size: size < 0, "is negative", "a group has 0 rows or more")
    if (mesh := meshes.explicit("ragged_dot", x, w, sizes)) is not None:
        sizes = meshes.moved(mesh, sizes, meshes.spec())
    out = expert_matmul(x, w, _ids(sizes, x.shape[0]), out_dtype=out_dtype, implementation=implementation)
    return out.squeeze(axis=1)
