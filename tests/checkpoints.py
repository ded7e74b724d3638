"""Reads and writes checkpoints for the loader's tests, without the loader's own parsers."""

import json
import shutil
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np
import safetensors

import jax_nvfp4

DATA = Path(__file__).parent / "data"
BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn

# The relative L2 error allowed in a model's logits. On the CPU it is at most 0.0055. The GPU's kernels also round the
# weights of GGUF's formats to bfloat16; done on the CPU, that brings it to 0.0077.
TOLERANCE, GGUF_TOLERANCE = 8e-3, 1.3e-2

DTYPES = {
    "U8": np.uint8,
    "I8": np.int8,
    "I32": np.int32,
    "U32": np.uint32,
    "I64": np.int64,
    "F8_E4M3": E4M3,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "BF16": BF16,
    "F16": np.float16,
    "F32": np.float32,
}


def read(path):
    """Every tensor of a safetensors file or folder."""
    return {
        name: np.frombuffer(entry["data"], DTYPES[entry["dtype"]]).reshape(entry["shape"])
        for file in (sorted(path.glob("*.safetensors")) if path.is_dir() else [path])
        for name, entry in safetensors.deserialize(file.read_bytes())
    }


def write_raw(file, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return file


def write(file, tensors):
    """Writes the tensors back to back, so that most of them are unaligned."""
    kinds = {np.dtype(dtype): kind for kind, dtype in DTYPES.items()}
    header, data = {}, b""
    for name, value in tensors.items():
        offsets = [len(data), len(data) + value.nbytes]
        header[name] = {"dtype": kinds[value.dtype], "shape": value.shape, "data_offsets": offsets}
        data += value.tobytes()
    return write_raw(file, header, data)


def write_gguf(file, tensors, architecture="test", metadata=None):
    """A tensor is an array, or (block bytes, ggml type name). Integers of the metadata are uint32."""
    writer = gguf.GGUFWriter(file, architecture)
    for key, value in (metadata or {}).items():
        adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, str: writer.add_string}
        adders.get(type(value), writer.add_array)(key, value)
    for name, value in tensors.items():
        array, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, array, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def copy(name, folder):
    return Path(shutil.copytree(DATA / name, folder / name))


def ones(n=4, k=256, *, producer="modelopt", layer="L"):
    """An NVFP4 layer whose every weight is 1."""
    codes, outer = {
        "modelopt": ("weight", "weight_scale_2"),
        "ct": ("weight_packed", "weight_global_scale"),
    }[producer]
    return {
        f"{layer}.{codes}": np.full((n, k // 2), 0x22, np.uint8),
        f"{layer}.weight_scale": np.ones((n, k // 16), E4M3),
        f"{layer}.{outer}": np.ones(() if producer == "modelopt" else 1, np.float32),
    }


def rows(weight):
    """The dense matrix in the files' order."""
    return np.asarray(jax_nvfp4.dequantize(weight)).T


def row_sums(weight):
    x = np.ones((1, weight.shape[0]), BF16)
    return np.asarray(jax_nvfp4.matmul(x, weight, out_dtype=np.float32))[0]
