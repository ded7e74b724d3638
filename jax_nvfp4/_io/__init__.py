"""Reading checkpoints: safetensors files and folders, and GGUF files."""

from jax_nvfp4._io.load import load_weights

__all__ = ["load_weights"]
