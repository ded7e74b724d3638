"""The backward pass of `gated_delta_rule`, which XLA runs everywhere. It is JAX's own, of the rule in chunked form.

A *chunk*'s tokens advance a state together, by matrix products. A *segment* is a few chunks, whose work is done side by
side, but for handing on the state. A first pass keeps the state before each segment. The second goes back through the
segments, and computes each again from that state.

In the einsums, b is a sequence, n a chunk, h a value head, t and s are tokens of a chunk, and k and v the features of
keys and of values.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4 import _delta_state
from jax_nvfp4._delta_state import HEAD_DIM, TAPS, DeltaState
from jax_nvfp4._ops import projection
from jax_nvfp4._ops.backward import block_size, from_blocks, in_blocks, zeros_beside
from jax_nvfp4._ops.delta_reference import WEIGHTS, Spec, first_states, queries_and_keys, real_tokens, widths
from jax_nvfp4._runtime.pullback import Types

_CHUNK = 64  # tokens
_MOST_CHUNKS = 8  # in a segment


class _Chunks(NamedTuple):
    """A segment's inputs to the recurrence, each `[n, b, h, t, ...]`. Padding neither decays nor writes."""

    q: jax.Array
    k: jax.Array
    v: jax.Array
    log_decay: jax.Array
    beta: jax.Array


@jax.custom_jvp
def _inverse(lower: jax.Array) -> jax.Array:
    """Of the identity plus what is below the diagonal of `lower`.

    The inverses of two neighbouring diagonal blocks, P and Q, with C below P, make one of twice the size, whose corner
    is -Q C P. Not `triangular_solve`: on the CPU, several at once can take every thread and deadlock.
    """
    t, s = np.indices((_CHUNK, _CHUNK))[:, None, None, None]
    sizes = 2 ** np.arange(_CHUNK.bit_length() - 1)
    corners = np.stack([(t // size % 2 == 1) & (s // size == t // size - 1) for size in sizes])
    times = functools.partial(jnp.matmul, precision=jax.lax.Precision.HIGHEST)

    def double(inverse: jax.Array, is_corner: Any) -> tuple[jax.Array, None]:
        return inverse - times(times(inverse, jnp.where(is_corner, lower, 0)), inverse), None

    return jax.lax.scan(double, jnp.where(t == s, 1, zeros_beside(lower, lower.shape)), corners)[0]


@_inverse.defjvp
def _inverse_jvp(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    inverse = _inverse(*primals)
    return inverse, -inverse @ jnp.tril(tangents[0], k=-1) @ inverse


def _recurrence(matrix: jax.Array, chunks: _Chunks) -> tuple[jax.Array, jax.Array]:
    """The last state, and each token's state times its query.

    Token t adds u[t] k[t]^T to the decayed state. With M the state before the chunk, and d the decays,
        u[t] = beta[t] * (v[t] - d[0..t] M k[t] - the sum over s < t of d[s+1..t] (k[t] . k[s]) u[s]),
    which is a triangular system. It is solved before M is known, since u is linear in M.
    """
    q, k, v, log_decay, beta = chunks
    is_earlier = np.tri(_CHUNK, k=-1, dtype=bool)[None, None, None]
    from_start = jnp.exp(jnp.cumsum(log_decay, axis=-1))[..., None]
    # Each d[s+1..t] is a sum of its own. A difference of two running sums would lose a slow decay after a fast one.
    between = jnp.exp(jnp.cumsum(jnp.where(is_earlier, log_decay[..., None], 0), axis=-2))
    between = jnp.where(is_earlier.swapaxes(-1, -2), 0, between)
    system = beta[..., None] * between * jnp.einsum("nbhtk,nbhsk->nbhts", k, k)
    solved = _inverse(system) * beta[..., None, :]

    def advance(matrix: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, Any]:
        u_from_zero, readers, writers, decay = chunk
        u = u_from_zero - jnp.einsum("bhtk,bhvk->bhtv", readers, matrix)
        return matrix * decay + jnp.einsum("bhtv,bhtk->bhvk", u, writers), (matrix, u)

    by_chunk = (solved @ v, solved @ (from_start * k), between[..., -1, :, None] * k, from_start[..., -1:, :])
    matrix, (before, u) = jax.lax.scan(advance, matrix, by_chunk)
    within = between * jnp.einsum("nbhtk,nbhsk->nbhts", q, k)
    return matrix, from_start * jnp.einsum("nbhtk,nbhvk->nbhtv", q, before) + within @ u


def _rows(array: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(array, indices[..., None], axis=1, mode="clip")


def _segment(
    spec: Spec, weights: dict[str, jax.Array], own: DeltaState, tokens: tuple[jax.Array, jax.Array]
) -> tuple[DeltaState, jax.Array]:
    """Advances `own` by projections `[b, tokens, features]`, of which some are live. Its `conv` is oldest first."""
    x, is_live = tokens
    sequences, count = is_live.shape
    key_heads, value_heads = _delta_state.heads(own)
    is_live = is_live[..., None]
    x = jnp.where(is_live, x.astype(jnp.float32), 0)
    qkv, z, a, b = jnp.split(x, np.cumsum(list(widths(own).values()))[:-1], axis=-1)

    inputs = jnp.concatenate([own.conv, qkv], axis=1)
    taps = [inputs[:, 1 + i : 1 + i + count] * weights["conv"][None, None, :, i] for i in range(TAPS)]
    mixed = jax.nn.silu(functools.reduce(jnp.add, taps)).reshape(sequences, count, -1, HEAD_DIM)
    q, k, v = jnp.split(mixed, [key_heads, 2 * key_heads], axis=2)
    log_decay = -jnp.exp(weights["a_log"])[None, None] * jax.nn.softplus(a + weights["dt_bias"][None, None])
    gates = [jnp.where(is_live, gate, 0) for gate in (log_decay, jax.nn.sigmoid(b))]

    by_token = (*queries_and_keys(spec, q, k, value_heads), v, *gates)
    matrix, out = _recurrence(own.recurrent, _Chunks(*(in_blocks(y, _CHUNK).swapaxes(2, 3) for y in by_token)))
    out = projection.rms_norm(from_blocks(out.swapaxes(2, 3), count), weights["norm"], spec.eps)
    latest = _rows(inputs, is_live.sum(axis=1, dtype=jnp.int32) + jnp.arange(TAPS, dtype=jnp.int32)[None])
    return DeltaState(matrix, latest), jnp.where(is_live, out.reshape(z.shape) * jax.nn.silu(z), 0)


def _sequences(
    spec: Spec, starts: jax.Array, is_live: jax.Array, x: jax.Array, weights: dict[str, jax.Array], own: DeltaState
) -> tuple[jax.Array, DeltaState]:
    """What the operation does between reading its rows' states and storing them."""
    count = x.shape[1]
    size = _CHUNK * block_size(-(-count // _CHUNK), _MOST_CHUNKS)
    ring, first = jnp.arange(TAPS, dtype=jnp.int32)[None], starts[:, None] % TAPS
    own = DeltaState(own.recurrent, _rows(own.conv, (first + ring) % TAPS))
    segment = jax.checkpoint(functools.partial(_segment, spec, weights), prevent_cse=False)
    own, out = jax.lax.scan(segment, own, (in_blocks(x, size), in_blocks(is_live, size)))
    end = first + is_live.sum(axis=1, dtype=jnp.int32, keepdims=True)
    return from_blocks(out, count), DeltaState(own.recurrent, _rows(own.conv, (ring - end) % TAPS))


def backward(
    spec: tuple[Spec, int],
    wanted: Types,
    cotangents: dict[str, jax.Array],
    stored: DeltaState,
    slots: jax.Array,
    starts: jax.Array,
    lengths: jax.Array | None = None,
    **arrays: Any,
) -> dict[str, jax.Array]:
    """`spec` comes with the number of slots in the pool, and `stored` is what the rows' slots held."""
    (forward, capacity), leaves = spec, ("recurrent", "history")
    projections = {name: arrays[name] for name in widths(stored) if name in arrays}
    dtype = functools.reduce(jnp.promote_types, {array.dtype for array in projections.values()})
    x = jnp.concatenate([array.astype(dtype) for array in projections.values()], axis=-1)
    d_pools = [
        cotangents.get(f"{name}_out", zeros_beside(x, (capacity, *leaf.shape[1:])))
        for name, leaf in zip(leaves, jax.tree.leaves(stored), strict=True)
    ]
    if 0 in x.shape:
        zeros = {name: zeros_beside(x, type.shape) for name, type in wanted.items()}
        return zeros | dict(zip(leaves, d_pools, strict=True))

    is_real = real_tokens(starts, lengths, x.shape[1])
    is_live = is_real & ((slots >= 0) & (slots < capacity))[:, None]
    written = jnp.where(is_live[:, 0], slots, capacity)

    def run(x: jax.Array, weights: dict[str, jax.Array], stored: DeltaState) -> tuple[jax.Array, DeltaState]:
        # A row of padding starts from zeros too, since its slot may hold anything.
        own = first_states(stored, (starts == 0) | ~is_live[:, 0])
        return _sequences(forward, starts, is_live, x, weights, own)

    (out, _), pull = jax.vjp(run, x, {name: arrays[name].astype(jnp.float32) for name in WEIGHTS}, stored)
    dy = cotangents["out"].astype(jnp.float32) if "out" in cotangents else zeros_beside(x, out.shape)
    d_last = DeltaState(*(jnp.take(pool, written, axis=0, mode="fill", fill_value=0) for pool in d_pools))
    dx, found, d_stored = pull((dy, d_last))

    dx = jnp.where((is_real & ~is_live)[..., None], jnp.nan, dx)  # as the result is, for a slot outside the pool
    cuts = np.cumsum([array.shape[-1] for array in projections.values()])[:-1]
    found |= zip(projections, jnp.split(dx, cuts, axis=-1), strict=True)
    for name, pool, own in zip(leaves, d_pools, jax.tree.leaves(d_stored), strict=True):
        found[name] = pool.at[written].set(
            own, mode="drop"
        )  # what a slot held reaches the results through its row alone
    return found
