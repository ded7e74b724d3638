"""`jax-nvfp4 generate` and `jax-nvfp4 quantize`, on a tiny model whose words are w0, w1, ..."""

import json
import re
import shutil
import signal
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import tokenizers
from oracle import relative_error

import jax_nvfp4
from jax_nvfp4 import models
from jax_nvfp4.__main__ import main
from jax_nvfp4.models import _export
from jax_nvfp4.models._chat import Chat
from jax_nvfp4.models._template import render

DATA = Path(__file__).parent / "data"
TEMPLATE = """\
{{ bos_token }}
{% for message in messages %}
  {{ 'w3' if message.role == 'system' else 'w4' }} {{ message.content }}
{% endfor %}
{% if add_generation_prompt %}w5{% endif %}"""


@pytest.fixture
def folder(tmp_path):
    folder = shutil.copytree(DATA / "llama3_bf16", tmp_path / "model")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))
    configure(folder)
    return folder


def configure(folder, **settings):
    settings = {"chat_template": TEMPLATE, "bos_token": {"content": "w1"}, **settings}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def run(capsys, *arguments):
    try:
        status = main(list(map(str, arguments)))
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()


def test_the_chat_template_in_each_of_its_places(folder):
    assert Chat(folder).question("w10 w11", system="w12") == [1, 3, 12, 4, 10, 11, 5]
    assert Chat(folder / "tokenizer.json").plain("w10") == [1, 10]
    configure(folder, chat_template=[{"name": "tool_use", "template": "w8"}, {"name": "default", "template": "w9"}])
    assert Chat(folder).question("w10") == [9]
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfw7\r\n{{ messages[0].content }}")
    assert Chat(folder).question("w10") == [7, 10]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "pass --raw"),
        (["w1"], "chat_template must be text"),
        ("{% if %}", "template of .* failed"),
        ("{{ raise_exception('no users') }}", "no users"),
    ],
)
def test_a_template_that_cannot_be_applied(folder, template, message):
    configure(folder, chat_template=template)
    with pytest.raises(ValueError, match=message):
        Chat(folder).question("w10")


def test_templates_have_the_extensions_of_transformers():
    message = {"role": "user", "content": "é <b> & 'c'"}
    assert render("{{ m | tojson }}", m=message) == """{"role": "user", "content": "é <b> & 'c'"}"""
    assert render("{{ ['é', 1] | tojson(ensure_ascii=True, separators=(',', ':')) }}") == r'["\u00e9",1]'
    marked = "{% set a = 1 %}{% generation %}\n{% set a = a + 1 %}{{ a }}{%- endgeneration %}{{ a }}"
    assert render(marked) == "21"
    assert render("{% for i in [4, 5] %}{{ i }}{% break %}{% endfor %}{{ strftime_now('%%') }}") == "4%"


def test_generate_prints_the_answer_and_its_speed(folder, capsys):
    words = [f"w{token}" for token in models.load(folder).generate([[1, 4, 10, 11, 5]], 6).tokens[0]]
    status, out, err = run(capsys, "generate", folder, "w10 w11", "--max-new-tokens", 6)
    assert (status, out) == (0, " ".join(words) + "\n")
    assert re.search(r"5 prompt tokens and 6 new .* [\d.]+ tokens per second; stopped by --max-new-tokens\n$", err)

    configure(folder, eos_token=words[3])
    _, out, err = run(capsys, "generate", folder, "w4 w10 w11 w5", "--raw", "--max-new-tokens", 6)
    assert out.split() == words[: words.index(words[3])] and "stopped" not in err


def test_a_gguf_file_takes_a_tokenizer(folder, capsys):
    arguments = [DATA / "qwen3_Q4_K_M.gguf", "w10", "--tokenizer", folder, "--max-new-tokens", 2, "--temperature", 1]
    status, _, err = run(capsys, "generate", *arguments)
    assert status == 0 and "4 prompt tokens and 2 new" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "MODEL"], "required: PROMPT"),
        (["generate", "MODEL", "w1", "--max-new-tokens", "many"], "invalid int value"),
        (["generate", "MODEL", "w1", "--top-p", "2"], "top_p is 2.0"),
        (["generate", "MODEL", "w9 " * 600], "the prompt has 603 tokens; this model takes 1 to 511"),
        (["generate", "MODEL", "\udcff"], "not valid UTF-8"),
        (["generate", "MODEL", "w1", "--tokenizer", DATA / "qwen3_ct" / "config.json"], "cannot be read as"),
        (["generate", DATA / "nothing", "w1"], "is not a file, a folder or a Hugging Face id"),
        (["generate", DATA / "qwen3_ct", "w1"], "has no tokenizer.json"),
        (["generate", DATA / "qwen3_Q4_K_M.gguf", "w1"], "give --tokenizer"),
        (["generate", DATA / "qwen3moe_modelopt", "w1"], "mixture of experts"),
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


def test_quantize_writes_what_loading_would_make(folder, capsys):
    out = folder.parent / "out"
    status, printed, _ = run(capsys, "quantize", folder, out)
    assert status == 0
    assert {file.name for file in out.iterdir()} == {"hf_quant_config.json", *(file.name for file in folder.iterdir())}
    assert json.loads((out / "config.json").read_text())["quantization_config"]["quant_method"] == "modelopt"
    written, direct = (model._weights.leaves for model in (models.load(out), models.load(folder, quantize="nvfp4")))
    jax.tree.map(np.testing.assert_array_equal, written, direct)

    before, after = jax_nvfp4.load_weights(folder), jax_nvfp4.load_weights(out)
    assert before.keys() == after.keys()
    header, _, last = (line.split() for line in printed.splitlines()[1:4])
    name = "model.layers.1.mlp.down_proj.weight"
    error = relative_error(*(np.asarray(jax_nvfp4.dequantize(tensors[name])) for tensors in (after, before)))
    assert 0.05 < error < 0.1 and float(last[header.index("down_proj")]) == pytest.approx(error, abs=1e-4)
    shared = {float(jax_nvfp4.to_nvfp4(after[f"model.layers.0.self_attn.{x}_proj.weight"])[2]) for x in "qkv"}
    assert len(shared) == 1


def full_disk():
    raise OSError(28, "No space left on device")


@pytest.mark.parametrize("fail", [full_disk, lambda: signal.raise_signal(signal.SIGTERM)])
def test_quantize_leaves_nothing_when_it_is_cut_short(folder, capsys, monkeypatch, fail):
    monkeypatch.setattr(_export, "save_weights", lambda *arguments: (jax_nvfp4.save_weights(*arguments), fail()))
    assert run(capsys, "quantize", folder, folder.parent / "out")[0] in (1, 130)
    assert list(folder.parent.iterdir()) == [folder]
