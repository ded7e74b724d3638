"""`PagedKVCache` and `fused_qkv`."""

import dataclasses
import functools

import experts_oracle
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from oracle import activations, bits, relative_error

import jax_nvfp4
from jax_nvfp4 import PagedKVCache, fused_qkv

E4M3 = jnp.float8_e4m3fn
SCALES = (0.011, 0.007, 0.05)  # of Q, K and V: small enough that some values saturate


@dataclasses.dataclass
class Layer:
    formats: tuple
    k: int
    q_heads: int
    kv_heads: int
    head_dim: int
    dtype: str = "bfloat16"
    joined: bool = True
    angles: int | None = None
    v_norm: str | bool | None = None
    """The dtype of its gains, or `True` for a norm without any."""

    def __post_init__(self):
        self.formats = self.formats if isinstance(self.formats, tuple) else (self.formats,) * 3
        self.widths = [heads * self.head_dim for heads in (self.q_heads, self.kv_heads, self.kv_heads)]

    @functools.cached_property
    def weights(self):
        pairs = [
            experts_oracle.random_weight(format, self.k, n, seed)
            for seed, (format, n) in enumerate(zip(self.formats, self.widths, strict=True))
        ]
        sizes = [np.sqrt(self.k * np.mean(values**2)) for _, values in pairs]
        factors = [
            np.float32(rms / size) for rms, size in zip((1, 3, 10), sizes, strict=True)
        ]  # so the global scales differ
        parts = [
            dataclasses.replace(w, _scale=w._scale * factor) for (w, _), factor in zip(pairs, factors, strict=True)
        ]
        dense = np.concatenate([values * factor for (_, values), factor in zip(pairs, factors, strict=True)], axis=1)
        return jax_nvfp4.concatenate(parts) if self.joined else tuple(parts), dense

    def inputs(self, rows):
        rng = np.random.default_rng(rows)
        x = rng.normal(size=(rows, self.k)).astype(self.dtype)
        x[rows // 2 :][1:2] = 0
        angles = rng.uniform(0, 100, (rows, self.angles or self.head_dim // 2))
        gains = {
            name: 2 * activations(self.head_dim, dtype, seed)
            for seed, (name, dtype) in enumerate((("q_norm", "bfloat16"), ("k_norm", "float32")))
        }
        if self.v_norm:
            gains["v_norm"] = self.v_norm is True or 2 * activations(self.head_dim, self.v_norm, 3)
        return x, gains | {"rope": (np.cos(angles).astype("f4"), np.sin(angles).astype("f4"))}

    def cache(self, rows, dtype=E4M3):
        """Full of noise, which must stay where nothing is stored."""
        empty = PagedKVCache.create(rows // 16 + 2, 16, self.kv_heads, self.head_dim, dtype, *SCALES[1:])
        k, v = activations((2, *empty.k.shape), dtype)
        return dataclasses.replace(empty, k=jnp.asarray(k), v=jnp.asarray(v))

    def exact(self, x, q_norm=None, k_norm=None, v_norm=None, rope=None, bias=0):
        y = x.astype("f8") @ self.weights[1] + np.asarray(bias).astype("f8")
        heads = [part.reshape(len(x), -1, self.head_dim) for part in np.split(y, np.cumsum(self.widths)[:2], axis=1)]
        for i, gain in enumerate((q_norm, k_norm, v_norm)):
            if gain is not None:
                heads[i] = oracle.rms_norm(heads[i], gain)
            if rope is not None and i < 2:
                low, high, rest = np.split(heads[i], rope[0].shape[-1] * np.array([1, 2]), axis=-1)
                turned = (low + 1j * high) * (rope[0].astype("f8") + 1j * rope[1].astype("f8"))[:, None]
                heads[i] = np.concatenate([turned.real, turned.imag, rest], axis=-1)
        return heads


LAYERS = {
    "nvfp4": Layer("nvfp4", 2112, 8, 2, 128),
    "nvfp4 apart": Layer("nvfp4", 1040, 3, 1, 64, "float16", joined=False),
    "nvfp4 float32": Layer("nvfp4", 592, 2, 2, 128, "float32"),
    "f16": Layer("f16", 1001, 4, 1, 256, "float16"),
    "f16 bfloat16": Layer("f16", 200, 5, 1, 128, joined=False),
    "bf16": Layer("bf16", 72, 14, 2, 64),
    "Q4_K": Layer("Q4_K", 512, 4, 2, 128),
    "Q8_0 apart": Layer("Q8_0", 96, 4, 2, 64, joined=False),
    "other blocks": Layer(("Q2_K", "fp8_block", "Q3_K"), 256, 2, 1, 64, joined=False),
    "mixed": Layer(("Q4_K", "nvfp4", "Q6_K"), 256, 2, 1, 256, joined=False),
}
OTHER_HEADS = {
    "512, in part": Layer("bf16", 72, 3, 1, 512, joined=False, angles=20, v_norm=True),
    "512": Layer("nvfp4", 1040, 4, 2, 512, "float32", v_norm="float16"),
    "a quarter turns": Layer("nvfp4", 592, 4, 2, 256, angles=32),
    "most turns": Layer(("Q8_0", "bf16", "nvfp4"), 96, 3, 1, 64, joined=False, angles=28, v_norm="float32"),
    "V's norm": Layer("bf16", 200, 4, 2, 256, v_norm=True),
    "V's gains": Layer("nvfp4", 592, 2, 2, 128, v_norm="bfloat16"),
}


def stored(cache, slots):
    return [np.asarray(array).reshape(-1, *array.shape[2:])[slots] for array in (cache.k, cache.v)]


def assert_close(got, want, layer):
    got = np.asarray(got)
    want = np.clip(want, -448, 448) if got.dtype == E4M3 else want
    rounded = want.astype(got.dtype).astype("f8")
    if got.dtype != E4M3 or set(layer.formats) & set(oracle.HALVES):
        assert relative_error(got, want) <= 5e-3 + relative_error(rounded, want)
        return
    step = 2.0 ** (np.floor(np.log2(np.maximum(np.abs(want), 2.0**-6))) - 3)
    assert (np.abs(got.astype("f8") - want) <= step + 1e-4 * np.sqrt(np.mean(want**2))).all()
    assert np.mean(got.astype("f8") == rounded) > 0.99


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        pytest.param(name, rows, marks=() if name in LAYERS or rows == 37 else pytest.mark.gpu)
        for name in LAYERS | OTHER_HEADS
        for rows in (1, 37, 1300)
    ],
)
def test_against_float64(name, rows, implementation):
    layer = (LAYERS | OTHER_HEADS)[name]
    x, options = layer.inputs(rows)
    options["bias"] = activations(sum(layer.widths)) * (rows == 37)
    cache = layer.cache(rows)
    capacity = 16 * len(cache.k)
    slots = np.random.default_rng(0).permutation(capacity)[:rows].astype("i4")
    slots[1:5] = [-1, capacity, -(2**31), 2**31 - 1][: rows - 1]
    kept = (slots >= 0) & (slots < capacity)

    q, updated = fused_qkv(
        x, layer.weights[0], cache, slots, q_scale=SCALES[0], implementation=implementation, **options
    )
    want = layer.exact(x, **options)
    assert q.dtype == E4M3 and np.abs(want[0] / SCALES[0]).max() > 448
    assert_close(q, want[0] / SCALES[0], layer)
    for got, values, scale in zip(stored(updated, slots[kept]), want[1:], SCALES[1:], strict=True):
        assert_close(got, values[kept] / scale, layer)
    others = np.setdiff1d(np.arange(capacity), slots)
    np.testing.assert_array_equal(bits(stored(updated, others)), bits(stored(cache, others)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("given", [(), ("k_norm",), ("rope", "q_norm")])
def test_a_16_bit_cache_and_each_option_alone(given, dtype, implementation):
    layer = LAYERS["nvfp4"]
    x, options = layer.inputs(6)
    options = {name: options[name] for name in given}
    if "rope" in given:
        options["rope"] = tuple(part.astype(dtype) for part in options["rope"])
    shaped = options | ({"rope": tuple(part.reshape(2, 3, -1) for part in options["rope"])} if "rope" in given else {})
    slots = np.arange(6).reshape(2, 3)
    q, cache = fused_qkv(
        x.reshape(2, 3, -1), layer.weights[0], layer.cache(6, dtype), slots, implementation=implementation, **shaped
    )
    assert (q.shape, q.dtype) == ((2, 3, 8, 128), x.dtype)
    results = q.reshape(6, 8, 128), *stored(cache, slots.ravel())
    for got, want, scale in zip(results, layer.exact(x, **options), (1, *SCALES[1:]), strict=True):
        assert_close(got, want / scale, layer)


@pytest.mark.parametrize(
    ("layer", "rows"),
    [
        pytest.param(Layer("f32", 21, 2, 1, 64), 5, id="f32"),
        pytest.param(Layer(("f32", "bf16", "f32"), 24, 2, 1, 64, "float16", joined=False), 5, id="mixed"),
        pytest.param(Layer("f32", 601, 2, 1, 128, "float32", joined=False), 300, id="f32 apart", marks=pytest.mark.gpu),
        *(
            pytest.param(LAYERS[name], rows, id=f"{name}-{rows}", marks=pytest.mark.gpu)
            for name in ("nvfp4", "nvfp4 apart", "Q4_K")
            for rows in (1, 20, 1300)
        ),
        pytest.param(Layer("bf16", 72, 2, 1, 512, joined=False, angles=64), 1300, id="512", marks=pytest.mark.gpu),
    ],
)
def test_addend(layer, rows, implementation):
    x, options = layer.inputs(rows)
    bias, addend = activations(sum(layer.widths)), 3 * activations((rows, sum(layer.widths)), layer.dtype, 2)
    slots = np.arange(rows, dtype="i4")
    run = jax.jit(functools.partial(fused_qkv, implementation=implementation))
    q, cache = run(x, layer.weights[0], layer.cache(rows, "float16"), slots, bias=bias, addend=addend, **options)
    expected = layer.exact(x, bias=bias.astype("f8") + addend.astype("f8"), **options)
    for got, want, scale in zip((q, *stored(cache, slots)), expected, (1, *SCALES[1:]), strict=True):
        assert_close(got, want / scale, layer)
    with pytest.raises(ValueError, match=rf"addend has shape \({len(bias)},\); it must be \({rows}, {len(bias)}\)"):
        run(x, layer.weights[0], cache, slots, addend=bias)


@pytest.mark.parametrize("name", ["nvfp4", "Q4_K"])
def test_q_in_another_dtype(name, implementation):
    layer = LAYERS[name]
    x, options = layer.inputs(5)
    run = functools.partial(fused_qkv, x, layer.weights[0], layer.cache(5), np.arange(5), implementation=implementation)
    (wide, _), (plain, _) = run(out_dtype="float32", **options), run(**options)
    assert wide.dtype == "float32" and (wide != plain).any()
    assert_close(wide, layer.exact(x, **options)[0], layer)
    np.testing.assert_array_equal(bits(wide.astype(x.dtype)), bits(plain))


def test_v_from_the_weight_of_k_and_norms_without_gains(implementation):
    layer = Layer("bf16", 72, 2, 1, 512, joined=False)
    (wq, wk, _), dense = layer.weights
    dense[:, -512:] = dense[:, -1024:-512]
    x, options = layer.inputs(5)
    options |= {"q_norm": True, "v_norm": True}
    slots = np.arange(5)
    q, cache = fused_qkv(x, (wq, wk, wk), layer.cache(5, "float16"), slots, implementation=implementation, **options)
    for got, want, scale in zip((q, *stored(cache, slots)), layer.exact(x, **options), (1, *SCALES[1:]), strict=True):
        assert_close(got, want / scale, layer)


def test_ties_round_to_even_and_large_values_saturate(implementation):
    values = np.resize([17, 19, -17, 2.0**-10, 3 * 2.0**-10, 464, 1e6, -1e6], 192)
    w = jax_nvfp4.quantize(values[None].astype("bfloat16"), "bf16")
    _, cache = fused_qkv(
        np.ones((1, 1), "bfloat16"), w, PagedKVCache.create(1, 16, 1, 64), [3], implementation=implementation
    )
    np.testing.assert_array_equal(cache.v[0, 3, 0, :8].astype("f4"), [16, 20, -16, 0, 2.0**-8, 448, 448, -448])


@pytest.mark.parametrize("x64", [False, True])
def test_wide_slots_do_not_wrap_round(x64, implementation):
    with jax.enable_x64(x64):
        slots = np.array([2**32 + 1, 2, -(2**32) + 3])
        cache = PagedKVCache.create(1, 16, 1, 64)
        _, cache = fused_qkv(
            np.ones((3, 256), "f2"),
            oracle.ones(192),
            cache,
            jnp.asarray(slots) if x64 else slots,
            implementation=implementation,
        )
    assert np.flatnonzero(bits(cache.k).any(axis=(0, 2, 3))).tolist() == [2]


def test_no_rows(implementation):
    layer = LAYERS["bf16"]
    cache = layer.cache(0)
    q, updated = fused_qkv(
        np.ones((0, 72), "bfloat16"), layer.weights[0], cache, np.zeros(0, "i4"), implementation=implementation
    )
    assert q.shape == (0, 14, 64)
    np.testing.assert_array_equal(bits(updated.k), bits(cache.k))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "normalized"), [*((name, False) for name in LAYERS), *((name, True) for name in LAYERS | OTHER_HEADS)]
)
def test_a_token_has_the_same_bits_in_any_batch(name, normalized):
    layer = (LAYERS | OTHER_HEADS)[name]
    x, options = layer.inputs(2100)
    cache, norm = layer.cache(2100, "float16"), activations(layer.k) if normalized else None

    def run(rows):
        slots = np.arange(2100)[rows]
        own = options | {"rope": tuple(part[rows] for part in options["rope"])}
        q, updated = fused_qkv(x[rows], layer.weights[0], cache, slots, norm=norm, **own)
        return [bits(array) for array in (q, *stored(updated, slots))]

    whole = run(slice(None))
    for count in (1, 3, 9, 64, 65, 130):
        rows = slice(2 * count + 1, 3 * count + 1)
        for got, want in zip(run(rows), whole, strict=True):
            np.testing.assert_array_equal(got, want[rows])


def test_the_input_norm_is_that_of_matmul(implementation):
    layer = LAYERS["nvfp4 float32"]
    x, gain = layer.inputs(3)[0], activations(layer.k)
    q, _ = fused_qkv(x, layer.weights[0], layer.cache(3), np.arange(3), norm=gain, implementation=implementation)
    assert relative_error(q, layer.exact(oracle.rms_norm(x, gain).astype("bfloat16"))[0]) <= 2e-4


@pytest.mark.gpu
def test_a_donated_cache_over_four_gibibytes_is_updated_in_place():
    layer = Layer("nvfp4", 256, 8, 8, 128)
    x, pages = layer.inputs(3)[0][[0, 0, 0]], np.array([1, 131_072, 262_144], "i4")
    cache = PagedKVCache.create(262_145, 16, 8, 128)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache, w):
        q, cache = fused_qkv(x, w, cache, 16 * pages)
        return jax_nvfp4.paged_attention(q[:, None], cache, pages[:, None], np.zeros((3, 1), "i4")), cache

    compiled = step.lower(cache, layer.weights[0]).compile()
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes >= 2 * cache.k.nbytes > 2**33 and memory.temp_size_in_bytes < 2**20
    out, cache = compiled(cache, layer.weights[0])
    assert not bits(cache.k[0]).any() and not bits(cache.v[0]).any()
    np.testing.assert_array_equal(out[:, 0].astype("f4"), np.stack([cache.v[1, 0].astype("f4")] * 3))
    assert out.any()


@pytest.mark.parametrize(
    ("name", "calls"), [("nvfp4", []), ("nvfp4 apart", []), ("Q4_K", []), ("mixed", ["matmul"] * 3)]
)
def test_the_cuda_lowering(name, calls):
    layer = LAYERS[name]
    x, options = layer.inputs(3)
    arguments = x, layer.weights[0], layer.cache(3), np.arange(3)
    assert oracle.cuda_calls(functools.partial(fused_qkv, **options), *arguments) == [*calls, "fused_qkv"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": np.ones((3, 255), "f2")}, "x has 255 features but the weight takes 256"),
        (
            {"w": (320,)},
            "w has 320 outputs, but the cache has 2 KV heads of 64.*256 for K and V plus.* 128",
        ),
        ({"w": (256,)}, "w has 256 outputs"),
        ({"w": (128, 128)}, "w has 2 items"),
        ({"w": (128, 64, 128)}, r"wk has shape \(256, 64\).*must be \(256, 128\)"),
        ({"cache": None}, "cache is a NoneType"),
        ({"slots": np.zeros(2, "i4")}, r"slots has shape \(2,\); it must be \(3,\)"),
        ({"slots": np.zeros(3, "f4")}, "slots is float32; it must be int32 or int64"),
        ({"q_norm": np.ones(128, "f4")}, r"q_norm has shape \(128,\); it must be \(64,\)"),
        ({"rope": (np.ones((3, 64), "f4"),) * 2}, r"rope's cos has shape \(3, 64\); it must be \(3, 32\)"),
        ({"rope": (np.ones((3, 6), "f4"),) * 2}, r"rope's cos has shape \(3, 6\).*a smaller multiple of 4"),
        ({"rope": (np.ones((3, 8), "f4"), np.ones((3, 32), "f4"))}, r"sin has shape \(3, 32\); it must be \(3, 8\)"),
        ({"v_norm": np.ones(128, "f4")}, r"v_norm has shape \(128,\); it must be \(64,\)"),
        ({"rope": np.ones((2, 3, 32), "f4")}, "rope is a ndarray"),
        ({"bias": np.ones(128, "f4")}, r"bias has shape \(128,\); it must be \(384,\)"),
        *(({"eps": bad}, "eps is .*positive and finite") for bad in (0.0, -1e-6, np.inf, np.nan, 1e-60)),
        *(({"q_scale": bad}, "q_scale is .*positive and finite") for bad in (0.0, -1, np.inf)),
        ({"q_scale": np.ones(2, "f4")}, "it must be a scalar"),
        ({"q_scale": 1.0, "out_dtype": "f4"}, "q_scale makes Q E4M3, so it excludes out_dtype"),
        ({"out_dtype": E4M3}, "out_dtype is float8_e4m3fn"),
    ],
)
def test_mistakes_fail_at_trace_time(changes, message):
    given = {
        "x": np.ones((3, 256), "f2"),
        "w": (384,),
        "cache": PagedKVCache.create(1, 16, 2, 64),
        "slots": np.arange(3),
    } | changes
    weights = tuple(oracle.ones(n) for n in given["w"])
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: fused_qkv(**given | {"w": weights if len(weights) > 1 else weights[0]}))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 16, 1, 64), "pages is 0"),
        ((1, 8, 1, 64), "page_size is 8; it must be a power of two from 16"),
        ((1, 48, 1, 64), "page_size is 48"),
        ((1, 16, 1, 96), "head_dim is 96; it must be 64, 128, 256 or 512"),
        ((1.5, 16, 1, 64), "must be integers"),
        ((2**27, 16, 1, 64), r"less than 2\*\*31"),
        ((1, 16, 1, 64, "float32"), "dtype is float32"),
        ((1, 16, 1, 64, E4M3, 0.0), "k_scale is 0.0"),
        ((1, 16, 1, 64, E4M3, 1.0, np.nan), "v_scale is nan"),
    ],
)
def test_a_cache_that_cannot_be(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        PagedKVCache.create(*arguments)
