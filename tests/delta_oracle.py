"""The gated delta rule in float64, on whole sequences, and random layers to try it on."""

from typing import NamedTuple

import numpy as np


def silu(x):
    return x * sigmoid(x)


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


class Layer(NamedTuple):
    key_heads: int
    value_heads: int
    weights: dict  # the keywords of `gated_delta_rule`

    @classmethod
    def random(cls, rng, key_heads, value_heads):
        """Its heads forget at rates from 1e-4 to 4 a token."""
        weights = {
            "conv": rng.normal(0, 0.5, (128 * (2 * key_heads + value_heads), 4)),
            "a_log": rng.permutation(np.linspace(np.log(1e-4), np.log(4), value_heads)),
            "dt_bias": rng.normal(0, 1, value_heads),
            "norm": rng.normal(1, 0.3, 128),
        }
        return cls(key_heads, value_heads, {name: array.astype(np.float32) for name, array in weights.items()})

    @property
    def cuts(self):
        """Where z, a and b begin, and where b ends."""
        return np.cumsum([len(self.weights["conv"]), 128 * self.value_heads, self.value_heads, self.value_heads])

    def inputs(self, rng, *rows, dtype=np.float32):
        return (2 * rng.standard_normal((*rows, self.cuts[-1]), np.float32)).astype(dtype)

    def expected(self, x, eps=1e-6, tiled_heads=False):
        """For `x` [tokens, features] from position 0: the results, and the last matrices [heads, values, keys]."""
        w = {name: np.asarray(array, np.float64) for name, array in self.weights.items()}
        u, z, a, b = np.split(np.asarray(x, np.float64), self.cuts[:-1], axis=1)
        tokens, group = len(u), self.value_heads // self.key_heads
        padded = np.pad(u, [(3, 0), (0, 0)])
        mixed = silu(sum(w["conv"][:, j] * padded[j : j + tokens] for j in range(4)))
        q, k, v = np.split(mixed.reshape(tokens, u.shape[1] // 128, 128), [self.key_heads, 2 * self.key_heads], axis=1)
        q, k = (y / np.sqrt((y**2).sum(-1, keepdims=True) + 1e-6) for y in (q, k))
        q, k = (np.tile(y, (1, group, 1)) if tiled_heads else np.repeat(y, group, axis=1) for y in (q, k))
        beta, decay = sigmoid(b), np.exp(-np.exp(w["a_log"]) * np.logaddexp(0, a + w["dt_bias"]))

        s, y = np.zeros((self.value_heads, 128, 128)), np.zeros_like(v)  # keys by values
        for t in range(tokens):
            s *= decay[t, :, None, None]
            s += k[t, :, :, None] * (beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ s))
            y[t] = (q[t, :, None] @ s)[:, 0] / np.sqrt(128)
        y = y / np.sqrt((y**2).mean(-1, keepdims=True) + eps) * w["norm"]
        return y.reshape(z.shape) * silu(z), s.swapaxes(1, 2)
