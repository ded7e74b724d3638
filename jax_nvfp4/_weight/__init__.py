"""`QuantizedWeight`, and all that makes, joins, shards or decodes one. No other folder touches its leaves."""

from jax_nvfp4._weight.weight import QuantizedWeight  # pickles name it by this module

__all__ = ["QuantizedWeight"]
