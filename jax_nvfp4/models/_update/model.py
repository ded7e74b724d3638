"""The whole update: the layers and the tables, on the model's device."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4 import QuantizedWeight
from jax_nvfp4._base import checks
from jax_nvfp4._formats.recipes import METHODS
from jax_nvfp4._weight.weight import global_scale, with_global_scale
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._families import names as naming
from jax_nvfp4.models._families.names import EMBEDDING, HEAD, NORM
from jax_nvfp4.models._network import Network
from jax_nvfp4.models._update import joined
from jax_nvfp4.models._update.given import Given
from jax_nvfp4.models._update.layer import LayerUpdater
from jax_nvfp4.models._weights import Weights


def updated(network: Network, weights: Mapping[str, Any], method: str) -> Weights:
    """The network's weights with these in them. Arrays that hold none of them are shared."""
    checks.choice("update: method", method, METHODS)
    if network.mesh is not None:
        raise ValueError("update: a model on a mesh takes no new weights; load it again, or load it without a mesh")
    if checks.is_inside_jit() or checks.is_traced(weights, network.weights):
        raise TypeError("update: it changes the model, so it cannot be traced; call it outside jit, grad and vmap")
    config, old = network.config, network.weights.tree()
    if not isinstance(old.norm, jax.Array) or len(old.norm.devices()) > 1:
        raise ValueError("update: this model was moved to the host or to several devices; update the one from load")
    [device] = old.norm.devices()
    scaled_cache = network.kv_dtype == jnp.float8_e4m3fn
    given = Given(weights, method, device, multimodal=config.family.multimodal)
    if config.quantized_cache and not scaled_cache:
        for name in filter(naming.is_cache_offset, given.left()):
            given.discard(name)
    touched = {name.split(".")[2] for name in given.left("model.layers.")}
    with jax.set_mesh(None), jax.default_device(device):
        embedding, head = _tables(given, config, old)
        layers = [
            LayerUpdater(given, config, i, scaled_cache).layer(layer) if str(i) in touched else layer
            for i, layer in enumerate(old.layers)
        ]
        norm = joined.vector(given, NORM, old.norm, plus=int(config.family.gains_from_zero))
        new = _placed_like(old, dataclasses.replace(old, embedding=embedding, layers=layers, norm=norm, head=head))
    given.finish()
    return new


def _tables(given: Given, config: Config, old: Weights) -> tuple[QuantizedWeight, QuantizedWeight]:
    """A tied head follows the embedding table, unless it is given too. If they are one array, either name sets both."""
    columns = np.arange(old.vocabulary)

    def piece(name: str) -> list[joined.Piece]:
        value = given.matrix(name, old.head.shape)
        return [] if value is None else [joined.Piece([name], value, columns)]

    def replaced(table: QuantizedWeight, pieces: list[joined.Piece]) -> QuantizedWeight:
        return joined.replaced(given, [joined.Target(table, columns)], pieces)[0].value

    for_table, for_head = piece(EMBEDDING), piece(HEAD)
    types = [jax.tree.map(lambda leaf: leaf.shape, w) for w in (old.embedding, old.head)]
    are_one = config.tied and jax.tree.flatten(types[0]) == jax.tree.flatten(types[1])
    if config.tied:
        for_table, for_head = for_table or (for_head if are_one else []), for_head or for_table
    embedding = replaced(old.embedding, for_table)
    is_shared = are_one and for_table and for_table[0].value is for_head[0].value
    head = embedding if is_shared else replaced(old.head, for_head)
    if for_table and config.family.scaled_embedding:
        embedding = with_global_scale(embedding, global_scale(embedding) * np.float32(config.hidden**0.5))
    return embedding, head


def _placed_like(old: Weights, new: Weights) -> Weights:
    """JAX compiles again for an array that is committed to its device where the last one was not, or the reverse."""
    moved: dict[int, jax.Array] = {}  # so that tied weights stay one array

    def place(was: jax.Array, leaf: jax.Array) -> jax.Array:
        if leaf is was or leaf.committed == was.committed:
            return leaf
        if id(leaf) not in moved:
            [device] = was.devices()
            commit = was.committed
            moved[id(leaf)] = (
                jax.device_put(leaf, device) if commit else _uncommit(leaf.shape, leaf.dtype, device)(leaf)
            )
        return moved[id(leaf)]

    return jax.tree.map(place, old, new)


@functools.cache
def _uncommit(shape: tuple[int, ...], dtype: np.dtype, device: jax.Device) -> Any:
    """A copy that was compiled for an uncommitted array gives one, whatever it is called with."""
    with jax.default_device(device):
        return jax.jit(jnp.copy).lower(jax.ShapeDtypeStruct(shape, dtype)).compile()
