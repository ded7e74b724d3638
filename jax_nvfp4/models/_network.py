"""A loaded decoder, as the programs that run it need it: its weights, its RoPE tables and the shapes of its cache."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh

from jax_nvfp4 import DeltaState
from jax_nvfp4._base import checks
from jax_nvfp4.models import _lora
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._lora import Adapters
from jax_nvfp4.models._mesh import placement
from jax_nvfp4.models._mesh.parts import Share
from jax_nvfp4.models._pages import PAGE_SIZE
from jax_nvfp4.models._weights import DeltaHeads, Heads, Mtp, Split, Weights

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
    """It never changes: new weights or adapters make a new one.

    `read_mtp` reads the checkpoint's MTP head, or raises an error that says why there is none.
    """

    def __init__(
        self,
        config: Config,
        weights: Flat[Weights],
        kv_dtype: np.dtype,
        read_mtp: Callable[[Weights], Mtp] | None = None,
    ) -> None:
        self.config, self.weights, self.kv_dtype, self.read_mtp = config, weights, kv_dtype, read_mtp
        self._ropes: dict[int, list[jax.Array]] = {}
        self._copies: dict[Mesh, Network] = {}

    @functools.cached_property
    def vocabulary(self) -> int:
        return self.weights.tree().vocabulary

    @functools.cached_property
    def _weights_split(self) -> Split | None:
        return self.weights.tree().split

    @functools.cached_property
    def mesh(self) -> Mesh | None:
        """Where it runs. A draft's copy runs on a mesh without being split."""
        return None if self._weights_split is None else self._weights_split.mesh

    @functools.cached_property
    def mtp(self) -> Flat[Mtp]:
        """Read when it is first asked for, so that it takes no memory from those who do not draft with it."""
        if self.read_mtp is None:
            raise ValueError("draft is 'mtp', but this model has no checkpoint to read an MTP head from")
        return Flat.of(self.read_mtp(self.weights.tree()))

    def with_weights(self, weights: Weights) -> "Network":
        """It shares this one's RoPE tables, and an MTP head that has been read."""
        other = Network(self.config, Flat.of(weights), self.kv_dtype, self.read_mtp)
        other._ropes = self._ropes
        if "mtp" in vars(self):
            mtp = self.mtp.tree()
            tied = dataclasses.replace(mtp.decoder, embedding=weights.embedding, head=weights.head)
            other.mtp = Flat.of(mtp._replace(decoder=tied))
        return other

    def with_adapters(self, caller: str, adapters: Any) -> "Network":
        if adapters is None:
            return self
        checked = self.check_adapters(caller, adapters)
        if checks.is_traced(checked):
            raise TypeError(f"{caller}: adapters is traced; call {caller} outside jit and grad")
        # A trainer's may be on other devices. And arrays that are committed to one would need programs of their own.
        if any(getattr(leaf, "committed", False) for leaf in jax.tree.leaves(checked)):
            checked = jax.device_get(checked)
        return self.with_weights(_lora.attach(self.weights.tree(), self.config, checked, packed=True))

    def check_adapters(self, caller: str, adapters: Any) -> Adapters:
        if self.mesh is not None:
            raise ValueError(f"{caller}: a model on a mesh takes no adapters; load it without one")
        return _lora.check(caller, adapters, self.config)

    def as_draft_on(self, caller: str, mesh: Mesh | None) -> "Network":
        """For a model on `mesh`. If this one has no mesh, each device gets a copy, which drafts with no collectives."""
        if mesh == self.mesh:
            return self
        if self.mesh is not None or mesh is None:
            raise ValueError(
                f"{caller}: the draft is on {self.mesh}, but the model is on {mesh or 'no mesh'}. They run in one "
                "program, so load the draft with the model's mesh or with none"
            )
        if mesh not in self._copies:
            with placement.reading_for(mesh):
                copy = Network(self.config, Flat.of(placement.copy_to(mesh, self.weights.tree())), self.kv_dtype)
            copy.mesh = mesh
            self._copies[mesh] = copy
        return self._copies[mesh]

    def to_device(self, tree: Any) -> Any:
        """Puts arrays of the host where the weights are."""
        return jax.device_put(tree) if self.mesh is None else placement.replicate(self.mesh, tree)

    def ropes(self, pages: int) -> list[jax.Array]:
        """The RoPE tables for sequences of this many pages."""
        if pages not in self._ropes:
            with jax.ensure_compile_time_eval():  # no tracer may be kept
                self._ropes[pages] = self.to_device([rope.table(pages * PAGE_SIZE) for rope in self.config.ropes])
        return self._ropes[pages]

    def cache_block(self, heads: Heads | DeltaHeads) -> Any:
        """The shapes of a layer's cache, if it had one page, or for a delta net one slot. On a mesh, with shardings."""
        devices = 1 if self._weights_split is None else self._weights_split.mesh.size
        share = Share(0, devices)  # every device's share has the sizes of the first
        if isinstance(heads, DeltaHeads):
            keys, values = share.of_heads(heads.key_heads, heads.value_heads)
            own = jax.eval_shape(lambda: DeltaState.create(1, len(keys), len(values)))
        else:
            kv, _ = share.of_heads(heads.kv_heads, self.config.heads)
            own = (jax.ShapeDtypeStruct((1, PAGE_SIZE, len(kv), heads.head_dim), self.kv_dtype),) * 2
        if self.mesh is None:  # whatever mesh the caller has set
            return jax.tree.map(lambda leaf: leaf.update(sharding=None), own)
        return placement.cache_shapes(self.mesh, own)
