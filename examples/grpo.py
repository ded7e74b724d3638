"""GRPO with LoRA on SmolLM2 in NVFP4. Asked which of two digits is larger, it learns to begin with the answer.

One model both samples and trains. On a GPU the two agree bit for bit, so the importance ratio is exactly 1.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jax_nvfp4 import models

PROMPTS, SAMPLES, NEW_TOKENS = 4, 8, 2  # in a step; of each prompt; of each sample

Problem = tuple[list[int], Callable[[list[int]], float]]  # a prompt, and the reward of an answer


def comparisons(tokenizer: Any) -> Iterator[Problem]:
    """Half of the reward is for beginning with one of the two numbers, and half for its being the larger."""
    rng = np.random.default_rng(0)
    while True:
        pair = [str(digit) for digit in rng.choice(10, 2, replace=False)]
        question = f"Which is larger, {pair[0]} or {pair[1]}?"

        def reward(tokens: list[int], pair: list[str] = pair) -> float:
            first = tokenizer.decode(tokens)[:1]
            return 0.5 * (first in pair) + 0.5 * (first == max(pair))

        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        yield tokenizer.encode_chat(messages), reward


def loss(adapters: Any, model: models.Model, tokens: Any, sampled: Any, is_new: Any, advantages: Any) -> Any:
    """PPO's clipped objective. `sampled` has the log-probabilities that `generate` returned."""
    ratio = jnp.exp(jnp.where(is_new, model.logprobs(tokens, adapters=adapters) - sampled, 0))
    gain = jnp.minimum(ratio * advantages[:, None], jnp.clip(ratio, 0.8, 1.2) * advantages[:, None])
    return -jnp.mean(gain, where=is_new), ratio


def train(model: models.Model, problems: Iterator[Problem], steps: int, rate: float) -> Iterator[tuple[float, float]]:
    """Yields each step's mean reward, and how far any importance ratio was from 1."""
    adapters, optimizer = model.lora(rank=8), optax.adam(rate)
    state = optimizer.init(adapters)

    @jax.jit  # the model is an argument, or its weights would become constants of the program
    def update(adapters: Any, state: Any, model: models.Model, *batch: Any) -> Any:
        gradients, ratio = jax.grad(loss, has_aux=True)(adapters, model, *batch)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(adapters, changes), state, ratio

    for step in range(steps):
        prompts, judges = zip(*(next(problems) for _ in range(PROMPTS)), strict=True)
        out = model.generate(prompts, NEW_TOKENS, n=SAMPLES, temperature=1.0, seed=step, adapters=adapters)

        # Each row is a prompt and a sample, padded on the right. Position t scores token t + 1.
        tokens = np.zeros((PROMPTS * SAMPLES, max(map(len, prompts)) + NEW_TOKENS), np.int32)
        sampled, is_new = np.zeros(tokens[:, 1:].shape, np.float32), np.zeros(tokens[:, 1:].shape, bool)
        for row, (new, logprobs) in enumerate(zip(out.tokens, out.logprobs, strict=True)):
            prompt = prompts[row // SAMPLES]
            tokens[row, : len(prompt) + len(new)] = prompt + new
            own = row, slice(len(prompt) - 1, len(prompt) - 1 + len(new))
            sampled[own], is_new[own] = logprobs, True

        rewards = np.reshape([judges[row // SAMPLES](new) for row, new in enumerate(out.tokens)], (PROMPTS, SAMPLES))
        advantages = (rewards - rewards.mean(axis=1, keepdims=True)) / (rewards.std(axis=1, keepdims=True) + 1e-4)
        adapters, state, ratio = update(adapters, state, model, tokens, sampled, is_new, advantages.ravel())
        yield float(rewards.mean()), float(jnp.abs(ratio - 1).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    model, tokenizer = models.load(options.model, quantize="nvfp4"), models.load_tokenizer(options.model)
    for step, (reward, gap) in enumerate(train(model, comparisons(tokenizer), options.steps, rate=5e-4)):
        print(f"step {step:3d}  reward {reward:.2f}  largest |ratio - 1| {gap:.1e}", flush=True)


if __name__ == "__main__":
    main()
