"""Qwen3-MoE and gpt-oss: their producers' logits, every layout of their experts, their settings, and quantizing."""

import functools
import json
import re

import gguf
import jax
import jax.numpy as jnp
import mixtures
import numpy as np
import pytest
from checkpoints import BF16, DATA, read, write, write_gguf
from edited import ABSENT, write_config
from mixtures import EXPERTS, fuse
from oracle import bits, relative_error
from test_models import one_step, scored, step_arguments
from vocabularies import run

import jax_nvfp4
from jax_nvfp4 import models
from jax_nvfp4.models import _config, _decoder, _quantize
from jax_nvfp4.models._weights import Mlp

pytestmark = pytest.mark.filterwarnings("error:.*does not use")

TOLERANCE = 2.5e-2  # a gain, a bias, a sink, a clamp or a window that is wrong moves the logits by 3.5% or more
QWEN, GPT_OSS = "qwen3moe_modelopt", "gpt_oss_mxfp4"
QWEN_GGUF, GPT_OSS_GGUF = "qwen3moe_Q4_K_M.gguf", "gpt_oss_Q8_0.gguf"


@functools.cache
def load(name, kv_dtype="bfloat16"):
    return models.load(DATA / name, kv_dtype=kv_dtype)


def expected(name):
    return read(DATA / f"{name.removesuffix('.gguf')}.expected.safetensors")


def layers(model):
    return model._network.weights.tree().layers


def assert_same(got, want):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), got, want)


def edited(folder, name, *edits, **settings):
    tensors = read(DATA / name)
    for edit in edits:
        edit(tensors)
    write(write_config(folder, name, **settings) / "model.safetensors", tensors)
    return folder


def edited_gguf(folder, name, edit=None, **settings):
    """A quantized tensor is (block bytes, ggml type name). A setting's `__` is a dot, and `None` removes it."""
    reader = gguf.GGUFReader(DATA / name)
    architecture = reader.fields["general.architecture"].contents()
    metadata = {key: field.contents() for key, field in reader.fields.items() if key.startswith(architecture)}
    metadata |= {f"{architecture}.{key.replace('__', '.')}": value for key, value in settings.items()}
    tensors = {t.name: (t.data, t.tensor_type.name) if t.data.dtype == "u1" else t.data for t in reader.tensors}
    if edit:
        edit(tensors)
    kept = {key: value for key, value in metadata.items() if value is not None}
    return write_gguf(folder / "model.gguf", tensors, architecture, kept)


# Results


@pytest.mark.parametrize("name", [GPT_OSS, GPT_OSS_GGUF, QWEN_GGUF])
def test_logits_match_the_producer(name):
    want = expected(name)
    assert relative_error(load(name).logits(want["tokens"][None])[0], want["logits"]) <= TOLERANCE


@pytest.mark.parametrize("name", [QWEN, "qwen3moe_ct"])
def test_logits_match_where_tokens_were_not_drawn_to_avoid_ties(name):
    want = expected(name)
    errors = list(map(relative_error, np.asarray(load(name).logits(want["tokens"][None]))[0], want["logits"]))
    assert np.quantile(errors, 0.9) <= TOLERANCE


@pytest.fixture(scope="module")
def unquantized(tmp_path_factory):
    return models.load(mixtures.write(tmp_path_factory.mktemp("mixture")))


def test_a_dense_layer_a_window_and_gates_that_are_not_normalized(unquantized):
    want = read(mixtures.EXPECTED)
    assert relative_error(unquantized.logits(want["tokens"][None])[0], want["logits"]) <= TOLERANCE


@pytest.mark.parametrize("name", [GPT_OSS, GPT_OSS_GGUF])
def test_gpt_oss_does_not_round_yarns_bounds(name):
    """The logits hardly show it."""
    [rope], length = load(name)._network.config.ropes, 256 if name == GPT_OSS else 4096
    low, high = (64 * np.log(length / (2 * np.pi * turns)) / (2 * np.log(150_000)) for turns in (32, 1))
    slowed = np.clip((np.arange(32) - low) / (high - low), 0, 1)
    np.testing.assert_allclose(rope.frequencies, 150_000 ** (-np.arange(32) / 32) * (1 - slowed * 31 / 32), rtol=1e-12)
    assert rope.magnitude == pytest.approx(1 + 0.1 * np.log(32))
    assert load(name)._network.config.eps == pytest.approx(1e-5)


@pytest.mark.parametrize("glu", ["silu", "gelu", "clamped_silu"])
def test_a_gate_and_an_up_that_are_apart_have_the_same_unit(glu):
    gate, up = np.random.default_rng(0).normal(0, 6, (2, 500))
    mlp = Mlp(norm=None, gate_up=(gate, up), glu=glu, down=None)
    got = jax.jit(lambda: _decoder._gated(lambda values, **_: jnp.float32(values), mlp))()
    if glu == "clamped_silu":
        want = np.minimum(gate, 7) / (1 + np.exp(-1.702 * np.minimum(gate, 7))) * (np.clip(up, -7, 7) + 1)
    elif glu == "gelu":
        want = gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up
    else:
        want = gate / (1 + np.exp(-gate)) * up
    np.testing.assert_allclose(np.float64(got), want, rtol=2**-8, atol=1e-5)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


@pytest.mark.parametrize("name", [QWEN, GPT_OSS, GPT_OSS_GGUF])
def test_the_layers_of_a_step_are_one_chain_with_nothing_of_xlas_between(name):
    step = jax.make_jaxpr(one_step)(*step_arguments(load(name)))
    [chain] = [equation for equation in equations(step.jaxpr) if "chain" in equation.primitive.name]
    names = [equation.primitive.name.removeprefix("jax_nvfp4_") for equation in chain.params["body"].eqns]
    attention, mlp = ["fused_qkv", "paged_attention", "reshape", "matmul"], ["rms_norm", "matmul", "route"]
    assert names == [*attention, *mlp, "expert_matmul", "expert_matmul"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kv_dtype"),
    [(QWEN, "float8_e4m3fn"), (GPT_OSS, "bfloat16"), (QWEN_GGUF, "bfloat16")],  # the last has float32 routers
)
def test_sampling_equals_scoring_bit_for_bit(name, kv_dtype):
    model, rng = load(name, kv_dtype), np.random.default_rng(0)
    given = [rng.integers(3, 150, length).tolist() for length in (200, 1, 129, *range(2, 15))]
    crowd = model.generate(given, 17, temperature=1.0, end_tokens=())
    alone = model.generate(given[:1], 17, end_tokens=())
    for some, out in ((given, crowd), (given[:1], alone)):
        for got, want in zip(out.logprobs, scored(model, some, out), strict=True):
            assert np.isfinite(got).all()
            np.testing.assert_array_equal(bits(got), bits(want))


# Layouts


def test_fused_experts_are_those_that_were_apart(tmp_path, unquantized):
    assert_same(layers(models.load(mixtures.write(tmp_path, fuse))), layers(unquantized))


def test_a_gguf_file_with_gate_and_up_in_one_tensor(tmp_path):
    def edit(tensors):
        (gate, kind), (up, _) = (tensors.pop(f"blk.1.ffn_{name}_exps.weight") for name in ("gate", "up"))
        tensors["blk.1.ffn_gate_up_exps.weight"] = np.concatenate([gate, up], axis=1), kind

    assert_same(layers(models.load(edited_gguf(tmp_path, QWEN_GGUF, edit))), layers(load(QWEN_GGUF)))


def dequantized_gpt_oss(tensors):
    """As transformers saves it, [E, K, N]. Bfloat16 holds MXFP4's values exactly."""
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
        blocks, scales = tensors.pop(f"{name}_blocks"), tensors.pop(f"{name}_scales")
        values = np.concatenate([magnitudes, -magnitudes])[np.stack([blocks & 15, blocks >> 4], axis=-1)]
        values *= 2.0 ** (scales[..., None, None].astype(int) - 127)
        tensors[name] = values.reshape(*scales.shape[:2], -1).swapaxes(1, 2).astype(BF16)


def gpt_oss_apart(tensors):
    """After `dequantized_gpt_oss`: a linear for each expert."""
    for owner in [name.removesuffix("down_proj") for name in tensors if name.endswith("down_proj")]:
        for part, stored in (("weight", ""), ("bias", "_bias")):
            gate_up, down = (tensors.pop(f"{owner}{name}_proj{stored}") for name in ("gate_up", "down"))
            for name, stack in (("gate", gate_up[..., 0::2]), ("up", gate_up[..., 1::2]), ("down", down)):
                tensors |= {f"{owner}{expert}.{name}_proj.{part}": one.T for expert, one in enumerate(stack)}


@pytest.mark.parametrize("edits", [[], [gpt_oss_apart]], ids=["fused", "apart"])
def test_unquantized_gpt_oss(tmp_path, edits):
    got = layers(models.load(edited(tmp_path, GPT_OSS, dequantized_gpt_oss, *edits, quantization_config=ABSENT)))[
        1
    ].mlps[0]
    want = layers(load(GPT_OSS))[1].mlps[0]
    assert (got.gate_up.format, want.gate_up.format) == ("bf16", "MXFP4")
    assert_same(*([m.gate_up_bias, m.down_bias, *map(jax_nvfp4.dequantize, (m.gate_up, m.down))] for m in (got, want)))


def without(name):
    return lambda tensors: tensors.pop(name)


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name))})


UP = f"{EXPERTS}5.up_proj.weight"
MISTAKES = {
    f"'{UP}' is missing": ([without(UP)], {}),
    f"'{EXPERTS}8.gate_proj.weight' is missing, as are 2 more": ([], {"num_experts": 9}),
    f"does not use {EXPERTS}7.down_proj.weight,": ([], {"num_experts": 7}),
    f"does not use {EXPERTS}2.up_proj.bias": ([changed(f"{EXPERTS}2.up_proj.bias", lambda _: np.ones(64, BF16))], {}),
    f"'{UP}' is f16 [64, 96], but": ([changed(UP, lambda w: w.astype("f2"))], {}),
    f"'{EXPERTS}gate_up_proj' is missing": ([fuse, without(f"{EXPERTS}gate_up_proj")], {}),
    f"'{EXPERTS}down_proj' is missing": ([fuse, without(f"{EXPERTS}down_proj")], {}),
    f"does not use {UP}": ([fuse, changed(UP, lambda _: np.ones((64, 96), BF16))], {}),
    "makes them (8, 96, 32): their number": ([], {"moe_intermediate_size": 32}),
    "gives each expert's gate and up 64 rows": ([fuse], {"moe_intermediate_size": 32}),
    "makes them (7, 96, 64): their number": ([fuse], {"num_experts": 7}),
    "'model.layers.0.mlp.gate.weight' is missing": ([], {"decoder_sparse_step": 1}),
    "'model.layers.1.mlp.gate_proj.weight' is missing": ([], {"mlp_only_layers": [1]}),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_tensor_that_is_missing_unused_or_misshapen_is_named(tmp_path, message):
    edits, settings = MISTAKES[message]
    with pytest.raises(ValueError, match=re.escape(message)):
        models.load(mixtures.write(tmp_path, *edits, **settings))


@pytest.mark.parametrize("name", ["mlp.experts.down_proj_bias", "mlp.router.bias", "self_attn.sinks"])
def test_gpt_oss_needs_its_biases_and_sinks_in_their_shapes(tmp_path, name):
    name = f"model.layers.0.{name}"
    with pytest.raises(ValueError, match=f"{name}' is missing"):
        models.load(edited(tmp_path, GPT_OSS, without(name)))
    with pytest.raises(ValueError, match=f"{name}' .* but the configuration makes it"):
        models.load(edited(tmp_path, GPT_OSS, changed(name, lambda values: values[1:])))


@pytest.mark.parametrize("name", ["ffn_up_exps.weight", "ffn_gate_exps.bias", "attn_sinks.weight"])
def test_a_missing_tensor_has_its_name_in_gguf(tmp_path, name):
    with pytest.raises(ValueError, match=f"'blk.1.{name}' is missing$"):
        models.load(edited_gguf(tmp_path, GPT_OSS_GGUF, without(f"blk.1.{name}")))


# Settings


@pytest.mark.parametrize(
    ("settings", "sparse"),
    [
        ({"mlp_only_layers": None, "decoder_sparse_step": ABSENT}, {0, 1, 2, 3, 4, 5}),
        ({"mlp_only_layers": [0, 4, 9]}, {1, 2, 3, 5}),
        ({"mlp_only_layers": [3], "decoder_sparse_step": 2}, {1, 5}),
    ],
)
def test_which_layers_have_experts(tmp_path, settings, sparse):
    assert _config.from_folder(write_config(tmp_path, QWEN, num_hidden_layers=6, **settings)).mixture.layers == sparse


def test_gpt_oss_has_transformers_defaults(tmp_path):
    """They are the published models' settings."""
    keys = ["layer_types", "sliding_window", "rope_theta", "rope_scaling", "rms_norm_eps", "attention_bias", "head_dim"]
    silent = dict.fromkeys([*keys, "num_experts_per_tok", "experts_per_token", "max_position_embeddings"], ABSENT)
    config = _config.from_folder(write_config(tmp_path, GPT_OSS, num_hidden_layers=3, **silent))
    assert [attention.window for attention in config.mixers] == [128, None, 128]
    assert (config.eps, config.mixers[0].head_dim, config.mixture.top_k, config.biases.qkv) == (1e-5, 64, 4, True)
    assert config.ropes == _config.from_gguf(DATA / GPT_OSS_GGUF).ropes


REFUSED = {
    "swiglu_limit is 10; only 7.0": (GPT_OSS, {"swiglu_limit": 10}),
    "swiglu_limit is 0; only 7.0": (GPT_OSS, {"swiglu_limit": 0}),
    "swiglu_alpha is 1; only 1.702": (GPT_OSS, {"swiglu_alpha": 1}),
    "norm_topk_prob is False": (GPT_OSS, {"norm_topk_prob": False}),
    "experts_per_token is 2; it must agree with num_experts_per_tok": (GPT_OSS, {"experts_per_token": 2}),
    "num_local_experts is 4; it must agree with num_experts": (QWEN, {"num_experts": 8}),
    "num_experts is missing": (QWEN, {"num_local_experts": ABSENT}),
    "num_experts_per_tok is 5; it must be an integer from 1 to 4": (QWEN, {"num_experts_per_tok": 5}),
    "norm_topk_prob is 'yes'": (QWEN, {"norm_topk_prob": "yes"}),
    "mlp_only_layers is [-1]": (QWEN, {"mlp_only_layers": [-1]}),
    "decoder_sparse_step is 0": (QWEN, {"decoder_sparse_step": 0}),
    "scoring_func is 'sigmoid'": (QWEN, {"scoring_func": "sigmoid"}),
    "mixture of experts, and those that run are 'qwen3_moe', 'gpt_oss', ": (QWEN, {"model_type": "mixtral"}),
    "gpt-oss.attention.sliding_window is missing": (GPT_OSS_GGUF, {"attention__sliding_window": None}),
    "gpt-oss.swiglu_limit is 10": (GPT_OSS_GGUF, {"swiglu_limit": 10.0}),
    "qwen3moe.expert_used_count is missing": (QWEN_GGUF, {"expert_used_count": None}),
    "qwen3moe.expert_weights_scale is 2.5": (QWEN_GGUF, {"expert_weights_scale": 2.5}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_setting_that_cannot_run_is_named(tmp_path, message):
    name, settings = REFUSED[message]
    with pytest.raises(ValueError, match=re.escape(message)):
        models.load((edited_gguf if name.endswith(".gguf") else write_config)(tmp_path, name, **settings))


# Quantizing


@pytest.fixture
def matrices(monkeypatch):
    """The shapes of the single matrices that were to be quantized. They are left as they are, which saves compiling."""
    shapes = set()

    def record(*weights, format):
        shapes.update(w.shape for w in weights)
        return list(weights)

    monkeypatch.setattr(_quantize, "_matrices", record)
    return shapes


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.slow
def test_the_command_writes_what_loading_would_make_and_keeps_the_routers(tmp_path, capsys, matrices, family):
    source, out = tmp_path / "source", tmp_path / "out"
    if family == "gpt_oss":
        edited(source, GPT_OSS, dequantized_gpt_oss, quantization_config=ABSENT)
    else:
        mixtures.write(source, fuse)
    status, printed, _ = run(capsys, "quantize", source, out)
    assert status == 0
    written, original = layers(models.load(out)), layers(models.load(source))[1]
    assert_same(written, layers(models.load(source, quantize="nvfp4")))
    assert_same(written[1].mlps[0].router, original.mlps[0].router)
    assert original.out.shape in matrices and original.mlps[0].router.weight.shape not in matrices
    assert written[1].mlps[0].gate_up.format == written[1].mlps[0].down.format == "nvfp4"

    header, _, last = (line.split() for line in printed.splitlines()[1:4])
    gate_up, down = (
        relative_error(
            *(np.float64(jax_nvfp4.dequantize(getattr(one.mlps[0], name))) for one in (written[1], original))
        )
        for name in ("gate_up", "down")
    )
    assert 0 < gate_up < 0.1 and float(last[header.index("down_proj")]) == pytest.approx(down, abs=1e-4)
    router = "model.layers.1.mlp." + ("router" if family == "gpt_oss" else "gate")
    assert json.loads((out / "config.json").read_text())["quantization_config"]["ignore"][-1] == router
    if family == "qwen3_moe":  # as ModelOpt has them
        stored = read(out)
        gates, ups = ([stored[f"{EXPERTS}{e}.{name}_proj.weight_scale_2"] for e in range(8)] for name in ("gate", "up"))
        assert gates == ups and np.ptp(gates) > 0 and np.shape(gates) == (8,)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_expert_that_cannot_be_quantized_is_named(tmp_path, matrices, value):
    def spoil(tensors):
        tensors[UP][3, 7] = value

    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts cannot be quantized: expert 5 holds a NaN"):
        models.load(mixtures.write(tmp_path, spoil), quantize="nvfp4")
