"""`Backoff`: whether the next steps should check drafts. It goes by counts and not by a clock, so that runs repeat."""

from jax_nvfp4.models._engine.plan import Pace

_DOUBLING_TOKENS = 64  # about how many tokens in a step double its time, by the H200's steps of Qwen3-8B's shape
_TRIAL_STEPS = 16  # over which drafts are judged
_FIRST_PAUSE, _LONGEST_PAUSE = 32, 512  # in steps


class Backoff:
    """Drafts that do not pay are left out for a pause, which doubles each time that they fail again.

    `drafts` is how many a step checks, and `drafting_cost` the time to make them, in plain steps.
    """

    def __init__(self, drafts: int, drafting_cost: float) -> None:
        self.most_drafts, self._drafting_cost = drafts, drafting_cost
        self._pause, self._next_pause = 0, _FIRST_PAUSE
        self._trial_steps, self._trial_profit = 0, 0.0
        self.checks = self.accepted = 0  # in all: how often a sequence's drafts were checked, and the tokens gained

    def drafts(self, rows: int) -> int:
        could_pay = self._cost(rows) < 1 + self.most_drafts
        return self.most_drafts if could_pay and self._pause <= 0 else 0

    def record(self, pace: Pace, rows: int, checks: int, tokens: int) -> None:
        """A call's `rows` sequences took `checks` steps in all, and got `tokens` from them."""
        if not pace.drafts:
            self._pause -= pace.rounds
            return
        self.checks += checks
        self.accepted += tokens - checks
        self._trial_steps += pace.rounds
        self._trial_profit += tokens - checks * self._cost(rows)
        if self._trial_steps >= _TRIAL_STEPS:
            if self._trial_profit > 0:
                self._next_pause = _FIRST_PAUSE
            else:
                self._pause, self._next_pause = self._next_pause, min(2 * self._next_pause, _LONGEST_PAUSE)
            self._trial_steps, self._trial_profit = 0, 0.0

    def _cost(self, rows: int) -> float:
        """An estimate of a step with drafts, in plain steps."""
        checking = (_DOUBLING_TOKENS + rows * (1 + self.most_drafts)) / (_DOUBLING_TOKENS + rows)
        return checking + self._drafting_cost
