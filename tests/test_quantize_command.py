"""`jax-nvfp4 quantize`, and the folder that it writes."""

import json
import os
import signal
import stat
from pathlib import Path

import checkpoints
import jax
import numpy as np
import pytest
from oracle import relative_error
from vocabularies import mock_hub, run, word_model

import jax_nvfp4
from jax_nvfp4 import models
from jax_nvfp4.models._commands import quantize


@pytest.fixture
def folder(tmp_path):
    return word_model(tmp_path / "model")


@pytest.fixture
def no_weights(monkeypatch):
    """For the tests of the folder alone."""
    monkeypatch.setattr(quantize, "_quantized", lambda *_: {"model.norm.weight": np.ones(4, np.float32)})


def names(folder):
    return {file.name for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("format", "options", "algorithm", "least_error"),
    [("nvfp4", [], "W4A16_NVFP4", 0.05), ("fp8", ["--format", "fp8"], "FP8_PER_CHANNEL_PER_TOKEN", 0.02)],
)
def test_quantize_writes_what_loading_would_make(folder, capsys, format, options, algorithm, least_error):
    out = folder.parent / "out"
    status, printed, _ = run(capsys, "quantize", folder, out, *options)
    assert status == 0
    assert {file.name for file in out.iterdir()} == {"hf_quant_config.json", *(file.name for file in folder.iterdir())}
    settings = json.loads((out / "config.json").read_text())["quantization_config"]
    assert (settings["quant_method"], settings["quant_algo"]) == ("modelopt", algorithm)
    written, direct = (
        model._network.weights.leaves for model in (models.load(out), models.load(folder, quantize=format))
    )
    jax.tree.map(np.testing.assert_array_equal, written, direct)

    before, after = jax_nvfp4.load_weights(folder), jax_nvfp4.load_weights(out)
    assert before.keys() == after.keys()
    header, _, last = (line.split() for line in printed.splitlines()[1:4])
    name = "model.layers.1.mlp.down_proj.weight"
    error = relative_error(*(np.asarray(jax_nvfp4.dequantize(tensors[name])) for tensors in (after, before)))
    assert least_error < error < 2 * least_error
    assert float(last[header.index("down_proj")]) == pytest.approx(error, abs=1e-4)

    stored = checkpoints.read(out)
    if format == "nvfp4":
        assert len({float(stored[f"model.layers.0.self_attn.{x}_proj.weight_scale_2"]) for x in "qkv"}) == 1
    else:  # as vLLM takes it
        scale = stored[f"{name}_scale"]
        assert (stored[name].dtype, scale.dtype, scale.shape) == (checkpoints.E4M3, "f4", stored[name].shape[:1])


@pytest.mark.parametrize("name", [".", "../out", "../link", "../link/"])
def test_an_empty_folder_stays_itself(folder, capsys, monkeypatch, no_weights, name):
    out = folder.parent / "out"
    out.mkdir()
    out.chmod(0o2750)
    (folder.parent / "link").symlink_to("out")
    before = out.stat()
    monkeypatch.chdir(out)
    assert run(capsys, "quantize", folder, name)[0] == 0
    assert os.path.samestat(before, out.stat()) and stat.S_IMODE(out.stat().st_mode) == stat.S_IMODE(before.st_mode)
    assert names(Path()) == names(folder) | {"hf_quant_config.json"} and (folder.parent / "link").is_symlink()


def test_what_is_in_the_way_is_named_and_kept(folder, capsys, monkeypatch):
    (folder.parent / "link").symlink_to("nowhere")
    assert "is a link to nowhere, which does not exist" in run(capsys, "quantize", folder, folder.parent / "link")[2]
    assert "is not a folder" in run(capsys, "quantize", folder, folder / "config.json")[2]

    out = folder.parent / "out"
    out.mkdir()
    monkeypatch.setattr(quantize, "_quantized", lambda *_: (out / "config.json").write_text("written meanwhile"))
    assert "holds config.json" in run(capsys, "quantize", folder, out)[2]
    assert names(out) == {"config.json"} and (out / "config.json").read_text() == "written meanwhile"


def full_disk():
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("when", ["writing", "moving"])
@pytest.mark.parametrize("cause", [None, signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_nothing_is_left_when_it_is_cut_short(folder, capsys, monkeypatch, no_weights, request, exists, when, cause):
    out, rename = folder.parent / "out", Path.rename
    fail = (lambda: signal.raise_signal(cause)) if cause else full_disk
    if exists:
        out.mkdir()
    if cause:  # a handler that would show, even where the tests run under nohup
        before = signal.signal(cause, lambda *_: pytest.fail("the signal was not handled"))
        request.addfinalizer(lambda: signal.signal(cause, before))
    if when == "writing":
        monkeypatch.setattr(quantize, "save_weights", lambda *arguments: (jax_nvfp4.save_weights(*arguments), fail()))
    else:
        last = ("out", "config.json")
        monkeypatch.setattr(Path, "rename", lambda old, new: fail() if Path(new).name in last else rename(old, new))
    assert run(capsys, "quantize", folder, out)[0] == (130 if cause else 1)
    assert names(out) == set() if exists else names(folder.parent) == {"model"}


def test_nohup_is_respected(folder, capsys, monkeypatch, no_weights, request):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, before))
    save = jax_nvfp4.save_weights
    monkeypatch.setattr(quantize, "save_weights", lambda *given: (signal.raise_signal(signal.SIGHUP), save(*given)))
    assert run(capsys, "quantize", folder, folder.parent / "out")[0] == 0


def test_a_download_keeps_its_licence(folder, capsys, monkeypatch, no_weights):
    kept = {"LICENSE.txt", "licence", "NOTICE", "USE_POLICY.md", "README.md", "merges.txt", "tokenizer.model"}
    for name in (*kept, "pytorch_model.bin"):
        (folder / name).write_text(name)
    mock_hub(monkeypatch, folder.parent / "cache", {("owner/model", "v1"): folder})
    assert run(capsys, "quantize", "owner/model", folder.parent / "out", "--revision", "v1")[0] == 0
    assert names(folder.parent / "out") == names(folder) - {"pytorch_model.bin"} | {"hf_quant_config.json"}
