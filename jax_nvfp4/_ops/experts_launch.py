"""What `expert_matmul`'s kernels need besides its operands: options, scratch and padding."""

from typing import Any

import numpy as np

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
SCRATCH: tuple[str, ...] = ()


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
    return Launch(options, padding={"x": zeros})
