"""`expert_matmul` and `ragged_dot`: their values, their mistakes, and on the GPU a token's bits."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from experts_oracle import (
    FORMATS,
    GLUS,
    MOST_TOKENS,
    assert_invariant,
    finished,
    random_ids,
    random_stack,
    random_weight,
    wide,
)
from oracle import DTYPES, activations, bits, relative_error

import jax_nvfp4
from jax_nvfp4 import expert_matmul, ragged_dot
from jax_nvfp4._weight import synthetic

gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)

E, K, N, TOP_K = 5, 144, 70, 3
TOKENS = [21, gpu(2), gpu(400)]


def assert_close(got, want, bound):
    """`bound` is beyond the error of rounding `want` to `got`'s dtype."""
    assert relative_error(got, want) <= bound + relative_error(want.astype(got.dtype), want)


@dataclasses.dataclass
class Layer:
    """Operands for both of an MLP's products. Tests that only edit their values share one compiled program."""

    tokens: int
    top_k: int = TOP_K
    shape: tuple = (E, K, N)
    format: str = "nvfp4"
    dtype: str = "bfloat16"

    def __post_init__(self):
        experts, k, n = self.shape
        self.stack = random_stack(self.format, *self.shape)
        self.w = self.stack.w
        self.ids = random_ids(self.tokens, self.top_k, experts)
        self.x, self.rows = activations((self.tokens, k), self.dtype), activations((*self.ids.shape, k), self.dtype, 2)
        self.gates, self.bias = activations(self.ids.shape, "f4", 3), activations((experts, n), self.dtype, 4)
        self.residual = activations((self.tokens, n), "f4", 5)

    @staticmethod
    @functools.partial(jax.jit, static_argnums=0)
    def _products(implementation, x, rows, w, ids, gates, bias, residual):
        product = functools.partial(expert_matmul, w=w, ids=ids, bias=bias, implementation=implementation)
        return product(x, out_dtype="f4"), product(rows, gates=gates, residual=residual)

    def run(self, implementation):
        """The slots of shared rows, and the weighted sums of separate ones."""
        operands = self.x, self.rows, self.w, self.ids, self.gates, self.bias, self.residual
        return jax.device_get(self._products(implementation, *operands))

    def exact(self):
        exact = functools.partial(self.stack.exact, ids=self.ids, bias=self.bias)
        return exact(self.x), exact(self.rows, gates=self.gates, residual=self.residual)

    def check(self, implementation):
        for got, want in zip(self.run(implementation), self.exact(), strict=True):
            assert relative_error(got, want) <= oracle.tolerance(self.format, self.dtype)


ROUTINGS = {
    "uniform": lambda ids: ids,
    "experts with no rows": lambda ids: ids % 2 * 2 + 1,
    "all rows on the first expert": lambda ids: 0 * ids,
    "all rows on the last expert": lambda ids: 0 * ids + E - 1,
    "one expert twice": lambda ids: ids[:, [0, 1, 0]],
    "some padding": lambda ids: ids - 2,
}


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("routing", ROUTINGS)
def test_against_float64(routing, tokens, implementation):
    layer = Layer(tokens)
    layer.ids = ROUTINGS[routing](layer.ids)
    layer.check(implementation)


@pytest.mark.parametrize(
    ("format", "shape", "top_k", "tokens", "dtype"),
    [
        ("bf16", (512, 37, 9), 1, 300, "float16"),
        ("f32", (3, 21, 1), 3, 4, "float32"),
        ("smoothed", (3, 48, 10), 3, 7, "bfloat16"),
        gpu("nvfp4", (512, 272, 130), 10, 1, "bfloat16"),
        gpu("nvfp4", (512, 272, 130), 10, 700, "bfloat16"),
        gpu("nvfp4", (40, 16, 1), 40, 33, "float16"),
        gpu("MXFP4", (1, 2880, 1001), 1, 1100, "bfloat16"),
        gpu("nvfp4", (4, 14_352, 200), 2, 70, "bfloat16"),
        gpu("fp8", (6, 1001, 333), 2, 130, "float32"),
    ],
)
def test_shapes(format, shape, top_k, tokens, dtype, implementation):
    Layer(tokens, top_k, shape, format, dtype).check(implementation)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_format_and_dtype(format, dtype):
    """With many rows on each expert, and then for three of those tokens."""
    k = 601 if format == "f32" else oracle.round_k(format, 601)
    layer = Layer(300, 2, (4, k, 201), format, dtype)
    layer.check("cuda")
    whole = layer.run("cuda")
    for name in ("x", "rows", "ids", "gates", "residual"):
        setattr(layer, name, getattr(layer, name)[100:103])
    for got, want in zip(layer.run("cuda"), whole, strict=True):
        np.testing.assert_array_equal(bits(got), bits(want[100:103]))


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_what_a_token_does_not_read_cannot_reach_it(poison, tokens, implementation):
    """Other tokens' rows and gates, other experts' scales and biases, and all that its negative ids have."""
    layer = Layer(tokens)
    layer.ids[::2] = np.where(layer.ids[::2] == 0, -1, layer.ids[::2])
    layer.ids[0] = [-1, 2, -(2**31)]
    clean = layer.run(implementation)
    layer.x[1::2] = layer.rows[1::2] = layer.gates[1::2] = layer.bias[0] = poison
    layer.rows[layer.ids < 0] = layer.gates[layer.ids < 0] = poison
    layer.w = synthetic.rescaled(layer.w, np.array([poison, 1, 1, 1, 1], "f4"))
    for got, want in zip(layer.run(implementation), clean, strict=True):
        np.testing.assert_array_equal(bits(got[::2]), bits(want[::2]))
        assert np.isfinite(want).all() and not np.isfinite(got[1::2]).any()


@pytest.mark.parametrize("tokens", TOKENS)
def test_ids_out_of_range(tokens, implementation):
    layer = Layer(tokens)
    layer.ids[0], layer.ids[1] = [-1, -E, -(2**31)], [E, 1, 2**31 - 1]
    layer.x[0] = np.nan
    slots, sums = layer.run(implementation)
    assert not slots[0].any() and (sums[0] == layer.residual[0]).all()
    assert np.isnan(slots[1, ::2]).all() and np.isnan(sums[1]).all()
    for got, want in zip((slots, sums), layer.exact(), strict=True):
        assert relative_error(got[~np.isnan(want)], want[~np.isnan(want)]) <= 5e-5

    layer.ids[:] = -1
    slots, sums = layer.run(implementation)
    assert not slots.any() and (sums == layer.residual).all()


@pytest.mark.parametrize("x64", [False, True])
def test_ids_of_other_types_do_not_wrap_round(x64):
    """Taken modulo 2^32, or as signed, each of these would be in range or negative."""
    w = random_stack("f32", 3, 21, 1).w
    x = activations(21, "f4")
    with jax.enable_x64(x64):
        place = jnp.asarray if x64 else np.asarray
        for ids, signs in (
            (place(np.array([2**32 + 1, -(2**32) + 1, 1], "i8")), "nan 0 1"),
            (place(np.array([2**32 + 1, 2**64 - 1, 1], "u8")), "nan nan 1"),
            (jnp.array([2**31, 2**32 - 1, 1], "u4"), "nan nan 1"),
            (np.array([128, 255, 1], "u1"), "nan nan 1"),
            ([3, -1, 1], "nan 0 1"),
        ):
            got = np.asarray(expert_matmul(x, w, ids))[:, 0]
            np.testing.assert_array_equal(np.sign(np.abs(got)), np.array(signs.split(), "f4"))


@pytest.mark.parametrize(("format", "tokens"), [("f32", 20), gpu("nvfp4", 1), gpu("nvfp4", 20), gpu("nvfp4", 300)])
def test_glus_and_16_bit_results(format, tokens, implementation):
    layer = Layer(tokens, format=format)
    layer.ids[0, 1] = -1
    ids, gates, residual = layer.ids, layer.gates.astype("bfloat16"), activations((tokens, TOP_K, N), "float16", 5)
    cases = [{"glu": glu, "out_dtype": "f4"} for glu in GLUS]
    cases += [{"glu": "clamped_silu"}, {"glu": "gelu", "gates": gates}, {"residual": residual}]

    @jax.jit
    def run(x, w, ids, bias):
        product = functools.partial(expert_matmul, x, w, ids, bias=bias, implementation=implementation)
        return product(out_dtype="f4"), [product(**case) for case in cases]

    sums, results = jax.device_get(run(layer.x, layer.w, ids, layer.bias))
    assert sums.max() > 7 and sums.min() < -7
    assert [got.dtype for got in results] == ["float32"] * 3 + ["bfloat16"] * 2 + ["float16"]
    for got, case in zip(results, cases, strict=True):
        assert_close(got, finished(sums, ids, case.get("gates"), case.get("glu"), case.get("residual", 0)), 1e-4)


def test_a_token_adds_its_slots_in_order_and_then_its_residual(implementation):
    """In float32, 2^30 + 1 is 2^30."""
    w, x = jax_nvfp4.stack([jax_nvfp4.quantize(np.ones((1, 1), "bfloat16"), "bf16")] * 3), np.ones((3, 1), "bfloat16")
    gates = np.array([[2**30, 1, -(2**30)], [2**30, -(2**30), 1], [1, 2**30, -(2**30)]], "f4")
    ids, residual = np.array([[0, 2, 1]] * 3), np.full((3, 1), 0.5, "f4")
    got = expert_matmul(x, w, ids, gates=gates, residual=residual, implementation=implementation)
    assert got.tolist() == [[0.5], [1.5], [0.5]]


def test_no_tokens(implementation):
    slots, sums = Layer(0).run(implementation)
    assert slots.shape == (0, TOP_K, N) and sums.shape == (0, N)
    assert ragged_dot(activations((0, K)), Layer(0).w, [0] * E, implementation=implementation).shape == (0, N)


@pytest.mark.gpu
def test_a_stack_past_four_gibibytes():
    w = synthetic.shuffled(random_weight("nvfp4", 1024, 512)[0], (512, 4096, 4096))
    assert w.nbytes > 2**32
    experts = [0, 227, 455, 511]  # the middle two lie across 2 GiB and 4 GiB
    dense = [wide(jax_nvfp4.dequantize(w[expert])) for expert in experts]
    for tokens in (1, 300):
        x = activations((tokens, 4096))
        got = np.asarray(expert_matmul(x, w, np.tile(experts, (tokens, 1)), out_dtype="f4", implementation="cuda"))
        for slot, matrix in enumerate(dense):
            assert relative_error(got[:, slot], wide(x) @ matrix) <= 5e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("format", "shape", "top_k", "dtype"),
    [
        ("nvfp4", (128, 2048, 768), 8, "bfloat16"),
        ("MXFP4", (32, 1056, 330), 4, "float32"),
        ("Q4_K", (8, 9216, 136), 2, "float16"),
        ("f32", (4, 333, 70), 1, "bfloat16"),
    ],
)
def test_a_token_has_the_same_bits_in_any_batch(format, shape, top_k, dtype):
    layer = Layer(MOST_TOKENS, top_k, shape, format, dtype)

    @jax.jit
    def run(w, bias, x, rows, ids, gates, residual):
        product = functools.partial(expert_matmul, w=w, ids=ids, bias=bias, implementation="cuda")
        return product(x, glu="silu", out_dtype="f4"), product(x), product(rows, gates=gates, residual=residual)

    for skew in (0, 3):
        ids = random_ids(MOST_TOKENS, top_k, shape[0], skew)
        ids[7::11, -1] = -1
        by_token = layer.x, layer.rows, ids, layer.gates, layer.residual
        assert_invariant(functools.partial(run, layer.w, layer.bias), *by_token)


@pytest.mark.parametrize("rows", [21, gpu(900)])
def test_ragged_dot(rows, implementation):
    stack, x = random_stack("bf16", E, K, N), activations((rows, K))
    run = jax.jit(functools.partial(ragged_dot, out_dtype="f4", implementation=implementation))
    most = 2**31 - 1
    for given in ([3, 0, rows - 9, 1, 5], [0, 2, -3, 7, 0], [0, 0, 0, 0, rows], [4, most, most, most, 1]):
        want, sizes = np.zeros((rows, N)), np.maximum(given, 0)
        for expert, (size, end) in enumerate(zip(sizes, np.cumsum(sizes), strict=True)):
            want[end - size : end] = wide(x[end - size : end]) @ stack.dense(expert)
        got = np.asarray(run(x, stack.w, np.array(given, "i4")))
        assert relative_error(got, want) <= 5e-5 and not got[sum(sizes) :].any()


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


def abstract_stack(*experts, n=6):
    w = jax.eval_shape(lambda: jax_nvfp4.quantize(jnp.ones((32, n)), "bf16"))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((*experts, *leaf.shape), leaf.dtype), w)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": lambda: ones(4, 32, 6)}, "not a QuantizedWeight"),
        ({"w": abstract_stack}, r"w has shape \(32, 6\); it must be a stack of experts.*jax_nvfp4\.stack"),
        ({"w": lambda: abstract_stack(2, 4)}, r"w has shape \(2, 4, 32, 6\).*one layer's at a time"),
        ({"w": lambda: abstract_stack(4, n=5), "glu": "silu"}, "the weight has 5"),
        ({"w": lambda: abstract_stack(16385)}, "w has 16385 experts; a stack may have at most 16384"),
        ({"x": ones(2, 31)}, r"x has 31 features but the weight takes 32 \(weight shape \(4, 32, 6\)"),
        ({"x": ones(3, 32)}, r"x has shape \(3, 32\) and ids \(2, 3\); x must be \(2, 32\).* or \(2, 3, 32\)"),
        ({"x": ones(2, 1, 32)}, r"x has shape \(2, 1, 32\) and ids \(2, 3\)"),
        ({"x": ones(2, 32, dtype="i4")}, "x is int32"),
        ({"ids": ones(2, 3)}, "ids is float32; it must be an integer type"),
        ({"ids": ones(2, 3, dtype=bool)}, "ids is bool"),
        ({"ids": 1}, r"ids has shape \(\)"),
        ({"ids": ones(2, 0, dtype="i4")}, r"ids has shape \(2, 0\)"),
        ({"gates": ones(2)}, r"gates has shape \(2,\); it must be \(2, 3\)"),
        ({"gates": ones(2, 3, dtype="i4")}, "gates is int32"),
        ({"bias": ones(6)}, r"bias has shape \(6,\); it must be \(4, 6\)"),
        ({"residual": ones(2, 6)}, r"residual has shape \(2, 6\); it must be \(2, 3, 6\)"),
        ({"residual": ones(2, 3, 6), "out_dtype": "f2"}, "residual is float32; it must be float16"),
        ({"residual": ones(2, 3, 3), "glu": "silu"}, "a GLU and residual"),
        ({"glu": "relu"}, "glu is 'relu'; it must be 'silu', 'gelu' or 'clamped_silu'"),
        ({"implementation": "triton"}, "implementation is 'triton'"),
    ],
)
def test_mistakes_fail_at_trace_time(changes, message):
    given = {"x": ones(2, 32), "w": lambda: abstract_stack(4), "ids": ones(2, 3, dtype="i4")} | changes
    w = given.pop("w")()
    with pytest.raises((TypeError, ValueError), match=f"expert_matmul: .*{message}"):
        jax.eval_shape(lambda w: expert_matmul(w=w, **given), w)


@pytest.mark.parametrize(
    ("x", "sizes", "message"),
    [
        (ones(32), [1, 0, 0, 0], r"x has shape \(32,\); it must be a matrix"),
        (ones(2, 31), [1, 0, 0, 0], "x has 31 features"),
        (ones(2, 32), [1, 1], r"group_sizes has shape \(2,\); it must be \(4,\)"),
        (ones(2, 32), ones(4), "group_sizes is float32"),
        (ones(2, 32), [1, 2, -1, 0], r"group_sizes is negative at \[2\]"),
    ],
)
def test_mistakes_with_ragged_dot(x, sizes, message):
    with pytest.raises((TypeError, ValueError), match=f"ragged_dot: {message}"):
        jax.eval_shape(lambda w: ragged_dot(x, w, sizes), abstract_stack(4))
