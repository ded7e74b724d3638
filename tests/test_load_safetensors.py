"""The layers of one safetensors file: what they decode to, and which are refused."""

import re

import jax
import ml_dtypes
import numpy as np
import pytest
from checkpoints import BF16, DATA, E4M3, ones, read, row_sums, rows, write, write_raw

from jax_nvfp4 import load_weights


@pytest.fixture
def load(tmp_path):
    return lambda tensors: load_weights(write(tmp_path / "w.safetensors", tensors))


def refused(tensor, *words):
    """The error names the file, then the tensor, then the cause."""
    return pytest.raises(ValueError, match=".*".join(map(re.escape, ("w.safetensors", repr(tensor), *words))))


@pytest.mark.parametrize("name", ["modelopt_layers", "ct_layers"])
def test_layers_equal_the_producers_values(name):
    file = DATA / f"{name}.safetensors"
    stored, weights = read(file), load_weights(str(file))
    for layer in ("aligned", "ragged", "tall", "small", "f32_input", "ties"):
        expected = stored[f"{layer}.ref_dequant"]
        np.testing.assert_allclose(rows(weights[f"{layer}.weight"]), expected, rtol=2**-22, atol=0)
        np.testing.assert_array_equal(weights[f"{layer}.ref_dequant"], expected, strict=True)


@pytest.mark.parametrize(("n", "k"), [(1, 256), (37, 256), (4304, 256), (4, 16), (4, 48), (4, 208)])
def test_any_n_and_any_whole_blocks(load, n, k):
    np.testing.assert_array_equal(row_sums(load(ones(n, k))["L.weight"]), np.full(n, k))


@pytest.mark.parametrize(("codes", "scale", "total"), [(0x77, 0x01, 3), (0x22, 0x78, 65536), (0x77, 0x00, 0)])
@pytest.mark.parametrize("scale_dtype", [E4M3, np.uint8])
def test_extreme_block_scales(load, codes, scale, total, scale_dtype):
    layer = ones() | {
        "L.weight": np.full((4, 128), codes, np.uint8),
        "L.weight_scale": np.full((4, 16), scale, np.uint8).view(scale_dtype),
    }
    np.testing.assert_array_equal(row_sums(load(layer)["L.weight"]), total)


@pytest.mark.parametrize(
    ("producer", "name", "value", "total"),
    [
        ("modelopt", "L.weight_scale_2", 4, 1024),
        ("ct", "L.weight_global_scale", [4], 64),
        ("modelopt", "L.weight_scale_2", [1, 1, 2, 2], [256, 256, 512, 512]),
    ],
)
def test_global_scale_multiplies_or_divides(load, producer, name, value, total):
    layer = ones(producer=producer) | {name: np.array(value, np.float32)}
    np.testing.assert_array_equal(row_sums(load(layer)["L.weight"]), total)


@pytest.mark.parametrize(
    "layer",
    [
        ones(),
        {"L.weight": np.ones((4, 256), E4M3), "L.weight_scale": np.ones((), np.float32)},
        {"L.weight": np.ones((4, 256), BF16)},
    ],
    ids=["nvfp4", "fp8", "bf16"],
)
def test_pre_quant_scale_travels_inside_the_weight(load, layer):
    weights = load(layer | {"L.pre_quant_scale": np.tile(np.array([0.5, 2], BF16), 128)})
    assert list(weights) == ["L.weight"]
    np.testing.assert_array_equal(row_sums(weights["L.weight"]), 320)


@pytest.mark.parametrize("name", ["L.weight_scale", "L.weight_scale_inv"])
@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (3,), (3, 1)])
def test_fp8_scale_per_tensor_or_per_output(load, shape, name):
    codes = np.arange(-10, 11).reshape(3, 7).astype(E4M3)
    scale = np.array([0.5, 0, 7], BF16)[: int(np.prod(shape))]
    weight = load({"L.weight": codes, name: scale.reshape(shape)})["L.weight"]
    np.testing.assert_array_equal(rows(weight), codes.astype(np.float32) * scale.astype(np.float32)[:, None])


@pytest.mark.parametrize(
    ("name", "shape"), [("weight_scale_inv", (2, 3)), ("weight_scale", (2, 3)), ("weight_scale", (2, 1, 3, 1))]
)
def test_fp8_scale_per_block(load, name, shape):
    rng = np.random.default_rng(0)
    codes, scales = rng.normal(0, 100, (130, 300)).clip(-448, 448).astype(E4M3), rng.random((2, 3), np.float32)
    scales[1, 0] = 0
    weight = load({"L.weight": codes, f"L.{name}": scales.reshape(shape)})["L.weight"]
    np.testing.assert_array_equal(
        rows(weight), codes.astype("f4") * np.kron(scales, np.ones((128, 128), "f4"))[:130, :300]
    )


@pytest.mark.parametrize("producer", ["modelopt", "ct"])
def test_mxfp4_equals_the_producers_values(producer):
    weights = load_weights(DATA / "mxfp4_layers.safetensors")
    assert weights[f"{producer}.weight"].format == "MXFP4"
    np.testing.assert_array_equal(rows(weights[f"{producer}.weight"]), weights[f"{producer}.ref_dequant"])


@pytest.mark.parametrize("stem", ["a.down_proj_", "a.down_proj.", "a.down_proj.weight_", "a.down_proj.weight."])
def test_mxfp4_in_blocks_and_scales(load, stem):
    stored = read(DATA / "mxfp4_layers.safetensors")
    scales = stored["modelopt.weight_scale"]
    weights = load({stem + "blocks": stored["modelopt.weight"].reshape(*scales.shape, 16), stem + "scales": scales})
    assert list(weights) == ["a.down_proj.weight"]
    np.testing.assert_array_equal(rows(weights["a.down_proj.weight"]), stored["modelopt.ref_dequant"])


@pytest.mark.parametrize(("dtype", "form"), [(BF16, "bf16"), (np.float16, "f16"), (np.float32, "f32")])
def test_unquantized_matrices_are_kept_exactly(load, dtype, form):
    matrix = np.random.default_rng(0).normal(size=(5, 7)).astype(dtype)
    weight = load({"odd": np.zeros(1, np.uint8), "L.weight": matrix})["L.weight"]
    assert (weight.format, weight.shape) == (form, (7, 5))
    np.testing.assert_array_equal(rows(weight), matrix.astype(np.float32))


def test_other_tensors_keep_their_names_shapes_and_values(load):
    tensors = {
        "a.k_proj.k_scale": np.array(0.011, np.float32),
        "a.qkv_proj.k_scale": np.array(0.5, np.float32),
        "a.kv_scale": np.array(2, np.float32),
        "a.v_scale": np.array([0.25], BF16),
        "L.input_scale": np.array(3, np.float32),
        "L.bias": np.arange(4).astype(BF16),
        "norm.weight": np.ones(8, np.float16),
        "conv.weight": np.ones((2, 1, 4), np.float32),
        "experts.gate_up_proj": np.ones((2, 3, 4), BF16),
        "empty": np.ones((0, 3), np.float32),
    }
    weights = load(ones() | tensors)
    assert weights.keys() == {"L.weight", *tensors}
    for name, value in tensors.items():
        assert isinstance(weights[name], jax.Array)
        np.testing.assert_array_equal(np.asarray(weights[name]), value, strict=True)


def test_64_bit_integers_are_narrowed_only_without_loss(load):
    np.testing.assert_array_equal(load({"ids": np.arange(3, dtype=np.int64)})["ids"], [0, 1, 2])
    with refused("ids", "JAX_ENABLE_X64"):
        load({"ids": np.array([2**40])})


def test_results_do_not_change_with_the_file(tmp_path):
    dense = {"A.weight": np.ones((64, 64), np.float32), "B.weight": np.ones((64, 64), BF16)}
    file = write(tmp_path / "w.safetensors", dense | {"bias": np.ones(64, np.float32)} | ones())
    # JAX on the CPU shares a host buffer that is aligned to 64 bytes, so align the data.
    content = file.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    write_raw(file, content[8:end].ljust(4088), content[end:])
    weights = load_weights(file)
    with file.open("r+b") as stream:
        stream.write(bytes(file.stat().st_size))
    np.testing.assert_array_equal(weights.pop("bias"), 1)
    for weight in weights.values():
        np.testing.assert_array_equal(rows(weight), 1)


@pytest.mark.parametrize("byte", [0x7F, 0xFF])
@pytest.mark.parametrize("producer", ["modelopt", "ct"])
def test_nan_scale_names_the_tensor_and_place(load, producer, byte):
    layer = ones(producer=producer)
    layer["L.weight_scale"].view(np.uint8)[3, 11] = byte
    with refused("L.weight_scale", "NaN at [3, 11]"):
        load(layer)


@pytest.mark.parametrize("value", [0, np.inf, np.nan])
@pytest.mark.parametrize(("producer", "name"), [("modelopt", "L.weight_scale_2"), ("ct", "L.weight_global_scale")])
def test_bad_global_scale(load, producer, name, value):
    with refused(name, f"is {float(value)}", "finite and not zero"):
        load(ones(producer=producer) | {name: np.array([value], np.float32)})


@pytest.mark.parametrize("missing", range(3))
@pytest.mark.parametrize("producer", ["modelopt", "ct"])
def test_missing_companion(load, producer, missing):
    layer = ones(producer=producer)
    name = list(layer)[missing]
    del layer[name]
    with pytest.raises(ValueError, match=rf"w\.safetensors.*'{name}'.* is missing"):
        load(layer)


def zeros(dtype, *shape):
    return np.zeros(shape, dtype)


FP8 = {"L.weight": zeros(E4M3, 256, 256)}
REFUSALS = {
    "svd": (ones() | {"L.svdquant_lora_a": zeros(BF16, 2, 256)}, "L.svdquant_lora_a", "NVFP4_SVD"),
    "mxfp4 with a global scale": (
        ones() | {"L.weight_scale": zeros(np.uint8, 4, 8)},
        "L.weight_scale_2",
        "no meaning",
    ),
    "mxfp4 with a NaN": (
        {"L.weight": zeros(np.uint8, 1, 32), "L.weight_scale": np.array([[127, 255]], np.uint8)},
        "L.weight_scale",
        "NaN at [0, 1]",
    ),
    "blocks without scales": ({"L.blocks": zeros(np.uint8, 4, 2, 16)}, "L.blocks", "'L.scales' is missing"),
    "blocks with other scales": (
        {"L_blocks": zeros(np.uint8, 4, 2, 16), "L_scales": zeros(np.uint8, 4, 4)},
        "L_scales",
        "U8 [4, 2]",
    ),
    "blocks and a weight": (ones() | {"L_blocks": zeros(np.uint8, 4, 8, 16)}, "L_blocks", "both"),
    "mxfp8": (FP8 | {"L.weight_scale": zeros(np.uint8, 256, 8)}, "L.weight_scale", "per output"),
    "groups of 32": (ones() | {"L.weight_scale": zeros(E4M3, 4, 8)}, "L.weight_scale", "F8_E4M3 [4, 16]"),
    "float block scales": (ones() | {"L.weight_scale": zeros(BF16, 4, 16)}, "L.weight_scale", "F8_E4M3"),
    "padded scales": (ones() | {"L.weight_scale": zeros(E4M3, 128, 16)}, "L.weight_scale", "[4, 16]"),
    "partial block": (ones() | {"L.weight": zeros(np.uint8, 4, 12)}, "L.weight", "multiple of 16"),
    "no rows": (ones(0), "L.weight", "not empty"),
    "short global scale": (ones() | {"L.weight_scale_2": np.ones(2, np.float32)}, "L.weight_scale_2", "[4]"),
    "short smoothing": (ones() | {"L.pre_quant_scale": np.ones(4, BF16)}, "L.pre_quant_scale", "[256]"),
    "both global scales": (
        ones() | {"L.weight_global_scale": np.ones(1, np.float32)},
        "L.weight_global_scale",
        "no meaning",
    ),
    "both matrices": (ones() | ones(producer="ct"), "L.weight_packed", "both"),
    "fp8 blocks of 64": (FP8 | {"L.weight_scale_inv": np.ones((4, 4), BF16)}, "L.weight_scale_inv", "128 ([2, 2])"),
    "fp8 groups of 96": (
        {"L.weight": zeros(E4M3, 4, 192), "L.weight_scale": np.ones((4, 2), BF16)},
        "L.weight_scale",
        "128 x 128",
    ),
    "fp8 with both scales": (
        FP8 | {"L.weight_scale": np.ones((), BF16), "L.weight_scale_inv": np.ones((), BF16)},
        "L.weight_scale",
        "no meaning",
    ),
    "fp8 block scale NaN": (
        FP8 | {"L.weight_scale_inv": np.full((2, 2), np.nan, BF16)},
        "L.weight_scale_inv",
        "finite",
    ),
    "fp8 per input": (FP8 | {"L.weight_scale": np.ones((1, 256), BF16)}, "L.weight_scale", "per output"),
    "fp8 without scale": (FP8, "L.weight", "'L.weight_scale' is missing"),
    "e5m2": ({"L.weight": zeros(ml_dtypes.float8_e5m2, 4, 16)}, "L.weight", "F8_E5M2"),
    "int8": ({"L.weight": zeros(np.int8, 4, 16), "L.weight_scale": zeros(BF16, 4, 1)}, "L.weight", "I8"),
    "int4": ({"L.weight_packed": zeros(np.int32, 4, 16)}, "L.weight_packed", "I32"),
    "gptq": ({"L.qweight": zeros(np.int32, 4, 16)}, "L.qweight", "GPTQ"),
    "bitsandbytes": (
        {"L.weight": zeros(np.uint8, 64, 1), "L.weight.absmax": zeros(np.float32, 2)},
        "L.weight.absmax",
        "bitsandbytes",
    ),
    "zero point": (
        ones() | {"L.weight_zero_point": np.ones(4, np.int8)},
        "L.weight_zero_point",
        "asymmetric",
    ),
    "scaled bf16": (
        {"L.weight": zeros(BF16, 4, 16), "L.weight_scale": np.ones(1, BF16)},
        "L.weight_scale",
        "no meaning",
    ),
    "stack with one matrix's scales": (
        ones() | {"L.weight": zeros(np.uint8, 2, 4, 128)},
        "L.weight_scale",
        "[2, 4, 16]",
    ),
    "stacked experts": (
        {"e.gate_up_proj": zeros(np.uint8, 2, 8, 4), "e.gate_up_proj_weight_scale": zeros(E4M3, 2, 1, 4)},
        "e.gate_up_proj_weight_scale",
        "stacked experts",
    ),
    "stacked mxfp4": ({"e.down_proj_blocks": zeros(np.uint8, 2, 4, 16, 1)}, "e.down_proj_blocks", "MXFP4"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_refusals(load, case):
    tensors, name, cause = REFUSALS[case]
    with refused(name, cause):
        load(tensors)


ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": [2**40], "data_offsets": [0, 2**42]}, "overstates"),
        ({"shape": [2**40, 2**40]}, "the header gives it 8"),
        ({"shape": [0, 2**62], "data_offsets": [0, 0]}, "impossible shape"),
        ({"shape": [-1, -2]}, "needs a dtype, a shape"),
        ({"shape": [2.0]}, "needs a dtype, a shape"),
        ({"data_offsets": [-8, 0]}, "needs a dtype, a shape"),
        ({"data_offsets": None}, "needs a dtype, a shape"),
        ({"shape": [1], "data_offsets": [4, 8]}, "starts at byte"),
        ({"dtype": "F6_E2M3"}, "F6_E2M3"),
    ],
)
def test_bad_header_entry(tmp_path, change, cause):
    with refused("t", cause):
        load_weights(write_raw(tmp_path / "w.safetensors", {"t": ENTRY | change}, bytes(8)))


def test_tensors_may_not_share_bytes(tmp_path):
    with refused("b", "starts at byte"):
        load_weights(write_raw(tmp_path / "w.safetensors", {"a": ENTRY, "b": ENTRY}, bytes(8)))


def test_truncated_file_names_the_first_tensor_lost(tmp_path):
    file = write(tmp_path / "w.safetensors", ones())
    file.write_bytes(file.read_bytes()[:-10])
    with refused("L.weight_scale", "truncated"):
        load_weights(file)


def framed(text):
    return len(text).to_bytes(8, "little") + text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "truncated"),
        ((2**60).to_bytes(8, "little") + b"{}", "overstates"),
        (framed(b"{}") + b"extra", "accounts for 10 bytes"),
        (framed(b'{"a": 1, "a": 2}'), "'a' appears twice"),
        (framed(b'{"a": \xff}'), "damaged"),
        (framed(b'{"a":' + b"[" * 100_000), "damaged"),
        (b"PK\x03\x04" + bytes(60), "not a safetensors or GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=["empty", "overstated", "trailing", "repeated", "not utf-8", "deep", "zip", "lfs"],
)
def test_bad_file(tmp_path, content, cause):
    (tmp_path / "w.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=rf"w\.safetensors.*{cause}"):
        load_weights(tmp_path / "w.safetensors")
