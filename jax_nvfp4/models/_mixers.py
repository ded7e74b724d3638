"""What mixes the tokens in each layer: attention, with its heads, window and RoPE; or a delta net."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax_nvfp4._io.settings import Settings
from jax_nvfp4._io.stored import Stored
from jax_nvfp4.models import _rope
from jax_nvfp4.models._families import Family, Windows
from jax_nvfp4.models._rope import MOST_POSITIONS, Rope
from jax_nvfp4.models._weights import DeltaHeads, Heads

MOST_HEADS = 4096
DELTA_HEAD_DIM, DELTA_TAPS = 128, 4

_FULL, _SLIDING, _DELTA = "full_attention", "sliding_attention", "linear_attention"


class Mixers(NamedTuple):
    layers: tuple[Heads | DeltaHeads, ...]
    ropes: tuple[Rope, ...]
    head_dim: int  # as the file's usual key has it


class Sizes(NamedTuple):
    layers: int
    hidden: int
    heads: int  # of Q
    context: int


def from_json(config: Settings, family: Family, sizes: Sizes) -> Mixers:
    # A null, unlike an absent key, is one KV head per query head in every family.
    default = None if "num_key_value_heads" in config.values else family.kv_heads
    usual = (
        _kv_heads(config, "num_key_value_heads", sizes, default),
        _head_dim(config, "head_dim", family.head_dim or sizes.hidden // sizes.heads),
    )
    types, window = (
        (_with_delta_nets(config, sizes.layers), None)
        if family.delta_nets
        else _layer_types(config, family, sizes.layers)
    )
    layers: list[Heads | DeltaHeads] = []
    ropes: list[Rope] = []
    for layer, kind in enumerate(types):
        if kind == _DELTA:
            config.choice("linear_value_head_dim", [DELTA_HEAD_DIM], DELTA_HEAD_DIM)
            layers.append(_delta_heads(config, tiled=False))
            continue
        v_from_k = family.global_heads and config.flag("attention_k_eq_v") and kind == _FULL
        kv_heads, head_dim = _own_heads(config, layer, kind, sizes, *usual) if family.global_heads else usual
        rope = _index(ropes, _rope.from_json(config, family, kind, head_dim, sizes.context))
        layers.append(_heads(family, kv_heads, head_dim, window if kind == _SLIDING else None, rope, v_from_k))
    return Mixers(tuple(layers), tuple(ropes), usual[1])


def from_gguf(metadata: Settings, family: Family, sizes: Sizes, tensors: Mapping[str, Stored]) -> Mixers:
    """llama.cpp has no defaults by family for the heads."""
    head_dim = _head_dim(metadata, "head_dim", sizes.hidden // sizes.heads)
    rope = _rope.from_gguf(metadata, family, head_dim, sizes.context)
    if stored := tensors.get("rope_freqs.weight"):  # a divisor of each frequency, such as Llama 3's scaling
        if stored.shape != (len(rope.frequencies),):
            raise stored.error(f"is {stored}, but it must hold one float per pair: [{len(rope.frequencies)}]")
        stored.check_factors()
        rope = dataclasses.replace(rope, frequencies=tuple((rope.frequencies / stored.factors()).tolist()))
    elif family.global_heads:
        raise ValueError(f"{metadata.file}: tensor 'rope_freqs.weight' is missing")

    windows = _gguf_windows(metadata, family, sizes.layers, rope.context)
    is_recurrent = _gguf_recurrent(metadata, sizes.layers) if family.delta_nets else [False] * sizes.layers
    kv_counts = _per_layer(metadata, "num_key_value_heads", sizes.layers)
    layers: list[Heads | DeltaHeads] = []
    ropes = [rope]
    for layer, window in enumerate(windows):
        if is_recurrent[layer]:
            layers.append(heads := _delta_heads(metadata, tiled=True))
            metadata.choice("ssm.inner_size", [heads.value_heads * DELTA_HEAD_DIM], heads.value_heads * DELTA_HEAD_DIM)
            continue
        own = dataclasses.replace(metadata, values={metadata.spelling["num_key_value_heads"]: kv_counts[layer]})
        kv_heads = _kv_heads(own, "num_key_value_heads", sizes, None)
        if family.global_heads:
            size = _head_dim(metadata, "attention.key_length_swa", head_dim)
            metadata.choice("attention.value_length_swa", [size], size)
            local_rope = _rope.of_gguf_windows(metadata, size)
            if window:
                layers.append(_heads(family, kv_heads, size, window, _index(ropes, local_rope), v_from_k=False))
                continue
        v_from_k = family.global_heads and f"blk.{layer}.attn_v.weight" not in tensors
        layers.append(_heads(family, kv_heads, head_dim, window, 0, v_from_k))
    return Mixers(tuple(layers), tuple(ropes), head_dim)


def _index(ropes: list[Rope], rope: Rope) -> int:
    """Its place in the list, which it joins if it is new."""
    if rope not in ropes:
        ropes.append(rope)
    return ropes.index(rope)


# Heads


def _heads(family: Family, kv_heads: int, head_dim: int, window: int | None, rope: int, v_from_k: bool) -> Heads:
    return Heads(
        kv_heads=kv_heads,
        head_dim=head_dim,
        window=window,
        rope=rope,
        softmax_scale=family.softmax_scale,
        v_norm=family.v_norm,
        v_from_k=v_from_k,
    )


def _kv_heads(settings: Settings, key: str, sizes: Sizes, default: int | None) -> int:
    kv_heads = settings.count(
        key, sizes.heads if default is None or sizes.heads % default else default, most=MOST_HEADS
    )
    if sizes.heads % kv_heads:
        raise settings.error(key, f"it must divide the {sizes.heads} query heads")
    return kv_heads


def _head_dim(settings: Settings, key: str, default: int) -> int:
    head_dim = settings.count(key, default, most=2**20)
    if head_dim not in (64, 128, 256, 512):
        raise ValueError(f"{settings.file}: the heads have {head_dim} features; attention needs 64, 128, 256 or 512")
    return head_dim


def _own_heads(config: Settings, layer: int, kind: str, sizes: Sizes, kv_heads: int, head_dim: int) -> tuple[int, int]:
    """A Gemma layer's. Published files have keys for all the global layers, and transformers saves each layer's."""
    global_kv_heads = _kv_heads(config, "num_global_key_value_heads", sizes, kv_heads)
    global_head_dim = _head_dim(config, "global_head_dim", 512)
    by_layer = config.section("per_layer_config")
    if not by_layer.values and kind == _FULL:
        return global_kv_heads if config.flag("attention_k_eq_v") else kv_heads, global_head_dim
    if not all(key.isdecimal() for key in by_layer.values):
        raise config.error("per_layer_config", "its keys must be the layers' numbers")
    own = by_layer.section(next((key for key in by_layer.values if int(key) == layer), str(layer)))
    heads = _kv_heads(own, "num_key_value_heads", sizes, kv_heads), _head_dim(own, "head_dim", head_dim)
    own.check_rest({})
    return heads


def _delta_heads(settings: Settings, tiled: bool) -> DeltaHeads:
    settings.choice("linear_key_head_dim", [DELTA_HEAD_DIM], DELTA_HEAD_DIM)
    settings.choice("linear_conv_kernel_dim", [DELTA_TAPS], DELTA_TAPS)
    key_heads = settings.count("linear_num_key_heads", 16, most=MOST_HEADS)
    value_heads = settings.count("linear_num_value_heads", 32, most=MOST_HEADS)
    if value_heads % key_heads:
        raise settings.error("linear_num_key_heads", f"it must divide the {value_heads} value heads")
    return DeltaHeads(key_heads=key_heads, value_heads=value_heads, tiled=tiled)


# Which layer is of which type


def _by_interval(settings: Settings, layers: int) -> list[str]:
    interval = settings.count("full_attention_interval", 4, most=MOST_POSITIONS)
    return [_DELTA if (layer + 1) % interval else _FULL for layer in range(layers)]


def _with_delta_nets(config: Settings, layers: int) -> list[str]:
    regular = _by_interval(config, layers)
    types = config.get("layer_types") or regular
    if not isinstance(types, list) or len(types) != layers or any(name not in (_FULL, _DELTA) for name in types):
        raise config.error("layer_types", f"it must list {_FULL!r} or {_DELTA!r} for each of the {layers} layers")
    return types


def _layer_types(config: Settings, family: Family, layers: int) -> tuple[list[str], int | None]:
    """The type of each layer, and the window of those that slide."""
    window = _window(config, family)
    listed = config.get("layer_types")
    if not listed and family.windows is not Windows.LISTED:
        first, step = layers if window is None else 0, 2 if family.windows is Windows.EVEN_LAYERS else 1
        if window and family.windows is Windows.LATER_LAYERS_IF_ON:
            first = config.count("max_window_layers", family.first_window_layer, least=0, most=MOST_POSITIONS)
        return [_SLIDING if layer in range(first, layers, step) else _FULL for layer in range(layers)], window

    if not isinstance(listed, list):
        raise config.error("layer_types", f"it must be a list of {_FULL!r} and {_SLIDING!r}")
    for layer, name in enumerate(listed):
        if name not in (_FULL, _SLIDING):
            raise config.error("layer_types", f"layer {layer} is {name!r:.50}, but only {_FULL!r} and {_SLIDING!r} run")
    if _SLIDING not in listed:  # then its length is of no account, and people who drop layers leave it as it was
        return [_FULL] * layers, None
    if len(listed) != layers:
        raise config.error("layer_types", f"it has {len(listed)} entries for {layers} layers")
    if window is None:
        switch = " with use_sliding_window true" * family.windows.has_switch
        reason = "this family has none" if family.windows is Windows.NEVER else f"there is no sliding_window{switch}"
        raise config.error("layer_types", f"some layers have a sliding window, but {reason}")
    return listed, window


def _window(config: Settings, family: Family) -> int | None:
    switched_on = config.flag("use_sliding_window")
    # A null, unlike an absent key, is no window.
    if config.values.get("sliding_window", family.window) is None:
        return None
    if family.windows is Windows.NEVER:
        if switched_on and config.get("sliding_window"):
            raise config.error("use_sliding_window", "this family has no sliding-window layers")
        return None
    if family.windows.has_switch and not switched_on:
        return None
    return config.count("sliding_window", family.window, most=MOST_POSITIONS)


def _per_layer(metadata: Settings, key: str, layers: int) -> list[Any]:
    """A GGUF setting that is one value for all layers, or an array."""
    values = metadata.get(key)
    if not isinstance(values, list):
        return [values] * layers
    if len(values) < layers:
        raise metadata.error(key, f"it has {len(values)} entries for {layers} layers")
    return values[:layers]


def _gguf_flags(metadata: Settings, key: str, layers: int) -> list[bool]:
    if not isinstance(metadata.get(key), list):
        raise metadata.error(key, "it must be an array of true or false for each layer")
    return list(map(bool, _per_layer(metadata, key, layers)))


def _gguf_recurrent(metadata: Settings, layers: int) -> list[bool]:
    regular, key = [kind == _DELTA for kind in _by_interval(metadata, layers)], "attention.recurrent_layers"
    return regular if metadata.get(key) is None else _gguf_flags(metadata, key, layers)


def _gguf_windows(metadata: Settings, family: Family, layers: int, context: int) -> list[int | None]:
    """Of each layer."""
    if family.windows is Windows.LISTED:
        slides = _gguf_flags(metadata, "attention.sliding_window_pattern", layers)
    elif family.windows is Windows.EVEN_LAYERS:
        slides = [layer % 2 == 0 for layer in range(layers)]
    elif 0 < metadata.count("sliding_window", 0, least=0, most=MOST_POSITIONS) < context:
        raise metadata.error("sliding_window", "llama.cpp ignores it in this architecture, and other engines do not")
    else:
        return [None] * layers
    window = metadata.count("sliding_window", most=MOST_POSITIONS)
    return [window if flag else None for flag in slides]
