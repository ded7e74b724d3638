"""The engine's scheduler on a simulated device: seeded random schedules, and what it shares, keeps and frees."""

import collections
import random

import numpy as np
import pytest
from simulated_device import POISON, VOCABULARY, Device, alone

from jax_nvfp4.models._engine.backoff import Backoff
from jax_nvfp4.models._engine.capacity import Capacity
from jax_nvfp4.models._engine.plan import STATES, Pace
from jax_nvfp4.models._engine.request import Request
from jax_nvfp4.models._engine.scheduler import Scheduler
from jax_nvfp4.models._engine.settings import Settings
from jax_nvfp4.models._engine.sizes import decode_rows

MODELS = {"dense": [0], "windows": [0, 100], "only windows": [70], "recurrent": [0, STATES], "all": [0, 24, STATES]}
each_model = pytest.mark.parametrize("model", MODELS)


class Simulation:
    """A block is one byte, so `budget` counts blocks."""

    def __init__(self, model, *, seed=0, drafts=0, acceptance=0.7, budget=10**6, cache_tokens=None, **options):
        options = {"max_sequences": 16, "rounds": 8, "reads_first": False} | options
        self.rng, self.unread = random.Random(seed), collections.deque()
        self.capacity = Capacity(
            dict.fromkeys(MODELS[model], 1),
            budget=budget,
            cache_tokens=cache_tokens,
            max_sequences=options["max_sequences"],
            states_each=1 + drafts,
        )
        self.scheduler = Scheduler(self.capacity, Backoff(drafts, 0), **options)
        self.device = Device(self.capacity.pools, self.rng, acceptance)

    def text(self, length):
        return self.rng.choices(range(VOCABULARY), k=length)

    def submit(self, prompt, most, seed=0, ends=()):
        settings = Settings(most, 1.0, None, 1.0, 0.0, seed, end_tokens=frozenset(ends))
        request = Request(np.array(prompt, "i4"), settings, context=10**6, name="the prompt")
        request._leave = self.scheduler.remove
        self.scheduler.add(request)
        return request

    def step(self, behind=1):
        """The host is so many calls behind the device."""
        plan = self.scheduler.plan()
        if results := self.device.run(plan):
            self.unread.append((plan, results))
        if self.unread and (len(self.unread) > behind or not results):
            self.scheduler.record(*self.unread.popleft())
        return plan

    def finish(self):
        for _ in range(20_000):
            if not self.scheduler.busy:
                assert not any(pool.used for pool in self.capacity.pools.values())
                return
            self.step()
        pytest.fail("the requests never end")


def assert_as_alone(request):
    prompt = request._prompt.tolist()
    want = alone(prompt, request._settings, request._most_tokens)
    assert len(request.logprobs) == len(request.tokens)
    if request.finish_reason == "cancelled":
        assert request.tokens == want[: len(request.tokens)]
        return
    has_end = bool(request._settings.end_tokens & set(want[-1:]))
    reason = "stop" if has_end else "length" if len(want) == request._most_tokens else "error"
    assert (request.tokens, request.finish_reason, request.error is not None) == (want, reason, reason == "error")


def random_schedule(model, seed):
    rng = random.Random(seed)
    run = Simulation(
        model,
        seed=seed,
        drafts=rng.choice([0, 3]),
        acceptance=rng.choice([0, 0.5, 1]),
        budget=rng.choice([1, 150, 10**6]),
        cache_tokens=rng.choice([None, 64, 200, 512, 1500]),
        max_sequences=rng.choice([1, 3, 16]),
        rounds=rng.choice([1, 8]),
        reads_first=rng.random() < 0.3,
    )
    longest, requests = run.capacity.longest(1500), []
    for _ in range(25):
        # It repeats an earlier prompt, goes on from an answer, branches off, or is new.
        earlier = rng.choice([[], *([*one._prompt.tolist(), *one.tokens[: rng.choice([0, 999])]] for one in requests)])
        prompt = earlier[: rng.choice([9999, 9999, 64, rng.randrange(300)])] + run.text(rng.choice([0, 0, 1, 64, 150]))
        prompt = (prompt + run.text(rng.choice([1200] + [not prompt] * 30)) + [POISON] * (rng.random() < 0.05))[
            :longest
        ]
        most = min(rng.choice([1, 5, 40, 130]), longest + 1 - len(prompt))
        requests.append(run.submit(prompt, most, rng.randrange(3), ends=range(rng.choice([0, 0, 1, 9]))))
        for _ in range(rng.choice([0, 0, 1, 8])):
            run.step(behind=rng.choice([0, 1, 1]))
        if rng.random() < 0.15:
            rng.choice(requests[-4:]).cancel()
    run.finish()
    for request in requests:
        assert_as_alone(request)


@each_model
def test_any_schedule_gives_each_request_what_it_would_get_alone(model):
    for seed in range(8):
        random_schedule(model, seed)


@each_model
@pytest.mark.parametrize("length", [20, 65, 512, 1300])
def test_a_groups_prompt_is_read_once(model, length):
    run = Simulation(model, max_sequences=6)
    requests = [run.submit(prompt, 30, seed) for prompt in map(run.text, [length] * 3) for seed in range(4)]
    run.finish()
    assert run.device.tokens_read == 3 * (length - 1)
    for request in requests:
        assert_as_alone(request)


@each_model
@pytest.mark.parametrize("drafts", [0, 3])
def test_a_chats_earlier_turns_are_not_read_again(model, drafts):
    run, conversation = Simulation(model, drafts=drafts, max_sequences=1), []
    for turn in range(1, 5):
        conversation += run.text(100)
        request = run.submit(conversation, 60, ends=[0])
        run.finish()
        conversation += request.tokens
        assert run.device.tokens_read == 100 * turn - 1


def test_recurrent_prompts_that_part_late_share_their_beginning():
    """The second finds where they part, and leaves a state there."""
    run = Simulation("recurrent")
    system = run.text(640)
    for _ in range(6):
        run.submit(system + run.text(101), 5)
    run.finish()
    assert run.device.tokens_read == 2 * 640 + 6 * 100


def test_a_long_prompt_is_read_beside_running_decodes():
    run = Simulation("dense")
    first = run.submit(run.text(5), 200)
    run.step()
    run.submit(run.text(5000), 1)
    for _ in range(5):
        plan = run.step()
        assert 0 < sum(read.stop - read.start for read in plan.reads) <= 1024
        assert plan.rows[0].sequence.request is first


@each_model
def test_short_prompts_are_read_many_at_a_time(model):
    run = Simulation(model, max_sequences=64)
    requests = [run.submit(run.text(length), 3) for length in [20] * 42 + [300, 20]]
    assert [len(run.step().reads) for _ in range(3)] == [32, 10, 2]
    run.finish()
    for request in requests:
        assert_as_alone(request)


def test_windowed_layers_keep_only_their_window():
    run = Simulation("windows")
    request = run.submit(run.text(5000), 200)
    while len(request.tokens) < 150:
        run.step()
        assert run.capacity.pools[100].used <= (4 if len(request.tokens) > 1 else 19)
    assert (
        run.capacity.pools[0].used > 80
        and Simulation("only windows", cache_tokens=1280).capacity.longest(10**6) == 10**6
    )


@each_model
def test_a_full_pool_preempts_the_youngest_and_loses_none(model):
    run = Simulation(model, cache_tokens=256)
    requests = [run.submit(run.text(10), 200, seed) for seed in range(4)]
    while not requests[0].finish_reason:
        run.step()
    assert run.scheduler.waiting and not requests[-1].finish_reason
    run.finish()
    for request in requests:
        assert_as_alone(request)


def test_memory_follows_the_tokens_and_not_the_limit_or_the_queue():
    run = Simulation("recurrent", max_sequences=8, reads_first=True)
    requests = [run.submit(run.text(4), 10**9, ends=range(8)) for _ in range(1000)]
    run.finish()
    assert {request.finish_reason for request in requests} == {"stop"}
    assert [pool.size for pool in run.capacity.pools.values()] == [64, 8 + 3]


def test_a_pool_grows_within_its_budget_and_past_it_only_for_one_sequence():
    run = Simulation("dense", budget=128)
    for _ in range(8):
        run.submit(run.text(2000), 10)
    run.finish()
    assert run.capacity.pools[0].size == 128
    run.submit(run.text(9000), 10)
    run.finish()
    assert run.capacity.pools[0].size == 256


@pytest.mark.parametrize(("acceptance", "shares"), [(0.0, (0.02, 0.25)), (0.8, (1, 1))])
def test_drafts_are_backed_off_only_when_they_do_not_pay(acceptance, shares):
    run, paces = Simulation("dense", drafts=3, acceptance=acceptance), []
    run.submit(run.text(5), 1000)
    while run.scheduler.busy:
        if (plan := run.step()).rows:
            paces.append(plan.pace)
    assert shares[0] <= sum(p.rounds for p in paces if p.drafts) / sum(p.rounds for p in paces) <= shares[1]


def test_drafts_that_could_not_pay_are_not_tried_and_those_that_improve_come_back():
    assert Backoff(3, drafting_cost=1.0).drafts(rows=1) == 3 and Backoff(3, drafting_cost=1.0).drafts(rows=256) == 0
    backoff = Backoff(3, drafting_cost=0)
    backoff.record(Pace(16, 3), rows=1, checks=16, tokens=16)
    assert backoff.drafts(rows=1) == 0
    backoff.record(Pace(32, 0), rows=1, checks=32, tokens=32)
    backoff.record(Pace(16, 3), rows=1, checks=16, tokens=40)
    assert backoff.drafts(rows=1) == 3


def test_a_step_has_few_sizes_and_little_padding():
    assert sorted(set(map(decode_rows, range(1, 257)))) == [1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256]
    assert all(count <= decode_rows(count) < 1.5 * count for count in range(32, 1000))
