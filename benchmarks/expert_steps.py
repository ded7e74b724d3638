"""Times the decode steps of Qwen3-30B-A3B and gpt-oss-20b, with random weights, beside their floors."""

import argparse
import itertools
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from model import BATCHES, kernel_us, mid_decode
from model_files import GPT_OSS_20B, QWEN3_30B, Shape, write_config
from random_weights import drawn
from with_jax import read_rate

import jax_nvfp4
from jax_nvfp4 import QuantizedWeight, models
from jax_nvfp4._weight.convert import from_dense
from jax_nvfp4.models import _config, _decoder
from jax_nvfp4.models._engine import batch as _batch

# The shape, the format of the experts, and that of attention and the tables. Routers are bf16.
MODELS = {"qwen3-30b": (QWEN3_30B, "nvfp4", "nvfp4"), "gpt-oss-20b": (GPT_OSS_20B, "MXFP4", "bf16")}
BYTES_PER_WEIGHT = {"nvfp4": 9 / 16, "MXFP4": 17 / 32, "bf16": 2}  # in a file


def random_model(shape: Shape, expert_format: str, format: str) -> models.Model:
    """What `load` would make, but drawn on the device. No weight has a mean, which would favour some experts."""
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), shape)
        config = _config.from_folder(Path(folder))
    family, rng, seeds = config.family, np.random.default_rng(0), itertools.count()
    hidden, inner, experts = shape.hidden, shape.intermediate, shape.experts
    q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim

    def ones(*size: int, dtype: Any = jnp.bfloat16) -> jax.Array:
        return jax.device_put(np.ones(size, dtype))

    def bias(*size: int) -> jax.Array | None:
        return jax.device_put(rng.normal(0, 0.01, size).astype(jnp.bfloat16)) if family.experts.biases else None

    def layer(attention: _decoder.Attention) -> _decoder.Layer:
        router = from_dense(rng.normal(0, hidden**-0.5, (experts, hidden)).astype(jnp.bfloat16))
        gate_up = drawn(expert_format, (experts, hidden, 2 * inner), next(seeds), joined=expert_format == "nvfp4")
        down = drawn(expert_format, (experts, inner, hidden), next(seeds))
        return _decoder.Layer(
            attention=attention,
            attention_norm=ones(hidden),
            qkv=drawn(format, (hidden, q + 2 * kv), next(seeds), joined=True),
            qkv_bias=bias(q + 2 * kv),
            q_norm=ones(shape.head_dim) if family.qk_norm else None,
            k_norm=ones(shape.head_dim) if family.qk_norm else None,
            k_scale=ones(dtype=np.float32),
            v_scale=ones(dtype=np.float32),
            sinks=ones(shape.heads, dtype=np.float32) if family.sinks else None,
            out=drawn(format, (q, hidden), next(seeds)),
            out_bias=bias(hidden),
            mlp_norm=ones(hidden),
            router=_decoder.Router(router, bias(experts), shape.top_k, normalize=True),
            mlp=_decoder.Mlp(gate_up, bias(experts, 2 * inner), down, bias(experts, hidden), family.glu),
        )

    embedding, head = (drawn(format, (hidden, shape.vocabulary), next(seeds), gain=gain) for gain in (hidden**0.5, 1))
    weights = _decoder.Weights(embedding, list(map(layer, config.attention)), ones(hidden), head, config.eps)
    return models.Model(config, weights, np.dtype(jnp.float8_e4m3fn if config.quantized_cache else jnp.bfloat16))


@jax.jit
def _noise(like: jax.Array) -> jax.Array:
    return jax.random.normal(jax.random.key(0, impl="rbg"), like.shape).astype(like.dtype)


def _start(model: models.Model, shape: Shape, sequences: int) -> tuple[_batch.Batch, _batch.State, _batch.Request]:
    """As after the prompts, but with random keys and values. It is the same at every call."""
    batch, state, request = mid_decode(model, shape, sequences)
    pages = _noise(state.cache[0][0])
    return batch, state._replace(cache=jax.device_put([(pages, pages)] * shape.layers, may_alias=False)), request


def timed_steps(model: models.Model, shape: Shape, sequences: int) -> tuple[float, np.ndarray]:
    """A step's milliseconds in `generate`'s loop, from its tokens' arrival after the first few; and all the tokens."""
    batch, state, request = _start(model, shape, sequences)
    steps = [(time.perf_counter(), tokens) for tokens, _ in batch.decode(state, request, shape.steps)]
    arrivals, tokens = zip(*steps, strict=True)
    steady = arrivals[_batch.GPU_STEPS :]
    return (steady[-1] - steady[0]) / (len(steady) - 1) * 1e3, np.array(tokens)[:, :sequences]


def chosen_experts(model: models.Model, shape: Shape, sequences: int, tokens: np.ndarray) -> np.ndarray:
    """The ids of the steps that gave `tokens`, [steps, layers, sequences, top_k]. It takes those steps again."""
    batch, state, request = _start(model, shape, sequences)
    chosen: list[np.ndarray] = []

    def route(*arguments: Any, **options: Any) -> Any:
        ids, gates = jax_nvfp4.route(*arguments, **options)
        jax.debug.callback(lambda ids: chosen.append(np.array(ids)[:sequences, 0]), ids, ordered=True)
        return ids, gates

    step = jax.jit(lambda *arguments: _batch.advance.__wrapped__(*arguments, 1), donate_argnums=1)
    with mock.patch.object(_decoder, "route", route):
        for expected in tokens:
            state, _ = step(batch.weights, state, batch.rope, request)
            # The reference's sums depend on its program, so on the CPU a near tie may go another way.
            if jax.default_backend() == "gpu" and not np.array_equal(np.asarray(state.tokens)[:sequences], expected):
                raise RuntimeError("the steps gave other tokens when they were taken again")
    jax.effects_barrier()
    return np.reshape(chosen, (len(tokens), shape.layers, sequences, shape.top_k))


def _file_bytes(tree: Any) -> float:
    """Without the padding and the global scales."""
    parts = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, QuantizedWeight))
    return sum(
        np.prod(part.shape) * (BYTES_PER_WEIGHT[part.format] if isinstance(part, QuantizedWeight) else part.itemsize)
        for part in parts
    )


def step_bytes(model: models.Model, shape: Shape, sequences: int, distinct: float, context: float) -> float:
    """What a step must read, with `distinct` experts in each layer and `context` tokens in each sequence."""
    weights = model._weights.tree()
    per_token = 2 * shape.kv_heads * shape.head_dim * model._kv_dtype.itemsize
    total = _file_bytes((weights.norm, weights.head)) + _file_bytes(weights.embedding) * sequences / shape.vocabulary
    for layer in weights.layers:
        total += _file_bytes(layer._replace(mlp=None)) + _file_bytes(layer.mlp) * distinct / shape.experts
        total += sequences * min(context, layer.attention.window or context) * per_token
    return total


def measure_steps(model: models.Model, shape: Shape, sequences: int, bytes_per_us: float) -> dict[str, float]:
    milliseconds, tokens = timed_steps(model, shape, sequences)
    timed = np.arange(_batch.GPU_STEPS + 1, shape.steps)
    ids = chosen_experts(model, shape, sequences, tokens)[timed]
    distinct = np.mean([len(np.unique(layer)) for step in ids for layer in step])
    size = step_bytes(model, shape, sequences, distinct, context=shape.context + timed.mean())
    figures = {
        "step_ms": milliseconds,
        "floor_ms": size / bytes_per_us / 1e3,
        "read_gb": size / 1e9,
        "distinct_experts": distinct,
        "distinct_if_uniform": shape.experts * (1 - (1 - shape.top_k / shape.experts) ** sequences),
    }
    return {key: round(float(value), 3) for key, value in figures.items()}


def measure(
    names: Sequence[str], batches: Sequence[int], bytes_per_us: float, *, kernels: bool = False, tiny: bool = False
) -> dict[str, Any]:
    """The figures by model and batch size. A model that fails leaves its message under "errors"."""
    figures = {
        "card": jax.devices()[0].device_kind,
        "read_tb_s": round(bytes_per_us / 1e6, 2),
        "models": {},
        "errors": {},
    }

    def measure_model(name: str, shape: Shape, *formats: str) -> None:
        start, model = time.perf_counter(), random_model(shape, *formats)
        for sequences in batches:
            own = measure_steps(model, shape, sequences, bytes_per_us)
            figures["models"].setdefault(name, {})[str(sequences)] = own
            if kernels:
                own["kernel_us"] = kernel_us(model, shape, sequences)
            print(f"{name}, {sequences} ({time.perf_counter() - start:.1f} s): {own}", file=sys.stderr, flush=True)
            if own["distinct_experts"] < 0.85 * own["distinct_if_uniform"]:
                figures["errors"][name] = f"the routing of {sequences} sequences collapsed onto few experts"

    for name in names:
        shape, *formats = MODELS[name]
        try:
            measure_model(name, shape.tiny() if tiny else shape, *formats)
        except Exception as error:
            traceback.print_exc()
            figures["errors"][name] = f"{type(error).__name__}: {error}"
    return figures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES, metavar="SEQUENCES")
    parser.add_argument("--read-tb-s", type=float, help="the card's bandwidth; by default, what XLA reaches")
    parser.add_argument("--kernels", action="store_true", help="also a step's microseconds by kernel")
    parser.add_argument("--layers-per-call", type=int, default=_decoder.LAYERS_PER_CALL, metavar="N")
    parser.add_argument("--tiny", action="store_true", help="shapes small enough for the CPU, to try the script")
    options = parser.parse_args()
    if jax.default_backend() != "gpu" and not options.tiny:
        parser.error("JAX finds no GPU; only --tiny runs without one")
    _decoder.LAYERS_PER_CALL = options.layers_per_call
    rate = options.read_tb_s * 1e6 if options.read_tb_s else read_rate(2**24 if options.tiny else 2**32)
    figures = measure(options.models, options.batches, rate, kernels=options.kernels, tiny=options.tiny)
    print(json.dumps(figures, indent=2))
    return bool(figures["errors"])


if __name__ == "__main__":
    sys.exit(main())
