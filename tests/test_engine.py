"""`Engine` on real models. `test_scheduler.py` has far more schedules, on a simulated device.

On the GPU a request must keep its bits. The reference's sums depend on its shapes, so on the CPU a request's
log-probabilities must only be near those of scoring, which a wrong page or state would spoil.
"""

import random
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import bits
from test_models import prompts, scored
from test_models_experts import load
from test_models_mtp import mtp_logits

from jax_nvfp4 import models, sample
from jax_nvfp4._io import progress
from jax_nvfp4.models._engine import capacity, loop, memory, programs, runner, sizes
from jax_nvfp4.models._engine.backoff import Backoff
from jax_nvfp4.models._engine.drafters import Lookup, Newest
from jax_nvfp4.models._engine.rows import Rows

DENSE, WINDOWS, RECURRENT = "qwen3_ct", "gemma4_bf16", "qwen3_5_bf16"


@pytest.fixture
def few_programs(monkeypatch):
    """One shape of decode and three of prefill, in which even these short prompts take several calls."""
    monkeypatch.setattr(sizes, "decode_rows", lambda _: 2)
    monkeypatch.setattr(sizes, "PIECE", 32)
    monkeypatch.setattr(sizes, "MOST_PIECES", 2)
    monkeypatch.setattr("jax_nvfp4.models._engine.scheduler.Scheduler._pace", full_calls)


def full_calls(scheduler, sequences):
    return programs.Pace(loop.GPU_STEPS, scheduler.backoff.drafts(len(sequences)))


def drafts_in_some_calls(rng):
    return mock.patch.object(Backoff, "drafts", lambda self, rows: self.most_drafts * (rng.random() < 0.7))


def finish(engine):
    while engine.busy:
        engine.step()


def random_schedule(engine, rng, count):
    """Gives each request's prompt and settings, and the request. Together they overflow a small cache."""
    made = []
    for _ in range(count):
        earlier = rng.choice([[], *(prompt + request.tokens[: rng.choice([0, 99])] for prompt, _, request in made)])
        prompt = (earlier + rng.choices(range(3, 90), k=rng.choice([0, 9, 70]) if earlier else rng.randint(1, 130)))[
            :190
        ]
        settings = {
            "max_new_tokens": rng.choice([3, 15, 30]),
            "seed": rng.randrange(9),
            "end_tokens": [rng.randrange(90)],
        }
        settings |= rng.choice([{"temperature": 3.0, "top_k": 40, "top_p": 0.9}, {"temperature": 1.0, "min_p": 0.01}])
        made.append((prompt, settings, engine.submit(prompt, **settings)))
        for _ in range(rng.choice([0, 1, 4])):
            engine.step()
        if rng.random() < 0.1:
            rng.choice(made)[2].cancel()
    finish(engine)
    assert not any(pool.used for pool in engine._loop.scheduler.capacity.pools.values())
    return made


def assert_drawn_from_the_model(model, made):
    """By one call of scoring, on the same tokens."""
    rows = [prompt + request.tokens for prompt, _, request in made]
    logits = np.asarray(model.logits([row + [0] * (256 - len(row)) for row in rows]))
    agreed = []
    for (prompt, settings, request), own in zip(made, logits, strict=True):
        positions = len(prompt) - 1 + np.arange(len(request.tokens))
        want = own[positions, request.tokens] - np.logaddexp.reduce(own[positions], axis=-1)
        np.testing.assert_allclose(request.logprobs, want, atol=0.1)
        filters = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
        filters = {name: type(off)(settings.get(name, off)) for name, off in filters.items()}
        again = jax.jit(sample)(own, settings["seed"], np.arange(256, dtype="i4"), **filters)
        agreed += list(np.asarray(again)[positions] == request.tokens)
    assert len(agreed) > 60 and np.mean(agreed) > 0.95


@pytest.mark.slow
@pytest.mark.parametrize(("name", "draft"), [(WINDOWS, "lookup"), (RECURRENT, None), (RECURRENT, "itself")])
def test_a_random_schedule_draws_from_the_model(name, draft, few_programs):
    model, rng = load(name), random.Random(0)
    engine = models.Engine(model, max_sequences=2, cache_tokens=256, draft=model if draft == "itself" else draft)
    engine._loop.scheduler.capacity.fix_states(2)
    with drafts_in_some_calls(rng), mock.patch.object(memory, "copy_blocks", wraps=memory.copy_blocks) as copies:
        made = random_schedule(engine, rng, 7)
    assert copies.called
    assert_drawn_from_the_model(model, made)
    if draft:
        # A model agrees with itself only if the drafter's own pages and states are right, after plain steps too.
        counts = engine._loop.scheduler.backoff
        assert counts.accepted / counts.checks > (2 if draft == "itself" else 0.1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "draft"),
    [
        (DENSE, None),
        (DENSE, "qwen3_modelopt"),
        ("llama_Q5_K_M-00001-of-00002.gguf", "lookup"),
        ("qwen2_bf16", "lookup"),
        ("qwen3moe_modelopt", "lookup"),
        ("gpt_oss_mxfp4", "lookup"),
        ("gemma4_moe_modelopt", RECURRENT),
        (RECURRENT, None),
        (RECURRENT, RECURRENT),
        ("qwen3_5_moe_modelopt", "mtp"),
    ],
)
def test_no_schedule_changes_a_bit(name, draft):
    model, rng = load(name), random.Random(name)
    drafter = draft if draft in (None, "lookup", "mtp") else load(draft)
    with drafts_in_some_calls(rng):
        made = random_schedule(models.Engine(model, max_sequences=4, cache_tokens=320, draft=drafter), rng, 24)
    lone = models.Engine(model, max_sequences=1, cache_tokens=256)
    for prompt, settings, request in made:
        lone._loop._start()  # forgets every prefix
        want = lone.submit(prompt, **settings)
        finish(lone)
        count = len(request.tokens) if request.finish_reason == "cancelled" else None
        assert request.tokens == want.tokens[:count]
        np.testing.assert_array_equal(bits(request.logprobs), bits(want.logprobs[:count]))


def small_engine(name=DENSE, **options):
    """Its page tables are as narrow as those of `generate` on short prompts, so the two share their programs."""
    engine = models.Engine(load(name), **options)
    engine._loop.runner._least_tokens = 1
    return engine


def test_a_request_gets_the_tokens_of_generate_and_leaves_when_cancelled():
    engine, (one, other) = small_engine(), prompts(7, 9)
    want = load(DENSE).generate([one], 12, temperature=1.5, seed=[3], end_tokens=())
    first, second = (engine.submit(prompt, 12, temperature=1.5, seed=3, end_tokens=()) for prompt in (one, other))
    assert engine.busy and engine.step() == [first, second] and first.finish_reason is None
    second.cancel()
    assert engine._loop.scheduler.capacity.pools[0].used == 1
    finish(engine)
    first.cancel()
    assert (first.tokens, first.finish_reason) == (want.tokens[0], "length") and first.logprobs.dtype == np.float32
    assert (len(second.tokens), second.finish_reason) == (1, "cancelled") and engine.step() == []
    assert engine.submit(one, 0).finish_reason == "length" and not engine.busy


def test_an_interrupted_step_loses_no_request():
    engine, given, decode = small_engine(), prompts(7), programs.decode
    request = engine.submit(given[0], 30, temperature=1.5, end_tokens=())
    engine.step()

    def interrupted(*arguments):
        decode(*arguments)  # which takes the cache
        raise KeyboardInterrupt

    with mock.patch.object(programs, "decode", interrupted), pytest.raises(KeyboardInterrupt):
        engine.step()
    finish(engine)
    assert request.tokens == load(DENSE).generate(given, 30, temperature=1.5, end_tokens=()).tokens[0]


def test_a_failed_request_harms_no_other():
    """Its pages hold NaN, which the next request finds in its own."""
    engine, (doomed, other) = small_engine(), prompts(70, 9)
    request = engine.submit(doomed, 40, temperature=1.5, end_tokens=())
    engine.step()
    engine._loop.runner.cache = jax.tree.map(lambda leaf: jnp.full_like(leaf, np.nan), engine._loop.runner.cache)
    later = engine.submit(other, 12, temperature=1.5, end_tokens=())
    assert request in engine.step() and (request.finish_reason, len(request.tokens)) == ("error", 1)
    assert "the logits of the prompt are NaN at new token 2" in str(request.error)
    finish(engine)
    assert later.tokens == load(DENSE).generate([other], 12, temperature=1.5, end_tokens=()).tokens[0]


@pytest.mark.slow
def test_a_cache_that_grows_keeps_what_it_holds(monkeypatch):
    monkeypatch.setattr(capacity, "LEAST_PAGES", 1)
    monkeypatch.setattr(capacity, "_EXPECTED_TOKENS", 0)
    model, given = load(DENSE), prompts(60)
    out = model.generate(given, 10, end_tokens=())
    np.testing.assert_allclose(out.logprobs, scored(model, given, out), atol=0.1)


@pytest.mark.slow
def test_many_short_prompts_share_a_call():
    model, given = load(DENSE), prompts(*range(2, 34, 3))
    with mock.patch.object(programs, "prefill", wraps=programs.prefill) as prefill:
        out = model.generate(given, 2, end_tokens=())
    assert prefill.call_count == 1
    np.testing.assert_allclose(out.logprobs, scored(model, given, out), atol=0.1)


@pytest.mark.slow
def test_after_precompiling_no_schedule_compiles_anything(monkeypatch):
    monkeypatch.setattr(sizes, "MOST_PIECES", 2)
    engine = models.Engine(load("qwen2_bf16"), max_sequences=2, cache_tokens=256, precompile=True)
    engine.adapters = {"model.layers.0.mlp.up_proj": load("qwen2_bf16").lora(2)["model.layers.0.mlp.up_proj"]}
    events = []

    def listener(name, seconds, **_):
        events.append(name)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        random_schedule(engine, random.Random(1), 12)
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)
    assert "/jax/core/compile/backend_compile_duration" not in events


@pytest.mark.parametrize(
    ("text", "want"),
    [
        ([1, 2, 3, 4, 5, 9, 2, 6, 7, 8, 1, 2], [3, 4, 5]),  # the longest match
        ([2, 3, 4, 5, 9, 2, 6, 7, 8, 2], [6, 7, 8]),  # of equal ones, the latest
        ([7, 1, 2, 1, 2], [1, 2, 1]),  # it repeats
        ([1, 2, 3], [-1] * 3),
        ([0] * 62 + [5, 6, 7, 8, 5], [6, 7, 8]),  # across pages
    ],
)
def test_lookup_drafts_what_followed_before(text, want):
    pages = np.full((2, 64), text[-1], "i4")  # what lies past the end must not count
    pages.flat[: len(text) - 1] = text[:-1]
    rows = Rows({0: np.array([[1, 0, -1]], "i4")}, None, None, None, None)
    newest = Newest(np.array(text[-1:], "i4"), np.array([len(text) - 1], "i4"), None)
    drafts, _ = jax.jit(Lookup().propose, static_argnums=4)([pages[::-1]], [], rows, newest, 3)
    assert drafts.tolist() == [want]


def test_long_work_shows_progress_unless_the_caller_does(capsys, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    model = load(DENSE)
    capsys.readouterr()
    model.generate(prompts(7), 12, temperature=1.5, end_tokens=(), on_token=print)
    assert not capsys.readouterr().err
    model.generate(prompts(7), 12, temperature=1.5, end_tokens=())
    assert "100% of 1 sequence," in capsys.readouterr().err


def test_a_prompt_that_the_device_has_no_room_for_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 300_000)
    engine = models.Engine(load(DENSE))
    engine.submit([1] * 64, 10**9)
    with pytest.raises(ValueError, match=r"the prompt has 500 tokens, which could never fit: .* 0 MB free"):
        engine.submit([1] * 500)


@pytest.mark.slow
def test_mtp_drafts_go_on_from_the_accepted_token():
    """After prefill, plain steps and steps with drafts, its first draft is that of one pass over the whole sequence."""
    model, paces = load(RECURRENT), iter([3, 0] * 3 + [3])
    engine = small_engine(RECURRENT, max_sequences=1, draft="mtp")
    request = engine.submit(range(3, 23), end_tokens=())
    with mock.patch.object(Backoff, "drafts", lambda *_: next(paces)):
        drafts = {}
        for _ in range(7):
            plan = engine._loop.scheduler.plan()
            engine._loop.resize()
            engine._loop.scheduler.record(plan, runner.unpack(plan, engine._loop.runner.run(plan)))
            if plan.pace.drafts:
                drafts[20 + len(request.tokens)] = int(engine._loop.runner._seated.tokens[0, 1])
    logits = mtp_logits(model, np.array([*range(3, 23), *request.tokens], "i4"))
    assert len(drafts) == 4
    for position, draft in drafts.items():
        assert logits[position - 2, draft] >= logits[position - 2].max() - 0.02


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: models.Engine("Qwen/Qwen3-8B"), "model is 'Qwen/Qwen3-8B'; get one from"),
        (lambda model: models.Engine(model, max_sequences=0), "max_sequences is 0"),
        (lambda model: models.Engine(model, cache_tokens=1e6), "cache_tokens is 1000000.0; it must be one integer"),
        (lambda model: models.Engine(model, precompile=True), "precompile needs cache_tokens"),
        (lambda model: models.Engine(model, draft=3), "draft is 3"),
        (lambda model: models.Engine(model).submit([[1]]), r"submit: the prompt has shape \(1, 1\)"),
        (lambda model: models.Engine(model).submit([1] * 512), "fills the model's context"),
        (lambda model: models.Engine(model).submit([1], seed=[1]), "it must be one integer"),
        (lambda model: models.Engine(model, cache_tokens=128).submit([1] * 100, 30), "never fit in a cache of 128"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(load(DENSE))
