"""`sample` for one row, in float64 and with a sort."""

from typing import Any

import numpy as np

_GROUPS = 1024


def probabilities(
    logits: np.ndarray, temperature: Any = 1, top_k: Any = 0, top_p: Any = 1, min_p: Any = 0
) -> np.ndarray:
    x = logits.astype(np.float64)
    if temperature == 0:
        return (np.arange(len(x)) == x.argmax()).astype(np.float64)
    weights, falling = np.exp((x - x.max()) / float(temperature)), np.argsort(-x)
    if 0 < top_k < len(x):
        weights[x < x[falling[top_k - 1]]] = 0
    if top_p < 1:
        running = weights[falling].cumsum()
        weights[x < x[falling[np.searchsorted(running, float(top_p) * running[-1])]]] = 0
    if min_p > 0:
        weights[x - x.max() < float(temperature) * np.log(float(min_p))] = 0
    return weights / weights.sum()


def _threefry(key: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    keys = [key[0], key[1], key[0] ^ key[1] ^ np.uint32(0x1BD11BDA)]
    x, y = x + keys[0], y + keys[1]
    for injection in range(1, 6):
        for rotation in (13, 15, 26, 6) if injection % 2 else (17, 29, 16, 24):
            x = x + y
            y = (y << rotation | y >> 32 - rotation) ^ x
        x, y = x + keys[injection % 3], y + keys[(injection + 1) % 3] + injection
    return np.stack([x, y])


def winner(chances: np.ndarray, seed: np.ndarray, position: Any) -> int:
    """The token that the two races of docs/numerics.md pick. `seed` is its two words."""
    bits = _threefry(seed, np.full(_GROUPS, position).astype(np.uint32), np.arange(_GROUPS, dtype=np.uint32))
    of_groups, of_tokens = -np.log1p(-(bits + 0.5) / 2**32)
    table = np.pad(chances, (0, -len(chances) % _GROUPS)).reshape(-1, _GROUPS)
    group = np.argmax(table.sum(axis=0) / of_groups)
    return int(np.argmax(table[:, group] / of_tokens[: len(table)]) * _GROUPS + group)
