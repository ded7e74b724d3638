"""`save_weights`: what the file holds, that it loads back, and that a failure loses nothing."""

import dataclasses
import json
import os
import tracemalloc

import checkpoints
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import safetensors
from checkpoints import BF16, DATA, E4M3

import jax_nvfp4
from jax_nvfp4 import load_weights, save_weights
from jax_nvfp4._weight.convert import from_dense, from_mxfp4

N, K = 6, 32
CODES = (np.arange(N * K // 2) * 37 % 256).astype("u1").reshape(N, -1)
SCALES = np.array([0x38, 0x01, 0x7E, 0xB9, 0x00, 0x41] * 2, "u1").reshape(N, -1)
BYTES = (np.arange(N * K) * 5 % 127 + np.arange(N * K) % 2 * 128).astype("u1").reshape(N, K)
ROWS = np.arange(N * K, dtype="f4").reshape(N, K) / 8 - 12
FACTORS = np.arange(1, K + 1, dtype="f4") / 4


def first_version():
    """The contents of `saved_v1.safetensors`: each value, beside its float64 numbers."""
    values = oracle.nvfp4_values(CODES, SCALES).T
    half, triple = (jax_nvfp4.from_nvfp4(CODES, SCALES, scale) for scale in (0.5, 3.0))
    awq = jax_nvfp4.from_nvfp4(CODES, SCALES, 2.0, pre_quant_scale=FACTORS)
    return {
        "plain.weight": (half, values / 2),
        "joined.weight": (jax_nvfp4.concatenate([half, triple]), np.hstack([values / 2, values * 3])),
        "awq.weight": (awq, 2 * values * FACTORS[:, None]),
        "fp8.weight": (jax_nvfp4.from_fp8(BYTES, FACTORS[:N]), oracle.E4M3[BYTES].T * FACTORS[:N]),
        "bf16.weight": (jax_nvfp4.quantize(ROWS.T, "bf16"), ROWS.T),
        "f16.weight": (jax_nvfp4.quantize(ROWS.T, "f16"), ROWS.T),
        "f32.weight": (from_dense(ROWS), ROWS.T),
        "norm.weight": (FACTORS.astype(BF16), FACTORS),
        "plain.input_scale": (np.float32(0.25), 0.25),
    }


def second_version():
    """The same for `saved_v2.safetensors`, which has stacks."""
    first = first_version()
    pairs = {"mixed": ("plain", "awq"), "fp8": ("fp8", "fp8"), "bf16": ("bf16", "bf16"), "one": ("joined",)}
    contents = {"conv.weight": (ROWS[None], ROWS[None])}
    for name, layers in pairs.items():
        weights, numbers = zip(*(first[f"{layer}.weight"] for layer in layers), strict=True)
        contents[f"{name}.weight"] = jax_nvfp4.stack(weights), np.stack(numbers)
    return contents


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert np.asarray(a).tobytes() == np.asarray(b).tobytes()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(("version", "contents"), [(1, first_version), (2, second_version)])
def test_every_stored_version_loads(version, contents):
    loaded, known = load_weights(DATA / f"saved_v{version}.safetensors"), contents()
    assert loaded.keys() == known.keys()
    for name, (value, numbers) in known.items():
        got = jax_nvfp4.dequantize(loaded[name]) if isinstance(value, jax_nvfp4.QuantizedWeight) else loaded[name]
        np.testing.assert_array_equal(np.asarray(got).astype("f8"), numbers, err_msg=name)


def test_every_kind_of_value_loads_back_bit_for_bit(file):
    weights = {name: value for name, (value, _) in first_version().items()}
    weights |= {
        "weight": jax_nvfp4.interleave(oracle.ones(N, K), weights["plain.weight"]),
        "fp8_awq.weight": dataclasses.replace(jax_nvfp4.from_fp8(BYTES, 0.5), _pre_quant_scale=jnp.asarray(FACTORS)),
        "special.weight": from_dense(np.resize(np.array([0x7FC1, 0xFF80, 0x8000, 1], "u2"), (N, K)).view(BF16)),
        "conv.weight": jnp.ones((2, 3, 4), jnp.float16),
        "stridé": np.arange(12, dtype="i4").reshape(3, 4).T,
        "mask": np.array([True, False, True]),
        "empty": np.zeros((0, 3), "f4"),
        "bytes": jnp.asarray(BYTES.view(E4M3)),
    }
    save_weights(str(file), weights)
    assert_same(load_weights(file), weights)
    header = json.loads(file.read_bytes()[8 : 8 + (size := int.from_bytes(file.read_bytes()[:8], "little"))])
    for name, tensor in safetensors.deserialize(file.read_bytes()):
        width = len(tensor["data"]) // np.prod(tensor["shape"]) if len(tensor["data"]) else 1
        assert (8 + size + header[name]["data_offsets"][0]) % width == 0, name


def test_stacks_load_back_bit_for_bit(file):
    weights = {name: value for name, (value, _) in second_version().items()}
    weights["blocks.weight"] = jax_nvfp4.from_fp8(np.stack([BYTES, BYTES[::-1]]), FACTORS[:2, None, None])
    weights["mxfp4.weight"] = from_mxfp4(np.stack([CODES, CODES[::-1]]), SCALES.T[..., None])
    weights["layers.weight"] = jax_nvfp4.stack([weights["mixed.weight"], weights["mixed.weight"][::-1]])
    save_weights(file, weights)
    assert_same(load_weights(file), weights)
    assert checkpoints.read(file)["mixed.weight_scale_2"].tolist() == [0.5, 2]


def test_mxfp4_and_fp8_in_blocks_are_saved_as_their_producers_wrote_them(file):
    for source in (DATA / "qwen3_fp8_yarn", DATA / "mxfp4_layers.safetensors"):
        save_weights(file, load_weights(source))
        want = {name.removesuffix("_packed"): value for name, value in checkpoints.read(source).items()}
        assert_same(checkpoints.read(file), want)


def test_mxfp4_from_gguf_and_joined_fp8_blocks_load_back(file):
    first, second = (jax_nvfp4.from_fp8(BYTES, np.full((1, 1), scale, "f4")) for scale in (0.5, 3))
    weights = {"one.weight": first, "joined.weight": jax_nvfp4.interleave(first, second)}
    weights["gguf.weight"] = load_weights(DATA / "blocks.gguf")["MXFP4.ragged.weight"]
    save_weights(file, weights)
    for name, w in load_weights(file).items():
        assert w.format == weights[name].format
        assert_same(jax_nvfp4.dequantize(w), jax_nvfp4.dequantize(weights[name]))


def test_a_joined_unquantized_weight_keeps_its_values(file):
    save_weights(file, {"weight": jax_nvfp4.concatenate([jax_nvfp4.quantize(ROWS.T, "bf16")] * 2)})
    np.testing.assert_array_equal(jax_nvfp4.dequantize(load_weights(file)["weight"]), np.hstack([ROWS.T] * 2))


@pytest.mark.parametrize("model", ["qwen3_modelopt_mixed", "qwen3_modelopt_awq"])
def test_safetensors_reads_back_the_tensors_that_modelopt_wrote(file, model):
    save_weights(file, load_weights(DATA / model))
    want = checkpoints.read(DATA / model)
    assert_same(checkpoints.read(file), {n: v.astype("f4") if "pre_quant" in n else v for n, v in want.items()})
    with safetensors.safe_open(file, "numpy") as opened:
        assert opened.metadata() == {"format": "pt", "jax_nvfp4_format_version": "1"}


@pytest.mark.parametrize("spec", [jax.P("tp", None), jax.P(None, "tp")])
def test_sharded_values_are_saved_whole(file, spec):
    weights = {name: first_version()[name][0] for name in ("awq.weight", "joined.weight", "fp8.weight")}
    explicit = jax.sharding.Mesh(jax.devices("cpu")[:2], "tp", axis_types=(jax.sharding.AxisType.Explicit,))
    placed = {name: jax_nvfp4.shard(w, jax.NamedSharding(explicit, spec)) for name, w in weights.items()}
    with jax.set_mesh(explicit):
        save_weights(file, placed | {"rows": jax.device_put(ROWS, spec)})
    assert_same(load_weights(file), weights | {"rows": ROWS})


def test_a_later_version_asks_for_an_upgrade(file):
    checkpoints.write_raw(file, {"__metadata__": {"jax_nvfp4_format_version": "3"}, "x": {"dtype": "NEW"}})
    with pytest.raises(ValueError, match=r"model.safetensors .* version 3, .* reads up to version 2; upgrade"):
        load_weights(file)


def test_the_host_holds_one_tensor_at_a_time(file):
    weights = {f"t{i}": np.ones((512, 512), "f4").T for i in range(16)}  # transposed, so each must be copied
    tracemalloc.start()
    save_weights(file, weights)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 2**20 <= peak < 3 * 2**20


def small():
    return oracle.ones(N, K)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"a.weight": oracle.random_weight("Q8_0", K, N)[0]}, r"'a.weight'.* format 'Q8_0', which only GGUF"),
        (lambda: {"a.kernel": small()}, r"'a.kernel'.* must end in '.weight'"),
        (lambda: {"a.weight": ROWS}, r"plain float32 array of shape \(6, 32\)"),
        (lambda: {"a.weight": CODES[0]}, "plain uint8 array"),
        (lambda: {"a.weight": small(), "a.weight_scale": FACTORS}, r"'a.weight_scale'.* reserved"),
        (lambda: {"a.weight": small(), "a.pre_quant_scale": FACTORS}, "reserved"),
        (lambda: {"a.qweight": CODES}, "reserved"),
        (lambda: {"a.blocks": CODES[:, None]}, "reserved"),
        (lambda: {"__metadata__": CODES}, "reserved"),
        (lambda: {"a": np.ones(3)}, "float64, which would load as float32"),
        (lambda: {"a": np.ones(3, ">f4")}, "it must be bool, uint8"),
        (lambda: {"a": jax.random.key(0)}, "it must be bool, uint8"),
        (lambda: {"a": {"weight": small()}}, "is a dict; .* one flat dict"),
        (lambda: {("a", "b"): FACTORS}, "keys must be strings"),
        (small, "weights is a QuantizedWeight; it must be a dict"),
        (lambda: {"a.weight": jax.eval_shape(small)}, "traced or abstract"),
        (lambda: {"a.weight": dataclasses.replace(small(), _scale=jnp.float32("nan"))}, "global scale is NaN"),
        (lambda: {"a.weight": dataclasses.replace(from_dense(ROWS), _scale=jnp.float32(2))}, "other than 1"),
        (
            lambda: {"b": ROWS, "a.weight": jax.jit(jax_nvfp4.from_nvfp4)(CODES, SCALES | 0x7F, 1.0)},
            r"'a.weight'\]'s weight_scale is NaN at \[0, 0\]",
        ),
    ],
)
def test_what_would_not_load_back_is_refused(file, make, message):
    file.write_bytes(b"old")
    with pytest.raises((TypeError, ValueError), match=message):
        save_weights(file, make())
    assert list(file.parent.iterdir()) == [file] and file.read_bytes() == b"old"


@pytest.mark.parametrize("error", [OSError("No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file(file, monkeypatch, error):
    def fail(_):
        raise error

    save_weights(file, {"old": FACTORS})
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(error)):
        save_weights(file, {"new": ROWS})
    assert list(file.parent.iterdir()) == [file]
    assert_same(load_weights(file), {"old": FACTORS})


def test_replacing_keeps_the_permissions_and_spares_a_links_target(file):
    blob = file.with_name("blob")
    save_weights(blob, {"old": FACTORS})
    blob.chmod(0o600)
    file.symlink_to(blob)
    save_weights(file, load_weights(file) | {"new": ROWS})
    assert_same(load_weights(file), {"old": FACTORS, "new": ROWS})
    assert_same(load_weights(blob), {"old": FACTORS})
    assert file.stat().st_mode & 0o777 == 0o600


def test_bad_paths(tmp_path):
    with pytest.raises(IsADirectoryError, match="name a file"):
        save_weights(tmp_path, {})
    with pytest.raises(FileNotFoundError, match="missing does not exist"):
        save_weights(tmp_path / "missing" / "a.safetensors", {})
    with pytest.raises(ValueError, match="the file is safetensors"):
        save_weights(tmp_path / "a.gguf", {})
    assert not list(tmp_path.iterdir())
