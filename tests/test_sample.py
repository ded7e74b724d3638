"""`sample`: its distribution, each draw against float64, and its promise that a draw depends on its row alone."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jax_nvfp4 import sample
from jax_nvfp4._check.draws import probabilities, winner

gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)
LENGTH = 2051  # so that a group has two or three tokens
ROWS = 256  # of most calls, which then share one program
DEFAULTS = {"temperature": np.float32(1), "top_k": np.int32(0), "top_p": np.float32(1), "min_p": np.float32(0)}
traced = jax.jit(sample, static_argnames="implementation")

pytestmark = pytest.mark.usefixtures("optimized")


def random_seeds(rows=ROWS):
    return np.random.default_rng(1).integers(0, 2**32, (rows, 2), np.uint32)


def draw(implementation, logits, seeds, positions, **settings):
    """With every argument traced and per row, as an engine has them."""
    rows = len(seeds)
    settings = {name: np.full(rows, settings.get(name, off), off.dtype) for name, off in DEFAULTS.items()}
    logits, positions = np.broadcast_to(logits, (rows, logits.shape[-1])), np.full(rows, positions, np.int32)
    return np.array(traced(logits, seeds, positions, **settings, implementation=implementation))


def expected(logits, seeds, positions, **settings):
    own = [{name: values[row] for name, values in settings.items()} for row in range(len(logits))]
    rows = zip(logits, own, seeds, positions, strict=True)
    return np.array([winner(probabilities(x, **each), seed, at) for x, each, seed, at in rows])


def mixed_rows(length, dtype):
    """Flat and peaked logits, of one sign and of both, some with ties and some with -inf, under any settings."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(ROWS, length)) * rng.choice([0.01, 1, 4, 50], (ROWS, 1))
    logits += rng.choice([0, 0, -30, 1000], (ROWS, 1))
    logits[::5] = logits[::5].round()
    logits[::3, 1:][rng.random(logits[::3, 1:].shape) < 0.7] = -np.inf
    options = {
        "temperature": [0, 1e-30, 0.1, 0.7, 1, 1, 2, 30, 1e30],
        "top_k": [0, 0, 0, 1, 2, 3, 7, 50, 1500, length - 1, length, 2**31 - 1],
        "top_p": [1, 1, 1, 0, 1e-3, 0.31, 0.61, 0.93, 0.999],
        "min_p": [0, 0, 0, 1e-4, 0.05, 0.6, 1],
    }
    settings = {name: rng.choice(values, ROWS).astype(DEFAULTS[name].dtype) for name, values in options.items()}
    settings["top_p"][settings["temperature"] == np.float32(1e30)] = 1  # equal weights would reach it by rounding
    return logits.astype(dtype), random_seeds(), rng.integers(-5, 2**31, ROWS), settings


@pytest.mark.parametrize(
    ("length", "dtype"),
    [
        (37, "bfloat16"),
        (LENGTH, "float32"),
        gpu(1, "float32"),
        gpu(1024, "float16"),
        gpu(16_385, "float16"),
        gpu(151_936, "float32"),
        gpu(262_144, "bfloat16"),
    ],
)
def test_each_draw_against_float64(length, dtype, implementation):
    logits, seeds, positions, settings = mixed_rows(length, dtype)
    got = draw(implementation, logits, seeds, positions, **settings)
    assert got.dtype == np.int32
    np.testing.assert_array_equal(got, expected(logits, seeds, positions, **settings))


def assert_fits(counts, chances):
    """Pearson's test, with the rare outcomes pooled. A true distribution fails it about once in a million."""
    assert not counts[chances == 0].any()
    want = chances * counts.sum()
    rare = (want > 0) & (want < 10)
    got, want = (np.append(each[want >= 10], [each[rare].sum()] if rare.any() else []) for each in (counts, want))
    freedom = len(want) - 1
    assert freedom >= 3
    spread = 2 / (9 * freedom)  # Wilson and Hilferty: the cube root is nearly normal
    score = (np.cbrt(((got - want) ** 2 / want).sum() / freedom) - (1 - spread)) / np.sqrt(spread)
    assert score < 4.75


def uneven_logits():
    """A long tail, and likely tokens of which some share a group."""
    logits = np.random.default_rng(0).normal(size=LENGTH).astype("f4")
    logits[[0, 1024, 2048, 2, 2050, 77, 1101, 500, 1023, 2047]] = [7, 6, 6.5, 5, 6.8, 5.5, 5.5, 4.5, 6.2, 5.2]
    logits[3::7] = -np.inf
    return logits


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 3, "top_k": 40},
        {"temperature": 0.8, "top_p": 0.8},
        {"temperature": 2, "min_p": 0.12},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.85, "min_p": 0.05},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_the_distribution(settings, implementation):
    """Neighbouring seeds at neighbouring positions, which is the hardest case for a generator."""
    logits, seeds = uneven_logits(), np.stack([np.arange(ROWS), np.zeros(ROWS)], axis=-1).astype(np.uint32)
    tokens = np.concatenate([draw(implementation, logits, seeds, at, **settings) for at in range(32)])
    assert_fits(np.bincount(tokens, minlength=LENGTH), probabilities(logits, **settings))


def test_either_word_of_the_seed_and_the_position_give_independent_draws(implementation):
    logits, seeds = np.full(LENGTH, -np.inf, "f4"), random_seeds()
    tokens = np.array([5, 6, 1029])
    logits[tokens] = 0

    def choices(change, positions):
        return np.concatenate([draw(implementation, logits, seeds ^ np.uint32(change), at) for at in positions])

    even = np.arange(0, 16, 2)
    first = tokens.searchsorted(choices([0, 0], even))
    for other in (choices([1, 0], even), choices([0, 1], even), choices([0, 0], even + 1)):
        assert_fits(np.bincount(3 * first + tokens.searchsorted(other), minlength=9), np.full(9, 1 / 9))


def test_similar_logits_mostly_give_the_same_token(implementation):
    """A race among all tokens agrees at least (1 - d) / (1 + d) of the time, at a total variation of d."""
    target = uneven_logits()
    draft = target + np.random.default_rng(2).normal(size=LENGTH).astype("f4") / 4
    distance = np.abs(probabilities(target) - probabilities(draft)).sum() / 2
    agree = [np.equal(*(draw(implementation, x, random_seeds(), at) for x in (target, draft))) for at in range(4)]
    assert np.mean(agree) > (1 - distance) / (1 + distance) - 0.04


TINY = np.float32(1e-45)


@pytest.mark.parametrize(
    ("values", "settings", "kept"),
    [
        ([3, 2, 2, 1], {"top_k": 2}, [0, 1, 2]),
        ([3, 2, 2, 1], {"top_k": 9}, [0, 1, 2, 3]),
        ([3, 2, 2, 1], {"top_p": 0.6}, [0, 1, 2]),
        ([3, 2, 2, 1], {"top_p": 0.55, "top_k": 3}, [0]),  # its share is 0.53 of all, and 0.58 of three
        ([3, 2, 2, 1], {"top_p": 0.55, "min_p": 0.3}, [0, 1, 2]),
        ([3, 3, 2, 1], {"top_p": 0}, [0, 1]),
        ([3, 3, 2, 1], {"min_p": 1, "temperature": 1e30}, [0, 1]),
        ([2, 3, 3, 3], {"temperature": 0}, [1]),
        ([2, 3, 3, 3], {"temperature": 1e-30}, [1, 2, 3]),
        ([-TINY, -0.0, 0.0, -1], {"temperature": 0}, [1]),
        ([-TINY, -0.0, 0.0, TINY], {"top_k": 2}, [1, 2, 3]),
        ([-3e38, 3e38, 3e38, 0], {"temperature": 1e30, "top_p": 0.9}, [1, 2]),
        ([1, 1 + 2**-23, 1 + 2**-22, 0], {"temperature": 1e30, "top_k": 2}, [1, 2]),
    ],
)
def test_which_tokens_are_kept(values, settings, kept, implementation):
    logits, tokens = np.full(LENGTH, -np.inf, "f4"), np.array([9, 1033, 1500, LENGTH - 1])
    logits[tokens] = values
    assert set(draw(implementation, logits, random_seeds(), 0, **settings)) == set(tokens[kept])


def test_a_draw_depends_on_its_row_alone_and_a_bad_row_gets_no_token(implementation):
    logits, seeds, positions, settings = mixed_rows(LENGTH, "float32")
    want = draw(implementation, logits, seeds, positions, **settings)
    logits[0:40:4, -1], logits[1:40:4, 1030], logits[2:40:4], logits[40] = np.nan, np.inf, -np.inf, -np.nan
    bad = {
        "temperature": [-1, 1e-35, 1e31, np.nan],
        "top_k": [-1],
        "top_p": [-1, 1.1, np.nan],
        "min_p": [-1, 2, np.nan],
    }
    cases = [(name, value) for name, values in bad.items() for value in values]
    for row, (name, value) in zip(itertools.count(41), cases):
        settings[name][row] = value
    want[np.r_[0:40:4, 1:40:4, 2:40:4, 40 : 41 + len(cases)]] = -1
    for rows in (np.random.default_rng(0).permutation(ROWS), [3], [100], [201]):
        own = {name: values[rows] for name, values in settings.items()}
        np.testing.assert_array_equal(
            draw(implementation, logits[rows], seeds[rows], positions[rows], **own), want[rows]
        )


SMALL = oracle.activations((2, 2, 37), "float16")


def small_expected(seeds, positions, **settings):
    seeds, positions = (np.broadcast_to(each, (2, 2)).ravel() for each in (np.array(seeds, np.uint64), positions))
    settings = {name: np.broadcast_to(value, (2, 2)).ravel() for name, value in settings.items()}
    return expected(SMALL.reshape(4, -1), seeds.view(np.uint32).reshape(4, 2), positions, **settings).reshape(2, 2)


@pytest.mark.parametrize(
    ("seeds", "meaning"),
    [
        (2**64 - 1, 2**64 - 1),
        ([5, 2**63 + 1], [5, 2**63 + 1]),
        (np.array([[5], [2**40]]), [[5], [2**40]]),
        (np.uint32([[1, 2], [3, 2**32 - 1]]), [[1, 2], [3, 2**32 - 1]]),  # of the rows' rank, so four seeds
        (np.uint32([[[1, 2]], [[3, 0]]]), [[2**33 + 1], [3]]),
    ],
)
def test_the_forms_of_a_seed(seeds, meaning, implementation):
    got = sample(SMALL, seeds, [3, -1], temperature=[5, 5], implementation=implementation)
    np.testing.assert_array_equal(got, small_expected(meaning, [3, -1], temperature=5))


def test_vmap_grad_and_no_rows(implementation):
    one = functools.partial(sample, positions=4, implementation=implementation)

    def calls(logits, seeds):
        mapped = jax.vmap(one, (1, 0), 1)(logits, seeds)
        chosen = jax.grad(lambda x: x[one(x, seeds[0])])(logits[0, 0])
        return mapped, chosen, one(logits[:0], seeds)

    mapped, chosen, none = jax.jit(calls)(SMALL, np.int32([8, 9]))
    np.testing.assert_array_equal(mapped, small_expected([8, 9], 4))
    np.testing.assert_array_equal(chosen, np.arange(37) == mapped[0, 0])
    assert none.shape == (0, 2)


def test_vmap_is_one_call_and_rows_may_be_symbolic():
    function = jax.vmap(lambda logits, k: sample(logits, 1, 2, top_k=k), (None, 0))
    assert oracle.cuda_calls(function, SMALL, np.int32([1, 2, 3])) == ["sample"]
    logits = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 2, 37"), SMALL.dtype)
    exported = jax.export.export(jax.jit(lambda x: sample(x, [1, 2], 3, implementation="xla")))(logits)
    np.testing.assert_array_equal(exported.call(SMALL), small_expected([1, 2], 3))


def test_on_a_mesh_rows_stay_split():
    mesh = Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("dp", "tp"), axis_types=(AxisType.Explicit,) * 2)
    logits = jax.device_put(
        np.pad(SMALL, [(0, 0), (0, 0), (0, 1)], constant_values=-np.inf), NamedSharding(mesh, P("dp", None, "tp"))
    )
    seeds = jax.device_put(np.int32([[1], [2]]), NamedSharding(mesh, P("dp")))
    with jax.set_mesh(mesh):
        got = jax.jit(lambda logits, seeds: sample(logits, seeds, [3, 4], top_k=9, top_p=0.75))(logits, seeds)
    assert got.sharding.spec == P("dp", None)
    np.testing.assert_array_equal(got, small_expected([[1], [2]], [3, 4], top_k=9, top_p=0.75))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"logits": np.ones((3, 5), "i4")}, "logits is int32"),
        ({"logits": np.ones((3, 0), "f4")}, r"logits has shape \(3, 0\)"),
        ({"logits": np.ones(2**20 + 1, "f2")}, "logits has .* 1 to 1048576 tokens"),
        ({"seeds": None}, "seeds is None"),
        ({"seeds": 1.0}, "seeds is float64; it must be an integer type"),
        ({"seeds": 2**64}, r"seeds has 18446744073709551616; a seed must be from 0 to 2\*\*64 - 1"),
        ({"seeds": np.array([1, -1, 1])}, r"seeds is negative at \[1\]"),
        ({"seeds": np.ones((3, 2), "i4")}, r"seeds is int32 \(3, 2\); .* or uint32 \(3, 2\)"),
        ({"seeds": np.ones(2, "u4")}, r"the shape of seeds is \(2,\); it must broadcast to the rows of logits, \(3,\)"),
        ({"positions": np.ones((3, 1), "i4")}, r"the shape of positions is \(3, 1\)"),
        ({"positions": 2**31}, "positions is too large"),
        ({"positions": -(2**32)}, "positions is too small"),
        ({"temperature": [1, -0.5, 1]}, r"temperature is -0.5 at \[1\]; it must be 0, or from 1e-30 to 1e30"),
        ({"temperature": 1e-60}, "temperature is 1e-60"),
        ({"top_k": -1}, "top_k is -1; it must be at least 1, or 0 or None"),
        ({"top_k": 2.0}, "top_k is float64"),
        ({"top_p": np.nan}, "top_p is nan; it must be from 0 to 1"),
        ({"min_p": 1.5}, "min_p is 1.5; it must be from 0 to 1"),
    ],
)
def test_mistakes_fail_at_trace_time(changes, message):
    with pytest.raises((TypeError, ValueError), match=f"sample: {message}"):
        jax.eval_shape(lambda: sample(**{"logits": jnp.ones((3, 5)), "seeds": 0, "positions": 0} | changes))
