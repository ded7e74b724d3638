"""Fast, row-invariant CUDA kernels for quantized LLM decode, as JAX primitives."""

import importlib as _importlib
import typing as _typing

from jax_nvfp4 import _startup as _startup  # before anything imports JAX
from jax_nvfp4._cache import PagedKVCache
from jax_nvfp4._delta_state import DeltaState
from jax_nvfp4._formats.swizzle import swizzle_scales, unswizzle_scales
from jax_nvfp4._io import load_weights, save_weights
from jax_nvfp4._ops.attention import paged_attention
from jax_nvfp4._ops.delta import gated_delta_rule
from jax_nvfp4._ops.experts import expert_matmul
from jax_nvfp4._ops.gemv import nvfp4_gemv
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._ops.norm import rms_norm
from jax_nvfp4._ops.qkv import fused_qkv
from jax_nvfp4._ops.ragged_dot import ragged_dot
from jax_nvfp4._ops.route import route
from jax_nvfp4._ops.sample import sample
from jax_nvfp4._ops.softmax import log_softmax
from jax_nvfp4._runtime.chain import chain
from jax_nvfp4._weight import QuantizedWeight
from jax_nvfp4._weight.convert import from_fp8, from_gguf, from_nvfp4, to_nvfp4
from jax_nvfp4._weight.decode import dequantize, embed
from jax_nvfp4._weight.join import concatenate, interleave, stack
from jax_nvfp4._weight.quantize import quantize, quantize_vector
from jax_nvfp4._weight.shard import shard

__version__ = "0.2.0.dev0"  # the build reads it from here

__all__ = [
    "DeltaState",
    "PagedKVCache",
    "QuantizedWeight",
    "chain",
    "concatenate",
    "dequantize",
    "embed",
    "expert_matmul",
    "from_fp8",
    "from_gguf",
    "from_nvfp4",
    "fused_qkv",
    "gated_delta_rule",
    "interleave",
    "load_weights",
    "log_softmax",
    "matmul",
    "nvfp4_gemv",
    "paged_attention",
    "quantize",
    "quantize_vector",
    "ragged_dot",
    "rms_norm",
    "route",
    "sample",
    "save_weights",
    "shard",
    "stack",
    "swizzle_scales",
    "to_nvfp4",
    "unswizzle_scales",
]

# Imported on first use, and left out of `__all__`, because they need packages that the core does not.
_LAZY_MODULES = ("linen", "models", "nnx")

if _typing.TYPE_CHECKING:
    from jax_nvfp4 import linen as linen
    from jax_nvfp4 import models as models
    from jax_nvfp4 import nnx as nnx


def __getattr__(name: str) -> _typing.Any:
    if name in _LAZY_MODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
