"""What `matmul` can do before and after the product, `chain`, and `log_softmax`."""

import functools

import experts_oracle
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import activations, bits, random_weight, relative_error

import jax_nvfp4
from jax_nvfp4 import matmul


def swiglu(gate, up):
    return gate * (0.5 + 0.5 * np.tanh(gate / 2)) * up


@pytest.mark.parametrize(
    ("format", "dtype", "k", "n"),
    [
        ("nvfp4", "float32", 4096, 1100),
        ("nvfp4", "float16", 2112, 130),
        ("nvfp4", "bfloat16", 592, 20_000),
        ("Q4_K", "float16", 512, 70),
        ("bf16", "float32", 9001, 70),
        ("f16", "bfloat16", 37, 300),
    ],
)
def test_norm(format, dtype, k, n, implementation):
    w, dense = random_weight(format, k, n)
    x, gain = 30 * activations((70, k), dtype), activations(k, "bfloat16", 2)
    x[1] = 0
    run = functools.partial(matmul, w=w, norm=gain, eps=0.5, out_dtype="f4", implementation=implementation)
    whole = np.asarray(run(x))
    normalized = oracle.rms_norm(x, gain, 0.5).astype("f2" if dtype == "float16" else "bfloat16").astype("f8")
    assert relative_error(whole, normalized @ dense) <= max(2e-4, oracle.tolerance(format, dtype))
    for count in (1, 3, 8) if implementation == "cuda" else ():
        np.testing.assert_array_equal(bits(run(x[2 : 2 + count])), bits(whole[2 : 2 + count]))


def test_norm_takes_in_a_pre_quant_scale(implementation):
    rng = np.random.default_rng(0)
    codes, scales = oracle.random_nvfp4(rng, 40, 64)
    smoothing, gain, x = rng.uniform(0.5, 2, 64).astype("f4"), activations(64), activations((3, 64))
    w = jax_nvfp4.from_nvfp4(codes, scales, 1.0, pre_quant_scale=smoothing)
    want = oracle.rms_norm(x, gain) * smoothing @ oracle.nvfp4_values(codes, scales).T
    assert relative_error(matmul(x, w, norm=gain, out_dtype="f4", implementation=implementation), want) <= 4e-3


@pytest.mark.parametrize("rows", [1, 20, 1100])
@pytest.mark.parametrize(
    ("n", "dtype", "out_dtype"),
    [(1538, "bfloat16", "float32"), (37, "float32", "bfloat16"), (200, "float16", "float16")],
)
def test_residual_and_swiglu(n, dtype, out_dtype, rows, implementation):
    (gate, gate_dense), (up, up_dense) = (random_weight("nvfp4", 1040, n, seed) for seed in (0, 1))
    x, residual = activations((rows, 1040), dtype) / 8, activations((rows, n), out_dtype, 2)
    wide = np.asarray(matmul(x, gate, out_dtype="f4", implementation=implementation))
    added = matmul(x, gate, residual=residual, implementation=implementation)
    want = (wide + residual.astype("f4")).astype(out_dtype)
    assert added.dtype == out_dtype and relative_error(added, want.astype("f8")) <= (implementation == "xla") * 2e-4

    bias = activations(2 * n, "float32", 3)
    both = jax_nvfp4.interleave(gate, up)
    got = matmul(x, both, bias=bias, swiglu=True, out_dtype=out_dtype, implementation=implementation)
    want = swiglu(x.astype("f8") @ gate_dense + bias[0::2], x.astype("f8") @ up_dense + bias[1::2])
    assert relative_error(got, want) <= max(1e-4, float(jnp.finfo(out_dtype).eps) / 2)
    if implementation == "cuda":
        alone = matmul(x[-1:], both, bias=bias, swiglu=True, out_dtype=out_dtype)
        np.testing.assert_array_equal(bits(alone), bits(got[-1:]))


@pytest.mark.parametrize(
    ("format", "n", "dtype", "rows"),
    [
        ("bf16", 74, "float16", 20),
        *(
            pytest.param(*kind, rows, marks=pytest.mark.gpu)
            for kind in (("nvfp4", 1552, "bfloat16"), ("Q4_K", 202, "float32"), ("f32", 74, "float16"))
            for rows in (1, 20, 300)
        ),
    ],
)
def test_glus_and_addend(format, n, dtype, rows, implementation):
    w, dense = experts_oracle.random_weight(format, 512, n)
    x = (activations((rows, 512), "f8") * 4 / np.linalg.norm(dense[:, 0])).astype(dtype)
    bias, residual = activations(n, seed=2), activations((rows, n), dtype, 3)
    addends = {kind: 3 * activations((rows, n), kind, 4) for kind in oracle.DTYPES}

    @jax.jit
    def run(x, w, addends, residual):
        product = functools.partial(matmul, x, w, bias=bias, implementation=implementation)
        sums = {kind: product(addend=addend, out_dtype="f4") for kind, addend in addends.items()}
        added = functools.partial(product, addend=addends["float32"])
        gated = {glu: (added(glu=glu, out_dtype="f4"), added(glu=glu)) for glu in experts_oracle.GLUS}
        return product(out_dtype="f4"), sums, gated, added(residual=residual), added(swiglu=True)

    results = jax.device_get(run(x, w, addends, residual))
    plain, sums, gated, with_residual, with_swiglu = results
    assert relative_error(plain, x.astype("f8") @ dense + bias.astype("f8")) <= oracle.tolerance(format, dtype)
    for kind, got in sums.items():
        assert relative_error(got, plain.astype("f8") + addends[kind].astype("f8")) <= 1e-6
    total = sums["float32"].astype("f8")
    assert total[:, 0::2].max() > 7 and np.abs(total[:, 1::2]).max() > 7
    checked = [(got, experts_oracle.gated(glu, total)) for glu, both in gated.items() for got in both]
    for got, want in (*checked, (with_residual, total + residual.astype("f8"))):
        assert relative_error(got, want) <= 1e-4 + relative_error(want.astype(got.dtype), want)
    np.testing.assert_array_equal(bits(with_swiglu), bits(gated["silu"][1]))
    if implementation == "cuda":
        alone = run(x[-1:], w, {kind: addend[-1:] for kind, addend in addends.items()}, residual[-1:])
        for got, want in zip(jax.tree.leaves(alone), jax.tree.leaves(results), strict=True):
            np.testing.assert_array_equal(bits(got), bits(want[-1:]))


@pytest.mark.parametrize("glu", [None, "gelu"])
def test_the_derivatives_of_addend(glu, implementation):
    w, dense = experts_oracle.random_weight("f32", 8, 6)
    experts_oracle.assert_derivatives(
        functools.partial(matmul, w=w, glu=glu, implementation=implementation),
        lambda x, addend: experts_oracle.gated(glu, x @ dense + addend),
        {"x": activations((3, 8), "float32"), "addend": activations((3, 6), "float32", 2)},
        1e-4,
    )


@pytest.mark.parametrize("format", ["nvfp4", "Q6_K", "fp8"])
def test_interleave_keeps_each_value(format):
    weights = [random_weight(format, 256, 37, seed)[0] for seed in (0, 1)]
    dense = jax_nvfp4.dequantize(jax_nvfp4.interleave(*weights))
    for i, w in enumerate(weights):
        np.testing.assert_array_equal(dense[:, i::2], jax_nvfp4.dequantize(w))
    with pytest.raises(ValueError, match=r"up has shape \(256, 5\) but gate has \(256, 37\)"):
        jax_nvfp4.interleave(weights[0], random_weight(format, 256, 5)[0])


@pytest.mark.parametrize(
    ("n", "options", "message"),
    [
        (6, {"norm": np.ones(31, "f4")}, r"norm has shape \(31,\); it must be \(32,\)"),
        (6, {"eps": 0}, "eps is 0; it must be positive"),
        (6, {"residual": np.ones(6, "f4")}, r"residual has shape \(6,\); it must be \(2, 6\)"),
        (6, {"residual": np.ones((2, 6), "f4"), "out_dtype": "f2"}, "residual is float32; it must be float16"),
        (6, {"residual": np.ones((2, 3), "f4"), "swiglu": True}, "a GLU and residual"),
        (5, {"swiglu": True}, "the weight has 5"),
        (6, {"glu": "relu"}, "glu is 'relu'; it must be 'silu', 'gelu' or 'clamped_silu'"),
        (6, {"glu": "gelu", "swiglu": True}, "glu is 'gelu', but swiglu=True means glu='silu'"),
        (6, {"glu": "gelu", "addend": np.ones((2, 3), "f4")}, r"addend has shape \(2, 3\); it must be \(2, 6\)"),
        (6, {"addend": np.ones((2, 6), "i4")}, "addend is int32"),
    ],
)
def test_mistakes_fail_at_trace_time(n, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(functools.partial(matmul, **options), activations((2, 32)), oracle.ones(n, 32))


def layer(x, cache, weights):
    """A decoder layer for one sequence, which starts at position 0."""
    qkv, out, gate_up, down, gain = weights
    positions = jnp.arange(len(x))
    q, cache = jax_nvfp4.fused_qkv(x, qkv, cache, positions, norm=gain, q_norm=gain[:64])
    y = jax_nvfp4.paged_attention(q.reshape(1, *q.shape), cache, jnp.arange(20)[None], positions[None])
    x = matmul(y.reshape(len(x), -1), out, residual=x)
    hidden = matmul(x, gate_up, norm=gain, swiglu=True, out_dtype=jnp.bfloat16)
    return matmul(hidden, down, residual=x), cache


def layer_inputs(rows):
    weights = [random_weight("nvfp4", k, n)[0] for k, n in ((1024, 768), (512, 1024), (1024, 4096), (2048, 1024))]
    cache = jax_nvfp4.PagedKVCache.create(20, 16, 2, 64)
    return activations((rows, 1024), "float32"), cache, (*weights, activations(1024, seed=2) / 8)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 12, 300])
def test_a_chain_changes_no_result(rows):
    arguments = layer_inputs(rows)
    want = jax.tree.leaves(jax.jit(layer)(*arguments))
    chained = jax.jit(jax_nvfp4.chain(layer))
    for _ in range(20):  # a race would not show every time
        for got, expected in zip(jax.tree.leaves(chained(*arguments)), want, strict=True):
            np.testing.assert_array_equal(bits(got), bits(expected))


def test_a_chain_ends_before_an_operand_that_is_fetched_early():
    w, dense = random_weight("nvfp4", 32, 32)
    x = activations(32, "float32")
    biased = jax_nvfp4.chain(lambda x, w: matmul(x, w, bias=matmul(x, w)))
    assert oracle.cuda_calls(biased, x, w) == ["matmul"] * 2
    assert relative_error(jax.vmap(biased, (0, None))(x[None], w)[0], 2 * x.astype("f8") @ dense) <= 5e-5


def test_a_chain_keeps_a_cache_that_is_read_after_its_update():
    x, cache, (qkv, *_) = layer_inputs(1)

    @jax.jit
    @jax_nvfp4.chain
    def stale(x, cache):
        q, updated = jax_nvfp4.fused_qkv(x, qkv, cache, jnp.zeros(1, "i4"))
        zeros = jnp.zeros((1, 1), "i4")
        return [jax_nvfp4.paged_attention(q.reshape(1, *q.shape), one, zeros, zeros) for one in (cache, updated)]

    old, new = stale(x, cache)
    assert not old.any() and new.any()


@pytest.mark.parametrize("length", [1, 37, 1025, 151_937])
def test_log_softmax(length, implementation):
    x = 10 * activations((9, length), "float32") + np.linspace(-300, 300, 9, dtype="f4")[:, None]
    x[0, 1:] = -np.inf
    x[1, -1] = np.nan
    got = np.asarray(jax_nvfp4.log_softmax(x, implementation=implementation))
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(got, x - np.logaddexp.reduce(x.astype("f8"), axis=-1, keepdims=True), atol=1e-4)
    if implementation == "cuda":
        np.testing.assert_array_equal(bits(jax_nvfp4.log_softmax(x[5])), bits(got[5]))
        among_many = jax_nvfp4.log_softmax(np.tile(x[2:], (20, 1)))  # too many for a cluster each
        np.testing.assert_array_equal(bits(among_many[-7:]), bits(got[2:]))
