"""Whole models against their producers' logits, generation, and the equality of sampling and scoring."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from checkpoints import GGUF_TOLERANCE, TOLERANCE
from oracle import bits, relative_error
from safetensors.numpy import load_file

from jax_nvfp4 import models
from jax_nvfp4.models import _decoder
from jax_nvfp4.models._engine import generate, loop, programs
from jax_nvfp4.models._engine.engine import new_request
from jax_nvfp4.models._engine.plan import Pace
from jax_nvfp4.models._engine.settings import Settings

DATA = Path(__file__).parent / "data"
FOLDERS = ["qwen3_modelopt", "qwen3_ct", "qwen3_modelopt_mixed", "qwen3_ct_mixed", "qwen3_modelopt_awq"]
FOLDERS += ["qwen2_bf16", "llama3_bf16", "qwen3_fp8_yarn"]
FILES = {"qwen3_Q4_K_M": "qwen3_Q4_K_M.gguf", "llama_Q5_K_M": "llama_Q5_K_M-00001-of-00002.gguf"}


@functools.cache
def load(name, kv_dtype="bfloat16"):
    return models.load(DATA / FILES.get(name, name), kv_dtype=kv_dtype)


def expected(name):
    return load_file(DATA / f"{name}.expected.safetensors")


def prompts(*lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(3, 320, length).tolist() for length in lengths]


def scored(model, given, out):
    """`logprobs` of the new tokens, from one padded batch."""
    rows = [prompt + new for prompt, new in zip(given, out.tokens, strict=True)]
    width = max(map(len, rows))
    scores = np.asarray(model.logprobs([row + [0] * (width - len(row)) for row in rows]))
    return [scores[i, len(prompt) - 1 : len(rows[i]) - 1] for i, prompt in enumerate(given)]


@pytest.mark.filterwarnings("error:.*does not use")
@pytest.mark.parametrize("name", [*FOLDERS, *FILES])
def test_logits_match_the_producer(name):
    want = expected(name)
    got = load(name).logits(want["tokens"][None])
    assert got.dtype == jnp.float32
    assert relative_error(got[0], want["logits"]) <= (GGUF_TOLERANCE if name in FILES else TOLERANCE)


@pytest.mark.parametrize("name", ["qwen3_modelopt", "qwen3_ct"])
def test_a_declared_fp8_cache_has_the_checkpoints_scales(name):
    want = expected(name)
    got = load(name, None).logits(want["tokens"][None])[0]
    # An FP8 cache with other scales would round differently, and be about 6% away.
    assert relative_error(got, want["logits_fp8kv"]) <= min(4e-2, relative_error(got, want["logits"]))


@pytest.mark.slow
def test_logprobs_are_those_of_the_logits_over_several_calls(monkeypatch):
    monkeypatch.setattr("jax_nvfp4.models._engine.scoring._SCORED_AT_ONCE", 900)
    model, tokens = load("qwen3_ct"), np.array(prompts(*[300] * 4))
    logits = np.asarray(model.logits(tokens), "f8")
    want = np.take_along_axis(logits[:, :-1], tokens[:, 1:, None], -1)[..., 0] - np.logaddexp.reduce(logits, -1)[:, :-1]
    np.testing.assert_allclose(model.logprobs(tokens), want, atol=1e-4)
    for row in (2, 3):  # one is cut between two calls, and the other has a cache to itself
        assert relative_error(model.logits(tokens[row : row + 1, :100])[0], logits[row, :100]) <= 1e-2
    assert model.logprobs(tokens[:, :1]).shape == (4, 0)


def test_greedy_generation_takes_the_likeliest_tokens():
    model, given = load("qwen3_ct"), prompts(1, 60, 135)
    out = model.generate(given, 8, end_tokens=())
    for prompt, new, logprobs, again in zip(given, out.tokens, out.logprobs, scored(model, given, out), strict=True):
        logits = np.asarray(model.logits([prompt + new]))[0, len(prompt) - 1 : -1]
        # XLA's own sums depend on the shapes, so on the CPU a near tie may go either way.
        np.testing.assert_allclose(logits[np.arange(8), new], logits.max(axis=1), atol=0.1)
        np.testing.assert_allclose(logprobs, again, atol=0.1)


def test_each_sequence_stops_at_its_own_end():
    model, given, seen = load("qwen3_ct"), prompts(5, 9, 20), []
    free = model.generate(given, 10, end_tokens=()).tokens
    end = free[1][3]
    out = model.generate(given, 10, end_tokens=[end], on_token=lambda *event: seen.append(event))
    want = [row[: row.index(end) + 1] if end in row else row for row in free]
    assert out.tokens == want and len({len(row) for row in want}) > 1
    assert [len(row) for row in out.logprobs] == [len(row) for row in want]
    assert out.finish_reasons == ["stop" if end in row else "length" for row in want]
    assert [[token for i, token in seen if i == row] for row in range(3)] == want


@pytest.mark.slow
def test_several_steps_in_a_call_give_the_same_tokens(monkeypatch):
    model, given, results = load("qwen3_ct"), prompts(5, 9, 20), []
    for count in (1, 4):
        monkeypatch.setattr(loop, "steps_per_call", lambda count=count: count)
        results.append(model.generate(given, 11, temperature=1.0, end_tokens=()))
    assert results[0].tokens == results[1].tokens and len(results[1].tokens[0]) == 11
    np.testing.assert_allclose(results[0].logprobs, results[1].logprobs, atol=0.1)


def test_generation_stops_at_the_end_of_the_context():
    model = load("qwen3_ct")
    out = model.generate(prompts(509, 4), 6, end_tokens=())
    assert [len(row) for row in out.tokens] == [3, 6] and out.finish_reasons == ["context", "length"]
    assert model.generate(prompts(3), 0).tokens == [[]] and model.generate([]).tokens == []


def test_sampling_follows_the_seed_and_reports_the_models_own_logprobs():
    model, given = load("qwen3_ct"), prompts(7) * 3
    first, again, other = (
        model.generate(given, 8, temperature=1.5, top_p=0.9, seed=seed, end_tokens=()) for seed in (1, 1, 2)
    )
    assert first.tokens == again.tokens != other.tokens and first.tokens[0] != first.tokens[1]
    np.testing.assert_allclose(first.logprobs, scored(model, given, first), atol=0.1)


def test_settings_may_be_scalars_of_jax_and_numpy():
    model, given = load("qwen3_ct"), prompts(7) * 3
    free = model.generate(given, 8, temperature=1.5, top_p=0.75, seed=1, end_tokens=()).tokens[0]
    settings = {"temperature": jnp.bfloat16(1.5), "top_p": np.array(0.75), "seed": jnp.uint32(1)}
    out = model.generate(given, jnp.int32(8), **settings, end_tokens=jnp.array([free[4]]))
    assert out.tokens[0] == free[: free.index(free[4]) + 1]


def test_a_prompt_with_its_own_seed_keeps_its_samples_in_any_company():
    model, (one, other) = load("qwen3_ct"), prompts(7, 9)
    sample = functools.partial(model.generate, temperature=1.5, end_tokens=())
    first = sample([one, other], [8, 3], n=2, seed=[5, 6]).tokens
    assert [len(row) for row in first] == [8, 8, 3, 3] and first[0] != first[1]
    assert sample([other, one], [3, 8], n=2, seed=np.array([6, 5])).tokens == first[2:] + first[:2]
    assert sample([other, one, one], 8, seed=[1, 5, 5]).tokens[1:] == [first[0]] * 2


def test_each_prompt_has_its_own_filters():
    model, given = load("qwen3_ct"), prompts(7) * 4
    [greedy, *_] = model.generate(given, 8, end_tokens=()).tokens
    filters = {"top_k": [1, None, 0, 10**6], "top_p": [1, 1e-300, 1, 1], "min_p": [0, 0, 1, 0]}
    tokens = model.generate(given, 8, temperature=9.0, **filters, end_tokens=()).tokens
    assert [row == greedy for row in tokens] == [True, True, True, False]


@pytest.mark.parametrize("name", ["top_k", "min_p", "top_p"])
def test_a_filter_without_a_temperature_warns_and_stays_greedy(name):
    model, given = load("qwen3_ct"), prompts(7) * 3
    with pytest.warns(UserWarning, match=f"{name} does nothing at temperature 0"):
        out = model.generate(given, 4, **{name: 2 if name == "top_k" else 0.9})
    assert out.tokens == model.generate(given, 4).tokens


def test_the_top_logprobs_are_the_likeliest_in_order():
    model, given = load("qwen3_ct"), prompts(7)
    out = model.generate(given, 4, top_logprobs=3, end_tokens=())
    logits = np.asarray(model.logits([given[0] + out.tokens[0]]), "f8")[0, 6:-1]
    want = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    for top, token, logprob, row in zip(out.top_logprobs[0], out.tokens[0], out.logprobs[0], want, strict=True):
        assert next(iter(top.items())) == (token, logprob)
        np.testing.assert_allclose(list(top.values()), np.sort(row)[:-4:-1], atol=0.05)
        np.testing.assert_allclose(list(top.values()), row[list(top)], atol=0.05)
    assert model.generate(given, 4).top_logprobs == [[]]


def test_new_lengths_compile_nothing():
    model = load("qwen3_ct")
    model.generate(prompts(5, 9, 20), 9)
    events = []

    def listener(name, seconds, **_):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        model.generate(prompts(100, 2, 31, 77), 11)
        assert "/jax/core/compile/backend_compile_duration" not in events
        jax.jit(lambda: 1)()
        assert "/jax/core/compile/backend_compile_duration" in events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


def step_arguments(model, draft=None, temperature=0, adapters=None):
    """The arrays that `one_step` takes, for three sequences."""
    settings = Settings(20, temperature, top_k=None, top_p=1, min_p=0, seed=0)
    network = model._network.with_adapters("", adapters)
    running = generate.start(network, [new_request(network, "", "", [1], settings) for _ in "abc"], draft)
    plan = running.scheduler.plan()
    running.resize()
    return running.runner.decode_arguments(plan)[:5]


def one_step(*arguments):
    """`programs.decode`, traced anew."""
    return programs.decode.__wrapped__(*arguments, Pace(rounds=1, drafts=0), 0)


def test_a_step_updates_the_cache_in_place():
    arguments = step_arguments(load("qwen3_ct"))
    programs.decode(*arguments, Pace(rounds=1, drafts=0), 0)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(arguments[1]))


@pytest.mark.parametrize("name", ["qwen3_modelopt", "qwen3_ct_mixed", "qwen3_Q4_K_M"])
@pytest.mark.parametrize("layers", [1, 2])
def test_a_layer_is_one_call_on_cuda(name, layers, monkeypatch):
    monkeypatch.setattr(_decoder, "LAYERS_PER_CALL", layers)
    calls = oracle.cuda_calls(functools.partial(one_step), *step_arguments(load(name)))  # which no cache knows
    assert calls == ["chain"] * (2 // layers) + ["matmul", "logsumexp"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate(prompts(3, 513)), r"prompts\[1\] has 513 tokens, but the model's context is 512"),
        (lambda model: model.generate(prompts(512)), r"prompts\[0\] fills the model's context of 512"),
        (lambda model: model.generate([[1], []]), r"prompts\[1\] is empty"),
        (lambda model: model.generate([1, 2]), r"prompts\[0\] has shape \(\); it must be a list of tokens"),
        (lambda model: model.generate(["Hello"]), "it must hold integers"),
        (lambda model: model.generate([[320]]), "holds 320, but the model's tokens are 0 to 319"),
        (lambda model: model.generate([[1]], -1), "max_new_tokens is -1"),
        (lambda model: model.generate([[1]], temperature=float("nan")), "temperature is nan"),
        (lambda model: model.generate([[1]], top_p=0), "top_p is 0"),
        (lambda model: model.generate([[1]], seed=0.5), "seed is 0.5"),
        (lambda model: model.generate([[1]], temperature=jnp.ones(2)), "it must be one number"),
        (lambda model: model.generate([[1]], temperature=10**400), "from 1e-30 to 1e30"),
        (lambda model: model.generate([[1]], seed=jax.random.key(0)), "it must be one integer"),
        (lambda model: jax.grad(lambda t: model.generate([[1]], temperature=t))(1.0), "temperature is traced"),
        (lambda model: model.generate([[1]], end_tokens="100"), "end_tokens is '100'; it must be a collection"),
        (lambda model: model.generate([[1]], end_tokens=b"100"), "end_tokens is b'100'"),
        (lambda model: model.generate([[1]], end_tokens=jnp.int32(2)), "end_tokens is Array"),
        (lambda model: model.generate([[1]], end_tokens=["</s>"]), "end_tokens holds '</s>'"),
        (lambda model: model.generate([[1]], end_tokens=[2.5]), "end_tokens holds 2.5"),
        (lambda model: model.generate([[1]], on_token=[print]), "on_token is"),
        (lambda model: model.generate([[1]] * 2, seed=jax.random.PRNGKey(3)), "looks like a PRNGKey"),
        (lambda model: jax.jit(lambda own: own.generate([[1]]))(model), "generate: it cannot be traced"),
        (lambda model: jax.jit(lambda: model.generate([[1]]))(), "generate: it cannot be traced"),
        (lambda model: jax.jit(lambda own: own.logits([[1]]))(model), "the model is traced; call logits outside"),
        (lambda model: model.generate([[1]] * 3, seed=[1, 2]), "seed has 2 values; .* each of the 3 prompts"),
        (lambda model: model.generate([[1]] * 2, top_k=[0, -1]), r"top_k\[1\] is -1; it must be an integer from 1"),
        (lambda model: model.generate([[1]], min_p=1.5), "min_p is 1.5"),
        (lambda model: model.generate([[1]], n=0), "n is 0"),
        (lambda model: model.generate([[1]], top_logprobs=129), "from 0 to 128"),
        (lambda model: model.generate([[1]], draft="ngram"), "draft is 'ngram'; it must be 'lookup', 'mtp'"),
        (lambda model: model.generate([[1]], draft=load("qwen2_bf16")), "a vocabulary of 96 tokens"),
        (lambda model: model.logits([1, 2]), r"has shape \(2,\); it must be \[sequences, length\]"),
        (lambda model: model.logits([[1, 2], [3]]), "rows of different lengths"),
        (lambda model: model.logprobs([[1, -1]]), "holds -1"),
        (lambda model: model.logprobs(prompts(513)), "has 513 tokens"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(load("qwen3_ct"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "kv_dtype"),
    [
        ("qwen3_modelopt", "float8_e4m3fn"),
        ("qwen3_modelopt", "bfloat16"),
        ("qwen3_modelopt_awq", "bfloat16"),
        ("llama_Q5_K_M", "float8_e4m3fn"),
    ],
)
def test_sampling_equals_scoring_bit_for_bit(name, kv_dtype):
    model, given = load(name, kv_dtype), prompts(250, 1, 400, 129, *range(2, 18))
    crowd = model.generate(given, 24, temperature=1.0, end_tokens=())
    alone = model.generate(given[:1], 24, end_tokens=())
    for some, out in ((given, crowd), (given[:1], alone)):
        for got, want in zip(out.logprobs, scored(model, some, out), strict=True):
            assert np.isfinite(got).all()
            np.testing.assert_array_equal(bits(got), bits(want))
