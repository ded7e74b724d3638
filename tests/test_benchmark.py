"""The benchmark's bookkeeping, with a clock that is made up. Nothing here is timed."""

import collections
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import cells
import numpy as np
import pytest
import report
import run
from workloads import file_bytes, random_weight

import jax_nvfp4

RESULTS = Path(run.__file__).parent / "results"
CELLS = list(dict.fromkeys(cells.cells(lambda rows, n, k: "wide" if rows > 2000 else "warpgroup")))


@pytest.fixture
def card(monkeypatch):
    """A card on which the nth program takes 1000 + n microseconds, and the one numbered `stop` is interrupted."""
    card = SimpleNamespace(timed=0, stop=None, compiled=[])

    def microseconds():
        if card.timed == card.stop:
            raise KeyboardInterrupt
        card.timed += 1
        return 1000.0 + card.timed

    def program(_=None):
        return SimpleNamespace(microseconds=microseconds)

    def compile_program(cell, _):
        card.compiled.append(cell)
        return program

    torch = SimpleNamespace(**dict.fromkeys(run.TORCH_PEERS, program), limits=lambda: {"bytes": 4e6, "flops": 1e12})
    monkeypatch.setitem(sys.modules, "with_torch", torch)
    monkeypatch.setattr(run, "compile_program", compile_program)
    monkeypatch.setattr(run, "choose", lambda suites, _: [cell for cell in CELLS if cell.suite in suites])
    return card


def test_the_saved_tables_are_those_of_the_saved_figures():
    assert report.tables(json.loads((RESULTS / "results.json").read_text())) == (RESULTS / "README.md").read_text()


def test_every_suite_reaches_the_tables(card, tmp_path):
    path = tmp_path / "results.json"
    run.update(path, cells.SUITES, run.PEERS, resume=False)
    results = json.loads(path.read_text())
    assert len(results["cells"]) == len(CELLS) and not results["unfinished"]
    tables = report.tables(results)
    assert "## Prefill" in tables and "| IQ4_XS | 262144 x 2816 |" in tables and " 2000: 1.00" in tables


def test_the_model_is_saved_before_any_cell_is_timed(card, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "measure_model", lambda: {"compiled before": len(card.compiled)})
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
    run.update(tmp_path / "results.json", ["odd"], run.PEERS, resume=False)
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


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--suites odd --formats nvfp4 Q4_K", "no chosen cell has format Q4_K; they have nvfp4"),
        ("--suites odd --rows 3", "no chosen cell has rows 3; they have 1, 8"),
        ("--suites model --rows 1", "take no --report, --resume or model"),
        ("--rows 1 --resume", "take no --report, --resume or model"),
    ],
)
def test_a_trial_that_cannot_be_run(card, command, capsys, line, message):
    with pytest.raises(SystemExit):
        command(line)
    assert message in capsys.readouterr().err and not card.compiled
