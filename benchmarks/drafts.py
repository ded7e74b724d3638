"""Counts how many drafts are accepted: those of SmolLM2-135M for SmolLM2-360M, and those of lookup in an edit.

The counts hardly depend on the device, so a CPU will do. It downloads both models.
"""

import argparse
from typing import Any
from unittest import mock

from jax_nvfp4 import models
from jax_nvfp4.models._engine.backoff import Backoff

QUESTIONS = [
    "Explain why the sky is blue.",
    "Write a Python function that checks whether a number is prime.",
    "Give me three tips for a job interview.",
    "Write a short story about a lighthouse keeper.",
]
EDITS = [
    "Rename the variable `t` to `total` in this code, and give the whole code back:\n\n"
    "def mean_length(words):\n    t = 0\n    for word in words:\n        t += len(word)\n"
    "    if not words:\n        return 0\n    return t / len(words)",
    "Correct the spelling, and give the whole text back:\n\n"
    "The comittee met on Tuesday to discuss the new libary. Most members agreed that the old building is too small, "
    "and that it would be cheaper to biuld a new one than to repair it. A decision is expected in the spring.",
]


def acceptance(model: models.Model, draft: Any, prompts: list[list[int]], **settings: Any) -> str:
    """With drafts in every step, whether they pay or not."""
    engine = models.Engine(model, draft=draft, cache_tokens=256 * len(prompts))
    for prompt in prompts:
        engine.submit(prompt, 96, **settings)
    with mock.patch.object(Backoff, "drafts", lambda self, rows: self.most_drafts):
        while engine.busy:
            engine.step()
    counts = engine._loop.scheduler.backoff
    share = counts.accepted / (counts.checks * counts.most_drafts)
    return f"{share:.0%} of drafts accepted, {1 + counts.accepted / counts.checks:.2f} tokens a step"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--draft", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    model, smaller = models.load(options.model), models.load(options.draft)
    tokenizer = models.load_tokenizer(options.model)
    for label, draft, texts, temperature in (
        ("lookup, edits", "lookup", EDITS, 0),
        ("the smaller model, questions", smaller, QUESTIONS, 0),
        ("the smaller model, questions", smaller, QUESTIONS, 0.7),
    ):
        prompts = [tokenizer.encode_chat([{"role": "user", "content": text}]) for text in texts]
        print(f"{label}, temperature {temperature}: {acceptance(model, draft, prompts, temperature=temperature)}")


if __name__ == "__main__":
    main()
