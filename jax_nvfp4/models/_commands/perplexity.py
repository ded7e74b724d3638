"""`jax-nvfp4 perplexity`: how well a model predicts a text, and how far it is from another model."""

import argparse
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from jax_nvfp4.models import _load, _source
from jax_nvfp4.models._commands import inputs
from jax_nvfp4.models._model import Model
from jax_nvfp4.models._text.load import load_tokenizer
from jax_nvfp4.models._text.tokenizer import Tokenizer

DEFAULT_WINDOW = 2048
_SECONDS_BETWEEN_REPORTS = 10

Scores = dict[str, NDArray[np.float64]]  # each with a value per predicted token


def perplexity(options: argparse.Namespace) -> None:
    """Whatever can be checked without the weights is checked first."""
    text = "".join(inputs.lines(options.file))
    path, config = _source.find(options.model, options.revision)
    tokenizer = load_tokenizer(options.tokenizer or path)
    tokens = tokenizer.encode(text, add_special_tokens=False)

    reference_path, context = None, config.context
    if options.reference == options.model:  # at the same revision, to measure what --quantize or --kv-dtype costs
        reference_path = path
    elif options.reference is not None:
        reference_path, reference_config = _source.find(options.reference)
        context = min(context, reference_config.context)
        if options.tokenizer is None:
            _check_same_tokens(reference_path, text, tokens)

    size = min(DEFAULT_WINDOW, context) if options.window is None else options.window
    if not 2 <= size <= context:
        raise ValueError(f"--window is {size}; it must be from 2 to the context of {context} tokens")
    windows = _windows(tokens, _start_of_text(tokenizer), size)
    if not windows:
        raise ValueError(f"{inputs.describe(options.file)} has {len(tokens)} tokens, which leaves none to predict")

    model = inputs.load_model(path, options)
    reference = None if reference_path is None else _load.load(reference_path, strict=options.strict)
    _print_report(_score_all(windows, model, reference), len(windows), size)


def _check_same_tokens(reference: Path, text: str, tokens: list[int]) -> None:
    if load_tokenizer(reference).encode(text, add_special_tokens=False) != tokens:
        raise ValueError(f"the tokenizer of {reference} gives other tokens; KL needs two models of one vocabulary")


def _start_of_text(tokenizer: Tokenizer) -> list[int]:
    """What the tokenizer puts before a text: BOS, or nothing."""
    bare, whole = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return whole[: whole.index(bare[0])] if bare else []


def _windows(tokens: list[int], start: list[int], size: int) -> list[list[int]]:
    """Runs of the text that do not overlap, each behind `start`. A window's first token is given, not predicted."""
    step = size - len(start)
    windows = [start + tokens[first : first + step] for first in range(0, len(tokens), step)]
    return [window for window in windows if len(window) > 1]


def _score_all(windows: list[list[int]], model: Model, reference: Model | None) -> Scores:
    results, last_report = [], time.monotonic()
    for done, window in enumerate(windows, 1):
        results.append(_score(np.array([window]), model, reference))
        if any(np.isnan(values).any() for values in results[-1].values()):
            raise FloatingPointError(
                f"the logits of window {done} are NaN; a checkpoint holds a NaN, or its activations overflow"
            )
        if done < len(windows) and time.monotonic() - last_report > _SECONDS_BETWEEN_REPORTS:
            print(f"{done} of {len(windows)} windows", file=sys.stderr, flush=True)
            last_report = time.monotonic()
    return {name: np.concatenate([result[name] for result in results]) for name in results[0]}


def _score(window: NDArray[np.int64], model: Model, reference: Model | None) -> Scores:
    if reference is None:
        scores = {"logprob": model.logprobs(window)[0]}
    else:
        logits, reference_logits = model.logits(window), reference.logits(window)
        if logits.shape != reference_logits.shape:
            raise ValueError(
                f"the model has {logits.shape[-1]} tokens and the reference {reference_logits.shape[-1]}; "
                "KL needs two models of one vocabulary"
            )
        scores = _compare(logits, reference_logits, window[0, 1:])
    return {name: np.asarray(values, np.float64) for name, values in scores.items()}


@jax.jit
def _compare(logits: jax.Array, reference_logits: jax.Array, targets: jax.Array) -> dict[str, jax.Array]:
    log_q, log_p = jax.nn.log_softmax(logits[0, :-1]), jax.nn.log_softmax(reference_logits[0, :-1])
    positions = jnp.arange(len(targets))
    return {
        "logprob": log_q[positions, targets],
        "reference_logprob": log_p[positions, targets],
        "kl": (jnp.exp(log_p) * (log_p - log_q)).sum(axis=-1),
        "same_top": log_q.argmax(axis=-1) == log_p.argmax(axis=-1),
    }


def _print_report(scores: Scores, windows: int, size: int) -> None:
    rows = {
        "predicted tokens": f"{len(scores['logprob'])}, in {windows} window{'s' * (windows > 1)} of up to {size}",
        "perplexity": f"{np.exp(-scores['logprob'].mean()):.4f}",
    }
    if "kl" in scores:
        rows["reference perplexity"] = f"{np.exp(-scores['reference_logprob'].mean()):.4f}"
        rows["mean KL"] = f"{scores['kl'].mean():.6f}"
        rows["same top token"] = f"{scores['same_top'].mean():.2%}"
    for name, value in rows.items():
        print(f"{name:<21} {value}")
