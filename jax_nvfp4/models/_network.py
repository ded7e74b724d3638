"""A loaded decoder, as the programs that run it need it: its weights, its RoPE tables and the shapes of its cache."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from jax_nvfp4 import DeltaState
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._pages import PAGE_SIZE
from jax_nvfp4.models._weights import DeltaHeads, Heads, Mtp, Weights

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Flat(Generic[Tree]):
    """Weights flattened once. Doing it at each call would take a good part of a step's time."""

    leaves: list[jax.Array]
    structure: Any = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(tree: Tree) -> "Flat[Tree]":
        return Flat(*jax.tree.flatten(tree))

    def tree(self) -> Tree:
        return jax.tree.unflatten(self.structure, self.leaves)


class Network:
    """`read_mtp` reads the checkpoint's MTP head, or raises an error that says why there is none."""

    def __init__(
        self, config: Config, weights: Weights, kv_dtype: np.dtype, read_mtp: Callable[[Weights], Mtp] | None = None
    ) -> None:
        self.config, self.kv_dtype, self._read_mtp = config, kv_dtype, read_mtp
        self.weights = Flat.of(weights)
        self.vocabulary = weights.head.shape[1]
        self._ropes: dict[int, list[jax.Array]] = {}

    @functools.cached_property
    def mtp(self) -> Flat[Mtp]:
        """Read when it is first asked for, so that it takes no memory from those who do not draft with it."""
        if self._read_mtp is None:
            raise ValueError("draft is 'mtp', but this model has no checkpoint to read an MTP head from")
        return Flat.of(self._read_mtp(self.weights.tree()))

    def to_device(self, tree: Any) -> Any:
        """Puts arrays of the host where the weights are."""
        return jax.device_put(tree)

    def ropes(self, pages: int) -> list[jax.Array]:
        """The RoPE tables for sequences of this many pages."""
        if pages not in self._ropes:
            self._ropes[pages] = self.to_device([rope.table(pages * PAGE_SIZE) for rope in self.config.ropes])
        return self._ropes[pages]

    def cache_block(self, heads: Heads | DeltaHeads) -> Any:
        """The shapes of a layer's cache, if it had one page, or for a delta net one slot."""
        if isinstance(heads, DeltaHeads):
            return jax.eval_shape(lambda: DeltaState.create(1, heads.key_heads, heads.value_heads))
        return (jax.ShapeDtypeStruct((1, PAGE_SIZE, heads.kv_heads, heads.head_dim), self.kv_dtype),) * 2
