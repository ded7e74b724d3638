"""Making, converting, joining and reading weights."""

import pickle
from pathlib import Path

import gguf
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import oracle
import pytest
import safetensors
from oracle import FORMATS, activations, bits, random_weight, relative_error

import jax_nvfp4
from jax_nvfp4 import concatenate, dequantize, embed, from_gguf, from_nvfp4, quantize, to_nvfp4

DATA = Path(__file__).parent / "data"
LAYERS = ["aligned", "ragged", "tall", "small", "f32_input", "ties"]


def read(name):
    kinds = {"U8": "u1", "F8_E4M3": ml_dtypes.float8_e4m3fn, "F32": "f4", "BF16": ml_dtypes.bfloat16}
    tensors = safetensors.deserialize((DATA / name).read_bytes())
    return {key: np.frombuffer(t["data"], kinds[t["dtype"]]).reshape(t["shape"]) for key, t in tensors}


@pytest.fixture(scope="module")
def modelopt():
    tensors = read("modelopt_layers.safetensors")
    return lambda layer, *names: [tensors[f"{layer}.{name}"] for name in names]


@pytest.mark.parametrize("layer", LAYERS)
def test_modelopt_values_and_bytes(modelopt, layer):
    parts = modelopt(layer, "weight", "weight_scale", "weight_scale_2")
    original, values = modelopt(layer, "ref_original", "ref_dequant")
    np.testing.assert_array_equal(dequantize(from_nvfp4(*parts)), values.T)
    for got, want in zip(jax.jit(lambda m: to_nvfp4(quantize(m, method="absmax")))(original.T), parts, strict=True):
        np.testing.assert_array_equal(bits(got), bits(want), strict=True)


@pytest.mark.parametrize("layer", LAYERS)
def test_compressed_tensors_values_to_two_ulp(layer):
    tensors = read("ct_layers.safetensors")
    codes, scales, divisor, values = (
        tensors[f"{layer}.{name}"] for name in ("weight_packed", "weight_scale", "weight_global_scale", "ref_dequant")
    )
    np.testing.assert_array_max_ulp(np.asarray(dequantize(from_nvfp4(codes, scales, 1 / divisor))), values.T, 2)


@pytest.mark.parametrize("layer", ["tall", "ragged"])
def test_swizzled_scales(modelopt, layer):
    codes, plain, swizzled = modelopt(layer, "weight", "weight_scale", "ref_scale_swizzled")
    padded = np.where(swizzled.view("u1") == 0, 0x7F, swizzled.view("u1")).astype("u1")  # NaN in the padding
    for scales in (swizzled, padded, swizzled.reshape(-1)):
        np.testing.assert_array_equal(bits(to_nvfp4(from_nvfp4(codes, scales, 1.0, swizzled=True))[1]), bits(plain))


@pytest.mark.parametrize("name", ["blocks", "blocks_bits", "blocks_extra"])
def test_ggml_values(name):
    expected = read(f"{name}_expected.safetensors")
    tensors = gguf.GGUFReader(DATA / f"{name}.gguf").tensors
    assert len(tensors) >= 7
    for tensor in tensors:
        got = dequantize(from_gguf(tensor.data, tensor.tensor_type.name))
        np.testing.assert_allclose(got, expected[tensor.name].T, rtol=0, atol=np.finfo("f4").tiny)


@pytest.mark.parametrize(("k", "n"), [(16, 1), (208, 37), (384, 130)])
def test_to_nvfp4_returns_every_byte(k, n):
    codes, scales = oracle.random_nvfp4(np.random.default_rng(0), n, k)
    got = jax.jit(lambda *parts: to_nvfp4(from_nvfp4(*parts)))(codes, scales, 0.25)
    np.testing.assert_array_equal(got[0], codes, strict=True)
    np.testing.assert_array_equal(bits(got[1]), scales, strict=True)
    assert got[1].dtype == jnp.float8_e4m3fn and got[2].shape == () and got[2] == 0.25


@pytest.mark.parametrize("format", FORMATS)
def test_dequantize_and_embed(format):
    k = oracle.round_k(format, 1201)
    w, dense = random_weight(format, k, 133)
    assert (w.format, w.shape) == (format, (k, 133))
    values = np.asarray(dequantize(w))
    np.testing.assert_allclose(values, dense, rtol=2**-22)
    ids = np.array([[132, 0, 64], [63, 17, 17]])
    np.testing.assert_array_equal(embed(w, ids, dtype=jnp.float32), values.T[ids])


def test_embed_gives_nan_for_ids_out_of_range():
    w, dense = random_weight("nvfp4", 48, 37)
    for ids in (np.array([3, -1, 37, 2**32 + 3]), jnp.array([3, 37, 63, 255], jnp.uint8)):
        got = np.asarray(embed(w, ids))
        assert got.dtype == jnp.bfloat16 and np.isnan(got[1:]).all()
        assert relative_error(got[0], dense[:, 3]) <= 4e-3
    assert embed(w, 3).shape == (48,) and embed(w, np.zeros((2, 0), "i4")).shape == (2, 0, 48)


def test_embed_decodes_only_what_it_is_asked_for():
    w = jax.eval_shape(lambda blocks: from_gguf(blocks, "Q6_K"), jax.ShapeDtypeStruct((65536, 840), jnp.uint8))
    program = jax.jit(embed).lower(w, np.arange(4, dtype="i4")).compile()
    assert program.memory_analysis().temp_size_in_bytes < w.nbytes / 100


@pytest.mark.parametrize("format", FORMATS)
def test_a_weight_is_hardly_larger_than_in_its_file(format):
    k, n = 512, 128
    sizes = {"nvfp4": (16, 9), "fp8": (1, 1), "fp8_block": (1, 1), "bf16": (1, 2), "f16": (1, 2)}
    inputs, size = sizes.get(format) or gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    stored, nbytes = n * k // inputs * size, random_weight(format, k, n)[0].nbytes
    assert stored <= nbytes <= (stored + 4 if format == "nvfp4" else 1.1 * stored)


@pytest.mark.parametrize(("format", "sizes"), [("nvfp4", (64, 128, 5)), ("nvfp4", (37, 1, 70)), ("Q5_K", (3, 66))])
def test_concatenate(format, sizes):
    weights = [random_weight(format, 256, n, seed=n)[0] for n in sizes]
    np.testing.assert_array_equal(dequantize(concatenate(weights)), np.hstack([dequantize(w) for w in weights]))


def test_search_beats_absmax():
    dense = activations((1024, 1024), "float32") * 0.02
    assert relative_error(dequantize(quantize(dense)), dense) <= 0.082
    assert 0.09 <= relative_error(dequantize(quantize(dense, method="absmax")), dense) <= 0.1


@pytest.mark.parametrize("method", ["search", "absmax"])
def test_zeros_quantize_to_zeros_that_can_be_stored(method):
    w = from_nvfp4(*to_nvfp4(quantize(np.zeros((32, 5)), method=method)))
    np.testing.assert_array_equal(dequantize(w), np.zeros((32, 5)))


@pytest.mark.parametrize(("format", "dtype"), [("bf16", "bfloat16"), ("f16", "float16")])
def test_sixteen_bit_formats_lose_nothing(format, dtype):
    dense = activations((77, 3), dtype)
    np.testing.assert_array_equal(bits(dequantize(quantize(dense, format), dtype)), bits(dense))


def test_a_weight_is_a_pytree_whose_keys_name_the_layout():
    w, _ = random_weight("nvfp4", 48, 37)
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(w)]
    assert paths == [".packed_v1", ".scale_v1"] and w.scale_v1.shape == ()
    stack = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), w)
    assert isinstance(stack, jax_nvfp4.QuantizedWeight) and stack.shape == (2, 48, 37)
    assert repr(stack) == "QuantizedWeight(format='nvfp4', shape=(2, 48, 37))"
    np.testing.assert_array_equal(dequantize(stack)[1], dequantize(pickle.loads(pickle.dumps(w))))
