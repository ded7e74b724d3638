"""Weights and caches split over several CPU devices, and over one GPU."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding
from oracle import activations, bits, random_weight, relative_error
from two_processes import run_in_two_processes

import jax_nvfp4
import tensor_parallel
from jax_nvfp4 import PagedKVCache, chain, matmul, shard
from jax_nvfp4._base.meshes import PARTIAL_SHARD_MAP_GATHERS

COLUMNS, ROWS, HEADS = P(None, "tp"), P("tp", None), P(None, None, "tp")


def make_mesh(dp, tp, kind=AxisType.Explicit, platform="cpu"):
    devices = np.array(jax.devices(platform)[: dp * tp]).reshape(dp, tp)
    return Mesh(devices, ("dp", "tp"), axis_types=(kind, kind))


@pytest.fixture
def mesh():
    return make_mesh(2, 2)


def on(mesh, value, spec=None):
    place = shard if isinstance(value, jax_nvfp4.QuantizedWeight) else jax.device_put
    return place(value, NamedSharding(mesh, spec or P()))


def specs(tree):
    return jax.tree.map(lambda leaf: leaf.sharding.spec, tree)


def run(function, *arguments):
    """The result, and the program's collectives as "all-reduce f32"."""
    compiled = jax.jit(function).lower(*arguments).compile()
    found = re.findall(r"= \(?(\w+)\[.* (all-[a-z-]+|reduce-scatter|collective-permute)\(", compiled.as_text())
    return compiled(*arguments), [f"{name} {dtype}" for dtype, name in found]


def refused_where_jax_would_gather():
    if PARTIAL_SHARD_MAP_GATHERS:
        return pytest.raises(ValueError, match="Use one shard_map over the whole mesh")
    return contextlib.nullcontext()


@functools.cache
def smoothed_weight(k=160, n=76):
    rng = np.random.default_rng(0)
    codes, scales = oracle.random_nvfp4(rng, n, k)
    scale, factors = rng.uniform(1e-4, 3e-4, n).astype("f4"), rng.uniform(0.5, 2, k).astype("f4")
    dense = oracle.nvfp4_values(codes, scales).T * scale * factors[:, None]
    return jax_nvfp4.from_nvfp4(codes, scales, scale, pre_quant_scale=factors), dense


@pytest.mark.parametrize(
    ("format", "k"), [("nvfp4", 288), ("MXFP4", 64), ("Q5_1", 320), ("Q8_0", 64), ("Q6_K", 512), ("fp8", 74)]
)
def test_placing_changes_no_value(format, k, mesh):
    w, dense = random_weight(format, k, 74)
    placed = on(mesh, w, P("dp", "tp"))
    got = jax_nvfp4.dequantize(placed)
    assert placed.shape == (k, 74) and got.sharding.spec == P("dp", "tp")
    np.testing.assert_allclose(got, dense, rtol=1e-6, atol=1e-6 * (format == "Q5_1"))


def test_a_placed_weight_can_be_read_back_and_placed_again(mesh):
    codes, scales = oracle.random_nvfp4(np.random.default_rng(0), 74, 96)
    w = jax_nvfp4.from_nvfp4(codes, scales, 0.5)
    elsewhere = on(make_mesh(1, 2), w, ROWS)
    with jax.set_mesh(mesh):
        placed = shard(elsewhere, P("dp", "tp"))
    for copy in (placed, jax.device_get(placed)):
        for got, want in zip(jax_nvfp4.to_nvfp4(copy), (codes, scales, np.float32(0.5)), strict=True):
            np.testing.assert_array_equal(bits(got), bits(want))
    np.testing.assert_array_equal(
        jax_nvfp4.dequantize(jax.device_get(placed)), oracle.nvfp4_values(codes, scales).T / 2
    )
    with pytest.raises(ValueError, match=r"padded for a split of \(K, N\) over \(2, 2\) devices.*place it again"):
        matmul(activations(96), jax.device_get(placed))
    with pytest.raises(ValueError, match="join the weights first"):
        jax_nvfp4.concatenate([placed, placed])


def test_a_split_that_cuts_a_block_names_the_sizes_that_work():
    message = "K is 1856, and a split over 8 devices cuts a block of 16 inputs; split it over 1, 2, 4, 29, 58 or 116 "
    with pytest.raises(ValueError, match=message + "devices, or make it a multiple of 128, such as 1792 or 1920"):
        on(make_mesh(1, 8), oracle.ones(8, 1856), ROWS)
    mesh = make_mesh(1, 4)
    with jax.set_mesh(mesh):
        ones = jax.jit(matmul)(np.ones(1856, "f4"), on(mesh, oracle.ones(8, 1856), ROWS))
    np.testing.assert_array_equal(ones, np.full(8, 1856))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w, at: shard(w, at(P(None, ("dp", "tp")))), "N is 6, .* 4 devices is not even; split it over 1, 2, 3"),
        (lambda w, at: shard(w, at(HEADS)), r"an entry for each axis of \(256, 6\)"),
        (lambda w, at: shard(w, COLUMNS), "no mesh is set"),
        (lambda w, at: shard(w, "tp"), "sharding is a str; it must be a NamedSharding"),
        (lambda w, at: shard(np.ones((2, 2)), at(ROWS)), "w is a ndarray, not a QuantizedWeight"),
        (lambda w, at: shard(w, at(COLUMNS), sections=(2, 2)), "add up to the weight's 6 outputs"),
        (lambda w, at: shard(w, at(COLUMNS), sections=(3, 3)), "a section's width is 3"),
        (lambda w, at: matmul(np.ones(256, "f4"), shard(w, at(COLUMNS)), swiglu=True), "parts a pair.*must divide 3"),
        (lambda w, at: matmul(np.ones(30, "f4"), shard(w, at(ROWS))), "x has 30 features but the weight takes 256"),
        (lambda w, at: PagedKVCache.create(2, 16, 3, 64, sharding=at(HEADS)), "kv_heads is 3, and a split over 2"),
    ],
)
def test_mistakes(mistake, message, mesh):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(oracle.ones(6), functools.partial(NamedSharding, mesh))


def test_splitting_padded_leaves_by_hand_raises(mesh):
    w = jax.tree.map(lambda leaf: on(mesh, leaf, P("tp") if leaf.ndim else P()), oracle.ones(100))
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"place it with jax_nvfp4\.shard"):
        jax.eval_shape(matmul, activations(256), w)


@pytest.mark.parametrize(("spec", "collectives"), [(P(), []), (COLUMNS, []), (ROWS, ["all-reduce f32"])])
@pytest.mark.parametrize("swiglu", [False, True])
def test_matmul_on_an_explicit_mesh(spec, collectives, swiglu, mesh):
    w, dense = smoothed_weight()
    x, gain, bias, residual = activations((4, 160)), activations(160), activations(76), activations((4, 76), "f4")
    if swiglu:
        keywords, total = {"norm": gain, "addend": residual}, oracle.rms_norm(x, gain) @ dense + bias + residual
        want = total[:, 0::2] * (0.5 + 0.5 * np.tanh(total[:, 0::2] / 2)) * total[:, 1::2]
    else:
        keywords, want = {"residual": residual}, x.astype("f8") @ dense + bias + residual
    function = functools.partial(matmul, bias=bias, swiglu=swiglu, **keywords)
    arguments = on(mesh, x, P("dp")), on(mesh, w, spec)
    with jax.set_mesh(mesh):
        got, found = run(function, *arguments)
    assert relative_error(got, want) <= (1e-2 if swiglu else 5e-5) and found == collectives
    assert jax.typeof(got).sharding.spec == P("dp", "tp" if spec == COLUMNS else None)


def test_operands_bring_their_mesh(mesh):
    w, dense = smoothed_weight()
    x, placed = activations((4, 160), "f4"), on(mesh, w, P("dp", "tp"))
    for function in (matmul, jax.jit(matmul)):
        assert relative_error(function(x, placed), x @ dense) <= 5e-5


def test_transforms_on_an_explicit_mesh(mesh):
    (first, a), (second, b) = (random_weight("nvfp4", 96, 96, seed) for seed in (0, 1))
    stack = jax.tree.map(lambda *leaves: np.stack(leaves), first, second)
    x = activations((4, 96), "f4")

    @jax.jit
    def transformed(x, stack):
        def scanned(x):
            return jax.lax.scan(lambda x, w: (x @ w, None), x, stack)[0]

        return jax.vmap(scanned)(x), jax.vjp(scanned, x)[1](x)[0], jax.vmap(matmul, (None, 0))(x, stack)

    with jax.set_mesh(mesh):
        results = transformed(on(mesh, x, P("dp")), shard(stack, P(None, "tp", None)))
    for got, want in zip(results, (x @ a @ b, x @ (a @ b).T, np.stack([x @ a, x @ b])), strict=True):
        assert relative_error(got, want) <= 1e-4


@pytest.mark.parametrize("names", [("dp",), ("dp", "tp")])
def test_vmap_over_a_split_axis_keeps_it_split_and_chained(names):
    mesh = jax.make_mesh((2,) * len(names), names, (AxisType.Explicit,) * len(names), devices=jax.devices("cpu"))
    (up, a), (down, b) = random_weight("nvfp4", 80, 96), random_weight("nvfp4", 96, 37)
    x, tp = activations((4, 80), "f4"), names[1:] or None
    arguments = on(mesh, x, P("dp")), on(mesh, up, P(None, tp)), on(mesh, down, P(tp, None))
    mapped = jax.vmap(chain(lambda x, up, down: x @ up @ down), (0, None, None))
    with jax.set_mesh(mesh):
        got, collectives = run(mapped, *arguments)
        gradient = jax.jit(jax.grad(lambda *arguments: mapped(*arguments).sum()))(*arguments)
        assert relative_error(got, x @ a @ b) <= 1e-4
        assert collectives == ["all-reduce f32"] * bool(tp) or (tp and PARTIAL_SHARD_MAP_GATHERS)
        assert "all-gather u32" not in collectives
        assert relative_error(gradient, np.ones((4, 37)) @ (a @ b).T) <= 1e-4
        assert oracle.cuda_calls(mapped, *arguments) == ["chain"]


@pytest.mark.parametrize("inner_shard_map", [False, True])
def test_vmap_over_split_experts_gathers_nothing(inner_shard_map, mesh):
    weights, dense = zip(*(random_weight("nvfp4", 96, 96, seed) for seed in (0, 1)), strict=True)
    stack, x = jax.tree.map(lambda *leaves: np.stack(leaves), *weights), activations((4, 96), "f4")
    expert = functools.partial(matmul, x)
    if inner_shard_map:
        expert = jax.shard_map(expert, in_specs=(specs(on(mesh, weights[0], COLUMNS)),), out_specs=COLUMNS)
    with jax.set_mesh(mesh), refused_where_jax_would_gather():
        got, collectives = run(jax.vmap(expert), shard(stack, P("dp", None, "tp")))
        assert relative_error(got, x @ np.stack(dense)) <= 5e-5 and not collectives


def test_fresh_weights_are_placed_under_jit(mesh):
    dense = activations((96, 74))
    with jax.set_mesh(mesh):
        placed = jax.jit(lambda dense: shard(jax_nvfp4.quantize(dense, "bf16"), COLUMNS))(dense)
        np.testing.assert_array_equal(jax_nvfp4.dequantize(placed), dense.astype("f4"))
    assert placed._packed.addressable_shards[0].data.shape[0] == 1


def mlp(x, up, down, axis=None):
    out = matmul(matmul(x, up), down, out_dtype=jnp.float32)
    return jax.lax.psum(out, axis) if axis else out


def test_inside_shard_map():
    mesh = make_mesh(2, 2, AxisType.Auto)
    (up, a), (down, b) = random_weight("nvfp4", 80, 96), random_weight("nvfp4", 96, 37)
    x = activations((4, 80), "f4")
    arguments = on(mesh, x, P("dp")), on(mesh, up, COLUMNS), on(mesh, down, ROWS)
    mapped = functools.partial(jax.shard_map, mesh=mesh, in_specs=specs(arguments), out_specs=P("dp"))
    function = mapped(chain(functools.partial(mlp, axis="tp")))
    got, collectives = run(function, *arguments)
    assert relative_error(got, x @ a @ b) <= 1e-4 and collectives == ["all-reduce f32"]
    gradient = jax.jit(jax.grad(lambda *arguments: function(*arguments).sum()))(*arguments)
    assert relative_error(gradient, np.ones((4, 37)) @ (a @ b).T) <= 1e-4

    with pytest.raises(ValueError, match="out_specs"):  # the psum is missing
        jax.eval_shape(mapped(mlp), *arguments)
    with pytest.raises(ValueError, match="so bias would apply to a part of the sum"):
        jax.eval_shape(mapped(lambda x, up, down: matmul(x @ up, down, bias=np.ones(37, "f4"))), *arguments)
    assert oracle.cuda_calls(function, *arguments) == ["chain"]


def test_shard_map_over_some_axes_of_an_explicit_mesh(mesh):
    (up, a), (down, b) = random_weight("nvfp4", 80, 96), random_weight("nvfp4", 96, 37)
    x = activations((4, 80), "f4")
    arguments = on(mesh, x, P("dp")), on(mesh, up, COLUMNS), on(mesh, down, ROWS)
    mapped = jax.shard_map(chain(mlp), in_specs=(P("dp"), P(), P()), out_specs=P("dp"), axis_names={"dp"})
    with jax.set_mesh(mesh), refused_where_jax_would_gather():
        got, found = run(mapped, *arguments)
        gradient = jax.jit(jax.grad(lambda *arguments: mapped(*arguments).sum()))(*arguments)
        assert relative_error(got, x @ a @ b) <= 1e-4 and found == ["all-reduce f32"]
        assert relative_error(gradient, np.ones((4, 37)) @ (a @ b).T) <= 1e-4
        assert oracle.cuda_calls(mapped, *arguments) == ["chain"]


def test_an_automatic_mesh_never_gathers_a_weight():
    mesh = make_mesh(1, 2, AxisType.Auto)
    w, x = oracle.ones(128), activations(256)
    placed = on(mesh, w, COLUMNS)
    by_hand = jax.tree.map(lambda leaf: NamedSharding(mesh, P("tp") if leaf.ndim else P()), w)
    for attempt in (
        lambda: matmul(x, placed),
        lambda: jax.jit(matmul)(x, placed),
        lambda: jax.jit(jax_nvfp4.embed)(placed, 3),
        lambda: jax.jit(matmul, in_shardings=(None, by_hand))(x, w),
    ):
        with pytest.raises(ValueError, match=r"XLA would gather the weight.*inside jax\.shard_map"):
            attempt()


@pytest.mark.parametrize("spec", [COLUMNS, ROWS])
def test_embed_and_log_softmax(spec, mesh):
    w, dense = smoothed_weight()
    ids = np.array([[0, 37], [38, 75], [-1, 76], [5, 70]], "i4")

    def tied(w, ids):
        rows = jax_nvfp4.embed(w, ids, dtype=jnp.float32)
        return rows, jax_nvfp4.log_softmax(rows @ w)

    arguments = on(mesh, w, spec), on(mesh, ids, P("dp"))
    with jax.set_mesh(mesh):
        (rows, logprobs), collectives = run(tied, *arguments)
    want = np.where(((ids >= 0) & (ids < 76))[..., None], dense.T[ids % 76], np.nan)
    np.testing.assert_allclose(rows, want, rtol=1e-6)
    logits = np.delete(want, 2, axis=0) @ dense
    assert (
        relative_error(np.delete(logprobs, 2, axis=0), logits - np.logaddexp.reduce(logits, -1, keepdims=True)) < 1e-4
    )
    assert all(name.endswith("f32") for name in collectives)


def test_gemv(mesh):
    rng = np.random.default_rng(0)
    (a, a_scales), (b, b_scales) = oracle.random_nvfp4(rng, 2 * 200, 32), oracle.random_nvfp4(rng, 2, 32)
    want = np.einsum(
        "lmk,lk->lm", oracle.nvfp4_values(a, a_scales).reshape(2, 200, 32), oracle.nvfp4_values(b, b_scales)
    )
    a, a_scales = a.reshape(2, 200, 16), a_scales.reshape(2, 200, 2)
    gemv = functools.partial(jax_nvfp4.nvfp4_gemv, scale=np.array([1.0, 2.0]), out_dtype=jnp.float32)
    with jax.set_mesh(mesh):
        a = on(mesh, a, P("dp", "tp"))
        got, collectives = run(gemv, a, on(mesh, a_scales, P("dp", "tp")), b, b_scales)
        with pytest.raises(ValueError, match="cuts the swizzled scales' tiles; M must be a multiple of 256"):
            gemv(a, oracle.swizzle(a_scales), b, oracle.swizzle(b_scales[:, None]), swizzled=True)
    assert relative_error(got, want * [[1], [2]]) <= 1e-5 and not collectives


@functools.cache
def attention_case():
    """Five tokens, with four Q heads and two KV heads; the float64 keys and output."""
    (qkv, a), (out, b) = random_weight("nvfp4", 80, 512), random_weight("nvfp4", 256, 80)
    x, bias = activations((1, 5, 80), "f4"), activations(512, "f4")
    q, k, v = (part.reshape(5, -1, 64) for part in np.split(x[0] @ a + bias, [256, 384], axis=-1))
    scores = np.einsum("shd,thd->hst", q, k.repeat(2, axis=1)) / 8 + np.triu(np.full((5, 5), -np.inf), 1)
    weights = np.exp(scores - np.logaddexp.reduce(scores, axis=-1, keepdims=True))
    return (x, qkv, bias, out), (k, np.einsum("hst,thd->shd", weights, v.repeat(2, axis=1)).reshape(1, 5, 256) @ b)


@chain
def attention(x, qkv, bias, out, cache):
    positions = jnp.arange(5)[None]
    q, cache = jax_nvfp4.fused_qkv(x, qkv, cache, positions, bias=bias)
    y = jax_nvfp4.paged_attention(q, cache, jnp.zeros((1, 1), "i4"), positions)
    return matmul(y.reshape(1, 5, -1), out), cache


def attention_inputs(mesh):
    (x, qkv, bias, out), _ = attention_case()
    qkv = shard(qkv, NamedSharding(mesh, COLUMNS), sections=(256, 128, 128))
    cache = PagedKVCache.create(2, 16, 2, 64, jnp.float16, sharding=NamedSharding(mesh, HEADS))
    return x, qkv, on(mesh, bias), on(mesh, out, ROWS), cache


@pytest.mark.parametrize("layout", [(2, 2, "cpu"), pytest.param((1, 1, "gpu"), marks=pytest.mark.gpu)], ids=str)
def test_attention_is_split_by_kv_head(layout):
    mesh = make_mesh(*layout[:2], platform=layout[2])
    arguments, (keys, want) = attention_inputs(mesh), attention_case()[1]
    with jax.set_mesh(mesh):
        (got, cache), collectives = run(attention, *arguments)
        assert relative_error(got, want) <= 1e-2 and relative_error(np.asarray(cache.k)[0, :5], keys) <= 1e-3
        assert mesh.size == 1 or (collectives == ["all-reduce f32"] and cache.k.sharding.spec[2] == "tp")
        assert oracle.cuda_calls(attention, *arguments) == ["chain"]


def test_addend_sinks_and_gate_are_split_with_their_heads(mesh):
    """A query that sees only itself gives its value, times its share beside the sink."""
    x, qkv, bias, _, cache = attention_inputs(mesh)
    addend, sinks, zeros = (
        activations((1, 1, 512), "f4", 2),
        np.array([0.5, -np.inf, 2, -1], "f4"),
        np.zeros((1, 1), "i4"),
    )

    gate, gain = activations((1, 1, 4, 64), "f4", 3), activations(64, "f4", 4)

    def attend(qkv, bias, cache, addend):  # XLA 0.12 would move a constant addend between devices
        q, cache = jax_nvfp4.fused_qkv(x[:, :1], qkv, cache, zeros, bias=bias, addend=addend, v_norm=gain)
        return jax_nvfp4.paged_attention(q, cache, zeros, zeros, sinks=sinks, softmax_scale=0.01, gate=gate)

    with jax.set_mesh(mesh):
        got, collectives = run(attend, qkv, bias, cache, on(mesh, addend))
    total = x[0, 0] @ random_weight("nvfp4", 80, 512)[1] + np.asarray(bias) + addend
    q, k, v = np.split(total.reshape(8, 64), [4, 6])
    share = 1 / (1 + np.exp(sinks - 0.01 * (q * k.repeat(2, axis=0)).sum(axis=1)))
    want = share[:, None] * oracle.rms_norm(v, gain).repeat(2, axis=0) / (1 + np.exp(-gate[0, 0]))
    assert relative_error(np.asarray(got)[0, 0], want) <= 6e-3 and not collectives


def test_attention_inside_shard_map():
    mesh = make_mesh(1, 2, AxisType.Auto)
    x, qkv, bias, out, cache = attention_inputs(mesh)

    def on_shards(qkv, biases, out, cache):
        return jax.lax.psum(attention(x, qkv, jnp.concatenate(biases), out, cache)[0], "tp")

    def attempt(qkv):
        arguments = qkv, [on(mesh, part, P("tp")) for part in np.split(np.asarray(bias), [256, 384])], out, cache
        return jax.jit(jax.shard_map(on_shards, mesh=mesh, in_specs=specs(arguments), out_specs=P()))(*arguments)

    assert relative_error(attempt(qkv), attention_case()[1][1]) <= 1e-2
    with pytest.raises(ValueError, match=r"one shard of a joined weight.*sections="):
        attempt(on(mesh, attention_case()[0][1], COLUMNS))


def test_attention_refuses_other_splits(mesh):
    x, qkv, bias, out, _ = attention_inputs(mesh)
    joined = on(mesh, attention_case()[0][1], COLUMNS)
    with jax.set_mesh(mesh):
        for weights, spec, message in (
            (joined, HEADS, "sections="),
            (qkv, P(), "each split by outputs as the cache is by heads"),
            (qkv, P("dp", None, "tp"), "by KV head only"),
        ):
            with pytest.raises(ValueError, match=message):
                jax.eval_shape(attention, x, weights, bias, out, PagedKVCache.create(2, 16, 2, 64, sharding=spec))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_a_mesh_of_one_gpu_keeps_the_bits(kind):
    mesh = make_mesh(1, 1, kind, "gpu")
    (up, a), (down, b) = random_weight("nvfp4", 80, 96), random_weight("nvfp4", 96, 37)
    x = activations((4, 80), "f4")
    arguments = on(mesh, x, P("dp")), on(mesh, up, COLUMNS), on(mesh, down, ROWS)
    function = chain(functools.partial(mlp, axis="tp" if kind == AxisType.Auto else None))
    if kind == AxisType.Auto:
        function = jax.shard_map(function, in_specs=specs(arguments), out_specs=P("dp"))
    want = np.asarray(jax.jit(mlp)(x, up, down))
    with jax.set_mesh(mesh):
        got = jax.jit(function)(*arguments)
        gradient = jax.jit(jax.grad(lambda *arguments: function(*arguments).sum()))(*arguments)
    np.testing.assert_array_equal(bits(got), bits(want))
    assert relative_error(gradient, np.ones((4, 37)) @ (a @ b).T) <= 1e-4


def test_the_example():
    assert tensor_parallel.main(jax.devices("cpu")[:4], features=64, hidden=192) <= 1e-2


def test_two_processes():
    outputs = run_in_two_processes("one_of_two_processes.py")
    assert all(float(re.search(rb"error (\S+)", output)[1]) <= 1e-4 for output in outputs)
