"""Checkpoint folders: shards, indexes, configuration files, and what a load costs the host."""

import json
import subprocess
import sys
import weakref

import numpy as np
import pytest
from checkpoints import BF16, DATA, E4M3, ones, read, row_sums, write

from jax_nvfp4 import load_weights
from jax_nvfp4._io import progress, safetensors_layers
from jax_nvfp4._io.stored import Stored

INDEX = "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


@pytest.fixture
def sharded(tmp_path):
    """One layer, of weight 2, whose global scale is in another shard than its codes."""
    folder = tmp_path / "model"
    folder.mkdir()
    first = ones()
    second = {"L.weight_scale_2": 2 * first.pop("L.weight_scale_2")}
    write(folder / FIRST, first)
    write(folder / SECOND, second)
    places = dict.fromkeys(first, FIRST) | dict.fromkeys(second, SECOND)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


def place(folder, name, file):
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"][name] = file
    (folder / INDEX).write_text(json.dumps(index))


def assert_loads(path, total=512):
    weights = load_weights(path)
    assert list(weights) == ["L.weight"]
    np.testing.assert_array_equal(row_sums(weights["L.weight"]), total)


def test_a_layer_may_span_shards(sharded):
    assert_loads(sharded)
    assert_loads(sharded / INDEX)
    (sharded / INDEX).unlink()
    (sharded / f"._{FIRST}").write_bytes(b"\0\5\x16\7")
    assert_loads(sharded)


def test_the_index_chooses_the_files_but_drops_none_of_their_tensors(sharded):
    write(sharded / "consolidated.safetensors", ones(layer="other"))
    write(sharded / SECOND, read(sharded / SECOND) | {"L.pre_quant_scale": np.full(256, 2, BF16)})
    assert_loads(sharded, 1024)


def test_one_shard_loads_unless_it_cuts_a_layer(sharded):
    assert "model.layers.0.mlp.up_proj.weight" in load_weights(DATA / "qwen3_modelopt" / FIRST)
    with pytest.raises(ValueError, match=f"'L.weight_scale_2'.* is in {SECOND}; load the folder"):
        load_weights(sharded / FIRST)


def test_hugging_face_cache_links_are_followed(sharded, tmp_path):
    snapshot = tmp_path / "snapshots" / "main"
    snapshot.mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(sorted(sharded.iterdir())):
        file.rename(tmp_path / "blobs" / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    assert_loads(snapshot)


@pytest.mark.parametrize("target", ["../outside", "a/../../outside", "..\\outside", "{}/outside", "C:x", "", 7])
def test_an_index_cannot_point_outside_its_folder(sharded, tmp_path, target):
    (sharded / SECOND).rename(tmp_path / "outside")
    place(sharded, "L.weight_scale_2", target.format(tmp_path) if isinstance(target, str) else target)
    with pytest.raises(ValueError, match=f"{INDEX}.*'L.weight_scale_2'.*not a file inside the folder"):
        load_weights(sharded)


def test_missing_shard(sharded):
    (sharded / SECOND).unlink()
    with pytest.raises(FileNotFoundError, match=f"{SECOND} is missing.*'L.weight_scale_2'"):
        load_weights(sharded)
    (sharded / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match="1 of the 2 shards"):
        load_weights(sharded)


def test_tensor_missing_from_its_shard(sharded):
    place(sharded, "L.bias", SECOND)
    with pytest.raises(ValueError, match=f"{SECOND}.*'L.bias' is not in this file"):
        load_weights(sharded)


def test_two_files_may_not_hold_the_same_tensor(tmp_path):
    write(tmp_path / "a.safetensors", ones())
    write(tmp_path / "b.safetensors", ones())
    with pytest.raises(ValueError, match=r"b\.safetensors.*'L\.weight' is also in a\.safetensors"):
        load_weights(tmp_path)


@pytest.mark.parametrize("name", [INDEX, "config.json"])
@pytest.mark.parametrize("text", ['{"weight_map": ', "[]"])
def test_damaged_json_is_named(sharded, name, text):
    (sharded / name).write_text(text)
    with pytest.raises(ValueError, match=f"{name} .*JSON"):
        load_weights(sharded)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(sharded, encoding):
    for source, name in ((sharded / INDEX, INDEX), (DATA / "qwen3_ct" / "config.json", "config.json")):
        text = json.dumps(json.loads(source.read_text()), indent=2)
        (sharded / name).write_text(text, encoding, newline="\r\n")
    assert_loads(sharded)


def test_layers_are_classified_by_their_tensors_not_by_the_lists(tmp_path):
    tensors = {"q_proj.weight": np.ones((4, 256), BF16)} | ones(layer="k_proj") | ones(layer="v_proj")
    write(tmp_path / "model.safetensors", tensors)
    settings = {"quant_algo": "NVFP4", "ignore": ["k_proj"], "exclude_modules": ["k_proj"]}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    formats = {name: weight.format for name, weight in load_weights(tmp_path).items()}
    assert formats == {"q_proj.weight": "bf16", "k_proj.weight": "nvfp4", "v_proj.weight": "nvfp4"}


def test_nothing_to_load(tmp_path):
    with pytest.raises(FileNotFoundError, match="local paths only"):
        load_weights(tmp_path / "owner" / "model")
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors or \.gguf file"):
        load_weights(tmp_path)


@pytest.mark.parametrize(
    "fault",
    [
        {"Z.weight_scale": np.full((4, 16), np.nan, E4M3)},
        {"Z.weight_scale": np.ones((4, 8), E4M3)},
        {"Z.weight_scale_2": np.zeros((), np.float32)},
    ],
)
def test_a_fault_in_the_last_layer_is_found_before_the_first_is_built(tmp_path, monkeypatch, fault):
    monkeypatch.setattr(safetensors_layers, "from_nvfp4", lambda *_, **__: pytest.fail("built a layer"))
    with pytest.raises(ValueError, match=r"'Z\.weight_scale"):
        load_weights(write(tmp_path / "w.safetensors", ones() | ones(layer="Z") | fault))


@pytest.mark.parametrize("name", ["qwen3_modelopt", "qwen3_Q4_K_M.gguf"])
def test_only_one_layer_is_mapped_at_a_time(monkeypatch, name):
    maps, alive, original = [], [], Stored.read

    def read_and_count(tensor):
        view = base = original(tensor)
        while isinstance(base, np.ndarray):
            base = base.base
        maps.append(weakref.ref(base))
        alive.append(sum(each() is not None for each in maps))
        return view

    monkeypatch.setattr(Stored, "read", read_and_count)
    monkeypatch.setattr("jax_nvfp4._io.stored._MAPPED_BYTES", 1)
    load_weights(DATA / name)
    assert len(alive) > 20
    assert max(alive) <= 4


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_on_long_loads_only(monkeypatch, capsys, tmp_path, terminal):
    file = write(tmp_path / "w.safetensors", {str(i): np.ones(4, np.float32) for i in range(50)})
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 3600)
    load_weights(file)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    load_weights(file)
    out, err = capsys.readouterr()
    assert out == ""
    assert f"w.safetensors [{'#' * 30}] 100%" in err
    assert (err.count("\r"), err.count("\n")) == ((50, 1) if terminal else (0, 11))


def test_safetensors_need_no_other_package_and_gguf_names_its_own():
    script = f"""
import sys
sys.modules.update(torch=None, safetensors=None, gguf=None, tqdm=None)
from jax_nvfp4._io import load_weights
print(load_weights({str(DATA / "ct_layers.safetensors")!r})["tall.weight"].shape)
load_weights({str(DATA / "blocks.gguf")!r})
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert result.stdout == "(80, 130)\n"
    assert "blocks.gguf is a GGUF file, which needs the gguf package: pip install gguf" in result.stderr
