"""`QuantizedWeight`: a matrix in the kernels' layout, as a pytree."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.export
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._base import checks, meshes
from jax_nvfp4._formats import FORMATS

# A change of layout must change these keys, so that leaves saved under the old ones fail to restore.
_LEAF_KEYS = ("packed_v1", "scale_v1", "pre_quant_scale_v1")
_Static = tuple[str, tuple[int, int], tuple[bool, bool]]


class Side(NamedTuple):
    """A weight's K or its N, as the packed leaf holds it: equal pieces, each padded to whole blocks."""

    padded: int
    """All the pieces, with their padding."""
    block: int
    piece: int
    """A piece without its padding; or 0 for a side that is whole blocks, and is not split."""

    @property
    def padding(self) -> int:
        """Of each piece."""
        return -self.piece % self.block

    @property
    def pieces(self) -> int:
        return self.padded // (self.piece + self.padding) if self.piece else 1

    @property
    def size(self) -> int:
        return self.padded - self.pieces * self.padding


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A `(K, N)` matrix, inputs by outputs, packed for `matmul`.

    Get one from `quantize`, `load_weights` or a `from_*` function. It is a pytree: pass it to a jitted function
    as an argument, since a closure would make it a constant of the program. `stack` adds a leading axis, for
    `expert_matmul`, `scan` and `vmap`, and `w[e]` takes it away. The leaves are an in-memory layout, not a storage
    format.
    """

    _packed: jax.Array  # uint32 [..., N blocks, K blocks, words]
    _scale: jax.Array  # float32 [...] or [..., N]
    _pre_quant_scale: jax.Array | None  # float32 [..., K]
    format: str
    # The leaves are a grid of pieces, each padded to whole blocks: one piece, until `shard` makes one per device.
    # Their number follows the leaves, so that inside `shard_map` the weight is its own shard.
    _piece: tuple[int, int]  # `Side.piece`, for K and N
    _split: tuple[bool, bool] = (False, False)  # whether `shard` split K, and N

    # `x @ w`. The module that has `matmul` sets it, so that this one need not import the operations.
    __rmatmul__: ClassVar[Callable[["QuantizedWeight", jax.typing.ArrayLike], jax.Array]]
    __array_ufunc__ = None  # makes NumPy leave `array @ weight` to us
    __iter__ = None  # or `__getitem__` would let a stack pass for a list of weights

    @property
    def shape(self) -> tuple[int, ...]:
        """`(K, N)`, after any stacked axes."""
        k, n = self._sides
        return (*self._packed.shape[:-3], k.size, n.size)

    @property
    def _sides(self) -> tuple[Side, Side]:
        """K and N."""
        block_n, block_k, _ = FORMATS[self.format].block_shape
        *_, n_blocks, k_blocks, _ = self._packed.shape
        return Side(k_blocks * block_k, block_k, self._piece[0]), Side(n_blocks * block_n, block_n, self._piece[1])

    @property
    def nbytes(self) -> int:
        """The memory that the leaves take, padding included."""
        return sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in jax.tree.leaves(self))

    def __repr__(self) -> str:
        # JAX also builds pytrees whose leaves are not arrays: axes, shardings, placeholders.
        shape = f", shape={self.shape}" if len(getattr(self._packed, "shape", ())) >= 3 else ""
        return f"QuantizedWeight(format={self.format!r}{shape})"

    def __getitem__(self, index: Any) -> "QuantizedWeight":
        """Indexes the stacked axes as NumPy would. A traced index that is out of range gives a weight of NaN."""
        if index is Ellipsis:  # which is how Flax reads a variable
            return self
        indices = _stack_indices(stack_shape("w[...]", self), index)
        w: QuantizedWeight = jax.tree.map(lambda leaf: _take(leaf, indices), self)
        if _any_traced(indices):
            exists = jnp.ones(self.shape[: len(indices)], bool).at[indices].get(mode="fill", fill_value=False)
            exists = jnp.expand_dims(exists, range(exists.ndim, w._scale.ndim))
            w = dataclasses.replace(w, _scale=jnp.where(exists, w._scale, np.nan))
        return w

    def __getattr__(self, name: str) -> Any:
        """Lets a leaf's key path lead to the leaf."""
        if name in _LEAF_KEYS:
            return getattr(self, dataclasses.fields(self)[_LEAF_KEYS.index(name)].name)
        raise AttributeError(f"'QuantizedWeight' object has no attribute {name!r}")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], _Static]:
        keys = map(jax.tree_util.GetAttrKey, _LEAF_KEYS)
        leaves = (self._packed, self._scale, self._pre_quant_scale)
        return list(zip(keys, leaves, strict=True)), (self.format, self._piece, self._split)

    @classmethod
    def tree_unflatten(cls, static: _Static, leaves: Iterable[Any]) -> "QuantizedWeight":
        packed, scale, pre_quant_scale = leaves
        return cls(packed, scale, pre_quant_scale, *static)


QuantizedWeight.__module__ = "jax_nvfp4._weight"  # the name in pickles, which need not follow this file


def _stack_indices(shape: tuple[int, ...], index: Any) -> tuple[Any, ...]:
    """`index`, checked, as an integer, an array of them or a slice for each of the first axes of `shape`."""
    indices = list(index) if isinstance(index, tuple) else [index]
    if len(indices) > len(shape) - 2:
        raise IndexError(
            f"w[...]: w has shape {shape}, and only the axes of a stack, before (K, N), can be indexed; "
            "embed gives columns, and dequantize the whole matrix"
        )
    for axis, (one, size) in enumerate(zip(indices, shape, strict=False)):
        if isinstance(one, slice):
            if not range(size)[one]:
                raise IndexError(f"w[...]: {one} takes none of the {size} weights of a stack of shape {shape}")
            continue
        indices[axis] = data = checks.array("w[...]: the index", one)
        if not jnp.issubdtype(data.dtype, jnp.integer):
            raise TypeError(f"w[...]: the index is {data.dtype.name}; it must be an integer or a slice")
        if not isinstance(data, jax.core.Tracer):
            host = np.asarray(data)
            if (outside := host[(host < -size) | (host >= size)]).size:
                raise IndexError(f"w[...]: the index {outside[0]} is out of range for a stack of shape {shape}")
            indices[axis] = host if host.ndim else int(host)
    return tuple(indices)


def _any_traced(indices: tuple[Any, ...]) -> bool:
    return any(isinstance(index, jax.core.Tracer) for index in indices)


def _take(leaf: jax.Array, indices: tuple[Any, ...]) -> jax.Array:
    """`leaf[indices]`. On an explicit mesh, the axes that are not indexed stay split as they are."""
    count, splits = len(indices), meshes.axes(leaf)
    if not any(splits[:count]):
        return (jnp.asarray(leaf) if _any_traced(indices) else leaf)[indices]
    # JAX will not slice a split axis, but it gathers from one, and moves only what is taken.
    places = [axis[indices][None] for axis in jnp.indices(leaf.shape[:count])]
    spec = meshes.spec(*[()] * places[0].ndim, *splits[count:])
    return leaf.at[*places].get(out_sharding=jax.typeof(leaf).sharding.update(spec=spec))[0]


def _read_static(data: bytes) -> _Static:
    format, piece, split = json.loads(data)
    return format, tuple(piece), tuple(split)


jax.export.register_pytree_node_serialization(
    QuantizedWeight,
    serialized_name=f"jax_nvfp4.QuantizedWeight.{_LEAF_KEYS[0]}",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=_read_static,
)


def wrap(
    format: str,
    shape: tuple[int, int],
    packed: jax.Array,
    scale: jax.Array,
    pre_quant_scale: jax.Array | None = None,
) -> QuantizedWeight:
    """The weight of logical `shape` `(K, N)` that has these leaves."""
    block_n, block_k, _ = FORMATS[format].block_shape
    k, n = map(int, shape)
    return QuantizedWeight(packed, scale, pre_quant_scale, format, (k if k % block_k else 0, n if n % block_n else 0))


def _altered(what: str, w: QuantizedWeight, fault: str) -> ValueError:
    found = ", ".join(
        f"{leaf.dtype}{list(leaf.shape)}" if hasattr(leaf, "dtype") else type(leaf).__name__
        for leaf in jax.tree.leaves(w)
    )
    return ValueError(
        f"{what} has the leaves ({found}), but {fault}; do not cast or reshape the leaves. "
        "jax.tree.map passes a weight by with is_leaf=lambda node: isinstance(node, QuantizedWeight)"
    )


def _check_types(what: str, w: QuantizedWeight) -> None:
    """Casting a whole model with `jax.tree.map` reaches into its weights, and would round their scales."""
    words = FORMATS[w.format].block_shape[-1]
    factors = [w._scale] if w._pre_quant_scale is None else [w._scale, w._pre_quant_scale]
    is_packed = getattr(w._packed, "dtype", None) == np.uint32 and len(w._packed.shape) >= 3
    if (
        not is_packed
        or w._packed.shape[-1] != words
        or any(getattr(leaf, "dtype", None) != np.float32 for leaf in factors)
    ):
        raise _altered(
            what, w, f"a {w.format!r} weight has uint32[..., N blocks, K blocks, {words}] and float32 scales"
        )


def stack_shape(caller: str, w: object, name: str = "w") -> tuple[int, ...]:
    """The shape of an argument that must be a `QuantizedWeight`, stacked or not."""
    if not isinstance(w, QuantizedWeight):
        raise TypeError(
            f"{caller}: {name} is a {type(w).__name__}, not a QuantizedWeight; "
            "make one with quantize, load_weights or a from_* function"
        )
    _check_types(f"{caller}: {name}", w)
    if any(side.padding and side.padded % (side.piece + side.padding) for side in w._sides):
        raise ValueError(
            f"{caller}: {name}'s leaves have been split in a way that its padding does not allow; place it with "
            "jax_nvfp4.shard, and give shard_map the specs that its leaves then have"
        )
    *stack, k, n = w.shape
    smoothing = w._pre_quant_scale
    if w._scale.shape not in ((*stack,), (*stack, n)) or (smoothing is not None and smoothing.shape != (*stack, k)):
        raise _altered(f"{caller}: {name}", w, f"the scales do not fit its shape {w.shape}")
    return w.shape


def matrix_shape(caller: str, w: Any, name: str = "w") -> tuple[int, int]:
    """`(K, N)` of an argument that must be one `QuantizedWeight`."""
    if len(stack_shape(caller, w, name)) != 2:
        raise ValueError(
            f"{caller}: {name} is a stack of weights, of shape {w.shape}; "
            "use expert_matmul, or take one (K, N) matrix at a time, with w[e], jax.vmap or jax.lax.scan"
        )
    return w.shape[0], w.shape[1]


def check_one_piece(caller: str, w: QuantizedWeight, name: str = "w") -> None:
    """For code that takes all padding to be at the ends."""
    stack_shape(caller, w, name)
    if any(side.padding and side.pieces > 1 for side in w._sides):
        grid = tuple(side.pieces for side in w._sides)
        raise ValueError(
            f"{caller}: {name} is padded for a split of (K, N) over {grid} devices, but one device has several "
            "of those shards; keep the specs that jax_nvfp4.shard gave its leaves, or place it again"
        )


def is_split(w: QuantizedWeight) -> bool:
    """Whether `shard` has cut its K or its N."""
    return any(w._split)


def is_shard(w: QuantizedWeight, side: int) -> bool:
    """Whether `w` is one device's part of a weight whose K (0) or N (1) is split."""
    return w._split[side] and w._sides[side].pieces == 1


def weight_axes(w: QuantizedWeight) -> list[meshes.Axes]:
    """How each axis of `w.shape` is split."""
    *stack, n, k, words = meshes.axes(w._packed)
    if words:
        raise ValueError(f"w's leaves are split over {words} inside a block; place it with jax_nvfp4.shard")
    return [*stack, k, n]


def weight_specs(w: QuantizedWeight, splits: list[meshes.Axes]) -> Any:
    """`w` with a `PartitionSpec` in place of each leaf, for a weight whose `shape` is split so."""
    *stack, k, n = splits
    specs = [meshes.spec(*stack, n, k, ())]
    specs.append(meshes.spec(*stack, n) if w._scale.ndim > len(stack) else meshes.spec(*stack))
    if w._pre_quant_scale is not None:
        specs.append(meshes.spec(*stack, k))
    return jax.tree.unflatten(jax.tree.structure(w), specs)


def placed(w: QuantizedWeight, splits: list[meshes.Axes]) -> meshes.Placed:
    """`w` as an operand of `meshes.per_shard`."""
    return meshes.Placed(w, weight_specs(w, splits), bulky=True)


def global_scale(w: QuantizedWeight) -> jax.Array:
    """What multiplies the decoded values: one float32, or one per output."""
    return w._scale


def with_global_scale(w: QuantizedWeight, scale: jax.Array) -> QuantizedWeight:
    return dataclasses.replace(w, _scale=scale)


def pre_quant_scale(w: QuantizedWeight) -> jax.Array | None:
    """The factors, one per input, that multiply the activations of a weight smoothed as AWQ does it."""
    return w._pre_quant_scale


def with_pre_quant_scale(w: QuantizedWeight, factors: jax.Array | None) -> QuantizedWeight:
    return dataclasses.replace(w, _pre_quant_scale=factors)


def no_derivative(caller: str) -> TypeError:
    return TypeError(
        f"{caller}: a quantized weight has no derivative. Differentiate with respect to activations, biases or LoRA "
        "factors, and keep the weight out of those arguments; or put it, or the matrix that it is made from, through "
        "jax.lax.stop_gradient. To train the matrix itself, train a dense copy from dequantize"
    )


def frozen(caller: str, value: Any) -> Any:
    """Part of a weight, or what one is made from. Differentiating it raises, where JAX would give zeros."""
    if not isinstance(value, jax.core.Tracer):
        return value

    def refuse(*_: Any) -> Any:
        raise no_derivative(caller)

    identity = jax.custom_jvp(lambda array: array)
    identity.defjvp(refuse)
    return identity(value)
