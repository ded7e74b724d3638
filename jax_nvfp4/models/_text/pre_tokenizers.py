"""How each byte-level vocabulary cuts a text into words, which BPE then merges within.

A GGUF file holds only a name for these rules, `tokenizer.ggml.pre`. The patterns are those of the models' own
tokenizer.json files.
"""

from typing import NamedTuple


class Rules(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the words of the one before
    nfc: bool = False  # whether the text is put in Unicode's composed form first
    whole_words: bool = False  # whether a word that is in the vocabulary is one token, whatever the merges make of it
    bos: bool = False  # whether a text begins with BOS, if the file does not say


_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"  # the space or the sign that a word may begin with
_WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_DIGIT, _THREE_DIGITS = r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _like_gpt4(number: str, letter: str = r"\p{L}") -> str:
    signs = rf" ?[^\s{letter}\p{{N}}]+[\r\n]*"
    return "|".join([_CONTRACTION, f"{_LEAD}[{letter}]+", number, signs, _WHITESPACE])


def _like_gpt4o(number: str, ending: str = "") -> str:
    """It also cuts where lower case turns to upper."""
    words = [f"{_LEAD}{_UPPER}*{_LOWER}+{ending}", f"{_LEAD}{_UPPER}+{_LOWER}*{ending}"]
    return "|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _WHITESPACE])


_LLAMA3 = Rules((_like_gpt4(_THREE_DIGITS),), whole_words=True, bos=True)
_QWEN2 = Rules((_like_gpt4(_DIGIT),), nfc=True)
_STARCODER = Rules((_DIGIT, _GPT2))

BY_NAME = {
    "deepseek-r1-qwen": _QWEN2,
    "gpt-2": Rules((_GPT2,)),
    "gpt-4o": Rules((_like_gpt4o(_THREE_DIGITS, ending=f"{_CONTRACTION}?"),), whole_words=True),
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "qwen2": _QWEN2,
    "qwen35": Rules((_like_gpt4(_DIGIT, letter=r"\p{L}\p{M}"),), nfc=True),
    "refact": _STARCODER,
    "smaug-bpe": Rules(_LLAMA3.patterns),
    "smollm": _STARCODER,
    "starcoder": _STARCODER,
    "tekken": Rules((_like_gpt4o(_DIGIT),), whole_words=True, bos=True),
}
