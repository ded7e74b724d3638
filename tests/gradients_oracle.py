"""Plain float64 models of `fused_qkv`, `paged_attention` and `gated_delta_rule`, for JAX to differentiate."""

import jax
import jax.numpy as jnp
import numpy as np

K_SCALE, V_SCALE = np.float32(0.03), np.float32(0.5)


def exact_gradients(model, point, cotangents):
    """Any NaN is where nothing may read it, so the model gets a zero there.

    It runs on the CPU: on a GPU, XLA drops a conversion to a narrow type and back, and so the model's roundings.
    """
    point, cotangents = jax.tree.map(lambda array: np.nan_to_num(np.asarray(array).astype("f8")), (point, cotangents))

    def run(point, cotangents):
        out, pull = jax.vjp(lambda arrays: model(**arrays), point)
        return pull(cotangents)[0] | {"value": jax.tree.leaves(out)[0]}

    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(run)(point, cotangents))


def rms_norm(x, gain=1):
    return x / jnp.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6) * gain


def rounded(x, dtype):
    """It counts as the identity."""
    return x + jax.lax.stop_gradient(x.clip(-448, 448).astype("f4").astype(dtype).astype("f8") - x)


def exact_attention(q, k, v, table, positions, window=10**9, soft_cap=None, sinks=None, gate=None):
    keys, values = (
        jnp.repeat(pages[table].reshape(len(q), -1, *k.shape[2:]), q.shape[2] // k.shape[2], axis=2) * scale
        for pages, scale in ((k, K_SCALE), (v, V_SCALE))
    )
    logits = jnp.einsum("bshd,bthd->bsht", q, keys) / np.sqrt(q.shape[-1])
    if soft_cap:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    age = positions[..., None, None] - np.arange(keys.shape[1])
    weights = jnp.exp(logits) * ((age >= 0) & (age < window))
    total = weights.sum(axis=-1) + (0 if sinks is None else jnp.exp(sinks)) + (positions[..., None] < 0)
    out = jnp.einsum("bsht,bthd->bshd", weights, values) / total[..., None]
    return out if gate is None else out * jax.nn.sigmoid(gate)


def exact_qkv(dense, slots, rope, x, k, v, norm, bias, addend, q_norm, k_norm, dtype="f8"):
    kv_heads, head_dim = k.shape[2:]
    heads = (rounded(rms_norm(x, norm), "bfloat16") @ dense + bias + addend).reshape(*slots.shape, -1, head_dim)
    q, keys, values = jnp.split(heads, [heads.shape[-2] - 2 * kv_heads, heads.shape[-2] - kv_heads], axis=-2)

    def turned(heads):
        cos, sin = (table[..., None, :] for table in rope)
        low, high, rest = jnp.split(heads, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
        return jnp.concatenate([low * cos - high * sin, low * sin + high * cos, rest], axis=-1)

    def stored(pages, rows):
        kept = slots >= 0
        return pages.at[np.divmod(slots[kept], pages.shape[1])].set(rounded(rows[kept], dtype), unique_indices=True)

    keys, values = turned(rms_norm(keys, k_norm)) / K_SCALE, rms_norm(values) / V_SCALE
    return turned(rms_norm(q, q_norm)), stored(k, keys), stored(v, values)


def exact_delta(layer, x, matrix, ring, start, conv, a_log, dt_bias, norm):
    """One sequence, with tiled heads: its results, its last matrices, and its last four inputs by position."""
    qkv, z, a, b = jnp.split(x, layer.cuts[:-1], axis=1)
    inputs = jnp.concatenate([jnp.roll(ring, -start, axis=0), qkv])
    mixed = jax.nn.silu(sum(conv[:, i] * inputs[1 + i : 1 + i + len(x)] for i in range(4))).reshape(len(x), -1, 128)
    q, k, v = jnp.split(mixed, [layer.key_heads, 2 * layer.key_heads], axis=1)
    q, k = (y / jnp.sqrt((y * y).sum(axis=-1, keepdims=True) + 1e-6) for y in (q, k))
    q, k = (jnp.tile(y, (1, layer.value_heads // layer.key_heads, 1)) for y in (q, k))

    def step(matrix, token):
        q, k, v, decay, beta = token
        matrix = matrix * decay[:, None, None]
        matrix += (beta[:, None] * (v - jnp.einsum("hvk,hk->hv", matrix, k)))[..., None] * k[:, None]
        return matrix, jnp.einsum("hvk,hk->hv", matrix, q) / np.sqrt(128)

    decay = jnp.exp(-jnp.exp(a_log) * jax.nn.softplus(a + dt_bias))
    matrix, y = jax.lax.scan(step, matrix, (q, k, v, decay, jax.nn.sigmoid(b)))
    return rms_norm(y, norm).reshape(z.shape) * jax.nn.silu(z), matrix, jnp.roll(inputs[-4:], start + len(x), axis=0)
