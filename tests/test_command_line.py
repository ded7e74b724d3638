"""`jax-nvfp4 generate`, `chat` and `perplexity`, on a tiny model whose words are w0, w1, ..."""

import io
import os
import re
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import huggingface_hub.errors
import numpy as np
import pytest
from checkpoints import DATA
from vocabularies import (
    PIECES,
    configure,
    mock_hub,
    run,
    sentencepiece_folder,
    sentencepiece_gguf,
    word_model,
    write_json,
)

import jax_nvfp4
from jax_nvfp4 import models
from jax_nvfp4.models._commands import generate, inputs


@pytest.fixture
def folder(tmp_path):
    return word_model(tmp_path / "model")


class Scripted:
    """In the engine's place, it gives each request the next of these answers. None in one is a Ctrl-C."""

    def __init__(self, monkeypatch, *answers):
        self.answers, self.prompts = list(answers), []
        monkeypatch.setattr(inputs, "load_model", lambda *_: None)
        monkeypatch.setattr(generate, "Engine", lambda *_, **__: self)

    def submit(self, prompt, *, end_tokens, **_):
        self.prompts.append(prompt)
        self.left, self.ends = list(self.answers.pop(0)), end_tokens
        self.request = mock.Mock(tokens=[], finish_reason=None, error=None)
        return self.request

    def step(self):
        if (token := self.left.pop(0)) is None:
            raise KeyboardInterrupt
        self.request.tokens.append(token)
        self.request.finish_reason = "stop" if token in self.ends else None if self.left else "length"


def feed(monkeypatch, data, *, terminal=False):
    stream = io.TextIOWrapper(io.BytesIO(data), encoding="ascii")
    monkeypatch.setattr(stream, "isatty", lambda: terminal, raising=False)
    monkeypatch.setattr(sys, "stdin", stream)


def test_generate_prints_the_answer_and_its_speed(folder, capsys):
    words = [f"w{token}" for token in models.load(folder).generate([[1, 4, 10, 11, 5]], 6).tokens[0]]
    status, out, err = run(capsys, "generate", folder, "w10 w11", "--max-new-tokens", 6)
    assert (status, out) == (0, " ".join(words) + "\n")
    assert re.search(r"5 prompt tokens and 6 new .* [\d.]+ tokens per second; stopped by --max-new-tokens\n$", err)

    configure(folder, eos_token=words[3])
    _, out, err = run(capsys, "generate", folder, "w4 w10 w11 w5", "--raw", "--max-new-tokens", 6)
    assert out.split() == words[: words.index(words[3])] and "stopped" not in err


@pytest.mark.slow
def test_an_answer_that_ends_by_itself_exits_cleanly(folder):
    """A step is still running when its end token arrives."""
    words = [f"w{token}" for token in models.load(folder).generate([[1, 4, 10, 11, 5]], 6).tokens[0]]
    configure(folder, eos_token=words[3])
    environment = os.environ | {"PYTHONPATH": str(Path(jax_nvfp4.__file__).parents[1]), "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-m", "jax_nvfp4", "generate", folder, "w10 w11"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stdout.split()) == (0, words[: words.index(words[3])]), done.stderr


def test_a_gguf_file_takes_a_tokenizer(folder, capsys):
    arguments = [DATA / "qwen3_Q4_K_M.gguf", "w10", "--tokenizer", folder, "--max-new-tokens", 2, "--temperature", 1]
    status, _, err = run(capsys, "generate", *arguments)
    assert status == 0 and "4 prompt tokens and 2 new" in err


def test_a_gguf_file_needs_no_tokenizer(tmp_path, capsys, monkeypatch):
    template = "{{ bos_token }}{{ messages[0].content }}<|im_end|>"
    file = sentencepiece_gguf(tmp_path / "model.gguf", [("<|im_end|>", 3)], template=template)
    a, b, end = PIECES.index("▁a"), PIECES.index("▁b"), len(PIECES)
    model = Scripted(monkeypatch, [b, a, end, b])
    assert run(capsys, "generate", file, "a")[:2] == (0, "b a\n") and model.prompts == [[1, a, end]]


def test_the_tokenizers_end_tokens_stop_a_gguf_file(folder, capsys, monkeypatch):
    write_json(folder / "generation_config.json", {"eos_token_id": [30, 31]})
    Scripted(monkeypatch, [20, 31, 21, 30])
    assert run(capsys, "generate", DATA / "qwen3_Q4_K_M.gguf", "w10", "--tokenizer", folder)[:2] == (0, "w20\n")


@pytest.mark.parametrize(
    ("encoding", "want"), [("utf-8", " b\ufffd\ufffd bé\n"), ("ascii", r" b\ufffd\ufffd b\xe9" "\n")]
)
def test_any_bytes_are_printed_on_any_terminal(folder, capsys, monkeypatch, encoding, want):
    Scripted(monkeypatch, map(PIECES.index, ["▁b", "<0x0A>", "<0xE2>", "▁b", "<0xC3>", "<0xA9>"]))
    terminal = io.TextIOWrapper(io.BytesIO(), encoding=encoding)
    with mock.patch("sys.stdout", terminal):
        assert run(capsys, "generate", sentencepiece_folder(folder), "a", "--raw")[0] == 0
    assert terminal.buffer.getvalue().decode() == want


def test_a_prompt_from_standard_input(folder, capsys, monkeypatch):
    model = Scripted(monkeypatch, [2])
    feed(monkeypatch, "\ufeffa\r\né\r\n".encode())
    assert run(capsys, "generate", sentencepiece_folder(folder), "-", "--raw")[0] == 0
    assert model.prompts == [models.load_tokenizer(folder).encode("a\né")]
    for data, message in ((b"", "is empty"), (b"caf\xe9", "is not valid UTF-8")):
        feed(monkeypatch, data)
        assert f"standard input {message}" in run(capsys, "generate", folder, "-", "--raw")[2]


@pytest.mark.parametrize(("flag", "value"), [("--top-k", 2), ("--min-p", 0.1), ("--top-p", 0.9)])
def test_a_filter_alone_gets_one_warning(folder, capsys, flag, value):
    arguments = ["generate", folder, "w10 w11", "--max-new-tokens", 6]
    status, out, err = run(capsys, *arguments, flag, value)
    assert (status, out) == run(capsys, *arguments)[:2]
    assert err.count("warning") == 1 and f"{flag} does nothing at temperature 0; add --temperature 1" in err


def test_the_sampling_flags_and_a_draft_reach_the_engine(folder, capsys):
    arguments = ["generate", folder, "w10 w11", "--max-new-tokens", 6]
    greedy = run(capsys, *arguments)[:2]
    assert run(capsys, *arguments, "--temperature", 9)[:2] != greedy
    for flags in (["--top-k", 1], ["--min-p", 1]):
        assert run(capsys, *arguments, "--temperature", 9, *flags)[:2] == greedy
    assert "MTP" in run(capsys, *arguments, "--draft", "mtp")[2]
    assert "must share a tokenizer" in run(capsys, *arguments, "--draft", DATA / "qwen3_ct")[2]


@pytest.mark.parametrize(
    ("stops", "want", "left"),
    [(["w22"], "w20 w21 ", 2), (["w24", "1 w2"], "w20 w2", 2), (["w21 w23", "w24 w25"], "w20 w21 w22 w23 w24", 0)],
)
def test_an_answer_ends_before_a_stop_string(folder, capsys, monkeypatch, stops, want, left):
    model = Scripted(monkeypatch, range(20, 25))
    _, out, err = run(capsys, "generate", folder, "w10", *(f"--stop={stop}" for stop in stops))
    assert (out, len(model.left), "stopped by" in err) == (want + "\n", left, not left)
    model.request.cancel.assert_called_once()


def test_chat_remembers_its_turns(folder, capsys, monkeypatch):
    configure(folder, eos_token="w2")
    model = Scripted(monkeypatch, [20, 21, 2], [22])
    feed(monkeypatch, b"w10\r\n\nw11 w12")
    status, out, err = run(capsys, "chat", folder, "--system", "w9", "--max-new-tokens", 1)
    assert (status, out, err) == (0, "w20 w21\nw22\n", "(stopped by --max-new-tokens)\n")
    assert model.prompts == [[1, 3, 9, 4, 10, 5], [1, 3, 9, 4, 10, 5, 20, 21, 4, 11, 12, 5]]


def test_at_a_terminal_chat_outlasts_ctrl_c_and_a_message_that_is_too_long(folder, capsys, monkeypatch):
    typed = b"w10\n" + b"w9 " * 600 + b"\nw11\n"
    model = Scripted(monkeypatch, [20, None, 21], [22], [23])
    feed(monkeypatch, typed, terminal=True)
    status, out, err = run(capsys, "chat", folder)
    assert (status, out, model.prompts[1]) == (0, "w20\nw22\n", [1, 4, 10, 5, 20, 4, 11, 5]) and "not sent" in err
    feed(monkeypatch, typed)
    status, out, err = run(capsys, "chat", folder)
    assert (status, out) == (1, "w23\n") and "the conversation has 607 tokens" in err


def figures(printed):
    return {name: float(value) for name, value in re.findall(r"^(.+?)  +([\d.]+)", printed, re.MULTILINE)}


def test_perplexity_and_kl_are_those_of_the_logits(folder, capsys):
    tokens = np.random.default_rng(0).integers(3, 96, 25).tolist()
    text = folder.parent / "text.txt"
    text.write_text("\n".join(f"w{token}" for token in tokens), encoding="utf-8-sig", newline="\r\n")
    windows = [[1, *tokens[:15]], [1, *tokens[15:]]]

    def distributions(model):
        logits = np.concatenate([np.asarray(model.logits([window]), "f8")[0, :-1] for window in windows])
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    log_p, log_q = distributions(models.load(folder)), distributions(models.load(folder, kv_dtype="float8_e4m3fn"))
    plain, rounded = (np.exp(-scores[np.arange(25), tokens].mean()) for scores in (log_p, log_q))
    out = run(capsys, "perplexity", folder, text, "--window", 16)[1]
    assert figures(out) == pytest.approx({"predicted tokens": 25, "perplexity": plain}, rel=1e-4)
    out = run(capsys, "perplexity", folder, text, "--window", 16, "--kv-dtype", "float8_e4m3fn", "--reference", folder)[
        1
    ]
    assert figures(out) == {
        "predicted tokens": 25,
        "perplexity": pytest.approx(rounded, rel=1e-4),
        "reference perplexity": pytest.approx(plain, rel=1e-4),
        "mean KL": pytest.approx((np.exp(log_p) * (log_p - log_q)).sum(axis=1).mean(), abs=2e-6),
        "same top token": pytest.approx(100 * (log_p.argmax(axis=1) == log_q.argmax(axis=1)).mean()),
    }


def test_kl_needs_one_vocabulary(folder, capsys):
    other = sentencepiece_folder(word_model(folder.parent / "other"))
    assert "gives other tokens" in run(capsys, "perplexity", folder, __file__, "--reference", other)[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "MODEL"], "required: PROMPT"),
        (["generate", "MODEL", "w1", "--max-new-tokens", "many"], "invalid int value"),
        (["generate", "MODEL", "w1", "--top-p", "2"], "top_p is 2.0"),
        (["chat", "MODEL", "--top-k", "-1"], "top_k is -1"),
        (["chat", "MODEL", "--draft", "lokup"], "--draft is 'lokup'; it must be lookup, mtp or a model"),
        (["generate", "MODEL", "w1", "--stop", ""], "--stop is empty"),
        (["generate", "MODEL", "w9 " * 600], "the prompt has 603 tokens; this model takes 1 to 511"),
        (["generate", "MODEL", "\udcff"], "not valid UTF-8"),
        (["generate", "MODEL", "w1", "--tokenizer", DATA / "qwen3_ct" / "config.json"], "cannot be read as"),
        (["generate", DATA / "nothing", "w1"], "is not a file, a folder or a Hugging Face id"),
        (["generate", DATA / "qwen3_ct", "w1"], "has no tokenizer.json"),
        (["generate", DATA / "qwen3_Q4_K_M.gguf", "w1"], "give --tokenizer"),
        (["generate", "MODEL", "w1", "--revision", "v1"], "is a local path"),
        (["chat", DATA / "qwen3_ct"], "has no tokenizer.json"),
        (["perplexity", "MODEL", DATA / "nothing"], "No such file"),
        (["perplexity", "MODEL", DATA / "blocks.gguf"], "blocks.gguf is not valid UTF-8"),
        (["perplexity", "MODEL", os.devnull], "has 0 tokens"),
        (["perplexity", "MODEL", __file__, "--window", "513"], "from 2 to the context of 512"),
        (["quantize", "MODEL", "MODEL"], "already exists"),
        (["quantize", "MODEL", DATA / "no" / "where"], "does not exist"),
        (["quantize", DATA / "qwen3_ct", "OUT"], "is quantized already"),
        (["quantize", DATA / "qwen3_Q4_K_M.gguf", "OUT"], "is a GGUF file"),
    ],
)
def test_a_mistake_gets_one_line(folder, capsys, arguments, message):
    places = {"MODEL": folder, "OUT": folder.parent / "out"}
    status, out, err = run(capsys, *(places.get(argument, argument) for argument in arguments))
    assert status and not out and err.count("\n") == 1 and message in err
    assert list(folder.parent.iterdir()) == [folder]


def test_a_missing_package_is_named(folder, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    status, _, err = run(capsys, "generate", folder, "w1")
    assert status == 1 and "pip install tokenizers" in err


def test_a_revision_is_that_of_the_weights_and_of_the_tokenizer(folder, capsys, monkeypatch):
    mock_hub(monkeypatch, folder.parent / "cache", {("owner/model", "v1"): folder})
    assert models.load_tokenizer("owner/model", revision="v1").encode("w10") == [1, 10]
    Scripted(monkeypatch, [20])
    assert run(capsys, "generate", "owner/model", "w10", "--revision", "v1")[:2] == (0, "w20\n")


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("GatedRepoError", "owner/model is gated: .* `hf auth login`"),
        ("RepositoryNotFoundError", "no such model; if it is private, log in"),
        ("RevisionNotFoundError", "has no revision 'v1'"),
    ],
)
def test_the_hubs_refusals_say_what_to_do(capsys, monkeypatch, kind, message, wrapped):
    error = getattr(huggingface_hub.errors, kind)("401 Client Error", response=mock.MagicMock())
    outer = huggingface_hub.errors.LocalEntryNotFoundError("not in the cache")
    outer.__cause__ = error
    monkeypatch.setattr(huggingface_hub, "snapshot_download", mock.Mock(side_effect=outer if wrapped else error))
    status, _, err = run(capsys, "generate", "owner/model", "w1", "--revision", "v1")
    assert status == 1 and re.fullmatch(f"jax-nvfp4: .*{message}.*\n", err)


def test_the_options_of_load(folder, capsys, monkeypatch):
    load = mock.Mock(side_effect=KeyboardInterrupt)
    monkeypatch.setattr("jax_nvfp4.models._load.load", load)
    options = ["--quantize", "fp8", "--quantize-head", "nvfp4", "--kv-dtype", "float16", "--no-strict"]
    assert run(capsys, "generate", folder, "w10", *options)[0] == 130
    load.assert_called_once_with(folder, quantize="fp8", quantize_head="nvfp4", kv_dtype="float16", strict=False)


def test_version(capsys):
    assert run(capsys, "--version") == (0, f"jax-nvfp4 {jax_nvfp4.__version__}\n", "")


@pytest.mark.parametrize(
    ("program", "is_ours"), [(["-m", "jax_nvfp4"], True), (["jax-nvfp4"], True), (["-m", "other"], False)]
)
def test_ctrl_c_during_the_imports(tmp_path, program, is_ours):
    """The command line ends quietly. Any other program that imports the package keeps its KeyboardInterrupt."""
    (tmp_path / "jax.py").write_text("import signal; signal.raise_signal(signal.SIGINT)")
    (tmp_path / "jax-nvfp4").write_text("from jax_nvfp4.__main__ import main")
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "__init__.py").write_text("import jax_nvfp4")
    environment = os.environ | {"PYTHONPATH": str(Path(jax_nvfp4.__file__).parents[1])}
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on SIG_IGN
    try:
        done = subprocess.run([sys.executable, *program, "info"], cwd=tmp_path, env=environment, capture_output=True)
    finally:
        signal.signal(signal.SIGINT, before)
    assert (done.returncode, done.stderr) == (130, b"") if is_ours else b"KeyboardInterrupt" in done.stderr
