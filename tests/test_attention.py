"""`paged_attention`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import activations, bits, relative_error

from jax_nvfp4 import PagedKVCache, chain, paged_attention, rms_norm
from jax_nvfp4._ops import attention

E4M3 = "float8_e4m3fn"


@dataclasses.dataclass
class Context:
    """Sequences on shuffled pages, with NaN in every slot that they do not use."""

    lengths: tuple
    kv_heads: int = 2
    group: int = 4
    head_dim: int = 128
    dtype: str = E4M3
    page_size: int = 16
    q_dtype: str = "bfloat16"

    def __post_init__(self):
        rng = np.random.default_rng(0)
        width = -(-max(self.lengths) // self.page_size)
        pages = len(self.lengths) * width + 1
        self.table = (1 + rng.permutation(pages - 1)).reshape(-1, width).astype("i4")
        self.k, self.v = np.full((2, pages, self.page_size, self.kv_heads, self.head_dim), np.nan, self.dtype)
        for sequence, length in enumerate(self.lengths):
            for array in (self.k, self.v):
                array[self.slots(sequence, np.arange(length))] = 80 * rng.normal(size=(length, *array.shape[2:])).clip(
                    -5, 5
                )
            self.table[sequence, -(-length // self.page_size) :] = -1
        self.q = activations(
            (len(self.lengths), max(self.lengths), self.kv_heads * self.group, self.head_dim), self.q_dtype
        )

    def slots(self, sequence, positions):
        return self.table[sequence, positions // self.page_size], positions % self.page_size

    @property
    def cache(self):
        return PagedKVCache(jnp.asarray(self.k), jnp.asarray(self.v), jnp.float32(0.03), jnp.float32(0.5))

    def queries(self, positions):
        return self.q[np.arange(len(positions))[:, None], np.clip(positions, 0, self.q.shape[1] - 1)]

    def gates(self, positions, dtype):
        """Each query has its own, wherever it is in a call. Those of padding are NaN."""
        gates = 3 * activations(self.q.shape, "f4", seed=2)[np.arange(len(positions))[:, None], positions.clip(0)]
        return np.where(positions[..., None, None] < 0, np.nan, gates).astype(dtype)

    def run(self, positions, repeats=1, gate=None, **options):
        """With `repeats`, the call has every sequence so many times."""
        options |= {"q_scale": 1.5} if self.q_dtype == E4M3 else {}
        arrays = {"q": self.queries(positions), "page_table": self.table, "positions": positions, "gate": gate}
        arrays = jax.tree.map(lambda array: np.concatenate([array] * repeats), arrays)
        return np.asarray(paged_attention(cache=self.cache, **arrays, **options))[-len(positions) :]

    def exact(self, positions, window=10**9, softmax_scale=None, sinks=None, soft_cap=None, gate=None):
        q = self.queries(positions).astype("f8") * (1.5 if self.q_dtype == E4M3 else 1)
        out = np.zeros(q.shape)
        for sequence, length in enumerate(self.lengths):
            k, v = (array[self.slots(sequence, np.arange(length))].astype("f8") for array in (self.k, self.v))
            for i, position in enumerate(positions[sequence]):
                if position >= 0:
                    seen = slice(max(0, position - window + 1), position + 1)
                    own = q[sequence, i].reshape(self.kv_heads, self.group, -1)
                    logits = own @ k[seen].transpose(1, 2, 0) * 0.03 * (softmax_scale or self.head_dim**-0.5)
                    if soft_cap:
                        logits = soft_cap * np.tanh(logits / soft_cap)
                    total = np.logaddexp.reduce(logits, axis=-1, keepdims=True)
                    if sinks is not None:
                        total = np.logaddexp(total, sinks.astype("f8").reshape(total.shape))
                    mean = np.exp(logits - total) @ v[seen].swapaxes(0, 1)
                    out[sequence, i] = 0.5 * mean.reshape(-1, self.head_dim)
                    if gate is not None:
                        out[sequence, i] /= 1 + np.exp(-gate[sequence, i].astype("f8"))
        return out

    def last(self, count):
        """Each sequence's last positions, which are negative before its start."""
        return (np.array(self.lengths)[:, None] + np.arange(-count, 0)).astype("i4")


KINDS = [
    {},
    {"head_dim": 64, "group": 3, "page_size": 64, "q_dtype": "float16"},
    {"head_dim": 256, "group": 1, "page_size": 512, "q_dtype": E4M3},
    {"dtype": "bfloat16", "group": 7, "kv_heads": 1, "q_dtype": "float16"},
    {"dtype": "bfloat16", "head_dim": 64, "group": 2, "kv_heads": 3},
    {"dtype": "bfloat16", "head_dim": 256, "group": 2, "kv_heads": 1, "q_dtype": "float32"},
    {"dtype": "float16", "group": 20, "kv_heads": 1, "page_size": 32, "q_dtype": "float32"},
    {"dtype": "float16", "head_dim": 256, "group": 2, "kv_heads": 1},
    {"dtype": "float16", "head_dim": 64, "group": 70, "kv_heads": 1},
]
LONG_HEADS = [
    {"head_dim": 512, "group": 8},
    {"dtype": "bfloat16", "head_dim": 512, "group": 3, "page_size": 64, "q_dtype": "float32"},
    {"dtype": "float16", "head_dim": 512, "group": 20, "kv_heads": 1, "q_dtype": E4M3},
]
MANY = 300  # repeats of a sequence, from which decode takes the streaming kernel even for a short window


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize("kind", [*KINDS, *map(on_gpu, LONG_HEADS)], ids=str)
@pytest.mark.parametrize(("count", "options"), [(1, {}), (3, {"window": 300, "softmax_scale": 0.2}), (70, {})])
def test_against_float64(kind, count, options, implementation):
    context = Context((1, 700, 257, 64), **kind)
    positions = context.last(count)
    got = context.run(positions, implementation=implementation, **options)
    assert got.dtype == ("bfloat16" if context.q_dtype == E4M3 else context.q_dtype)
    assert not got[positions < 0].any()
    for own, want in zip(got, context.exact(positions, **options), strict=True):
        assert relative_error(own, want) <= 6e-3


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS + LONG_HEADS, ids=str)
@pytest.mark.parametrize("window", [None, 333])
def test_decode_and_prefill_give_the_same_bits(kind, window):
    context = Context((1100, 1100), **kind)
    whole = bits(context.run(context.last(1100), window=window))
    rng = np.random.default_rng(0)
    table = context.table
    # A wide table takes another kernel, and so do many sequences.
    for count, spare, repeats in (
        (1, 0, 1),
        (1, 0, 1),
        (3, 0, 1),
        (90, 7, 1),
        (1, 9000, 1),
        (3, 9000, 1),
        (3, 0, MANY),
    ):
        context.table = np.pad(table, ((0, 0), (0, spare)), constant_values=2**30)
        positions = rng.integers(0, 1100, (2, count), dtype="i4")
        got = context.run(positions, repeats, window=window)
        np.testing.assert_array_equal(bits(got), whole[[[0], [1]], positions])


@pytest.mark.gpu
@pytest.mark.parametrize("kind", [{}, KINDS[4], KINDS[5]], ids=str)
def test_teams_that_share_a_cta_in_a_chain_change_no_bit(kind):
    """The counts give a CTA one team to three, and then more spans than teams."""
    context = Context((1100, 300, 1), **kind)
    positions = context.last(1)

    def attend(q, table, positions, cache):
        return paged_attention(rms_norm(q), cache, table, positions)

    arrays = (context.queries(positions), context.table, positions)
    alone = bits(attend(*arrays, context.cache))
    for count in (4, 19, 37, 50):
        rows = np.arange(count) % 3
        got = jax.jit(chain(attend))(*(array[rows] for array in arrays), context.cache)
        np.testing.assert_array_equal(bits(got), alone[rows])


@pytest.mark.gpu
@pytest.mark.parametrize("head_dim", [64, 128, 256, 512])
@pytest.mark.parametrize(
    ("dtype", "q_dtype"), [(E4M3, "bfloat16"), ("float16", E4M3), ("bfloat16", "bfloat16"), ("bfloat16", "float32")]
)
def test_every_instance_of_prefill_has_the_bits_of_decode(head_dim, dtype, q_dtype):
    """Up to 64 rows take decode's kernels. On Hopper, more take `wgmma`, in tiles of 64 or 128 rows."""
    context = Context((900, 150), group=1, head_dim=head_dim, dtype=dtype, q_dtype=q_dtype)
    context.v[(*context.slots(0, 880), 1, -1)] = np.nan
    positions, sinks = context.last(192), random_sinks(context, "f4") / 100

    def run(positions, repeats=1):
        return context.run(positions, repeats, context.gates(positions, "f4"), window=600, sinks=sinks, out_dtype="f4")

    decoded = np.concatenate([run(piece) for piece in np.split(positions, 3, axis=1)], axis=1)
    np.testing.assert_array_equal(np.isnan(decoded[0, :, 1]).all(axis=-1), positions[0] >= 880)
    for count, repeats in ((65, 1), (129, 1), (192, 24)):  # heads of 512 take `wgmma` only with that many
        np.testing.assert_array_equal(bits(run(positions[:, -count:], repeats)), bits(decoded[:, -count:]))


@pytest.mark.parametrize(
    ("kind", "soft_cap", "gate_dtype"),
    [
        (LONG_HEADS[1], 2.0, "bfloat16"),
        on_gpu(LONG_HEADS[0], None, "float32"),
        on_gpu(KINDS[0], 50.0, "float16"),
        on_gpu(KINDS[1], 1e38, None),
        on_gpu(KINDS[2], 0.01, "bfloat16"),
        on_gpu(KINDS[5], 5.0, "float32"),
    ],
    ids=str,
)
@pytest.mark.parametrize("count", [3, on_gpu(70)])
def test_a_soft_cap_and_a_gate(kind, soft_cap, gate_dtype, count, implementation):
    context = Context((1, 700, 257), **kind)
    positions = context.last(count)
    options = {"soft_cap": soft_cap, "gate": gate_dtype and context.gates(positions, gate_dtype), "window": 300}
    options["sinks"] = np.full(context.kv_heads * context.group, 4, "f4")  # which are not capped
    got = context.run(positions, out_dtype="f4", implementation=implementation, **options)
    assert not got[positions < 0].any()
    for own, want in zip(got, context.exact(positions, **options), strict=True):
        assert relative_error(own, want) <= 6e-3


def test_the_gate_comes_before_the_rounding(implementation):
    context = Context((40,), head_dim=64)
    positions = context.last(2)
    run = functools.partial(context.run, positions, gate=context.gates(positions, "f4"), implementation=implementation)
    np.testing.assert_array_equal(bits(run()), bits(run(out_dtype="f4").astype("bfloat16")))


@pytest.mark.parametrize("head_dim", [256, on_gpu(512)])
@pytest.mark.parametrize("count", [2, on_gpu(40)])
def test_a_gate_may_be_infinite_but_a_nan_spoils_its_head(head_dim, count, implementation):
    context = Context((40,), head_dim=head_dim)
    positions = context.last(count)
    gate = np.full(context.queries(positions).shape, np.inf, "f4")
    gate[0, 0, 1, 0], gate[0, 1, 2, -1], gate[0, 1, 3] = np.nan, np.nan, -np.inf
    want = context.run(positions, out_dtype="f4", implementation=implementation).copy()
    want[0, 0, 1], want[0, 1, 2], want[0, 1, 3] = np.nan, np.nan, 0
    got = context.run(positions, gate=gate, out_dtype="f4", implementation=implementation)
    np.testing.assert_allclose(got, want, rtol=1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "window"),
    [(KINDS[0], None), (KINDS[3], 1500), (KINDS[5], None), (LONG_HEADS[0], None), (LONG_HEADS[1], 1500)],
    ids=str,
)
def test_rounds_of_spans_change_no_bit(kind, window, monkeypatch):
    """Nor do they cap, gate or add a sink more than once. With no scratch to spare, a round is eight spans."""
    monkeypatch.setattr(attention, "_MOST_PARTIALS", 0)
    context = Context((4500, 4500), **kind)
    positions = np.array([[0, -1, 511, 512, 2047, 2048], [4499, 4498, 4096, 4095, 1024, 3000]], "i4")

    def run(positions, repeats=1):
        gate, sinks = context.gates(positions, "bfloat16"), random_sinks(context, "f4")
        return context.run(positions, repeats, gate, window=window, sinks=sinks, soft_cap=6.0, out_dtype="f4")

    prefill = run(np.tile(positions, 12))
    assert np.isfinite(prefill).all()
    for queries, repeats in ((slice(0, 6), 1), (slice(0, 1), 1), (slice(0, 6), 90), (slice(5, 6), 90)):
        np.testing.assert_array_equal(bits(run(positions[:, queries], repeats)), bits(prefill[:, queries]))


def random_sinks(context, dtype):
    """About as large as the logarithm of a softmax's sum. The first head has none, and the second little else."""
    sinks = np.random.default_rng(0).uniform(3, 10, context.kv_heads * context.group)
    sinks[:2] = -np.inf, 1000
    return sinks.astype(dtype)


@pytest.mark.parametrize(
    ("kind", "dtype", "count", "options"),
    [
        (KINDS[1], "bfloat16", 3, {"window": 300, "softmax_scale": 0.2}),
        *(
            pytest.param(KINDS[kind], dtype, count, {}, marks=pytest.mark.gpu)
            for kind, dtype in ((0, "float32"), (4, "bfloat16"), (7, "float16"), (8, "float32"))
            for count in (1, 70)
        ),
    ],
    ids=str,
)
def test_sinks(kind, dtype, count, options, implementation):
    context = Context((1, 700, 257, 64), **kind | {"kv_heads": 2})
    positions, sinks = context.last(count), random_sinks(context, dtype)
    got = context.run(positions, sinks=sinks, out_dtype="f4", implementation=implementation, **options)
    assert not got[positions < 0].any() and not got[:, :, 1].any()
    want = context.exact(positions, sinks=sinks, **options)
    for own, exact in zip(np.delete(got, 1, axis=2), np.delete(want, 1, axis=2), strict=True):
        assert relative_error(own[:, 0], exact[:, 0]) <= 6e-3 and relative_error(own[:, 1:], exact[:, 1:]) <= 6e-3


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "window"), [(KINDS[0], None), (KINDS[4], 128)], ids=str)
def test_a_sink_counts_once_however_the_context_is_split(kind, window):
    context = Context((1100, 1100), **kind)
    sinks = random_sinks(context, "float32")
    run = functools.partial(context.run, window=window, out_dtype="f4")
    whole = run(context.last(1100), sinks=sinks)
    np.testing.assert_array_equal(bits(whole[:, :, 0]), bits(run(context.last(1100))[:, :, 0]))  # -inf is no sink
    positions = np.array([[0, 255, 1099], [256, 700, 63]], "i4")
    for repeats in (1, MANY):
        np.testing.assert_array_equal(bits(run(positions, repeats, sinks=sinks)), bits(whole[[[0], [1]], positions]))


@pytest.mark.gpu
def test_a_long_context():
    context = Context((33_000,), kv_heads=1)
    many = context.run(context.last(20))
    assert relative_error(many, context.exact(context.last(20))) <= 6e-3
    np.testing.assert_array_equal(bits(context.run(context.last(1))), bits(many[:, -1:]))


@pytest.mark.parametrize("dtype", [E4M3, "bfloat16", "float16"])
@pytest.mark.parametrize(
    ("head_dim", "copies", "repeats"),
    [(128, 1, 1), on_gpu(128, 1, MANY), (128, 10, 1), on_gpu(512, 1, 1), on_gpu(512, 10, 1)],
)
def test_what_a_query_does_not_read_cannot_reach_it(dtype, head_dim, copies, repeats, implementation):
    """Neither what lies between two windows, nor what only its neighbours read."""
    context = Context((600,), dtype=dtype, head_dim=head_dim)
    positions = np.tile(np.array([[30, 50, 590, 599]], "i4"), copies)
    clean = context.run(positions, repeats, window=16, implementation=implementation)
    for array in (context.k, context.v):
        array[context.slots(0, np.r_[:15, 31:35, 51:575])] = np.nan
    context.v[context.slots(0, np.array([595]))] = np.nan if dtype == E4M3 else np.inf
    context.table[0, 4:35] = 10**6
    got = context.run(positions, repeats, window=16, implementation=implementation)
    np.testing.assert_array_equal(bits(got[positions < 595]), bits(clean[positions < 595]))
    assert np.isfinite(clean.astype("f4")).all() and not np.isfinite(got[positions > 595].astype("f4")).any()


@pytest.mark.parametrize(
    ("head_dim", "dtype", "poison"),
    [
        (64, "float16", np.inf),
        (128, E4M3, np.nan),
        (256, "bfloat16", -np.inf),
        (256, E4M3, np.nan),
        on_gpu(512, "bfloat16", np.inf),
    ],
)
@pytest.mark.parametrize("feature", [3, -3])  # in prefill, the halves of a long head are computed apart
def test_one_value_that_is_not_finite_spoils_its_whole_head(head_dim, dtype, poison, feature, implementation):
    """In every kernel, whether all the rows of a tile see it or only some."""
    context = Context((300,), dtype=dtype, head_dim=head_dim)
    clean = context.run(context.last(300), implementation=implementation)
    context.v[(*context.slots(0, 100), 1, feature)] = poison
    table = context.table
    for queries, spare in ((range(300), 0), ([299], 0), ([99, 100], 0), ([299], 5000), ([99, 100], 5000)):
        context.table = np.pad(table, ((0, 0), (0, spare * (implementation == "cuda"))))  # for the streaming kernel
        positions = np.array([queries], "i4")
        got = context.run(positions, implementation=implementation).astype("f4")
        spoiled = (positions >= 100)[..., None] & (np.arange(8) >= 4)  # the heads of the second KV head
        assert np.isnan(got[spoiled]).all()
        assert relative_error(got[~spoiled], clean[:, list(queries)][~spoiled].astype("f8")) <= 4e-3


@pytest.mark.parametrize("page", [-1, 21, 2**31 - 1, -(2**31)])
@pytest.mark.parametrize(("head_dim", "count"), [(128, 1), (128, 40), on_gpu(512, 1), on_gpu(512, 40)])
def test_a_page_or_position_out_of_range_gives_nan(page, head_dim, count, implementation):
    context = Context((80, 80, 80, 80), head_dim=head_dim)
    positions = context.last(count)
    clean = context.run(positions, implementation=implementation)
    context.table[0, 4] = page
    positions[1, -1], positions[2, -1] = 80, 2**31 - 1
    got = context.run(positions, implementation=implementation)
    bad = positions >= np.array([[64], [80], [80], [80]])
    assert np.isnan(got[bad].astype("f4")).all()
    np.testing.assert_array_equal(bits(got[~bad]), bits(clean[~bad]))


@pytest.mark.parametrize("size", [2.0**-40, 2.0**40])
def test_queries_beyond_the_range_of_float16(size, implementation):
    context = Context((100,))
    context.q *= context.q.dtype.type(size)
    got = context.run(context.last(2), softmax_scale=0.1 / size, out_dtype="f4", implementation=implementation)
    assert got.dtype == np.float32
    assert relative_error(got, context.exact(context.last(2), softmax_scale=0.1 / size)) <= 6e-3


def test_vmap_and_a_traced_scale(implementation):
    context = Context((40, 33))
    positions = context.last(3)

    gate = context.gates(positions, "f4")

    def one(q, positions, gate, scale):
        return paged_attention(
            q[:, None],
            context.cache,
            context.table,
            positions[:, None],
            softmax_scale=scale,
            gate=gate[:, None],
            implementation=implementation,
        )[:, 0]

    got = jax.jit(jax.vmap(one, (1, 1, 1, None), 1))(context.queries(positions), positions, gate, 0.05)
    assert relative_error(got, context.exact(positions, softmax_scale=0.05, gate=gate)) <= 6e-3


@pytest.mark.parametrize("shape", [(0, 1), (2, 0)])
def test_no_queries(shape, implementation):
    q, cache = np.zeros((*shape, 2, 64), "f2"), PagedKVCache.create(1, 16, 1, 64)
    out = paged_attention(q, cache, np.zeros((shape[0], 1), "i4"), np.zeros(shape, "i4"), implementation=implementation)
    assert out.shape == q.shape


def test_a_prefill_has_no_scratch():
    pytest.importorskip("jax_nvfp4._native")
    shapes = [jax.ShapeDtypeStruct(*pair) for pair in (((1, 4096, 8, 64), "f2"), ((1, 256), "i4"), ((1, 4096), "i4"))]
    traced = jax.jit(paged_attention).trace(shapes[0], PagedKVCache.create(1, 16, 2, 64), *shapes[1:])
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("custom_call @jax_nvfp4_paged_attention") == 1 and "partials" not in text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": np.ones((2, 4, 64), "f2")}, r"q has shape \(2, 4, 64\)"),
        ({"q": np.ones((2, 1, 3, 64), "f2")}, "q has 3 heads of 64, but the cache has 2 of 64"),
        ({"q": np.ones((2, 1, 4, 128), "f2")}, "q has 4 heads of 128"),
        ({"q": np.ones((2, 1, 4, 64), "i4")}, "q is int32"),
        ({"q": np.ones((2, 1, 4, 64), E4M3)}, "q is E4M3 but q_scale is None"),
        ({"page_table": np.zeros((3, 1), "i4")}, r"page_table has shape \(3, 1\).*each of the 2 sequences"),
        ({"page_table": np.zeros((2, 0), "i4")}, r"page_table has shape \(2, 0\)"),
        ({"page_table": np.zeros((2, 1), "f4")}, "page_table is float32"),
        ({"positions": np.zeros(2, "i4")}, r"positions has shape \(2,\); it must be \(2, 1\)"),
        ({"sinks": np.zeros(2, "f4")}, r"sinks has shape \(2,\); it must be \(4,\)"),
        ({"sinks": np.zeros(4, "i4")}, "sinks is int32"),
        ({"gate": np.zeros((2, 1, 256), "f4")}, r"gate has shape \(2, 1, 256\); it must be \(2, 1, 4, 64\)"),
        ({"gate": np.zeros((2, 1, 4, 64), "i4")}, "gate is int32"),
        *(({"soft_cap": bad}, "soft_cap is .*positive and finite") for bad in (0, -30.0, np.inf)),
        ({"window": 0}, "window is 0"),
        ({"window": 1.5}, "window is 1.5"),
        ({"softmax_scale": np.nan}, "softmax_scale is nan"),
        ({"q_scale": -1.0}, "q_scale is -1.0"),
        (
            {"cache": PagedKVCache(np.ones((1, 16, 2, 64), "f2"), np.ones((2, 16, 2, 64), "f2"), 1.0, 1.0)},
            "must be alike",
        ),
        ({"cache": PagedKVCache(*np.ones((2, 1, 16, 2, 64), "f2"), 0.0, 1.0)}, "cache.k_scale is 0.0"),
    ],
)
def test_mistakes_fail_at_trace_time(changes, message):
    zeros = np.zeros((2, 1), "i4")
    given = {
        "q": np.ones((2, 1, 4, 64), "f2"),
        "cache": PagedKVCache.create(1, 16, 2, 64),
        "page_table": zeros,
        "positions": zeros,
    }
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(functools.partial(paged_attention, **given | changes))
