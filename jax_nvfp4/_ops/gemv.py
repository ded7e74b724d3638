"""`nvfp4_gemv`: a batch of NVFP4 matrices, each times an NVFP4 vector, read as the caller has them."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._base import checks, meshes
from jax_nvfp4._formats.base import as_float
from jax_nvfp4._formats.fp4 import e2m1, nibbles
from jax_nvfp4._formats.swizzle import swizzled_shape, unswizzle
from jax_nvfp4._runtime.declaration import Access, Buffer, Launch
from jax_nvfp4._runtime.operation import Operation


@dataclasses.dataclass(frozen=True)
class _Spec:
    swizzled: bool
    out_dtype: np.dtype


def _contract(spec: _Spec, a: Any, a_scales: Any, b: Any, b_scales: Any, scale: Any) -> list[jax.ShapeDtypeStruct]:
    """Under `vmap`, L is several axes, of which `scale` has the first few."""
    *batch, m, size = a.shape
    for name, codes in (("a", a), ("b", b)):
        checks.dtype(f"nvfp4_gemv: {name}", codes.dtype, [jnp.uint8])
    if size % 8 or not size:
        raise ValueError(f"nvfp4_gemv: a has shape {a.shape}, so K is {2 * size}; K must be a positive multiple of 16")
    if b.shape != (*batch, size):
        raise ValueError(
            f"nvfp4_gemv: b has shape {b.shape}; for a of shape {a.shape} it must be {(*batch, size)}, [L, K/2]"
        )
    blocks = size // 8  # each of 16 codes, with a scale
    for name, scales, plain, swizzled in (
        ("a_scales", a_scales, (*batch, m, blocks), (*batch, *swizzled_shape(m, blocks))),
        ("b_scales", b_scales, (*batch, blocks), (*batch, *swizzled_shape(1, blocks))),
    ):
        checks.dtype(f"nvfp4_gemv: {name}", scales.dtype, checks.E4M3_OR_BYTES)
        wanted, other = (swizzled, plain) if spec.swizzled else (plain, swizzled)
        if scales.shape != wanted:
            raise ValueError(
                f"nvfp4_gemv: {name} has shape {scales.shape}; for a of shape {a.shape} it must be "
                f"{wanted}, or {other} with swizzled={not spec.swizzled}"
            )
    if scale.shape != tuple(batch[: scale.ndim]):
        raise ValueError(f"nvfp4_gemv: scale has shape {scale.shape}; it must be a scalar or {tuple(batch)}, [L]")
    return [jax.ShapeDtypeStruct((*batch, m), spec.out_dtype)]


def _reference(
    spec: _Spec, a: jax.Array, a_scales: jax.Array, b: jax.Array, b_scales: jax.Array, scale: jax.Array
) -> list[jax.Array]:
    def decode(codes: jax.Array, scales: jax.Array) -> jax.Array:
        *batch, rows, size = codes.shape
        blocks, data = size // 8, scales.view(jnp.uint8)
        plain = jnp.asarray(unswizzle(data, rows, blocks)) if spec.swizzled else data.reshape(*batch, rows, blocks)
        return e2m1(nibbles(codes)) * jnp.repeat(as_float(plain, jnp.float8_e4m3fn), 16, axis=-1)

    total = (decode(a, a_scales) * decode(b[..., None, :], b_scales)).sum(axis=-1)
    return [(total * jax.lax.broadcast_in_dim(scale, total.shape, range(scale.ndim))).astype(spec.out_dtype)]


def _launch(spec: _Spec, a: Any, **_: Any) -> Launch:
    return Launch({"m": a.shape[-2], "blocks": a.shape[-1] // 8, "swizzled": spec.swizzled})


_GEMV = Operation(
    name="nvfp4_gemv",
    operands={
        "a": Buffer(Access.AWAITED, rows=True, bulky=True),
        "a_scales": Buffer(Access.AWAITED, rows=True, bulky=True),
        "b": Buffer(Access.AWAITED, rows=True),
        "b_scales": Buffer(Access.AWAITED, rows=True),
        "scale": Buffer(Access.EARLY, rows=True),
    },
    options={"m": int, "blocks": int, "swizzled": bool},
    contract=_contract,
    reference=_reference,
    launch=_launch,
)


def _on_mesh(mesh: meshes.AnyMesh, spec: _Spec, implementation: str | None, **operands: jax.Array) -> jax.Array:
    _contract(spec, **operands)
    a = operands["a"]
    batch, rows, inputs = meshes.axes(a)
    if inputs or meshes.axes(operands["a_scales"]) not in ([batch, rows, ()], [(), (), ()]):
        raise ValueError(
            f"nvfp4_gemv: a is {jax.typeof(a)} and a_scales is {jax.typeof(operands['a_scales'])}; "
            "they must be split alike, and along L and M only"
        )
    count = meshes.count(mesh, rows)
    if spec.swizzled and count > 1 and a.shape[1] % (128 * count):
        raise ValueError(
            f"nvfp4_gemv: M is {a.shape[1]}, and a split over {count} devices cuts the swizzled scales' tiles; "
            f"M must be a multiple of {128 * count}"
        )
    return meshes.per_shard(
        mesh,
        lambda **shards: _GEMV(spec, implementation, **shards)[0],
        meshes.spec(batch, rows),
        a=meshes.Placed(a, meshes.spec(batch, rows), bulky=True),
        a_scales=meshes.Placed(operands["a_scales"], meshes.spec(batch, rows), bulky=True),
        b=meshes.Placed(operands["b"], meshes.spec(batch)),
        b_scales=meshes.Placed(operands["b_scales"], meshes.spec(batch)),
        scale=meshes.Placed(operands["scale"], meshes.spec(batch) if operands["scale"].ndim else meshes.spec()),
    )


def nvfp4_gemv(
    a: ArrayLike,
    a_scales: ArrayLike,
    b: ArrayLike,
    b_scales: ArrayLike,
    *,
    scale: ArrayLike = 1.0,
    swizzled: bool = False,
    out_dtype: DTypeLike = jnp.float16,
    implementation: str | None = None,
) -> jax.Array:
    """`c[l, m] = scale[l] * sum over k of a[l, m, k] * a_scales[l, m, k/16] * b[l, k] * b_scales[l, k/16]`.

    The sum is in float32. With the CUDA kernel, an output's bits depend neither on L nor on the scales' layout.

    Args:
      a: uint8 `[L, M, K/2]`, two E2M1 codes to a byte with the even k in the low nibble.
      a_scales: E4M3 or uint8 `[L, M, K/16]`.
      b: uint8 `[L, K/2]`.
      b_scales: E4M3 or uint8 `[L, K/16]`.
      scale: a scalar or `[L]`: the product of the two global scales.
      swizzled: the scales are `swizzle_scales(a_scales)` and `swizzle_scales(b_scales[:, None])`.
      out_dtype: float16, bfloat16 or float32.
      implementation: as in `matmul`.

    Returns:
      `[L, M]`.
    """
    a = checks.operand("nvfp4_gemv: a", a)
    if a.ndim != 3:
        raise ValueError(f"nvfp4_gemv: a has shape {a.shape}; it must be [L, M, K/2]")
    factors = checks.real("nvfp4_gemv: scale", scale)
    checks.values("nvfp4_gemv: scale", factors, checks.non_finite, "is NaN or infinite", "it must be finite")
    spec = _Spec(bool(swizzled), checks.dtype("nvfp4_gemv: out_dtype", out_dtype, checks.FLOATS))
    given = {"a": a, "a_scales": a_scales, "b": b, "b_scales": b_scales, "scale": factors}
    operands = {name: checks.operand(f"nvfp4_gemv: {name}", value) for name, value in given.items()}
    if (mesh := meshes.explicit("nvfp4_gemv", operands)) is not None:
        return _on_mesh(mesh, spec, implementation, **operands)
    return _GEMV(spec, implementation, **operands)[0]
