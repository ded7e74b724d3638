"""`Loop`: plan, dispatch, record. `Engine` and `generate` are each a few lines around it."""

import collections

import jax

from jax_nvfp4.models._engine import memory, runner
from jax_nvfp4.models._engine.backoff import Backoff
from jax_nvfp4.models._engine.capacity import Capacity
from jax_nvfp4.models._engine.draft import Draft
from jax_nvfp4.models._engine.plan import Plan
from jax_nvfp4.models._engine.request import Request
from jax_nvfp4.models._engine.runner import Runner
from jax_nvfp4.models._engine.scheduler import Scheduler
from jax_nvfp4.models._network import Network

# Decode steps per call. On a GPU, the host takes longer to pass a model's hundreds of arrays than a step does.
GPU_STEPS = 8
USUAL_TOKENS = 2048  # sequences up to this length share one width of page table, and so their programs
# Of what is free, how much pools may grow to. While one doubles, it takes one and a half times its new size.
_SHARE_OF_MEMORY = 0.6


def steps_per_call() -> int:
    return GPU_STEPS if jax.default_backend() == "gpu" else 1


def _shapes(network: Network) -> tuple[object, list[tuple[int, ...]]]:
    return network.weights.structure, [leaf.shape for leaf in network.weights.leaves]


class Loop:
    """`longest` is the most tokens that a sequence will store. `Scheduler` and `Runner` explain the other keywords."""

    def __init__(
        self,
        network: Network,
        draft: Draft | None,
        *,
        max_sequences: int,
        longest: int,
        cache_tokens: int | None = None,
        least_rows: int = 1,
        reads_first: bool = False,
        precompile: bool = False,
    ) -> None:
        least_tokens = min(longest, cache_tokens or longest, USUAL_TOKENS)
        self.runner = Runner(network, draft, seats=max_sequences, least_rows=least_rows, least_tokens=least_tokens)
        self._max_sequences, self._cache_tokens = max_sequences, cache_tokens
        self._reads_first, self._precompile, self._free_bytes = reads_first, precompile, memory.free_bytes(network.mesh)
        self._backoff = Backoff(self.runner.drafts, draft.cost if draft else 0)
        self._requests: dict[Request, None] = {}  # those that have not ended, the oldest first
        self._start()
        self._longest = self.scheduler.capacity.longest(longest)  # that fits the cache
        if cache_tokens is not None:
            self.resize()  # now, in case it does not fit
        if precompile:
            self.runner.compile_all(self._longest, steps_per_call())

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    def add(self, caller: str, request: Request) -> None:
        """Refuses one that could never fit. It may end early, so a cache that grows need only hold its prompt."""
        if request.finish_reason is not None:
            return
        length = len(request._prompt)
        if request._most_stored > self._longest:
            raise ValueError(
                f"{caller}: {request._name} has {length} tokens, which with {request._most_tokens} new ones could "
                f"never fit in a cache of {self._longest}; lower max_new_tokens, or raise cache_tokens"
            )
        if (needed := self.scheduler.capacity.least_bytes(length)) > self._free_bytes:
            raise ValueError(
                f"{caller}: {request._name} has {length} tokens, which could never fit: their cache takes "
                f"{needed / 1e6:,.0f} MB, and the device has {self._free_bytes / 1e6:,.0f} MB free"
            )
        self.runner.prepare_for(request._settings)
        request._leave = self._leave
        self._requests[request] = None
        self.scheduler.add(request)

    def switch(self, network: Network, draft: Draft | None) -> None:
        """To other weights of the same model. What the cache holds is then stale."""
        has_new_shapes = _shapes(network) != _shapes(self.runner.network)  # as with adapters of another rank
        self.runner.network, self.runner.draft = network, draft
        self._start()
        if self._precompile and has_new_shapes:
            self.resize()
            self.runner.compile_all(self._longest, steps_per_call())

    def step(self) -> list[Request]:
        """Gives the requests that got tokens, or failed."""
        try:
            return self._step() if self.busy else []
        except BaseException:
            # Ctrl-C, or a lack of memory, can leave a plan half made or the cache donated to a call that never ran.
            # But the cache holds nothing that the requests' tokens cannot give again.
            self._start()
            raise

    def _start(self) -> None:
        """With an empty cache, and every request waiting."""
        self.runner.clear()
        self._unread: collections.deque[tuple[Plan, jax.Array]] = collections.deque()  # dispatched calls of decode
        capacity = Capacity(
            self.runner.block_bytes,
            budget=int(_SHARE_OF_MEMORY * self._free_bytes),
            cache_tokens=self._cache_tokens,
            max_sequences=self._max_sequences,
            states_each=1 + self.runner.drafts,
        )
        if self._precompile:
            capacity.fix_states(self._max_sequences)
        self.scheduler = Scheduler(
            capacity,
            self._backoff,
            max_sequences=self._max_sequences,
            rounds=steps_per_call(),
            reads_first=self._reads_first,
        )
        for request in list(self._requests):
            request._settle()
            if request.finish_reason is None:
                self.scheduler.add(request)
            else:
                self._forget(request)

    def _step(self) -> list[Request]:
        """The host stays a call behind, so that the device never waits for it."""
        plan = self.dispatch()
        # First tokens are read at once: they must not wait for the next call to compile.
        if len(self._unread) == 1 and any(row.sequence.request._tokens for row in plan.rows):
            self.dispatch()
        if not self._unread:
            return []
        plan, results = self._unread.popleft()
        advanced = self.scheduler.record(plan, runner.unpack(plan, results))
        for request in advanced:
            if request.finish_reason is not None:
                self._forget(request)
        return advanced

    def dispatch(self) -> Plan:
        plan = self.scheduler.plan()
        self.resize()
        if (results := self.runner.run(plan)) is not None:
            self._unread.append((plan, results))
        return plan

    def resize(self) -> None:
        self.runner.resize({name: pool.size for name, pool in self.scheduler.capacity.pools.items()})

    def _leave(self, request: Request) -> None:
        self.scheduler.remove(request)
        self._forget(request)

    def _forget(self, request: Request) -> None:
        del self._requests[request]
        request._leave = None
        if not self._requests:
            self._unread.clear()  # all that they hold is for requests that have ended
