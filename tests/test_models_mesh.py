"""`load(mesh=)`, on CPU devices and in two processes. `test_gpu_compiler.py` compiles it for four H100s."""

import contextlib
import functools
import itertools
import json
import re

import jax
import numpy as np
import oracle
import pytest
from checkpoints import DATA, TOLERANCE, read
from jax import P
from jax.sharding import AxisType, Mesh
from oracle import bits, relative_error
from test_models_mtp import mtp_logits
from two_processes import run_in_two_processes

import jax_nvfp4
from jax_nvfp4 import models
from jax_nvfp4._weight.select import input_run, select_inputs, select_outputs
from jax_nvfp4.models._engine import capacity, memory, sizes
from jax_nvfp4.models._engine.backoff import Backoff
from jax_nvfp4.models._mesh import collectives, parts
from jax_nvfp4.models._mesh.parts import Share
from jax_nvfp4.models._weights import Mlp, Split

DEVICES = np.array(jax.devices("cpu"))
EXPLICIT = Mesh(DEVICES[:4], ("tp",), axis_types=(AxisType.Explicit,))
AUTOMATIC = Mesh(DEVICES[:4].reshape(2, 1, 2), ("x", "y", "z"))
THREE = Mesh(DEVICES[:4:-1], ("tp",), axis_types=(AxisType.Explicit,))  # without the default device
FAMILY_TOLERANCE = 2.5e-2  # as without a mesh
SMALL, QWEN = "qwen2_bf16", "qwen35moe_Q4_K_M.gguf"


@functools.cache
def load(name, mesh):
    return models.load(DATA / name, mesh=mesh, kv_dtype="bfloat16")


def expected(name):
    return read(DATA / f"{name.removesuffix('.gguf')}.expected.safetensors")


def log_softmax(logits):
    return logits - np.logaddexp.reduce(np.float64(logits), axis=-1, keepdims=True)


# Parts


@pytest.mark.parametrize("tiled", [False, True])
def test_every_head_is_on_one_device_with_its_own_group(tiled):
    for groups, size, count in itertools.product(range(1, 7), (1, 2, 3, 7), range(1, 10)):
        heads, shares = groups * size, [Share(rank, count) for rank in range(count)]
        own_groups, own = map(np.stack, zip(*(s.of_heads(groups, heads, tiled) for s in shares), strict=True))
        assert sorted(own[own >= 0]) == list(range(heads))
        # The kernels find a head's group from its place in the part.
        places, held = np.arange(own.shape[1]), own_groups.shape[1]
        found = own_groups[:, places % held if tiled else places // (len(places) // held)]
        assert (found == (own % groups if tiled else own // size))[own >= 0].all()
        if heads % count == 0 and (groups % count == 0 or count % groups == 0):
            assert (own >= 0).all()


@pytest.mark.parametrize("format", ["Q4_1", "Q6_K", "nvfp4"])  # the models' tests have other layouts of side data
def test_selected_inputs_and_outputs_keep_their_values(format):
    w, values = oracle.random_weight(format, 512, 70)
    run, outputs = input_run(format), np.array([69, 0, 33])
    inputs = (np.array([3, -1, 0])[:, None] * run + np.arange(run)).ravel()
    part = select_outputs(jax.device_get(select_inputs(jax.device_get(w), inputs)), outputs)
    want = np.where(inputs[:, None] >= 0, values[inputs][:, outputs], 0)
    np.testing.assert_allclose(jax_nvfp4.dequantize(part), want, rtol=1e-6, atol=1e-7)


def test_the_parts_of_an_mlp_add_up_to_it():
    """What no checkpoint here has: a gate and an up apart, biases, and a width that ends inside a block."""
    (gate, a), (down, b) = oracle.random_weight("bf16", 8, 200), oracle.random_weight("fp8_block", 200, 8)
    biases, last = oracle.activations((2, 200), "f4"), oracle.activations(8, "f4")
    mlp = Mlp(norm=None, gate_up=(gate, gate), gate_up_bias=tuple(biases), glu="silu", down=down, down_bias=last)
    total = 0
    for rank in range(3):
        part = parts._by_features(jax.device_get(mlp), Share(rank, 3))
        g, u = (np.float64(jax_nvfp4.dequantize(w)) + c for w, c in zip(part.gate_up, part.gate_up_bias, strict=True))
        total += (g * u) @ np.float64(jax_nvfp4.dequantize(part.down)) + part.down_bias
    assert relative_error(total, ((a + biases[0]) * (a + biases[1])) @ b + last) <= 1e-6


def test_a_cut_through_a_block_is_refused_with_the_counts_that_work():
    """Four query heads of 64, whose output projection has blocks of 128."""
    [layer, _] = jax.device_get(load(SMALL, None)._network.weights.tree().layers)
    layer = layer._replace(out=jax.eval_shape(lambda: jax_nvfp4.from_gguf(np.zeros((128, 210), "u1"), "Q6_K")))
    with pytest.raises(ValueError, match=r"mesh has 4 devices, .* 4 query heads of 64 .* Q6_K .* of 1, 2 or 3 devices"):
        parts.of_layer(layer, Share(0, 4))


def test_a_sum_has_the_order_of_the_devices_at_any_size(monkeypatch):
    monkeypatch.setattr(collectives, "_MOST_GATHERED_BYTES", 1000)
    rng, axes = np.random.default_rng(0), AUTOMATIC.axis_names
    terms = (rng.normal(size=(4, 7, 33)) * 10.0 ** rng.integers(-3, 4, (4, 7, 33))).astype("f4")
    want = ((terms[0] + terms[1]) + terms[2]) + terms[3]

    def on_device(own):
        return collectives.add_up(Split(AUTOMATIC, 0), own[0])[None]

    add_up = jax.jit(jax.shard_map(on_device, mesh=AUTOMATIC, in_specs=P(axes), out_specs=P(axes)))
    for rows in (1, 7):
        assert ("all_to_all" in add_up.lower(terms[:, :rows]).as_text()) == (rows == 7)
        np.testing.assert_array_equal(bits(add_up(terms[:, :rows])), bits(np.stack([want[:rows]] * 4)))


# Models


@pytest.mark.parametrize(
    ("name", "mesh", "is_set"),
    [
        ("gpt_oss_mxfp4", THREE, False),  # biases and sinks; a device with no heads, and 8 experts in 9 places
        ("qwen3_modelopt_awq", EXPLICIT, True),  # smoothing; KV heads on two devices each; 38 blocks of an MLP
        ("gemma4_moe_modelopt", AUTOMATIC, True),  # norms after the sums, two MLPs, and a tied head that is scaled
        (QWEN, EXPLICIT, False),  # a delta net with tiled heads, half blocks of K-quants, and a shared expert
    ],
)
def test_logits_match_the_producer(name, mesh, is_set):
    want = expected(name)
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        got = load(name, mesh).logits(want["tokens"][None])
    assert got.is_fully_replicated and got.shape == (1, *want["logits"].shape)
    assert relative_error(np.asarray(got)[0], want["logits"]) <= (TOLERANCE if "awq" in name else FAMILY_TOLERANCE)


def test_the_logits_of_an_mtp_head_match_the_reference():
    want = expected(QWEN)
    assert relative_error(mtp_logits(load(QWEN, EXPLICIT), want["tokens"]), want["logits_mtp"]) <= FAMILY_TOLERANCE


def test_a_device_holds_its_share_of_the_weights_and_of_the_cache():
    network = load("qwen3_modelopt_awq", EXPLICIT)._network
    leaves, [(_, (page, _)), _] = network.weights.leaves, memory.entries(network, network.config.mixers)
    held = [sum(leaf.addressable_data(device).nbytes for leaf in leaves) for device in range(4)]
    assert max(held) < 0.4 * (DATA / "qwen3_modelopt_awq/model.safetensors").stat().st_size
    assert page.sharding.shard_shape(page.shape) == (1, 64, 1, 128)
    assert memory.block_bytes(memory.entries(network, network.config.mixers)) == {0: 2 * 2 * 64 * 128 * 2}


@pytest.fixture
def always_drafts(monkeypatch):
    monkeypatch.setattr(Backoff, "drafts", lambda self, rows: self.most_drafts)
    monkeypatch.setattr(sizes, "decode_rows", lambda _: 2)


@contextlib.contextmanager
def compilations():
    names = []

    def listener(event, seconds, fun_name=None, **_):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield names
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def finish(engine):
    while engine.busy:
        engine.step()


@pytest.mark.slow
def test_an_engine_with_mtp_copies_pages_and_states_and_compiles_each_program_once(always_drafts):
    model, want = load(QWEN, EXPLICIT), expected(QWEN)
    engine = models.Engine(model, max_sequences=2, cache_tokens=256, draft="mtp")
    engine._loop.scheduler.capacity.fix_states(2)
    prompt = want["tokens"][:70].tolist()
    with compilations() as names:
        requests = [engine.submit(prompt, 5, temperature=1.0, end_tokens=()) for _ in "ab"]  # which share a prefix
        finish(engine)
    assert [names.count(f"jit({name})") for name in ("prefill", "decode", "copy_blocks")] == [1, 1, 2]
    rows = log_softmax(np.asarray(model.logits([prompt + requests[0].tokens]))[0, 69:-1])
    for request in requests:
        np.testing.assert_allclose(request.logprobs, rows[range(5), request.tokens], atol=0.1)


def test_a_draft_without_a_mesh_agrees_with_its_model_while_the_cache_grows(always_drafts, monkeypatch):
    monkeypatch.setattr(capacity, "LEAST_PAGES", 1)
    monkeypatch.setattr(capacity, "_EXPECTED_TOKENS", 0)
    prompt = expected(SMALL)["tokens"][:50].tolist()
    with jax.set_mesh(AUTOMATIC):
        model = load(SMALL, AUTOMATIC)
        engine = models.Engine(model, draft=load(SMALL, None))
        request = engine.submit(prompt, 25, end_tokens=())
        finish(engine)
        want = np.asarray(model.logprobs([prompt + request.tokens]))[0, 49:]
    np.testing.assert_allclose(request.logprobs, want, atol=0.1)
    counts, runner = engine._loop.scheduler.backoff, engine._loop.runner
    assert counts.accepted > 2 * counts.checks
    for leaf in jax.tree.leaves(runner.cache):
        assert len(leaf) == 2 and leaf.addressable_data(0).shape[2] == leaf.shape[2] // 4


def test_mistakes():
    with pytest.raises(TypeError, match="mesh is 4; it must be a Mesh of devices"):
        models.load(DATA / SMALL, mesh=4)
    with pytest.raises(TypeError, match="mesh is AbstractMesh"):
        models.load(DATA / SMALL, mesh=EXPLICIT.abstract_mesh)
    for mesh, where in ((None, "no mesh"), (EXPLICIT, "Mesh")):
        with pytest.raises(ValueError, match=f"generate: the draft is on Mesh.*, but the model is on {where}"):
            load(SMALL, mesh).generate([[1]], draft=load(SMALL, AUTOMATIC))


@pytest.mark.slow
def test_two_processes_plan_alike_and_get_whole_results():
    outputs = run_in_two_processes("model_in_two_processes.py")
    first, second = (json.loads(re.search(rb"\nresults (.+)", output)[1]) for output in outputs)
    assert first == second and first["free_bytes"] == 2 * 2**30
    want = expected(SMALL)["logits"]
    assert relative_error(np.array(first["logits"]), want) <= TOLERANCE
    tokens, logprobs = map(list, zip(*first["first_top"], strict=True))
    np.testing.assert_allclose(logprobs, log_softmax(want[-2])[tokens], atol=0.05)
    assert first["tokens"][0] == want[-2].argmax() and len(first["tokens"]) == 3
