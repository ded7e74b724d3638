"""What `expert_matmul`'s kernels need besides its operands: options, scratch and padding."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4._base import extension
from jax_nvfp4._runtime.declaration import Launch
from jax_nvfp4._weight.weight import QuantizedWeight

OPTIONS: dict[str, type] = {
    "format": str,
    "k": int,
    "n": int,
    "experts": int,
    "top_k": int,
    "shared_input": bool,
    "glu": str,
}
SCRATCH = ("groups", "terms", "products")
MOST_EXPERTS = 1 << 14  # `kMostExperts` in cc/experts/experts.h


def launch(
    glu: str,
    out_dtype: np.dtype,
    x: Any,
    w: QuantizedWeight,
    ids: Any,
    gates: Any = None,
    bias: Any = None,
    residual: Any = None,
) -> Launch:
    """It reads only the operands' shapes and dtypes. The number of tokens may be symbolic."""
    experts, features, n = w.shape
    zeros = -features % 8  # rows are copied 16 bytes at a time
    options: dict[str, int | bool | str] = {
        "format": w.format,
        "k": features + zeros,
        "n": n,
        "experts": experts,
        "top_k": ids.shape[-1],
        "shared_input": x.ndim == ids.ndim,
        "glu": glu,
    }
    slots = math.prod(ids.shape)
    scratch = {"groups": jax.ShapeDtypeStruct((5 * slots + 1,), jnp.int32)}  # `group_words` in cc/experts/experts.h
    if extension.load().activation_terms(w.format, x.dtype.name) == 2:
        scratch["terms"] = jax.ShapeDtypeStruct((2 * math.prod(x.shape[:-1]), features + zeros), jnp.bfloat16)
    if gates is not None or residual is not None:
        scratch["products"] = jax.ShapeDtypeStruct((slots, n if glu == "none" else n // 2), jnp.float32)
    return Launch(options, scratch, padding={"x": zeros})
