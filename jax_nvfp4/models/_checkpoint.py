"""Reads a checkpoint into the decoder's weights, a layer at a time, so that nothing is held twice."""

import contextlib
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from jax_nvfp4 import QuantizedWeight
from jax_nvfp4._weight.weight import global_scale, with_global_scale
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._families import names as naming
from jax_nvfp4.models._families.names import EMBEDDING, HEAD, NORM
from jax_nvfp4.models._layout import require_all
from jax_nvfp4.models._mesh import parts
from jax_nvfp4.models._mesh.placement import place, reading_for
from jax_nvfp4.models._quantize import DENSE_FORMATS, quantize_together
from jax_nvfp4.models._read_layer import LayerReader, gains
from jax_nvfp4.models._tensors import Tensors, some
from jax_nvfp4.models._weights import Split, Weights


def _check_unused(path: Path, unused: Sequence[str], strict: bool) -> None:
    if strict and (of_text := list(filter(naming.is_of_text_model, unused))):
        raise ValueError(
            f"{path}: the model as configured does not use {some(of_text)}, so its results could be wrong; "
            "load(..., strict=False), or --no-strict, runs it without"
        )
    if unused:
        warnings.warn(f"{path}: the model does not use {some(unused)}", stacklevel=4)


def read(
    path: Path,
    config: Config,
    mesh: Mesh | None,
    *,
    quantize: str | None,
    quantize_head: str | None,
    scaled_cache: bool,
    strict: bool,
) -> Weights:
    """`scaled_cache` says that the cache is FP8. The other keywords are `load`'s."""
    tensors = Tensors(path, config)
    unused = require_all(tensors, config)
    if config.quantized_cache and not scaled_cache:
        unused = [name for name in unused if not naming.is_cache_offset(name)]
    _check_unused(path, unused, strict)
    with reading_for(mesh), contextlib.closing(tensors):
        # The largest come first, while there is most room for what packing them takes.
        embedding, head, vocabulary = _tables(tensors, config, mesh, quantize_head)
        layers = [
            place(mesh, LayerReader(tensors, config, i, quantize, scaled_cache).layer, parts.of_layer)
            for i in range(config.layers)
        ]
        norm = place(mesh, lambda: gains(tensors, config, NORM, (config.hidden,)))
        if config.family.scaled_embedding:
            embedding = with_global_scale(embedding, global_scale(embedding) * np.float32(config.hidden**0.5))
    split = None if mesh is None else Split(mesh, vocabulary)
    return jax.block_until_ready(Weights(embedding, layers, norm, head, config.eps, config.logit_cap, split))


def _tables(
    tensors: Tensors, config: Config, mesh: Mesh | None, quantize_head: str | None
) -> tuple[QuantizedWeight, QuantizedWeight, int]:
    """The embedding table, the head and the vocabulary. A tied head is the table itself, unless it is quantized."""
    table = jax.device_get(tensors.take(EMBEDDING if EMBEDDING in tensors else HEAD))
    if len(table.shape) != 2 or table.shape[0] != config.hidden:
        raise ValueError(
            f"{tensors.path}: the embedding table has shape {list(table.shape[::-1])}, "
            f"but the configuration's hidden size is {config.hidden}"
        )

    def make_head() -> QuantizedWeight:
        head = tensors.take(HEAD, table.shape) if HEAD in tensors else table
        if quantize_head and head.format in DENSE_FORMATS:
            [head] = quantize_together("the head", [head], quantize_head)
        return head

    shared = HEAD not in tensors and not (quantize_head and table.format in DENSE_FORMATS)
    embedding = place(mesh, lambda: table, parts.of_table)
    return embedding, embedding if shared else place(mesh, make_head, parts.of_table), table.shape[1]
