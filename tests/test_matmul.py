"""The values that `matmul` gives, from both implementations."""

import functools
from pathlib import Path

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import DTYPES, FORMATS, activations, bits, ones, random_weight, relative_error

import jax_nvfp4


@pytest.fixture
def matmul(implementation):
    """With a float32 result unless another is asked for."""
    return functools.partial(jax_nvfp4.matmul, implementation=implementation, out_dtype=jnp.float32)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_matches_float64(matmul, format):
    k = oracle.round_k(format, 1201)
    w, dense = random_weight(format, k, 133)
    for dtype in DTYPES:
        x = activations((5, k), dtype)
        want = x.astype("f8") @ dense
        assert relative_error(matmul(x, w), want) <= oracle.tolerance(format, dtype)
        assert relative_error(matmul(x, w, out_dtype=None), want) <= 4e-3


@pytest.mark.parametrize(
    ("k", "n", "rows"),
    [
        (16, 1, 1),
        (576, 37, 3),
        (2112, 200, 9),
        (48, 4304, 17),
        (208, 66, 33),
        (144, 129, 130),
        (32, 248070, 2),
    ],
)
def test_any_shape(matmul, k, n, rows):
    w, dense = random_weight("nvfp4", k, n)
    for dtype in DTYPES[:2]:
        x = activations((rows, k), dtype)
        assert relative_error(matmul(x, w), x.astype("f8") @ dense) <= 5e-5


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(24))
def test_random_problems(seed):
    rng = np.random.default_rng(seed)
    format = "nvfp4" if seed % 3 == 0 else FORMATS[rng.integers(len(FORMATS))]
    n = int(2 ** rng.uniform(5, 15.5))
    k = oracle.round_k(format, int(2 ** rng.uniform(4, min(15, 25 - np.log2(n)))))
    w, dense = random_weight(format, k, n, seed)
    for rows in rng.integers(1, [9, 17, 33, 65, 200]):
        dtype = DTYPES[rng.integers(3)]
        x = activations((rows, k), dtype)
        got = jax_nvfp4.matmul(x, w, out_dtype=jnp.float32)
        assert relative_error(got, x.astype("f8") @ dense) <= oracle.tolerance(format, dtype), (
            k,
            n,
            rows,
            dtype,
        )


@pytest.mark.parametrize("k", [28672, 300_000])
def test_a_long_sum_keeps_its_accuracy(matmul, k):
    w, dense = random_weight("nvfp4", k, 16)
    x = activations((20, k))
    assert relative_error(matmul(x, w), x.astype("f8") @ dense) <= 5e-5


@pytest.mark.parametrize("format", ["nvfp4", "bf16"])
def test_a_sum_of_positive_terms_keeps_its_accuracy(matmul, format):
    """The tensor cores truncate, and here no truncation cancels another."""
    w = jax_nvfp4.quantize(np.abs(activations((32768, 16), seed=2)), format, method="absmax")
    x = np.abs(activations((2, 32768)))
    assert relative_error(matmul(x, w), x.astype("f8") @ np.asarray(jax_nvfp4.dequantize(w), "f8")) <= 5e-5


@pytest.mark.parametrize("lead", [(), (0,), (2, 0), (2, 3, 4), (70_000,)])
def test_any_leading_shape(matmul, lead):
    w, dense = random_weight("nvfp4", 48, 37)
    for dtype in ("bfloat16", "float32"):
        x = activations((*lead, 48), dtype)
        got = matmul(x, w)
        assert got.shape == (*lead, 37)
        np.testing.assert_allclose(got, x.astype("f8") @ dense, atol=2e-4)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_code_times_every_finite_scale_is_exact(matmul, dtype):
    scales = oracle.FINITE_E4M3[:, None].repeat(16, axis=1)
    nibbles = ((np.arange(256) + np.arange(256) // 16) % 16).astype("u1")  # each code at each place in a group
    codes = np.tile(nibbles[0::2] | nibbles[1::2] << 4, (len(scales), 1))
    got = matmul(np.eye(256, dtype=dtype), jax_nvfp4.from_nvfp4(codes, scales, 1.0))
    np.testing.assert_array_equal(got, oracle.nvfp4_values(codes, scales).T)


def test_every_finite_fp8_code_is_exact(matmul):
    codes = np.stack([np.roll(oracle.FINITE_E4M3, i) for i in range(18)])
    got = matmul(np.eye(254, dtype="bfloat16"), jax_nvfp4.from_fp8(codes, 1.0))
    np.testing.assert_array_equal(got, oracle.E4M3[codes].T)


@pytest.mark.usefixtures("optimized")  # without which XLA fuses the scale and the bias for some dtypes only
@pytest.mark.parametrize("n", [70, 37])
@pytest.mark.parametrize("bias_dtype", DTYPES)
def test_scale_and_bias_go_on_the_float32_sum_which_is_rounded_once(matmul, n, bias_dtype):
    rng = np.random.default_rng(0)
    codes, scales = oracle.random_nvfp4(rng, n, 576)
    scale = rng.uniform(-1e-3, 1e-3, n).astype("f4")
    w, bias = jax_nvfp4.from_nvfp4(codes, scales, scale), activations(n, bias_dtype)

    @jax.jit  # one program, since XLA may give the reference's sum another order in each
    def products(x, w, bias):
        return matmul(x, w, bias=bias), {dtype: matmul(x, w, bias=bias, out_dtype=dtype) for dtype in DTYPES[:2]}

    for rows in (3, 40):
        x = activations((rows, 576))
        wide, narrows = products(x, w, bias)
        want = x.astype("f8") @ oracle.nvfp4_values(codes, scales).T * scale + bias.astype("f8")
        assert relative_error(wide, want) <= 5e-5
        for dtype, narrow in narrows.items():
            np.testing.assert_array_equal(bits(narrow), bits(np.asarray(wide).astype(dtype)))


def test_pre_quant_scale_multiplies_the_activations_without_rounding_them(matmul):
    rng = np.random.default_rng(0)
    codes, scales = oracle.random_nvfp4(rng, 40, 208)
    smoothing = rng.uniform(0.1, 8, 208).astype("bfloat16")
    w = jax_nvfp4.from_nvfp4(codes, scales, 0.5, pre_quant_scale=smoothing)
    dense = oracle.nvfp4_values(codes, scales).T * 0.5 * smoothing.astype("f8")[:, None]
    x = (activations((3, 208), "f4") * 15000).astype("f2")
    assert relative_error(jax_nvfp4.dequantize(w), dense) < 1e-7
    assert relative_error(matmul(x, w), x.astype("f8") @ dense) <= 5e-5
    assert matmul(x, w, out_dtype=None).dtype == jnp.float16


@pytest.mark.parametrize("format", FORMATS)
def test_huge_and_tiny_activations(matmul, format):
    k = oracle.round_k(format, 1201)
    w, dense = random_weight(format, k, 133)
    for dtype, size in [
        ("bfloat16", 2.0**62),
        ("float32", 2.0**62),
        ("float32", 2.0**-62),
        ("float16", 2.0**13),
    ]:
        x = (activations((5, k), "f8") * size).astype(dtype)
        assert relative_error(matmul(x, w), x.astype("f8") @ dense) <= oracle.tolerance(format, dtype)


def test_nothing_overflows_unless_the_result_does(matmul):
    largest = ones(3, 4096, code=0x77, scale=0x7E, global_scale=2.0**-80)
    got = matmul(np.full(4096, 2.0**64, "bfloat16"), largest, out_dtype=jnp.float16)
    np.testing.assert_array_equal(got, 4096 * 2688 * 2.0**-16)
    blocks = np.tile(np.array([127 + 32] + [0x22] * 16, "u1"), (3, 8))  # MXFP4 weights of 2^32
    for w in (
        jax_nvfp4.from_gguf(blocks, "MXFP4"),
        jax_nvfp4.quantize(np.full((256, 3), 2.0**32, "f4"), "bf16"),
    ):
        np.testing.assert_array_equal(matmul(np.full(256, 2.0**64, "bfloat16"), w), 2.0**104)
        np.testing.assert_array_equal(matmul(np.full(256, 2.0**15, "float16"), w), 2.0**55)


@pytest.mark.parametrize("index", range(8))
def test_extreme_ggml_scales(matmul, index):
    tensor = gguf.GGUFReader(Path(__file__).parent / "data/blocks_bits.gguf").tensors[index]
    name = tensor.tensor_type.name
    w, dense = jax_nvfp4.from_gguf(tensor.data, name), oracle.ggml_values(tensor.data, name).T
    for dtype in DTYPES:
        x = activations((16, 512), dtype)
        assert relative_error(matmul(x, w), x.astype("f8") @ dense) <= oracle.tolerance(name, dtype)


@pytest.mark.parametrize(
    ("weight", "want"),
    [
        *[({"n": n}, 256) for n in (1, 37, 4304)],
        *[({"n": 5, "k": k}, k) for k in (16, 48, 208)],
        ({"n": 5, "code": 0x77, "scale": 0x01}, 3),
        ({"n": 5, "scale": 0x78}, 65536),
    ],
)
def test_faults_that_other_libraries_shipped(matmul, weight, want):
    w = ones(**weight)
    k, n = w.shape
    for rows in (1, 20):
        x = np.ones((rows + 1, k), "bfloat16")
        x[-1] = np.nan  # lies right after the last real row
        np.testing.assert_array_equal(np.asarray(matmul(x, w))[:-1], np.full((rows, n), want))


def test_a_ragged_ggml_row_reads_nothing_past_its_end(matmul):
    blocks = np.tile(np.array([0x00, 0x3C] + [1] * 32, "u1"), (5, 3))
    x = np.array([[1] * 96, [np.nan] * 96], "bfloat16")
    np.testing.assert_array_equal(matmul(x, jax_nvfp4.from_gguf(blocks, "Q8_0"))[0], [96] * 5)


def test_joined_weights_keep_their_global_scales(matmul):
    joined = jax_nvfp4.concatenate([ones(3), ones(4, global_scale=2.0)])
    np.testing.assert_array_equal(matmul(np.ones(256, "bfloat16"), joined), [256] * 3 + [512] * 4)


def test_the_operator_and_the_default_implementation():
    w, dense = random_weight("nvfp4", 48, 37)
    x = activations((2, 48))
    for got in (x @ w, jnp.asarray(x) @ w, jax.jit(lambda x, w: x @ w)(x, w)):
        assert got.dtype == jnp.bfloat16
        assert relative_error(got, x.astype("f8") @ dense) <= 4e-3


def test_vmap_and_scan(matmul):
    weights, dense = zip(*(random_weight("nvfp4", 48, 37, seed) for seed in range(3)), strict=True)
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights)
    x = activations((2, 48, 3))
    over_x = jax.vmap(matmul, (2, None))(x, weights[0])
    assert relative_error(over_x, np.einsum("rkb,kn->brn", x.astype("f8"), dense[0])) <= 5e-5
    want = np.einsum("rkb,bkn->brn", x.astype("f8"), np.stack(dense))
    assert relative_error(jax.vmap(matmul, (2, 0))(x, stack), want) <= 5e-5
    assert relative_error(jax.lax.map(lambda pair: matmul(*pair), (np.moveaxis(x, 2, 0), stack)), want) <= 5e-5


def test_calls_chain_inside_one_program(matmul):
    """Enough calls for XLA to capture them in a graph, some of them with a second kernel."""
    w, _ = random_weight("nvfp4", 576, 576)

    def chain(x, w):
        for dtype in DTYPES * 3:
            x = matmul(x, w, out_dtype=dtype) / 8
        return x

    program = jax.jit(chain, compiler_options={"xla_allow_excess_precision": False})
    for seed in range(3):
        x = activations((12, 576), seed=seed)
        assert relative_error(program(x, w), np.asarray(chain(x, w), "f8")) <= 1e-2
