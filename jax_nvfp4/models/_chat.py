"""Between text and tokens: a Hugging Face tokenizer and its chat template."""

import os
from collections.abc import Callable
from typing import Any

from jax_nvfp4.models._config import read_json
from jax_nvfp4.models._source import require, text_files


class Chat:
    """The tokenizer of a folder or a Hugging Face id, or a `tokenizer.json` with its settings beside it."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self._tokenizers = require("tokenizers", "reading text")
        path = text_files(name)
        file = path / "tokenizer.json" if path.is_dir() else path
        if not file.is_file():
            raise FileNotFoundError(f"{name} has no tokenizer.json; give --tokenizer a folder or a Hugging Face id")
        try:
            self._tokenizer = self._tokenizers.Tokenizer.from_str(file.read_text(encoding="utf-8-sig"))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"{file} cannot be read as a tokenizer.json: {error}") from error
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()

        settings = read_json(file.with_name("tokenizer_config.json"))
        named = read_json(file.with_name("special_tokens_map.json")) | settings
        texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
        self._special = {key: text for key, text in texts.items() if key.endswith("_token") and isinstance(text, str)}
        separate = file.with_name("chat_template.jinja")
        template = separate.read_text(encoding="utf-8-sig") if separate.is_file() else settings.get("chat_template")
        if isinstance(template, list) and all(isinstance(one, dict) for one in template):
            template = next((one.get("template") for one in template if one.get("name") == "default"), None)
        self._template, self._name = template, name

    def end_tokens(self) -> list[int]:
        token = self._tokenizer.token_to_id(self._special.get("eos_token") or "")
        return [] if token is None else [token]

    def plain(self, text: str) -> list[int]:
        """The tokens of a text to continue."""
        return self._encode(text, add_special_tokens=True)

    def question(self, text: str, system: str | None = None) -> list[int]:
        """The tokens of a conversation, up to where the answer begins."""
        if not self._template:
            raise ValueError(f"{self._name} has no chat template; pass --raw to continue the prompt as plain text")
        if not isinstance(self._template, str):
            raise ValueError(
                f"{self._name}: chat_template must be text, or a list of objects with a name and a template"
            )
        require("jinja2", "applying a chat template")
        from jax_nvfp4.models._template import render

        turns = [("user", text)] if system is None else [("system", system), ("user", text)]
        try:
            rendered = render(
                self._template,
                messages=[{"role": role, "content": content} for role, content in turns],
                add_generation_prompt=True,
                tools=None,
                documents=None,
                **self._special,
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"the chat template of {self._name} failed: {error}") from error
        return self._encode(rendered, add_special_tokens=False)

    def decoder(self) -> Callable[[int], str]:
        """A function from each next token to the text that it completes, which may be none."""
        stream = self._tokenizers.decoders.DecodeStream(skip_special_tokens=True)
        return lambda token: stream.step(self._tokenizer, token) or ""

    def _encode(self, text: str, **options: Any) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("the prompt is not valid UTF-8") from None
        return self._tokenizer.encode(text, **options).ids
