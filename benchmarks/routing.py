"""The experts that tokens choose in the "experts" suite. Every contender, and the floor, has the same choices."""

import functools
import statistics
from typing import NamedTuple

import method
import numpy as np
from cells import Cell


class Routing(NamedTuple):
    ids: np.ndarray  # int32 [tokens, top_k]
    gates: np.ndarray  # float32 [tokens, top_k]


def _weights_read(cell: Cell, routing: Routing) -> int:
    """Those of gate, up and down, in each expert that some token chose."""
    return len(np.unique(routing.ids)) * 3 * cell.n * cell.k


@functools.cache
def routings(cell: Cell) -> list[Routing]:
    """Uniformly random, one for each copy of the layer. Together they read the whole working set."""
    rng, mlp = np.random.default_rng(cell.rows), cell.mlp
    chosen: list[Routing] = []
    while len(chosen) < 3 or sum(_weights_read(cell, one) for one in chosen) * 9 / 16 < method.WORKING_SET:
        ids = rng.random((cell.rows, mlp.experts)).argsort()[:, : mlp.top_k]
        chosen.append(Routing(ids.astype(np.int32), rng.dirichlet([4] * mlp.top_k, cell.rows).astype(np.float32)))
    return chosen


def least_work(cell: Cell) -> tuple[float, float]:
    """The bytes and the floating-point operations of a call, on average."""
    weights = statistics.mean(_weights_read(cell, routing) for routing in routings(cell))
    return weights * 9 / 16, 2 * cell.rows * cell.mlp.top_k * 3 * cell.n * cell.k


def sorted_blocks(ids: np.ndarray, experts: int, block: int) -> tuple[np.ndarray, np.ndarray, int]:
    """A routing as vLLM's kernels take it: the indices of `ids.ravel()`, in blocks that each have one expert.

    Gives those indices, padded with `ids.size`; each block's expert; and how many of the indices are in use.
    """
    indices = np.full((-(-ids.size // block) + experts) * block, ids.size, np.int32)
    owners = np.zeros(len(indices) // block, np.int32)
    used = 0
    for expert in np.unique(ids):
        own = np.flatnonzero(ids == expert)
        blocks = -(-len(own) // block)
        indices[used : used + len(own)] = own
        owners[used // block :][:blocks] = expert
        used += blocks * block
    return indices, owners, used
