"""`matmul`: activations times a packed weight."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4 import _checks as checks
from jax_nvfp4 import _extension, _primitive
from jax_nvfp4._formats import FORMATS
from jax_nvfp4._ops.decode import dense_rows
from jax_nvfp4._weight import QuantizedWeight, matrix_shape, wrap


@dataclasses.dataclass(frozen=True)
class _Spec:
    """What the primitive knows besides its operands, which are x, packed, scale and perhaps bias."""

    format: str
    k: int
    n: int
    out_dtype: np.dtype


def _check_activations(x: Any, k: int, n: int) -> None:
    checks.dtype("matmul: x", x.dtype, checks.FLOATS)
    if x.ndim == 0 or x.shape[-1] != k:
        found = f"has {x.shape[-1]} features" if x.ndim else "is a scalar"
        raise ValueError(f"matmul: x {found} but the weight takes {k} (weight shape {(k, n)}, inputs by outputs)")


def _contract(x: ShapedArray, packed: ShapedArray, scale: ShapedArray, *bias: ShapedArray, spec: _Spec) -> ShapedArray:
    k, n = spec.k, spec.n
    _check_activations(x, k, n)
    for vector in bias:
        checks.dtype("matmul: bias", vector.dtype, checks.FLOATS)
        if vector.shape != (n,):
            raise ValueError(f"matmul: bias has shape {vector.shape}; it must be ({n},), one per output")
    block_n, block_k, words = FORMATS[spec.format].block_shape
    blocks = (-(-n // block_n), -(-k // block_k), words)
    if (packed.shape, packed.dtype, scale.dtype) != (blocks, np.uint32, np.float32) or scale.shape not in (
        (),
        (n,),
    ):
        raise ValueError(
            f"matmul: w's leaves are {packed.str_short()} and {scale.str_short()}, but a {spec.format!r} weight of "
            f"shape {(k, n)} has uint32{list(blocks)} and float32[] or [{n}]; do not cast or reshape the leaves"
        )
    return x.update(shape=(*x.shape[:-1], n), dtype=spec.out_dtype, weak_type=False)


def _reference(x: jax.Array, packed: jax.Array, scale: jax.Array, *bias: jax.Array, spec: _Spec) -> jax.Array:
    """The specification: exact weights, a float32 sum, then the global scale and the bias, and one rounding."""
    rows = dense_rows(wrap(spec.format, (spec.k, spec.n), packed, jnp.ones((), jnp.float32)))
    total = jnp.einsum("...k,nk->...n", x.astype(jnp.float32), rows, precision=jax.lax.Precision.HIGHEST)
    total *= jnp.broadcast_to(scale, total.shape)
    for vector in bias:
        total += jnp.broadcast_to(vector.astype(jnp.float32), total.shape)
    return total.astype(spec.out_dtype)


def _kernel(x: jax.Array, packed: jax.Array, scale: jax.Array, *bias: jax.Array, spec: _Spec) -> jax.Array:
    rows = math.prod(x.shape[:-1])
    flat = x.reshape(rows, spec.k)
    if spec.k % 8:  # rows are copied 16 bytes at a time
        flat = jnp.pad(flat, ((0, 0), (0, -spec.k % 8)))
    terms = _extension.load().activation_terms(spec.format, x.dtype.name)
    results = (
        jax.ShapeDtypeStruct((rows, spec.n), spec.out_dtype),
        jax.ShapeDtypeStruct((rows * terms if terms > 1 else 0, flat.shape[1]), jnp.bfloat16),  # scratch
    )
    out, _ = jax.ffi.ffi_call("jax_nvfp4_matmul", results)(flat, packed, scale, *bias, format=spec.format)
    return out.reshape(*x.shape[:-1], spec.n)


def _batch(operands: list[jax.Array], axes: list[int | None], **params: Any) -> tuple[jax.Array, int]:
    """A batch of activations is just more rows. A batch of weights or biases takes a call each."""
    batched = {i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}

    def call(replaced: dict[int, jax.Array]) -> jax.Array:
        return _matmul_p.bind(*(replaced.get(i, operand) for i, operand in enumerate(operands)), **params)

    return call(batched) if list(batched) == [0] else jax.lax.map(call, batched), 0


_matmul_p = _primitive.define("matmul", contract=_contract, reference=_reference, kernel=_kernel, batch=_batch)


def matmul(
    x: ArrayLike,
    w: QuantizedWeight,
    *,
    bias: ArrayLike | None = None,
    out_dtype: DTypeLike | None = None,
    implementation: str | None = None,
) -> jax.Array:
    """`x @ dequantize(w) + bias`, summed in float32 and rounded once.

    With the CUDA kernels, a row's bits do not depend on the other rows or on their number.

    Args:
      x: bfloat16, float16 or float32 `[..., K]`.
      w: a weight of shape `(K, N)`.
      bias: bfloat16, float16 or float32 `[N]`.
      out_dtype: one of those three types; by default `x`'s.
      implementation: `"cuda"`, `"xla"` for the plain JAX reference, or `None` for the kernels on an NVIDIA GPU
        and the reference elsewhere. `JAX_NVFP4_IMPLEMENTATION` sets the default.

    Returns:
      `[..., N]`.
    """
    k, n = matrix_shape("matmul", w)
    x = jnp.asarray(x)
    _check_activations(x, k, n)
    out_dtype = checks.dtype("matmul: out_dtype", x.dtype if out_dtype is None else out_dtype, checks.FLOATS)
    if w.format == "f32" and implementation == "cuda":
        raise ValueError("matmul: format 'f32' has no kernel; leave implementation out, or quantize the weight")
    implementation = _primitive.choose("matmul", implementation)
    if w._pre_quant_scale is not None:  # in float32, so that the product is neither rounded nor overflows
        x = x.astype(jnp.float32) * jnp.broadcast_to(w._pre_quant_scale, x.shape)
    operands = [x, w._packed, w._scale] + ([] if bias is None else [jnp.asarray(bias)])
    return _matmul_p.bind(
        *_primitive.vary_alike(*operands),
        spec=_Spec(w.format, k, n, out_dtype),
        implementation="xla" if w.format == "f32" else implementation,
    )
