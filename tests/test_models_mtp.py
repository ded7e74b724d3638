"""Qwen3.5's MTP head: its logits, the layouts that it is stored in, and the checkpoints that have none."""

import functools
import re
import shutil

import jax
import numpy as np
import pytest
from checkpoints import DATA, copy, read, write
from oracle import relative_error

from jax_nvfp4 import models
from jax_nvfp4.models import _decoder
from jax_nvfp4.models._engine import memory
from jax_nvfp4.models._engine.per_device import per_device
from jax_nvfp4.models._pages import NO_WINDOW

pytestmark = pytest.mark.filterwarnings("error:.*does not use")

TOLERANCE = 2.5e-2  # as for the families' own logits
DENSE, MOE, GGUF = "qwen3_5_bf16", "qwen3_5_moe_modelopt", "qwen35moe_Q4_K_M.gguf"


@functools.cache
def load(name):
    return models.load(DATA / name, kv_dtype="bfloat16")


def edited(folder, name, edit):
    folder = copy(name, folder)
    tensors = read(folder)
    edit(tensors)
    write(folder / "model.safetensors", tensors)
    return folder


@jax.jit
@per_device
def both_passes(flat, cache, ropes, tokens):
    weights, mtp = (part.tree() for part in flat)
    tables = _decoder.Tables({NO_WINDOW: np.array([[0, 1]], "i4")}, states=np.zeros(1, "i4"))
    positions = np.arange(tokens.shape[1] - 1, dtype="i4")[None]
    x, own = _decoder.forward(weights, cache[:-1], ropes, tables, tokens[:, :-1], positions)
    hidden = _decoder.last_hidden(weights, x)
    x, heads = _decoder.forward_mtp(mtp, cache[-1:], ropes, tables, hidden, tokens[:, 1:], positions)
    return _decoder.logits(mtp.decoder, x), own + heads


def mtp_logits(model, tokens):
    """Row t is from the model's hidden state at t, and token t + 1."""
    network = model._network
    layout = memory.entries(network, [*network.config.mixers, network.mtp.tree().decoder.layers[0].mixer.heads])
    cache = memory.create(layout, {entry.pool: 2 for entry in layout})
    return np.asarray(both_passes((network.weights, network.mtp), cache, network.ropes(2), tokens[None])[0])[0]


@pytest.mark.parametrize("name", [MOE, GGUF, DENSE])
def test_its_logits_match_the_reference(name):
    model, want = load(name), read(DATA / f"{name.removesuffix('.gguf')}.expected.safetensors")
    assert relative_error(mtp_logits(model, want["tokens"]), want["logits_mtp"]) <= TOLERANCE
    weights, mtp = model._network.weights.tree(), model._network.mtp.tree()
    assert mtp.decoder.head._packed is weights.head._packed
    assert mtp.decoder.embedding._packed is weights.embedding._packed


def test_experts_one_by_one_from_a_relative_path_after_a_chdir(tmp_path, monkeypatch):
    def unstack(tensors):
        experts = "mtp.layers.0.mlp.experts"
        gate, up = np.split(tensors.pop(f"{experts}.gate_up_proj"), 2, axis=1)
        for name, stack in {"gate": gate, "up": up, "down": tensors.pop(f"{experts}.down_proj")}.items():
            tensors |= {f"{experts}.{e}.{name}_proj.weight": matrix for e, matrix in enumerate(stack)}

    monkeypatch.chdir(edited(tmp_path, MOE, unstack).parent)
    network = models.load(MOE, kv_dtype="bfloat16")._network
    monkeypatch.chdir(DATA.parent)
    jax.tree.map(np.testing.assert_array_equal, network.mtp.tree(), load(MOE)._network.mtp.tree())


def test_quantize_converts_its_layer():
    mtp = models.load(DATA / DENSE, quantize="fp8")._network.mtp.tree()
    [layer] = mtp.decoder.layers
    [mlp] = layer.mlps
    assert {w.format for w in (layer.mixer.qkv, layer.mixer.gate, layer.out, mlp.gate_up, mlp.down)} == {"fp8"}
    assert mtp.mix.format == "bf16"


def test_a_tensor_that_it_does_not_use_gets_a_warning(tmp_path):
    folder = edited(tmp_path, DENSE, lambda tensors: tensors.update({"mtp.layers.1.norm": tensors["mtp.norm.weight"]}))
    model = models.load(folder)
    with pytest.warns(UserWarning, match=r"the MTP head does not use mtp\.layers\.1\.norm$"):
        assert len(model._network.mtp.tree().decoder.layers) == 1


def refuses(model, cause):
    with pytest.raises(ValueError, match=re.escape(cause)):
        model.generate([[1]], 1, draft="mtp")


def test_a_model_without_one_says_why(tmp_path):
    def drop(prefix):
        return lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(prefix)]

    refuses(load("qwen2_bf16"), "this is a Qwen2ForCausalLM, and only Qwen3.5 has an MTP head")
    refuses(models.load(edited(tmp_path / "one", DENSE, drop("mtp.fc"))), "tensor 'mtp.fc.weight' is missing")
    model = models.load(edited(tmp_path / "all", DENSE, drop("mtp.")))
    refuses(model, f"{DENSE} was saved without its MTP head, the tensors mtp.*")
    shutil.rmtree(tmp_path / "all")
    refuses(model, f"{DENSE} is no longer there")
