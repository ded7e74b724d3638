"""The gradients of `fused_qkv`, `paged_attention` and `gated_delta_rule`, against those of plain float64 models."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from delta_oracle import Layer
from gradients_oracle import K_SCALE, V_SCALE, exact_attention, exact_delta, exact_gradients, exact_qkv, rounded
from oracle import activations, bits, random_weight, relative_error

from jax_nvfp4 import DeltaState, PagedKVCache, chain, fused_qkv, gated_delta_rule, paged_attention, shard
from jax_nvfp4._ops import attention, attention_backward, attention_cudnn, attention_reference, delta_backward

E4M3 = "float8_e4m3fn"
BOUND = 2e-2
TIGHT = 5e-3  # where only the gradient itself is rounded, and a GPU multiplies in TF32


@pytest.fixture
def small_blocks(monkeypatch):
    """So that short sequences have several, and a last one that is not full."""
    monkeypatch.setattr(attention_reference, "_MOST_QUERIES", 9)
    monkeypatch.setattr(attention_backward, "_MOST_QUERIES", 9)
    monkeypatch.setattr(attention_backward, "_MOST_KEYS", 10)
    monkeypatch.setattr(delta_backward, "_MOST_CHUNKS", 2)


def normal(seed, **shapes):
    """By name, from `(shape, dtype)`."""
    return {name: activations(*kind, seed + i) for i, (name, kind) in enumerate(shapes.items())}


def gradients(function, point, cotangents):
    """With the first result as `value`, which must have the plain call's bits."""

    @jax.jit  # one program, since XLA may give the reference's sums another order in each
    def run(point, cotangents):
        out, pull = jax.vjp(lambda arrays: function(**arrays), point)
        return function(**point), out, *pull(cotangents)

    plain, out, found = jax.device_get(run(point, cotangents))
    jax.tree.map(lambda got, want: np.testing.assert_array_equal(bits(got), bits(want)), out, plain)
    return found | {"value": jax.tree.leaves(out)[0]}


def assert_close(got, want, bound):
    errors = {name: relative_error(got[name], want[name]) for name in want}
    report = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    assert all(error <= bound for error in errors.values()), report


# Attention

# The first two sequences share a page. The second ends in padding, and the third is nothing else.
TABLE = np.int32([[4, 1, 3], [4, 2, -1], [0, 0, 0]])
POSITIONS = np.int32([np.arange(17, 42), [*range(16, 30), *[-1] * 11], [-1] * 25])
SLOTS = np.where(POSITIONS < 0, -1, np.take_along_axis(TABLE, POSITIONS.clip(0) // 16, axis=1) * 16 + POSITIONS % 16)


def padded(array):
    return np.where((POSITIONS < 0).reshape(3, 25, *[1] * (array.ndim - 2)), np.nan, array).astype(array.dtype)


def pages(dtype, head_dim=64):
    """With NaN in every slot that no query reads."""
    k, v = activations((2, 5, 16, 2, head_dim), "f4") * np.float32([50, 3]).reshape(2, 1, 1, 1, 1)
    for array in (k, v):
        array[0] = array[3, 10:] = array[2, 14:] = np.nan
    return {"k": k.astype(dtype), "v": v.astype(dtype)}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("dtype", "head_dim", "options"), [(E4M3, 512, {}), ("bfloat16", 64, {"window": 12, "soft_cap": 2.0})]
)
def test_attention(dtype, head_dim, options, implementation):
    shape = (3, 25, 6, head_dim)
    arrays = jax.tree.map(padded, normal(0, q=(shape, "bfloat16"), gate=(shape, "float16"), dy=(shape, "f4")))
    dy = arrays.pop("dy")
    extras = {"gate": arrays["gate"], "sinks": np.float32([-np.inf, 0, 1, 2, 3, -1])} if options else {}
    point = {"q": arrays["q"], **pages(dtype, head_dim), **extras}

    def run(q, k, v, **extras):
        cache = PagedKVCache(k, v, K_SCALE, V_SCALE)
        given = {"out_dtype": "float32", "implementation": implementation, **options, **extras}
        return paged_attention(q, cache, TABLE, POSITIONS, **given)

    got = gradients(run, point, dy)
    model = functools.partial(exact_attention, table=TABLE, positions=POSITIONS, **options)
    assert_close(got, exact_gradients(model, point, dy), TIGHT)
    assert not got["q"][POSITIONS < 0].any() and not got["k"][np.isnan(point["k"])].any()


def test_a_bad_value_spoils_the_gradients_of_just_the_queries_that_see_it():
    cache = pages("bfloat16")
    cache["v"][3, 5, 1, 7] = np.inf  # position 37 of the first sequence, in the second KV head
    cache, q = PagedKVCache(**cache, k_scale=K_SCALE, v_scale=V_SCALE), activations((3, 25, 2, 64))
    dq = jax.jit(jax.grad(lambda q: paged_attention(q, cache, TABLE, POSITIONS, out_dtype="float32").sum()))(q)
    want = np.broadcast_to((POSITIONS >= 37)[..., None, None] & (np.arange(2) == 1)[:, None], q.shape)
    np.testing.assert_array_equal(np.isnan(dq), want)


# cuDNN's backward pass

# The first two sequences share a page, and the second ends in padding. The third is padding but for a few queries.
LONG_TABLE = np.int32([[4, 1, 3, 9, 7], [4, 2, 8, -1, -1], [5, 6, 10, 11, 99]])
STEPS = np.arange(70, dtype="i4")
IN_PLACE = np.where([STEPS < 70, STEPS < 41, STEPS % 30 == 3], STEPS, -1)
SHIFTED = np.where(IN_PLACE > 0, IN_PLACE - 1, -1)


@pytest.fixture(params=["xla", pytest.param("cudnn", marks=pytest.mark.gpu)])
def fused_attention(request, monkeypatch):
    """Where there is no cuDNN, XLA's attention stands in for it."""
    if request.param == "xla":
        monkeypatch.setattr(attention_cudnn, "_head_sizes", lambda: (64, 128, 256))
        stand_in = functools.partial(attention_cudnn._attend, implementation="xla")
        monkeypatch.setattr(attention_cudnn, "_attend", stand_in)
        run = functools.partial(attention._PULLBACK._run, attention_cudnn.backward)
        monkeypatch.setattr(attention._PULLBACK._backward, "reference", run)
    return request.param


@pytest.mark.parametrize(
    ("dtype", "head_dim", "options"), [("bfloat16", 64, {"window": 12}), ("bfloat16", 256, {}), (E4M3, 128, {})]
)
def test_attention_on_both_sides_of_the_switch_to_cudnn(dtype, head_dim, options, fused_attention, monkeypatch):
    """One program. The block loop is made to give `q` twice its gradient, which shows who ran."""
    in_blocks = attention_backward.backward

    def marked(*arguments, **kept):
        found = in_blocks(*arguments, **kept)
        return found | {"q": 2 * found["q"]}

    monkeypatch.setattr(attention_backward, "backward", marked)
    if head_dim not in attention_cudnn._head_sizes() and head_dim == 256:
        pytest.skip("cuDNN has no backward pass for such heads on this GPU")
    shape = (3, 70, 4, head_dim)
    arrays = normal(0, q=(shape, "f4" if dtype == E4M3 else "bfloat16"), gate=(shape, "f4"), dy=(shape, "bfloat16"))
    k, v = activations((2, 12, 16, 2, head_dim), "f4") * np.float32([50, 3]).reshape(2, 1, 1, 1, 1)
    for array in (k, v):  # where no query reads
        array[0] = array[7, 6:] = array[8, 9:] = np.nan
        if options:
            array[5, 4:] = np.nan

    @jax.jit
    def found(point, positions, dy):
        def run(point):
            cache = PagedKVCache(point["k"], point["v"], K_SCALE, V_SCALE)
            given = {"gate": point["gate"], "out_dtype": "bfloat16", **options}
            return paged_attention(point["q"], cache, LONG_TABLE, positions, **given)

        return jax.vjp(run, point)[1](dy)[0]

    for positions, factor in ((IN_PLACE, 1), (SHIFTED, 2)):
        is_padding = positions[..., None, None] < 0
        point = {name: np.where(is_padding, np.nan, array).astype(array.dtype) for name, array in arrays.items()}
        dy, point = point.pop("dy"), point | {"k": k.astype(dtype), "v": v.astype(dtype)}
        got = jax.device_get(found(point, positions, dy))
        model = functools.partial(exact_attention, table=LONG_TABLE.clip(0, 11), positions=positions, **options)
        want = exact_gradients(model, point, dy)
        assert_close(got, {name: want[name] * (factor if name == "q" else 1) for name in got}, BOUND)
        assert not got["q"][positions < 0].any() and not got["k"][np.isnan(k)].any()

    point = arrays | {"k": k.astype(dtype), "v": v.astype(dtype)}
    point["v"][9, 5, 1, 7] = np.nan  # position 53 of the first sequence, in the second KV head
    dy = point.pop("dy")
    sees_it = (np.arange(3) == 0)[:, None] & np.isin(STEPS - 53, range(options.get("window", 70)))
    want = np.broadcast_to(sees_it[..., None, None] & (np.arange(4) >= 2)[:, None], shape)
    np.testing.assert_array_equal(np.isnan(found(point, IN_PLACE, dy)["q"]), want)


def long_loss(q, k, **options):
    positions = jnp.broadcast_to(jnp.arange(q.shape[1], dtype=jnp.int32), q.shape[:2])
    cache = PagedKVCache(k, k, K_SCALE, V_SCALE)
    return paged_attention(q, cache, positions[:, ::16] // 16, positions, **options).astype("f4").sum()


def test_a_vmap_over_queries_alone_gives_each_example_its_own_gradient_of_the_cache():
    q, k = activations((2, 1, 16, 2, 64), "f4"), activations((1, 16, 1, 64))
    gradient = jax.grad(long_loss, 1)
    both, second = jax.jit(lambda q: (jax.vmap(gradient, (0, None))(q, k), gradient(q[1], k)))(q)
    assert relative_error(both[1], np.asarray(second, "f8")) <= TIGHT


def calls_cudnn(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert "CustomSPMDPartitioning" not in text
    return "__cudnn$fmhaSoftmaxBackward" in text


def test_which_calls_are_lowered_to_cudnn(monkeypatch):
    if jax.default_backend() != "gpu":
        monkeypatch.setattr(attention_cudnn, "_head_sizes", lambda: (64, 128))
        monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)
    q, k = np.ones((2, 64, 2, 64), "bfloat16"), np.ones((4, 16, 1, 64), "bfloat16")
    gradient = jax.grad(long_loss, (0, 1))
    assert calls_cudnn(gradient, q, k) and calls_cudnn(jax.vmap(gradient, (0, None)), q[None], k)
    for options in ({"soft_cap": 2.0}, {"sinks": np.ones(2, "f4")}, {"out_dtype": "f4"}, {"implementation": "xla"}):
        assert not calls_cudnn(functools.partial(gradient, **options), q, k)
    assert not calls_cudnn(gradient, q[:, :63], k) and not calls_cudnn(gradient, q, k.astype("float16"))
    for count in (1, 2):
        mesh = jax.make_mesh((count,), ("data",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:count])
        with jax.set_mesh(mesh):
            assert calls_cudnn(gradient, jax.device_put(q, jax.P("data")), k)
    jax.export.export(jax.jit(gradient), platforms=["cuda"])(q, k)


# A layer of attention

K, WIDTHS = 96, (256, 128, 128)
ANGLES = np.random.default_rng(0).uniform(0, 100, (3, 25, 24))
ROPE = np.cos(ANGLES).astype("f4"), np.sin(ANGLES).astype("f4")


def layer_inputs():
    gains = {"norm": (K, "f4"), "q_norm": (64, "f4"), "k_norm": (64, "bfloat16")}
    point = normal(0, x=((3, 25, K), "f4"), bias=(512, "f4"), addend=((3, 25, 512), "bfloat16"), **gains)
    return point | {name: padded(point[name]) for name in ("x", "addend")}


def test_fused_qkv_of_three_formats_and_the_cache_that_it_is_given(implementation):
    pairs = [random_weight(format, K, n) for format, n in zip(("nvfp4", "bf16", "Q8_0"), WIDTHS, strict=True)]
    weights, dense = tuple(w for w, _ in pairs), np.concatenate([values for _, values in pairs], axis=1)
    point = layer_inputs() | pages("bfloat16")
    point["x"] = np.nan_to_num(point["x"])  # these weights each take a `matmul`, which knows nothing of padding
    dq, dk, dv = normal(9, q=((3, 25, 4, 64), "f4"), **dict.fromkeys("kv", ((5, 16, 2, 64), "bfloat16"))).values()
    cotangents = (dq * (SLOTS >= 0)[..., None, None], dk, dv)

    def run(x, k, v, **arrays):
        cache = PagedKVCache(k, v, K_SCALE, V_SCALE)
        q, cache = fused_qkv(x, weights, cache, SLOTS, rope=ROPE, v_norm=True, implementation=implementation, **arrays)
        return q, cache.k, cache.v

    want = exact_gradients(functools.partial(exact_qkv, dense, SLOTS, ROPE), point, cotangents)
    del want["value"]  # which is NaN in the padding
    assert_close(gradients(run, point, cotangents), want, TIGHT)


@pytest.mark.parametrize("out_dtype", ["float16", "float32"])
def test_fused_qkv_with_q_in_another_dtype(out_dtype, implementation):
    w, dense = random_weight("nvfp4", K, sum(WIDTHS))
    point = layer_inputs() | pages("bfloat16")
    point["x"] = point["x"].astype("bfloat16")
    dq, dk, dv = normal(9, q=((3, 25, 4, 64), out_dtype), **dict.fromkeys("kv", ((5, 16, 2, 64), "bfloat16"))).values()
    cotangents = (dq * (SLOTS >= 0)[..., None, None], dk, dv)
    options = {"rope": ROPE, "v_norm": True, "out_dtype": out_dtype, "implementation": implementation}

    def run(x, k, v, **arrays):
        q, cache = fused_qkv(x, w, PagedKVCache(k, v, K_SCALE, V_SCALE), SLOTS, **options, **arrays)
        return q, cache.k, cache.v

    want = exact_gradients(functools.partial(exact_qkv, dense, SLOTS, ROPE), point, cotangents)
    del want["value"]  # which is NaN in the padding
    assert_close(gradients(run, point, cotangents), want, TIGHT)


def attention_layer(w, cache, x, addend, cuts=(), implementation=None, q_scale=None, **arrays):
    """`cuts` makes several calls of `fused_qkv`."""
    given, queries = {"q_scale": q_scale, "implementation": implementation}, []
    for some in map(slice, (0, *cuts), (*cuts, None)):
        own = {"addend": addend[:, some], "rope": [table[:, some] for table in ROPE]}
        q, cache = fused_qkv(x[:, some], w, cache, SLOTS[:, some], v_norm=True, **own, **given, **arrays)
        queries.append(q)
    q = jnp.concatenate(queries, axis=1) if cuts else q
    return paged_attention(q, cache, TABLE, POSITIONS, out_dtype="float32", **given), cache


def exact_layer_gradients(dense, dtype, point, dy, q_scale=None):
    def model(**arrays):
        before = {name: jnp.nan_to_num(array.astype("f8")) for name, array in pages(dtype).items()}
        q, k, v = exact_qkv(dense, SLOTS, ROPE, dtype=dtype, **before, **arrays)
        return exact_attention(rounded(q / q_scale, E4M3) * q_scale if q_scale else q, k, v, TABLE, POSITIONS)

    return exact_gradients(model, point, dy)


@pytest.mark.parametrize(("dtype", "options"), [("float16", {"cuts": [7]}), (E4M3, {"q_scale": 0.05})])
def test_a_tiny_gradient_gets_through_a_narrow_cache(dtype, options, implementation):
    """As the decoder has it: in a chain, under `checkpoint`, and with the cache as a result that nothing reads."""
    (w, dense), point = random_weight("nvfp4", K, 512), layer_inputs()
    cache, dy = PagedKVCache(**pages(dtype), k_scale=K_SCALE, v_scale=V_SCALE), 1e-9 * activations((3, 25, 4, 64), "f4")
    layer = jax.checkpoint(chain(functools.partial(attention_layer, implementation=implementation, **options)))
    got = gradients(lambda **arrays: layer(w, cache, **arrays)[0], point, dy)
    assert_close(got, exact_layer_gradients(dense, dtype, point, dy, options.get("q_scale")), BOUND)


def test_a_layer_split_by_heads_with_a_gradient_for_each_example():
    mesh = jax.make_mesh((2,), ("tp",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    (w, dense), point = random_weight("nvfp4", K, 512), layer_inputs()
    dy = activations((2, 3, 25, 4, 64), "f4")

    def loss(x, dy, w, cache):
        return (attention_layer(w, cache, **point | {"x": x})[0] * dy).sum()

    with jax.set_mesh(mesh):
        split = shard(w, jax.P(None, "tp"), sections=WIDTHS)
        cache = PagedKVCache(**jax.device_put(pages(E4M3), jax.P(None, None, "tp")), k_scale=K_SCALE, v_scale=V_SCALE)
        got = jax.jit(jax.vmap(jax.grad(loss), (None, 0, None, None)))(point["x"], dy, split, cache)
    assert relative_error(np.asarray(got)[1], exact_layer_gradients(dense, E4M3, point, dy[1])["x"]) <= BOUND


# The delta rule

DELTA = Layer.random(np.random.default_rng(0), 2, 4)


@pytest.mark.usefixtures("small_blocks")
def test_the_delta_rule(implementation):
    """One row goes on from its slot, and one starts anew in a slot of NaN. The third is padding, with NaN there too."""
    slots, starts, lengths = np.int32([[2, 0, 3], [6, 0, -1], [139, 2, 139]])
    is_real = (np.arange(141) < lengths[:, None]) & (starts[:, None] >= 0)
    x, dy = (
        np.where(is_real[..., None], array, np.nan)
        for array in (DELTA.inputs(np.random.default_rng(1), 3, 141), activations((3, 141, 512), "f4"))
    )
    pool = {"recurrent": ((4, 4, 128, 128), "f4"), "ring": ((4, 4, 1024), "f4")}
    point = {"qkvz": x[..., :-8].astype("bfloat16"), "ab": x[..., -8:], **normal(2, **pool), **DELTA.weights}
    for name in pool:
        point[name][[0, 3]] = np.nan
    cotangents = (dy, *normal(4, **pool).values())

    def run(qkvz, ab, recurrent, ring, **weights):
        given = {"lengths": lengths, "tiled_heads": True, "out_dtype": "float32", "implementation": implementation}
        out, state = gated_delta_rule((qkvz, ab), DeltaState(recurrent, ring), slots, starts, **given, **weights)
        return out, state.recurrent, state.conv

    def model(qkvz, ab, recurrent, ring, **weights):
        x, out = jnp.concatenate([qkvz, ab], axis=-1), jnp.zeros(dy.shape)
        for row, (slot, start, length) in enumerate(zip(slots[:2], starts[:2], lengths[:2], strict=True)):
            own = recurrent[slot] * (start > 0), ring[slot] * (start > 0)
            y, matrix, inputs = exact_delta(DELTA, x[row, :length], *own, start, **weights)
            out, recurrent, ring = (
                out.at[row, :length].set(y),
                recurrent.at[slot].set(matrix),
                ring.at[slot].set(inputs),
            )
        return out, recurrent, ring

    got, want = gradients(run, point, cotangents), exact_gradients(model, point, cotangents)
    assert_close(got, want, TIGHT)
    for name in pool:  # by itself, since the slots that pass their cotangents on would hide it
        assert relative_error(got[name][2], want[name][2]) <= TIGHT


# Memory, and what is refused


def attention_loss(q, k):
    positions = jnp.arange(q.shape[1], dtype=jnp.int32)[None]
    cache = PagedKVCache(k, k, K_SCALE, V_SCALE)
    return paged_attention(q, cache, positions[:, ::16] // 16, positions, out_dtype="float32").sum()


def delta_loss(x, **options):
    zero = np.zeros(1, "i4")
    return gated_delta_rule(x, DeltaState.create(1, 2, 4), zero, zero, **DELTA.weights, **options)[0].sum()


@pytest.mark.parametrize(
    ("loss", "shapes", "most"),
    [
        (attention_loss, lambda n: [(1, n, 2, 64), (n // 16, 16, 1, 64)], 32768),  # all the scores would take 196,608
        (delta_loss, lambda n: [(1, n, DELTA.cuts[-1])], 32768),  # and a state 262,144
    ],
    ids=["attention", "delta"],
)
def test_the_backward_pass_takes_few_bytes_for_each_further_token(loss, shapes, most):
    def temporary(tokens):
        arrays = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes(tokens)]
        compiled = jax.jit(jax.value_and_grad(loss, range(len(arrays)))).lower(*arrays).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert 0 < temporary(16384) - temporary(8192) <= 8192 * most


def step(x, cache, q_scale=None, softmax_scale=None, write=fused_qkv):
    zeros = np.zeros((1, 1), "i4")
    q, cache = write(x, oracle.ones(192), cache, zeros, q_scale=q_scale)
    out = paged_attention(q, cache, zeros, zeros, q_scale=q_scale, softmax_scale=softmax_scale, out_dtype="float32")
    return out.sum(), cache


def test_under_grad_the_same_kernels_run():
    x, cache = np.ones((1, 1, 256), "f4"), PagedKVCache.create(1, 16, 1, 64)
    calls = oracle.cuda_calls(jax.value_and_grad(step, has_aux=True), x, cache)
    assert calls == ["fused_qkv", "paged_attention"]
    assert oracle.cuda_calls(jax.value_and_grad(delta_loss), np.ones((1, 9, 1544), "f4")) == ["gated_delta_rule"]


NARROW = r"float8_e4m3fn, which cannot hold a gradient.*use a bfloat16 cache"
REFUSED = {
    "fused_qkv has no derivative in cache.k_scale": lambda x, cache: step(
        x, dataclasses.replace(cache, k_scale=x.sum())
    ),
    "fused_qkv has no derivative in q_scale": lambda x, cache: step(x, cache, q_scale=x.sum()),
    "paged_attention has no derivative in q_scale or softmax_scale": lambda x, cache: step(x, cache, None, x.sum()),
    "paged_attention has no derivative in cache.v_scale": lambda x, cache: [
        paged_attention(np.ones((1, 1, 1, 64), "f4"), dataclasses.replace(cache, v_scale=x.sum()), [[0]], [[0]]).sum()
    ],
    "fused_qkv: a quantized weight has no derivative": lambda x, cache: [
        fused_qkv(x, dataclasses.replace(oracle.ones(192), _scale=x.sum()), cache, [[0]])[0].sum()
    ],
    f"cache.k has been rounded to {NARROW}": lambda x, cache: [step(x, cache)[1].k.astype("f4").sum()],
    f"rounded to {NARROW}": lambda x, cache: step(x, cache, write=jax.checkpoint(fused_qkv)),
    f"cache depends on what is differentiated, and is {NARROW}": lambda x, cache: [
        jax.lax.scan(lambda cache, _: step(x, cache)[::-1], cache, length=2)[1].sum()
    ],
    "has no second derivative": lambda x, cache: [jax.grad(lambda x: step(x, cache)[0])(x).sum()],
    "no derivative with save_slots": lambda x, cache: [delta_loss(jnp.resize(x, (1, 1, 1544)), save_slots=[[0]])],
}


@pytest.mark.parametrize("message", REFUSED, ids=lambda message: re.sub(r"\W+", " ", message)[:60])
def test_what_has_no_gradient_is_refused(message):
    cache = PagedKVCache.create(1, 16, 1, 64)
    with pytest.raises(TypeError, match=message):
        jax.eval_shape(jax.grad(lambda x: REFUSED[message](x, cache)[0]), np.ones((1, 1, 256), "f4"))


def test_forward_mode_is_refused():
    x = np.ones((1, 1, 1544), "f4")
    with pytest.raises(TypeError, match=r"gated_delta_rule has no derivative in forward mode; use jax\.grad"):
        jax.jit(lambda x: jax.jvp(delta_loss, [x], [x])).lower(x)
