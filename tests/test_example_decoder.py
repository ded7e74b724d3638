"""The example decoder against transformers' float32 logits on the same checkpoints."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file

import decoder

DATA = Path(__file__).parent / "data"
CHECKPOINTS = ["qwen3_modelopt", "qwen3_ct", "qwen3_modelopt_mixed", "qwen3_ct_mixed", "qwen3_modelopt_awq"]


def reference(name):
    expected = load_file(DATA / f"{name}.expected.safetensors")
    return expected["tokens"], expected["logits"]


def logits_of(model, tokens, chunk):
    """Feeds `tokens` [B, T] through the step, `chunk` at a time."""
    cache = decoder.empty_cache(model, *tokens.shape)
    pieces = []
    for start in range(0, tokens.shape[1], chunk):
        logits, cache = decoder.step(model, cache, jnp.asarray(tokens[:, start : start + chunk]), start)
        pieces.append(logits)
    return np.concatenate(pieces, axis=1)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_decoding_token_by_token_matches_the_reference(name):
    tokens, expected = reference(name)
    logits = logits_of(decoder.load(DATA / name), tokens[None], chunk=1)
    assert relative_error(logits[0], expected) <= 3e-2


def test_a_batch_fed_in_chunks_matches_the_reference():
    tokens, expected = reference("qwen3_ct")
    logits = logits_of(decoder.load(DATA / "qwen3_ct"), np.stack([tokens[::-1], tokens]), chunk=12)
    assert relative_error(logits[1], expected) <= 3e-2


def test_generate_follows_the_most_likely_tokens_until_a_stop():
    model = decoder.load(DATA / "qwen3_modelopt")
    prompt = reference("qwen3_modelopt")[0][:16].tolist()
    new = list(decoder.generate(model, prompt, 8))

    logits = logits_of(model, np.array([prompt + new]), chunk=1)[0, 15:-1]
    # The prompt was fed in one piece there and token by token here, so a near tie may go either way.
    np.testing.assert_allclose(logits[np.arange(8), new], logits.max(axis=1), atol=0.1)
    assert list(decoder.generate(model, prompt, 8, stop={new[4]})) == new[: new.index(new[4])]
    with pytest.raises(ValueError, match="prompt is empty"):
        next(decoder.generate(model, [], 8))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "qwen3_moe"}, "model_type 'qwen3_moe'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "RoPE type 'yarn'"),
        ({"rope_parameters": None, "rope_scaling": {"type": "linear"}}, "RoPE type 'linear'"),
        ({"attention_bias": True}, "attention_bias"),
    ],
)
def test_a_model_that_would_decode_wrongly_is_refused(tmp_path, change, message):
    settings = json.loads((DATA / "qwen3_ct" / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | change))
    with pytest.raises(ValueError, match=message):
        decoder.load(tmp_path)
