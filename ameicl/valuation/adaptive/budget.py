"""What the adaptive method costs, and a scorer that keeps it inside its budget."""

from collections.abc import Sequence

import numpy as np

from ameicl.errors import InputError
from ameicl.valuation.adaptive.tuning import Tuning
from ameicl.valuation.problem import Problem, Trial, Valuation
from ameicl.valuation.sampling import covering_count


def _reference_tokens(problem: Problem, tuning: Tuning) -> float:
    """A little under a tenth of what the paper's method computes on up to 100 dev queries."""
    calls = min(problem.dev, tuning.usual_queries) * problem.call_tokens
    return tuning.paper_share * tuning.paper_prompts * (problem.prompt_tokens + calls)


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


def least_budget(problem: Problem, tuning: Tuning, unseen: np.ndarray) -> int:
    """Enough to show every example once, and for a little of every other stage."""
    cover = cover_tokens(problem, unseen, tuning.fewest_anchors * problem.call_tokens)
    share = tuning.least_share / (1 if len(unseen) == problem.size else 2)  # updates need no pilot
    tokens = tuning.cover_margin * cover + share * _reference_tokens(problem, tuning)
    return int(np.ceil(tokens / 100) * 100)


def default_budget(
    problem: Problem, tuning: Tuning, unseen: np.ndarray, prior: Sequence[Trial]
) -> int:
    """The reference, tapering for long texts; more only if the pool is too large for that.
    What was spent before the search comes out of it."""
    reference = _reference_tokens(problem, tuning)
    usual = min(reference, max(tuning.enough_tokens, reference / 2))
    if prior:  # an update, which follows a run that may not have needed its whole budget
        sizes = (
            len(t.prompts) * problem.prompt_tokens + problem.query_tokens[t.queries].sum()
            for t in prior
        )
        usual = min(usual, sum(sizes)) * tuning.update_share
    cover = cover_tokens(problem, unseen, tuning.fewest_anchors * problem.call_tokens)
    least = least_budget(problem, tuning, unseen)
    return int(max(max(usual, least + cover) - problem.spent, least))


class BudgetedScorer:
    """Scores trials and collects them, trimming any that would pass the budget."""

    def __init__(self, v: Valuation, budget: int, prior: Sequence[Trial]) -> None:
        self._v, self.left, self.trials = v, budget, list(prior)

    def run(
        self, stage: str, prompts: np.ndarray, queries: np.ndarray, whole: bool = False
    ) -> Trial | None:
        """Score as many of the first `prompts` as the budget allows, or if `whole`, all or none.
        `queries` is one row for all of them, or a row for each."""
        queries = np.broadcast_to(queries, (len(prompts), queries.shape[-1]))
        count, scorer = len(prompts) if queries.size else 0, self._v.scorer
        while count and (cost := scorer.cost(prompts[:count], queries[:count])) > self.left:
            count = 0 if whole else min(count - 1, count * self.left // cost)
        if not count:
            return None
        self.left -= cost
        self.trials.append(self._v.trial(stage, prompts[:count], queries[:count]))
        return self.trials[-1]

    def run_all(self, stage: str, prompts: np.ndarray, queries: np.ndarray) -> None:
        if self.run(stage, prompts, queries, whole=True) is None:
            raise InputError("the budget ran out before every example was shown; raise it")
