"""Many rows on the GPU: every way in which the wide kernel shares out its work, and every way it stores it."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import FORMATS, activations, bits, random_weight, relative_error

import jax_nvfp4
from jax_nvfp4._base import extension

pytestmark = pytest.mark.gpu

matmul = functools.partial(jax_nvfp4.matmul, implementation="cuda")

CASES = [  # format, dtype, K, N, rows
    ("nvfp4", "bfloat16", 12304, 5648, 401),  # clusters that split K, and take several tiles
    ("nvfp4", "float16", 12304, 2064, 333),
    ("nvfp4", "bfloat16", 112, 20016, 901),  # a tile is shorter than the ring
    ("Q6_K", "bfloat16", 2304, 4112, 1100),  # the last tiles are halved
    ("bf16", "bfloat16", 2100, 2064, 2001),  # and those of clusters that share the activations
    ("bf16", "bfloat16", 1001, 5008, 1301),  # the widest tile, in two stages
    ("f16", "bfloat16", 1001, 1040, 301),  # all tiles are halved
]


@pytest.mark.parametrize(("format", "dtype", "k", "n", "rows"), CASES)
def test_epilogues_have_the_bits_of_decode(format, dtype, k, n, rows):
    w, dense = random_weight(format, k, n)
    x, bias, residual = activations((rows, k), dtype) / 64, activations(n, seed=2), activations((rows, n), dtype, 3)
    sums = np.asarray(matmul(x, w, bias=bias, out_dtype=jnp.float32))
    want = x[::37].astype("f8") @ dense + bias.astype("f8")
    assert relative_error(sums[::37], want) <= oracle.tolerance(format, dtype)

    few = [slice(first, first + 32) for first in range(0, rows, 32)]
    np.testing.assert_array_equal(
        bits(sums), np.concatenate([bits(matmul(x[some], w, bias=bias, out_dtype=jnp.float32)) for some in few])
    )
    gated = np.concatenate([bits(matmul(x[some], w, bias=bias, swiglu=True)) for some in few])
    plain, added = bits(sums.astype(dtype)), bits((sums + residual.astype("f4")).astype(dtype))
    for _ in range(3):  # a race would not show every time
        np.testing.assert_array_equal(bits(matmul(x, w, bias=bias)), plain)
        np.testing.assert_array_equal(bits(matmul(x, w, bias=bias, residual=residual)), added)
        np.testing.assert_array_equal(bits(matmul(x, w, bias=bias, swiglu=True)), gated)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("n", [3001, 4104])  # TMA can store only the second's rows
def test_both_sides_of_every_switch(format, n):
    native, k, most = extension.load(), oracle.round_k(format, 3100), 700
    gpu = native.gpu()

    def way(rows):
        plan = native.plan(format, "bfloat16", rows, n, k, gpu)
        in_turn = plan["kernel"] == "multistage" and plan["consumers_k"] == 1
        return [in_turn, *(plan[key] for key in ("kernel", "tile_m", "warp_tiles", "cluster_k", "cluster_n", "halved"))]

    w, x = random_weight(format, k, n)[0], activations((most, k))
    whole = bits(matmul(x, w))
    firsts = [next(run) for _, run in itertools.groupby(range(1, most), way)]
    assert len(firsts) > 1
    for count in sorted({*firsts, *(first - 1 for first in firsts[1:])}):
        np.testing.assert_array_equal(bits(matmul(x[-count:], w)), whole[-count:], err_msg=f"{count} rows")


def test_16_bit_outputs_and_a_residual_past_four_gibibytes():
    w, dense = random_weight("nvfp4", 256, 66_008)
    x = activations((33_000, 256))
    product = matmul(x, w)
    assert product.nbytes > 2**32
    twice = matmul(x, w, residual=product)
    for row in (0, 32_600, 32_999):
        alone = matmul(x[row], w)
        assert jnp.array_equal(alone, product[row]) and jnp.array_equal(matmul(x[row], w, residual=alone), twice[row])
    assert relative_error(twice[-1], 2 * x[-1].astype("f8") @ dense) <= 2**-8
