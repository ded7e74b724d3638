"""`save_weights`: checks every entry and lays out the file, then unpacks and writes one layer at a time."""

import dataclasses
import functools
import math
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._base import checks
from jax_nvfp4._io import safetensors_header, safetensors_layers
from jax_nvfp4._io.progress import Progress
from jax_nvfp4._io.stored import FLOAT_KINDS
from jax_nvfp4._weight.convert import to_fp8_blocks, to_mxfp4, to_nvfp4
from jax_nvfp4._weight.decode import float_codes
from jax_nvfp4._weight.matrices import check_values, factors
from jax_nvfp4._weight.pieces import whole
from jax_nvfp4._weight.weight import QuantizedWeight, global_scale, pre_quant_scale, stack_shape, with_pre_quant_scale

_FLOAT_FORMATS = {"fp8": jnp.float8_e4m3fn, "bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}
_FORMATS = ("nvfp4", "MXFP4", "fp8_block", *_FLOAT_FORMATS)


@dataclasses.dataclass(frozen=True)
class _Entry:
    """The tensors that one value becomes, and how to get them when their turn comes."""

    tensors: dict[str, jax.ShapeDtypeStruct]
    fetch: Callable[[], Mapping[str, Any]]
    stack: str | None = None  # its name, if it is a stack of weights


def save_weights(path: str | os.PathLike[str], weights: Mapping[str, QuantizedWeight | checks.Array]) -> None:
    """Writes one safetensors file in ModelOpt's convention, which `load_weights` reads back bit for bit.

    The file appears whole or not at all: after a failure, whatever was at `path` is still there.

    Args:
        path: The file to write or replace, in a folder that exists.
        weights: What `load_weights` returns: matrices and stacks as `QuantizedWeight`s named `L.weight`, of
            format `"nvfp4"`, `"MXFP4"`, `"fp8"`, `"fp8_block"`, `"bf16"`, `"f16"` or `"f32"`, and arrays under other
            names.

    Raises:
        ValueError, TypeError: An entry cannot be stored, or would load back as something else. The message
            names it.
    """
    path = Path(path).expanduser()
    _check_path(path)
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"save_weights: weights is a {type(weights).__name__}; it must be a dict such as {{'layer.weight': w}}"
        )
    with jax.set_mesh(None):  # each entry is unpacked on one device
        _write(path, [_entry(name, value) for name, value in weights.items()])


def _write(path: Path, entries: list[_Entry]) -> None:
    tensors = {name: tensor for entry in entries for name, tensor in entry.tensors.items()}
    header, offsets = safetensors_header.lay_out(tensors, [entry.stack for entry in entries if entry.stack])
    progress = Progress(path.name, sum(math.prod(t.shape) * t.dtype.itemsize for t in tensors.values()))
    try:
        with _replacing(path) as stream:
            stream.write(header)
            for entry in entries:
                for name, value in entry.fetch().items():
                    stream.seek(offsets[name])
                    progress.advance(stream.write(_host_bytes(value).data))
    finally:
        progress.close()


def _check_path(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"save_weights: {path} is a folder; name a file, such as {path / 'model.safetensors'}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"save_weights: the folder {path.parent} does not exist; create it first")
    if path.suffix in (".gguf", ".json"):
        raise ValueError(f"save_weights: path is {path}, but the file is safetensors; end its name in .safetensors")


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes `path`'s place once it is complete and on disk."""
    partial = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.partial")
    stream = partial.open("xb")
    try:
        with stream:
            if path.exists():
                shutil.copymode(path, partial)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _host_bytes(value: checks.Array) -> np.ndarray:
    # A device array keeps the host copy that is made of it, so make that of a short-lived twin.
    host = np.asarray(value.copy() if isinstance(value, jax.Array) else value)
    return np.ascontiguousarray(host).reshape(-1).view(np.uint8)


def _entry(name: str, value: object) -> _Entry:
    if not isinstance(name, str):
        raise TypeError(f"save_weights: weights has the key {name!r}; its keys must be strings")
    what = f"save_weights: weights[{name!r}]"
    if not isinstance(value, QuantizedWeight | jax.Array | np.ndarray | np.generic):
        raise TypeError(
            f"{what} is a {type(value).__name__}; it must be a QuantizedWeight or an array, in one flat dict"
        )
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, jax.core.Tracer) or not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            raise TypeError(f"{what} is traced or abstract; save concrete values, outside jit")
        if isinstance(leaf, jax.Array) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            raise ValueError(f"{what} is split over several processes; replicate it, and save from one of them")
    if isinstance(value, QuantizedWeight):
        return _matrix(what, name, value)
    return _array(what, name, checks.array(what, value))


def _array(what: str, name: str, value: checks.Array) -> _Entry:
    kind = safetensors_header.KINDS.get(value.dtype)
    if kind is None:
        names = checks.one_of([dtype.name for dtype in safetensors_header.KINDS])
        raise TypeError(f"{what} is {value.dtype}; it must be {names}")
    if (narrow := jax.dtypes.canonicalize_dtype(value.dtype)) != value.dtype:
        raise TypeError(f"{what} is {value.dtype}, which would load as {narrow}; cast it, or set JAX_ENABLE_X64=1")
    as_codes = safetensors_layers.is_mxfp4_blocks(name, kind, value.shape)
    if name == "__metadata__" or safetensors_layers.is_reserved(name) or as_codes:
        raise ValueError(f"{what} has a name that is reserved for the header or for a quantized layer; rename it")
    if name.rpartition(".")[2] == "weight" and (value.ndim == 2 or kind not in (*FLOAT_KINDS, "F64")):
        raise ValueError(
            f"{what} is a plain {value.dtype} array of shape {value.shape}, but under that name it would be read as a "
            "layer's matrix; pass a QuantizedWeight, such as quantize(dense, 'bf16'), or rename it"
        )
    return _Entry({name: jax.ShapeDtypeStruct(value.shape, value.dtype)}, lambda: {name: _on_one_device(value)})


def _matrix(what: str, name: str, w: QuantizedWeight) -> _Entry:
    if w.format not in _FORMATS:
        formats = checks.one_of([repr(format) for format in _FORMATS])
        raise ValueError(
            f"{what} has format {w.format!r}, which only GGUF stores; it must be {formats}. "
            "Keep the GGUF file, or round it again with quantize(dequantize(w))"
        )
    *stack, k, n = stack_shape("save_weights", w, repr(name))
    if name.rpartition(".")[2] != "weight":
        raise ValueError(f"{what} is a matrix, so its name must end in '.weight', as {name + '.weight'!r} does")
    scale = np.asarray(global_scale(w))
    factors(f"{what}'s global scale", scale, stack, n, zero=w.format == "fp8" and scale.size > math.prod(stack))
    if w.format not in ("nvfp4", "fp8") and (scale != 1).any():
        raise ValueError(f"{what} has format {w.format!r} and a global scale other than 1, which it cannot store")
    if (smoothing := pre_quant_scale(w)) is not None:
        factors(f"{what}'s pre_quant_scale", smoothing, stack, k, scalar=False, zero=True)
    prefix = name.removesuffix("weight")
    unpack = functools.partial(_unpack, scale_rows=_scale_rows(what, w) if w.format == "fp8_block" else 1)

    def fetch() -> dict[str, jax.Array]:
        parts = unpack(jax.tree.map(_on_one_device, w))
        for part, value in parts.items():
            if value.dtype == jnp.float8_e4m3fn:  # the checks of the from_* functions are skipped under jit
                check_values(f"{what}'s {part}", value, jnp.isnan, "is NaN", "it would not load")
        if w.format == "MXFP4":
            check_values(f"{what}'s scale", parts["weight_scale"], lambda e: e == 0xFF, "is NaN", "it would not load")
        return {prefix + part: value for part, value in parts.items()}

    shapes = jax.eval_shape(unpack, jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), w))
    return _Entry({prefix + part: tensor for part, tensor in shapes.items()}, fetch, name if stack else None)


def _on_one_device(value: checks.Array) -> checks.Array:
    """Work on it then needs no mesh and no other process."""
    if not isinstance(value, jax.Array):
        return value
    local = value.addressable_data(0)
    return local if value.is_fully_replicated else jax.device_put(value, local.sharding)


def _scale_rows(what: str, w: QuantizedWeight) -> int:
    """How many outputs of an "fp8_block" weight share their scales: a block's, unless joining has mixed the blocks."""
    scales = np.asarray(to_fp8_blocks(jax.tree.map(_on_one_device, w))[1])
    check_values(f"{what}'s scale", scales, checks.non_finite, "is NaN or infinite", "it would not load")
    block = safetensors_layers.FP8_BLOCK
    bits = scales.view(np.uint32)
    shared = bits[..., ::block, :].repeat(block, axis=-2)[..., : w.shape[-1], :]
    return block if np.array_equal(shared, bits) else 1


def _unpack(w: QuantizedWeight, scale_rows: int) -> dict[str, jax.Array]:
    """A layer's tensors, by the last part of their names."""
    w = whole(w)
    smoothing = pre_quant_scale(w)
    parts = {} if smoothing is None else {"pre_quant_scale": smoothing}
    if w.format == "nvfp4":
        codes, scales, scale = to_nvfp4(with_pre_quant_scale(w, None))
        return parts | {"weight": codes, "weight_scale": scales, "weight_scale_2": scale}
    if w.format == "MXFP4":
        codes, scales = to_mxfp4(w)
        return parts | {"weight": codes, "weight_scale": scales}
    if w.format == "fp8_block":
        codes, scales = to_fp8_blocks(w)
        return parts | {"weight": codes, "weight_scale_inv": scales[..., ::scale_rows, :]}
    parts["weight"] = float_codes(w, dtype=_FLOAT_FORMATS[w.format])
    return parts | {"weight_scale": global_scale(w)} if w.format == "fp8" else parts
