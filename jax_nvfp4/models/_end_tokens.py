"""The tokens that end a generation. Files often name only one of a model's, so llama.cpp knows them by their text."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from jax_nvfp4._io.settings import Settings

if TYPE_CHECKING:
    from jax_nvfp4._io.gguf_files import Part

_ENDS = (
    # The end of a text
    *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<\uff5cend▁of▁sentence\uff5c>"),
    # The end of a turn
    *("<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eot|>", "<|end|>", "<|return|>", "<|flush|>", "[e~["),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<EOT>", "_<EOT>", "[EOT]"),
    # The end of a call to a tool
    *("<|eom_id|>", "<|call|>", "<|calls|>", "<|tool_response>"),
    # In models of code: padding, and the start of another repository or file
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    *(
        "<|fim_repo|>",
        "<|repo_name|>",
        "<fim-repo>",
        "<REPO>",
        "<reponame>",
        "<|file_sep|>",
        "<|plamo:file_separator|>",
    ),
)
_GGUF_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


def by_text(token_id: Callable[[str], int | None]) -> list[int]:
    """Those of a vocabulary, which `token_id` looks a text up in."""
    found = {text: token for text in _ENDS if (token := token_id(text)) is not None}
    if found.keys() >= {"<|return|>", "<|call|>"} or found.keys() >= {"<|flush|>", "<|calls|>"}:
        found.pop("<|end|>", None)  # in gpt-oss's format it parts the reasoning from the answer
    if "<|tool_response>" in found:
        found.pop("</s>", None)  # in Gemma 4 it is the HTML tag
    return list(found.values())


def of_folder(config: Settings) -> list[int]:
    """Those that `config`, a config.json, lists at either level, and those of the generation_config.json beside it."""
    ends: list[int] = []
    generation = Settings.read(config.file.with_name("generation_config.json"))
    for settings in (config, config.section("text_config"), generation):
        value = settings.get("eos_token_id", [])
        tokens = value if isinstance(value, list) else [value]
        if any(type(token) not in (int, float) or token % 1 != 0 for token in tokens):
            raise settings.error("eos_token_id", "it must be an integer or a list of them")
        ends += map(int, tokens)
    return ends


def of_gguf(metadata: "Part") -> list[int]:
    """Those that a GGUF file's metadata names, and those of its vocabulary."""
    named = {role: metadata.integer(f"tokenizer.ggml.{role}_token_id") for role in _GGUF_ROLES}
    if named["eos"] is None and metadata.text("tokenizer.ggml.model") == "llama":
        named["eos"] = 2  # SentencePiece's default
    ids = {text: token for token, text in enumerate(metadata.strings("tokenizer.ggml.tokens") or [])}
    return [token for token in named.values() if token is not None] + by_text(ids.get)
