"""The benchmark's bookkeeping, with a clock that is made up. Nothing here is timed."""

import collections
import dataclasses
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import cells
import expert_load
import expert_steps
import jax
import method
import numpy as np
import pytest
import report
import routing
import run
from model_files import GPT_OSS_20B, QWEN3_30B
from random_weights import drawn
from workloads import file_bytes, random_weight, workload

import jax_nvfp4


def kernel_for(rows, *_):
    return "wide" if rows > 2000 else "warpgroup"


RESULTS = Path(run.__file__).parent / "results"
CELLS = list(dict.fromkeys(cells.cells(kernel_for)))


@pytest.fixture
def card(monkeypatch):
    """A card on which the nth program takes 1000 + n microseconds, and the one numbered `stop` is interrupted."""
    card = SimpleNamespace(timed=0, stop=None, compiled=[], built=[], shared_bytes=[], hopper=True)
    card.gpu = {"sms": 132, "shared_bytes": 232448, "wgmma": True, "dependent_launch": True}

    def microseconds():
        if card.timed == card.stop:
            raise KeyboardInterrupt
        card.timed += 1
        card.shared_bytes.append(card.gpu["shared_bytes"])
        return 1000.0 + card.timed

    def program(_=None):
        return SimpleNamespace(microseconds=microseconds)

    def compile_program(cell, _):
        card.compiled.append(cell)
        return program

    torch = SimpleNamespace(**dict.fromkeys(run.TORCH_PEERS, program), limits=lambda: {"bytes": 4e6, "flops": 1e12})
    torch.humming_builds = lambda cells, mma: [lambda: card.built.append((len(cells), mma, card.timed))]
    native = SimpleNamespace(gpu=lambda: dict(card.gpu), limit_gpu=lambda **limits: card.gpu.update(limits))
    native.plan = lambda format, dtype, rows, *_: {"kernel": kernel_for(rows)}
    monkeypatch.setitem(sys.modules, "with_torch", torch)
    monkeypatch.setattr(run.extension, "load", lambda: native)
    monkeypatch.setattr(run, "_is_hopper", lambda: card.hopper)
    monkeypatch.setattr(run, "draw", lambda results, _: setattr(card, "drawn", results["card"]))
    monkeypatch.setattr(run, "draw_steps", lambda results, _: setattr(card, "steps_drawn", results["card"]))
    monkeypatch.setattr(run, "compile_program", compile_program)
    return card


def test_the_saved_tables_are_those_of_the_saved_figures():
    cards = {path.name: json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))}
    assert list(cards) == [run.file_name(results["card"]) for results in cards.values()]
    assert report.page(list(cards.values())) == (RESULTS / "README.md").read_text()


@pytest.mark.parametrize("peers", [run.PEERS, ()])
def test_every_suite_reaches_the_tables(card, tmp_path, peers):
    path = tmp_path / "results.json"
    run.update(path, [*cells.SUITES, cells.PORTABLE], peers, resume=False)
    results = json.loads(path.read_text())
    assert len(results["cells"]) == len(CELLS) and not results["unfinished"]
    tables = report.tables(results)
    assert "## Prefill" in tables and "| IQ4_XS | 262144 x 2816 |" in tables and " 2000: 1.00" in tables
    assert "| gpt-oss-20b | 32, 4, 2880, 2880 | 2048 |" in tables
    assert "| 16/2 x 512 | bf16 | 64 | 4096 |" in tables and ("| FLA, chunked |" in tables) == bool(peers)
    assert "| bf16 over NVFP4 |" in tables and ("| Humming |" in tables) == bool(peers)


def test_the_model_is_saved_before_any_cell_is_timed(card, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "measure_model", lambda *_: {"compiled before": len(card.compiled)})
    path, card.stop = tmp_path / "results.json", 0
    with pytest.raises(KeyboardInterrupt):
        run.update(path, ["odd", "model"], run.PEERS, resume=False)
    assert json.loads(path.read_text())["model"] == {"compiled before": 0}


def test_every_weight_is_whole_blocks():
    for cell in (cell for cell in CELLS if cell.suite in ("gguf", "other", "prefill")):
        assert file_bytes(cell.format, 256, cell.k) == 256 * file_bytes(cell.format, 1, cell.k), cell


@pytest.mark.parametrize("format", cells.OTHER_FORMATS)
def test_a_random_weight_is_of_its_format_finite_and_not_zero(format):
    w = random_weight(format, 130, 256)
    values = np.asarray(jax_nvfp4.dequantize(w))
    assert w.format == format and np.isfinite(values).all() and np.count_nonzero(values) > values.size / 2


@pytest.mark.parametrize("format", ["nvfp4", "MXFP4", "bf16"])
def test_a_drawn_stack_has_distinct_experts_the_size_asked_for_and_zeros_for_padding(format):
    w = drawn(format, (2, 320, 128), seed=0, gain=3, joined=True)
    padded = np.asarray(jax_nvfp4.dequantize(dataclasses.replace(w, _piece=(0, 0))))
    assert w.shape == (2, 320, 128) and padded.shape == (2, 384, 128) and not padded[:, 320:].any()
    assert np.mean(padded[0, :320] != padded[1, :320]) > 0.7
    np.testing.assert_allclose(np.sqrt(np.square(padded).sum(axis=1).mean()), 3, rtol=0.02)


@pytest.mark.parametrize("cell", [cell for cell in CELLS if cell.suite == "experts"], ids=str)
def test_the_experts_of_a_walk_are_cold_and_the_floor_counts_each_once(cell):
    choices, (experts, top_k, hidden, width) = routing.routings(cell), cell.mlp
    size, operations = routing.least_work(cell)
    assert size * len(choices) >= 400e6 and len({ids.tobytes() for ids, _ in choices}) == len(choices)
    expected = experts * (1 - (1 - top_k / experts) ** cell.rows)
    assert size == pytest.approx(expected * file_bytes("nvfp4", 3 * width, hidden), rel=0.07)
    assert operations == 6 * cell.rows * top_k * hidden * width
    assert (np.diff(np.sort(choices[0].ids)) > 0).all()


def test_routing_in_hummings_blocks():
    indices, owners, used = routing.sorted_blocks(np.array([[3, 0], [0, 1], [3, 0]]), experts=4, block=2)
    assert indices.tolist() == [1, 2, 5, 6, 3, 6, 0, 4] + [6] * 6
    assert (owners.tolist(), used) == ([0, 0, 1, 3, 0, 0, 0], 8)


def test_the_experts_program_runs_each_routing_on_a_copy_of_its_own(monkeypatch):
    monkeypatch.setitem(cells.MLPS, "tiny", cells.Mlp(4, 2, 192, 64))
    monkeypatch.setitem(cells.NAMES, (64, 192), "tiny")
    monkeypatch.setattr(method, "WORKING_SET", 1)
    monkeypatch.setattr(run.with_jax, "walks", lambda _: 1)
    cell = cells.Cell("experts", "nvfp4", 64, 192, 3)
    work, expected = workload(cell, "ours"), 0
    x, (gate_up, down) = np.float64(work.inputs[0]), (np.float64(jax_nvfp4.dequantize(w)) for w in work.operands[0][:2])
    for *_, ids, gates in work.operands:  # the program adds up the first element of each result
        gate, up = (x @ gate_up[ids[0]]).reshape(2, -1, 2).transpose(2, 0, 1)
        expected += gates[0] @ (gate / (1 + np.exp(-gate)) * up * down[ids[0], :, 0]).sum(axis=1)
    program = run.compile_program(cell, "ours")()
    assert program.calls == 3 and float(program.dispatch()) == pytest.approx(expected, abs=0.02)


def test_the_delta_rules_program_advances_every_slot_of_its_pool(monkeypatch):
    monkeypatch.setattr("workloads.DELTA_HEADS", (1, 2))
    monkeypatch.setattr(method, "WORKING_SET", 1)
    work = workload(cells.Cell("delta", "f32", 2, 128, 1), "ours")
    state, call = work.state, jax.jit(work.call)
    for operand in work.operands:
        assert not state.recurrent[operand[0]].any()
        _, state = call(work.inputs, operand, state)
    assert np.asarray(state.recurrent).any(axis=(1, 2, 3)).tolist() == [True] * 6


@pytest.mark.slow
def test_the_steps_of_a_model_with_experts_count_what_they_read():
    figures = expert_steps.measure(["gpt-oss-20b"], [3], bytes_per_us=1.0, tiny=True)
    own = figures["models"]["gpt-oss-20b"]["3"]
    assert not figures["errors"] and own["distinct_experts"] == pytest.approx(8 * (1 - 0.75**3), rel=0.15)
    expert = 3 * 128 * 128 * 17 / 32 + 2 * 3 * 128
    attention = 2 * (128 * (256 + 128) + 256 + 128) + 4 * (2 + 2)  # with its biases, sinks and cache's scales
    layer = attention + own["distinct_experts"] * expert + 2 * (8 * 128 + 8) + 2 * 2 * 128
    cache = 3 * (128 + GPT_OSS_20B.tiny().context + 12.5) * 2 * 64 * 2  # one layer slides; steps 9 to 16 are timed
    assert own["floor_ms"] * 1e3 == pytest.approx(2 * layer + cache + 2 * 128 * (1 + 6400 + 3), abs=30)
    page = report.page(
        [{"card": "", "jax": "", "read_tb_s": 1, "bf16_tflop_s": 1, "cells": [], "expert-steps": figures}]
    )
    assert f"| gpt-oss-20b | 3 | {own['floor_ms']:.2f} |" in page


@pytest.mark.parametrize("name", ["gemma4-26b", "qwen3.6-35b"])
def test_floors_count_states_windows_and_what_is_beside_the_experts(name):
    shape, formats = expert_steps.MODELS[name]
    model = expert_steps.random_model(shape.tiny(), formats)

    def size(sequences=0, distinct=0, context=0):
        return expert_steps.step_bytes(model, shape.tiny(), sequences, distinct, context)

    expert = 3 * 128 * 128 * 9 / 16
    if name == "gemma4-26b":
        memory = 1024 * 2 * 64 + 3000 * 2 * 128
        matrices = 2 * 128 * ((2 * 128 + 2 * 64) + (2 * 256 + 128) + 2 * (3 * 128 + 8) + 6400)
    else:
        memory = 4 * (2 * 4 * 128 * 128 + 4 * 1024) + 3000 * 2 * 64
        matrices = 128 * (1024 + 2 * 512 + 3 * 128 + 2 * 64 + 2 * (8 + 2 * 9) + 6400 * 9 / 16) + 2 * expert + 16 * 1024
    assert size(distinct=3) - size() == pytest.approx(2 * 3 * expert)
    assert size(sequences=5, context=3000) - size() == pytest.approx(5 * (memory + 2 * 128))
    assert 0 < size() - matrices < 6000  # the gains


@pytest.mark.slow
def test_the_checkpoint_of_experts_loads(tmp_path):
    figures = expert_load.measure(QWEN3_30B.tiny(), tmp_path)
    assert figures["tensors"] == 2 * (4 * (4 + 8 * 3) + 5) + 3 and not list(tmp_path.iterdir())
    assert "| 237 | 0.00 |" in list(report.MODEL_SECTIONS["expert-load"](figures))[-1]


@pytest.mark.parametrize("resume", [False, True])
def test_an_interrupted_suite_loses_nothing(card, tmp_path, resume):
    path, count = tmp_path / "results.json", collections.Counter(cell.suite for cell in CELLS)["prefill"]
    run.update(path, ["odd", "prefill"], run.PEERS, resume=False)
    old = json.loads(path.read_text())["cells"]

    card.timed, card.stop = 0, 7  # in the fourth cell: two have two peers each, and one has none
    with pytest.raises(KeyboardInterrupt):
        run.update(path, ["prefill"], run.PEERS, resume=False)
    cut = json.loads(path.read_text())
    assert cut["cells"] == old and [row["ours"] for row in cut["unfinished"]] == [1001, 1004, 1007]

    card.stop, card.compiled = None, []
    run.update(path, ["prefill"], run.PEERS, resume=resume)
    new = json.loads(path.read_text())
    assert new["cells"][:-count] == old[:-count] and not new["unfinished"]
    assert [row["ours"] for row in new["cells"][-count:][:3]] == ([1001, 1004, 1007] if resume else [1008, 1011, 1014])
    assert len(card.compiled) == count - 3 * resume


@pytest.fixture
def command(card, tmp_path, monkeypatch):
    """The command line, on a folder that has this card's results of one suite."""
    cpus = run.jax.devices("cpu")
    monkeypatch.setattr(run.jax, "devices", lambda: cpus)  # on a GPU's machine too
    run.update(tmp_path / "cpu.json", ["odd"], run.PEERS, resume=False)
    card.timed, card.compiled = 0, []
    monkeypatch.setattr(run.jax, "default_backend", lambda: "gpu")
    return lambda line: run.main([*line.split(), "--out", str(tmp_path)])


def test_a_trial_times_what_it_names_saves_nothing_and_needs_no_torch(card, command, tmp_path, monkeypatch, capsys):
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    monkeypatch.setitem(sys.modules, "with_torch", None)
    command("--suites odd gguf --formats Q5_0 --rows 4 16")
    assert [(cell.format, cell.rows) for cell in card.compiled] == [("Q5_0", 4), ("Q5_0", 16)]
    floor = 2816 * 2112 * 22 / 32 / 4e6
    assert capsys.readouterr().out.endswith(f"| gguf | Q5_0 | 2816 | 2112 | 16 | bfloat16 | {floor:.2f} | 1002.00 |\n")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_trial_of_experts_takes_any_tokens_and_on_a_new_card_no_torch(card, command, tmp_path, monkeypatch, capsys):
    (tmp_path / "cpu.json").unlink()
    monkeypatch.setitem(sys.modules, "with_torch", None)
    monkeypatch.setattr(run.with_jax, "limits", lambda: {"bytes": 4e6, "flops": 1e12})
    command("--suites experts --shapes gpt-oss-20b --rows 1 300 --peers")
    assert [(cell.mlp.experts, cell.rows) for cell in card.compiled] == [(32, 1), (32, 300)]
    floor = 32 * 3 * 2880**2 * 9 / 16 / 4e6
    assert capsys.readouterr().out.endswith(f"| 2880 | 2880 | 300 | bfloat16 | {floor:.2f} | 1002.00 |\n")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--suites odd --formats nvfp4 Q4_K", "no chosen cell has format Q4_K; they have nvfp4"),
        ("--suites odd --rows 3", "no chosen cell has rows 3; they have 1, 8"),
        ("--suites experts --shapes 8b.o", "no chosen cell has shape 8b.o; they have gemma4-26b, gpt-oss-20b"),
        ("--suites experts --rows 0", "counts of 1 or more"),
        ("--suites model --rows 1", "take no --report, --resume or model"),
        ("--rows 1 --resume", "take no --report, --resume or model"),
        ("--suites model --plan-for GB10", "take no --report, --resume or model"),
        ("--plan-for V100", "invalid choice: 'V100'"),
        ("--suites portable --rows 1", "a build with JAX_NVFP4_ARCHITECTURES=90"),
    ],
)
def test_a_trial_that_cannot_be_run(card, command, capsys, line, message):
    with pytest.raises(SystemExit):
        command(line)
    assert message in capsys.readouterr().err and not card.compiled


def test_planning_for_another_gpu_saves_nothing(card, command, tmp_path):
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    card.gpu["wgmma"] = False
    command("--plan-for rtx4090 --peers")
    assert card.gpu == {"sms": 128, "shared_bytes": 101376, "wgmma": False, "dependent_launch": False}
    assert {cell.suite for cell in card.compiled} == {"portable"}
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_the_portable_suite_joins_the_other_cards_figures(card, command, tmp_path):
    name = "h100-80gb-hbm3.json"
    h100 = (RESULTS / name).read_text()
    (tmp_path / name).write_text(h100)
    card.gpu["wgmma"], card.shared_bytes = False, []
    command("")
    assert card.built == [(56, True, 0)]
    assert card.shared_bytes == ([232448, 101376, 232448] * 7 + [232448] * 2) * 8
    assert {row["suite"] for row in json.loads((tmp_path / "cpu.json").read_text())["cells"]} == {"odd", "portable"}
    assert (tmp_path / name).read_text() == h100 and card.drawn == card.steps_drawn == "NVIDIA H100 80GB HBM3"
    page = (tmp_path / "README.md").read_text()
    assert page.startswith(report.tables(json.loads(h100)) + "\n# cpu\n")
    assert "| 8b.qkv 6144 x 4096 | 1019.00 | 1022.00 | 1023.00 | 1.00 | 1.00 |" in page


@pytest.mark.parametrize(
    ("hopper", "build", "line", "message"),
    [
        (True, "90a", "--suites portable", "a build with JAX_NVFP4_ARCHITECTURES=90"),
        (True, "80-ptx", "", "a build with JAX_NVFP4_ARCHITECTURES=90"),
        (False, "120", "--suites portable", "needs an H100 or H200"),
        (True, "90", "--suites portable gemv", "its gemv suite would pass for theirs"),
        (True, "90", "--suites portable nvfp4 --rows 1", "leave out humming or humming_mma"),
    ],
)
def test_a_suite_on_the_wrong_build(card, command, capsys, hopper, build, line, message):
    card.hopper = hopper
    card.gpu |= {"wgmma": build == "90a", "dependent_launch": build != "80-ptx"}
    with pytest.raises(SystemExit):
        command(line)
    assert message in capsys.readouterr().err and not card.compiled


@pytest.mark.parametrize("hopper", [True, False])
def test_a_cards_own_kernels_get_every_other_suite(card, hopper):
    card.hopper = card.gpu["wgmma"] = hopper
    scripts = ["model", "engine", "training", "expert-steps", "expert-load"]
    assert run.suites_to_run(None, saves=True) == [*cells.SUITES, *scripts]


def test_the_program_for_99_kb_shares_our_lowering_but_not_our_executable(monkeypatch):
    executables, compile = [], jax.stages.Lowered.compile

    def spy(lowered, options):
        executables.append((lowered, compile(lowered, options)))
        return executables[-1][1]

    monkeypatch.setattr(jax.stages.Lowered, "compile", spy)
    monkeypatch.setattr(method, "WORKING_SET", 1)
    for name in ("ours", "ours_99kb"):
        run.compile_program(cells.Cell("portable", "nvfp4", 64, 128, 2048), name)
    (lowered, ours), (same, other) = executables
    assert lowered is same and ours.runtime_executable() is not other.runtime_executable()
