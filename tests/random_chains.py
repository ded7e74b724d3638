"""Seeded random chains of all the operations that the resident kernel has stages for.

As a script, it runs many and compares each with its operations alone, bit for bit:

    python tests/random_chains.py --chains 50 --launches 2000
    compute-sanitizer python tests/random_chains.py --chains 8 --launches 4
"""

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import experts_oracle
import jax
import jax.numpy as jnp
import numpy as np
import oracle

from jax_nvfp4 import (
    DeltaState,
    PagedKVCache,
    chain,
    expert_matmul,
    fused_qkv,
    gated_delta_rule,
    matmul,
    paged_attention,
    rms_norm,
    route,
)
from jax_nvfp4._base import gpus
from jax_nvfp4._weight.synthetic import rescaled

INPUTS = 4  # of each chain. The last has a row of all ones, which is both a NaN and the kernel's blank.


@dataclasses.dataclass
class Chain:
    """`function(x, constants)` gives every result of every operation. `inputs` are values for x."""

    function: Callable
    constants: list
    inputs: np.ndarray


class _Blocks:
    """Each block returns its constants, and a function from the stream and those to the new stream and the rest."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.format = experts_oracle.FORMATS[seed % len(experts_oracle.FORMATS)]
        self.sequences, self.queries = self.pick((1, 1), (1, 1), (2, 1), (3, 1), (1, 4), (2, 2), (8, 1), (1, 7))
        self.rows = (self.sequences, self.queries)
        self.hidden = self.pick(256, 512, 768, 1280)
        self.dtype = self.pick("float32", "float32", "bfloat16", "float16")

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def normal(self, *shape, dtype=None):
        return self.rng.normal(size=shape).astype(dtype or self.pick(*oracle.DTYPES))

    def maybe(self, *shape):
        return self.pick(None, self.normal(*shape))

    def some_format(self):
        return self.pick(self.format, self.format, "nvfp4", "bf16")

    def weight(self, k, n, format=None):
        format = format or ("fp8" if k % 256 else self.some_format())  # GGUF's blocks are of up to 256
        w, dense = experts_oracle.random_weight(format, k, n, seed=self.pick(0, 1))
        return rescaled(w, np.float32(1 / np.linalg.norm(dense) * n**0.5))

    def stack(self, experts, k, n):
        stack = experts_oracle.random_stack(self.some_format(), experts, k, n)
        return rescaled(stack.w, np.float32(1 / np.linalg.norm(stack.dense(0)) * n**0.5))

    def mlp(self):
        """Some are so wide that a CTA takes several batches, and the second product takes slabs."""
        width, glu = self.pick(256, 768, 5120), self.pick(*experts_oracle.GLUS)
        dtype = self.pick("bfloat16", "bfloat16", "float16", "float32")

        def block(x, up, down, gain, bias, a, b):
            addend = None if a is None else matmul(matmul(x, a, norm=gain, out_dtype="bfloat16"), b)
            hidden = matmul(x, up, norm=gain, bias=bias, addend=addend, glu=glu, out_dtype=dtype)
            return matmul(hidden, down, residual=x), hidden

        adapter = self.pick((None, None), (self.weight(self.hidden, 24, "bf16"), self.weight(24, 2 * width, "bf16")))
        weights = self.weight(self.hidden, 2 * width), self.weight(width, self.hidden)
        return block, (*weights, self.maybe(self.hidden), self.maybe(2 * width), *adapter)

    def norms(self):
        """Also a product whose width is no multiple of anything."""

        def block(x, w, gain, scale):
            odd = rms_norm(matmul(x, w))
            return rms_norm(rms_norm(x, out_dtype="bfloat16"), gain, residual=x, scale=scale), odd

        weight = self.weight(self.hidden, self.pick(1, 37, 1001))
        return block, (weight, self.maybe(self.hidden), self.pick(None, np.float32(0.7)))

    def attention(self):
        """Pages are shuffled and some are missing. A sequence may be padding, or have a page of another."""
        head_dim, kv_heads, group = self.pick(64, 128, 128, 256, 512), self.pick(1, 2), self.pick(1, 4, 6)
        page_size, longest = self.pick(16, 64, 512), self.pick(40, 700, 5000)
        width = -(-(longest + self.queries) // page_size)
        pages, q_features = self.sequences * width, kv_heads * group * head_dim
        dtype = self.pick("float8_e4m3fn", "float8_e4m3fn", "bfloat16", "float16")
        keys, values = (self.normal(pages, page_size, kv_heads, head_dim, dtype=dtype) for _ in "kv")
        table = self.rng.permutation(pages).reshape(self.sequences, width).astype("i4")
        positions = (self.rng.integers(longest, size=(self.sequences, 1)) + np.arange(self.queries)).astype("i4")
        slots = np.take_along_axis(table, positions // page_size, 1) * page_size + positions % page_size
        if self.sequences > 2:
            positions[-1] = slots[-1] = -1
            table[1, 0] = self.pick(-1, slots[0, 0] // page_size)
        options = {"window": self.pick(None, None, 100), "soft_cap": self.pick(None, None, 30.0)}

        def block(x, qkv, gate, out, cache, slots, table, positions, gain, head_gain, rope, sinks):
            gates = None if gate is None else matmul(x, gate, norm=gain).reshape(*self.rows, -1, head_dim)
            q, cache = fused_qkv(x, qkv, cache, slots, norm=gain, q_norm=head_gain, k_norm=head_gain, rope=rope)
            y = paged_attention(q, cache, table, positions, sinks=sinks, gate=gates, **options)
            return matmul(y.reshape(*self.rows, -1), out, residual=x), (q, y, cache.k, cache.v)

        format, sizes = self.some_format(), (q_features, kv_heads * head_dim, kv_heads * head_dim)
        is_joined = self.pick(True, True, False)
        angles = self.normal(*self.rows, self.pick(head_dim // 2, head_dim // 2, 16), dtype="f4")
        return block, (
            self.weight(self.hidden, sum(sizes), format)
            if is_joined
            else tuple(self.weight(self.hidden, size, format) for size in sizes),
            self.weight(self.hidden, q_features) if self.pick(False, False, True) else None,
            self.weight(q_features, self.hidden),
            PagedKVCache(keys, values, np.float32(0.5), np.float32(2)),
            slots,
            table,
            positions,
            self.maybe(self.hidden),
            self.maybe(head_dim),
            self.pick(None, (np.cos(angles), np.sin(angles)), (np.cos(angles), np.sin(angles))),
            self.maybe(kv_heads * group),
        )

    def mixture(self):
        """Its second product may take ids that no router chose, some of which name no expert."""
        (experts, top_k), shared = self.pick((5, 1), (8, 2), (40, 8), (130, 4), (20, 17)), self.pick(0, 1)
        count, slots = experts + shared, (*self.rows, top_k + shared)
        glu, normalize = self.pick(*experts_oracle.GLUS), self.pick(True, False)
        dtype = self.pick("float32", "float32", "bfloat16")  # of the logits

        def block(x, router, up, down, gain, bias, other_ids):
            normed = rms_norm(x, gain, out_dtype="bfloat16")
            ids, gates = route(matmul(normed, router, out_dtype=dtype), top_k, normalize=normalize, shared=shared)
            hidden = expert_matmul(normed, up, ids, glu=glu, bias=bias, out_dtype="bfloat16")
            y = expert_matmul(hidden, down, ids if other_ids is None else other_ids, gates=gates, residual=x)
            return y, (normed, ids, gates, hidden)

        return block, (
            self.weight(self.hidden, count, self.pick("bf16", "bf16", "f32")),
            self.stack(count, self.hidden, 512),
            self.stack(count, 256, self.hidden),
            self.normal(self.hidden),
            self.maybe(count, 512),
            self.pick(None, None, self.rng.integers(-1, count, slots).astype("i4")),
        )

    def delta_net(self):
        """With several tokens a sequence it has kernels of its own, between two resident ones."""
        key_heads, value_heads = self.pick((1, 1), (1, 2), (2, 6))
        channels, features = (2 * key_heads + value_heads) * 128, value_heads * 128

        def block(x, projections, out, state, slots, starts, options):
            y, state = gated_delta_rule([matmul(x, w) for w in projections], state, slots, starts, **options)
            return matmul(y.reshape(*self.rows, -1), out, residual=x), (y, state)

        shapes = jax.eval_shape(lambda: DeltaState.create(self.sequences, key_heads, value_heads))
        return block, (
            [self.weight(self.hidden, channels + features), self.weight(self.hidden, 2 * value_heads, "bf16")],
            self.weight(features, self.hidden),
            jax.tree.map(lambda like: self.normal(*like.shape, dtype="f4"), shapes),
            self.rng.permutation(self.sequences).astype("i4"),
            self.rng.choice([0, 5, 6, -1], self.sequences).astype("i4"),
            {"conv": self.normal(channels, 4), "norm": self.normal(128)}
            | {name: self.normal(value_heads) for name in ("a_log", "dt_bias")},
        )


def random_chain(seed, kinds=None):
    blocks = _Blocks(seed)
    every = ["mlp", "norms", "attention", "attention", "mixture", "delta_net"]
    kinds = kinds or blocks.rng.permutation(every)[: blocks.rng.integers(2, 6)]
    functions, constants = zip(*(getattr(blocks, kind)() for kind in kinds), strict=True)

    def function(x, constants):
        results = []
        for block, own in zip(functions, constants, strict=True):
            x, rest = block(x, *own)
            results.append((x, rest))
        return results

    inputs = blocks.normal(INPUTS, *blocks.rows, blocks.hidden, dtype=blocks.dtype)
    inputs[-1, 0, 0].view("u1")[:] = 0xFF
    return Chain(function, list(constants), inputs)


def _words(array):
    return jax.lax.bitcast_convert_type(array, f"uint{8 * array.dtype.itemsize}")


def checker(one):
    """A function that launches the chain so many times, on its inputs in turn, and counts what differs."""
    constants, inputs = jax.device_put((one.constants, one.inputs))
    expected = jax.jit(lambda inputs, constants: jax.lax.map(lambda x: one.function(x, constants), inputs))

    @functools.partial(jax.jit, static_argnums=0)
    def differences(launches, inputs, constants, expected):
        def launch(i, counts):
            found = jax.tree.leaves(chain(one.function)(inputs[i % INPUTS], constants))
            pairs = zip(found, jax.tree.leaves(expected), strict=True)
            return counts + jnp.stack([jnp.sum(_words(got) != _words(want[i % INPUTS])) for got, want in pairs])

        return jax.lax.fori_loop(0, launches, launch, jnp.zeros(len(jax.tree.leaves(expected)), jnp.int32))

    return functools.partial(differences, inputs=inputs, constants=constants, expected=expected(inputs, constants))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--chains", type=int, default=20)
    parser.add_argument("--launches", type=int, default=1000, help="of each")
    parser.add_argument("--plan-for", type=gpus.spelled, choices=list(gpus.LIMITS))
    options = parser.parse_args()
    os.environ["JAX_NVFP4_CHAIN"] = "resident"
    if options.plan_for:
        gpus.plan_for(options.plan_for)

    def fails(seed):
        counts = np.asarray(checker(random_chain(seed))(options.launches))
        if counts.any():
            print(f"chain {seed} differs, by result: {counts.tolist()}", flush=True)
        return counts.any()

    with ThreadPoolExecutor(2) as pool:
        failed = sum(pool.map(fails, range(options.first, options.first + options.chains)))
    print(f"{options.chains * options.launches} launches of {options.chains} chains; {failed} chains differ")
    return bool(failed)


if __name__ == "__main__":
    raise SystemExit(main())
