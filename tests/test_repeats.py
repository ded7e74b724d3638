"""Races that only a model of real size brings out, since a product alone in a loop never waits as long for memory."""

import dataclasses

import expert_steps
import numpy as np
import pytest
from oracle import bits
from random_models import random_model


@pytest.mark.parametrize("size", ["tiny", pytest.param("real", marks=pytest.mark.gpu)])
def test_decode_steps_give_the_same_bits_every_time(size):
    """If TMA refills a stage that a warp still reads, about one product of experts in fifty has a few wrong outputs.

    The tiny size finds no race. It lets a machine without a GPU see that this test still fits the engine.
    """
    shape, formats = expert_steps.MODELS["gemma4-26b"]
    shape = shape.tiny() if size == "tiny" else dataclasses.replace(shape, layers=6, vocabulary=6400, steps=65)
    model, sequences = random_model(shape, formats), 2 if size == "tiny" else 64

    def logprobs():
        loop, requests = expert_steps.after_prompts(model, shape, sequences)
        while loop.busy:
            loop.step()
        return np.array([request.logprobs for request in requests])

    first = logprobs()
    assert first.shape == (sequences, shape.steps)
    assert np.isfinite(first).all()
    for _ in range(4):
        np.testing.assert_array_equal(bits(logprobs()), bits(first))
