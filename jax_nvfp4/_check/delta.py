"""The gated delta rule in float64, for one sequence from its start."""

import numpy as np


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(x / 2)


def delta_rule(x: np.ndarray, key_heads: int, **weights: np.ndarray) -> np.ndarray:
    """`x` is [tokens, features], with the four projections joined. `weights` are `gated_delta_rule`'s."""
    conv, a_log, dt_bias, norm = (weights[name].astype(np.float64) for name in ("conv", "a_log", "dt_bias", "norm"))
    tokens, heads = len(x), len(a_log)
    qkv, z, a, b = np.split(x.astype(np.float64), np.cumsum([len(conv), 128 * heads, heads]), axis=1)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(qkv, [(3, 0), (0, 0)]), 4, axis=0)
    mixed = (windows * conv).sum(axis=-1).reshape(tokens, -1, 128)
    q, k, v = np.split(mixed * _sigmoid(mixed), [key_heads, 2 * key_heads], axis=1)
    q, k = ((y / np.sqrt((y * y).sum(-1, keepdims=True) + 1e-6)).repeat(heads // key_heads, axis=1) for y in (q, k))
    decay, beta = np.exp(-np.exp(a_log) * np.logaddexp(0, a + dt_bias)), _sigmoid(b)

    state, y = np.zeros((heads, 128, 128)), np.zeros_like(v)  # values by keys
    for t in range(tokens):
        state *= decay[t, :, None, None]
        change = beta[t, :, None] * (v[t] - np.einsum("hvk,hk->hv", state, k[t]))
        state += change[:, :, None] * k[t, :, None]
        y[t] = np.einsum("hvk,hk->hv", state, q[t]) / np.sqrt(128)
    normed = y / np.sqrt((y * y).mean(-1, keepdims=True) + 1e-6) * norm
    return normed.reshape(z.shape) * z * _sigmoid(z)
