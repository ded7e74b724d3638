"""Llama, Mistral, Qwen, Gemma and gpt-oss, from a checkpoint to tokens. `_decoder.py` is the whole forward pass."""

from jax_nvfp4.models._engine.engine import Engine
from jax_nvfp4.models._load import load
from jax_nvfp4.models._model import Generation, Model
from jax_nvfp4.models._text.load import load_tokenizer

__all__ = ["Engine", "Generation", "Model", "load", "load_tokenizer"]
