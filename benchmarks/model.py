"""Times a whole model of Qwen3-8B's shape: loading, compiling, decode steps and prefill, beside plain bf16 JAX."""

import argparse
import collections
import contextlib
import gc
import json
import re
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from floors import step_bytes
from model_files import QWEN3_8B, Shape, write_checkpoint

from jax_nvfp4 import models
from jax_nvfp4._base import extension
from jax_nvfp4.models import _decoder
from jax_nvfp4.models._engine import generate, programs
from jax_nvfp4.models._engine.engine import new_request
from jax_nvfp4.models._engine.loop import GPU_STEPS, Loop, steps_per_call
from jax_nvfp4.models._engine.request import Request
from jax_nvfp4.models._engine.settings import Settings

PARTS = ("decode", "prefill", "memory", "kernels", "bf16")
BATCHES = (1, 8, 64)
# A layer's products, in order: without experts, with them, with experts that take kernels of their own, and with the
# resident kernel.
ROLES = (("qkv", "o", "gate_up", "down"), ("qkv", "o", "router", "gate_up", "down"), ("qkv", "o", "router"), ())


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start


def warm_seconds(function: Callable[[], object], repeats: int = 5) -> float:
    """The median, after a first call that compiles."""
    return statistics.median([seconds(function) for _ in range(1 + repeats)][1:])


def loaded(shape: Shape) -> models.Model:
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), shape)
        return models.load(folder)


def prompts(shape: Shape, sequences: int) -> list[list[int]]:
    return np.random.default_rng(1).integers(shape.vocabulary, size=(sequences, shape.context)).tolist()


def step_ms(model: models.Model, shape: Shape, sequences: int, **settings: Any) -> float:
    """From the arrival of `generate`'s tokens, after the first few."""
    arrivals = []

    def arrived(sequence: int, token: int) -> None:
        if sequence == 0:
            arrivals.append(time.perf_counter())

    model.generate(prompts(shape, sequences), shape.steps, **settings, on_token=arrived)
    steady = arrivals[GPU_STEPS:]
    return (steady[-1] - steady[0]) / (len(steady) - 1) * 1e3


def read_gb(model: models.Model, shape: Shape, sequences: int) -> float:
    return float(step_bytes(model, shape, sequences, distinct=0, context=shape.context + shape.steps / 2)) / 1e9


def prefill_ms(model: models.Model, shape: Shape) -> float:
    """A call of `generate` for one token."""
    prompt = prompts(shape, 1)
    return warm_seconds(lambda: model.generate(prompt, 1)) * 1e3


def mid_decode(model: models.Model, shape: Shape, sequences: int) -> tuple[Loop, list[Request]]:
    """`generate`'s loop after the prompts, which are not read: its cache is of zeros."""
    settings = Settings(shape.steps, temperature=0, top_k=None, top_p=1, min_p=0, seed=0)
    requests = [
        new_request(model._network, "benchmark", "a prompt", one, settings) for one in prompts(shape, sequences)
    ]
    loop = generate.start(model._network, requests, draft=None)
    with mock.patch.object(loop.runner, "run", return_value=None):
        while loop.scheduler.waiting or any(one.unread for one in loop.scheduler.running.values()):
            if loop.dispatch().rows:
                raise RuntimeError(f"the GPU has no room for {sequences} sequences")
    return loop, requests


def take_steps(loop: Loop, request: Request, steps: int) -> None:
    """At least so many. The next call is left running."""
    last = len(request.tokens) + steps
    while len(request.tokens) < last:
        loop.step()


def compile_seconds(model: models.Model, shape: Shape) -> float:
    """The first steps of one sequence: tracing, lowering, compiling and running both of their programs."""
    loop, [request] = mid_decode(model, shape, 1)
    return seconds(lambda: take_steps(loop, request, 1 + steps_per_call()))


def memory_ratio(model: models.Model, shape: Shape, sequences: int, others: int) -> float:
    """All that is allocated between steps, plus a step's temporaries, over the weights and the cache."""
    gc.collect()  # earlier loops of `mid_decode` are in reference cycles, with their caches
    loop, _ = mid_decode(model, shape, sequences)
    needed = sum(leaf.nbytes for leaf in jax.tree.leaves((model._network.weights, loop.runner.cache)))
    loop.step()  # the first goes alone
    sizes = programs.decode.lower(*loop.runner.decode_arguments(loop.scheduler.plan())).compile().memory_analysis()
    within = sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return (allocated() - others + within) / needed


def allocated() -> int:
    counters = jax.devices()[0].memory_stats()
    return counters["bytes_in_use"] if counters else sum(array.nbytes for array in jax.live_arrays())


@contextlib.contextmanager
def stage_times() -> Iterator[dict[str, int]]:
    """Gets the nanoseconds of the resident kernel's last launch by stage, each from the barrier before to its own."""
    times: dict[str, int] = collections.defaultdict(int)
    if jax.default_backend() != "gpu":
        yield times
        return
    native = extension.load()
    trace = jax.block_until_ready(jnp.zeros(native.TRACE_WORDS, jnp.uint32))
    native.trace_stages_into(trace.unsafe_buffer_pointer())
    try:
        yield times
    finally:
        native.trace_stages_into(0)
    words = np.asarray(trace)
    stages = words[1:].reshape(-1, 4)[: words[0]]
    for nanoseconds, (_, kind, n, k) in zip(np.diff(stages[:, 0]), stages[1:], strict=True):
        times[f"{n} x {k}" if n else native.STAGE_KINDS[kind]] += int(nanoseconds)


def kernel_us(model: models.Model, shape: Shape, sequences: int) -> dict[str, float]:
    """A step's microseconds by kernel. Kernels overlap, so each answers for the time since the last one ended.

    Gaps are left out, since the profiler turns CUDA graphs off and makes the host slow."""
    loop, requests = mid_decode(model, shape, sequences)
    take_steps(loop, requests[0], 1 + steps_per_call())  # which compiles
    jax.block_until_ready(loop.runner.cache)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with stage_times() as stages, jax.profiler.trace(folder, profiler_options=options):
            steps = loop.dispatch().pace.rounds
            jax.block_until_ready(loop.runner.cache)
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    plane, line = ("/device:GPU", "Stream") if jax.default_backend() == "gpu" else ("/host:CPU", "tf_XLA")
    lines = [one for each in profile.planes if each.name.startswith(plane) for one in each.lines]
    events = sorted((e.end_ns, e.start_ns, e.name) for one in lines if one.name.startswith(line) for e in one.events)
    if not events:
        raise RuntimeError("the profiler saw no kernels; on a GPU it needs CUPTI")

    ours = [re.search(r"jax_nvfp4::.*?(\w+)(?:_|::)kernel", name) for *_, name in events]
    names = [f"{found[1]}_kernel" if found else "XLA and copies" for found in ours]
    products = [i for i, name in enumerate(names) if re.fullmatch("(warp|multistage|warpgroup|wide)_kernel", name)]
    for roles in (([*layer] * shape.layers + ["head"]) * steps for layer in ROLES):
        if len(products) == len(roles):
            for i, role in zip(products, roles, strict=True):
                names[i] = f"{role} ({names[i]})"
    totals: dict[str, float] = collections.defaultdict(float)
    before = events[0][1]
    for (end, start, _), name in zip(events, names, strict=True):
        totals[name] += end - max(start, before)
        before = end
    resident = totals.pop("resident_kernel", 0)
    totals |= {f"{name} (resident_kernel)": resident * own / sum(stages.values()) for name, own in stages.items()}
    return {name: round(total / steps / 1e3, 1) for name, total in sorted(totals.items(), key=lambda item: -item[1])}


def bf16_weights(shape: Shape) -> Any:
    q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim

    def matrix(k: int, n: int) -> jax.Array:
        return jax.random.normal(jax.random.key(k + n, impl="rbg"), (k, n), jnp.bfloat16) * k**-0.5

    hidden, inner = shape.hidden, shape.intermediate
    sizes = [(hidden, q + 2 * kv), (q, hidden), (hidden, 2 * inner), (inner, hidden)]
    gains = [jnp.ones(size, jnp.bfloat16) for size in (hidden, shape.head_dim, shape.head_dim, hidden)]
    layer = [matrix(*size) for size in sizes] + gains
    layers = [[jnp.copy(leaf) for leaf in layer] for _ in range(shape.layers)]
    return matrix(shape.vocabulary, hidden), layers, gains[0], matrix(hidden, shape.vocabulary)


def bf16_step(shape: Shape) -> Any:
    """The same model in plain JAX, over a dense cache. It takes tokens [B, S] and gives the next ones [B, 1]."""

    def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)).astype(x.dtype) * gain

    def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        low, high = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], axis=-1).astype(x.dtype)

    @jax.jit
    def layer(x: jax.Array, weights: Any, kv: Any, start: jax.Array, rope: Any, visible: jax.Array) -> Any:
        qkv, out, gate_up, down, attention_norm, q_norm, k_norm, mlp_norm = weights
        heads = (norm(x, attention_norm) @ qkv).reshape(*x.shape[:2], -1, shape.head_dim)
        q, k, v = jnp.split(heads, [shape.heads, shape.heads + shape.kv_heads], axis=2)
        q, k = rotate(norm(q, q_norm), *rope), rotate(norm(k, k_norm), *rope)
        kv = [jax.lax.dynamic_update_slice_in_dim(old, new, start, axis=1) for old, new in zip(kv, (k, v), strict=True)]
        x += jax.nn.dot_product_attention(q, *kv, mask=visible).reshape(*x.shape[:2], -1) @ out
        gate, up = jnp.split(norm(x, mlp_norm) @ gate_up, 2, axis=-1)
        return x + (jax.nn.silu(gate) * up) @ down, kv

    def step(weights: Any, cache: Any, tokens: jax.Array, start: jax.Array) -> Any:
        embedding, layers, final_norm, head = weights
        positions = start + jnp.arange(tokens.shape[1])
        angles = positions[:, None, None] * 1e6 ** (-jnp.arange(0, shape.head_dim, 2) / shape.head_dim)
        visible = jnp.arange(cache[0][0].shape[1]) <= positions[:, None]
        x, rope, updated = embedding[tokens], (jnp.cos(angles), jnp.sin(angles)), []
        for one, kv in zip(layers, cache, strict=True):
            x, kv = layer(x, one, kv, start, rope, visible)
            updated.append(kv)
        return updated, jnp.argmax(norm(x[:, -1:], final_norm) @ head, axis=-1), positions[-1] + 1

    return jax.jit(step, donate_argnums=1)


def bf16_figures(shape: Shape, batches: Sequence[int]) -> dict[str, Any]:
    def inputs(sequences: int, length: int) -> Any:
        size = (sequences, shape.context + shape.steps, shape.kv_heads, shape.head_dim)
        cache = [[jnp.zeros(size, jnp.bfloat16) for _ in "kv"] for _ in range(shape.layers)]
        return cache, jnp.zeros((sequences, length), jnp.int32), jnp.int32(shape.context - length)

    cases = [(sequences, 1) for sequences in batches] + [(1, shape.context)]
    step, like = bf16_step(shape), jax.eval_shape(lambda: bf16_weights(shape))
    with ThreadPoolExecutor() as pool:
        lowered = (step.lower(like, *jax.eval_shape(lambda case=case: inputs(*case))) for case in cases)
        programs = [pool.submit(one.compile) for one in lowered]
        weights = bf16_weights(shape)

    def milliseconds(program: Any, sequences: int, length: int) -> float:
        cache, tokens, start = inputs(sequences, length)

        def run(count: int) -> Any:
            nonlocal cache, tokens, start
            for _ in range(count):
                cache, *following = program(weights, cache, tokens, start)
                tokens, start = following if length == 1 else (tokens, start)
            return following

        count = 24 if length == 1 else 4
        seconds(lambda: run(3))
        return round(seconds(lambda: run(count)) / count * 1e3, 3)

    *steps, prefill = (milliseconds(program.result(), *case) for program, case in zip(programs, cases, strict=True))
    return {"step_ms": dict(zip(map(str, batches), steps, strict=True)), "prefill_ms": prefill}


def measure(parts: Sequence[str] = PARTS, batches: Sequence[int] = BATCHES, shape: Shape = QWEN3_8B) -> dict[str, Any]:
    """The figures, by batch size where they have one. A part that fails leaves its message under "errors"."""
    figures: dict[str, Any] = {"card": jax.devices()[0].device_kind, "jax": jax.__version__, "errors": {}}

    @contextlib.contextmanager
    def part(name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            figures["errors"][name] = f"{type(error).__name__}: {error}"
        print(f"{name} ({time.perf_counter() - start:.1f} s): {figures.get(name, '')}", file=sys.stderr, flush=True)

    def record(name: str, function: Callable[..., Any], *arguments: Any) -> None:
        with part(name):
            figures[name] = _rounded(function(*arguments))

    def record_each(name: str, function: Callable[..., Any], model: models.Model, *arguments: Any) -> None:
        for sequences in batches:
            with part(name):
                figures.setdefault(name, {})[str(sequences)] = _rounded(function(model, shape, sequences, *arguments))

    model, others = None, allocated()
    if set(parts) - {"bf16"}:
        with part("load_s"), tempfile.TemporaryDirectory() as folder:
            write_checkpoint(Path(folder), shape)
            start = time.perf_counter()
            model = models.load(folder)
            figures["load_s"] = _rounded(time.perf_counter() - start)
    if model:
        record("compile_s", compile_seconds, model, shape)
        if "decode" in parts:
            record_each("step_ms", step_ms, model)
            record_each("read_gb", read_gb, model)
        if "prefill" in parts:
            record("prefill_ms", prefill_ms, model, shape)
        if "memory" in parts:
            record_each("memory_ratio", memory_ratio, model, others)
        if "kernels" in parts:
            record_each("kernel_us", kernel_us, model)
    del model
    if "bf16" in parts:
        record("bf16", bf16_figures, shape, batches)
    return figures


def _rounded(value: Any) -> Any:
    return round(value, 3) if isinstance(value, float) else value


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES, metavar="SEQUENCES")
    parser.add_argument("--layers-per-call", type=int, default=_decoder.LAYERS_PER_CALL, metavar="N")
    parser.add_argument("--tiny", action="store_true", help="a shape small enough for the CPU, to try the script")
    options = parser.parse_args()
    if jax.default_backend() != "gpu" and not options.tiny:
        parser.error("JAX finds no GPU; only --tiny runs without one")
    _decoder.LAYERS_PER_CALL = options.layers_per_call
    figures = measure(options.parts, options.batches, QWEN3_8B.tiny() if options.tiny else QWEN3_8B)
    print(json.dumps(figures, indent=2))
    return bool(figures["errors"])


if __name__ == "__main__":
    sys.exit(main())
