"""Runs every kernel on ragged shapes, and prints a digest of each result.

It is for compute-sanitizer, and for comparing builds. On Hopper, every build must print `data/ragged_digests.txt`
for `GROUPS`. The arguments pick some of those, or of `LATER_GROUPS`, which release 0.1.0 could not run.
"""

import hashlib
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import oracle
from delta_oracle import Layer
from experts_oracle import random_ids, random_stack
from oracle import activations, random_weight

import jax_nvfp4


def digest(name, results):
    data = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(results))
    return f"{name} {hashlib.sha256(data).hexdigest()[:16]}"


def weight(format, k, n):
    with jax.default_device(jax.devices("cpu")[0]):
        w = random_weight(format, k, n)[0]
    return jax.device_put(w, jax.devices()[0])


def products():
    for format, k, n, dtype, counts in (
        ("nvfp4", 2128, 201, "bfloat16", (1, 9, 67, 1301)),
        ("nvfp4", 208, 9001, "float16", (3, 700)),
        ("nvfp4", 20_016, 130, "bfloat16", (2,)),  # so long that the rings go round
        ("Q5_0", 20_000, 70, "float32", (2,)),
        ("Q5_0", 1120, 37, "float32", (1, 7, 40)),
        ("bf16", 1001, 130, "bfloat16", (5, 131)),
    ):
        w = weight(format, k, n)
        for rows in counts:
            x, bias = activations((rows, k), dtype), activations(n)
            yield digest(f"matmul {format} {k} {n} {rows}", jax_nvfp4.matmul(x, w, bias=bias, out_dtype=jnp.float32))


def prefills():
    """The wide kernel's stores through TMA: in clusters along K, in clusters along N, and of halved tiles."""
    for format, k, n, rows in (("nvfp4", 12304, 2064, 333), ("bf16", 2100, 2064, 2001), ("nvfp4", 112, 9008, 701)):
        w, x, residual = weight(format, k, n), activations((rows, k)), activations((rows, n))
        results = [jax_nvfp4.matmul(x, w, residual=residual), jax_nvfp4.matmul(x, w, swiglu=True)]
        yield digest(f"prefill {format} {k} {n} {rows}", results)


@jax.jit
@jax_nvfp4.chain
def layer(x, cache, weights, gain, rope, slots, table, positions):
    qkv, out, gate_up = weights
    q, cache = jax_nvfp4.fused_qkv(x, qkv, cache, slots, norm=gain, k_norm=gain[:128], rope=rope)
    y = jax_nvfp4.paged_attention(q, cache, table, positions, window=300, out_dtype=jnp.bfloat16)
    x = jax_nvfp4.matmul(y.reshape(*slots.shape, -1), out, residual=x)
    return jax_nvfp4.log_softmax(jax_nvfp4.matmul(x, gate_up, norm=gain, swiglu=True)), cache


def layers():
    weights = [weight("nvfp4", k, n) for k, n in ((592, 640), (384, 592), (592, 74))]
    cache = jax_nvfp4.PagedKVCache(*activations((2, 60, 16, 1, 128), jnp.float8_e4m3fn), np.float32(1), np.float32(1))
    for queries, width in ((1, 60), (3, 7001), (901, 60)):
        positions = np.arange(933 - queries, 933)[None]
        table = np.pad(np.arange(60)[None, ::-1], ((0, 0), (0, width - 60)), constant_values=-1)
        x, rope = activations((1, queries, 592), "float32"), (activations((1, queries, 64), "float32"),) * 2
        slots = table[0, positions // 16] * 16 + positions % 16
        yield digest(f"layer {queries}", layer(x, cache, weights, activations(592), rope, slots, table, positions))


def vectors():
    rng = np.random.default_rng(0)
    for m, k in ((37, 48), (130, 16416)):
        (a, a_scales), (b, b_scales) = oracle.random_nvfp4(rng, m, k), oracle.random_nvfp4(rng, 1, k)
        for swizzled in (False, True):
            scales = (
                [oracle.swizzle(one[None]) for one in (a_scales, b_scales)] if swizzled else [a_scales[None], b_scales]
            )
            result = jax_nvfp4.nvfp4_gemv(a[None], scales[0], b, scales[1], swizzled=swizzled, out_dtype=jnp.float32)
            yield digest(f"gemv {m} {k}", result)


@jax.jit
@jax_nvfp4.chain
def gated_attention(x, cache, w, rope, gate, slots, table, positions):
    q, cache = jax_nvfp4.fused_qkv(x, w, cache, slots, q_norm=True, v_norm=True, rope=rope)
    return jax_nvfp4.paged_attention(q, cache, table, positions, soft_cap=30.0, gate=gate), cache


def long_heads():
    """Partial RoPE, heads in parts, caps and gates. The wide table has too many spans for one round."""
    for head_dim, angles, dtype in ((512, 256, jnp.float8_e4m3fn), (512, 64, jnp.bfloat16), (256, 32, jnp.bfloat16)):
        w = weight("bf16", 72, 5 * head_dim)
        cache = jax_nvfp4.PagedKVCache(*activations((2, 21, 16, 1, head_dim), dtype), np.float32(1), np.float32(1))
        for queries, width in ((1, 21), (7, 60_001), (23, 21)):
            positions = np.arange(333 - queries, 333)[None]
            table = np.pad(np.arange(21)[None, ::-1], ((0, 0), (0, width - 21)), constant_values=-1)
            x, gate = activations((1, queries, 72)), activations((1, queries, 3, head_dim))
            rope = (activations((1, queries, angles), "float32"),) * 2
            slots = table[0, positions // 16] * 16 + positions % 16
            results = gated_attention(x, cache, w, rope, gate, slots, table, positions)
            yield digest(f"heads {head_dim} {angles} {queries}", results)


def delta_rules():
    """Steps with clusters and without, and prefills. Some rows are padding, some fresh, and one has no slot."""
    rng = np.random.default_rng(0)
    own = Layer.random(rng, 1, 3)
    state = jax_nvfp4.DeltaState(*(activations(shape, "float32") for shape in [(29, 3, 128, 128), (29, 4, 640)]))
    for sequences, tokens, saves in ((5, 1, False), (30, 1, False), (5, 53, False), (3, 1, True), (3, 7, True)):
        rows = np.arange(sequences)
        options = {"lengths": np.maximum(tokens - 5 * (rows % 3), rows % 4 > 0), **own.weights}
        if saves:
            options["save_slots"] = 28 - np.arange(sequences * tokens).reshape(sequences, -1)
        x = own.inputs(rng, sequences, tokens, dtype="bfloat16")
        results = jax.jit(jax_nvfp4.gated_delta_rule)(x, state, rows, (rows + 2) % 5 - 1, **options)
        yield digest(f"delta {sequences} {tokens}", results)


@jax.jit
@jax_nvfp4.chain
def mixture(x, router, up, down, bias, other_ids):
    normed = jax_nvfp4.rms_norm(x, residual=x)
    ids, gates = jax_nvfp4.route(jax_nvfp4.matmul(normed, router, out_dtype=jnp.float32), other_ids.shape[-1])
    hidden = jax_nvfp4.expert_matmul(normed, up, ids, bias=bias, glu="silu")
    return jax_nvfp4.expert_matmul(hidden, down, ids, gates=gates, residual=x), jax_nvfp4.expert_matmul(
        x, up, other_ids
    )


def mixtures():
    """By slots, in small CTAs and in large ones; with a float32 router; and with some ids out of range."""
    for format, dtype, k, counts in (("nvfp4", "bfloat16", 1168, (1, 7, 333)), ("Q8_0", "float32", 160, (1, 7, 200))):
        with jax.default_device(jax.devices("cpu")[0]):
            router = random_stack("f32", 1, k, 9).w[0]
            weights = [router, random_stack(format, 9, k, 192).w, random_stack(format, 9, 96, k).w]
        weights = jax.device_put(weights, jax.devices()[0])
        for tokens in counts:
            x, other_ids = activations((tokens, k), dtype), random_ids(tokens, 3, 11) - 1
            yield digest(f"experts {format} {tokens}", mixture(x, *weights, activations((9, 192)), other_ids))


def draws():
    """Every mix of the filters, and a greedy row, a row of NaN and one of -inf."""
    rows = np.arange(11)
    settings = {"temperature": np.where(rows == 8, 0, 0.8), "min_p": rows // 4 % 2 * 0.01}
    settings |= {"top_k": rows % 2 * 5 ** (rows // 2 + 1), "top_p": 1 - rows // 2 % 2 * 0.1}
    for length, dtype in ((1, "float32"), (37, "float16"), (16_385, "bfloat16"), (50_257, "float32")):
        logits = np.array(activations((11, length), dtype))
        logits[9], logits[10] = np.nan, -np.inf
        yield digest(f"sample {length}", jax_nvfp4.sample(logits, rows, rows - 1, **settings))


@jax.jit
@jax_nvfp4.chain
def adapted_attention(x, a, b, cache, table, positions):
    q = jax_nvfp4.matmul(jax_nvfp4.matmul(x, a), b).reshape(len(x), 1, -1, 128)
    return jax_nvfp4.paged_attention(q, cache, table, positions)


def batches():
    """The low-rank kernel; attention in teams, and with two heads to a CTA; and logsumexp in clusters."""
    a, b = weight("bf16", 1001, 24), weight("bf16", 24, 768)
    cache = jax_nvfp4.PagedKVCache(*activations((2, 70, 16, 2, 128), jnp.float8_e4m3fn), np.float32(1), np.float32(1))
    for sequences in (3, 37, 50, 131):
        table, positions = np.tile(np.arange(70), (sequences, 1)), 1119 - 7 * np.arange(sequences)[:, None]
        x = activations((sequences, 1001))
        yield digest(f"batch {sequences}", adapted_attention(x, a, b, cache, table, positions))
    yield digest("batch of logits", jax_nvfp4.log_softmax(activations((3, 50_257), "float32")))


GROUPS = {"matmul": products, "prefill": prefills, "layer": layers, "gemv": vectors}
LATER_GROUPS = {"heads": long_heads, "delta": delta_rules, "experts": mixtures, "sample": draws, "batch": batches}

if __name__ == "__main__":
    os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = "platform"  # an allocation per array, so that an overrun is seen
    every = GROUPS | LATER_GROUPS
    for group in sys.argv[1:] or every:
        for line in every[group]():
            print(line, flush=True)
