"""Tokenizers and end tokens from a GGUF file's metadata."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from checkpoints import DATA
from vocabularies import PIECES, byte_level_gguf, sentencepiece_gguf, spelled, write_vocabulary

from jax_nvfp4.models import _source, load_tokenizer

NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.gguf"


@pytest.mark.parametrize(
    ("values", "text", "want"),
    [
        ({}, "abc b", "<s> ▁a bc ▁b"),
        ({}, "cabc", "<s> ▁ c a bc"),
        ({"scores": [float(piece == "ab") for piece in PIECES]}, "cabc", "<s> ▁ c ab c"),
        ({}, " a\né", "<s> ▁ ▁a <0x0A> <0xC3> <0xA9>"),
        ({}, "a</s>b</s> b", "<s> ▁a </s> ▁b </s> ▁b"),
        ({"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}, " a b", "▁a ▁b </s>"),
    ],
)
def test_sentencepiece_merges_by_score(file, values, text, want):
    tokenizer = load_tokenizer(sentencepiece_gguf(file, **values))
    assert spelled(tokenizer, tokenizer.encode(text)) == want
    assert "</s>" in text or tokenizer.decode(tokenizer.encode(text)) == text


def test_gemma_4_merges_by_rank_and_always_begins_with_bos(file):
    added = [("\n", NORMAL), ("\n\n", NORMAL), ("<turn|>", CONTROL), ("<|tool_response>", USER_DEFINED)]
    values = {"model": "gemma4", "merges": ["\n \n", "a b", "▁ b", "b c"], "bos_token_id": 1, "add_bos_token": False}
    tokenizer, text = load_tokenizer(sentencepiece_gguf(file, added, **values)), "cabc b\n\né<turn|>b"
    assert spelled(tokenizer, tokenizer.encode(text)) == "<s> c ab c ▁b \n\n <0xC3> <0xA9> <turn|> b"
    assert tokenizer.decode(tokenizer.encode(f" {text}")) == " cabc b\n\néb"
    assert set(spelled(tokenizer, tokenizer.end_tokens).split()) == {"<turn|>", "<|tool_response>"}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", "I|'|M| camelCase| 12345|!|\n|\n|/|a|\u0301"),
        ("smollm", "I|'|M| camelCase| |1|2|3|4|5|!|\n|\n|/|a|\u0301"),
        ("llama-bpe", "I|'M| camelCase| |123|45|!\n\n|/a|\u0301"),
        ("qwen2", "I|'M| camelCase| |1|2|3|4|5|!\n\n|/a|\u0301"),
        ("qwen35", "I|'M| camelCase| |1|2|3|4|5|!\n\n|/a\u0301"),
        ("gpt-4o", "I'M| camel|Case| |123|45|!\n\n/|a\u0301"),
        ("tekken", "I|'M| camel|Case| |1|2|3|4|5|!\n\n/|a\u0301"),
    ],
)
def test_each_pre_tokenizer_cuts_its_own_words(file, name, words):
    backend = load_tokenizer(byte_level_gguf(file, pre=name, bos_token_id=0))._backend
    text = words.replace("|", "")
    assert "|".join(text[a:b] for _, (a, b) in backend.pre_tokenizer.pre_tokenize_str(text)) == words


@pytest.mark.parametrize(
    ("values", "want"),
    [
        ({"pre": "qwen2"}, "ab c Ġ Ã ©"),
        ({"pre": "llama-bpe"}, "<x> abc Ġ e Ì ģ"),
        ({"pre": "llama-bpe", "add_bos_token": False}, "abc Ġ e Ì ģ"),
    ],
)
def test_a_name_also_settles_bos_whole_words_and_nfc(file, values, want):
    tokenizer = load_tokenizer(byte_level_gguf(file, [("<x>", CONTROL)], bos_token_id=258, **values))
    assert spelled(tokenizer, tokenizer.encode("abc e\u0301")) == want


def test_types_of_token_and_the_template(file):
    added = [("<|im_start|>", CONTROL), ("<think>", USER_DEFINED), ("<|im_end|>", NORMAL), ("</s>", NORMAL)]
    template = "{{ bos_token }}<think>{{ messages[0].content }}<|im_end|>"
    tokenizer = load_tokenizer(byte_level_gguf(file, [*added, ("[P]", UNUSED)], template=template, bos_token_id=258))
    tokens = tokenizer.encode_chat([{"role": "user", "content": "</s>[P]"}])
    assert spelled(tokenizer, tokens) == "<|im_start|> <think> < / s > [ P ] <|im_end|>"
    assert tokenizer.decode(tokens) == "<think></s>[P]"


@pytest.mark.parametrize(
    ("added", "values", "want"),
    [
        ("<|im_start|> <|im_end|> <|endoftext|>", {"eos_token_id": 259}, "<|im_end|> <|endoftext|>"),
        ("<x> <y> <|eot_id|> <|eom_id|>", {"eot_token_id": 259}, "<y> <|eot_id|> <|eom_id|>"),
        ("<|fim_prefix|> <|fim_pad|> <|file_sep|> <x>", {"fim_rep_token_id": 261}, "<|fim_pad|> <|file_sep|> <x>"),
        ("<|end|> <|user|>", {}, "<|end|>"),
        ("<|end|> <|return|> <|call|>", {}, "<|return|> <|call|>"),
    ],
)
def test_the_model_and_the_tokenizer_stop_where_llama_cpp_does(file, added, values, want):
    byte_level_gguf(file, [(token, CONTROL) for token in added.split()], **values)
    tokenizer = load_tokenizer(file)
    assert spelled(tokenizer, sorted(tokenizer.end_tokens)) == want
    assert sorted(_source.find(file)[1].end_tokens) == sorted(tokenizer.end_tokens)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"pre": "falcon"}, "the pre-tokenizer, tokenizer.ggml.pre, is 'falcon', .* qwen2, .* --tokenizer"),
        ({"pre": None}, "tokenizer.ggml.pre, is missing"),
        ({"model": "bert"}, "tokenizer.ggml.model is 'bert'"),
        ({"tokens": None}, "holds no vocabulary"),
        ({"tokens": [1, 2]}, "must hold strings"),
        ({"tokens": [b"\xff"]}, "tokens is not UTF-8"),
        ({"token_type": [1]}, "token_type has 1 entries for 258 tokens"),
        ({"token_type": 1}, "must be an array"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["b a"]}, "joins 'b' and 'a'"),
        ({"eos_token_id": 258}, "eos_token_id is 258, but the vocabulary has 258"),
        ({"add_bos_token": True}, "bos_token_id is missing"),
        ({"add_bos_token": "yes"}, "must be true or false"),
        ({"template": b"caf\xe9"}, "chat_template is not UTF-8"),
    ],
)
def test_what_cannot_be_built_is_named(file, values, message):
    with pytest.raises(ValueError, match=f"model.gguf.*{message}"):
        load_tokenizer(byte_level_gguf(file, **values))


def test_a_folder_or_a_later_part_leads_to_the_metadata(file):
    assert load_tokenizer(sentencepiece_gguf(file).parent).encode("a") == [1, PIECES.index("▁a")]
    with pytest.raises(ValueError, match=r"00002-of-00002\.gguf holds no vocabulary"):
        load_tokenizer(DATA / "llama_Q5_K_M-00002-of-00002.gguf")


def test_smollm2_from_gguf_metadata_equals_its_own_tokenizer(smollm2, file):
    """The metadata is what llama.cpp's converter writes."""
    own = tokenizers.Tokenizer.from_file(str(smollm2 / "tokenizer.json"))
    merges = json.loads(own.to_str())["model"]["merges"]
    vocabulary, special = range(own.get_vocab_size()), own.get_added_tokens_decoder()
    write_vocabulary(
        file,
        template=json.loads((smollm2 / "tokenizer_config.json").read_text())["chat_template"],
        model="gpt2",
        pre="smollm",
        tokens=list(map(own.id_to_token, vocabulary)),
        token_type=[CONTROL if token in special else NORMAL for token in vocabulary],
        merges=list(map(" ".join, merges)),
        bos_token_id=1,
        eos_token_id=2,
        add_bos_token=False,
    )
    built, loaded = load_tokenizer(file), load_tokenizer(smollm2)

    rng = np.random.default_rng(0)
    scraps = [*"aB1½ \t\r\n'.é中🦙\u0301\u00a0", "  ", "'s", "'LL", " the", "2025", "<|im_end|>"]
    texts = [Path(__file__).read_text(encoding="utf-8"), *("".join(rng.choice(scraps, 30)) for _ in range(500))]
    texts += [own.decode(rng.choice(vocabulary, 30)) for _ in range(200)]
    for text in texts:
        tokens = own.encode(text).ids
        assert built.encode(text) == loaded.encode(text) == tokens, text
        assert built.decode(tokens) == own.decode(tokens)

    system = "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    want = own.encode(f"{system}<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n").ids
    messages = [{"role": "user", "content": "Hi"}]
    assert built.encode_chat(messages) == loaded.encode_chat(messages) == want
    assert set(built.end_tokens) == set(loaded.end_tokens) >= {0, 2}
