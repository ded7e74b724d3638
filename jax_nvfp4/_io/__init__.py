"""Checkpoints: reading safetensors files and folders and GGUF files, and writing safetensors files."""

from jax_nvfp4._io.load import load_weights
from jax_nvfp4._io.save import save_weights

__all__ = ["load_weights", "save_weights"]
