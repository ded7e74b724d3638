"""A layer with a kernel of any rank as one matrix product, with a `(K, N)` weight."""

import dataclasses
import math
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._base import checks
from jax_nvfp4._ops.experts import expert_matmul
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._weight.weight import QuantizedWeight, matrix_shape


class Unsuitable(ValueError):
    """Why a layer stays as it is, in the words of the report."""


@dataclasses.dataclass(frozen=True)
class Product:
    """`einsum(f"{inputs},{kernel}->{outputs}")` with a kernel of `shape`, where that is one matrix product."""

    inputs: str
    kernel: str
    outputs: str
    shape: tuple[int, ...]

    @classmethod
    def of_einsum(cls, equation: str, shape: Sequence[int]) -> "Product":
        operands, arrow, outputs = equation.replace(" ", "").partition("->")
        inputs, _, kernel = operands.partition(",")
        terms = [term.replace("...", ".") for term in (inputs, kernel, outputs)]
        # Each axis is summed, or passes from one operand to the result: so it is in just two of the three terms.
        paired = all(sorted(term.count(axis) for term in terms) == [0, 1, 1] for axis in "".join(terms))
        names_the_kernels_axes = kernel.isalpha() and len(kernel) == len(shape)
        sums_an_axis = bool(set(kernel) & set(inputs))
        if not (arrow and paired and names_the_kernels_axes and sums_an_axis):
            raise Unsuitable(f"{equation!r} is not one matrix product")
        return cls(inputs, kernel, outputs, tuple(shape))

    @classmethod
    def of_axes(cls, axes: Sequence[int], ndim: int, shape: Sequence[int]) -> "Product":
        """Sums some `axes` of an input of rank `ndim`, in ascending order, against the kernel's first ones."""
        inputs, new = string.ascii_lowercase[:ndim], string.ascii_uppercase[: len(shape) - len(axes)]
        if not all(-ndim <= axis < ndim for axis in axes):
            raise ValueError(f"the input has {ndim} axes, but the layer sums over its axes {tuple(axes)}")
        summed = "".join(sorted(inputs[axis] for axis in axes))
        return cls(inputs, summed + new, _without(inputs, summed) + new, tuple(shape))

    @property
    def summed(self) -> str:
        """The kernel's axes that make up K."""
        return _without(self.kernel, self.outputs)

    @property
    def kept(self) -> str:
        """Those that make up N."""
        return _without(self.kernel, self.summed)

    @property
    def order(self) -> tuple[tuple[int, ...], ...]:
        """The places of `summed` and of `kept` among the kernel's axes."""
        return tuple(tuple(map(self.kernel.index, axes)) for axes in (self.summed, self.kept))

    @property
    def matrix(self) -> tuple[int, int]:
        """`(K, N)`."""
        return math.prod(self.sizes(self.summed)), math.prod(self.sizes(self.kept))

    def sizes(self, axes: str) -> tuple[int, ...]:
        return tuple(self.shape[self.kernel.index(axis)] for axis in axes)


def _without(axes: str, others: str) -> str:
    """An einsum's term without the letters of another. An ellipsis stays."""
    return "".join(axis for axis in axes if axis not in others or axis == ".")


def _rearrange(x: jax.Array, before: str, after: str) -> jax.Array:
    return x if before == after else jnp.einsum(f"{before}->{after}", x)


def apply_layer(
    what: str,
    product: Product,
    x: ArrayLike,
    w: QuantizedWeight,
    bias: jax.Array | None,
    dtype: DTypeLike | None,
    kernel_dtype: DTypeLike | None = None,
    preferred_dtype: DTypeLike | None = None,
) -> jax.Array:
    """The layer's result. With the `kernel_dtype` that `w` replaced, types promote as Flax has them."""
    x = checks.operand(f"{what}: the input", x)
    if matrix_shape(what, w, "the kernel") != product.matrix:
        raise ValueError(f"{what}: the kernel has shape {w.shape}, but the layer needs {product.matrix}")
    if dtype is None and kernel_dtype is None:
        dtype = x.dtype if jnp.issubdtype(x.dtype, jnp.inexact) else jnp.float32
    elif dtype is None:
        dtype = jnp.result_type(*(value for value in (x, kernel_dtype, bias) if value is not None))
    dtype = checks.dtype(f"{what}: dtype", jax.dtypes.canonicalize_dtype(dtype), checks.FLOATS)
    x = _cast(x, dtype)
    if bias is not None:  # whose axes are in the result's order
        order = "".join(axis for axis in product.outputs if axis in product.kept)
        bias = _rearrange(bias.astype(dtype).reshape(product.sizes(order)), order, product.kept).reshape(-1)
    if preferred_dtype is not None:
        dtype = preferred_dtype if bias is None else jnp.promote_types(preferred_dtype, dtype)

    # The summed axes move to the end and become K; then N becomes the kept axes, which move to their places.
    passed, count = _without(product.inputs, product.summed), len(product.summed)
    rows = _rearrange(x, product.inputs, passed + product.summed)
    if rows.shape[-count:] != product.sizes(product.summed):
        raise ValueError(
            f"{what}: the input has shape {x.shape}, with features {rows.shape[-count:]}; "
            f"the layer takes {product.sizes(product.summed)}"
        )
    batch = rows.shape[:-count]
    y = matmul(rows.reshape(*batch, w.shape[0]), w, bias=bias, out_dtype=dtype)
    return _rearrange(y.reshape((*batch, *product.sizes(product.kept))), passed + product.kept, product.outputs)


def apply_experts(
    what: str, x: ArrayLike, w: QuantizedWeight, ids: ArrayLike, dtype: DTypeLike | None, **fused: Any
) -> jax.Array:
    """An experts layer's result. `fused` has `expert_matmul`'s keywords."""
    x = checks.operand(f"{what}: the input", x)
    if dtype is not None:
        dtype = checks.dtype(f"{what}: dtype", jax.dtypes.canonicalize_dtype(dtype), checks.FLOATS)
    elif not jnp.issubdtype(x.dtype, jnp.inexact):
        dtype = jnp.float32
    return expert_matmul(x if dtype is None else _cast(x, dtype), w, ids, out_dtype=dtype, **fused)


def _cast(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Leaves out widening, which changes no value and costs the kernels time."""
    return x if x.dtype in checks.FLOATS and dtype == jnp.float32 else x.astype(dtype)
