"""A SwiGLU MLP split over several devices, on an explicit mesh and with `shard_map`. Each needs one all-reduce.

    python examples/tensor_parallel.py

It uses every GPU, or else four CPU devices.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import P
from jax.sharding import AxisType, Mesh

import jax_nvfp4
from jax_nvfp4 import QuantizedWeight, matmul


@jax_nvfp4.chain
def mlp(x: jax.Array, gate_up: QuantizedWeight, down: QuantizedWeight) -> jax.Array:
    """On an explicit mesh this is all there is to write: the weights' types say how they are split."""
    return matmul(matmul(x, gate_up, swiglu=True), down, out_dtype=jnp.float32)


def mlp_on_shards(x: jax.Array, gate_up: QuantizedWeight, down: QuantizedWeight) -> jax.Array:
    """Inside `shard_map` each weight is its own shard, so the result is a part of the sum."""
    return jax.lax.psum(mlp(x, gate_up, down), "tp")


def main(devices: Sequence[jax.Device], features: int = 512, hidden: int = 1536) -> float:
    """Prints how far each form is from the result on one device, and returns the larger distance."""
    rng = np.random.default_rng(0)
    gate, up, down = (
        jax_nvfp4.quantize(rng.normal(0, k**-0.5, (k, n)), method="absmax")
        for k, n in ((features, hidden), (features, hidden), (hidden, features))
    )
    gate_up = jax_nvfp4.interleave(gate, up)  # each gate lies beside its partner, so a split keeps them together
    x = rng.normal(size=(8, features)).astype(jnp.bfloat16)
    alone = np.asarray(jax.jit(mlp)(x, gate_up, down))

    with jax.set_mesh(Mesh(np.array(devices), ("tp",), axis_types=(AxisType.Explicit,))):
        weights = jax_nvfp4.shard(gate_up, P(None, "tp")), jax_nvfp4.shard(down, P("tp", None))
        specs = jax.tree.map(lambda leaf: leaf.sharding.spec, weights)
        forms = {"explicit mesh": mlp, "shard_map": jax.shard_map(mlp_on_shards, in_specs=(P(), *specs), out_specs=P())}
        errors = []
        for name, form in forms.items():
            split = np.asarray(jax.jit(form)(x, *weights))
            errors.append(float(np.linalg.norm(split - alone) / np.linalg.norm(alone)))
            print(f"{name} over {len(devices)} devices: relative difference from one device {errors[-1]:.1e}")
    return max(errors)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main(jax.devices())
