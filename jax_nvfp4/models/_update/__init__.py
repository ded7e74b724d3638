"""`Model.update`: new values, by the checkpoint's names, in weights that keep their shapes, types and device."""

from jax_nvfp4.models._update.model import updated

__all__ = ["updated"]
