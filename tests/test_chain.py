"""What a chain's kernels compute, read from the dry run's launches, and where a chain has to be cut."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from dry_run import GPUS, array, run, weight
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_nvfp4 import PagedKVCache, chain, fused_qkv, log_softmax, matmul, paged_attention


def formulas(result):
    """For each array that a kernel writes, what it is made of: "matmul(x, w)". Scratch is spelled out in place."""
    known = {}
    for launch in result.launches:
        pointers = launch.early | launch.reads
        names = {field: one if isinstance(one, str) else one[0] for field, one in pointers.items()}
        formula = _formula(launch.kernel, {field: known.get(name, name) for field, name in names.items()})
        for field, name in launch.writes.items():
            known[name] = f"{field.removesuffix('_out')}({formula})" if field.endswith("_out") else formula
    return known


def _formula(kernel, given):
    """The same whichever kernels the plan has chosen, and whether or not the norm or the heads have their own."""
    if kernel == "rms_norm":
        return f"norm({given['x']}, {given['gain']})"
    if kernel.startswith("matmul"):
        x = given["x"] if "norm" not in given else f"norm({given['x']}, {given['norm']})"
        w = given.get("packed", given.get("wq_packed")).removesuffix(".packed")
        addends = [f" + {given[name]}" for name in ("bias", "residual") if name in given]
        return f"matmul({x}, {w}){''.join(addends)}"
    if "q" in given:
        return f"attend({given['q']}, {given['k']}, {given['v']})"
    if kernel == "logsumexp":
        return f"logsumexp({given['x']})"
    return given[{"split_terms": "x", "finish_heads": "q_projected", "attention_merge": "partials"}[kernel]]


def layer(x, cache, qkv, out, gate_up, down, gains, positions, table, between=lambda x: x):
    q, cache = fused_qkv(x, qkv, cache, positions, norm=gains[0])
    y = paged_attention(q[None], cache, table, positions[None])
    x = between(matmul(y.reshape(len(x), -1), out, residual=x))
    hidden = matmul(x, gate_up, norm=gains[1], swiglu=True, out_dtype=jnp.bfloat16)
    return {"y": matmul(hidden, down, residual=x), "updated": cache}


def cache():
    return jax.eval_shape(lambda: PagedKVCache.create(20, 16, 2, 64))


def layer_inputs(rows):
    shapes = {"qkv": (256, 512), "out": (256, 256), "gate_up": (256, 1024), "down": (512, 256)}
    return {name: weight(*shape) for name, shape in shapes.items()} | {
        "x": array((rows, 256), "float32"),
        "cache": cache(),
        "gains": [array(256), array(256)],
        "positions": array(rows, "int32"),
        "table": array((1, 20), "int32"),
    }


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize("rows", [1, 12, 300])
@pytest.mark.parametrize(("function", "calls"), [(chain(layer), 1), (layer, 5)], ids=["chained", "unchained"])
def test_a_layer_computes_its_formula(function, calls, rows, gpu):
    projected = "matmul(norm(x, gains.0), qkv)"
    attended = f"matmul(attend(q({projected}), k({projected}), v({projected})), out) + x"
    result = run(function, gpu, **layer_inputs(rows))
    found = formulas(result)
    assert found["y"] == f"matmul(matmul(norm({attended}, gains.1), gate_up), down) + {attended}"
    assert (found["cache.k"], found["cache.v"]) == (f"k({projected})", f"v({projected})")
    assert len(result.calls) == calls


def test_no_two_steps_share_a_result_or_scratch():
    written = [name for launch in run(chain(layer), **layer_inputs(12)).launches for name in launch.writes.values()]
    assert len(set(written)) == len(written) >= 9


@pytest.mark.parametrize("seed", range(12))
def test_random_chains(seed):
    """Any value may be a later product's activations, residual or bias. A bias, fetched early, cuts the call."""
    rng = np.random.default_rng(seed)
    steps = [
        {"w": rng.integers(3), "x": rng.integers(i + 1)}
        | {name: rng.integers(i + 1) for name in ("bias", "residual") if rng.random() < 0.4}
        for i in range(8)
    ]

    @chain
    def function(x, w):
        values = [x]
        for step in steps:
            addends = {name: values[step[name]] for name in ("bias", "residual") if name in step}
            values.append(matmul(values[step["x"]], w[step["w"]], **addends))
        return {"y": values[1:]}

    want, calls, in_open_call = ["x"], 1, set()
    for i, step in enumerate(steps, 1):
        addends = "".join(f" + {want[step[name]]}" for name in ("bias", "residual") if name in step)
        want.append(f"matmul({want[step['x']]}, w.{step['w']}){addends}")
        if step.get("bias") in in_open_call:
            calls, in_open_call = calls + 1, set()
        in_open_call.add(i)

    result = run(function, list(GPUS)[seed % len(GPUS)], x=array(64), w=[weight(64, 64)] * 3)
    assert [formulas(result)[f"y.{i}"] for i in range(len(steps))] == want[1:]
    assert len(result.calls) == calls


def two_products(between, k=64, format="nvfp4"):
    function = chain(lambda x, w: {"y": matmul(between(matmul(x, w)), w)})
    return run(function, x=array((4, k)), w=weight(k, k, format))


@pytest.mark.parametrize(
    "view", [lambda h: h.reshape(2, 2, 64), lambda h: h[None], lambda h: h[:, None].squeeze(1)], ids=range(3)
)
def test_a_view_hands_the_very_buffer_on(view):
    ((first, second),) = two_products(view).calls
    assert second.reads["x"] == first.writes["out"] != "y"


def _named_reshape(h):
    """Another library's primitive that only has the name and parameters of JAX's."""
    impostor = Primitive("reshape")
    impostor.def_abstract_eval(lambda aval, dimensions: aval)
    mlir.register_lowering(impostor, mlir.lower_fun(lambda x, dimensions: -x, multiple_results=False))
    return impostor.bind(h, dimensions=None)


WORK_FOR_XLA = {
    "arithmetic": jnp.negative,
    "a slice": lambda h: h[1:],
    "a transposing reshape": lambda h: jax.lax.reshape(h, h.shape, (1, 0)),
    "a broadcast": lambda h: jnp.broadcast_to(h, (2, *h.shape)),
    "a nested jit": jax.jit(lambda h: -h),
    "a primitive named reshape": _named_reshape,
}


@pytest.mark.parametrize("work", WORK_FOR_XLA.values(), ids=WORK_FOR_XLA)
def test_other_work_on_a_result_cuts_the_chain(work):
    assert [len(call) for call in two_products(work).calls] == [1, 1]


def test_padding_a_result_cuts_the_chain():
    result = two_products(lambda h: h, 37, "bf16")
    assert len(result.calls) == 2 and formulas(result)["y"] == "matmul(matmul(x, w), w)"


def test_other_work_on_an_input_does_not_cut_the_chain():
    function = chain(lambda x, w: {"y": matmul(matmul(x, w), w, residual=-x)})
    result = run(function, x=array((4, 64)), w=weight(64, 64))
    assert len(result.calls) == 1 and formulas(result)["y"] == "matmul(matmul(x, w), w) + ?"


def test_a_layer_with_other_work_in_it_is_two_chains():
    first, second = run(chain(functools.partial(layer, between=jnp.negative)), **layer_inputs(3)).calls
    assert (first[-1].early["packed"], second[-1].early["packed"]) == ("out.packed", "down.packed")


def test_logits_chain_into_their_logsumexp():
    function = chain(lambda x, w: {"y": log_softmax(matmul(x, w, out_dtype=jnp.float32))})
    ((product, total),) = run(function, x=array((4, 64)), w=weight(64, 64)).calls
    assert (total.kernel, total.reads["x"]) == ("logsumexp", product.writes["out"])


def _stores(call):
    return sum("k_out" in launch.writes for launch in call)


def test_a_cache_is_not_read_in_the_call_that_overwrites_it():
    @chain
    def stale(x, w, cache, slots):
        q, updated = fused_qkv(x, w, cache, slots)
        return {"y": paged_attention(q, cache, slots, slots), "updated": updated}

    calls = run(stale, x=array((1, 1, 64)), w=weight(64, 384), cache=cache(), slots=array((1, 1), "int32")).calls
    assert list(map(_stores, calls)) == [1, 0]


def test_a_cache_is_updated_once_in_a_call():
    @chain
    def twice(x, w, cache, slots):
        _, cache = fused_qkv(x, w, cache, slots[0])
        return dict(zip(("q", "updated"), fused_qkv(x, w, cache, slots[1]), strict=True))

    calls = run(twice, x=array((1, 64)), w=weight(64, 384), cache=cache(), slots=[array(1, "int32")] * 2).calls
    assert [[launch.early["slots"] for launch in call] for call in calls] == [["slots.0"], ["slots.1"]]


def test_two_caches_are_updated_in_one_call():
    @chain
    def both(x, w, caches, slots):
        return {"results": [fused_qkv(x, w, cache, slots) for cache in caches]}

    (call,) = run(both, x=array((1, 64)), w=weight(64, 384), caches=[cache()] * 2, slots=array(1, "int32")).calls
    assert [launch.writes["v_out"] for launch in call] == ["caches.0.v", "caches.1.v"]
