"""Quantized layers for Flax NNX."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_nvfp4 import _layers
from jax_nvfp4._base import checks
from jax_nvfp4._ops import glu as glus
from jax_nvfp4._ops.dense import dense_matmul
from jax_nvfp4._weight.weight import QuantizedWeight, stack_shape

_layers.require_flax(__name__)

from flax import nnx  # noqa: E402
from flax.nnx.nn import dtypes  # noqa: E402

from jax_nvfp4._layers import nnx_graph  # noqa: E402

__all__ = ["Experts", "Linear", "quantize_model"]

_Path = tuple[Any, ...]
_HOOKS = {
    "dot_general": jax.lax.dot_general,
    "dot_general_cls": None,
    "einsum_op": jnp.einsum,
    "promote_dtype": dtypes.promote_dtype,
}
_BOOKKEEPING = ("__", "_abc_", "_pytree__")  # how the attributes start that Python and Flax give every class


class _QuantizedKernel(nnx.Variable):
    """Holds a `QuantizedWeight`. It is no `nnx.Param`, so `nnx.grad` and optimizers pass it by."""

    def __getitem__(self, index: Any) -> Any:
        if index is not ...:
            raise TypeError("a quantized kernel cannot be sliced; take dequantize(layer.kernel[...]) and slice that")
        return self.get_value()

    def __setitem__(self, index: Any, w: Any) -> None:
        old = self[index]
        if not isinstance(w, QuantizedWeight) or w.shape != old.shape:
            found = repr(w) if isinstance(w, QuantizedWeight) else f"a {type(w).__name__}"
            raise ValueError(f"the new kernel is {found}; it must be a QuantizedWeight of shape {old.shape}")
        self.set_value(w)

    # `nnx.update` comes through one of these two, for a variable or for a bare value.

    def update_from_state(self, variable_state: Any) -> None:
        self._refuse_dense(variable_state.get_raw_value())
        super().update_from_state(variable_state)

    def set_raw_value(self, value: Any, **options: Any) -> None:
        self._refuse_dense(value)
        super().set_raw_value(value, **options)

    def _refuse_dense(self, new: Any) -> None:
        if isinstance(self.get_raw_value(), QuantizedWeight) and isinstance(new, jax.Array | np.ndarray | jax.Ref):
            raise TypeError(
                f"a dense array of shape {new.shape} cannot replace a quantized kernel. Quantize a copy of its model "
                "first: fresh = nnx.clone(dense); jax_nvfp4.nnx.quantize_model(fresh); "
                "nnx.update(quantized, nnx.state(fresh))"
            )


def _frozen(w: QuantizedWeight) -> _QuantizedKernel:
    return _QuantizedKernel(w, ref=False)  # a `jax.Ref` holds one array, not a pytree


def _bias(layer: str, bias: Any, shape: tuple[int, ...]) -> nnx.Param | None:
    if bias is None:
        return None
    bias = checks.operand(f"{layer}: bias", bias[...] if isinstance(bias, nnx.Variable) else bias)
    checks.floats(f"{layer}: bias", bias, shape, "one per output")
    return nnx.Param(bias)


class Linear(nnx.Module):
    """`x @ w + bias`. `layer.kernel[...]` is the weight, which is frozen; `layer.bias` is an `nnx.Param` or `None`.

    Args:
      w: a weight of shape `(K, N)`, or a stack of them for `nnx.scan` or `nnx.vmap`.
      bias: `[N]`, after the same stacked axes.
      dtype: the type to which the input is cast, and that of the result. By default it is the input's.
    """

    # Set by `quantize_model`, so that the layer has the types of the one that it replaces.
    _kernel_dtype: DTypeLike | None = None
    preferred_element_type: DTypeLike | None = None

    def __init__(self, w: QuantizedWeight, bias: ArrayLike | None = None, *, dtype: DTypeLike | None = None) -> None:
        *stack, self.in_features, self.out_features = stack_shape("Linear", w)
        self.kernel = _frozen(w)
        self.bias = nnx.data(_bias("Linear", bias, (*stack, self.out_features)))
        self.use_bias = bias is not None
        self.dtype = None if dtype is None else checks.dtype("Linear: dtype", dtype, checks.FLOATS)

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        """`[..., K]` to `[..., N]`. On an explicit mesh, the result is resharded to `out_sharding` if one is given."""
        product = _layers.Product.of_axes([-1], jnp.ndim(inputs), self.kernel.shape[-2:])
        return self._apply(product, inputs, out_sharding)

    def _apply(self, product: _layers.Product, inputs: ArrayLike, out_sharding: Any) -> jax.Array:
        bias = None if self.bias is None else self.bias[...]
        types = (self.dtype, self._kernel_dtype, self.preferred_element_type)
        y = _layers.apply_layer("Linear", product, inputs, self.kernel[...], bias, *types)
        return y if out_sharding is None else jax.reshard(y, out_sharding)


class Experts(nnx.Module):
    """`expert_matmul` as a layer. `layer.kernel` and `layer.bias` are as in `Linear`.

    Args:
      w: a stack of shape `(E, K, N)`, after any further axes for `nnx.scan` or `nnx.vmap`.
      bias: `[E, N]`, after the same axes.
      glu: as in `matmul`, for a `w` from `interleave`. The layer then has N / 2 `out_features`.
      dtype: the type to which the input is cast, and that of the result. By default it is the input's.
    """

    def __init__(
        self,
        w: QuantizedWeight,
        bias: ArrayLike | None = None,
        *,
        glu: str | None = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        *stack, self.in_features, n = stack_shape("Experts", w)
        if not stack:
            raise ValueError(f"Experts: w has shape {w.shape}; it must be (E, K, N), so make one with jax_nvfp4.stack")
        self.num_experts = stack[-1]
        self.out_features = glus.width("Experts", glus.name("Experts", glu), n, residual=None)
        self.kernel = _frozen(w)
        self.bias = nnx.data(_bias("Experts", bias, (*stack, n)))
        self.use_bias = bias is not None
        self.glu = glu
        self.dtype = None if dtype is None else checks.dtype("Experts: dtype", dtype, checks.FLOATS)

    def __call__(
        self, inputs: ArrayLike, ids: ArrayLike, gates: ArrayLike | None = None, *, residual: ArrayLike | None = None
    ) -> jax.Array:
        """`[..., K]` or `[..., k, K]`, and `ids` `[..., k]`, to `[..., k, N]`; or with `gates` to their sum."""
        bias = None if self.bias is None else self.bias[...]
        fused = {"gates": gates, "bias": bias, "glu": self.glu, "residual": residual}
        return _layers.apply_experts("Experts", inputs, self.kernel[...], ids, self.dtype, **fused)


# `quantize_model` copies a layer and changes the copy's class, so these have the attributes that Flax gave it.


class _LinearGeneral(Linear):
    axis: tuple[int, ...]
    _product: _layers.Product

    def __call__(self, inputs: ArrayLike, out_sharding: Any = None) -> jax.Array:
        product = _layers.Product.of_axes(self.axis, jnp.ndim(inputs), self._product.shape)
        return self._apply(product, inputs, out_sharding)


class _Einsum(Linear):
    einsum_str: str
    _product: _layers.Product

    def __call__(self, inputs: ArrayLike, einsum_str: str | None = None, out_sharding: Any = None) -> jax.Array:  # type: ignore[override]
        equation = einsum_str or self.einsum_str
        product = _layers.Product.of_einsum(equation, self._product.shape)
        if product.order != self._product.order:
            raise ValueError(
                f"Einsum: {equation!r} sums over the kernel's axes {product.order[0]}, but it was quantized along "
                f"{self._product.order[0]}; leave this layer out with quantize_model's filter"
            )
        return self._apply(product, inputs, out_sharding)


class _LoRALinear(Linear):
    lora: nnx.LoRA

    def __call__(self, x: Any, out_sharding: Any = None) -> jax.Array:
        return super().__call__(x, out_sharding) + self.lora(x)


@dataclasses.dataclass(frozen=True)
class _InvariantFactors:
    """An `nnx.LoRA`'s `promote_dtype`, after which its `x @ lora_a @ lora_b` is row invariant.

    Through this hook the adapter keeps its class, its state and Flax's own `__call__`.
    """

    promote_dtype: Callable[..., Any]

    def __call__(self, arrays: Any, /, **options: Any) -> Any:
        x, a, b = self.promote_dtype(arrays, **options)
        are_matrices = all(factor.ndim == 2 and factor.size for factor in (a, b))  # not one for each example, or rank 0
        return (x, _Factor(a), _Factor(b)) if are_matrices else (x, a, b)


@dataclasses.dataclass(frozen=True)
class _Factor:
    matrix: jax.Array

    __array_ufunc__ = None  # makes NumPy leave `array @ factor` to us

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        dtype = jnp.result_type(x, self.matrix)
        if dtype not in checks.FLOATS:  # float64 or complex, for which there is no kernel
            return x @ self.matrix
        return dense_matmul(jnp.asarray(x, dtype), jnp.asarray(self.matrix, dtype))


_REPLACEMENTS: dict[type, type[Linear]] = {
    nnx.LoRALinear: _LoRALinear,
    nnx.Linear: Linear,
    nnx.LinearGeneral: _LinearGeneral,
    nnx.Einsum: _Einsum,
}


def quantize_model(
    model: nnx.Module, filter: Any = ..., format: str = "nvfp4", *, method: str = "search", routers: bool = False
) -> dict[str, str]:
    """Turns a model's `Linear`, `LinearGeneral`, `LoRALinear` and matrix-product `Einsum` layers into `Linear`s.

    It works in place, and after an error the model is as it was. Each layer keeps its call signature, result type
    and bias. A stack of layers, as `nnx.vmap` makes for `nnx.scan`, becomes a stack of weights. LoRA adapters on
    quantized layers become row invariant too, so call it again after wrapping such a layer in `nnx.LoRA`.

    Args:
      model: an NNX module.
      filter: an NNX filter, which sees each layer and its path: `nnx.Not(nnx.PathContains("head"))`.
      format: as in `quantize`.
      method: as in `quantize`.
      routers: whether to quantize the routers of mixtures of experts too. Otherwise `filter` must name them.

    Returns:
      For each layer or other matrix that was left as it is, its dotted path and the reason.
    """
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"quantize_model: model is a {type(model).__name__}; it must be an nnx.Module "
            "(for Linen, use jax_nvfp4.linen.quantize_params)"
        )
    _layers.check_options("quantize_model", filter, format, method, routers)
    chosen, left = _choose(model, nnx.All(filter), format, routers)
    if () in chosen and isinstance(chosen[()][0].kernel.get_value(), jax.core.Tracer):
        # The model itself would change class, and nnx.jit fails half way through copying that back.
        raise ValueError("quantize_model: model is one layer, inside a transform; wrap it in nnx.Sequential")
    kernels: dict[int, _QuantizedKernel] = {}  # by the old kernel's `id`, so that a shared one stays shared
    new: dict[int, Linear] = {}  # by the old layer's `id`
    for path, (layer, product) in chosen.items():
        dense = layer.kernel.get_value()
        if id(layer.kernel) not in kernels:
            what = f"quantize_model: {_name((*path, 'kernel'))}"
            kernels[id(layer.kernel)] = _frozen(_layers.quantize_kernel(what, dense, product, format, method))
        new[id(layer)] = twin = copy.copy(layer)
        twin.kernel = kernels[id(layer.kernel)]
        twin._kernel_dtype = dense.dtype
        twin._product = product
        twin.__class__ = _REPLACEMENTS[_flax_class(layer)]
    nnx_graph.install(model, new)
    left |= _make_adapters_invariant(model)
    return {_name(path): reason for path, reason in left.items()}


def _make_adapters_invariant(model: nnx.Module) -> dict[_Path, str]:
    """Those on quantized layers. Says why any of them is left."""
    left = {}
    for path, node, owner in list(nnx_graph.walk(model)):
        if not isinstance(node, nnx.LoRA) or not (isinstance(owner, _LoRALinear) or _wraps_a_linear(node)):
            continue
        if type(node).__call__ is not nnx.LoRA.__call__:
            left[path] = f"{type(node).__name__} defines __call__, so its term is not row invariant"
        elif isinstance(node.promote_dtype, nnx.Pytree):
            left[path] = "its promote_dtype is a module, so its term is not row invariant"
        elif not isinstance(node.promote_dtype, _InvariantFactors):
            node.promote_dtype = _InvariantFactors(node.promote_dtype)
    return left


def _wraps_a_linear(adapter: nnx.LoRA) -> bool:
    """Perhaps through other adapters."""
    base = adapter.base_module
    return _wraps_a_linear(base) if isinstance(base, nnx.LoRA) else isinstance(base, Linear)


def _choose(
    model: nnx.Module, predicate: Any, format: str, routers: bool
) -> tuple[dict[_Path, tuple[Any, _layers.Product]], dict[_Path, str]]:
    """The layers to quantize, and why the others are left."""
    chosen: dict[_Path, tuple[Any, _layers.Product]] = {}
    left = {}
    places: dict[int, list[_Path]] = {}  # every path to each variable, by its `id`
    nodes = list(nnx_graph.walk(model))
    shapes = {path: getattr(node.get_value(), "shape", ()) for path, node, _ in nodes if isinstance(node, nnx.Variable)}
    for path, node, owner in nodes:
        if isinstance(node, nnx.Variable):
            places.setdefault(id(node), []).append(path)
            is_a_layers_kernel = path[-1] == "kernel" and isinstance(owner, tuple(_REPLACEMENTS))
            if _is_matrix(path, node) and not is_a_layers_kernel:
                left[path] = f"it belongs to {type(owner).__name__}, not to Linear, LinearGeneral or Einsum"
        elif isinstance(node, tuple(_REPLACEMENTS)):
            try:
                if not predicate(path, node):
                    raise _layers.Unsuitable(_layers.NOT_CHOSEN)
                if not routers:
                    _layers.refuse_router(path, node, predicate, shapes)
                chosen[path] = node, _product(node, format)
            except _layers.Unsuitable as reason:
                left[path] = str(reason)
    # A kernel with several users stays one kernel: it is quantized for all of them or for none.
    orders = {(*path, "kernel"): product.order for path, (_, product) in chosen.items()}
    for path, (layer, product) in list(chosen.items()):
        if others := [place for place in places[id(layer.kernel)] if orders.get(place) != product.order]:
            left[path] = f"its kernel is also {_name(others[0])}, which stays as it is"
            del chosen[path]
    return chosen, left


def _is_matrix(path: _Path, variable: nnx.Variable) -> bool:
    """Whether someone might expect it to be quantized."""
    trained = isinstance(variable, nnx.Param) and not isinstance(variable, nnx.LoRAParam)
    return trained and getattr(variable, "ndim", 0) >= 2 and path[-1] not in ("bias", "scale")


def _flax_class(layer: Any) -> type:
    return next(base for base in _REPLACEMENTS if isinstance(layer, base))


def _product(layer: Any, format: str) -> _layers.Product:
    """What the layer computes, if a `Linear` can do the same."""
    base = _flax_class(layer)
    for subclass in type(layer).__mro__:
        added = [name for name in vars(subclass) if name == "__call__" or not name.startswith(_BOOKKEEPING)]
        if added and subclass not in base.__mro__:
            raise _layers.Unsuitable(f"{subclass.__name__} defines {added[0]}, which a quantized layer would lose")
    if base is nnx.Einsum:
        product = _layers.Product.of_einsum(layer.einsum_str, layer.kernel_shape)
    elif base is nnx.LinearGeneral:
        if layer.batch_axis:
            raise _layers.Unsuitable("it has a batch_axis, so it is not one matrix product")
        count = len(layer.in_features)
        product = _layers.Product.of_axes(range(count), count, (*layer.in_features, *layer.out_features))
    else:
        product = _layers.Product.of_axes([0], 1, (layer.in_features, layer.out_features))
    if not isinstance(layer.kernel, nnx.Variable) or not hasattr(layer.kernel.get_value(), "dtype"):
        raise _layers.Unsuitable("its kernel is not a variable that holds an array")
    _layers.check_layer(layer, _HOOKS, product, layer.kernel.get_value(), format)
    return product


def _name(path: _Path) -> str:
    return ".".join(map(str, path))
