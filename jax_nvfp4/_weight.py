"""`QuantizedWeight`: a matrix in the kernels' layout, as a pytree."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from jax_nvfp4._formats import FORMATS

# A change of layout must change these keys, so that leaves saved under the old ones fail to restore.
_LEAF_KEYS = ("packed_v1", "scale_v1", "pre_quant_scale_v1")


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantizedWeight:
    """A `(K, N)` matrix, inputs by outputs, packed for `matmul`.

    Get one from `quantize`, `load_weights` or a `from_*` function. It is a pytree: pass it to a jitted function
    as an argument, since a closure would make it a constant of the program. Stacking the leaves of several adds
    leading axes, for `scan` and `vmap`. The leaves are an in-memory layout, not a storage format.
    """

    _packed: jax.Array  # uint32 [..., N blocks, K blocks, words]
    _scale: jax.Array  # float32 [...] or [..., N]
    _pre_quant_scale: jax.Array | None  # float32 [..., K]
    format: str
    _padding: tuple[int, int]  # of K and N; the sizes themselves follow the leaves

    __array_ufunc__ = None  # makes NumPy leave `array @ weight` to us

    @property
    def shape(self) -> tuple[int, ...]:
        """`(K, N)`, after any stacked axes."""
        *stack, n_blocks, k_blocks, _ = self._packed.shape
        block_n, block_k, _ = FORMATS[self.format].block_shape
        return (*stack, k_blocks * block_k - self._padding[0], n_blocks * block_n - self._padding[1])

    @property
    def nbytes(self) -> int:
        """The memory that the leaves take, padding included."""
        return sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in jax.tree.leaves(self))

    def __rmatmul__(self, x: jax.typing.ArrayLike) -> jax.Array:
        from jax_nvfp4._ops.matmul import matmul  # which imports this module

        return matmul(x, self)

    def __repr__(self) -> str:
        # JAX also builds pytrees whose leaves are not arrays: axes, shardings, placeholders.
        shape = f", shape={self.shape}" if len(getattr(self._packed, "shape", ())) >= 3 else ""
        return f"QuantizedWeight(format={self.format!r}{shape})"

    def __getattr__(self, name: str) -> Any:
        """Lets a leaf's key path lead to the leaf."""
        if name in _LEAF_KEYS:
            return getattr(self, dataclasses.fields(self)[_LEAF_KEYS.index(name)].name)
        raise AttributeError(f"'QuantizedWeight' object has no attribute {name!r}")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[str, tuple[int, int]]]:
        keys = map(jax.tree_util.GetAttrKey, _LEAF_KEYS)
        leaves = (self._packed, self._scale, self._pre_quant_scale)
        return list(zip(keys, leaves, strict=True)), (self.format, self._padding)

    @classmethod
    def tree_unflatten(cls, static: tuple[str, tuple[int, int]], leaves: Iterable[Any]) -> "QuantizedWeight":
        packed, scale, pre_quant_scale = leaves
        return cls(packed, scale, pre_quant_scale, *static)


def wrap(
    format: str,
    shape: tuple[int, int],
    packed: jax.Array,
    scale: jax.Array,
    pre_quant_scale: jax.Array | None = None,
) -> QuantizedWeight:
    """The weight of logical `shape` `(K, N)` that has these leaves."""
    block_n, block_k, _ = FORMATS[format].block_shape
    return QuantizedWeight(packed, scale, pre_quant_scale, format, (-shape[0] % block_k, -shape[1] % block_n))


def matrix_shape(caller: str, w: object, name: str = "w") -> tuple[int, int]:
    """`(K, N)` of an argument that must be one `QuantizedWeight`."""
    if not isinstance(w, QuantizedWeight):
        raise TypeError(
            f"{caller}: {name} is a {type(w).__name__}, not a QuantizedWeight; "
            "make one with quantize, load_weights or a from_* function"
        )
    if len(w.shape) != 2:
        raise ValueError(
            f"{caller}: {name} is a stack of weights, of shape {w.shape}; "
            "take one (K, N) matrix at a time, with jax.vmap or jax.lax.scan"
        )
    return w.shape[0], w.shape[1]
