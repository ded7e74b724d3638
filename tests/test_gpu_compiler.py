"""What XLA's GPU compiler makes of a program for H100s: its temporaries and its collectives. No GPU is needed.

These tests need JAX's CUDA plugin, and `JAX_PLATFORMS=cpu` on a machine without a GPU. `.ci/run` sets that up.
"""

import dataclasses
import functools
import importlib.util
import math
import os
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding
from test_models import step_arguments
from test_models_experts import load

import jax_nvfp4
from jax_nvfp4 import PagedKVCache, matmul, models
from jax_nvfp4.models._engine import draft, memory, programs
from jax_nvfp4.models._engine.plan import Pace
from jax_nvfp4.models._network import Flat

pytestmark = pytest.mark.usefixtures("optimized")

FEATURES, HIDDEN, KV_HEADS, HEAD_DIM, BATCH = 4096, 12288, 8, 128, 4
QKV = (FEATURES, KV_HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM)


@functools.cache
def h100s(count):
    plugins = [importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13)]
    if not (any(plugins) and importlib.util.find_spec("jax_nvfp4._native")):
        stop = pytest.fail if os.environ.get("JAX_NVFP4_REQUIRE_GPU_COMPILER") else pytest.skip
        stop("needs JAX's CUDA plugin and the extension")
    config = (Path(__file__).parent / "data" / "h100.txtpb").read_text()
    return topologies.get_topology_desc("", "cuda", target_config=config, topology=f"1x1x{count}").devices


def mesh_of(count, kind=AxisType.Explicit):
    return Mesh(np.array(h100s(count)), ("tp",), axis_types=(kind,))


def on_one_h100(tree):
    sharding = jax.sharding.make_single_device_sharding(h100s(1)[0])
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding), tree)


def weight(k, n, format="nvfp4"):
    if format == "nvfp4":
        return jax_nvfp4.from_nvfp4(jnp.zeros((n, k // 2), "u1"), jnp.zeros((n, k // 16), "u1"), 1.0)
    return jax_nvfp4.from_gguf(jnp.zeros((n, k // 256 * 210), "u1"), format)


def decode_inputs(layers, split=False):
    def place(w, spec, **sections):
        return jax_nvfp4.shard(w, spec, **sections) if split else w

    weights = [
        (
            place(weight(FEATURES, sum(QKV)), P(None, "tp"), sections=QKV),
            place(weight(FEATURES, FEATURES), P("tp", None)),
            place(weight(FEATURES, 2 * HIDDEN), P(None, "tp")),
            place(weight(HIDDEN, FEATURES), P("tp", None)),
            jnp.zeros(FEATURES),
        )
        for _ in range(layers)
    ]
    sharding = P(None, None, "tp") if split else None
    caches = [PagedKVCache.create(1024, 16, KV_HEADS, HEAD_DIM, sharding=sharding) for _ in range(layers)]
    return caches, weights, place(weight(FEATURES, 32768), P(None, "tp")), jnp.zeros((BATCH, 1), "i4")


def layer(x, cache, weights, positions):
    qkv, out, gate_up, down, gain = weights
    q, cache = jax_nvfp4.fused_qkv(x, qkv, cache, positions, norm=gain)
    y = jax_nvfp4.paged_attention(q, cache, jnp.arange(BATCH * 8).reshape(BATCH, 8), positions)
    x = matmul(y.reshape(BATCH, 1, -1), out, residual=x)
    return matmul(matmul(x, gate_up, norm=gain, swiglu=True), down, residual=x), cache


def decode_step(caches, weights, table, tokens, wrap=jax_nvfp4.chain):
    x, updated = jax_nvfp4.embed(table, tokens), []
    for cache, own in zip(caches, weights, strict=True):
        x, cache = wrap(layer)(x, cache, own, tokens)
        updated.append(cache)
    return updated, matmul(x, table, out_dtype=jnp.float32)


def decode_loop(caches, weights, table, tokens):
    def step(_, carry):
        caches, logits = decode_step(carry[0], weights, table, carry[1])
        return caches, logits.argmax(axis=-1)

    return jax.lax.fori_loop(0, 16, step, (caches, tokens))


def bytes_beyond_the_arguments(compiled):
    sizes = compiled.memory_analysis()
    return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


def smallest_bulky_leaf(tree):
    """The bytes, on one device, of the smallest weight or half of a cache."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if leaf.ndim >= 3]
    return min(math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in leaves)


def collectives(compiled):
    names = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    return re.findall(rf"= \(*(\w+)\[.* ({names})(?:-start)?\(", compiled.as_text())


@pytest.mark.parametrize(
    "function",
    [decode_step, functools.partial(decode_step, wrap=jax.jit), decode_loop],
    ids=["chained", "unchained", "loop"],
)
def test_a_decode_step_copies_no_weight_and_no_cache(function):
    inputs = on_one_h100(jax.eval_shape(functools.partial(decode_inputs, 2)))
    compiled = jax.jit(function, donate_argnums=0).lower(*inputs).compile()
    assert "jax_nvfp4_" in compiled.as_text()
    assert bytes_beyond_the_arguments(compiled) < smallest_bulky_leaf(inputs) / 4


def test_that_measure_sees_a_copy():
    inputs = on_one_h100(jax.eval_shape(functools.partial(decode_inputs, 1)))
    not_donated = jax.jit(decode_step).lower(*inputs).compile()
    assert bytes_beyond_the_arguments(not_donated) >= 2 * inputs[0][0].k.size


@pytest.mark.parametrize(
    ("format", "dtype", "norm", "bytes_per_input"),
    [("nvfp4", "bfloat16", False, 0), ("Q6_K", "bfloat16", True, 2), ("nvfp4", "float32", False, 4)],
)
@pytest.mark.parametrize("rows", [256, 8192])
def test_prefill_takes_scratch_for_its_activations_alone(format, dtype, norm, bytes_per_input, rows):
    def inputs():
        return (
            jnp.zeros((rows, FEATURES), dtype),
            weight(FEATURES, HIDDEN, format),
            jnp.ones(FEATURES) if norm else None,
        )

    product = jax.jit(lambda x, w, gain: matmul(x, w, norm=gain))
    compiled = product.lower(*on_one_h100(jax.eval_shape(inputs))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= bytes_per_input * rows * FEATURES + 1024


def abstract_on(mesh, function):
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        tree = jax.eval_shape(function)
    return jax.tree.map(lambda leaf: leaf.update(sharding=NamedSharding(mesh, leaf.sharding.spec)), tree)


def test_a_decode_step_over_four_h100s_gathers_and_copies_nothing():
    inputs = abstract_on(mesh_of(4), functools.partial(decode_inputs, 1, split=True))
    compiled = jax.jit(decode_step, donate_argnums=0).lower(*inputs).compile()
    assert collectives(compiled) == [("f32", "all-reduce")] * 3  # the embedding, attention and the MLP
    calls = re.findall(r'custom_call_target="jax_nvfp4_(\w+)"', compiled.as_text())
    assert sorted(calls) == ["chain", "chain", "matmul"]
    assert bytes_beyond_the_arguments(compiled) < smallest_bulky_leaf(inputs)


def test_steps_with_drafts_and_copies_of_blocks_leave_the_cache_in_place():
    """The model drafts for itself, so delta nets and attention are in both. It is tiny, so its cache is made large."""
    model = load("qwen3_5_bf16")
    own, cache, *others = step_arguments(model, draft.choose("", model, model._network), temperature=1.0)
    cache = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((4096, *leaf.shape[1:]), leaf.dtype), cache)
    own, cache, *others, blocks = on_one_h100([own, cache, *others, np.zeros(2, "i4")])
    for lowered in (
        programs.decode.lower(own, cache, *others, Pace(rounds=8, drafts=3), 4),
        memory.copy_blocks.lower(cache, blocks, blocks),
    ):
        assert bytes_beyond_the_arguments(lowered.compile()) < smallest_bulky_leaf(cache) / 8


def test_a_model_over_four_h100s_gathers_only_activations_and_copies_no_cache():
    """Eight steps of a delta net, attention and experts. The model is tiny, so its cache is made large."""
    mesh, cpus = mesh_of(4, AxisType.Auto), Mesh(np.array(jax.devices("cpu")[:4]), ("tp",))
    model = models.load(Path(__file__).parent / "data" / "qwen35moe_Q4_K_M.gguf", mesh=cpus)
    engine = models.Engine(model, max_sequences=BATCH)
    engine.submit([1], temperature=1.0)
    plan = engine._loop.scheduler.plan()
    engine._loop.resize()
    arguments = engine._loop.runner.decode_arguments(plan)[:5]

    def on_h100s(leaf):
        spec = leaf.sharding.spec if isinstance(leaf, jax.Array) else P()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=NamedSharding(mesh, spec))

    own, cache, *others = jax.tree.map(on_h100s, arguments)
    weights = own.weights.tree()
    own = own._replace(weights=Flat.of(dataclasses.replace(weights, split=weights.split._replace(mesh=mesh))))
    cache = jax.tree.map(lambda leaf: leaf.update(shape=(4096, *leaf.shape[1:])), cache)
    compiled = programs.decode.lower(own, cache, *others, Pace(rounds=8, drafts=0), 0).compile()

    # For the embedding, twice in each of two layers, and for the logits.
    assert collectives(compiled) == [("f32", "all-gather")] * 6
    assert bytes_beyond_the_arguments(compiled) < smallest_bulky_leaf(cache) / 16
    _, new_cache, _ = compiled.output_shardings
    for leaf, sharding in zip(*map(jax.tree.leaves, (cache, new_cache)), strict=True):
        assert sharding.is_equivalent_to(leaf.sharding, leaf.ndim)


@pytest.mark.parametrize(("spec", "expected"), [(P(None, "tp"), []), (P("tp", None), [("f32", "all-reduce")])])
def test_a_matmul_over_four_h100s(spec, expected):
    def inputs():
        return jnp.zeros((BATCH, 1856), jnp.bfloat16), jax_nvfp4.shard(weight(1856, 4304), spec)

    assert collectives(jax.jit(matmul).lower(*abstract_on(mesh_of(4), inputs)).compile()) == expected


@pytest.mark.parametrize(
    ("format", "k", "n", "layers"), [("nvfp4", 4096, 151_936, 1), ("Q6_K", 28672, 8192, 1), ("nvfp4", 2816, 2816, 6)]
)
def test_the_backward_pass_holds_at_most_64_mb_of_decoded_weight(format, k, n, layers):
    def loss(x, weights):
        return functools.reduce(matmul, weights, x).sum()

    inputs = jax.eval_shape(lambda: (jnp.zeros((BATCH, k), jnp.bfloat16), [weight(k, n, format)] * layers))
    compiled = jax.jit(jax.grad(loss)).lower(*on_one_h100(inputs)).compile()
    assert 2**20 < compiled.memory_analysis().temp_size_in_bytes <= 64e6


def test_with_many_rows_the_backward_pass_holds_one_decoded_weight_at_a_time():
    def loss(x, weights):
        return functools.reduce(matmul, weights, x).sum()

    inputs = jax.eval_shape(lambda: (jnp.zeros((2048, 4096), jnp.bfloat16), [weight(4096, 4096)] * 6))
    compiled = jax.jit(jax.grad(loss)).lower(*on_one_h100(inputs)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 3 * 2 * 4096**2 and " while(" not in compiled.as_text()


@pytest.mark.parametrize("method", ["absmax", "search"])
def test_quantizing_takes_at_most_three_times_the_dense_matrix(method):
    dense = on_one_h100(jax.ShapeDtypeStruct((4096, 24576), jnp.bfloat16))
    compiled = jax.jit(functools.partial(jax_nvfp4.quantize, method=method)).lower(dense).compile()
    size = 2 * math.prod(dense.shape)
    assert size + bytes_beyond_the_arguments(compiled) <= 3 * size
