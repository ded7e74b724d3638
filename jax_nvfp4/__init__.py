"""Fast, row-invariant CUDA kernels for quantized LLM decode, as JAX primitives."""

from jax_nvfp4._convert import from_fp8, from_gguf, from_nvfp4, to_nvfp4
from jax_nvfp4._io import load_weights
from jax_nvfp4._ops.concatenate import concatenate
from jax_nvfp4._ops.decode import dequantize, embed
from jax_nvfp4._ops.matmul import matmul
from jax_nvfp4._quantize import quantize
from jax_nvfp4._weight import QuantizedWeight

__all__ = [
    "QuantizedWeight",
    "concatenate",
    "dequantize",
    "embed",
    "from_fp8",
    "from_gguf",
    "from_nvfp4",
    "load_weights",
    "matmul",
    "quantize",
    "to_nvfp4",
]
