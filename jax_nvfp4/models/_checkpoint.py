"""Reads a checkpoint into the decoder's weights, a layer at a time, so that nothing is held twice."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import jax

from jax_nvfp4 import QuantizedWeight
from jax_nvfp4.models._config import Config
from jax_nvfp4.models._families import names as naming
from jax_nvfp4.models._families.names import EMBEDDING, HEAD, NORM
from jax_nvfp4.models._layout import require_all
from jax_nvfp4.models._quantize import DENSE_FORMATS, quantize_together
from jax_nvfp4.models._read_layer import LayerReader, gains, rescaled
from jax_nvfp4.models._tensors import Tensors, compactly, some
from jax_nvfp4.models._weights import Weights


def _check_unused(path: Path, unused: Sequence[str], strict: bool) -> None:
    if strict and (of_text := list(filter(naming.is_of_text_model, unused))):
        raise ValueError(
            f"{path}: the model as configured does not use {some(of_text)}, so its results could be wrong; "
            "load(..., strict=False), or --no-strict, runs it without"
        )
    if unused:
        warnings.warn(f"{path}: the model does not use {some(unused)}", stacklevel=4)


def read(
    path: Path, config: Config, *, quantize: str | None, quantize_head: str | None, scaled_cache: bool, strict: bool
) -> Weights:
    """`scaled_cache` says that the cache is FP8. The other keywords are `load`'s."""
    tensors = Tensors(path, config)
    unused = require_all(tensors, config)
    if config.quantized_cache and not scaled_cache:
        unused = [name for name in unused if not naming.is_cache_offset(name)]
    _check_unused(path, unused, strict)
    try:
        # The largest come first, while there is most room for what packing them takes.
        embedding, head = _tables(tensors, config, quantize_head)
        layers = [
            compactly(LayerReader(tensors, config, i, quantize, scaled_cache).layer) for i in range(config.layers)
        ]
        norm = gains(tensors, config, NORM, (config.hidden,))
    finally:
        tensors.close()
    if config.family.scaled_embedding:
        embedding = rescaled(embedding, config.hidden**0.5)
    return jax.block_until_ready(Weights(embedding, layers, norm, head, config.eps, config.logit_cap))


def _tables(tensors: Tensors, config: Config, quantize_head: str | None) -> tuple[QuantizedWeight, QuantizedWeight]:
    """The embedding table and the head. Tied ones are one weight, unless the head is to be quantized."""
    embedding = compactly(tensors.take, EMBEDDING if EMBEDDING in tensors else HEAD)
    if len(embedding.shape) != 2 or embedding.shape[0] != config.hidden:
        raise ValueError(
            f"{tensors.path}: the embedding table has shape {list(embedding.shape[::-1])}, "
            f"but the configuration's hidden size is {config.hidden}"
        )

    def make_head() -> QuantizedWeight:
        head = tensors.take(HEAD, embedding.shape) if HEAD in tensors else embedding
        if quantize_head and head.format in DENSE_FORMATS:
            [head] = quantize_together("the head", [head], quantize_head)
        return head

    shared = HEAD not in tensors and not (quantize_head and embedding.format in DENSE_FORMATS)
    return embedding, embedding if shared else compactly(make_head)
