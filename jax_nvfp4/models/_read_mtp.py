"""Reads Qwen3.5's head for multi-token prediction (MTP). Its layer is read as one more layer of the model."""

import dataclasses
import warnings
from pathlib import Path

import jax

from jax_nvfp4.models._config import Config
from jax_nvfp4.models._families import names as naming
from jax_nvfp4.models._layout import layer_names
from jax_nvfp4.models._mesh import parts
from jax_nvfp4.models._mesh.placement import place, reading_for
from jax_nvfp4.models._read_layer import LayerReader, gains
from jax_nvfp4.models._tensors import Tensors, some
from jax_nvfp4.models._weights import Heads, Mtp, Weights

_REFUSAL = "draft is 'mtp', but {}; draft with 'lookup' or a smaller Model"


class _MtpTensors(Tensors):
    """A checkpoint's tensors, with those of the MTP layer named as if it followed the model's last."""

    def __init__(self, path: Path, config: Config) -> None:
        super().__init__(path, config, progress=False)
        self._layer = f"model.layers.{config.layers}."
        self.prefix = f"blk.{config.layers}." if self.is_gguf else "mtp."

    def spelled(self, name: str) -> str:
        if not self.is_gguf:
            return name.replace(self._layer, naming.MTP_LAYER)
        return self.prefix + naming.MTP_IN_GGUF[name] if name in naming.MTP_IN_GGUF else super().spelled(name)


def read(path: Path, config: Config, weights: Weights, *, quantize: str | None, scaled_cache: bool) -> Mtp:
    """`weights` are the model's, whose embedding table and head it shares. The keywords are `LayerReader`'s."""
    tensors, extended, hidden = _open(path, config), _with_mtp_layer(config), config.hidden
    required, optional = layer_names(tensors, extended, config.layers)
    required += naming.MTP_IN_GGUF
    tensors.require(required)
    known = set(map(tensors.spelled, required + optional))
    left = [name for name in tensors.left() if name.startswith(tensors.prefix) and name not in known]
    if unused := [name for name in left if not naming.is_harmless(name)]:  # at worst, fewer drafts are right
        warnings.warn(f"{path}: the MTP head does not use {some(unused)}", stacklevel=2)

    mesh = None if weights.split is None else weights.split.mesh

    def norm(name: str) -> jax.Array:
        return place(mesh, lambda: gains(tensors, config, name, (hidden,)))

    with reading_for(mesh):
        layer = place(mesh, LayerReader(tensors, extended, config.layers, quantize, scaled_cache).layer, parts.of_layer)
        return Mtp(
            embedding_norm=norm(naming.MTP_EMBEDDING_NORM),
            hidden_norm=norm(naming.MTP_HIDDEN_NORM),
            mix=place(mesh, lambda: tensors.take(naming.MTP_MIX, (2 * hidden, hidden))),
            decoder=dataclasses.replace(weights, layers=[layer], norm=norm(naming.MTP_NORM)),
        )


def _open(path: Path, config: Config) -> _MtpTensors:
    if not config.family.mtp:
        raise ValueError(_REFUSAL.format(f"this is a {config.family.architecture}, and only Qwen3.5 has an MTP head"))
    if not path.exists():
        raise ValueError(_REFUSAL.format(f"its head is read at its first use, and {path} is no longer there"))
    tensors = _MtpTensors(path, config)
    if not any(name.startswith(tensors.prefix) for name in tensors.left()):
        raise ValueError(_REFUSAL.format(f"{path} was saved without its MTP head, the tensors {tensors.prefix}*"))
    return tensors


def _with_mtp_layer(config: Config) -> Config:
    """That layer has the model's attention, and its experts if it has any."""
    attention = next(heads for heads in reversed(config.mixers) if isinstance(heads, Heads))
    mixture = config.mixture and dataclasses.replace(config.mixture, layers=config.mixture.layers | {config.layers})
    return dataclasses.replace(config, mixers=(*config.mixers, attention), mixture=mixture)
