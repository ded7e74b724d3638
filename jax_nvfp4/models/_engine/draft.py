"""From the argument `draft` to a drafter, its entries in the cache, and an estimate of its cost."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_nvfp4.models._engine import memory
from jax_nvfp4.models._engine.drafters import Drafter, Lookup, MtpHead, SmallerModel
from jax_nvfp4.models._engine.memory import Entry
from jax_nvfp4.models._network import Network
from jax_nvfp4.models._pages import NO_WINDOW, PAGE_SIZE
from jax_nvfp4.models._weights import Weights

DRAFTS = 3  # that a step checks
_PADDING = 0.01  # models with one tokenizer may pad their vocabularies differently, by up to this share


class Draft(NamedTuple):
    drafter: Drafter
    entries: list[Entry]
    network: Network  # whose RoPE tables it reads
    cost: float  # the time to draft for one step, in the model's plain steps


def choose(caller: str, draft: Any, network: Network) -> Draft | None:
    if draft is None:
        return None
    if isinstance(smaller := getattr(draft, "_network", None), Network):
        if abs(smaller.vocabulary - network.vocabulary) > _PADDING * network.vocabulary:
            raise ValueError(
                f"{caller}: the draft has a vocabulary of {smaller.vocabulary} tokens, and the model one of "
                f"{network.vocabulary}; they must share a tokenizer"
            )
        smaller = smaller.as_draft_on(caller, network.mesh)
        cost = _cost(smaller.weights.tree(), network)
        return Draft(SmallerModel(smaller.weights), memory.entries(smaller, smaller.config.mixers), smaller, cost)
    if not isinstance(draft, str) or draft not in ("lookup", "mtp"):
        raise ValueError(f"{caller}: draft is {draft!r:.60}; it must be 'lookup', 'mtp', a smaller Model or None")
    if draft == "lookup":
        return Draft(Lookup(), [Entry(NO_WINDOW, jax.ShapeDtypeStruct((1, PAGE_SIZE), jnp.int32))], network, cost=0)
    own = network.mtp.tree().decoder
    entries = memory.entries(network, [layer.mixer.heads for layer in own.layers])
    return Draft(MtpHead(network.mtp), entries, network, _cost(own, network))


def _cost(drafter: Weights, network: Network) -> float:
    """It takes a pass for each draft, and one to follow the model."""
    return (DRAFTS + 1) * _step_bytes(drafter) / _step_bytes(network.weights.tree())


def _step_bytes(weights: Weights) -> float:
    """The weights that one token reads."""

    def size(tree: Any) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))

    total: float = size((weights.layers, weights.head))
    for mlp in (mlp for layer in weights.layers for mlp in layer.mlps):
        if mlp.router is not None:
            idle_share = 1 - (mlp.router.top_k + mlp.router.shared) / mlp.down.shape[0]
            total -= idle_share * size((mlp.gate_up, mlp.down))
    return total
