"""The checks, one function for each operation. Expected values are float64, and the bounds are docs/numerics.md's."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from ml_dtypes import bfloat16, float8_e4m3fn

from jax_nvfp4._cache import PagedKVCache
from jax_nvfp4._check import data
from jax_nvfp4._check.case import DISTINCT_ROWS, Case, Fields, relative_error
from jax_nvfp4._check.data import normal
from jax_nvfp4._check.delta import delta_rule
from jax_nvfp4._check.draws import probabilities, winner
from jax_nvfp4._delta_state import DeltaState
from jax_nvfp4._formats import FORMATS
from jax_nvfp4._formats.swizzle import swizzle_scales
from jax_nvfp4._ops import attention, delta, experts, gemv, norm, qkv, softmax
from jax_nvfp4._ops import matmul as product
from jax_nvfp4._ops import ragged_dot as ragged
from jax_nvfp4._ops import route as routing
from jax_nvfp4._ops import sample as sampling
from jax_nvfp4._runtime import chain as chaining
from jax_nvfp4._weight.decode import dequantize

Check = Callable[..., None]
CHECKS: dict[Check, list[tuple[Any, ...]]] = {}
MOST_ROWS = 1100  # up to which switches are looked for
_KERNEL = ("kernel", "normalizes")
_TILE = (*_KERNEL, "tile_m", "warp_tiles", "total_in_registers")
_SHARING = (*_TILE, "consumers_k", "cluster_n", "cluster_k", "halved")  # how CTAs and warps share the work
_DTYPES = ["bfloat16", "float16", "float32"]


def check(*cases: tuple[Any, ...]) -> Callable[[Check], Check]:
    """Adds a function, named for its operation, that is called with a `Case` and each of these arguments."""

    def add(function: Check) -> Check:
        CHECKS[function] = list(cases) or [()]
        return function

    return add


def _exact(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64)


def _counts(*rows: int) -> dict[int, Fields]:
    """Row counts for `Case.across`, where there is no plan to name."""
    return {count: {} for count in (*rows, DISTINCT_ROWS) if count <= max(MOST_ROWS, DISTINCT_ROWS)}


def _swiglu(sums: np.ndarray) -> np.ndarray:
    gate, up = _exact(sums[..., 0::2]), _exact(sums[..., 1::2])
    return gate * (0.5 + 0.5 * np.tanh(gate / 2)) * up


def _cache(k: Any, v: Any, *scales: Any) -> PagedKVCache:
    arrays: list[Any] = [k, v, *map(np.float32, scales)]
    return PagedKVCache(*arrays)


def _rms_norm(x: np.ndarray, gain: np.ndarray) -> np.ndarray:
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + 1e-6) * _exact(gain)


@check(
    *(("nvfp4", shape, ["bfloat16"]) for shape in [(4096, 4096), (12304, 1001), (1040, 9000)]),
    *((format, data.SHAPE, _DTYPES) for format in FORMATS),
)
def matmul(case: Case, format: str, shape: tuple[int, int], dtypes: list[str]) -> None:
    case.name = f"{format}, K = {shape[0]}, N = {shape[1]}"
    for dtype in dtypes:
        _matmul(case, format, *shape, dtype)


def _matmul(case: Case, format: str, k: int, n: int, dtype: str) -> None:
    w, dense = data.weight(format, k, n)
    x, gain, bias = normal((DISTINCT_ROWS, k), dtype, 1), normal(k, bfloat16, 2), normal(n, seed=3)
    residual = normal((DISTINCT_ROWS, n), dtype, 4)
    rounds_weights = format in data.INTEGER_FORMATS

    def run(what: str, by: tuple[str, ...], out_dtype: str, **operands: Any) -> tuple[np.ndarray, Fields]:
        by_tma = out_dtype != "float32" and n // (2 if what == "swiglu" else 1) % 8 == 0
        if format == "f32":  # which has a kernel of its own
            plans = _counts(1, 8, 300)
        else:
            plans = case.switches(by, MOST_ROWS, format, dtype, n, k, norm=what == "norm", tma_stores=by_tma)
        one = functools.partial(product.matmul, out_dtype=out_dtype, implementation=case.implementation)
        (result,) = case.across(
            f"{dtype} with {what}",
            plans,
            lambda x, residual, w, operands: one(x, w, residual=residual, swiglu=what == "swiglu", **operands),
            lambda rows: (x[rows], residual[rows] if what == "residual" else None),
            w,
            operands,
        )
        return result, plans[DISTINCT_ROWS]

    sums, plan = run("bias", _SHARING if format == "nvfp4" else _TILE, "float32", bias=bias)
    bound = 4e-3 if rounds_weights and dtype != "float32" else 5e-5
    case.close(f"{dtype} with bias", sums, _exact(x) @ dense + bias, bound, plan)

    got, plan = run("norm", _KERNEL, "float32", norm=gain)
    normalized = _rms_norm(_exact(x), gain).astype(np.float16 if dtype == "float16" else bfloat16)
    case.close(f"{dtype} with norm", got, _exact(normalized) @ dense, 4e-3 if rounds_weights else 2e-4, plan)

    # The epilogues start from the sums that have just been checked.
    got, plan = run("residual", _KERNEL, dtype, bias=bias)
    case.close(f"{dtype} with residual", got, _exact(sums) + _exact(residual), 5e-5, plan)
    if n % 2 == 0:
        got, plan = run("swiglu", _KERNEL, dtype, bias=bias)
        case.close(f"{dtype} with swiglu", got, _swiglu(sums), 1e-4, plan)


@check((37, "float16"), (2880, "bfloat16"), (9001, "float32"))
def rms_norm(case: Case, features: int, dtype: str) -> None:
    x, gain = normal((DISTINCT_ROWS, features), dtype), normal(features, bfloat16, 1)
    residual = normal((DISTINCT_ROWS, features), seed=2)

    def function(x: Any, residual: Any, gain: Any) -> Any:
        return norm.rms_norm(x, gain, residual=residual, implementation=case.implementation)

    (got,) = case.across("with residual", _counts(1, 8, 300), function, lambda rows: (x[rows], residual[rows]), gain)
    case.close("with residual", got, _rms_norm(_exact(x), gain) + residual, 1e-5)


@check((32, 4, "float32", True), (128, 8, "bfloat16", True), (515, 10, "float16", False))
def route(case: Case, count: int, k: int, dtype: str, normalize: bool) -> None:
    logits = (normal((DISTINCT_ROWS, count)) * 32).round().astype(dtype) / np.dtype(dtype).type(16)  # with ties
    function = functools.partial(routing.route, k=k, normalize=normalize, implementation=case.implementation)
    ids, gates = case.across("ids and gates", _counts(1, 8, 300), function, lambda rows: (logits[rows],), read=list)
    want = np.argsort(-_exact(logits), axis=-1, kind="stable")[:, :k].astype(np.int32)
    case.identical("the ids against a sort", ids, want)
    terms = np.exp(_exact(logits))
    chosen = np.take_along_axis(terms, want, axis=-1)
    case.close("the gates", gates, chosen / (chosen if normalize else terms).sum(axis=-1, keepdims=True), 1e-5)


@check(
    *(("nvfp4", (64, 1040, 330), 8, dtype) for dtype in _DTYPES),
    *((format, (6, 768, 256), 2, _DTYPES[i % 3]) for i, format in enumerate(FORMATS) if format != "nvfp4"),
)
def expert_matmul(case: Case, format: str, shape: tuple[int, int, int], top_k: int, dtype: str) -> None:
    """Low ids are the most frequent, so that at one row count the experts have very different numbers of rows."""
    (count, k, n), w = shape, data.stack(format, *shape)
    ids = (count * np.random.default_rng(0).random((DISTINCT_ROWS, top_k)) ** 3).astype(np.int32)
    ids[::5, -1] = -1
    x, bias = normal((DISTINCT_ROWS, k), dtype, 1), normal((count, n), seed=2)
    gates, residual = normal(ids.shape, seed=3), normal((DISTINCT_ROWS, n), seed=4)

    def calls(x: Any, copies: Any, ids: Any, gates: Any, residual: Any, w: Any, bias: Any) -> list[Any]:
        one = functools.partial(experts.expert_matmul, w=w, ids=ids, bias=bias, implementation=case.implementation)
        return [one(x, out_dtype=np.float32), one(x, glu="silu"), one(copies, gates=gates, residual=residual)]

    def inputs(rows: np.ndarray) -> tuple[Any, ...]:
        return x[rows], x[rows, None].repeat(top_k, axis=1), ids[rows], gates[rows], residual[rows]

    sums, hidden, total = case.across("three products", _counts(1, 8, 300, 1100), calls, inputs, w, bias, read=list)
    want = np.zeros(sums.shape)
    for expert, dense in enumerate(np.asarray(dequantize(w))):
        tokens, slots = np.nonzero(ids == expert)
        want[tokens, slots] = _exact(x[tokens]) @ dense + bias[expert]
    case.close("with bias", sums, want, 4e-3 if format in data.INTEGER_FORMATS and dtype != "float32" else 5e-5)
    case.close("with a GLU", hidden, _swiglu(sums), 1e-4)
    case.close("with gates and residual", total, (_exact(sums) * gates[..., None]).sum(axis=1) + residual, 5e-5)


@check(("nvfp4", (0, 1, 300, 0, 17, 70)))
def ragged_dot(case: Case, format: str, sizes: tuple[int, ...]) -> None:
    w, x = data.stack(format, len(sizes), 768, 256), normal((sum(sizes) + 3, 768), bfloat16)
    function = functools.partial(ragged.ragged_dot, out_dtype=np.float32, implementation=case.implementation)
    got = case.compile(function, x, w, np.array(sizes, np.int32))()
    matrices = [*np.asarray(dequantize(w)), np.zeros(w.shape[1:])]  # the last is for the rows past the groups
    groups = zip(np.split(_exact(x), np.cumsum(sizes)), matrices, strict=True)
    case.close("the groups", got, np.concatenate([rows @ dense for rows, dense in groups]), 5e-5)


@check(
    ("nvfp4", "bfloat16", 128, "float8_e4m3fn"),
    ("nvfp4", "float16", 64, "float16"),
    ("nvfp4", "float32", 256, "bfloat16"),
    ("bf16", "bfloat16", 64, "float8_e4m3fn"),
    ("f16", "float16", 256, "float8_e4m3fn"),
    ("Q4_K", "bfloat16", 128, "bfloat16"),
)
def fused_qkv(case: Case, format: str, dtype: str, head_dim: int, cache_dtype: str) -> None:
    (k, n), kv_heads, scale = data.SHAPE, 256 // head_dim, 0.01
    w, dense = data.weight(format, k, n)
    x, bias, gains = normal((DISTINCT_ROWS, k), dtype, 1), normal(n, seed=2), normal((2, head_dim), seed=3)
    turns = np.exp(100j * normal((DISTINCT_ROWS, head_dim // 2), seed=4)).astype(np.complex64)
    to_e4m3 = cache_dtype == "float8_e4m3fn"

    def inputs(rows: np.ndarray) -> tuple[Any, ...]:
        """The rows go to the last slots, backwards."""
        pages = np.zeros((len(rows) // 16 + 1, 16, kv_heads, head_dim), cache_dtype)
        slots = (16 * len(pages) - 1 - np.arange(len(rows))).astype(np.int32)
        return x[rows], _cache(pages, pages, scale, scale), slots, (turns.real[rows], turns.imag[rows])

    def call(x: Any, cache: Any, slots: Any, rope: Any, w: Any, operands: dict[str, Any]) -> Any:
        return qkv.fused_qkv(x, w, cache, slots, rope=rope, implementation=case.implementation, **operands)

    def read(result: Any) -> list[np.ndarray]:
        q, cache = result
        return [q, *(pages.reshape(-1, kv_heads, head_dim)[::-1][: len(q)].copy() for pages in (cache.k, cache.v))]

    plans = case.switches(_TILE, MOST_ROWS, format, dtype, n, k, head_dim=head_dim, tma_stores=False)
    operands = {"bias": bias, "q_norm": gains[0], "k_norm": gains[1], "q_scale": np.float32(scale) if to_e4m3 else None}
    results = case.across("Q, K and V", {MOST_ROWS: {}} | plans, call, inputs, w, operands, read=read)

    def turned(heads: np.ndarray, gain: np.ndarray) -> np.ndarray:
        low, high = np.split(_rms_norm(heads, gain), 2, axis=-1)
        pairs = (low + 1j * high) * turns[:, None]
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    heads = (_exact(x) @ dense + bias).reshape(DISTINCT_ROWS, -1, head_dim)
    q, keys, values = np.split(heads, [-2 * kv_heads, -kv_heads], axis=1)
    expected = turned(q, gains[0]) / (scale if to_e4m3 else 1), turned(keys, gains[1]) / scale, values / scale
    plan = plans[DISTINCT_ROWS]
    for name, got, want in zip("QKV", results, expected, strict=True):
        if not to_e4m3:
            case.close(name, got, want, 5e-3, plan)
            continue
        want = want.clip(-448, 448)
        step = 2.0 ** (np.floor(np.log2(np.maximum(np.abs(want), 2.0**-6))) - 3) + 1e-4 * want.std()
        case.at_most(f"{name}, in E4M3 steps", (np.abs(_exact(got) - want) / step).max(), 1, plan)
        unequal = np.mean(_exact(got) != _exact(want.astype(float8_e4m3fn)))
        case.at_most(f"{name}, as the share of unequal values", unequal, 0.01, plan)


@check(
    *(
        (dtype, head_dim, 333 if (i + j) % 2 else None)
        for i, dtype in enumerate(["float8_e4m3fn", "bfloat16", "float16"])
        for j, head_dim in enumerate([64, 128, 256, 512])
    )
)
def paged_attention(case: Case, cache_dtype: str, head_dim: int, window: int | None) -> None:
    """Two sequences of 640 on shuffled pages, with 8 Q and 2 KV heads."""
    rng, length = np.random.default_rng(0), 640
    table = rng.permutation(2 * length // 16).astype(np.int32).reshape(2, -1)
    pages = (80 * normal((2, table.size, 16, 2, head_dim)).clip(-5, 5)).astype(cache_dtype)
    scales = 0.03, 0.5
    sinks = 7 + normal(8, seed=2) if window else None  # gpt-oss has both
    q = normal((2, length, 8, head_dim), bfloat16, 1)

    every = np.tile(np.arange(length, dtype=np.int32), (2, 1))
    calls = {"prefill": (every, table)}
    for count in (1, 3, 16, 17):  # from 17, the queries of a KV head are too many for decode
        calls[f"{count} queries"] = (rng.integers(0, length, (2, count), np.int32), table)
    calls["1 query and a wide table"] = (every[:, -1:].copy(), np.pad(table, ((0, 0), (0, 9000))))
    calls["many sequences"] = (rng.integers(0, length, (128, 1), np.int32), np.tile(table, (64, 1)))

    def at(array: np.ndarray, positions: np.ndarray) -> np.ndarray:
        return array[np.arange(len(positions))[:, None] % 2, positions]

    def attend(calls: dict[str, Any], cache: PagedKVCache) -> dict[str, Any]:
        one = functools.partial(attention.paged_attention, window=window, implementation=case.implementation)
        return {name: one(q, cache, table, positions, sinks=sinks) for name, (q, positions, table) in calls.items()}

    operands = {name: (at(q, positions), positions, table) for name, (positions, table) in calls.items()}
    results = case.compile(attend, operands, _cache(pages[0], pages[1], *scales))()
    for name, (positions, _) in list(calls.items())[1:]:
        case.identical(f"{name} against prefill", results[name], at(results["prefill"], positions))

    some = np.arange(0, length, 9)
    keys, values = (_exact(one[table]).reshape(2, length, 2, head_dim).repeat(4, axis=2) for one in pages)
    logits = np.einsum("bshd,bthd->bhst", _exact(q[:, some]), keys, optimize=True) * scales[0] / head_dim**0.5
    age = some[:, None] - np.arange(length)
    weights = np.exp(logits) * ((age >= 0) & (age < (window or length)))
    totals = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(_exact(sinks))[:, None, None])
    want = np.einsum("bhst,bthd->bshd", weights / totals, values, optimize=True) * scales[1]
    case.at_most("prefill", relative_error(results["prefill"][:, some], want), 6e-3)


@check((2, 6, "float32"), (1, 2, "float16"), (16, 32, "bfloat16"))
def gated_delta_rule(case: Case, key_heads: int, value_heads: int, dtype: str) -> None:
    """One sequence: whole, and then from the states that are saved on the way, in steps and in shorter prefills."""
    channels, tokens, cuts = 128 * (2 * key_heads + value_heads), 45, np.arange(1, 41, 3, dtype=np.int32)
    x = normal((tokens, channels + 130 * value_heads), dtype)
    weights = {"conv": normal((channels, 4), dtype, 1), "norm": normal(128, dtype, 2)}
    weights |= {"a_log": normal(value_heads, seed=3) - 3, "dt_bias": normal(value_heads, seed=4)}
    slots, saves = np.arange(len(cuts), dtype=np.int32), np.full((1, tokens), -1, np.int32)
    saves[0, cuts - 1] = slots
    starts = cuts[:, None]
    later: dict[str, np.ndarray] = {"one step": starts[:1], "many steps": starts, "prefills": starts + np.arange(5)}

    def calls(x: Any, weights: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        one = functools.partial(delta.gated_delta_rule, out_dtype=np.float32, implementation=case.implementation)
        empty = DeltaState.create(len(cuts), key_heads, value_heads)
        whole, state = one(x[None], empty, slots[:1], 0 * cuts[:1], save_slots=saves, **weights)
        parts = {name: one(x[at], state, slots[: len(at)], cuts[: len(at)], **weights)[0] for name, at in later.items()}
        return whole[0], parts

    whole, parts = case.compile(calls, x, weights)()
    case.close("a whole prefill", whole, delta_rule(x, key_heads, **weights), 2e-5)
    for name, at in later.items():
        case.identical(f"{name} against a whole prefill", parts[name], whole[at])


@check((37,), (32_003,))
def log_softmax(case: Case, length: int) -> None:
    x = 10 * normal((DISTINCT_ROWS, length))
    function = functools.partial(softmax.log_softmax, implementation=case.implementation)
    (got,) = case.across("float32", {1: {}, 8: {}, 200: {}}, function, lambda rows: (x[rows],))
    want = x - np.log(np.exp(_exact(x)).sum(axis=-1, keepdims=True))
    case.at_most("the largest difference", np.abs(got - want).max(), 1e-4)


@check((37, "float16"), (32_003, "bfloat16"), (151_936, "float32"))
def sample(case: Case, length: int, dtype: str) -> None:
    """Each row has its own mix of settings. The same random bits must pick the same tokens in float64."""
    rng, logits = np.random.default_rng(0), (3 * normal((DISTINCT_ROWS, length))).astype(dtype)
    seeds, positions = rng.integers(0, 2**32, (DISTINCT_ROWS, 2), np.uint32), np.arange(DISTINCT_ROWS, dtype=np.int32)
    options = {"temperature": [0, 0.6, 1, 1, 3], "top_k": [0, 0, 5, 2000], "top_p": [1, 0.9, 0.3], "min_p": [0, 0.02]}
    settings = {
        name: rng.choice(np.array(of, "i4" if name == "top_k" else "f4"), len(seeds)) for name, of in options.items()
    }

    def function(logits: Any, seeds: Any, positions: Any, settings: dict[str, Any]) -> Any:
        return sampling.sample(logits, seeds, positions, **settings, implementation=case.implementation)

    def inputs(rows: Any) -> tuple[Any, ...]:
        return logits[rows], seeds[rows], positions[rows], {name: each[rows] for name, each in settings.items()}

    (got,) = case.across("the tokens", _counts(1, 8, 200), function, inputs)
    want = [winner(probabilities(row, **own), seed, at) for row, seed, at, own in map(inputs, range(len(seeds)))]
    case.identical("the tokens against float64", got, np.array(want, np.int32))


@check((3, 1001, 2064), (2, 256, 7168))
def nvfp4_gemv(case: Case, batch: int, m: int, k: int) -> None:
    rng = np.random.default_rng(0)
    matrices, vectors = data.nvfp4(rng, batch, m, k), data.nvfp4(rng, batch, k)

    def calls(a: Any, a_scales: Any, b: Any, b_scales: Any) -> list[Any]:
        one = functools.partial(gemv.nvfp4_gemv, scale=0.5, out_dtype=np.float32, implementation=case.implementation)
        swizzled = one(a, swizzle_scales(a_scales), b, swizzle_scales(b_scales[:, None]), swizzled=True)
        return [one(a, a_scales, b, b_scales), swizzled, one(a[-1:], a_scales[-1:], b[-1:], b_scales[-1:])]

    plain, swizzled, last = case.compile(calls, *matrices, *vectors)()
    want = 0.5 * np.einsum("lmk,lk->lm", data.nvfp4_values(*matrices), data.nvfp4_values(*vectors))
    case.close("plain scales", plain, want, 5e-5)
    case.identical("swizzled scales against plain ones", swizzled, plain)
    case.identical("the last product alone", last, plain[-1:])


@check(*((rows, mlp) for mlp in ("dense", "experts") for rows in (1, 12, 300)))
def chain(case: Case, rows: int, mlp: str) -> None:
    """A decoder layer in one call, against its operations in calls of their own."""
    options: dict[str, Any] = {"implementation": case.implementation}

    def layer(x: Any, cache: Any, weights: Any, gain: Any, slots: Any, table: Any, positions: Any) -> list[Any]:
        q, cache = qkv.fused_qkv(x, weights[0], cache, slots, norm=gain, **options)
        y = attention.paged_attention(q.reshape(1, *q.shape), cache, table, positions, **options)
        x = product.matmul(y.reshape(rows, -1), weights[1], residual=x, **options)
        return [(dense if mlp == "dense" else mixture)(x, gain, *weights[2:]), cache.k, cache.v]

    def dense(x: Any, gain: Any, gate_up: Any, down: Any) -> Any:
        hidden = product.matmul(x, gate_up, norm=gain, swiglu=True, out_dtype=bfloat16, **options)
        return product.matmul(hidden, down, residual=x, **options)

    def mixture(x: Any, gain: Any, router: Any, gate_up: Any, down: Any) -> Any:
        h = norm.rms_norm(x, gain, out_dtype=bfloat16, **options)
        ids, gates = routing.route(product.matmul(h, router, out_dtype=np.float32, **options), 4, **options)
        hidden = experts.expert_matmul(h, gate_up, ids, glu="silu", **options)
        return experts.expert_matmul(hidden, down, ids, gates=gates, residual=x, **options)

    weights = [data.tiled_weight("nvfp4", *shape) for shape in [(1024, 768), (512, 1024)]]
    if mlp == "dense":
        weights += [data.tiled_weight("nvfp4", *shape) for shape in [(1024, 4096), (2048, 1024)]]
    else:
        weights += [data.weight("f32", 1024, 16)[0], *(data.stack("nvfp4", 16, k, 1024) for k in (1024, 512))]
    pages = np.zeros((20, 16, 2, 64), float8_e4m3fn)
    cache, slots = _cache(pages, pages, 0.02, 0.02), np.arange(rows, dtype=np.int32)
    table = np.arange(20, dtype=np.int32)[None]
    arguments = normal((rows, 1024)), cache, weights, normal(1024, bfloat16, 1), slots, table, slots[None]
    apart, chained = case.compile(layer, *arguments)(), case.compile(chaining.chain(layer), *arguments)
    case.at_most("the share of outputs that are not finite", np.mean(~np.isfinite(apart[0])), 1e-9)
    for attempt in range(10):  # a race would not show every time
        found = len(case.failures)
        for name, got, want in zip(("the output", "K", "V"), chained(), apart, strict=True):
            case.identical(f"{name}, in run {attempt + 1}", got, want)
        if len(case.failures) > found:
            return
