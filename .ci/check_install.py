"""Checks that the installed package is the one meant, has its extension on the stable ABI, and multiplies."""

import argparse
import importlib
import importlib.metadata
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jax_nvfp4

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--jax", help="the version of jax that must be in use")
parser.add_argument("--editable", action="store_true", help="the Python code comes from the checkout")
args = parser.parse_args()

native = importlib.import_module("jax_nvfp4._native")
print(f"jax {jax.__version__}, {jax_nvfp4.__file__}, {native.__file__}")
assert args.jax in (None, jax.__version__)
assert Path(native.__file__).is_relative_to(sys.prefix)
assert Path(jax_nvfp4.__file__).is_relative_to(sys.prefix) != args.editable
if sys.version_info >= (3, 12):
    assert Path(native.__file__).name == "_native.abi3.so"
    assert "Tag: cp312-abi3-" in importlib.metadata.distribution("jax-nvfp4").read_text("WHEEL")

# Code 2 is 1.0, and so is scale byte 0x38.
ones = jax_nvfp4.from_nvfp4(np.full((37, 128), 0x22, np.uint8), np.full((37, 16), 0x38, np.uint8), 1.0)
product = jax.jit(jax_nvfp4.matmul)(jnp.ones((3, 256), jnp.bfloat16), ones)
np.testing.assert_array_equal(np.asarray(product, np.float32), np.full((3, 37), 256.0))
