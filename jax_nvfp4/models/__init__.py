"""Llama, Qwen2 and Qwen3, from a checkpoint to tokens. `_decoder.py` is the whole forward pass."""

from jax_nvfp4.models._model import Generation, Model, load

__all__ = ["Generation", "Model", "load"]
