"""`load_weights`: checks every header and plans every layer, then reads one tensor at a time."""

import importlib.util
import os
import re
from pathlib import Path

import jax

from jax_nvfp4._io import checkpoint, safetensors_layers
from jax_nvfp4._io.progress import Progress
from jax_nvfp4._io.stored import Step, blaming
from jax_nvfp4._weight import QuantizedWeight


def load_weights(path: str | os.PathLike[str]) -> dict[str, QuantizedWeight | jax.Array]:
    """Loads a checkpoint onto JAX's default device.

    Args:
        path: A safetensors file, a checkpoint folder (sharded or not) or its index, or a GGUF file.
            Any part of a split GGUF loads the whole model.

    Returns:
        Every matrix `L.weight`, quantized or not, as one `QuantizedWeight` of shape `(K, N)` under that
        name, with its scales inside it. Every other tensor keeps its name and shape.

    Raises:
        ValueError: A file is damaged or holds a quantization that is not supported. The message names
            the file and the tensor.
        FileNotFoundError: The path, a shard or a part is missing.
        ImportError: The file is GGUF and the `gguf` package is not installed.
    """
    path = Path(path).expanduser()
    steps = _plan(path)
    sizes = [sum(tensor.nbytes for tensor in step.sources) for step in steps]
    progress = Progress(path.absolute().name, sum(sizes))
    weights = {}
    try:
        for step, size in zip(steps, sizes, strict=True):
            with blaming(step.sources):
                # Waiting keeps the host from running ahead of the transfers with more tensors in memory.
                weights[step.name] = jax.block_until_ready(step.build())
            progress.advance(size)
    finally:
        progress.close()
    return weights


def _plan(path: Path) -> list[Step]:
    if path.is_dir():
        if checkpoint.visible_files(path, "*.safetensors") or checkpoint.visible_files(
            path, "*.safetensors.index.json"
        ):
            return safetensors_layers.plan(checkpoint.read_folder(path))
        path = _only_gguf(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file or folder; load_weights reads local paths only")
    if path.name.endswith(".index.json"):
        return safetensors_layers.plan(checkpoint.read_index(path))
    with path.open("rb") as stream:
        is_gguf = stream.read(4) == b"GGUF"
    if not is_gguf:
        return safetensors_layers.plan(checkpoint.read_file(path))
    if importlib.util.find_spec("gguf") is None:
        raise ImportError(f"{path} is a GGUF file, which needs the gguf package: pip install gguf")
    from jax_nvfp4._io import gguf_layers

    return gguf_layers.plan(path)


def _only_gguf(folder: Path) -> Path:
    files = checkpoint.visible_files(folder, "*.gguf")
    if not files:
        raise FileNotFoundError(f"{folder} has no .safetensors or .gguf file; no other format loads")
    if len({re.sub(r"-\d{5}-of-", "-of-", file.name) for file in files}) > 1:
        raise ValueError(f"{folder} has several GGUF models; pass one of {[file.name for file in files]}")
    return files[0]
