"""`load`: from a model's name to a `Model`."""

import os

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_nvfp4._base import checks
from jax_nvfp4.models import _checkpoint, _source
from jax_nvfp4.models._model import Model


def load(
    path_or_hub_id: str | os.PathLike[str], *, quantize: str | None = None, kv_dtype: DTypeLike | None = None
) -> Model:
    """Loads a Llama, Qwen2 or Qwen3 model onto JAX's default device. It warns of tensors that it has no use for.

    Args:
      path_or_hub_id: a checkpoint folder, a GGUF file, a Hugging Face id, or such an id followed by `/FILE.gguf`.
      quantize: `"nvfp4"` converts the layers' unquantized linears as they load. The embedding table and the head
        stay as they are.
      kv_dtype: the cache's type: `float8_e4m3fn`, `bfloat16` or `float16`. By default it is FP8 if the checkpoint
        declares an FP8 cache, and else bfloat16.
    """
    if quantize not in (None, "nvfp4"):
        raise ValueError(f"load: quantize is {quantize!r}; it must be 'nvfp4' or None")
    fp8 = np.dtype(jnp.float8_e4m3fn)
    dtype = None if kv_dtype is None else checks.dtype("load: kv_dtype", kv_dtype, [fp8, jnp.bfloat16, jnp.float16])
    path, config = _source.find(path_or_hub_id)
    if dtype is None:
        dtype = fp8 if config.fp8_cache else np.dtype(jnp.bfloat16)
    return Model(config, _checkpoint.read(path, config, quantize=bool(quantize), scaled_cache=dtype == fp8), dtype)
