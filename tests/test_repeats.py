"""Races that only a model of real size brings out, since a product alone in a loop never waits as long for memory."""

import dataclasses

import expert_steps
import numpy as np
import pytest
from oracle import bits
from random_models import random_model


@pytest.mark.gpu
def test_decode_steps_give_the_same_bits_every_time():
    """If TMA refills a stage that a warp still reads, about one product of experts in fifty has a few wrong outputs."""
    shape, formats = expert_steps.MODELS["gemma4-26b"]
    shape = dataclasses.replace(shape, layers=6, vocabulary=6400, steps=65)
    model = random_model(shape, formats)

    def logprobs():
        batch, state, request = expert_steps.after_prompts(model, shape, sequences=64)
        return np.array([values for _, values in batch.decode(state, request, shape.steps)])

    first = logprobs()
    assert np.isfinite(first).all()
    for _ in range(4):
        np.testing.assert_array_equal(bits(logprobs()), bits(first))
