"""Whether a layer's kernel can be quantized, and quantizing it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_nvfp4._base import checks, meshes
from jax_nvfp4._formats.recipes import METHODS
from jax_nvfp4._layers.product import Product, Unsuitable
from jax_nvfp4._weight.quantize import quantize
from jax_nvfp4._weight.shard import shard
from jax_nvfp4._weight.weight import QuantizedWeight

NOT_CHOSEN = "the filter did not choose it"


def check_options(caller: str, filter: object, format: str, method: str, routers: object) -> None:
    if not (filter in (..., None) or isinstance(filter, bool | list | tuple) or callable(filter)):
        raise TypeError(
            f"{caller}: filter is {filter!r}; it must be an NNX filter on layers, such as nnx.PathContains('mlp'), "
            "a layer's class, or a function of (path, layer)"
        )
    checks.choice(f"{caller}: format", format, ["nvfp4", "bf16", "f16"])
    checks.choice(f"{caller}: method", method, METHODS)
    if not isinstance(routers, bool):
        raise TypeError(f"{caller}: routers is {routers!r}; it must be True or False")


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
