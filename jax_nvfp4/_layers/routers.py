"""Tells the router of a mixture of experts by its name and its neighbours.

A router is small, so quantizing it saves next to nothing, and an error in its logits changes which experts run.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from jax_nvfp4._layers.product import Unsuitable

Path = tuple[Any, ...]
Shapes = Mapping[Path, tuple[int, ...]]
"""Those of all a model's variables."""

_GATE = {"gate", "gating"}
_EXPERTS = {"expert", "experts"}
_MIXTURE = {"moe", "mixture"}
# What else a router's name may have, as in `shared_expert_gate`. "proj" is absent: `gate_proj` is an MLP's.
_QUALIFIERS = _EXPERTS | _MIXTURE | {"shared", "ffn", "inp", "logits", "layer", "network", "top", "k"}


def refuse_router(path: Path, layer: Any, predicate: Callable[[Path, Any], bool], shapes: Shapes) -> None:
    """Raises `Unsuitable` for a router that `predicate` has chosen, unless that was for its name."""
    depth = _router_depth(path, shapes)
    if depth is None:
        return
    try:
        named = not predicate((*path[:depth], "unnamed", *path[depth + 1 :]), layer)
    except LookupError:  # it has a table of paths
        named = True
    if not named:
        raise Unsuitable("it is a router; routers=True quantizes it")


def _words(name: Any) -> set[str]:
    """Of `shared_expert_gate`, `TopKRouter_0` and the like."""
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", str(name).replace("MoE", "Moe"))}


def _below(path: Path, shapes: Shapes) -> Shapes:
    return {place[len(path) :]: shape for place, shape in shapes.items() if place[: len(path)] == path}


def _has_experts(shapes: Shapes) -> bool:
    return any(_words(place[0]) & _EXPERTS for place in shapes)


def _router_depth(path: Path, shapes: Shapes) -> int | None:
    """Which name of a layer's path is a router's: its own, or that of a module around it."""
    kernel = shapes.get((*path, "kernel"), ())
    for depth in reversed(range(len(path))[-2:]):
        words = _words(path[depth])
        is_gate = bool(words & _GATE) and words <= _GATE | _QUALIFIERS
        if not ("router" in words or is_gate):
            continue
        if _has_experts(_below(path[: depth + 1], shapes)):  # then it is the whole mixture
            continue
        if not is_gate or _chooses_experts(path[: depth + 1], kernel, shapes):
            return depth
    return None


def _chooses_experts(gate: Path, kernel: tuple[int, ...], shapes: Shapes) -> bool:
    """Whether something named like a gate is a router, and not half of a gated MLP."""
    beside = {place: shape for place, shape in _below(gate[:-1], shapes).items() if place[0] != gate[-1]}
    if any("up" in _words(place[0]) and shape == kernel for place, shape in beside.items()):
        return False
    if _has_experts(beside) or any(_words(name) & _MIXTURE for name in gate[-2:]):
        return True
    # Experts under other names: a stack with a matrix for each of the gate's outputs.
    return len(kernel) > 1 and any(
        len(shape) > 2 and shape[-3] == kernel[-1] and kernel[-2] in shape[-2:] for shape in beside.values()
    )
