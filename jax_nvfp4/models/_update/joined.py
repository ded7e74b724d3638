"""Puts new tensors into the weights and biases that hold them.

A *group* is the linears that read the same activations, and a *column* is one of their outputs, counted through the
group. Saying which columns a tensor or a weight has covers every way in which loading joins, cuts or repeats them.
"""

import collections
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax_nvfp4 import QuantizedWeight
from jax_nvfp4._weight import replace
from jax_nvfp4._weight.weight import pre_quant_scale
from jax_nvfp4.models._quantize import DENSE_FORMATS
from jax_nvfp4.models._update.given import Given

Columns = NDArray[np.integer]


class Piece(NamedTuple):
    """A new tensor, or the same one of several experts as a stack."""

    names: Sequence[str]
    value: Any
    columns: Columns


class Target(NamedTuple):
    """One of the model's weights, or biases."""

    value: Any
    columns: Columns


def columns_of(widths: Sequence[int]) -> list[Columns]:
    """Those of each linear of a group."""
    ends = np.cumsum(widths)
    return np.split(np.arange(ends[-1]), ends[:-1])


def in_order(values: Any, columns: Columns) -> list[Target]:
    """One weight or bias that has these columns, or several that have them in turn."""
    values = values if isinstance(values, list | tuple) else [values]
    ends = np.cumsum([value.shape[-1] for value in values])
    return list(map(Target, values, np.split(columns, ends[:-1])))


def replaced(
    given: Given, targets: Sequence[Target], pieces: Sequence[Piece], experts: Sequence[int] | None = None
) -> list[Target]:
    """`experts` says which matrices of the stacks the pieces are for. A target that no piece touches stays as it is."""
    if not pieces:
        return list(targets)
    is_all = experts is None or list(experts) == list(range(targets[0].value.shape[0]))
    rows = None if is_all else np.asarray(experts, np.int32)
    if not isinstance(targets[0].value, QuantizedWeight):
        return [_bias(given, target, pieces, rows) for target in targets]
    new = list(targets)
    for format in dict.fromkeys(target.value.format for target in targets):
        alike = {i: target for i, target in enumerate(targets) if target.value.format == format}
        packed = _in_format(given, list(alike.values()), pieces)
        for i, target in alike.items():
            new[i] = _weight(given, target, packed, rows)
    return new


def replaced_by_expert(given: Given, targets: Sequence[Target], pieces: Mapping[int, list[Piece]]) -> list[Target]:
    """For tensors of single experts. Those that are alike are stacked, so that a few calls serve them all."""
    kinds = collections.defaultdict(list)
    for expert, own in pieces.items():
        leaves, structure = jax.tree.flatten([piece.value for piece in own])
        starts = tuple(piece.columns[0] for piece in own)
        kinds[structure, starts, tuple((leaf.shape, leaf.dtype) for leaf in leaves)].append(expert)
    for experts in kinds.values():
        stacks = [
            Piece([piece.names[0] for piece in same], _stack([piece.value for piece in same]), same[0].columns)
            for same in zip(*(pieces[expert] for expert in experts), strict=True)
        ]
        targets = replaced(given, targets, stacks, experts)
    return list(targets)


@jax.jit
def _stack(values: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *values)


def _touches(piece: Piece, target: Target) -> bool:
    """Its first column mostly tells, in a fraction of the time."""
    return piece.columns[0] in target.columns or bool(np.isin(piece.columns, target.columns, kind="table").any())


def _in_format(given: Given, targets: Sequence[Target], pieces: Sequence[Piece]) -> list[Piece]:
    """The pieces for targets of one format. The dense ones become one, with one global scale, as `load` makes them."""
    format, ready, dense = targets[0].value.format, [], []
    for piece in pieces:
        if not any(_touches(piece, target) for target in targets):
            continue
        own = piece.value.format if isinstance(piece.value, QuantizedWeight) else None
        if own == format:
            given.require_finite(replace.is_finite(piece.value), piece.names)
            ready.append(piece)
        elif own in (None, *DENSE_FORMATS) and format in replace.MADE_FORMATS:
            dense.append(piece)
        else:
            remedy = (
                "give a dense array, as from dequantize, or a QuantizedWeight of that format"
                if format in replace.MADE_FORMATS
                else "quantize cannot make that, so give a QuantizedWeight of that format, as from load_weights; or "
                "load an unquantized checkpoint with quantize='nvfp4' or 'fp8', and update that model"
            )
            raise ValueError(
                f"{given.what(piece.names[0])} is {repr(own) if own else 'a dense array'}, but the weight that it "
                f"replaces is {format!r}; {remedy}"
            )
    if not dense:
        return ready
    one_scale = format == "fp8" and any(replace.has_one_scale(target.value) for target in targets)
    method = given.method if format == "nvfp4" else "absmax"  # which saves compiling the others again
    w, finite = replace.made(*(piece.value for piece in dense), format=format, method=method, one_scale=one_scale)
    for piece, holds in zip(dense, finite, strict=True):
        given.require_finite(holds, piece.names)
    return [*ready, Piece(dense[0].names, w, np.concatenate([piece.columns for piece in dense]))]


def _places(target: Target, pieces: Sequence[Piece]) -> tuple[Columns | None, bool]:
    """Where each output of the target is, in the pieces followed by itself, and whether it keeps any of its own.

    None says that they are just the pieces' outputs.
    """
    new = np.concatenate([piece.columns for piece in pieces])
    if np.array_equal(new, target.columns):
        return None, False
    where = np.full(max(new.max(), target.columns.max()) + 1, -1, np.int32)
    where[target.columns] = len(new) + np.arange(len(target.columns))
    where[new] = np.arange(len(new))
    places = where[target.columns]
    return places, bool(places.max() >= len(new))


def _weight(given: Given, target: Target, pieces: Sequence[Piece], rows: Columns | None) -> Target:
    if not (pieces := [piece for piece in pieces if _touches(piece, target)]):
        return target
    for piece in pieces:
        if pre_quant_scale(piece.value) is not None and pre_quant_scale(target.value) is None:
            raise ValueError(
                f"{given.what(piece.names[0])} has a pre_quant_scale, but the weight that it replaces has none; "
                "give it as dequantize makes it, with those factors folded in"
            )
    places, with_old = _places(target, pieces)
    w, fit = replace.with_outputs(target.value, [piece.value for piece in pieces], places, rows, with_old=with_old)
    fault = (
        "would need a global scale per output, but the weight that it replaces has one for all; give all of it dense"
    )
    given.require(fit.scale, pieces[0].names, fault)
    fault = (
        "is joined with linears that read the same activations, and would differ from them in its pre_quant_scale; "
        "give it the same one, or give all of them at once"
    )
    given.require(fit.smoothing, pieces[0].names, fault)
    return target._replace(value=w)


def _bias(given: Given, target: Target, pieces: Sequence[Piece], rows: Columns | None) -> Target:
    if not (pieces := [piece for piece in pieces if _touches(piece, target)]):
        return target
    places, _ = _places(target, pieces)
    bias, finite = _with_entries(target.value, [piece.value for piece in pieces], places, rows)
    for piece, holds in zip(pieces, finite, strict=True):
        given.require_finite(holds, piece.names)
    return target._replace(value=bias)


@jax.jit
def _with_entries(
    old: jax.Array, parts: list[jax.Array], places: jax.Array | None, rows: jax.Array | None
) -> tuple[jax.Array, list[jax.Array]]:
    """`replace.with_outputs` for a bias, and whether each part is finite."""
    parts, which = [part.astype(old.dtype) for part in parts], ... if rows is None else rows
    new = jnp.concatenate([*parts, old[which]], axis=-1)
    new = new[..., : old.shape[-1]] if places is None else new[..., places]
    return old.at[which].set(new), [jnp.isfinite(part).all(axis=-1) for part in parts]


def vector(given: Given, name: str, old: Any, *, plus: float = 0, times: float = 1) -> Any:
    """A tensor that the model holds by itself, perhaps shifted or scaled; or None, if it has no such thing."""
    if old is None or (value := given.array(name, old.shape)) is None:
        return old
    new, finite = _converted(value, old.dtype, plus, times)
    given.require_finite(finite, [name])
    return new


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _converted(value: jax.Array, dtype: np.dtype, plus: float, times: float) -> tuple[jax.Array, jax.Array]:
    """The result is a copy, since a trainer may donate its own array to its next step."""
    new = jnp.copy(((value.astype(jnp.float32) + plus) * times).astype(dtype))
    return new, jnp.isfinite(new).all()
