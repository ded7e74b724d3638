"""What lies behind the NNX and Linen layers."""

import importlib.util

from jax_nvfp4._layers.kernels import NOT_CHOSEN, check_layer, check_options, quantize_kernel
from jax_nvfp4._layers.product import Product, Unsuitable, apply_experts, apply_layer
from jax_nvfp4._layers.routers import refuse_router

__all__ = [
    "NOT_CHOSEN",
    "Product",
    "Unsuitable",
    "apply_experts",
    "apply_layer",
    "check_layer",
    "check_options",
    "quantize_kernel",
    "refuse_router",
    "require_flax",
]


def require_flax(module: str) -> None:
    if importlib.util.find_spec("flax") is None:
        raise ModuleNotFoundError(f"{module} needs Flax: pip install flax (the `flax` extra)", name="flax")
