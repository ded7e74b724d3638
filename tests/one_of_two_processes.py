"""Two layers over two processes of two CPU devices each. `test_sharding.py` runs this, with an address and a rank."""

import sys

import jax
import numpy as np
import oracle
from jax import P
from jax.sharding import AxisType, Mesh

import jax_nvfp4

address, rank = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, int(rank), cluster_detection_method="deactivate", coordinator_bind_address=address
)

(up, a), (down, b) = oracle.random_weight("nvfp4", 80, 192), oracle.random_weight("nvfp4", 192, 37)
x = oracle.activations((3, 80), "float32")
with jax.set_mesh(Mesh(np.array(jax.devices()), ("tp",), axis_types=(AxisType.Explicit,))):
    up, down = jax_nvfp4.shard(up, P(None, "tp")), jax_nvfp4.shard(down, P("tp", None))
    cache = jax_nvfp4.PagedKVCache.create(1, 16, 4, 64, sharding=P(None, None, "tp"))
    for leaf in (up._packed, down._packed, cache.k):
        assert sum(part.data.nbytes for part in leaf.addressable_shards) == leaf.nbytes // 2
    out = jax.jit(lambda x, up, down: x @ up @ down)(x, up, down)
print("error", oracle.relative_error(out, x @ a @ b))
jax.distributed.shutdown()
