"""`gated_delta_rule` against float64, and its promise that a token's bits depend on its sequence alone."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from delta_oracle import Layer
from oracle import bits, relative_error

from jax_nvfp4 import DeltaState, chain, gated_delta_rule, matmul, quantize

BOUND = 2e-5
SMALL = Layer.random(np.random.default_rng(0), 2, 4)


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def inputs(*rows, layer=SMALL, dtype="f4", seed=1):
    return layer.inputs(np.random.default_rng(seed), *rows, dtype=dtype)


def pool(slots, layer=SMALL):
    """Full of NaN, so that whatever reads a slot that it should not is spoiled."""
    shapes = jax.eval_shape(lambda: DeltaState.create(slots, layer.key_heads, layer.value_heads))
    return jax.tree.map(lambda leaf: np.full(leaf.shape, np.nan, leaf.dtype), shapes)


def slot(state, index):
    return jax.tree.map(lambda leaf: leaf[index], state)


@functools.partial(jax.jit, static_argnums=0)
def _call(options, *arguments, **arrays):
    return gated_delta_rule(*arguments, **arrays, **dict(options))


def run(x, state, slots, starts, layer=SMALL, lengths=None, save_slots=None, **options):
    """The result, in float32 by default, and the pool."""
    lengths = np.full(len(slots), 2**30) if lengths is None else lengths  # so that fewer programs are compiled
    save_slots = None if save_slots is None else np.int32(save_slots)
    arrays = {"lengths": np.int32(lengths), "save_slots": save_slots, **layer.weights}
    options = tuple(sorted(({"out_dtype": "float32"} | options).items()))
    return jax.device_get(_call(options, x, state, np.int32(slots), np.int32(starts), **arrays))


def assert_same(got, want, implementation="cuda"):
    """To the bit, for the kernels."""
    for own, other in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert np.isfinite(other).all()
        if implementation == "cuda":
            np.testing.assert_array_equal(bits(own), bits(other))
        else:
            assert relative_error(own, other) <= BOUND


def is_untouched(state, slots):
    return all(np.isnan(leaf[slots]).all() for leaf in jax.tree.leaves(state))


# Accuracy


@pytest.mark.parametrize(
    ("heads", "dtype", "options"),
    [
        on_gpu((1, 1), "float16", {"eps": 0.01}),
        on_gpu((16, 48), "bfloat16", {}),
        ((2, 6), "bfloat16", {"tiled_heads": True, "eps": 1e-3}),
        ((2, 4), "float32", {}),
    ],
    ids=str,
)
def test_a_prefill_and_a_step_against_float64(heads, dtype, options, implementation):
    layer = Layer.random(np.random.default_rng(0), *heads)
    layer = layer._replace(weights={name: array.astype(dtype) for name, array in layer.weights.items()})
    x = inputs(1, 38, layer=layer, dtype=dtype)
    call = functools.partial(run, slots=[1], layer=layer, implementation=implementation, **options)
    first, state = call(x[:, :-1], pool(2, layer), starts=[0])
    last, state = call(x[:, -1:], state, starts=[37])
    want, matrices = layer.expected(x[0], **options)
    assert relative_error(first[0], want[:-1]) <= BOUND and relative_error(last[0], want[-1:]) <= BOUND
    assert relative_error(state.recurrent[1], matrices) <= BOUND and is_untouched(state, 0)
    np.testing.assert_array_equal(state.conv[1], x[0, [36, 37, 34, 35], : layer.cuts[0]].astype("f4"))


@pytest.mark.gpu
def test_the_error_after_32768_tokens():
    """One of the two heads remembers about 10,000 tokens."""
    layer = Layer.random(np.random.default_rng(0), 1, 2)
    x = inputs(1, 32768, layer=layer, dtype="bfloat16")
    got, state = run(x, pool(1, layer), [0], [0], layer)
    want, matrices = layer.expected(x[0])
    errors = relative_error(got[0, -256:], want[-256:]), relative_error(state.recurrent[0], matrices)
    print(f"the last results' error is {errors[0]:.1e}, and the state's {errors[1]:.1e}")
    assert max(errors) <= 5e-3


@pytest.mark.parametrize("tokens", [on_gpu(1), 5])
def test_projections_apart_or_joined_and_the_rounding(tokens, implementation):
    x = inputs(2, tokens, dtype="bfloat16")
    call = functools.partial(run, state=pool(2), slots=[0, 1], starts=[0, 0], implementation=implementation)
    want = call(x)
    qkv, z, a, b = np.split(x, SMALL.cuts[:-1], axis=-1)
    assert_same(call((qkv, z.astype("f4"), a, b.astype("f4"))), want, implementation)
    rounded, _ = call(np.split(x, SMALL.cuts[1:2], axis=-1), out_dtype=None)
    assert rounded.dtype == x.dtype and relative_error(rounded, want[0]) <= 3e-3
    if implementation == "cuda":
        assert_same(rounded, want[0].astype(x.dtype))


# Invariance


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [(2, 4), (16, 32)], ids=str)
def test_decode_and_a_prefill_cut_anywhere_give_the_bits_of_a_whole_one(heads):
    layer, tokens = Layer.random(np.random.default_rng(0), *heads), 41
    x = inputs(1, tokens, layer=layer, dtype="bfloat16")
    want, final = run(x, pool(1, layer), [0], [0], layer)

    state = pool(1, layer)
    for t in range(tokens):
        got, state = run(x[:, t : t + 1], state, [0], [t], layer)
        assert_same(got, want[:, t : t + 1])
    assert_same(state, final)

    # Row i is cut after i tokens.
    cuts = np.arange(tokens + 1)
    first, state = run(x.repeat(len(cuts), axis=0), pool(len(cuts), layer), cuts, 0 * cuts, layer, lengths=cuts)
    rest, state = run(np.stack([np.roll(x[0], -cut, axis=0) for cut in cuts]), state, cuts, cuts, layer, tokens - cuts)
    for cut in cuts:
        assert_same(np.concatenate([first[cut, :cut], rest[cut, : tokens - cut]]), want[0])
        assert_same(slot(state, cut), slot(final, 0))


@pytest.mark.gpu
@pytest.mark.parametrize("sequences", [3, 150])  # few are decoded by clusters
def test_a_batch_changes_no_bit(sequences):
    rng = np.random.default_rng(0)
    x, slots, lengths = inputs(sequences, 20), rng.permutation(sequences), rng.integers(0, 20, sequences)
    x[1] = np.nan
    prompts, state = run(x, pool(sequences), slots, 0 * slots, lengths=lengths)
    steps, state = run(x[np.arange(sequences), lengths, None], state, slots, lengths)
    for row in (0, *range(2, sequences, 7)):
        want, alone = run(x[row, None], pool(1), [0], [0], lengths=[lengths[row] + 1])
        assert_same(np.concatenate([prompts[row, : lengths[row]], steps[row]]), want[0, : lengths[row] + 1])
        assert_same(slot(state, slots[row]), slot(alone, 0))


# Slots


@pytest.mark.parametrize("tokens", [1, 5])
def test_padding_gives_zeros_and_touches_no_state(tokens, implementation):
    x, length = inputs(4, tokens), (tokens + 1) // 2
    x[0, length:] = x[1:] = np.nan
    lengths, starts = [length, 0, tokens, -3], [0, 0, -1, 0]
    got, state = run(x, pool(4), [0, 0, 1, 2], starts, lengths=lengths, implementation=implementation)
    want, matrices = SMALL.expected(x[0, :length])
    assert relative_error(got[0, :length], want) <= BOUND and relative_error(state.recurrent[0], matrices) <= BOUND
    assert not got[0, length:].any() and not got[1:].any()
    assert np.isfinite(state.conv[0]).all() and is_untouched(state, [1, 2, 3])


@pytest.mark.parametrize("tokens", [1, 5])
def test_position_zero_resets_a_slot(tokens, implementation):
    call = functools.partial(run, inputs(4, tokens), slots=range(4), starts=[0] * 4, implementation=implementation)
    _, used = run(inputs(4, tokens, seed=2), pool(4), range(4), [0] * 4, implementation=implementation)
    assert_same(call(used), call(pool(4)))


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_slot_outside_the_pool_gives_nan_and_stores_nothing(tokens, implementation):
    call = functools.partial(run, inputs(4, tokens), pool(4), implementation=implementation)
    got, state = call([-1, 4, 2**31 - 1, 3], [0, 5, 5, 0])
    assert np.isnan(got[:3]).all() and np.isfinite(got[3]).all() and is_untouched(state, [0, 1, 2])
    saves = np.full((4, tokens), -1)
    saves[0, -1] = 4
    got, state = call(range(4), [0] * 4, save_slots=saves)
    assert (np.isnan(got) == (saves == 4)[..., None]).all() and is_untouched(state, [0, 1, 2, 3])


@pytest.mark.parametrize(("prompt", "draft"), [on_gpu(1, 1), on_gpu(2, 19), (5, 4)])
def test_the_last_tokens_can_be_dropped(prompt, draft, implementation):
    """The state after each token of a draft gets a slot. Row i then goes on as if only i had been accepted."""
    x, other = inputs(1, prompt + draft), inputs(1, 1, seed=2)
    call, kept = functools.partial(run, implementation=implementation), np.arange(draft + 1)
    _, state = call(x[:, :prompt], pool(draft + 1), [0], [0])
    _, state = call(x[:, prompt:], state, [0], [prompt], save_slots=kept[None, 1:])
    got, state = call(other.repeat(len(kept), axis=0), state, kept, prompt + kept)

    whole = np.pad(x, [(0, 0), (0, 1), (0, 0)]).repeat(len(kept), axis=0)
    whole[kept, prompt + kept] = other[0]
    want, final = call(whole, pool(draft + 1), kept, 0 * kept, lengths=prompt + kept + 1)
    assert_same((got[:, 0], state), (want[kept, prompt + kept], final), implementation)


@pytest.mark.parametrize("rows", [(0, 3), (2, 0)])
def test_no_tokens(rows, implementation):
    got, state = run(inputs(*rows), pool(2), range(rows[0]), [0] * rows[0], implementation=implementation)
    assert got.shape == (*rows, 512) and is_untouched(state, [0, 1])


# With JAX


@pytest.mark.parametrize("tokens", [1, on_gpu(9)])
def test_in_a_chain_and_a_loop(tokens, implementation):
    """Each kernel of the chain starts before the one before it has ended, and the pool is updated in place."""
    rng, options = np.random.default_rng(0), {"implementation": implementation}
    weights = [quantize(rng.normal(0, 0.1, shape).astype("f4"), "bf16") for shape in [(64, SMALL.cuts[-1]), (512, 64)]]

    def layer(x, state, starts, slots, weights, own):
        y, state = gated_delta_rule(matmul(x, weights[0], **options), state, slots, starts, **own, **options)
        return matmul(y, weights[1], **options), state

    def steps(layer, x, state, *rest):
        return jax.lax.fori_loop(0, 6, lambda i, both: layer(*both, jnp.full(2, i * tokens), *rest), (x, state))

    arguments = rng.normal(size=(2, tokens, 64)).astype("f4"), pool(2), np.int32([1, 0]), weights, SMALL.weights
    apart, chained = (jax.jit(steps, static_argnums=0)(one, *arguments) for one in (layer, chain(layer)))
    assert_same(chained, apart, implementation)


def test_on_a_mesh_each_device_has_the_whole_pool():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    x, state = inputs(2, 1), pool(2)
    call = functools.partial(gated_delta_rule, slots=np.arange(2), starts=np.zeros(2, int), **SMALL.weights)
    with jax.set_mesh(mesh):
        got, _ = jax.jit(call)(*jax.device_put((x, state), (jax.P("x"), jax.P())))
        with pytest.raises(ValueError, match="must be whole on each device"):
            call(x, jax.device_put(state, jax.P("x")))
    assert relative_error(np.asarray(got)[1], SMALL.expected(x[1])[0]) <= BOUND


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": inputs(2, 3)[..., 1:]}, r"x has \[1543\] features, but the state has 2 key heads and 4 value heads"),
        ({"x": np.split(inputs(2, 3), [128], axis=-1)}, r"must have \[1024, 512, 4, 4\], in that order"),
        ({"x": inputs(2)}, r"x has shape \(2, 1544\); every array of x must be \[sequences, tokens, features\]"),
        ({"x": inputs(2, 3).astype("i4")}, "x is int32"),
        ({"state": (1, 2)}, "state is a tuple; make one with DeltaState.create"),
        ({"state": dataclasses.replace(pool(2), conv=pool(3).conv)}, r"state.conv \(3, 4, 1024\); they must be"),
        ({"state": jax.tree.map(np.float16, pool(2))}, "state.recurrent is float16"),
        ({"slots": np.arange(3)}, r"slots has shape \(3,\); it must be \(2,\)"),
        ({"starts": np.zeros(2, "f4")}, "starts is float32"),
        ({"save_slots": np.arange(2)}, r"save_slots has shape \(2,\); it must be \(2, 3\)"),
        ({"conv": np.ones((4, 1024), "f4")}, r"conv has shape \(4, 1024\); it must be \(1024, 4\)"),
        ({"a_log": np.ones(2, "f4")}, "one per value head"),
        ({"eps": 0}, "eps is 0"),
        ({"tiled_heads": 1}, "tiled_heads is 1; it must be True or False"),
    ],
)
def test_errors(changes, message):
    arguments = {"x": inputs(2, 3), "state": pool(2), "slots": np.arange(2), "starts": np.arange(2), **SMALL.weights}
    with pytest.raises((TypeError, ValueError), match=f"gated_delta_rule: .*{message}"):
        gated_delta_rule(**arguments | changes)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((0, 1, 1), "slots is 0"), ((1, 2, 3), "multiple of key_heads"), ((1.5, 1, 1), "must be integers")],
)
def test_a_pool_of_bad_sizes(sizes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        DeltaState.create(*sizes)
