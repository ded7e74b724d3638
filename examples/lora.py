"""LoRA over a quantized NNX model: the adapters learn, and the NVFP4 weights under them stay frozen."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jax_nvfp4


class MLP(nnx.Module):
    up: Any
    down: Any

    def __init__(self, rngs: nnx.Rngs) -> None:
        self.up = nnx.Linear(64, 256, rngs=rngs)
        self.down = nnx.Linear(256, 64, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(nnx.gelu(self.up(x)))


@nnx.jit
def train_step(model: MLP, optimizer: nnx.Optimizer, teacher: MLP, x: jax.Array) -> jax.Array:
    def loss_of(model: MLP) -> jax.Array:
        return jnp.mean((model(x) - teacher(x)) ** 2)

    loss, gradients = nnx.value_and_grad(loss_of, argnums=nnx.DiffState(0, nnx.LoRAParam))(model)
    optimizer.update(model, gradients)
    return loss


def main(steps: int = 200) -> list[float]:
    rngs, data = nnx.Rngs(0), np.random.default_rng(0)
    model = MLP(rngs)
    # The task: do what the dense model would after a change of rank 4 to its first layer.
    teacher = nnx.clone(model)
    teacher.up.kernel[...] += data.normal(size=(64, 4)) @ data.normal(size=(4, 256)) / 16

    model.up = nnx.LoRA(64, 8, 256, base_module=model.up, rngs=rngs)
    model.down = nnx.LoRA(256, 8, 64, base_module=model.down, rngs=rngs)
    jax_nvfp4.nnx.quantize_model(model)  # after the wrapping, so that it makes the adapters row invariant too
    optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.LoRAParam)

    losses = []
    for step in range(steps):
        x = jnp.asarray(data.standard_normal((64, 64), np.float32))
        losses.append(float(train_step(model, optimizer, teacher, x)))
        if step % 20 == 0 or step == steps - 1:
            print(f"step {step:3d}  loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    main()
