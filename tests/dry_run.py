"""Runs a function's CUDA lowering on the CPU, where the extension records each launch in place of making it.

All the C++ before a launch runs as it does on a GPU: the attributes, `cc/ffi/steps/` and the planners. Each input
starts with bytes of its own, and the dry run fills each result with a byte of its own, its stamp. So every pointer
that a kernel gets can be named after the array that it points into.
"""

import dataclasses
import functools
import os
from unittest import mock

import jax
import numpy as np
import oracle
import pytest

from jax_nvfp4._base import extension, gpus

pytest.importorskip("jax_nvfp4._native", reason="this install is the reference alone")

HOPPER = {"sms": 132, "shared_bytes": 232448, "wgmma": True, "dependent_launch": True, "max_cluster": 8}
GPUS = {
    "H100": HOPPER,
    "MIG slice": HOPPER | {"sms": 16, "max_cluster": 2},
    **{name: gpus.LIMITS[name] | {"wgmma": False, "max_cluster": 1} for name in ("A100", "RTX 5090")},
}


@dataclasses.dataclass
class Launch:
    """Its pointers are by the kernel's field: an array's name, or `(name, byte offset)` past the array's start."""

    kernel: str
    early: dict
    reads: dict
    writes: dict
    stages: list = dataclasses.field(default_factory=list)
    """Of the resident kernel, in place of the pointers."""


@dataclasses.dataclass
class Run:
    calls: list
    """The launches of each custom call."""
    sizes: dict
    """The bytes of each array, by name."""

    @property
    def launches(self):
        return [launch for call in self.calls for launch in call]


def array(shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape if isinstance(shape, tuple) else (shape,), dtype)


def weight(k, n, format="nvfp4"):
    return oracle.random_weight(format, k, n)[0]


@functools.cache
def _register():
    for name in extension.TARGETS:
        jax.ffi.register_ffi_target(extension.target(name), extension.load().dry_run_handler(), platform="cpu")


def start(gpu="H100"):
    _register()
    extension.load().start_dry_run(**GPUS[gpu])


def on_cpu(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(function)(*arguments))


def _named_leaves(tree):
    """By names such as "x", "cache.k", "rope.0" and "w.packed"."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix("_v1"): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _mark(data):
    return np.asarray(data).reshape(-1).view(np.uint8)[:4].tobytes()


def _marked(index, like):
    """Zeros after four bytes that are unlike any stamp's, and are ordinary numbers in every float type."""
    data = np.zeros(like.shape, like.dtype)
    data.reshape(-1).view(np.uint8)[:4] = [index + 1, 0x3C, 0x3D, 0x3E][: data.nbytes]
    return data


def run(function, gpu="H100", kernels="separate", **inputs):
    """Calls `function(**inputs)`, which returns a dictionary. Only the inputs' shapes and dtypes count.

    Arrays take the names that they have in the inputs and in that dictionary. Scratch and other results are "#1",
    "#2" and so on, and what XLA has computed is "?".
    """
    leaves, tree = jax.tree.flatten(inputs)
    inputs = tree.unflatten(_marked(i, leaf) for i, leaf in enumerate(leaves))
    unchecked = [jax.export.DisabledSafetyCheck.custom_call(extension.target(name)) for name in extension.TARGETS]
    unchecked.append(jax.export.DisabledSafetyCheck.platform())
    lower = jax.export.export(jax.jit(lambda inputs: function(**inputs)), platforms=["cuda"], disabled_checks=unchecked)
    start(gpu)
    with mock.patch.dict(os.environ, JAX_NVFP4_CHAIN=kernels):
        outputs = on_cpu(lower(inputs).call, inputs)
    log = extension.load().dry_run_log()

    names = {_mark(leaf): name for tree in (outputs, inputs) for name, leaf in _named_leaves(tree).items()}
    result = Run([], {})
    for call in log:
        _check_launches(call, GPUS[gpu])
        if not any(launch["stages"] for launch in call["launches"]):
            _check_pointers(call)
        buffers = [_name(buffer, names) for buffer in call["buffers"]]
        result.sizes |= {name: buffer["bytes"] for name, buffer in zip(buffers, call["buffers"], strict=True)}
        result.calls.append([_with_names(launch, buffers) for launch in call["launches"]])
    return result


def _name(buffer, names):
    if stamp := buffer["stamp"]:
        return names.setdefault(bytes([stamp] * 4), f"#{stamp}")
    return names.get(bytes(buffer.get("head") or b"")[:4], "?")


def _with_names(launch, buffers):
    def named(pointers):
        return {field: (buffers[i], offset) if offset else buffers[i] for field, (i, offset) in pointers.items()}

    return Launch(
        launch["kernel"],
        named(launch["reads_early"]),
        named(launch["reads"]),
        named(launch["writes"]),
        launch["stages"],
    )


def _check_launches(call, gpu):
    """What holds for every call: the launches fit the GPU, and overlap only with each other."""
    for i, launch in enumerate(call["launches"]):
        overlaps = i > 0 and not launch["stages"] and not call["launches"][i - 1]["stages"]
        assert launch["starts_early"] == (overlaps and gpu["dependent_launch"])
        assert launch["triggers_next"] == (i + 1 < len(call["launches"]))
        assert min(launch["grid"]) >= 1 and max(launch["grid"][1:]) <= 65535 and np.prod(launch["block"]) <= 1024
        assert launch["cluster"] <= gpu["max_cluster"] and launch["grid"][0] % launch["cluster"] == 0
        assert launch["shared_bytes"] <= gpu["shared_bytes"]
        assert gpu["wgmma"] or launch["kernel"] not in ("matmul_warpgroup", "matmul_wide")


def _check_pointers(call):
    """No kernel reads what is not there yet, or writes an operand that XLA has not given up."""
    buffers, operands = call["buffers"], set(range(call["operands"]))
    overwritten = {buffer["alias"] for buffer in buffers} - {None}
    written_by_any = {i for launch in call["launches"] for i, _ in launch["writes"].values()}
    assert written_by_any & operands <= overwritten
    ready = set(operands)
    for launch in call["launches"]:
        for field, (i, offset) in [
            pair for kind in ("reads_early", "reads", "writes") for pair in launch[kind].items()
        ]:
            assert i >= 0 and 0 <= offset < buffers[i]["bytes"], (launch["kernel"], field)
        assert {i for i, _ in launch["reads_early"].values()} <= operands - written_by_any, launch
        assert {i for i, _ in launch["reads"].values()} <= ready, launch
        ready |= {i for i, _ in launch["writes"].values()}
