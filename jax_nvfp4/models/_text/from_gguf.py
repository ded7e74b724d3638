"""A tokenizer from a GGUF file's metadata. Importing this needs `tokenizers` and `gguf`."""

from pathlib import Path

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, decoders, normalizers, pre_tokenizers, processors

from jax_nvfp4._io.gguf_files import Part, read_model
from jax_nvfp4.models import _end_tokens
from jax_nvfp4.models._text import sentencepiece
from jax_nvfp4.models._text.pre_tokenizers import BY_NAME, Rules
from jax_nvfp4.models._text.tokenizer import Tokenizer

_WAY_OUT = "use its model's folder or Hugging Face id: give --tokenizer that, or pass it to load_tokenizer"
# transformers' names for the tokens that a template may use, and GGUF's.
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
_MAX_TOKEN_CHARACTERS = 1024  # of SentencePiece, whose merges take time by the square of this; real ones have 16


def read(file: Path) -> Tokenizer:
    metadata, _ = read_model(file)
    model, tokens = metadata.text("tokenizer.ggml.model"), metadata.strings("tokenizer.ggml.tokens")
    if not tokens:
        raise ValueError(f"{file} holds no vocabulary; {_WAY_OUT}")
    if model not in ("gpt2", "llama", "gemma4"):
        raise ValueError(
            f"{file}: tokenizer.ggml.model is {model!r}, and only 'gpt2', 'llama' and 'gemma4' work; {_WAY_OUT}"
        )
    _check_utf8(metadata, "tokenizer.ggml.tokens", "".join(tokens))
    kinds = _per_token(metadata, "token_type", tokens) or [TokenType.NORMAL] * len(tokens)

    has_prefix = model == "llama" and metadata.flag("tokenizer.ggml.add_space_prefix", default=True)
    if model == "gpt2":
        rules = _rules(metadata)
        named = _named_tokens(metadata, tokens, {})
        backend, adds_bos = _byte_level(metadata, tokens, rules), rules.bos
    elif model == "gemma4":
        named = _named_tokens(metadata, tokens, {})
        backend, adds_bos = _ranked_pieces(metadata, tokens, named.get("unk_token")), True
    else:
        named = _named_tokens(metadata, tokens, _SENTENCEPIECE_IDS)
        backend, adds_bos = _sentencepiece(metadata, tokens, kinds, named["unk_token"]), True
        # A GGUF file does not record transformers' setting `legacy`. llama.cpp puts a space after special tokens, and
        # so did the code that Llama 2 and Mistral were tuned with.
        sentencepiece.mark_spaces(backend, "always" if has_prefix else "never")

    ends, templates = _end_tokens.of_gguf(metadata), _templates(metadata)
    # Some converters gave the type NORMAL to tokens that must match whole, such as a template's <|im_end|>.
    special = {named[role] for role in ("bos_token", "eos_token") if role in named}
    special |= {tokens[end] for end in ends if end < len(tokens) and tokens[end] in templates.get("default", "")}
    _add_whole_tokens(backend, tokens, kinds, special)
    _add_bos_and_eos(backend, metadata, named, adds_bos, insists=model == "gemma4")
    return Tokenizer(
        str(file), backend, templates=templates, named_tokens=named, end_tokens=ends, always_prefixes=has_prefix
    )


def _check_utf8(metadata: Part, key: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{metadata.file}: {key} is not UTF-8; {_WAY_OUT}") from None


def _per_token(metadata: Part, name: str, tokens: list[str]) -> list[float] | None:
    key = f"tokenizer.ggml.{name}"
    values = metadata.numbers(key)
    if values is not None and len(values) < len(tokens):
        raise ValueError(f"{metadata.file}: {key} has {len(values)} entries for {len(tokens)} tokens")
    return values and values[: len(tokens)]


def _named_tokens(metadata: Part, tokens: list[str], defaults: dict[str, int]) -> dict[str, str]:
    named = {}
    for name, role in _ROLES.items():
        key = f"tokenizer.ggml.{role}_token_id"
        token = metadata.integer(key)
        if token is None or token in (-1, 2**32 - 1):  # how some converters wrote "none"
            token = defaults.get(name)
        if token is not None:
            if not 0 <= token < len(tokens):
                raise ValueError(f"{metadata.file}: {key} is {token}, but the vocabulary has {len(tokens)} tokens")
            named[name] = tokens[token]
    return named


def _templates(metadata: Part) -> dict[str, str]:
    templates = {}
    for name, key in (("default", "tokenizer.chat_template"), ("tool_use", "tokenizer.chat_template.tool_use")):
        if template := metadata.text(key):
            _check_utf8(metadata, key, template)
            templates[name] = template
    return templates


def _rules(metadata: Part) -> Rules:
    name = metadata.text("tokenizer.ggml.pre")
    if name not in BY_NAME:
        raise ValueError(
            f"{metadata.file}: the pre-tokenizer, tokenizer.ggml.pre, is {'missing' if name is None else repr(name)}, "
            f"and only {', '.join(BY_NAME)} are known; {_WAY_OUT}"
        )
    return BY_NAME[name]


def _ids_and_merges(metadata: Part, tokens: list[str]) -> tuple[dict[str, int], list[tuple[str, str]]]:
    merges = metadata.strings("tokenizer.ggml.merges")
    if merges is None:
        raise ValueError(f"{metadata.file}: tokenizer.ggml.merges is missing; {_WAY_OUT}")
    ids = {text: token for token, text in enumerate(tokens)}
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    for left, right in pairs:
        if not (left in ids and right in ids and left + right in ids):
            raise ValueError(
                f"{metadata.file}: tokenizer.ggml.merges joins {left!r} and {right!r}, but the vocabulary lacks one of "
                f"them or their result; {_WAY_OUT}"
            )
    return ids, pairs


def _ranked_pieces(metadata: Part, tokens: list[str], unknown: str | None) -> tokenizers.Tokenizer:
    """Gemma 4's kind of BPE: SentencePiece's spelling, but with a list of merges, and no space before a text."""
    ids, pairs = _ids_and_merges(metadata, tokens)
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, pairs, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    sentencepiece.mark_spaces(backend, "never")
    return backend


def _byte_level(metadata: Part, tokens: list[str], rules: Rules) -> tokenizers.Tokenizer:
    """GPT-2's kind of BPE, in which each byte is spelled as one printable character."""
    ids, pairs = _ids_and_merges(metadata, tokens)
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, pairs, ignore_merges=rules.whole_words))
    if rules.nfc:
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rules.patterns]
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spelling])
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece(metadata: Part, tokens: list[str], kinds: list[float], unknown: str) -> tokenizers.Tokenizer:
    scores = _per_token(metadata, "scores", tokens) or [0.0] * len(tokens)
    ordinary = {
        text: score for text, score, kind in zip(tokens, scores, kinds, strict=True) if kind == TokenType.NORMAL
    }
    if (longest := max(map(len, ordinary), default=0)) > _MAX_TOKEN_CHARACTERS:
        raise ValueError(f"{metadata.file}: a token has {longest} characters; the limit is {_MAX_TOKEN_CHARACTERS}")
    ids = {text: token for token, text in enumerate(tokens)}
    merges = sentencepiece.merges(ordinary)
    return tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )


def _add_whole_tokens(backend: tokenizers.Tokenizer, tokens: list[str], kinds: list[float], special: set[str]) -> None:
    """Adds the tokens that are cut out of a text before BPE sees it. `decode` skips the special ones among them."""
    added = []
    for text, kind in zip(tokens, kinds, strict=True):
        is_special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or text in special
        if is_special or kind == TokenType.USER_DEFINED:
            added.append(AddedToken(text, special=is_special, normalized=False))
    backend.add_tokens(added)


def _add_bos_and_eos(
    backend: tokenizers.Tokenizer, metadata: Part, named: dict[str, str], adds_bos: bool, insists: bool
) -> None:
    """Sets what `encode` puts around a plain text. Gemma 4 `insists` on BOS, which its first files wrongly omit."""
    layout, special_tokens = ["$A"], []
    for role, default, place in (("bos", adds_bos, 0), ("eos", False, 2)):
        if metadata.flag(f"tokenizer.ggml.add_{role}_token", default=default) or (insists and role == "bos"):
            if f"{role}_token" not in named:
                raise ValueError(f"{metadata.file}: a text needs {role}, but tokenizer.ggml.{role}_token_id is missing")
            layout.insert(place, role)
            special_tokens.append((role, backend.token_to_id(named[f"{role}_token"])))
    backend.post_processor = processors.TemplateProcessing(single=layout, special_tokens=special_tokens)
