"""Derivatives, `vmap`, `scan`, `checkpoint` and export."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import activations, bits, random_weight, relative_error

import jax_nvfp4
from jax_nvfp4 import chain, matmul
from jax_nvfp4._ops import backward

K, N = 144, 70
UNCHECKED = [
    jax.export.DisabledSafetyCheck.custom_call(f"jax_nvfp4_{name}")
    for name in ("matmul", "fused_qkv", "paged_attention", "chain")
]


def smoothed_weight():
    rng = np.random.default_rng(0)
    codes, scales = oracle.random_nvfp4(rng, N, K)
    scale, factors = rng.uniform(1e-4, 3e-4, N).astype("f4"), rng.uniform(0.5, 2, K).astype("f4")
    dense = oracle.nvfp4_values(codes, scales).T * scale * factors[:, None]
    return jax_nvfp4.from_nvfp4(codes, scales, scale, pre_quant_scale=factors), dense


def stack_of(count, k, n):
    weights, dense = zip(*(random_weight("nvfp4", k, n, seed) for seed in range(count)), strict=True)
    return jax.tree.map(lambda *leaves: np.stack(leaves), *weights), np.stack(dense)


def like(arrays, seed):
    return {name: activations(a.shape, a.dtype, seed + i) for i, (name, a) in enumerate(arrays.items())}


def in_float64(dense, swiglu, x, norm=None, bias=0, residual=0):
    total = (x if norm is None else oracle.rms_norm(x, norm)) @ dense + bias + residual
    return total[..., 0::2] * (0.5 + 0.5 * np.tanh(total[..., 0::2] / 2)) * total[..., 1::2] if swiglu else total


def difference(function, point, step, size=1e-5):
    """A float64 function's derivative along a step, which may leave out some of its arguments."""

    def at(t):
        return function(**{name: a.astype("f8") + t * np.float64(step.get(name, 0)) for name, a in point.items()})

    return (at(size) - at(-size)) / (2 * size)


@pytest.mark.parametrize(
    ("keywords", "dtype", "tolerance"),
    [
        ((), "bfloat16", 5e-3),
        (("bias", "residual"), "float32", 1e-4),
        (("norm", "residual"), "float32", 1e-4),
        (("norm", "bias", "swiglu"), "float16", 3e-3),
    ],
)
def test_jvp_and_vjp(keywords, dtype, tolerance, implementation):
    w, dense = smoothed_weight()
    shapes = {"x": (2, 3, K), "bias": N, "norm": K, "residual": (2, 3, N)}
    point = like({name: np.zeros(shapes[name], dtype) for name in shapes if name in ("x", *keywords)}, 0)
    step, swiglu = like(point, 10), "swiglu" in keywords
    exact = functools.partial(in_float64, dense, swiglu)

    def run(arrays, w):
        return matmul(w=w, **arrays, swiglu=swiglu, implementation=implementation)

    dy = activations(jax.eval_shape(run, point, w).shape, dtype, 20)

    @jax.jit  # one program, since XLA may give the reference's sum another order in each
    def derivatives(point, w):
        out, pull = jax.vjp(lambda arrays: run(arrays, w), point)
        return run(point, w), *jax.jvp(lambda arrays: run(arrays, w), [point], [step]), out, *pull(dy)

    plain, forward, tangent, reverse, gradients = jax.device_get(derivatives(point, w))
    np.testing.assert_array_equal(bits(forward), bits(plain))
    np.testing.assert_array_equal(bits(reverse), bits(plain))
    assert tangent.dtype == dtype and relative_error(tangent, difference(exact, point, step)) <= tolerance
    for name, gradient in gradients.items():
        steps = [activations(gradient.shape, "f8", seed) for seed in range(30, 46)]
        want = np.array([np.vdot(difference(exact, point, {name: one}), dy.astype("f8")) for one in steps])
        got = np.array([np.vdot(gradient.astype("f8"), one) for one in steps])
        assert gradient.dtype == dtype and relative_error(got, want) <= tolerance, name


@pytest.mark.parametrize(("format", "k", "n"), [("Q4_K", 768, 70), ("fp8", 37, 300), ("fp8_block", 200, 300)])
def test_the_backward_pass_adds_up_its_slabs(format, k, n, monkeypatch):
    monkeypatch.setattr(backward, "_SLAB_ELEMENTS", 4 * 64 * 128)
    w, dense = random_weight(format, k, n)
    dy = activations((3, n), "float32")
    transposed = jax.linear_transpose(lambda x: matmul(x, w), activations((3, k), "float32"))
    assert relative_error(transposed(dy)[0], dy @ dense.T) <= 5e-6


def test_second_derivatives_and_per_example_gradients():
    w, dense = random_weight("nvfp4", 32, 37)
    x = activations((3, 32), "float32")

    def loss(x):
        return (matmul(x, w) ** 3).sum() / 6

    gradients, *hessians = jax.jit(
        jax.vmap(lambda x: (jax.grad(loss)(x), jax.hessian(loss)(x), jax.jacrev(jax.grad(loss))(x)))
    )(x)
    assert relative_error(gradients, (x @ dense) ** 2 @ dense.T / 2) <= 1e-4
    for hessian in hessians:
        assert relative_error(hessian, np.einsum("in,bn,jn->bij", dense, x @ dense, dense)) <= 1e-4


def test_a_bias_alone_and_log_softmax(implementation):
    w, dense = random_weight("nvfp4", 32, 37)
    x, bias, picks = activations((3, 32), "float32"), activations(37, "float32"), activations((3, 37), "float32", 2)

    def loss(bias):
        logits = matmul(x, w, bias=bias, implementation=implementation)
        return (jax_nvfp4.log_softmax(logits, implementation=implementation) * picks).sum()

    logits = x @ dense + bias
    softmax = np.exp(logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True))
    want = (picks - softmax * picks.sum(axis=-1, keepdims=True)).sum(axis=0)
    assert relative_error(jax.jit(jax.grad(loss))(bias), want) <= 1e-4


USES = {
    "matmul": lambda w: matmul(jnp.ones(K), w),
    "norm": lambda w: matmul(jnp.ones(K), w, norm=jnp.ones(K)),
    "jit": lambda w: jax.jit(matmul)(jnp.ones(K), w),
    "scan": lambda w: jax.lax.map(lambda x: x @ w, jnp.ones((2, K))),
    "chain": chain(lambda w: matmul(jnp.ones(K), w, residual=jnp.ones(K) @ w)),
    "gradient": lambda w: jax.grad(lambda x: (x @ w).sum())(jnp.ones(K)),
    "dequantize": jax_nvfp4.dequantize,
    "embed": lambda w: jax_nvfp4.embed(w, [1]),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_differentiating_a_weight_raises(use):
    w, _ = smoothed_weight()

    def of_leaf(name, leaf):
        return use(dataclasses.replace(w, **{name: leaf})).sum()

    for attempt in (
        lambda: jax.grad(lambda w: use(w).sum(), allow_int=True)(w),
        lambda: jax.grad(functools.partial(of_leaf, "_scale"))(w._scale),
        lambda: jax.jvp(functools.partial(of_leaf, "_pre_quant_scale"), [w._pre_quant_scale], [w._pre_quant_scale]),
    ):
        with pytest.raises(TypeError, match=r"a quantized weight has no derivative.*stop_gradient"):
            jax.eval_shape(attempt)


@pytest.mark.parametrize("format", ["nvfp4", "bf16"])
def test_differentiating_through_quantize_raises_unless_it_is_stopped(format):
    def loss(dense, stop):
        return (dense[:, 0] @ jax_nvfp4.quantize(stop(dense), format)).sum()

    dense = jnp.ones((32, 5))
    with pytest.raises(TypeError, match="quantize: a quantized weight has no derivative"):
        jax.eval_shape(jax.grad(functools.partial(loss, stop=lambda dense: dense)), dense)
    assert jax.eval_shape(jax.grad(functools.partial(loss, stop=jax.lax.stop_gradient)), dense).shape == (32, 5)


def test_a_stack_under_scan_vmap_checkpoint_and_grad(implementation):
    stack, dense = stack_of(3, 80, 80)
    x, dy = activations((2, 80), "float32"), activations((2, 80), "float32", 2)
    layer = functools.partial(matmul, implementation=implementation)

    def scanned(x, stack):
        return jax.lax.scan(jax.checkpoint(lambda x, w: (layer(x, w), None)), x, stack)[0]

    @jax.jit
    def both(x, stack):
        deep, pull_deep = jax.vjp(lambda x: scanned(x, stack), x)
        wide, pull_wide = jax.vjp(lambda x: jax.vmap(layer, (None, 0))(x, stack).sum(axis=0), x)
        return deep, *pull_deep(dy), wide, *pull_wide(dy)

    product, total = dense[0] @ dense[1] @ dense[2], dense.sum(axis=0)
    for got, want in zip(both(x, stack), (x @ product, dy @ product.T, x @ total, dy @ total.T), strict=True):
        assert relative_error(got, want) <= 1e-4


def test_vmap_over_activations_is_one_call():
    w, _ = random_weight("nvfp4", 32, 37)
    assert oracle.cuda_calls(jax.vmap(jax.vmap(lambda x: x @ w, 1)), activations((2, 32, 5))) == ["matmul"]


def two_layers(x, w, implementation=None):
    hidden = matmul(x, w, implementation=implementation)[None]
    return matmul(hidden[0], w, residual=x, implementation=implementation)


def test_export_with_a_symbolic_batch(implementation):
    w, dense = random_weight("nvfp4", 80, 80)

    def function(x, w):
        out, pull = jax.vjp(lambda x: two_layers(x, w, implementation), x)
        return chain(two_layers)(x, w, implementation), *pull(out)

    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 80"), jnp.float32)
    exported = jax.export.export(jax.jit(function), disabled_checks=UNCHECKED)(x, w)
    matrix = dense @ dense + np.eye(80)
    for rows in (1, 70):
        x = activations((rows, 80), "float32")
        for got, want in zip(exported.call(x, w), (x @ matrix, x @ matrix @ matrix.T), strict=True):
            assert relative_error(got, want) <= 1e-4


def test_a_decode_step_exports_for_cuda_and_serializes():
    pytest.importorskip("jax_nvfp4._native", reason="this install is the reference alone")
    pytest.importorskip("flatbuffers", reason="jax.export serializes with it")

    @chain
    def step(x, w, cache, slots, table):
        q, cache = jax_nvfp4.fused_qkv(x, w, cache, slots)
        return jax_nvfp4.paged_attention(q, cache, table, slots), cache

    (b,) = jax.export.symbolic_shape("b")
    x, slots, table = map(jax.ShapeDtypeStruct, [(b, 1, 80), (b, 1), (b, 2)], ["f4", "i4", "i4"])
    arguments = x, oracle.ones(192, 80), jax_nvfp4.PagedKVCache.create(2, 16, 1, 64), slots, table
    exported = jax.export.export(jax.jit(step), platforms=["cuda"], disabled_checks=UNCHECKED)(*arguments)
    restored = jax.export.deserialize(exported.serialize())
    assert restored.in_tree == jax.tree.structure((arguments, {}))
    assert restored.mlir_module().count("@jax_nvfp4_chain") == 1


def test_a_chain_under_each_transform():
    w, dense = random_weight("nvfp4", 80, 80)
    x, matrix = activations((3, 80), "float32"), dense @ dense + np.eye(80)

    def chained(x):
        return chain(two_layers)(x, w)

    @jax.jit
    def transformed(x):
        return (
            jax.vmap(chained)(x),
            jax.lax.map(chained, x),
            jax.jvp(chained, [x], [x])[1],
            jax.vjp(jax.checkpoint(chained), x)[1](x)[0],
            jax.linear_transpose(chained, x)(x)[0],
        )

    for got, want in zip(transformed(x), [x @ matrix] * 3 + [x @ matrix.T] * 2, strict=True):
        assert relative_error(got, want) <= 1e-4
    assert oracle.cuda_calls(jax.vmap(chained), x) == ["chain"]


def test_a_chain_leaves_alone_what_a_transform_does_not_reach():
    w, dense = random_weight("nvfp4", 80, 80)
    x, fixed = activations((3, 80), "float32"), activations(80, "float32", 2)
    apart = chain(lambda x: (x @ w, fixed @ w, w))
    assert jax.eval_shape(jax.vmap(apart, out_axes=(0, None, None)), x)[1].shape == (80,)

    def loss(x):
        moving, still, same = apart(x)
        return (moving @ same).sum() + jax_nvfp4.quantize_vector(still)[2]  # neither may be differentiated

    assert relative_error(jax.jit(jax.grad(loss))(x), np.ones((3, 80)) @ (dense @ dense).T) <= 1e-4


def test_a_chain_keeps_effects_and_collectives():
    w, dense = random_weight("nvfp4", 80, 80)
    x, seen = activations((3, 80), "float32"), []

    @chain
    def function(x):
        jax.debug.callback(seen.append, x[0])
        return jax.lax.psum(x @ w @ w, "rows")

    total = jax.jit(jax.vmap(function, axis_name="rows", out_axes=None))(x)
    jax.effects_barrier()
    assert relative_error(total, x.sum(axis=0) @ dense @ dense) <= 1e-4
    np.testing.assert_array_equal(np.sort(seen), np.sort(x[:, 0]))


def test_a_chain_does_not_read_a_cache_in_the_call_that_overwrites_it():
    w, zeros = oracle.ones(192), np.zeros((1, 1), "i4")

    @chain
    def stale(x, cache):
        _, once = jax_nvfp4.fused_qkv(x, w, cache, zeros)
        q, twice = jax_nvfp4.fused_qkv(x, w, once, zeros + 1)
        return jax_nvfp4.paged_attention(q, once, zeros, zeros), twice

    calls = oracle.cuda_calls(stale, activations((1, 1, 256)), jax_nvfp4.PagedKVCache.create(2, 16, 1, 64))
    assert calls == ["fused_qkv", "fused_qkv", "paged_attention"]


@pytest.mark.parametrize("format", [*oracle.FORMATS, "smoothed"])
def test_jaxs_strictest_settings(format):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        w, dense = smoothed_weight() if format == "smoothed" else random_weight(format, 256, N)
        x = activations((2, 3, len(dense)), "f4")
        y, pull_back = jax.vjp(lambda x: matmul(x, w), x)
        gradient, columns = pull_back(y)[0], jax_nvfp4.embed(w, [5, 69], dtype=jnp.float32)
    assert relative_error(y, x @ dense) <= 5e-5 and relative_error(gradient, x @ dense @ dense.T) <= 1e-4
    assert relative_error(columns, dense.T[[5, 69]]) <= 1e-6
