"""What tells one family of models from another: a row of the table, and the names of its tensors."""

from jax_nvfp4.models._families.table import FAMILIES, Family, Windows

__all__ = ["FAMILIES", "Family", "Windows"]
