"""The gated delta rule in plain JAX, token by token. It is the specification of the kernels in `cc/delta/`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_nvfp4 import _delta_state
from jax_nvfp4._delta_state import HEAD_DIM, TAPS, DeltaState
from jax_nvfp4._ops import projection

WEIGHTS = ("conv", "a_log", "dt_bias", "norm")
_UNIT_EPS = 1e-6  # what the L2 norms of Q and K add to the sum of squares


@dataclasses.dataclass(frozen=True)
class Spec:
    eps: float
    tiled_heads: bool
    out_dtype: np.dtype


def widths(state: DeltaState) -> dict[str, int]:
    """The features of each projection, in the order in which a call takes them."""
    _, value_heads = _delta_state.heads(state)
    return {"qkv": state.conv.shape[2], "z": value_heads * HEAD_DIM, "a": value_heads, "b": value_heads}


def _unit(heads: jax.Array) -> jax.Array:
    return heads * jax.lax.rsqrt(jnp.sum(heads * heads, axis=-1, keepdims=True) + _UNIT_EPS)


def queries_and_keys(spec: Spec, q: jax.Array, k: jax.Array, value_heads: int) -> tuple[jax.Array, jax.Array]:
    """From `[..., key_heads, 128]`, the normalized query and key of each value head."""
    head, key_heads = np.arange(value_heads), q.shape[-2]
    key_head = head % key_heads if spec.tiled_heads else head // (value_heads // key_heads)
    return _unit(q)[..., key_head, :] * HEAD_DIM**-0.5, _unit(k)[..., key_head, :]


def _token(
    spec: Spec, weights: dict[str, jax.Array], own: DeltaState, x: jax.Array, position: jax.Array
) -> tuple[DeltaState, jax.Array]:
    """Advances `own`, the states of B sequences, by their projections `x` [B, features]."""
    key_heads, value_heads = _delta_state.heads(own)
    qkv, z, a, b = jnp.split(x, np.cumsum(list(widths(own).values()))[:-1], axis=-1)

    is_newest = jnp.arange(TAPS) == position[:, None] % TAPS
    inputs = jnp.where(is_newest[..., None], qkv[:, None], own.conv)
    oldest_first = (position[:, None] + 1 + jnp.arange(TAPS)) % TAPS
    window = jnp.take_along_axis(inputs, oldest_first[..., None], axis=1, mode="clip")
    mixed = jax.nn.silu(jnp.sum(window * weights["conv"].T, axis=1))
    q, k, v = jnp.split(mixed.reshape(x.shape[0], 2 * key_heads + value_heads, HEAD_DIM), [key_heads, 2 * key_heads], 1)

    q, k = (y[:, :, None] for y in queries_and_keys(spec, q, k, value_heads))
    decay = jnp.exp(-jnp.exp(weights["a_log"]) * jax.nn.softplus(a + weights["dt_bias"]))

    matrix = own.recurrent * decay[..., None, None]
    change = jax.nn.sigmoid(b)[..., None] * (v - jnp.sum(matrix * k, axis=-1))
    matrix = matrix + change[..., None] * k
    out = projection.rms_norm(jnp.sum(matrix * q, axis=-1), weights["norm"], spec.eps)
    return DeltaState(matrix, inputs), out.reshape(z.shape) * jax.nn.silu(z)


def _where(chosen: jax.Array, yes: DeltaState, no: DeltaState) -> DeltaState:
    return jax.tree.map(lambda a, b: jnp.where(chosen.reshape(-1, *[1] * (a.ndim - 1)), a, b), yes, no)


def _saved(pool: DeltaState, slots: jax.Array, own: DeltaState) -> DeltaState:
    slots = jnp.where(slots < 0, pool.conv.shape[0], slots)  # a negative index would wrap, not drop
    return jax.tree.map(lambda leaf, new: leaf.at[slots].set(new, mode="drop"), pool, own)


def real_tokens(starts: jax.Array, lengths: jax.Array | None, tokens: int) -> jax.Array:
    """`[B, S]`: which are not padding."""
    return (starts[:, None] >= 0) & (jnp.arange(tokens)[None] < (tokens if lengths is None else lengths[:, None]))


def stored_states(pool: DeltaState, slots: jax.Array) -> DeltaState:
    return jax.tree.map(lambda leaf: jnp.take(leaf, slots, axis=0, mode="clip"), pool)


def first_states(stored: DeltaState, is_new: jax.Array) -> DeltaState:
    """A new sequence starts from zeros, whatever its slot holds."""
    return _where(is_new, jax.tree.map(jnp.zeros_like, stored), stored)


def reference(spec: Spec, state: DeltaState, slots: jax.Array, starts: jax.Array, **operands: Any) -> list[jax.Array]:
    x = jnp.concatenate([operands[name].astype(jnp.float32) for name in widths(state) if name in operands], axis=-1)
    weights = {name: operands[name].astype(jnp.float32) for name in WEIGHTS}
    save_slots, tokens, capacity = operands.get("save_slots"), x.shape[1], state.conv.shape[0]
    is_real = real_tokens(starts, operands.get("lengths"), tokens)
    has_slot = (slots >= 0) & (slots < capacity)
    is_live = is_real & has_slot[:, None]

    def step(carry: tuple[DeltaState, DeltaState], t: jax.Array) -> tuple[tuple[DeltaState, DeltaState], jax.Array]:
        own, pool = carry
        advanced, out = _token(spec, weights, own, x[:, t], starts % TAPS + t)
        if save_slots is not None:
            pool = _saved(pool, jnp.where(is_live[:, t], save_slots[:, t], -1), advanced)
        return (_where(is_live[:, t], advanced, own), pool), out

    if 0 in x.shape:
        return [jnp.zeros((*x.shape[:2], widths(state)["z"]), spec.out_dtype), state.recurrent, state.conv]
    own = first_states(stored_states(state, slots), starts == 0)
    (own, state), out = jax.lax.scan(step, (own, state), jnp.arange(tokens))

    if save_slots is None:
        state = _saved(state, jnp.where(is_live[:, 0], slots, -1), own)
    is_sound = is_live if save_slots is None else is_live & (save_slots < capacity)
    out = jnp.where(is_sound[..., None], out.swapaxes(0, 1), jnp.where(is_real, jnp.nan, 0)[..., None])
    return [out.astype(spec.out_dtype), state.recurrent, state.conv]
