"""SentencePiece's BPE, as Llama 2 and Mistral use it, in the terms of `tokenizers`."""

import tokenizers
from tokenizers import decoders, pre_tokenizers

SPACE = "▁"


def mark_spaces(backend: tokenizers.Tokenizer, prefix: str) -> None:
    """Makes a tokenizer write a space as `▁`, and put one before a text that does not begin with a space.

    `prefix` says where: "first" at the very start, "always" after each special token too, or "never".
    """
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme=prefix, split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps if prefix == "never" else [*steps, decoders.Strip(" ", left=1)])


def merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """BPE's list of merges, from the scores of the ordinary tokens in the order of their ids.

    SentencePiece has no such list. It joins whichever two neighbours make the token of the highest score.
    """
    return [
        (token[:cut], token[cut:])
        for token in sorted(scores, key=scores.__getitem__, reverse=True)
        for cut in reversed(range(1, len(token)))
        if token[:cut] in scores and token[cut:] in scores
    ]
