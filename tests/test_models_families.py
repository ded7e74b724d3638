"""Gemma 4 and Qwen3.5: their producers' logits, recurrent states in a batch, layouts, settings, and quantizing."""

import dataclasses
import json
import re

import jax
import numpy as np
import oracle
import pytest
from checkpoints import BF16, DATA, read, rows, write
from edited import ABSENT
from oracle import bits, relative_error
from test_models import one_step, scored, step_arguments
from test_models_experts import TOLERANCE, assert_same, changed, edited_gguf, equations, expected, layers, load, without
from vocabularies import run, sentencepiece_folder

import jax_nvfp4
from jax_nvfp4 import models
from jax_nvfp4._weight.convert import from_dense
from jax_nvfp4.models import _config, _quantize, _read_layer
from jax_nvfp4.models._engine import sizes
from jax_nvfp4.models._weights import Mlp, Router

pytestmark = pytest.mark.filterwarnings("error:.*does not use")  # so vision and MTP must be skipped without a word

GEMMA, GEMMA_MOE, GEMMA_CT, GEMMA_GGUF = "gemma4_bf16", "gemma4_moe_modelopt", "gemma4_moe_ct", "gemma4_moe_NVFP4.gguf"
QWEN, QWEN_MOE, QWEN_CT, QWEN_GGUF = "qwen3_5_bf16", "qwen3_5_moe_modelopt", "qwen3_5_moe_ct", "qwen35moe_Q4_K_M.gguf"
LAYER = "model.language_model.layers.0."


def edited(folder, name, *edits, outer=None, **settings):
    """`settings` are those of `text_config`."""
    config = json.loads((DATA / name / "config.json").read_text())
    config["text_config"] = {k: v for k, v in (config["text_config"] | settings).items() if v is not ABSENT}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | (outer or {})))
    tensors = read(DATA / name)
    for edit in edits:
        edit(tensors)
    write(folder / "model.safetensors", tensors)
    return folder


def renamed(old, new):
    def edit(tensors):
        for name in list(tensors):
            tensors[name.replace(old, new)] = tensors.pop(name)

    return edit


def prompts(*lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(3, 150, length).tolist() for length in lengths]


# Results


@pytest.mark.parametrize(
    "name", [GEMMA, GEMMA_MOE, GEMMA_CT, GEMMA_GGUF, "gemma4_moe_Q4_K_M.gguf", QWEN, QWEN_MOE, QWEN_CT, QWEN_GGUF]
)
def test_logits_match_the_producer(name):
    want = expected(name)
    assert relative_error(load(name).logits(want["tokens"][None])[0], want["logits"]) <= TOLERANCE


@pytest.mark.parametrize("name", [GEMMA_MOE, GEMMA_GGUF])
def test_what_gemmas_logits_hardly_show(name):
    model = load(name)
    assert {mlp.glu for layer in layers(model) for mlp in layer.mlps} == {"gelu"}
    local, full = (model._network.config.ropes[heads.rope].frequencies for heads in model._network.config.mixers)
    np.testing.assert_allclose(local, 1e4 ** (-np.arange(128) / 128), rtol=1e-12)
    np.testing.assert_allclose(full, 1e6 ** (-np.arange(256) / 256) * (np.arange(256) < 64), rtol=1e-12, atol=1e-29)
    weights = model._network.weights.tree()
    assert weights.embedding._packed is weights.head._packed
    np.testing.assert_allclose(
        weights.embedding._scale, weights.head._scale * model._network.config.hidden**0.5, rtol=1e-6
    )


def test_gelu_has_the_tanh_form(implementation):
    """At -3, the exact form is 11% larger."""
    gate_and_up = np.array([[-3, 1] * 4], "f4")
    got = jax_nvfp4.matmul(gate_and_up, from_dense(np.eye(8, dtype=BF16)), glu="gelu", implementation=implementation)
    np.testing.assert_allclose(got, -1.5 * (1 + np.tanh(np.sqrt(2 / np.pi) * (-3 - 0.044715 * 27))), rtol=1e-2)


def test_what_qwens_logits_hardly_show():
    """One is added to a gain in float32, where a small weight is not rounded away."""
    stored = read(DATA / QWEN)[f"{LAYER}input_layernorm.weight"]
    np.testing.assert_array_equal(layers(load(QWEN))[0].norm, 1 + stored.astype("f4"), strict=True)
    for name in (QWEN, QWEN_GGUF):
        [rope] = load(name)._network.config.ropes
        np.testing.assert_allclose(rope.frequencies, 1e7 ** (-np.arange(32) / 32), rtol=1e-12)


ATTENTION, SCORES = "fused_qkv paged_attention", "rms_norm matmul"
GATE_UP, DOWN = "route expert_matmul", "expert_matmul"  # of experts
TWO_MIXTURES = f"{SCORES} {SCORES} {GATE_UP} {GATE_UP} {DOWN} {DOWN}"  # two MLPs take turns
GATED, DELTA = f"matmul {ATTENTION} matmul", "matmul gated_delta_rule matmul"
CHAINS = {
    GEMMA: f"{ATTENTION} matmul rms_norm matmul matmul rms_norm " * 2,
    GEMMA_MOE: f"{ATTENTION} matmul rms_norm {SCORES} matmul {GATE_UP} matmul rms_norm {DOWN} rms_norm rms_norm " * 2,
    QWEN: f"{DELTA} matmul matmul " * 2 + f"{GATED} matmul matmul",
    # The delta net's projections have two formats, and the shared expert has a width of its own.
    QWEN_MOE: f"matmul {DELTA} {TWO_MIXTURES} {GATED} {TWO_MIXTURES}",
    QWEN_GGUF: f"{DELTA} {SCORES} {GATE_UP} {DOWN} {GATED} {SCORES} {GATE_UP} {DOWN}",
}


@pytest.mark.parametrize("name", CHAINS)
def test_the_layers_of_a_step_are_one_chain_with_nothing_of_xlas_between(name):
    step = jax.make_jaxpr(one_step)(*step_arguments(load(name)))
    [chain] = [equation for equation in equations(step.jaxpr) if "chain" in equation.primitive.name]
    names = [equation.primitive.name.removeprefix("jax_nvfp4_") for equation in chain.params["body"].eqns]
    assert [name for name in names if name != "reshape"] == CHAINS[name].split()


@pytest.mark.parametrize("name", [GEMMA_MOE, QWEN_GGUF])
def test_the_layers_of_a_step_are_one_call_on_cuda(name):
    assert oracle.cuda_calls(one_step, *step_arguments(load(name))) == ["chain", "matmul", "logsumexp"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kv_dtype"), [(GEMMA_MOE, "float8_e4m3fn"), (QWEN_MOE, "float8_e4m3fn"), (QWEN_GGUF, "bfloat16")]
)
def test_sampling_equals_scoring_bit_for_bit(name, kv_dtype):
    model, given = load(name, kv_dtype), prompts(200, 1, 129, *range(2, 7))
    crowd = model.generate(given, 9, temperature=1.0, end_tokens=())
    alone = model.generate(given[:1], 2, end_tokens=())
    for some, out in ((given, crowd), (given[:1], alone)):
        for got, want in zip(out.logprobs, scored(model, some, out), strict=True):
            assert np.isfinite(got).all()
            np.testing.assert_array_equal(bits(got), bits(want))


# Recurrent states


def test_no_call_of_prefill_has_a_recurrent_sequence_in_two_rows():
    spans = [sizes.Span(i, 0, 128 * count) for i, count in enumerate([1, 1, 10, 2, 1])]

    def calls(is_recurrent):
        made = list(sizes.prefill_calls(spans, is_recurrent))
        assert {call.shape for call in made} <= sizes.prefill_shapes(is_recurrent)
        return [("".join(str(span.owner) for span in call.spans), call.shape[1]) for call in made]

    assert calls(True) == [("01", 128), ("2", 1024), ("2", 256), ("3", 256), ("4", 128)]
    assert calls(False) == [("01222222", 128), ("2222334", 128)]


def test_scoring_keeps_the_order_of_sequences_that_take_several_calls(monkeypatch):
    monkeypatch.setattr(sizes, "PIECE", 16)
    monkeypatch.setattr(sizes, "MOST_PIECES", 2)
    want = expected(QWEN)
    tokens = np.array([*prompts(60), want["tokens"][:60], *prompts(61, 60)[1:]])
    assert relative_error(load(QWEN).logits(tokens)[1], want["logits"][:60]) <= TOLERANCE


# Layouts


@pytest.mark.parametrize("name", [GEMMA, QWEN])
def test_a_text_model_saved_alone(tmp_path, name):
    folder = edited(tmp_path, name, renamed("language_model.", ""))
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text())["text_config"]))
    assert_same(models.load(folder)._network.weights.tree(), load(name)._network.weights.tree())


def test_gemmas_experts_under_their_other_name(tmp_path):
    folder = edited(tmp_path, GEMMA_CT, renamed(".experts.", ".moe.experts."))
    assert_same(layers(models.load(folder)), layers(load(GEMMA_CT)))


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_a_shared_expert_joins_the_stack_with_its_own_scales(format):
    stack = jax_nvfp4.stack([oracle.random_weight(format, 32, 32, seed)[0] for seed in range(3)])
    per_output = jax_nvfp4.interleave(stack, stack)
    gates = [jax_nvfp4.quantize(np.full((32, n), n, "f4"), "bf16") for n in (2, 1)]
    routed = Mlp(norm=None, router=Router(weight=gates[0], top_k=1), gate_up=per_output[:2], glu="silu", down=stack[:2])
    shared = dataclasses.replace(
        routed, router=Router(weight=gates[1], top_k=0), gate_up=per_output[2:], down=stack[2:]
    )
    [joined] = _read_layer._with_shared(routed, shared)
    assert_same((joined.gate_up, joined.down), (per_output, stack))
    assert joined.router.shared == 1 and jax_nvfp4.dequantize(joined.router.weight)[0].tolist() == [2, 2, 1]


def ones(*shape):
    return lambda _: np.ones(shape, BF16)


MISTAKES = {
    f"'{LAYER}layer_scalar' is missing": (GEMMA, without(f"{LAYER}layer_scalar")),
    f"'{LAYER}layer_scalar' is BF16 [2], but": (GEMMA, changed(f"{LAYER}layer_scalar", ones(2))),
    f"'{LAYER}router.per_expert_scale' is missing": (GEMMA_CT, without(f"{LAYER}router.per_expert_scale")),
    f"does not use {LAYER}per_layer_gate": (GEMMA, changed(f"{LAYER}per_layer_gate", ones(2))),
    f"does not use {LAYER}linear_attn.conv1d.bias": (QWEN, changed(f"{LAYER}linear_attn.conv1d.bias", ones(640))),
    "conv1d.weight' is BF16 [4, 1, 640], but": (QWEN, changed(f"{LAYER}linear_attn.conv1d.weight", ones(4, 1, 640))),
    "'blk.0.ffn_down_exps.weight' lacks its '.scale'": (GEMMA_GGUF, without("blk.0.ffn_down_exps.scale")),
    "'rope_freqs.weight' is missing": (GEMMA_GGUF, without("rope_freqs.weight")),
    "'blk.0.attn_v.weight' is missing": (GEMMA_GGUF, without("blk.0.attn_v.weight")),
    "'blk.0.ssm_a' must be negative": (QWEN_GGUF, changed("blk.0.ssm_a", np.negative)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_tensor_that_is_missing_unused_or_misshapen_is_named(tmp_path, message):
    name, edit = MISTAKES[message]
    with pytest.raises(ValueError, match=re.escape(message)):
        models.load((edited_gguf if name.endswith(".gguf") else edited)(tmp_path, name, edit))


# Settings

SMALL = "Gemma 4's E2B and E4B"
REFUSED = {
    f"text_config.hidden_size_per_layer_input is 256; {SMALL}": (GEMMA, {"hidden_size_per_layer_input": 256}),
    f"text_config.num_kv_shared_layers is 18; {SMALL}": (GEMMA, {"num_kv_shared_layers": 18}),
    f"embedding_length_per_layer_input is 256; {SMALL}": (
        GEMMA_GGUF,
        {"embedding_length_per_layer_input": 256, "feed_forward_length": [32, 64]},
    ),
    "hidden_activation is 'gelu'": (GEMMA, {"hidden_activation": "gelu"}),
    "use_bidirectional_attention is 'all'": (GEMMA, {"use_bidirectional_attention": "all"}),
    "attn_logit_softcapping is 50": (GEMMA, {"attn_logit_softcapping": 50}),
    "query_pre_attn_scalar is 256": (GEMMA, {"query_pre_attn_scalar": 256}),
    "text_config.layer_types is missing": (GEMMA, {"layer_types": ABSENT}),
    "per_layer_config.1.sliding_window is 5": (GEMMA, {"per_layer_config": {"1": {"sliding_window": 5}}}),
    "sliding_window_pattern is [True]; it has 1 entries": (GEMMA_GGUF, {"attention__sliding_window_pattern": [True]}),
    "value_length_swa is 128": (GEMMA_GGUF, {"attention__value_length_swa": 128}),
    "json: rope_scaling is {'factor': 4}; the text model reads": (QWEN, {"outer": {"rope_scaling": {"factor": 4}}}),
    "attn_output_gate is False": (QWEN, {"attn_output_gate": False}),
    "output_gate_type is 'sigmoid'": (QWEN, {"output_gate_type": "sigmoid"}),
    "attention_bias is True": (QWEN, {"attention_bias": True}),
    "linear_value_head_dim is 64": (QWEN, {"linear_value_head_dim": 64}),
    "linear_conv_kernel_dim is 3": (QWEN, {"linear_conv_kernel_dim": 3}),
    "linear_num_key_heads is 2; it must divide the 3": (QWEN, {"linear_num_key_heads": 2}),
    "for each of the 2 layers": (QWEN, {"num_hidden_layers": 2}),
    "a model needs a layer of attention": (QWEN, {"num_hidden_layers": 2, "layer_types": ABSENT}),
    "it turns 76.8 features": (QWEN, {"rope_parameters": {"partial_rotary_factor": 0.3}}),
    "qwen35moe.ssm.inner_size is 384": (QWEN_GGUF, {"ssm__inner_size": 384}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_setting_that_cannot_run_is_named(tmp_path, message):
    name, settings = REFUSED[message]
    with pytest.raises(ValueError, match=re.escape(message)):
        models.load((edited_gguf if name.endswith(".gguf") else edited)(tmp_path, name, **settings))


def test_other_spellings_of_the_same_layers(tmp_path):
    def same(got, name):
        want = load(name)._network.config
        assert (got.mixers, got.ropes, got.tied) == (want.mixers, want.ropes, want.tied)

    padded = {"01": {"head_dim": 512, "num_key_value_heads": 1}}
    same(_config.from_folder(edited(tmp_path, GEMMA, per_layer_config=padded, rope_parameters=ABSENT)), GEMMA)
    old = {"rope_parameters": ABSENT, "rope_theta": 1e7, "layer_types": ABSENT, "tie_word_embeddings": ABSENT}
    same(_config.from_folder(edited(tmp_path, QWEN, **old)), QWEN)
    listed = {"full_attention_interval": None, "attention__recurrent_layers": [True, False, False]}
    same(_config.from_gguf(edited_gguf(tmp_path, QWEN_GGUF, **listed)), QWEN_GGUF)


def test_end_tokens_of_both_levels_and_a_declared_cache(tmp_path):
    config = _config.from_folder(edited(tmp_path, GEMMA_MOE, outer={"eos_token_id": [106, 50]}))
    assert config.end_tokens == (106, 50, 1) and config.quantized_cache


@pytest.mark.parametrize(("name", "start"), [(GEMMA, [1]), (QWEN, [])])
def test_a_text_begins_with_bos_for_gemma_though_its_tokenizer_does_not_say_so(tmp_path, name, start):
    tokenizer = models.load_tokenizer(sentencepiece_folder(edited(tmp_path, name)))
    assert tokenizer.encode("ab") == start + tokenizer.encode("ab", add_special_tokens=False)


# Quantizing


def with_experts(tensors):
    """Gives the dense Gemma's layers two experts, fused as transformers saves them."""
    rng = np.random.default_rng(0)
    shapes = {"experts.gate_up_proj": (2, 96, 48), "experts.down_proj": (2, 48, 48), "router.proj.weight": (2, 48)}
    shapes |= {"router.scale": 48, "router.per_expert_scale": 2, "pre_feedforward_layernorm_2.weight": 48}
    shapes |= {f"post_feedforward_layernorm_{i}.weight": 48 for i in (1, 2)}
    for layer in (LAYER, LAYER.replace("0", "1")):
        tensors |= {layer + name: rng.normal(size=shape).astype(BF16) for name, shape in shapes.items()}


@pytest.mark.parametrize("name", [GEMMA, QWEN])
@pytest.mark.slow
def test_the_command_writes_what_loading_would_make_and_keeps_the_rest(tmp_path, capsys, monkeypatch, name):
    def negated(*weights, format):
        """Stands in for the quantizer of single matrices, which would compile for each shape."""
        return [from_dense(-rows(w).astype(BF16)) for w in weights]

    monkeypatch.setattr(_quantize, "_matrices", negated)
    source, out = DATA / name, tmp_path / "out"
    if name == GEMMA:
        mixture = {"enable_moe_block": True, "num_experts": 2, "top_k_experts": 1, "moe_intermediate_size": 48}
        source = edited(tmp_path / "source", name, with_experts, **mixture)
    status, printed, _ = run(capsys, "quantize", source, out)
    assert status == 0

    def dense(model):
        def values(leaf):
            return jax_nvfp4.dequantize(leaf) if isinstance(leaf, jax_nvfp4.QuantizedWeight) else leaf

        return jax.tree.map(values, layers(model), is_leaf=lambda node: isinstance(node, jax_nvfp4.QuantizedWeight))

    assert_same(dense(models.load(out)), dense(models.load(source, quantize="nvfp4")))
    before, after = read(source), read(out)
    altered = {key for key in before if key not in after or not np.array_equal(before[key], after[key])}
    linears = r"language_model.*\.(([qkvo]|gate|up|gate_up|down|out)_proj|in_proj_(qkv|z))\b"
    assert altered == set(filter(re.compile(linears).search, before))
    ignored = json.loads((out / "config.json").read_text())["quantization_config"]["ignore"]
    if name == GEMMA:
        assert after[f"{LAYER}experts.1.up_proj.weight"].dtype == np.uint8 and "experts.down_proj" in printed
        assert {f"{LAYER}router.proj", "model.vision_tower*", "model.embed_vision*"} < set(ignored)
    else:
        assert {f"{LAYER}linear_attn.in_proj_a", "model.visual*", "mtp*"} < set(ignored)
        assert printed.count("layer ") == 2
