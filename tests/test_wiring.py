"""Each kernel's pointers, for every operation: from the Python call, through the attributes, to the launch."""

import functools

import jax
import numpy as np
import oracle
import pytest
from dry_run import GPUS, Launch, array, on_cpu, run, start, weight
from test_delta_wiring import advance, delta_inputs
from test_experts_wiring import choose, expert_inputs
from test_experts_wiring import multiply as multiply_experts

from jax_nvfp4 import (
    PagedKVCache,
    chain,
    concatenate,
    fused_qkv,
    log_softmax,
    matmul,
    nvfp4_gemv,
    paged_attention,
    rms_norm,
    sample,
)
from jax_nvfp4._base import extension

K, N = 256, 192
SLAB = 32768  # the rows of one launch
Q, KV = 256, 128  # the outputs of four Q heads, and of two KV heads
WEIGHT = {"packed": "w.packed", "scale": "w.scale"}
BOTH_PATHS = pytest.mark.parametrize("gpu", ["H100", "A100"])


def product(x, w, **keywords):
    return {"y": matmul(x, w, **keywords)}


def at(name, offset):
    return (name, offset) if offset else name


@pytest.mark.parametrize(
    ("gpu", "rows", "kernel"),
    [
        ("H100", 3, "matmul_warpgroup"),
        ("H100", 4096, "matmul_wide"),
        ("MIG slice", 3, "matmul_warpgroup"),
        ("A100", 3, "matmul_multistage"),
        ("RTX 5090", 4096, "matmul_multistage"),
    ],
)
def test_matmul(gpu, rows, kernel):
    inputs = {"x": array((rows, 2048)), "w": weight(2048, 1024), "bias": array(1024), "residual": array((rows, 1024))}
    assert run(product, gpu, **inputs).calls == [
        [Launch(kernel, WEIGHT | {"bias": "bias"}, {"x": "x", "residual": "residual"}, {"out": "y"})]
    ]


@BOTH_PATHS
@pytest.mark.parametrize(
    ("rows", "k", "n", "keywords", "is_low_rank"),
    [
        (256, 64, 1000, {}, True),
        (257, 64, 1000, {}, False),
        (3, 72, 1000, {}, False),
        (3, 16, 1001, {}, False),
        (3, 16, 1000, {"out_dtype": "float32"}, False),
        (3, 16, 1024, {"swiglu": True}, False),
    ],
)
def test_few_inputs_take_the_low_rank_kernel(gpu, rows, k, n, keywords, is_low_rank):
    inputs = {"x": array((rows, k)), "w": weight(k, n, "bf16")}
    (launch,) = run(functools.partial(product, **keywords), gpu, **inputs).launches
    assert (launch.kernel == "matmul_low_rank") == is_low_rank
    assert (launch.early, launch.reads, launch.writes) == (WEIGHT, {"x": "x"}, {"out": "y"})


def test_a_norm_of_few_rows_is_inside_the_product():
    (launch,) = run(product, x=array((1, K)), w=weight(K, N), norm=array(K)).launches
    assert launch == Launch("matmul_warpgroup", WEIGHT | {"norm": "norm"}, {"x": "x"}, {"out": "y"})


@BOTH_PATHS
def test_a_norm_of_many_rows_goes_through_scratch(gpu):
    result = run(product, gpu, x=array((700, K), "float32"), w=weight(K, N), norm=array(K))
    norm, multiply = result.launches
    normalized = norm.writes["out"]
    assert norm == Launch("rms_norm", {"gain": "norm"}, {"x": "x"}, {"out": normalized})
    assert (multiply.reads, multiply.writes) == ({"x": normalized}, {"out": "y"})
    assert result.sizes[normalized] == 700 * K * 2


@BOTH_PATHS
def test_float32_activations_enter_as_two_terms(gpu):
    result = run(product, gpu, x=array((700, K), "float32"), w=weight(K, N))
    split, multiply = result.launches
    terms = split.writes["out"]
    assert split == Launch("split_terms", {}, {"x": "x"}, {"out": terms})
    assert (multiply.early, multiply.reads, multiply.writes) == (WEIGHT, {"x": terms}, {"out": "y"})
    assert result.sizes[terms] == 2 * 700 * K * 2


def test_a_norm_and_two_terms_have_scratch_of_their_own():
    inputs = {"x": array((700, K), "float16"), "w": weight(K, N, "bf16"), "norm": array(K)}
    norm, split, multiply = run(product, **inputs).launches
    assert (norm.kernel, split.kernel) == ("rms_norm", "split_terms")
    assert split.reads["x"] == norm.writes["out"] != split.writes["out"] == multiply.reads["x"]


@pytest.mark.parametrize("format", oracle.FORMATS)
def test_python_gives_every_format_the_scratch_that_its_step_wants(format):
    def products(xs, w, gain):
        return {"y": [matmul(x, w, norm=norm) for x in xs for norm in (None, gain)]}

    inputs = {"xs": [array((700, K), dtype) for dtype in oracle.DTYPES], "w": weight(K, N, format), "gain": array(K)}
    lasts = [call[-1] for call in run(products, **inputs).calls]
    assert sorted(launch.writes["out"] for launch in lasts) == [f"y.{i}" for i in range(6)]
    assert all(launch.early == WEIGHT for launch in lasts)


def test_rows_are_padded_to_16_bytes():
    result = run(product, x=array((3, 37)), w=weight(37, N, "bf16"), norm=array(37, "float32"))
    assert (result.sizes["x"], result.sizes["norm"]) == (3 * 40 * 2, 40 * 4)


@BOTH_PATHS
def test_no_rows_take_no_launch(gpu):
    assert not run(product, gpu, x=array((0, K)), w=weight(K, N)).launches


@BOTH_PATHS
@pytest.mark.parametrize("swiglu", [False, True])
def test_a_product_of_many_rows_goes_by_slabs(gpu, swiglu):
    rows, function = 2 * SLAB + 5, functools.partial(product, swiglu=swiglu, out_dtype="float32")
    addend = {} if swiglu else {"residual": array((rows, 16), "float32")}
    launches = run(function, gpu, x=array((rows, 32)), w=weight(32, 16), **addend).launches
    assert len(launches) == 3
    for slab, launch in enumerate(launches):
        result = slab * SLAB * (8 if swiglu else 16) * 4
        assert launch.reads == {"x": at("x", slab * SLAB * 32 * 2)} | {name: at(name, result) for name in addend}
        assert (launch.early, launch.writes) == (WEIGHT, {"out": at("y", result)})


def cache(head_dim=64, dtype="float8_e4m3fn"):
    return jax.eval_shape(lambda: PagedKVCache.create(4, 16, 2, head_dim, dtype))


def project(**inputs):
    return dict(zip(("q", "updated"), fused_qkv(**inputs), strict=True))


def qkv_inputs(rows, w):
    """With every option."""
    k = (w[0] if isinstance(w, tuple) else w).shape[0]
    return {
        "x": array((rows, k)),
        "w": w,
        "cache": cache(),
        "slots": array(rows, "int32"),
        "q_norm": array(64),
        "k_norm": array(64),
        "rope": (array((rows, 32), "float32"), array((rows, 32), "float32")),
        "bias": array(Q + 2 * KV),
        "q_scale": array((), "float32"),
    }


def head_fields(row=0):
    """What the heads' epilogue fetches early and what it writes, from this row on."""
    early = {name: name for name in ("q_norm", "k_norm", "q_scale")}
    early |= {"k_scale": "cache.k_scale", "v_scale": "cache.v_scale", "slots": at("slots", row * 4)}
    early |= {"cos": at("rope.0", row * 32 * 4), "sin": at("rope.1", row * 32 * 4)}
    return early, {"q_out": at("q", row * Q), "k_out": "cache.k", "v_out": "cache.v"}


def separate(*formats, k=K):
    return tuple(weight(k, n, format) for format, n in zip(formats, (Q, KV, KV), strict=True))


@pytest.mark.parametrize("rows", [3, 4096])
@pytest.mark.parametrize("scale_per_output", [False, True])
def test_a_joined_qkv_is_one_launch_with_three_parts_of_the_weight(rows, scale_per_output):
    w = concatenate(separate("nvfp4", "nvfp4", "nvfp4")) if scale_per_output else weight(K, Q + 2 * KV)
    early, writes = head_fields()
    for name, first in (("wq", 0), ("wk", Q), ("wv", Q + KV)):
        early[f"{name}_packed"] = at("w.packed", first * K * 9 // 16)  # 4.5 bits a weight
        early[f"{name}_scale"] = at("w.scale", first * 4 * scale_per_output)
    (launch,) = run(project, **qkv_inputs(rows, w)).launches
    assert (launch.early, launch.reads, launch.writes) == (early | {"bias": "bias"}, {"x": "x"}, writes)


def test_a_separate_qkv_is_one_launch_too():
    early, writes = head_fields()
    for i, name in enumerate(("wq", "wk", "wv")):
        early |= {f"{name}_packed": f"w.{i}.packed", f"{name}_scale": f"w.{i}.scale"}
    (launch,) = run(project, **qkv_inputs(1, separate("bf16", "bf16", "bf16")), norm=array(K)).launches
    assert launch == Launch("matmul_warpgroup", early | {"bias": "bias", "norm": "norm"}, {"x": "x"}, writes)


def test_qkv_without_options_has_no_pointers_for_them():
    inputs = {"x": array((3, K)), "w": weight(K, Q + 2 * KV), "cache": cache(), "slots": array(3, "int32")}
    (launch,) = run(project, **inputs).launches
    assert {field for field in launch.early if not field.startswith("w")} == {"k_scale", "v_scale", "slots"}


@pytest.mark.parametrize(("gpu", "format"), [("H100", "Q4_K"), ("A100", "nvfp4")])
def test_a_second_launch_finishes_the_heads_of_a_joined_weight(gpu, format):
    step = extension.load().PROJECTED_ROWS
    result = run(project, gpu, **qkv_inputs(step + 3, weight(K, Q + 2 * KV, format)))
    assert len(result.launches) == 4
    for row, multiply, finish in zip((0, step), result.launches[0::2], result.launches[1::2], strict=True):
        sums = multiply.writes["out"]
        assert (multiply.early, multiply.reads) == (WEIGHT | {"bias": "bias"}, {"x": at("x", row * K * 2)})
        reads = {"q_projected": sums, "k_projected": (sums, Q * 4), "v_projected": (sums, (Q + KV) * 4)}
        early, writes = head_fields(row)
        assert finish == Launch("finish_heads", early, reads, writes)
        assert result.sizes[sums] == step * (Q + 2 * KV) * 4


@pytest.mark.parametrize(("gpu", "format"), [("H100", "Q8_0"), ("A100", "nvfp4")])
def test_a_second_launch_finishes_the_heads_of_separate_weights(gpu, format):
    *products, finish = run(project, gpu, **qkv_inputs(3, separate(format, format, format))).launches
    sums, reads = products[0].writes["out"], {}
    for i, (launch, name, first) in enumerate(zip(products, "qkv", (0, Q, Q + KV), strict=True)):
        assert launch.early == {"packed": f"w.{i}.packed", "scale": f"w.{i}.scale", "bias": at("bias", first * 2)}
        assert (launch.reads, launch.writes) == ({"x": "x"}, {"out": at(sums, 3 * first * 4)})
        reads[f"{name}_projected"] = launch.writes["out"]
    early, writes = head_fields()
    assert finish == Launch("finish_heads", early, reads, writes)


def test_qkv_of_mixed_formats_is_a_product_each_and_then_the_heads():
    inputs = qkv_inputs(SLAB + 3, separate("nvfp4", "bf16", "Q8_0", k=32)) | {"bias": None}
    *products, heads = run(project, **inputs).calls
    sums = {call[0].early["packed"]: call[0].writes["out"] for call in products}
    for row, launch in zip((0, SLAB), heads, strict=True):
        widths = enumerate((Q, KV, KV))
        reads = {f"{'qkv'[i]}_projected": at(sums[f"w.{i}.packed"], row * width * 4) for i, width in widths}
        early, writes = head_fields(row)
        assert launch == Launch("finish_heads", early, reads, writes)


def test_qkv_of_many_rows_goes_by_slabs():
    launches = run(project, **qkv_inputs(SLAB + 3, weight(32, Q + 2 * KV))).launches
    for row, launch in zip((0, SLAB), launches, strict=True):
        early, writes = head_fields(row)
        assert early.items() <= launch.early.items()
        assert (launch.reads, launch.writes) == ({"x": at("x", row * 32 * 2)}, writes)


def attend(**inputs):
    return {"y": paged_attention(**inputs)}


def attention_inputs(sequences, queries, head_dim=64):
    return {
        "q": array((sequences, queries, 4, head_dim), "float8_e4m3fn"),
        "cache": cache(head_dim),
        "page_table": array((sequences, 40), "int32"),
        "positions": array((sequences, queries), "int32"),
        "q_scale": array((), "float32"),
    }


FOR_SCORES = {"page_table": "page_table", "positions": "positions", "k_scale": "cache.k_scale", "q_scale": "q_scale"}
QKV = {"q": "q", "k": "cache.k", "v": "cache.v"}


@pytest.mark.parametrize("gpu", GPUS)
@pytest.mark.parametrize(("sequences", "kernel"), [(1, "attention_span"), (300, "attention_stream")])
def test_decode_attention_merges_its_spans(gpu, sequences, kernel):
    spans, merge = run(attend, gpu, **attention_inputs(sequences, 1)).launches
    partials = {"partials": spans.writes["partials"]}
    assert spans == Launch(kernel, FOR_SCORES, QKV, partials)
    early = {"positions": "positions", "v_scale": "cache.v_scale"}
    assert merge == Launch("attention_merge", early, partials, {"out": "y"})


@BOTH_PATHS
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_prefill_attention(gpu, head_dim):
    prefill, *after = run(attend, gpu, **attention_inputs(2, 33, head_dim)).launches
    kernel = "attention_warpgroup" if GPUS[gpu]["wgmma"] else "attention_prefill"
    assert prefill == Launch(kernel, FOR_SCORES | {"v_scale": "cache.v_scale"}, QKV, {"out": "y"})
    splits_heads = head_dim == 256 and kernel == "attention_prefill"
    assert after == ([Launch("attention_spread_nan", {}, {"out": "y"}, {"out": "y"})] if splits_heads else [])


def gemv(**inputs):
    return {"c": nvfp4_gemv(**inputs, swizzled=inputs["b_scales"].ndim == 3)}


def gemv_inputs(swizzled=False):
    shapes = {"a": (2, 70, 24), "b": (2, 24)}
    shapes["a_scales"], shapes["b_scales"] = [(2, 128, 4)] * 2 if swizzled else [(2, 70, 3), (2, 3)]
    return {name: array(shape, "uint8") for name, shape in shapes.items()} | {"scale": array(2, "float32")}


@pytest.mark.parametrize("swizzled", [False, True])
def test_gemv(swizzled):
    reads = {name: name for name in ("a", "a_scales", "b", "b_scales")}
    assert run(gemv, **gemv_inputs(swizzled)).calls == [[Launch("gemv", {"scale": "scale"}, reads, {"out": "c"})]]


def normalize(x):
    return {"y": log_softmax(x)}


def test_logsumexp():
    result = run(normalize, x=array((3, 1000), "float32"))
    (launch,) = result.launches
    assert (launch.kernel, launch.early, launch.reads) == ("logsumexp", {}, {"x": "x"})
    assert result.sizes[launch.writes["out"]] == 3 * 4


def draw(**inputs):
    return {"tokens": sample(**inputs)}


def sample_inputs():
    per_row = {"positions": "int32", "temperature": "float32", "top_k": "int32", "top_p": "float32", "min_p": "float32"}
    inputs = {name: array(3, dtype) for name, dtype in per_row.items()}
    return inputs | {"logits": array((3, 1001)), "seeds": array((3, 2), "uint32")}


def test_sample():
    inputs = sample_inputs()
    assert run(draw, **inputs).launches == [Launch("sample", {}, {name: name for name in inputs}, {"tokens": "tokens"})]


def test_sample_joins_its_product_in_a_chain_and_gets_no_filter_that_is_off():
    function = chain(lambda x, w, seeds: draw(logits=matmul(x, w), seeds=seeds, positions=7, top_p=0.9))
    ((logits, tokens),) = run(function, x=array((3, K)), w=weight(K, N), seeds=array(3, "int32")).calls
    assert tokens.reads["logits"] == logits.writes["out"]
    assert set(tokens.reads) == {"logits", "seeds", "positions", "temperature", "top_p"}


def norm(**inputs):
    return {"y": rms_norm(**inputs)}


def test_rms_norm():
    inputs = {"x": array((3, K)), "gain": array(K), "residual": array((3, K)), "scale": array((), "float32")}
    early, reads = {"gain": "gain", "scale": "scale"}, {"x": "x", "residual": "residual"}
    assert run(norm, **inputs).launches == [Launch("rms_norm", early, reads, {"out": "y"})]


CALLS = {
    "matmul": lambda: (product, {"x": array((3, K)), "w": weight(K, N), "norm": array(K)}),
    "fused_qkv": lambda: (project, qkv_inputs(3, weight(K, Q + 2 * KV)) | {"norm": array(K)}),
    "paged_attention": lambda: (attend, attention_inputs(1, 1)),
    "gated_delta_rule": lambda: (advance, delta_inputs(2, 3)),
    "route": lambda: (choose, {"logits": array((3, 5), "float32")}),
    "expert_matmul": lambda: (multiply_experts, expert_inputs(3)),
    "rms_norm": lambda: (norm, {"x": array((3, K))}),
    "nvfp4_gemv": lambda: (gemv, gemv_inputs()),
    "logsumexp": lambda: (normalize, {"x": array((3, 1000), "float32")}),
    "sample": lambda: (draw, sample_inputs()),
}
TYPE_NAMES = {np.int64: "an integer", np.float32: "a float32", bool: "a bool", str: "a string"}


def editable(operation, monkeypatch):
    """The step that Python writes for `operation`, and a function that makes the same call with other attributes."""
    function, inputs = CALLS[operation]()
    ffi_call, seen = jax.ffi.ffi_call, []

    def record(*arguments, **keywords):
        def call(*operands, **attributes):
            seen.append((arguments, keywords, [np.zeros(one.shape, one.dtype) for one in operands], attributes))
            return ffi_call(*arguments, **keywords)(*operands, **attributes)

        return call

    monkeypatch.setattr(jax.ffi, "ffi_call", record)
    run(function, **inputs)
    ((arguments, keywords, operands, attributes),) = seen

    def call_with(attributes, fill=0, **changes):
        start()
        filled = [np.full_like(one, fill) for one in operands]
        return on_cpu(functools.partial(ffi_call(*arguments, **keywords | changes), **attributes), *filled)

    return attributes["step0"], call_with


def edited(step, part, name, value=None):
    """The attributes of a call whose step has another value for one option or buffer, or none."""
    entries = {key: entry for key, entry in {**step[part], name: value}.items() if entry is not None}
    return {"step0": step | {part: type(step[part])(entries)}}


def refused(message):
    return pytest.raises(jax.errors.JaxRuntimeError, match=message)


@pytest.mark.parametrize("operation", CALLS)
def test_unknown_missing_and_mistyped_fields_are_refused(operation, monkeypatch):
    step, call_with = editable(operation, monkeypatch)
    call_with({"step0": step})
    for part in ("option", "buffer"):
        with refused(f"{operation}: .*unknown {part} 'surplus'"):
            call_with(edited(step, f"{part}s", "surplus", np.int64(0)))
    first = next(iter(step["buffers"]))
    with refused(f"{operation}: .*buffer '.*' is missing"):
        call_with(edited(step, "buffers", first))
    for name, value in step["options"].items():
        with refused(f"{operation}: .*option '{name}' is missing"):
            call_with(edited(step, "options", name))
        with refused(f"{operation}: .*option '{name}' must be {TYPE_NAMES[type(value)]}"):
            call_with(edited(step, "options", name, np.float32(1) if type(value) is np.int64 else np.int64(1)))


def test_a_malformed_call_is_refused(monkeypatch):
    step, call_with = editable("matmul", monkeypatch)
    for attributes, message in (
        ({"step0": step, "program": "matmul x=0"}, "unknown attribute 'program'.*export it again"),
        ({"step1": step}, "unknown attribute 'step1'"),
        ({"step0": step | {"surplus": "text"}}, "matmul: unknown attribute 'surplus'"),
        ({"step0": step | {"operation": "convolve"}}, "convolve: this build has no such operation"),
        (edited(step, "buffers", "x", np.int64(99)), "buffer 'x' must be an integer, the index of"),
        (edited(step, "buffers", "x", step["buffers"]["packed"]), "wrong size or type"),
        (edited(step, "options", "n", np.int64(2 * N)), "wrong size or type"),
        (edited(step, "options", "glu", "relu"), "glu is 'relu'"),
        (edited(step, "options", "format", "Q9_9"), "no format 'Q9_9'"),
    ):
        with refused(message):
            call_with(attributes)


def test_a_cache_whose_result_is_elsewhere_is_copied_there_first(monkeypatch):
    step, call_with = editable("fused_qkv", monkeypatch)
    _, keys, values, *_ = call_with({"step0": step}, fill=3, input_output_aliases={})
    assert (keys == 3).all() and (values == 3).all()
