"""A layer's experts as one stack, from every layout that files have."""

import gguf
import numpy as np
import oracle
import pytest
from checkpoints import BF16, DATA, E4M3, ones, read, write, write_gguf

from jax_nvfp4 import dequantize, load_weights
from jax_nvfp4._io import experts
from jax_nvfp4._io.load import _plan
from jax_nvfp4._io.stored import blaming
from jax_nvfp4._weight.convert import GGML_TYPES


def steps(path):
    return {step.name: step for step in _plan(path)}


def built(step):
    with blaming(step.sources):
        return step.build()


def read_stack(tmp_path, layers):
    """`layers` has the tensors of each expert, named `L.*`."""
    tensors = {f"e.{e}{name[1:]}": value for e, layer in enumerate(layers) for name, value in layer.items()}
    plan = steps(write(tmp_path / "w.safetensors", tensors))
    return built(experts.stack_step("e", [plan[f"e.{e}.weight"] for e in range(len(layers))]))


def assert_rows(w, rows):
    """`rows` is `[E, N, K]`."""
    assert w.shape == rows.swapaxes(1, 2).shape
    np.testing.assert_allclose(np.asarray(dequantize(w)).swapaxes(1, 2), rows, rtol=2**-22)


@pytest.mark.parametrize("producer", ["modelopt", "ct"])
def test_separate_experts_keep_their_global_scales(producer, monkeypatch):
    monkeypatch.delattr(experts, "_read_each")  # they must be packed together
    path = DATA / f"qwen3moe_{producer}"
    stored, plan = read(path), steps(path)
    layers = [f"model.layers.1.mlp.experts.{e}.down_proj" for e in range(4)]
    if producer == "ct":
        codes, factors = "weight_packed", [1 / float(stored[f"{layer}.weight_global_scale"][0]) for layer in layers]
    else:
        codes, factors = "weight", [float(stored[f"{layer}.weight_scale_2"]) for layer in layers]
    assert len(set(factors)) > 1
    values = [oracle.nvfp4_values(stored[f"{at}.{codes}"], stored[f"{at}.weight_scale"].view("u1")) for at in layers]
    w = built(experts.stack_step("down", [plan[f"{layer}.weight"] for layer in layers]))
    assert_rows(w, np.stack(values) * np.array(factors)[:, None, None])


def fp8(scale, name="weight_scale"):
    return {"L.weight": np.ones((4, 256), E4M3), f"L.{name}": np.asarray(scale, "f4")}


SMOOTHED = ones() | {"L.pre_quant_scale": np.full(256, 2, BF16)}
LAYOUTS = {
    "bf16": ([{"L.weight": np.full((4, 256), value, BF16)} for value in (1, 2)], [1, 2]),
    "fp8": ([fp8(1), fp8([2])], [1, 2]),
    "fp8 by output": ([fp8([[1]] * 4), fp8([2] * 4)], [1, 2]),
    "fp8 in blocks": ([fp8([[1, 1]], "weight_scale_inv"), fp8([[2, 2]], "weight_scale_inv")], [1, 2]),
    "smoothed": ([SMOOTHED, SMOOTHED], [2, 2]),
    "one smoothed": ([ones(), SMOOTHED], [1, 2]),
    "one scaled by output": ([ones(), ones() | {"L.weight_scale_2": np.full(4, 2, "f4")}], [1, 2]),
    "two producers": ([ones(), ones(producer="ct") | {"L.weight_global_scale": np.full(1, 0.5, "f4")}], [1, 2]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_separate_experts_in_other_layouts(tmp_path, layout):
    layers, values = LAYOUTS[layout]
    assert_rows(read_stack(tmp_path, layers), np.ones((2, 4, 256)) * np.array(values)[:, None, None])


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([ones(), fp8(1)], r"tensor 'e.1.weight' is fp8 \[4, 256\], but 'e.0.weight' is nvfp4 \[4, 256\]"),
        ([ones(), ones(k=48)], r"tensor 'e.1.weight' is nvfp4 \[4, 48\], but"),
        ([ones(), {"L.weight": np.ones(4, BF16)}], r"tensor 'e.1.weight' is BF16 \[4\], but an expert must be"),
        ([fp8(1), fp8(1) | {"L.weight": np.full((4, 256), np.nan, E4M3)}], "'e.1.weight', 'e.1.weight_scale': .*NaN"),
    ],
)
def test_the_expert_at_fault_is_named(tmp_path, layers, message):
    with pytest.raises(ValueError, match=rf"^[^ ]*w.safetensors: {message}"):
        read_stack(tmp_path, layers)


def test_openai_mxfp4_experts():
    name = "model.layers.1.mlp.experts.gate_up_proj"
    stored, step = read(DATA / "gpt_oss_mxfp4"), steps(DATA / "gpt_oss_mxfp4")[f"{name}.weight"]
    blocks, exponents = stored[f"{name}_blocks"], stored[f"{name}_scales"]
    values = oracle.E2M1[np.stack([blocks & 15, blocks >> 4], axis=-1)] * 2.0 ** (exponents - 127.0)[..., None, None]
    assert experts.dense_stack_step(step) is step
    assert_rows(built(step), values.reshape(8, 128, 96))


def test_unquantized_stacks_in_either_order(tmp_path):
    tensor = oracle.activations((2, 8, 256))
    tensors = {"rows": tensor, "columns": tensor.swapaxes(1, 2), "bytes": tensor.view("u1")}
    plan = steps(write(tmp_path / "w.safetensors", tensors))
    for name, outputs in [("rows", slice(4)), ("columns", slice(1, None, 2))]:
        w = built(experts.dense_stack_step(plan[name], inputs_first=name == "columns", outputs=outputs))
        assert w.format == "bf16"
        assert_rows(w, tensor[:, outputs].astype("f8"))
    with pytest.raises(ValueError, match=r"'bytes' is U8 .* must be a stack of unquantized experts"):
        experts.dense_stack_step(plan["bytes"])


@pytest.mark.parametrize("file", ["qwen3moe_Q4_K_M.gguf", "gpt_oss_Q8_0.gguf"])
def test_gguf_experts(file):
    plan = steps(DATA / file)
    tensors = [t for t in gguf.GGUFReader(DATA / file).tensors if t.name.endswith("down_exps.weight")]
    assert tensors
    for tensor in tensors:
        assert_rows(built(plan[tensor.name]), oracle.ggml_values(tensor.data, tensor.tensor_type.name))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", GGML_TYPES)
def test_gguf_experts_of_every_type(tmp_path, kind):
    blocks = oracle.random_blocks(np.random.default_rng(0), kind, 3 * 5, 256).reshape(3, 5, -1)
    if kind == "NVFP4":
        blocks.reshape(-1, 36)[:, :4] %= 0x7F  # its scales are unsigned
    scale = np.array([1, 0.5, 4], "f4")
    file = write_gguf(tmp_path / "w.gguf", {"up_exps.weight": (blocks, kind), "up_exps.scale": scale})
    (w,) = load_weights(file).values()
    assert_rows(w, oracle.ggml_values(blocks, kind) * scale[:, None, None])
