"""The tokenizer that `load_tokenizer` returns."""

import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jax_nvfp4.models._extras import require

if TYPE_CHECKING:
    import tokenizers

_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")  # how SentencePiece spells out a character that it lacks


class Tokenizer:
    """A model's vocabulary and chat template. Get one from `load_tokenizer`.

    Attributes:
      end_tokens: every token that ends a generation, for `Model.generate`.
    """

    def __init__(
        self,
        name: str,
        backend: "tokenizers.Tokenizer",
        *,
        templates: dict[str, Any],
        named_tokens: dict[str, str],
        end_tokens: Iterable[int],
        always_prefixes: bool = False,
    ) -> None:
        """`templates` are by name, such as "default". `named_tokens`, such as "bos_token", are variables of theirs.

        With `always_prefixes`, a text that begins with a space gets SentencePiece's extra one too, which `backend`
        gives only to the others.
        """
        self._always_prefixes = always_prefixes
        self._name = name
        self._backend = backend
        self._templates = templates
        self._named_tokens = named_tokens
        self.end_tokens = tuple(dict.fromkeys(end_tokens))

    def __repr__(self) -> str:
        return f"Tokenizer({self._name!r}, vocabulary={self._backend.get_vocab_size()})"

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The tokens of a plain text. `add_special_tokens` adds what the model expects around one, such as BOS."""
        if not isinstance(text, str):
            raise TypeError(f"encode: text is a {type(text).__name__}; it must be one string")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text is not valid UTF-8, at character {error.start}") from None
        if self._always_prefixes and text.startswith(" "):
            text = " " + text
        try:
            return self._backend.encode(text, add_special_tokens=add_special_tokens).ids
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"the tokenizer of {self._name} cannot encode the text: {error}") from error

    def decode(self, tokens: Iterable[int], *, skip_special_tokens: bool = True) -> str:
        """The text of a list or an array of tokens.

        Bytes that form no character become U+FFFD. A token past the vocabulary, as a padded head can give, has no text.
        """
        ids: Any = np.asarray(tokens).tolist() if hasattr(tokens, "__array__") else tokens
        if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
            raise TypeError(f"decode: tokens is {tokens!r:.60}; it must be a list of integers")
        ids = [np.asarray(token).item() if getattr(token, "shape", None) == () else token for token in ids]
        for token in ids:
            if not isinstance(token, numbers.Integral) or not 0 <= int(token) < 2**32:
                raise ValueError(f"decode: tokens holds {token!r:.60}; it must hold integers from 0, one text's tokens")
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], *, add_generation_prompt: bool = True, **variables: Any
    ) -> list[int]:
        """The tokens of a conversation, as the model's chat template lays it out.

        Args:
          messages: such as `[{"role": "user", "content": "Hello"}]`.
          add_generation_prompt: whether to end with what begins the assistant's answer.
          **variables: for the template, such as `tools`, or Qwen3's `enable_thinking`. JSON must be able to hold them.
        """
        is_list = isinstance(messages, Sequence) and len(messages) > 0
        if not is_list or not all(isinstance(message, Mapping) and "role" in message for message in messages):
            raise TypeError(
                f"encode_chat: messages is {messages!r:.60}; it must be a list such as "
                "[{'role': 'user', 'content': 'Hello'}]"
            )
        template = self._template(with_tools=variables.get("tools") is not None)
        require("jinja2", "applying a chat template")
        from jax_nvfp4.models._text.template import render

        defaults = {"tools": None, "documents": None, **self._named_tokens}
        conversation = {"messages": list(map(dict, messages)), "add_generation_prompt": add_generation_prompt}
        try:
            text = render(template, defaults | variables | conversation)
        except TypeError as error:
            raise TypeError(f"encode_chat: a template takes only what JSON can hold: {error}") from error
        except ValueError as error:
            raise ValueError(f"the chat template of {self._name} failed: {error}") from error
        return self.encode(text, add_special_tokens=False)

    def _template(self, with_tools: bool) -> str:
        template = self._templates.get("tool_use" if with_tools and "tool_use" in self._templates else "default")
        if not template:
            raise ValueError(
                f"{self._name} has no chat template; to continue plain text, pass --raw to generate, or call encode"
            )
        if not isinstance(template, str):
            raise ValueError(
                f"{self._name}: chat_template must be text, or a list of objects with a name and a template"
            )
        return template


class TextStream:
    """Decodes tokens as they arrive. After the text of `prompt`, its pieces add up to `decode` of all the tokens.

    A token's text depends on its neighbours: a first token loses its leading space, and bytes join into characters. So
    new tokens are decoded behind the last ones shown, and are held back while a later one could still change them.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = ()) -> None:
        self._backend = tokenizer._backend
        self._special = {token for token, added in self._backend.get_added_tokens_decoder().items() if added.special}
        self._shown = list(prompt)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        """The text that is settled now, which may be none."""
        spelling = self._backend.id_to_token(token)
        if spelling is None or token in self._special:
            return ""
        self._held.append(token)
        # A run of byte tokens is decoded as a whole: one stray byte turns all of it into U+FFFD.
        in_a_run = _BYTE_TOKEN.fullmatch(spelling)
        in_a_character = self._backend.decode(self._held).endswith("\ufffd")
        return "" if in_a_run or in_a_character else self.flush()

    def flush(self) -> str:
        """The text that was held back."""
        if not self._held:
            return ""
        before, after = self._backend.decode(self._shown), self._backend.decode(self._shown + self._held)
        # A stray byte can spoil a run that began in the prompt, whose text is past changing.
        text = after[len(before) :] if after.startswith(before) else self._backend.decode(self._held)
        self._shown, self._held = self._held, []
        return text
