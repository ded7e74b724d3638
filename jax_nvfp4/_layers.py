"""What the NNX and Linen layers share: a kernel of any rank as one `(K, N)` weight, and its product."""

import dataclasses
import importlib.util
import math
import string
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4._base import checks, meshes
from jax_nvfp4._formats.recipes import METHODS
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._weight.quantize import quantize
from jax_nvfp4._weight.shard import shard
from jax_nvfp4._weight.weight import QuantizedWeight, matrix_shape

NOT_CHOSEN = "the filter did not choose it"


class Unsuitable(ValueError):
    """Why a layer stays as it is, in the words of the report."""


def require_flax(module: str) -> None:
    if importlib.util.find_spec("flax") is None:
        raise ModuleNotFoundError(f"{module} needs Flax: pip install flax (the `flax` extra)", name="flax")


def check_options(caller: str, filter: object, format: str, method: str) -> None:
    if not (filter in (..., None) or isinstance(filter, bool | list | tuple) or callable(filter)):
        raise TypeError(
            f"{caller}: filter is {filter!r}; it must be an NNX filter on layers, such as nnx.PathContains('mlp'), "
            "a layer's class, or a function of (path, layer)"
        )
    checks.choice(f"{caller}: format", format, ["nvfp4", "bf16", "f16"])
    checks.choice(f"{caller}: method", method, METHODS)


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


def check_layer(layer: Any, defaults: dict[str, Any], product: Product, kernel: Any, format: str) -> None:
    """Raises `Unsuitable` unless a weight can stand for `kernel`. `defaults` holds Flax's own value of each hook."""
    for hook, default in defaults.items():
        if getattr(layer, hook, None) not in (None, default):
            raise Unsuitable(f"it has a {hook} of its own")
    for dtype in (kernel.dtype, layer.dtype, getattr(layer, "preferred_element_type", None)):
        if dtype is not None and jax.dtypes.canonicalize_dtype(dtype) not in checks.FLOATS:
            raise Unsuitable(f"it uses {np.dtype(dtype).name}, not bfloat16, float16 or float32")
    if kernel.shape[-len(product.shape) :] != product.shape:
        raise Unsuitable(f"its kernel has shape {kernel.shape}, which is not {product.shape} after any stacked axes")
    if 0 in kernel.shape:
        raise Unsuitable("its kernel is empty")
    if format == "nvfp4" and product.matrix[0] % 16:
        raise Unsuitable(f"it has {product.matrix[0]} inputs, and 'nvfp4' needs a multiple of 16")


def quantize_kernel(what: str, kernel: Any, product: Product, format: str, method: str) -> QuantizedWeight:
    """`kernel` as a weight. Leading axes beyond the product's shape make a stack, each with its own scale."""
    if isinstance(kernel, jax.ShapeDtypeStruct):
        return jax.eval_shape(lambda dense: quantize_kernel(what, dense, product, format, method), kernel)
    sharding = meshes.sharding_of(kernel)
    if not isinstance(sharding, NamedSharding) or not any(sharding.spec):
        return _quantize_stack(what, kernel, product, format, method)
    # The weight is split over the mesh axes that the kernel was. One dense matrix at a time is gathered.
    depth = kernel.ndim - len(product.shape)
    splits = meshes.entries(sharding.spec, kernel.ndim)
    stack_splits, layer_splits = splits[:depth], splits[depth:]
    k_split, n_split = (tuple(name for axis in axes for name in layer_splits[axis]) for axes in product.order)
    kernel = meshes.place(kernel, sharding.update(spec=meshes.spec(*[()] * depth, *layer_splits)))  # to index it
    w = _quantize_stack(what, kernel, product, format, method, gathered=sharding.update(spec=PartitionSpec()))
    with _naming(what):
        return shard(w, sharding.update(spec=meshes.spec(*stack_splits, k_split, n_split)))


def _quantize_stack(
    what: str, kernel: Any, product: Product, format: str, method: str, gathered: NamedSharding | None = None
) -> QuantizedWeight:
    if kernel.ndim > len(product.shape):
        layers = [
            _quantize_stack(f"{what}[{i}]", kernel[i], product, format, method, gathered) for i in range(len(kernel))
        ]
        return jax.tree.map(lambda *leaves: jnp.stack(leaves), *layers)
    if gathered is not None:
        kernel = meshes.place(kernel, gathered)
    summed, kept = product.order
    with _naming(what):
        return quantize(kernel.transpose(*summed, *kept).reshape(product.matrix), format, method=method)


@contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{what}: {error}") from error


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
    if x.dtype not in checks.FLOATS or dtype != jnp.float32:  # widening changes no value, and costs the kernels time
        x = x.astype(dtype)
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
