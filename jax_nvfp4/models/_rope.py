"""RoPE's frequencies, from settings under their old and new names."""

import dataclasses
import math

import numpy as np
from numpy.typing import NDArray

from jax_nvfp4._io.settings import Rule, Settings, anything
from jax_nvfp4.models._families import Family

MOST_POSITIONS = 2**31 - 1  # they are int32

_LAYER_TYPES = ("full_attention", "sliding_attention")


@dataclasses.dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]  # radians per position, for each pair of features that turns
    magnitude: float  # of the cosines and sines
    context: int  # the positions that it is meant for

    def table(self, length: int) -> NDArray[np.float32]:
        """Cosines and sines, [2, length, pairs]. Made on the host, so that no program has its own cosine."""
        angles = np.outer(np.arange(length), self.frequencies)
        return (self.magnitude * np.stack([np.cos(angles), np.sin(angles)])).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class _Unscaled:
    """What every type of scaling starts from."""

    base: float
    head_dim: int  # or the part of a head that turns
    context: int
    original_context: int  # that of training, before the scaling

    @property
    def frequencies(self) -> NDArray[np.float64]:
        return self.base ** (-np.arange(0, self.head_dim, 2) / self.head_dim)

    def scaled(self, factors: NDArray[np.float64] | float, *, magnitude: float = 1.0, reach: float = 0) -> Rope:
        # People add a scaling and leave `max_position_embeddings` as it was, so the longer of the two counts.
        context = min(max(self.context, int(reach)), MOST_POSITIONS)
        return Rope(tuple((self.frequencies * factors).tolist()), magnitude, context)


def _positive(settings: Settings, key: str, default: float | None = None) -> float:
    return settings.real(key, default, least=1e-6, most=1e6)


def _default(rope: _Unscaled, settings: Settings) -> Rope:
    return rope.scaled(1.0)


def _linear(rope: _Unscaled, settings: Settings) -> Rope:
    factor = _positive(settings, "factor")
    return rope.scaled(1 / factor, reach=rope.original_context * factor)


def _llama3(rope: _Unscaled, settings: Settings) -> Rope:
    """Slows the pairs that make few turns in the original context, keeps those that make many, and blends the rest."""
    few, many = _positive(settings, "low_freq_factor"), _positive(settings, "high_freq_factor")
    if many < few:
        raise settings.error("high_freq_factor", f"it must be at least low_freq_factor, which is {few}")
    turns = rope.frequencies * rope.original_context / (2 * math.pi)
    return rope.scaled(np.interp(turns, [few, many], [1 / _positive(settings, "factor"), 1]))


def _yarn(rope: _Unscaled, settings: Settings) -> Rope:
    """As Llama 3, but the blend is linear in a pair's index, and the cosines and sines grow with the factor."""
    implied = rope.context / rope.original_context
    factor = _positive(settings, "factor", None if implied == 1 else implied)

    def optional(key: str, default: float) -> float:  # to transformers, 0 is as good as absent
        return _positive(settings, key) if settings.get(key) else default

    def pair_that_makes(turns: float) -> float:
        return rope.head_dim * math.log(rope.original_context / (2 * math.pi * turns)) / (2 * math.log(rope.base))

    def growth(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    many, few = optional("beta_fast", 32), optional("beta_slow", 1)
    if many < few:
        raise settings.error("beta_slow", f"it must be at most beta_fast, which is {many}")
    first, last = pair_that_makes(many), pair_that_makes(few)
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rope.head_dim - 1)
    slowed = np.clip((np.arange(rope.head_dim // 2) - first) / (last - first or 1e-3), 0, 1)

    above, below = optional("mscale", 0), optional("mscale_all_dim", 0)
    magnitude = _positive(settings, "attention_factor", growth(above) / growth(below) if above and below else growth(1))
    if settings.get("attn_factor", 1) != 1:
        raise settings.error(
            "attn_factor",
            "some engines ignore it and others multiply by it. In config.json, remove it or put attention_factor, "
            f"the whole factor on cos and sin, in its place; without either that is {magnitude:.6g}",
        )
    return rope.scaled(1 - slowed + slowed / factor, magnitude=magnitude, reach=rope.original_context * factor)


def _proportional(rope: _Unscaled, settings: Settings) -> Rope:
    """The pairs and their frequencies are those of a whole head, but the slow ones stand still."""
    turning = int(settings.real("partial_rotary_factor", 1, least=0, most=1) * rope.head_dim // 2)
    return rope.scaled((np.arange(rope.head_dim // 2) < turning) / _positive(settings, "factor", 1))


_SCALINGS = {"default": _default, "linear": _linear, "llama3": _llama3, "yarn": _yarn}

# A key that only another type of scaling reads changes nothing. Nor do `mrope`'s, as long as there is only text.
_RULES: dict[str, Rule] = {
    **dict.fromkeys(("factor", "low_freq_factor", "high_freq_factor", "beta_fast", "beta_slow", "truncate"), anything),
    **dict.fromkeys(("attention_factor", "mscale", "mscale_all_dim", "finetuned"), anything),
    **dict.fromkeys(("type", "rope_theta", "original_max_position_embeddings"), anything),
    **dict.fromkeys(("mrope_section", "mrope_interleaved"), anything),
    **dict.fromkeys(("attn_factor", "extrapolation_factor"), (1,)),
}


def whole_heads(settings: Settings, key: str, whole: int = 1) -> None:
    """The rule of a key that says how much of each head turns."""
    if settings.get(key, whole) != whole:
        raise settings.error(key, "RoPE on a part of each head is not supported")


def _first_with(key: str, places: list[Settings]) -> Settings:
    return next((place for place in places if place.get(key) is not None), places[0])


def _turning(settings: Settings, key: str, features: float) -> int:
    """How many of a head's features turn, by the setting `key`."""
    if features % 8:
        raise settings.error(key, f"it turns {features:g} features of each head, and RoPE needs a multiple of 8")
    return int(features)


def _unscaled(places: list[Settings], original: list[Settings], head_dim: int, context: int) -> _Unscaled:
    """Takes the base from the first of `places` that has it, and the original context from the first of `original`."""

    base = _first_with("rope_theta", places).real("rope_theta", 10000.0, least=2, most=1e30)
    key = "original_max_position_embeddings"
    return _Unscaled(base, head_dim, context, _first_with(key, original).count(key, context, most=MOST_POSITIONS))


def from_json(config: Settings, family: Family, layer_type: str, head_dim: int, context: int) -> Rope:
    """The RoPE of the layers of one type, as transformers reads it.

    Before its version 5, `rope_theta` stood beside `rope_scaling`, whose `rope_type` was once called `type`. Now
    `rope_parameters` holds them all. Given both, it takes `rope_scaling` in place of `rope_parameters`. It then loses
    the latter's base, which nobody means to happen and which is kept here.
    """
    old, new = (_of_layer_type(config.section(key), layer_type) for key in ("rope_scaling", "rope_parameters"))
    has_old = any(value is not None for value in old[0].values.values())
    places = [*old, config, *new] if has_old else [*new, config]
    settings = places[0]

    key = "type" if settings.get("rope_type") is None and settings.get("type") is not None else "rope_type"
    if settings.get(key) is None and settings.get("factor", 1) != 1:
        raise settings.error(key, "with a factor, it must say how to scale: 'linear', 'yarn' or 'llama3'")
    scalings = _SCALINGS | ({"proportional": _proportional} if family.global_heads else {})
    scale = scalings[settings.choice(key, scalings, "default")]

    key = "partial_rotary_factor"
    if family.rotary_fraction:
        given = [place for place in places if place.get(key) is not None] or places
        head_dim = _turning(given[0], key, head_dim * given[0].real(key, family.rotary_fraction, least=0.01, most=1))
    else:
        for place in places[1:] if scale is _proportional else places:
            whole_heads(place, key)
    rope = scale(_unscaled(places, [config, settings], head_dim, context), settings)
    settings.check_rest(_RULES)
    return rope


def _of_layer_type(section: Settings, layer_type: str) -> list[Settings]:
    """The settings for a type of layer. If they are nested by type, the object around them follows."""
    if not any(name in section.values for name in _LAYER_TYPES):
        return [section]
    if section.get(layer_type) is None:
        raise section.error(layer_type, "the model has such layers, and layers without RoPE are not supported")
    shared: dict[str, Rule] = {"rope_type": ("default",), "partial_rotary_factor": whole_heads}
    section.check_rest(shared | dict.fromkeys((*_LAYER_TYPES, "rope_theta"), anything))
    return [section.section(layer_type), section]


def from_gguf(metadata: Settings, family: Family, head_dim: int, context: int) -> Rope:
    """As llama.cpp reads it: with no type the scaling is linear, and a factor or a length of 0 is none."""
    if family.rotary_fraction:
        head_dim = _turning(metadata, "rope.dimension_count", metadata.count("rope.dimension_count", most=head_dim))
    whole_heads(metadata, "rope.dimension_count", head_dim)
    old_factor = metadata.get("rope.scale_linear") is not None and metadata.get("rope.scaling.factor") is None
    spelling = {
        "rope_theta": "rope.freq_base",
        "factor": "rope.scale_linear" if old_factor else "rope.scaling.factor",
        "original_max_position_embeddings": "rope.scaling.original_context_length",
        "beta_fast": "rope.scaling.yarn_beta_fast",
        "beta_slow": "rope.scaling.yarn_beta_slow",
        "attn_factor": "rope.scaling.yarn_attn_factor",
    }
    values = {key: metadata.get(key) or None for key in spelling.values()} | {"truncate": family.gguf_truncates_yarn}
    settings = Settings(metadata.file, values, metadata.prefix, spelling)
    kind = metadata.choice("rope.scaling.type", ["none", "linear", "yarn"], "linear")
    scale = _SCALINGS["default" if kind == "none" or settings.get("factor") is None else kind]
    rope = scale(_unscaled([settings], [settings], head_dim, context), settings)
    return dataclasses.replace(rope, magnitude=rope.magnitude * _positive(metadata, "rope.scaling.attn_factor", 1.0))


def of_gguf_windows(metadata: Settings, head_dim: int) -> Rope:
    """That of the layers with a window, where they have their own. It is never scaled."""
    whole_heads(metadata, "rope.dimension_count_swa", head_dim)
    base = metadata.real("rope.freq_base_swa", 10000.0, least=2, most=1e30)
    return _Unscaled(base, head_dim, MOST_POSITIONS, MOST_POSITIONS).scaled(1.0)
