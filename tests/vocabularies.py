"""Small tokenizers, as folders and as GGUF metadata, a mock of the Hub, and the command line in this process."""

import json
import os
import shutil

import gguf
import huggingface_hub.utils
import tokenizers
from checkpoints import DATA
from tokenizers import decoders, normalizers

from jax_nvfp4.__main__ import main

WORD_TEMPLATE = """\
{{ bos_token }}
{% for message in messages %}
  {{ {'system': 'w3', 'user': 'w4', 'assistant': 'w5'}[message.role] }} {{ message.content }}
{% endfor %}
{% if add_generation_prompt %}w5{% endif %}"""
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 2104556\n"

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
PIECES = ["<unk>", "<s>", "</s>", *BYTES, "▁a", "bc", "ab", "▁b", "▁", "a", "b", "c"]
BYTE_ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())


def write_json(file, content):
    file.write_text(json.dumps(content))


def configure(folder, **settings):
    write_json(folder / "tokenizer_config.json", {"chat_template": WORD_TEMPLATE, "bos_token": "w1"} | settings)


def word_model(folder):
    """A tiny Llama whose words are w0 to w95. A plain text begins with w1."""
    shutil.copytree(DATA / "llama3_bf16", folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(96)}, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    tokenizer.enable_truncation(4)
    tokenizer.save(str(folder / "tokenizer.json"))
    configure(folder, bos_token={"content": "w1"})
    return folder


def sentencepiece_folder(folder, **settings):
    """`PIECES`, in a tokenizer.json of Llama 2's time: its normalizer puts a space before every stretch of text."""
    merges = [("▁", "a"), ("b", "c"), ("a", "b"), ("▁", "b")]
    ids = {piece: token for token, piece in enumerate(PIECES)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(PIECES[:3])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"bos_token": "<s>", "eos_token": "</s>"} | settings)
    return folder


def write_vocabulary(file, template=None, **values):
    """A Llama's GGUF file without tensors. `values` go under `tokenizer.ggml.`, except those that are None."""
    sizes = {"block_count": 1, "embedding_length": 64, "feed_forward_length": 64, "attention.head_count": 1}
    sizes |= {"context_length": 64, "attention.layer_norm_rms_epsilon": 1e-5}
    metadata = {f"llama.{key}": size for key, size in sizes.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    writer = gguf.GGUFWriter(file, "llama")
    for key, value in (metadata | {"tokenizer.chat_template": template}).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return file


def sentencepiece_gguf(file, added=(), **values):
    """`PIECES`, of which an earlier one scores higher, and then `added`: pairs of a token and its type."""
    tokens = PIECES + [token for token, _ in added]
    kinds = [2, 3, 3] + [6] * 256 + [1] * (len(PIECES) - 259) + [kind for _, kind in added]
    scores = [-float(token) for token in range(len(tokens))]
    return write_vocabulary(
        file, **{"model": "llama", "tokens": tokens, "token_type": kinds, "scores": scores} | values
    )


def byte_level_gguf(file, added=(), **values):
    """Every byte, then `ab`, which a merge makes, and `abc`, which none does, and then `added`."""
    tokens = [*BYTE_ALPHABET, "ab", "abc", *(token for token, _ in added)]
    kinds = [1] * 258 + [kind for _, kind in added]
    usual = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "token_type": kinds, "merges": ["a b"]}
    return write_vocabulary(file, **usual | values)


def spelled(tokenizer, tokens):
    return " ".join(map(tokenizer._backend.id_to_token, tokens))


def mock_hub(monkeypatch, cache, repositories):
    """Serves local folders, by (id, revision). Like the Hub, it gives only the files that are asked for."""

    def download(repository, revision, allow_patterns, **_):
        source = repositories[repository, revision]
        cache.mkdir(exist_ok=True)
        for name in huggingface_hub.utils.filter_repo_objects(os.listdir(source), allow_patterns=allow_patterns):
            shutil.copyfile(source / name, cache / name)
        return str(cache)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)


def run(capsys, *arguments):
    """The exit status, stdout and stderr."""
    try:
        status = main(list(map(str, arguments)))
    except SystemExit as stop:
        status = stop.code
    return status, *capsys.readouterr()
