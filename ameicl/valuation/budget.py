"""What the methods cost, and the ledger that keeps a run inside its budget."""

from collections.abc import Sequence

import numpy as np

from ameicl.errors import InputError
from ameicl.valuation.problem import Problem, Scorer, Stage, Trial
from ameicl.valuation.sampling import covering_count

FEWEST_ANCHORS = 2
_PAPER_PROMPTS = 1000
_PANEL = 100
_ENOUGH = 400_000


class BudgetTooSmall(InputError):
    def __init__(self, budget: int, least: int, purpose: str) -> None:
        super().__init__(
            f"a budget of {budget:,} tokens is too small {purpose}; the least that works is {least}"
        )
        self.budget, self.least, self.purpose = budget, least, purpose

    def scaled(self, whole: int, share: float) -> "BudgetTooSmall":
        """The same error for a `whole` budget, of which the method was given a `share`."""
        return BudgetTooSmall(whole, int(np.ceil(self.least / share)) + (share < 1), self.purpose)


def _call_tokens(problem: Problem) -> float:
    return float(problem.query_tokens[: problem.dev].mean())


def reference_tokens(problem: Problem) -> float:
    """A little under a tenth of what the paper's method computes on up to 100 dev queries."""
    per_prompt = problem.prompt_tokens + min(problem.dev, _PANEL) * _call_tokens(problem)
    return 0.096 * _PAPER_PROMPTS * per_prompt


def cover_tokens(problem: Problem, unseen: np.ndarray, anchor_tokens: float) -> float:
    """Tokens to show each of the `unseen` examples once."""
    if not len(unseen):
        return 0.0
    members, needed = problem.by_class(), problem.by_class(unseen)
    count = covering_count(list(map(len, members)), problem.shots, list(map(len, needed)))
    longest = max(problem.example_tokens[each].mean() for each in needed if len(each))
    return count * (
        problem.shots * max(longest, problem.prompt_tokens / problem.shots) + anchor_tokens
    )


def least_budget(problem: Problem, unseen: np.ndarray) -> int:
    """Enough to show every example once, and for a small pilot and final."""
    cover = cover_tokens(problem, unseen, FEWEST_ANCHORS * _call_tokens(problem))
    rest = 0.2 if len(unseen) == problem.size else 0.1  # an update has its pilot already
    return int(np.ceil((1.1 * cover + rest * reference_tokens(problem)) / 100) * 100)


def default_budget(problem: Problem, unseen: np.ndarray, prior: Sequence[Trial] = ()) -> int:
    """The reference, tapering for long texts; more only if the pool is too large for that."""
    reference = reference_tokens(problem)
    usual = min(reference, max(_ENOUGH, reference / 2))
    if prior:  # an update, which follows a run that may not have needed its whole budget
        sizes = (
            len(t.prompts) * problem.prompt_tokens + problem.query_tokens[t.queries].sum()
            for t in prior
        )
        usual = min(usual, sum(sizes)) / 4
    cover = cover_tokens(problem, unseen, FEWEST_ANCHORS * _call_tokens(problem))
    return int(max(usual, least_budget(problem, unseen) + cover))


class Ledger:
    """Runs trials, and refuses or trims any that would pass the budget."""

    def __init__(self, scorer: Scorer, budget: int, trials: list[Trial]) -> None:
        self._scorer = scorer
        self.left = budget
        self.trials = trials

    def run(self, stage: Stage, prompts: np.ndarray, queries: np.ndarray) -> Trial | None:
        """Score as many of the first `prompts` as the budget allows. `queries` is one row for
        all of them, or a row for each."""
        queries = np.broadcast_to(queries, (len(prompts), queries.shape[-1]))
        count = len(prompts) if queries.size else 0
        while count and (cost := self._scorer.cost(prompts[:count], queries[:count])) > self.left:
            count = min(count - 1, count * self.left // cost)
        if not count:
            return None
        self.left -= cost
        self.trials.append(self._scorer(stage, prompts[:count], queries[:count]))
        return self.trials[-1]

    def must_run(self, stage: Stage, prompts: np.ndarray, queries: np.ndarray) -> Trial:
        trial = self.run(stage, prompts, queries)
        if trial is None or len(trial.prompts) < len(prompts):
            raise InputError("the budget ran out before every example was shown; raise it")
        return trial
