"""A tokenizer from Hugging Face's files, read as transformers 5 reads them. Importing this needs `tokenizers`."""

import warnings
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, processors

from jax_nvfp4._io.settings import Settings, read_json, refuse_lfs_pointer
from jax_nvfp4.models import _end_tokens
from jax_nvfp4.models._families import FAMILIES
from jax_nvfp4.models._text import sentencepiece
from jax_nvfp4.models._text.tokenizer import Tokenizer

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read(file: Path, name: str) -> Tokenizer:
    """From a `tokenizer.json` and the settings beside it. Messages call it `name`."""
    text = _read_text(file)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise ValueError(f"{file} cannot be read as a tokenizer.json: {error}") from error
    backend.no_truncation()
    backend.no_padding()

    settings, config = _settings(file.parent), Settings.read(file.with_name("config.json"))
    if _is_rebuilt_as_llama(backend, settings, config):
        prefix = "always" if settings.flag("legacy") else "first"
        sentencepiece.mark_spaces(backend, prefix if settings.flag("add_prefix_space", default=True) else "never")
    named_tokens = _add_tokens(backend, settings)
    backend.encode_special_tokens = settings.flag("split_special_tokens")
    family = FAMILIES.get(str(config.get("model_type")).removesuffix("_text"))
    if family and family.needs_bos and not backend.encode("").ids:
        if (bos := backend.token_to_id(named_tokens.get("bos_token", "<bos>"))) is None:
            raise settings.error("bos_token", "this model's texts must begin with one")
        backend.post_processor = processors.TemplateProcessing(single=["bos", "$A"], special_tokens=[("bos", bos)])

    ends = _end_tokens.of_folder(config)
    if (eos := backend.token_to_id(named_tokens.get("eos_token", ""))) is not None:
        ends.append(eos)
    ends += _end_tokens.by_text(backend.token_to_id)
    return Tokenizer(name, backend, templates=_templates(settings), named_tokens=named_tokens, end_tokens=ends)


def _read_text(file: Path) -> str:
    data = file.read_bytes()
    refuse_lfs_pointer(file, data)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8, at byte {error.start}; save it as UTF-8") from None


def _settings(folder: Path) -> Settings:
    """tokenizer_config.json. Before it had `added_tokens_decoder`, special_tokens_map.json had the last word."""
    file = folder / "tokenizer_config.json"
    own, older = read_json(file), read_json(folder / "special_tokens_map.json")
    return Settings(file, older | own if "added_tokens_decoder" in own else own | older)


def _is_rebuilt_as_llama(backend: tokenizers.Tokenizer, settings: Settings, config: Settings) -> bool:
    """Whether transformers treats spaces by the settings `legacy` and `add_prefix_space`, and not by tokenizer.json."""
    kind = settings.get("tokenizer_class", config.get("tokenizer_class"))
    byte_level = isinstance(backend.decoder, decoders.ByteLevel)  # some such files name the class by mistake
    return kind in ("LlamaTokenizer", "LlamaTokenizerFast") and config.get("model_type") != "mistral" and not byte_level


def _add_tokens(backend: tokenizers.Tokenizer, settings: Settings) -> dict[str, str]:
    """Adds the tokens that only the settings list. Returns the texts of those with a name, such as "eos_token"."""
    named = {
        key: _added_token(settings, key, value, special=True)
        for key, value in settings.values.items()
        if key.endswith("_token") and value and (isinstance(value, str | dict) or key in ("bos_token", "eos_token"))
    }
    special = list(named.values())
    for key in ("additional_special_tokens", "extra_special_tokens"):
        values = settings.get(key, [])
        if not isinstance(values, list | dict):
            raise settings.error(key, "it must be a list of tokens")
        values = values.values() if isinstance(values, dict) else values
        special += [_added_token(settings, key, value, special=True) for value in values]

    numbered = _numbered_tokens(backend, settings, {token.content for token in special})
    backend.add_tokens([numbered[number] for number in sorted(numbered)])
    for number, token in numbered.items():
        if (actual := backend.token_to_id(token.content)) != number:
            warnings.warn(
                f"{settings.file.parent}: the settings give {token.content!r} the id {number}, which does not fit "
                f"tokenizer.json; it is {actual}, as in transformers",
                stacklevel=4,
            )
            break

    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    for token in special:
        # An added token is cut out of any text, which would tear apart the words that contain an ordinary one.
        is_ordinary_word = token.content.isalnum() and backend.token_to_id(token.content) is not None
        if token.content not in added and not is_ordinary_word:
            backend.add_tokens([token])
    return {key: token.content for key, token in named.items()}


def _numbered_tokens(backend: tokenizers.Tokenizer, settings: Settings, special: set[str]) -> dict[int, AddedToken]:
    """Those of `added_tokens_decoder`, or of the older added_tokens.json, by their ids."""
    if settings.get("added_tokens_decoder") is not None:
        listed = settings.section("added_tokens_decoder")
        if not all(number.isdecimal() for number in listed.values):
            raise settings.error("added_tokens_decoder", "its keys must be the ids of its tokens")
        return {int(number): _added_token(listed, number, value) for number, value in listed.values.items()}

    file = settings.file.with_name("added_tokens.json")
    ids = read_json(file)
    if any(type(number) is not int for number in ids.values()):
        raise ValueError(f"{file} must hold an object from tokens to their ids")
    known = backend.get_added_tokens_decoder()
    return {number: AddedToken(text, special=text in special) for text, number in ids.items() if number not in known}


def _added_token(settings: Settings, key: str, value: Any, special: bool = False) -> AddedToken:
    """From a text, or from an object with the text as its `content` and the ways in which it matches."""
    fields = value if isinstance(value, dict) else {"content": value}
    flags = {flag: fields[flag] for flag in _TOKEN_FLAGS if fields.get(flag) is not None}
    if not isinstance(fields.get("content"), str) or not all(isinstance(flag, bool) for flag in flags.values()):
        raise settings.error(key, "a token must be text, or an object with a content and flags that are true or false")
    if special:
        flags["special"] = True
    return AddedToken(fields["content"], **flags)


def _templates(settings: Settings) -> dict[str, Any]:
    file = settings.file.with_name("chat_template.jinja")
    if file.is_file() or file.is_symlink():  # a broken link is an error, not a reason to take another template
        for_tools = file.with_name("additional_chat_templates") / "tool_use.jinja"
        return {"default": _read_text(file)} | ({"tool_use": _read_text(for_tools)} if for_tools.is_file() else {})
    listed = settings.get("chat_template")
    if isinstance(listed, list) and all(isinstance(one, dict) for one in listed):
        return {str(one.get("name")): one.get("template") for one in listed}
    return {"default": listed}
