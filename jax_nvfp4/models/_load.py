"""`load`: from a model's name to a `Model`."""

import functools
import os

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jax_nvfp4._base import checks
from jax_nvfp4.models import _checkpoint, _read_mtp, _source
from jax_nvfp4.models._mesh import placement
from jax_nvfp4.models._model import Model

QUANTIZE_FORMATS = ("nvfp4", "fp8")


def load(
    path_or_hub_id: str | os.PathLike[str],
    *,
    revision: str | None = None,
    strict: bool = True,
    mesh: Mesh | None = None,
    quantize: str | None = None,
    quantize_head: str | None = None,
    kv_dtype: DTypeLike | None = None,
) -> Model:
    """Loads a Llama, Mistral, Qwen2, Qwen3, Qwen3.5, Gemma 4 or gpt-oss model onto JAX's default device, or a mesh.

    A setting that could change the results and is not implemented is an error that names it.

    Args:
      path_or_hub_id: a checkpoint folder, a GGUF file, a Hugging Face id, or such an id followed by `/FILE.gguf`.
      revision: a branch, tag or commit of the Hugging Face repository.
      strict: whether a tensor of the text model that nothing uses is an error. If not, it gets a warning.
      mesh: splits the model and its cache over all of its devices, whatever its axes. It need not be set. Every
        process that it spans must make the same calls.
      quantize: `"nvfp4"` or `"fp8"` converts the layers' unquantized linears and experts as they load, but no router.
      quantize_head: the same for an unquantized head. The embedding table stays as it is, even a tied one.
      kv_dtype: the cache's type: `float8_e4m3fn`, `bfloat16` or `float16`. By default it is FP8 if the checkpoint
        declares an FP8 cache, and else bfloat16.
    """
    for name, format in (("quantize", quantize), ("quantize_head", quantize_head)):
        if format not in (*QUANTIZE_FORMATS, None):
            raise ValueError(f"load: {name} is {format!r}; it must be 'nvfp4', 'fp8' or None")
    if strict not in (True, False):
        raise ValueError(f"load: strict is {strict!r}; it must be True or False")
    placement.check_mesh(mesh)
    fp8 = np.dtype(jnp.float8_e4m3fn)
    dtype = None if kv_dtype is None else checks.dtype("load: kv_dtype", kv_dtype, [fp8, jnp.bfloat16, jnp.float16])

    path, config = _source.find(path_or_hub_id, revision)
    if dtype is None:
        dtype = fp8 if config.quantized_cache else np.dtype(jnp.bfloat16)
    if dtype == fp8 and config.cache_problem:
        raise ValueError(f"{config.cache_problem}. With kv_dtype bfloat16 or float16, the model runs without it")
    weights = _checkpoint.read(
        path, config, mesh, quantize=quantize, quantize_head=quantize_head, scaled_cache=dtype == fp8, strict=strict
    )
    # The path must still lead to the checkpoint after a `chdir`.
    read_mtp = functools.partial(_read_mtp.read, path.absolute(), config, quantize=quantize, scaled_cache=dtype == fp8)
    return Model(config, weights, dtype, read_mtp)
