"""The packed forms, by the name that `QuantizedWeight.format` shows."""

from jax_nvfp4._formats import floats, ggml
from jax_nvfp4._formats.base import Format

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        *(kind.format for kind in ggml.TYPES.values()),
        floats.FP8,
        floats.FP8_BLOCK,
        floats.BF16,
        floats.F16,
        floats.F32,
    )
}
