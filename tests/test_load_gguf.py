"""GGUF files: block types, scale tensors, Llama's row order, split models and bad headers."""

import re
import shutil
import struct

import gguf
import numpy as np
import pytest
from checkpoints import BF16, DATA, read, row_sums, rows, write_gguf

from jax_nvfp4 import QuantizedWeight, load_weights

PARTS = [f"llama_Q5_K_M-0000{number}-of-00002.gguf" for number in (1, 2)]


@pytest.fixture
def load(tmp_path):
    return lambda *args: load_weights(write_gguf(tmp_path / "w.gguf", *args))


def refused(*words):
    return pytest.raises(ValueError, match=".*".join(map(re.escape, ("w.gguf", *words))))


def nvfp4_ones(*shape):
    """Rows of 256 weights that are all 1."""
    return np.tile(np.array([0x38] * 4 + [0x22] * 32, np.uint8), (*shape, 4)), "NVFP4"


def floats(*values):
    return np.array(values, np.float32)


def assert_decoded(weights, name):
    expected = read(DATA / f"{name}_expected.safetensors")
    assert len(weights) >= 7
    for key, weight in weights.items():
        np.testing.assert_allclose(rows(weight), expected[key], rtol=2**-22, atol=2**-122, err_msg=key)


@pytest.mark.parametrize("name", ["blocks", "blocks_bits"])
def test_blocks_equal_the_producers_values(name):
    assert_decoded(load_weights(DATA / f"{name}.gguf"), name)


def test_further_types_load_and_unsupported_ones_are_named(load):
    assert_decoded(load_weights(DATA / "blocks_extra.gguf"), "blocks_extra")
    with pytest.raises(ValueError, match=r"\.gguf.*'up\.weight'.*type IQ2_S.*work: .*Q4_K"):
        load({"up.weight": (np.zeros((2, 82), np.uint8), "IQ2_S")})


def test_unquantized_tensors(load):
    matrix = np.arange(15, dtype=np.float32).reshape(3, 5)
    others = {"norm.weight": floats(1, 2), "table": matrix, "ids": np.arange(3, dtype=np.int32)}
    weights = load(
        {
            "f32.weight": matrix,
            "f16.weight": matrix.astype(np.float16),
            "bf16.weight": (matrix.astype(BF16).view(np.uint8), "BF16"),
        }
        | others
    )
    for form in ("f32", "f16", "bf16"):
        assert weights[f"{form}.weight"].format == form
        np.testing.assert_array_equal(rows(weights[f"{form}.weight"]), matrix)
    for name, value in others.items():
        np.testing.assert_array_equal(np.asarray(weights[name]), value, strict=True)


@pytest.mark.parametrize(("name", "total"), [("L.scale", 64), ("L.weight.scale", 64), ("L.input_scale", 256)])
def test_scale_tensor_multiplies(load, name, total):
    weights = load({name: floats(0.25), "L.weight": nvfp4_ones(4)})
    np.testing.assert_array_equal(row_sums(weights.pop("L.weight")), total)
    assert list(weights) == ([name] if total == 256 else [])


def test_scale_tensor_beside_other_types(load):
    matrix = np.ones((4, 256), np.float16)
    blocks = np.tile(np.frombuffer(np.float16(1).tobytes() + bytes([1] * 32), np.uint8), (4, 8))
    weights = load(
        {"A.weight": (blocks, "Q8_0"), "B.weight": matrix, "router.weight": matrix}
        | {"A.scale": floats(0.25), "B.scale": floats(0.25), "router.scale": np.full(256, 2, np.float32)}
    )
    assert weights.pop("router.scale").shape == (256,)
    totals = {name: row_sums(weight)[0] for name, weight in weights.items()}
    assert totals == {"A.weight": 64, "B.weight": 64, "router.weight": 256}


@pytest.mark.parametrize(
    ("scales", "cause"),
    [
        ({"L.scale": floats(0)}, "not zero"),
        ({"L.scale": floats(np.nan)}, "finite"),
        ({"L.scale": floats(1, 2)}, "one float for each matrix"),
        ({"L.scale": floats(1), "L.weight.scale": floats(1)}, "both"),
    ],
)
def test_bad_scale_tensor(load, scales, cause):
    with refused("'L.scale'", cause):
        load({"L.weight": nvfp4_ones(4)} | scales)


@pytest.mark.parametrize("experts", [nvfp4_ones(3, 4), np.ones((3, 4, 256), np.float16)], ids=["nvfp4", "f16"])
def test_experts_load_as_a_stack_with_a_scale_each(load, experts):
    (stack,) = load({"ffn_up_exps.weight": experts, "ffn_up_exps.scale": floats(1, 2, 0.5)}).values()
    assert isinstance(stack, QuantizedWeight)
    for expert, total in enumerate([256, 512, 128]):
        weight = stack[expert]
        np.testing.assert_array_equal(row_sums(weight), np.full(4, total))


HEADS = {"llama.attention.head_count": 2, "llama.attention.head_count_kv": 1}


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_only_llama_q_and_k_rows_are_reordered(load, architecture):
    # Each output is marked with the place that it has in the Hugging Face model, from 1.
    marks = {"q": floats(1, 3, 2, 4, 5, 7, 6, 8), "k": floats(1, 5, 2, 6, 3, 7, 4, 8)}
    marks["v"] = marks["q"]
    tensors = {}
    for name, mark in marks.items():
        tensors[f"blk.0.attn_{name}.weight"] = np.repeat(mark[:, None], 256, 1)
        tensors[f"blk.0.attn_{name}.bias"] = mark
        tensors[f"blk.1.attn_{name}.weight"] = nvfp4_ones(8)
        tensors[f"blk.1.attn_{name}.scale"] = mark
    weights = load(tensors, architecture, HEADS)
    for name, mark in marks.items():
        expected = np.sort(mark) if architecture == "llama" and name != "v" else mark
        np.testing.assert_array_equal(weights[f"blk.0.attn_{name}.bias"], expected)
        for layer in (0, 1):
            np.testing.assert_array_equal(rows(weights[f"blk.{layer}.attn_{name}.weight"])[:, 0], expected)


@pytest.mark.parametrize("heads", [None, 0, 3, "two", [2, 2]])
def test_llama_needs_a_head_count_that_fits(load, heads):
    metadata = {} if heads is None else {"llama.attention.head_count": heads}
    with refused("llama.attention.head_count"):
        load({"blk.0.attn_k.weight": nvfp4_ones(8)}, "llama", metadata)


def test_a_vocabulary_is_stepped_over(load, monkeypatch):
    calls, parse = [], gguf.GGUFReader._get_field_parts
    monkeypatch.setattr(gguf.GGUFReader, "_get_field_parts", lambda *args: calls.append(1) or parse(*args))
    vocabulary = {"tokenizer.ggml.tokens": [str(i) for i in range(1000)], "types": [1] * 1000, "last": 1}
    np.testing.assert_array_equal(load({"t": floats(1, 2)}, "test", vocabulary)["t"], [1, 2])
    assert len(calls) < 10


@pytest.fixture
def split(tmp_path):
    for name in PARTS:
        shutil.copy(DATA / name, tmp_path)
    return tmp_path


@pytest.mark.parametrize("target", [PARTS[1], "."])
def test_any_part_or_the_folder_loads_the_whole_model(split, target):
    weights, expected = load_weights(split / target), load_weights(DATA / PARTS[0])
    assert len(weights) == 21
    assert list(weights) == list(expected)
    np.testing.assert_array_equal(rows(weights["blk.1.attn_q.weight"]), rows(expected["blk.1.attn_q.weight"]))


def test_first_part_without_tensors(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "w.gguf", "test", split_max_tensors=1, small_first_shard=True)
    writer.add_tensor("a", floats(1))
    writer.add_tensor("b", floats(2))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    weights = load_weights(tmp_path / "w-00001-of-00003.gguf")
    assert {name: value.item() for name, value in weights.items()} == {"a": 1, "b": 2}


@pytest.mark.parametrize("missing", [0, 1])
def test_missing_part(split, missing):
    (split / PARTS[missing]).unlink()
    with pytest.raises(FileNotFoundError, match=f"{PARTS[missing]} is missing"):
        load_weights(split / PARTS[1 - missing])


def test_renamed_repeated_and_ambiguous_parts(split):
    with refused("one of 2 parts", "NAME-00001-of-00002.gguf"):
        load_weights(shutil.copy(split / PARTS[0], split / "w.gguf"))
    with pytest.raises(ValueError, match="several GGUF models"):
        load_weights(split)
    shutil.copy(split / PARTS[0], split / PARTS[1])
    with pytest.raises(ValueError, match=f"{PARTS[1]} is named as part 2"):
        load_weights(split / PARTS[0])


# (the bytes that a field follows, its distance from their end, its format, its new value, the error's words)
EDITS = {
    "version": (b"GGUF", 0, "<I", 9, ["version 9"]),
    "big-endian": (b"GGUF", 0, ">I", 3, ["big-endian"]),
    "tensor count": (b"GGUF", 4, "<Q", 2**40, [f"{2**40} tensors"]),
    "key count": (b"GGUF", 12, "<Q", 2**63, [f"{2**63} metadata keys"]),
    "key length": (b"GGUF", 20, "<Q", 2**50, ["overstates"]),
    "string length": (b"general.architecture", 4, "<Q", 2**40, ["'general.architecture'", "overstates"]),
    "value type": (b"general.architecture", 0, "<I", 77, ["'general.architecture'", "type 77"]),
    "array length": (b"numbers", 8, "<Q", 2**40, ["'numbers'", f"{2**40} items"]),
    "alignment": (b"general.alignment", 4, "<I", 0, ["'general.alignment'", "power of two"]),
    "rank": (b"L.weight", 0, "<I", 2**31, ["'L.weight'", "dimensions"]),
    "partial block": (b"L.weight", 4, "<Q", 250, ["'L.weight'", "250", "NVFP4 blocks of 64"]),
    "rows": (b"L.weight", 12, "<Q", 2**56, ["'L.weight'", "overstates"]),
    "no rows": (b"L.weight", 12, "<Q", 0, ["'L.weight'", "empty"]),
    "unknown type": (b"L.weight", 20, "<I", 142, ["'L.weight'", "type 142", "Q4_K"]),
    "offset": (b"L.weight", 24, "<Q", 2**64 - 32, ["'L.weight'", "overstates"]),
    "overlap": (b"L.bias", 16, "<Q", 32, ["'L.bias'", "overlaps"]),
}


@pytest.fixture
def small(tmp_path):
    tensors = {"L.weight": nvfp4_ones(4), "L.bias": floats(1, 2, 3, 4)}
    return write_gguf(tmp_path / "w.gguf", tensors, "test", {"numbers": [1, 2], "general.alignment": 32})


@pytest.mark.parametrize("case", EDITS)
def test_bad_header(small, case):
    anchor, distance, form, value, words = EDITS[case]
    content = bytearray(small.read_bytes())
    struct.pack_into(form, content, content.index(anchor) + len(anchor) + distance, value)
    small.write_bytes(content)
    with refused(*words):
        load_weights(small)


@pytest.mark.parametrize(("length", "words"), [(2, []), (10, []), (150, []), (-100, ["'L.weight'"])])
def test_truncated_file(small, length, words):
    small.write_bytes(small.read_bytes()[:length])
    with refused(*words, "truncated"):
        load_weights(small)
