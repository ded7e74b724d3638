"""Finds the layers of an NNX model, and puts others in their places."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx


def walk(
    node: Any, path: tuple[Any, ...] = (), owners: tuple[Any, ...] = ()
) -> Iterator[tuple[tuple[Any, ...], Any, Any]]:
    """Each module and variable with its owner, once for every path to it. `nnx.iter_graph` gives only the first."""
    if any(node is owner for owner in owners):
        return
    if isinstance(node, nnx.Pytree | nnx.Variable):
        yield path, node, owners[-1] if owners else None
    if isinstance(node, nnx.Pytree):
        for name, child in vars(node).items():
            yield from walk(child, (*path, int(name) if name.isdecimal() else name), (*owners, node))
    elif not isinstance(node, nnx.Variable):
        for keys, child in jax.tree.leaves_with_path(node, is_leaf=_is_child_of(node)):
            if keys:  # a DictKey, SequenceKey or GetAttrKey, each of which has one field
                yield from walk(child, (*path, getattr(keys[0], keys[0].__match_args__[0])), owners)


def install(model: nnx.Module, new: dict[int, Any]) -> None:
    """Puts each new layer wherever the model has the old one, whose `id` is its key."""
    if root := new.pop(id(model), None):
        vars(model).update(vars(root))
        model.__class__ = type(root)

    def swap(node: Any) -> Any:
        """The new layer for `node`; or, for a container, a copy with the new layers in it."""
        if isinstance(node, nnx.Pytree | nnx.Variable):
            return new.get(id(node), node)
        if type(node) is dict:  # whose order `jax.tree.map` would lose
            return {key: swap(child) for key, child in node.items()}
        return jax.tree.map(lambda child: child if child is node else swap(child), node, is_leaf=_is_child_of(node))

    modules = [node for _, node, _ in walk(model) if isinstance(node, nnx.Pytree)]
    for owner in map(swap, modules):
        for name, value in list(vars(owner).items()):
            leaves = jax.tree.leaves(value, is_leaf=lambda node: isinstance(node, nnx.Pytree | nnx.Variable))
            if any(id(leaf) in new for leaf in leaves):
                vars(owner)[name] = swap(value)


def _is_child_of(parent: Any) -> Callable[[Any], bool]:
    """Makes a pytree function stop one level down."""
    return lambda node: node is not parent
