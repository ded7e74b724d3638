"""`load_tokenizer` on Hugging Face's files, chat templates, and streamed text.

The expected tokens of the settings are those of transformers 5.27 on the same files.
"""

import concurrent.futures
import itertools
import json
import signal
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from vocabularies import (
    BYTE_ALPHABET,
    LFS_POINTER,
    PIECES,
    byte_level_gguf,
    configure,
    sentencepiece_folder,
    spelled,
    word_model,
    write_json,
)

from jax_nvfp4.models import load_tokenizer
from jax_nvfp4.models._text.template import render
from jax_nvfp4.models._text.tokenizer import TextStream

QUESTION = [{"role": "user", "content": "w10"}]
LLAMA = {"tokenizer_class": "LlamaTokenizer"}
NEXT_ID = len(PIECES)


@pytest.fixture
def folder(tmp_path):
    return word_model(tmp_path / "model")


def listed(*tokens):
    return {"added_tokens_decoder": {str(NEXT_ID + i): token for i, token in enumerate(tokens)}}


SETTINGS = [
    ({}, "a</s>b", "▁a </s> ▁b"),
    (LLAMA | {"legacy": False}, "a</s>b", "▁a </s> b"),
    (LLAMA | {"legacy": False}, " a</s> b", "▁a </s> ▁b"),
    (LLAMA | {"legacy": True}, "a</s>b", "▁a </s> ▁b"),
    (LLAMA | {"add_prefix_space": False}, "a</s>b", "a </s> b"),
    (LLAMA | listed({"content": "<|im_end|>", "special": True}), "a<|im_end|> b", "▁a <|im_end|> ▁b"),
    (LLAMA | listed({"content": "<x>", "rstrip": True}, {"content": "<y>"}), "a<x>  b<y>", "▁a <x> b <y>"),
    (
        LLAMA | {"added_tokens_decoder": {"2": {"content": "</s>", "lstrip": True, "special": True}}},
        "a </s>",
        "▁a </s>",
    ),
    (LLAMA | {"additional_special_tokens": ["<x>"], "pad_token": "<y>"}, "<y><x>", "<y> <x>"),
    (LLAMA | {"split_special_tokens": True}, "<s>", "▁ <0x3C> <0x73> <0x3E>"),
]


@pytest.mark.parametrize(("settings", "text", "want"), SETTINGS)
def test_the_settings_beside_tokenizer_json_apply(tmp_path, settings, text, want):
    tokenizer = load_tokenizer(sentencepiece_folder(tmp_path, **settings))
    assert spelled(tokenizer, tokenizer.encode(text)) == want


def test_a_mistral_goes_by_its_tokenizer_json(tmp_path):
    write_json(tmp_path / "config.json", {"model_type": "mistral"})
    tokenizer = load_tokenizer(sentencepiece_folder(tmp_path, **LLAMA, legacy=False))
    assert spelled(tokenizer, tokenizer.encode("a</s>b")) == "▁a </s> ▁b"


def test_added_tokens_have_their_listed_ids_or_a_warning(tmp_path):
    write_json(tmp_path / "added_tokens.json", {"<y>": NEXT_ID + 1, "<x>": NEXT_ID})
    assert load_tokenizer(sentencepiece_folder(tmp_path, **LLAMA)).encode("<y><x>") == [NEXT_ID + 1, NEXT_ID]
    with pytest.warns(UserWarning, match=f"give '<x>' the id 999, .* it is {NEXT_ID}"):
        load_tokenizer(sentencepiece_folder(tmp_path, added_tokens_decoder={"999": {"content": "<x>"}}))


def test_end_tokens_come_from_every_file_and_from_their_text(tmp_path):
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [7, 8.0]})
    write_json(tmp_path / "config.json", {"eos_token_id": 9})
    added = listed({"content": "<stop>"}, {"content": "<|im_start|>"}, {"content": "<|endoftext|>"})
    tokenizer = load_tokenizer(sentencepiece_folder(tmp_path, eos_token="<stop>", **added))
    assert set(tokenizer.end_tokens) == {2, 7, 8, 9, NEXT_ID, NEXT_ID + 2}


def test_decode_takes_any_kind_of_integers(tmp_path):
    tokenizer = load_tokenizer(sentencepiece_folder(tmp_path))
    tokens = tokenizer.encode("a é</s>")
    for given in (tokens, iter(tokens), np.array(tokens), jnp.array(tokens), list(jnp.array(tokens)), [*tokens, 9999]):
        assert tokenizer.decode(given) == "a é"
    assert tokenizer.decode(tokens, skip_special_tokens=False) == "a é</s>" and tokenizer.decode([]) == ""


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tokenizer: tokenizer.encode(["w1"]), "text is a list"),
        (lambda tokenizer: tokenizer.encode("w\udcff"), "not valid UTF-8, at character 1"),
        (lambda tokenizer: tokenizer.decode("12"), "tokens is '12'"),
        (lambda tokenizer: tokenizer.decode(np.int32(1)), "tokens is np.int32"),
        (lambda tokenizer: tokenizer.decode([1, -1]), "holds -1"),
        (lambda tokenizer: tokenizer.decode([[1, 2]]), r"holds \[1, 2\]"),
        (lambda tokenizer: tokenizer.encode_chat("w1"), "messages is 'w1'"),
        (lambda tokenizer: tokenizer.encode_chat([]), r"messages is \[\]"),
        (lambda tokenizer: tokenizer.encode_chat(QUESTION, tools=[print]), "only what JSON can hold"),
    ],
)
def test_mistakes_are_named(folder, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(load_tokenizer(folder))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", LFS_POINTER.encode(), "is a Git LFS pointer"),
        ("tokenizer.json", b"{", "cannot be read as a tokenizer.json"),
        ("tokenizer_config.json", LFS_POINTER.encode(), "is a Git LFS pointer"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": []}', "added_tokens_decoder is"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"96": {}}}', "added_tokens_decoder.96 is"),
        ("tokenizer_config.json", b'{"split_special_tokens": "no"}', "must be true or false"),
        ("tokenizer_config.json", b'{"eos_token": 2}', "eos_token is 2"),
        ("added_tokens.json", b'{"<x>": "96"}', "from tokens to their ids"),
        ("generation_config.json", b'{"eos_token_id": "2"}', "eos_token_id is '2'"),
        ("chat_template.jinja", LFS_POINTER.encode(), "is a Git LFS pointer"),
        ("chat_template.jinja", "café".encode("latin-1"), "is not UTF-8"),
    ],
)
def test_a_damaged_file_is_named(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load_tokenizer(folder)


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"])
def test_a_broken_link_is_not_taken_for_a_missing_file(folder, name):
    """Copying a folder out of Hugging Face's cache makes these."""
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to("../../blobs/0")
    with pytest.raises(FileNotFoundError, match=name):
        load_tokenizer(folder)


def test_files_as_windows_saves_them(folder):
    for file in folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_text()), indent=1)
        file.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_tokenizer(folder).encode_chat(QUESTION) == [1, 4, 10, 5]


def test_the_chat_template_in_each_of_its_places(folder):
    messages = [{"role": "system", "content": "w12"}, {"role": "user", "content": "w10 w11"}]
    assert load_tokenizer(folder).encode_chat(messages) == [1, 3, 12, 4, 10, 11, 5]
    assert load_tokenizer(folder).encode_chat(QUESTION, add_generation_prompt=False, bos_token="w7") == [7, 4, 10]
    assert load_tokenizer(folder / "tokenizer.json").encode("w10") == [1, 10]
    configure(folder, chat_template=[{"name": "tool_use", "template": "w8"}, {"name": "default", "template": "w9"}])
    assert [load_tokenizer(folder).encode_chat(QUESTION, tools=tools) for tools in (None, [{}])] == [[9], [8]]
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfw7\r\n{{ messages[0].content }}")
    assert load_tokenizer(folder).encode_chat(QUESTION) == [7, 10]


FOR_EVER = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's memory")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "pass --raw"),
        (["w1"], "chat_template must be text"),
        ("\n{% if %}", "template of .* failed: line 2"),
        ("{{ raise_exception('no users') }}", "no users"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (FOR_EVER, "limit of 5 seconds"),
        pytest.param("{{ 'w1'.center(10**10) | length }}", "limit of 1024 MiB", marks=on_linux),
        ("{% for i in range(99999) %}{{ 'w1 ' * 99999 }}{% endfor %}", "limit of 1,000,000 characters"),
    ],
)
def test_a_template_that_cannot_be_applied(folder, template, message):
    configure(folder, chat_template=template)
    with pytest.raises(ValueError, match=message):
        load_tokenizer(folder).encode_chat(QUESTION)
    assert render("{{ a }}", {"a": "the next one works"}) == "the next one works"


def test_every_template_gets_its_own_answer():
    """From threads, and after one was interrupted."""
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            render(FOR_EVER, {})
    finally:
        signal.signal(signal.SIGALRM, before)
    texts = [f"{i}\n" * 3000 * i for i in range(20)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda text: render("{{ a }}", {"a": text}), texts)) == texts


def test_templates_have_the_extensions_of_transformers():
    message = {"role": "user", "content": "é <b> & 'c'"}
    assert render("{{ m | tojson }}", {"m": message}) == """{"role": "user", "content": "é <b> & 'c'"}"""
    assert render("{{ ['é', 1] | tojson(ensure_ascii=True, separators=(',', ':')) }}", {}) == r'["\u00e9",1]'
    marked = "{% set a = 1 %}{% generation %}\n{% set a = a + 1 %}{{ a }}{%- endgeneration %}{{ a }}"
    assert render(marked, {}) == "21"
    assert render("{% for i in [4, 5] %}{{ i }}{% break %}{% endfor %}{{ strftime_now('%%') }}", {}) == "4%"


def streamed(tokenizer, prompt, tokens):
    stream = TextStream(tokenizer, prompt)
    return [*map(stream.add, tokens), stream.flush()]


@pytest.mark.parametrize("kind", ["sentencepiece", "byte-level"])
def test_every_short_sequence_streams_as_it_decodes(tmp_path, kind):
    """Over a letter, a space, a newline, the bytes of é and €, a special token, and a token that has no text."""
    if kind == "sentencepiece":
        tokenizer = load_tokenizer(sentencepiece_folder(tmp_path))
        alphabet = [PIECES.index("▁a"), PIECES.index("▁"), *(3 + byte for byte in "\né€".encode()), 1]
    else:
        tokenizer = load_tokenizer(byte_level_gguf(tmp_path / "v.gguf", [("<x>", 3)]))
        alphabet = tokenizer.encode("a \né€<x>")
    for prompt in ([], alphabet[-1:], tokenizer.encode("ab")):
        for tokens in itertools.product([*alphabet, 9999], repeat=4):
            whole = tokenizer.decode(prompt) + "".join(streamed(tokenizer, prompt, tokens))
            assert whole == tokenizer.decode([*prompt, *tokens]), (prompt, tokens)


def test_text_is_shown_as_soon_as_it_is_settled(tmp_path):
    tokenizer = load_tokenizer(byte_level_gguf(tmp_path / "v.gguf"))
    assert streamed(tokenizer, [BYTE_ALPHABET.index("x")], tokenizer.encode("ab €")) == ["ab", " ", "", "", "€", ""]
    tokenizer = load_tokenizer(sentencepiece_folder(tmp_path))
    assert streamed(tokenizer, tokenizer.encode("a"), tokenizer.encode("b\nc")) == [" b", "", "\nc", ""]
    # The prompt's newline has been shown, so only the stray byte is lost.
    assert streamed(tokenizer, tokenizer.encode("a\n"), [3 + 0xE2, PIECES.index("▁b")]) == ["", "\ufffd b", ""]
