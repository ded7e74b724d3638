"""Quantized layers for Flax Linen.

Quantized kernels live in the collection `"quantized"`, at the paths that they would have in `"params"`, so that
gradients and optimizers never meet them.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4 import _layers
from jax_nvfp4._weight.quantize import quantize
from jax_nvfp4._weight.weight import QuantizedWeight, stack_shape

_layers.require_flax(__name__)

from flax import linen as nn  # noqa: E402
from flax import nnx, traverse_util  # noqa: E402
from flax.linen import dtypes  # noqa: E402

__all__ = ["Dense", "Experts", "apply", "quantize_params"]

_Path = tuple[str, ...]
_COLLECTION = "quantized"
_HOOKS = {"dot_general": jax.lax.dot_general, "dot_general_cls": None, "promote_dtype": dtypes.promote_dtype}

# Part of the key of JAX's caches. A new value makes it trace again, so that an interceptor sees inside `nn.jit`.
_survey = jax.make_user_context()


class Dense(nn.Module):
    """`x @ kernel + bias`, with a `QuantizedWeight` of shape `(K, features)` as its kernel.

    `init` puts the kernel in `"quantized"` and the bias in `"params"`. A kernel in `"params"` works too.

    Attributes:
      features: N, the number of outputs.
      use_bias: whether there is a bias.
      dtype: the type to which the input is cast, and that of the result. By default it is the input's.
      param_dtype: the type of a new bias.
      format: the format of a new kernel, as in `quantize`.
      kernel_init: makes the dense `[K, N]` matrix from which `init` quantizes the kernel.
      bias_init: makes a new bias.
    """

    features: int
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    format: str = "nvfp4"
    kernel_init: Callable[..., jax.Array] = nn.initializers.lecun_normal()
    bias_init: Callable[..., jax.Array] = nn.initializers.zeros_init()

    @nn.compact
    def __call__(self, inputs: ArrayLike) -> jax.Array:
        product = _layers.Product.of_axes([-1], jnp.ndim(inputs), (*jnp.shape(inputs)[-1:], self.features))
        w = _kernel(self, product.shape)
        bias = self.param("bias", self.bias_init, (self.features,), self.param_dtype) if self.use_bias else None
        return _layers.apply_layer(_name(self), product, inputs, w, bias, self.dtype)


class Experts(nn.Module):
    """`expert_matmul` as a layer, whose kernel is a `QuantizedWeight` of shape `(num_experts, K, N)`.

    Its variables, and the attributes that are not listed here, are as in `Dense`. The bias is `[num_experts, N]`.

    Attributes:
      num_experts: E, the number of experts.
      features: the number of results of each. N is the same, or twice that with a `glu`.
      glu: as in `matmul`, for a kernel from `interleave`.
      kernel_init: makes one expert's dense `[K, N]` matrix.
    """

    num_experts: int
    features: int
    glu: str | None = None
    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    format: str = "nvfp4"
    kernel_init: Callable[..., jax.Array] = nn.initializers.lecun_normal()
    bias_init: Callable[..., jax.Array] = nn.initializers.zeros_init()

    @nn.compact
    def __call__(
        self, inputs: ArrayLike, ids: ArrayLike, gates: ArrayLike | None = None, *, residual: ArrayLike | None = None
    ) -> jax.Array:
        """`[..., K]` or `[..., k, K]`, and `ids` `[..., k]`, to `[..., k, features]`; or with `gates` to their sum."""
        n = self.features if self.glu is None else 2 * self.features
        shape = (self.num_experts, *jnp.shape(inputs)[-1:], n)
        w = _kernel(self, shape)
        if stack_shape(_name(self), w, "the kernel") != shape:
            raise ValueError(f"{_name(self)}: the kernel has shape {w.shape}, but the layer needs {shape}")
        bias = self.param("bias", self.bias_init, (self.num_experts, n), self.param_dtype) if self.use_bias else None
        fused = {"gates": gates, "bias": bias, "glu": self.glu, "residual": residual}
        return _layers.apply_experts(_name(self), inputs, w, ids, self.dtype, **fused)


def _kernel(layer: Dense | Experts, shape: tuple[int, ...]) -> Any:
    """The layer's weight, from either collection; or under `init` a new one of that shape."""

    def new_matrix(key: jax.Array) -> QuantizedWeight:
        return quantize(nn.meta.unbox(layer.kernel_init(key, shape[-2:], jnp.float32)), layer.format)

    def new_kernel() -> QuantizedWeight:
        key = layer.make_rng("params")
        return new_matrix(key) if len(shape) == 2 else jax.lax.map(new_matrix, jax.random.split(key, shape[0]))

    if layer.has_variable("params", "kernel"):
        return layer.get_variable("params", "kernel")
    return layer.variable(_COLLECTION, "kernel", new_kernel).value


def quantize_params(
    model: nn.Module,
    variables: Mapping[str, Any],
    *args: Any,
    filter: Any = ...,
    format: str = "nvfp4",
    method: str = "search",
    routers: bool = False,
    apply_kwargs: Mapping[str, Any] | None = None,
) -> tuple[dict[str, Any], dict[str, str]]:
    """Quantizes the kernels of a model's `Dense`, `DenseGeneral` and matrix-product `Einsum` layers.

    A tree alone does not say which axes of a kernel are its inputs, so this traces
    `model.apply(variables, *args, **apply_kwargs)`, without running it. A stack from `nn.scan` stays a stack.

    Args:
      model: a Linen module.
      variables: what `model.init` returns, with `"params"`. It is not changed.
      *args: example inputs.
      filter: an NNX filter, which sees each layer and its path: `lambda path, layer: "head" not in path`.
      format: as in `quantize`.
      method: as in `quantize`.
      routers: whether to quantize the routers of mixtures of experts too. Otherwise `filter` must name them.
      apply_kwargs: whatever else `model.apply` needs, such as `rngs`, `mutable` or the model's own keywords.

    Returns:
      New variables for `apply`, with the kernels moved from `"params"` to `"quantized"`; and for each layer or
      other matrix that was left as it is, its path and the reason.
    """
    _check_arguments("quantize_params", model, variables)
    _layers.check_options("quantize_params", filter, format, method, routers)
    if "params" not in variables:
        raise ValueError(f"quantize_params: variables has the keys {list(variables)}; pass {{'params': params}}")

    def trace(tree: Mapping[str, Any]) -> None:
        def run(tree: Mapping[str, Any]) -> None:
            apply(model, tree, *args, **(apply_kwargs or {}))

        jax.eval_shape(run, tree)

    params, quantized = _flat(variables, "params"), _flat(variables, _COLLECTION)
    calls = _record_calls(lambda: trace(variables))
    left, predicate = {}, nnx.All(filter)
    shapes = {path: getattr(nn.meta.unbox(boxed), "shape", ()) for path, boxed in (params | quantized).items()}
    for path, boxed in list(params.items()):
        kernel, place = nn.meta.unbox(boxed), path[:-1]
        if isinstance(kernel, QuantizedWeight):
            continue
        if path[-1] != "kernel" or place not in calls:
            if getattr(kernel, "ndim", 0) >= 2 and path[-1] not in ("bias", "scale"):
                left["/".join(path)] = "no Dense, DenseGeneral or Einsum used it in the traced call"
            continue
        try:
            layer, product = _choose(place, calls[place], kernel, predicate, format)
            if not routers:
                _layers.refuse_router(place, layer, predicate, shapes)
        except _layers.Unsuitable as reason:
            left["/".join(place)] = str(reason)
            continue
        del params[path]
        quantized[path] = _layers.quantize_kernel(f"quantize_params: {'/'.join(path)}", kernel, product, format, method)
        if kernel.dtype != layer.param_dtype:  # the tree was cast, which the layer's result type must follow
            quantized[*place, "kernel_dtype"] = jnp.zeros(quantized[path].shape[:-2], kernel.dtype)

    result = {**variables, "params": traverse_util.unflatten_dict(params)}
    result[_COLLECTION] = traverse_util.unflatten_dict(quantized)
    try:
        trace(result)
    except Exception as error:
        raise ValueError(
            "quantize_params: the model does not run with quantized kernels, probably because it reads one outside "
            f"its layer, as nn.WeightNorm does; leave that layer out with filter. The failure was: {error}"
        ) from error
    return result, left


def apply(model: nn.Module, variables: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """`model.apply(variables, *args, **kwargs)` for an unchanged model and the variables from `quantize_params`."""
    _check_arguments("apply", model, variables)
    # The model's own nn.scan and nn.vmap carry only the collections that they name.
    params = traverse_util.unflatten_dict(_flat(variables, "params") | _flat(variables, _COLLECTION))
    with nn.intercept_methods(_multiply_quantized):
        return model.apply({**variables, "params": params}, *args, **kwargs)


def _check_arguments(caller: str, model: object, variables: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model is a {type(model).__name__}; it must be a flax.linen.Module")
    if not isinstance(variables, Mapping):
        raise TypeError(f"{caller}: variables is a {type(variables).__name__}; it must be a dict of collections")


def _flat(variables: Mapping[str, Any], collection: str) -> dict[_Path, Any]:
    return traverse_util.flatten_dict(variables.get(collection, {}))


def _name(layer: nn.Module) -> str:
    return f"{type(layer).__name__} {'/'.join(layer.path)}".strip()


def _flax_class(layer: nn.Module) -> type | None:
    return next((base for base in (nn.Dense, nn.DenseGeneral, nn.Einsum) if isinstance(layer, base)), None)


def _is_plain(layer: nn.Module) -> bool:
    """Whether calling it runs Flax's own code for one of the three layers."""
    base = _flax_class(layer)
    return base is not None and type(layer).__call__ is base.__call__


def _product(layer: Any, inputs: ArrayLike, einsum_str: str | None = None) -> _layers.Product:
    """What the layer computes when called with these arguments."""
    if isinstance(layer, nn.Einsum):
        return _layers.Product.of_einsum(nn.merge_param("einsum_str", layer.einsum_str, einsum_str), layer.shape)
    if getattr(layer, "batch_dims", ()):
        raise _layers.Unsuitable("it has batch_dims, so it is not one matrix product")
    axes, features = (jax.tree.leaves(value) for value in (getattr(layer, "axis", -1), layer.features))
    shape = jnp.shape(inputs)
    sizes = [size for axis, size in enumerate(shape) if axis in axes or axis - len(shape) in axes]
    return _layers.Product.of_axes(axes, len(shape), (*sizes, *features))


def _multiply_quantized(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if context.method_name != "__call__" or not _is_plain(layer):
        return call(*args, **kwargs)
    w = layer.get_variable("params", "kernel")
    if not isinstance(w, QuantizedWeight):
        return call(*args, **kwargs)
    if layer.use_bias and not layer.has_variable("params", "bias"):
        raise ValueError(f"{_name(layer)}: 'params' has no bias for it; pass both collections from quantize_params")
    bias = nn.meta.unbox(layer.get_variable("params", "bias")) if layer.use_bias else None
    marker = layer.get_variable("params", "kernel_dtype")
    kernel_dtype = layer.param_dtype if marker is None else marker.dtype
    types = (layer.dtype, kernel_dtype, getattr(layer, "preferred_element_type", None))
    inputs = args[0] if args else kwargs["inputs"]
    return _layers.apply_layer(_name(layer), _product(layer, *args, **kwargs), inputs, w, bias, *types)


_Calls = list[tuple[Any, _layers.Product | _layers.Unsuitable]]


def _record_calls(run: Callable[[], None]) -> dict[_Path, _Calls]:
    """By path, each call of a layer with its product, or with why it has none."""
    plain: dict[_Path, _Calls] = {}
    subclassed: dict[_Path, _Calls] = {}

    def record(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        if context.method_name == "__call__" and _is_plain(layer):
            try:
                plain.setdefault(layer.path, []).append((layer, _product(layer, *args, **kwargs)))
            except _layers.Unsuitable as reason:
                plain[layer.path].append((layer, reason))
        elif context.method_name == "__call__" and _flax_class(layer):
            subclassed[layer.path] = [(layer, _layers.Unsuitable(f"{type(layer).__name__} has its own __call__"))]
        return call(*args, **kwargs)

    with _survey(object()), nn.intercept_methods(record):
        run()
    return subclassed | plain  # nn.remat(nn.Dense) is a subclass too, but it calls a plain layer at the same path


def _choose(path: _Path, calls: _Calls, kernel: Any, predicate: Any, format: str) -> tuple[Any, _layers.Product]:
    """The layer and its product, if a weight can stand for `kernel` in all its calls."""
    products = []
    for layer, product in calls:
        if not predicate(path, layer):
            raise _layers.Unsuitable(_layers.NOT_CHOSEN)
        if isinstance(product, _layers.Unsuitable):
            raise product
        _layers.check_layer(layer, _HOOKS, product, kernel, format)
        products.append(product)
    if len({product.order for product in products}) > 1:
        raise _layers.Unsuitable("its calls sum over different axes of its kernel")
    return calls[0][0], products[0]
