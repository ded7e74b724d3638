"""A model over two processes of two CPU devices each. `test_models_mesh.py` runs this, with an address and a rank."""

import json
import sys

import jax
import numpy as np
from checkpoints import DATA, read

from jax_nvfp4 import models
from jax_nvfp4.models._engine import memory

address, rank = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
)
memory._FREE_IF_UNKNOWN = (3 - int(rank)) * 2**30  # as if the second process's devices were fuller

mesh = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2).T, ("x", "y"))  # the processes' devices alternate
model = models.load(DATA / "qwen2_bf16", mesh=mesh)
tokens = read(DATA / "qwen2_bf16.expected.safetensors")["tokens"].tolist()
out = model.generate([tokens[:-1]], 3, end_tokens=(), top_logprobs=4)
results = {
    "logits": np.asarray(model.logits([tokens]))[0].tolist(),
    "tokens": out.tokens[0],
    "first_top": list(out.top_logprobs[0][0].items()),
    "free_bytes": memory.free_bytes(mesh),
}
jax.distributed.shutdown()  # first, since it waits for both and printing may wait for the reader
print(f"\nresults {json.dumps(results)}")
