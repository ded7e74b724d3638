"""On the GPU, a row's bits depend on nothing but the row and the weight."""

import experts_oracle
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import DTYPES, FORMATS, activations, bits, random_weight

import jax_nvfp4

pytestmark = pytest.mark.gpu

COUNTS = (1, 4, 5, 8, 9, 16, 17, 32, 33, 49, 64, 65, 97, 129, 257)
MOST_ROWS = 1500
SHAPES = [(16, 1), (576, 1536), (2112, 2816), (4096, 4096), (12288, 1001), (1024, 40000), (140_000, 70)]  # K, N


def product(x, w):
    return bits(jax_nvfp4.matmul(x, w, out_dtype=jnp.float32, implementation="cuda"))


def assert_invariant(w, dtype):
    x = activations((MOST_ROWS if w.shape[0] < 20_000 else 800, w.shape[0]), dtype)
    x *= (2.0 ** np.random.default_rng(0).integers(-6, 6, x.shape)).astype(dtype)  # so that order matters
    whole = product(x, w)
    for count in COUNTS:
        first = 2 * count + 1  # a different place in every tile
        np.testing.assert_array_equal(product(x[first : first + count], w), whole[first : first + count])


@pytest.mark.parametrize(("k", "n"), SHAPES)
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_row_count_and_position(k, n, dtype):
    assert_invariant(random_weight("nvfp4", k, n)[0], dtype)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_and_dtype(format):
    w, _ = random_weight(format, oracle.round_k(format, 2100), 1100)
    for dtype in DTYPES:
        assert_invariant(w, dtype)
    x = activations((65, w.shape[0]))
    np.testing.assert_array_equal(product(np.resize(x, (8192, w.shape[0])), w), np.resize(product(x, w), (8192, 1100)))


@pytest.mark.parametrize(("k", "n"), [(1, 8), (16, 4096), (20, 1000), (64, 24584)])
def test_an_adapters_second_product(k, n):
    """Up to 256 rows take a kernel of their own."""
    w, dense = random_weight("bf16", k, n)
    x, bias = activations((300, k)), activations(n)
    x[::9], x[4::9, 0] = 0, np.nan
    run = jax.jit(lambda x, w: [jax_nvfp4.matmul(x, w, bias=one) for one in (None, bias)])
    whole = np.stack(run(x, w))
    for count in (1, 7, 65, 256):
        got = np.stack(run(x[-count:], w))
        np.testing.assert_array_equal(bits(got), bits(whole[:, -count:]))
    assert oracle.relative_error(got[0, -1], x[-1].astype("f8") @ dense) <= 2**-8


@pytest.mark.parametrize(
    ("k", "n", "dtype"), [(2048, 128, "bfloat16"), (2880, 32, "float32"), (1001, 515, "float16"), (5, 1, "float32")]
)
def test_a_float32_weight(k, n, dtype):
    w, dense = experts_oracle.random_weight("f32", k, n)
    x, gain = activations((experts_oracle.MOST_TOKENS, k), dtype), activations(k, seed=2)

    @jax.jit
    def run(w, x):
        return [jax_nvfp4.matmul(x, w, norm=norm, out_dtype="f4", implementation="cuda") for norm in (None, gain)]

    plain, normalized = run(w, x)
    rounded = oracle.rms_norm(x, gain).astype("f2" if dtype == "float16" else "bfloat16")
    assert oracle.relative_error(plain, x.astype("f8") @ dense) <= 5e-5
    assert oracle.relative_error(normalized, rounded.astype("f8") @ dense) <= 2e-4
    x[5::7, 3] = np.nan
    experts_oracle.assert_invariant(lambda x: run(w, x), x)


@pytest.mark.parametrize("format", ["nvfp4", "Q5_0", "f16"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_neighbours_that_are_not_finite(format, dtype):
    k = oracle.round_k(format, 601)
    w, _ = random_weight(format, k, 300)
    real = activations((5, k), dtype)
    alone = product(real, w)
    for count in (8, 16, 40, 70):
        for poison in (np.nan, np.inf):
            x = np.full((count, k), poison, dtype)
            places = np.random.default_rng(count).permutation(count)[:5]
            x[places] = real
            np.testing.assert_array_equal(product(x, w)[places], alone)


@pytest.mark.parametrize("format", ["nvfp4", "Q4_K", "bf16"])
def test_among_thousands_of_rows_and_past_four_gibibytes(format):
    w, dense = random_weight(format, 512, 33_001)
    x = activations((33_000, 512))
    whole = jax_nvfp4.matmul(x, w, out_dtype=jnp.float32)
    assert whole.nbytes > 2**32
    for first, count in ((0, 8192), (32_700, 300), (32_999, 1)):
        part = jax_nvfp4.matmul(x[first : first + count], w, out_dtype=jnp.float32)
        assert jnp.array_equal(part, whole[first : first + count])
    assert oracle.relative_error(part, x[-1:].astype("f8") @ dense) <= oracle.tolerance(format, "bfloat16")


def test_vmap_keeps_the_bits():
    w, _ = random_weight("nvfp4", 576, 1536)
    x = activations((7, 3, 576))
    mapped = jax.vmap(lambda x: jax_nvfp4.matmul(x, w, out_dtype=jnp.float32), 1, 1)(x)
    np.testing.assert_array_equal(bits(mapped)[4, 2], product(x[4, 2], w))
