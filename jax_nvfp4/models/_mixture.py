"""The settings of a mixture of experts."""

import dataclasses

from jax_nvfp4._io.settings import Settings
from jax_nvfp4.models._families import Family

_MOST_EXPERTS, _MOST_WIDTH = 4096, 2**20
# Each has several names, and a file may have more than one of them.
_COUNT = ("num_experts", "num_local_experts", "n_routed_experts")
_TOP_K = ("num_experts_per_tok", "experts_per_token", "top_k_experts")


@dataclasses.dataclass(frozen=True)
class Mixture:
    experts: int
    top_k: int
    width: int  # of one expert
    normalize: bool  # whether a token's gates add up to 1
    layers: frozenset[int]  # the others have a plain MLP


def is_declared(settings: Settings) -> bool:
    return any(map(settings.get, _COUNT))


def from_json(config: Settings, family: Family, layers: int) -> Mixture | None:
    if family.experts is None or (family.experts.switch and not config.flag(family.experts.switch)):
        return None
    sparse = set(range(layers))
    if family.experts.dense_layers:
        dense, step = config.get("mlp_only_layers", []), config.count("decoder_sparse_step", 1, most=2**31)
        if not isinstance(dense, list) or any(type(layer) is not int or layer < 0 for layer in dense):
            raise config.error("mlp_only_layers", "it must be a list of the layers' numbers, which start at 0")
        sparse = set(range(step - 1, layers, step)) - set(dense)
    normalize = family.experts.always_normalized or config.flag("norm_topk_prob")
    return _mixture(config, family.experts.width, normalize, frozenset(sparse))


def from_gguf(metadata: Settings, family: Family, layers: int) -> Mixture | None:
    """In these architectures llama.cpp has experts in every layer, and always normalizes."""
    if family.experts is None or (family.experts.switch and not is_declared(metadata)):
        return None
    return _mixture(metadata, "moe_intermediate_size", normalize=True, layers=frozenset(range(layers)))


def _mixture(settings: Settings, width: str, normalize: bool, layers: frozenset[int]) -> Mixture:
    experts = _agreed(settings, _COUNT, most=_MOST_EXPERTS)
    top_k = _agreed(settings, _TOP_K, most=experts)
    return Mixture(experts, top_k, settings.count(width, most=_MOST_WIDTH), normalize, layers)


def _agreed(settings: Settings, keys: tuple[str, ...], most: int) -> int:
    """Engines differ in which of `keys` they read, so those that a file has must be equal."""
    first, *others = [key for key in keys if settings.get(key) is not None] or keys[:1]
    count = settings.count(first, most=most)
    for key in others:
        if settings.get(key) != count:
            raise settings.error(key, f"it must agree with {first}, which is {count}")
    return count
