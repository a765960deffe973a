"""Surrogate-guided local search: improve the leading prompts one change at a time.

The surrogate judges thousands of mutations for free. The best are scored on the anchors, and the
best of those on all evaluation queries.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ameicl.valuation.adaptive.budget import BudgetedScorer
from ameicl.valuation.adaptive.queries import contenders, next_anchors
from ameicl.valuation.adaptive.surrogate import Estimator, Surrogate, eliminate
from ameicl.valuation.problem import FULL_EVALUATION, LOCAL_SEARCH, Trial
from ameicl.valuation.sampling import ascending_prompt, balanced_prompts


@dataclass(frozen=True, eq=False)
class _Ranking:
    """Every prompt scored so far whose examples are contenders, best first."""

    prompts: np.ndarray
    factors: np.ndarray
    evaluated: np.ndarray  # whether it was scored on all evaluation queries
    utility: np.ndarray

    @classmethod
    def of(cls, surrogate: Surrogate, trials: Sequence[Trial]) -> "_Ranking":
        estimator, ppca, regression = surrogate.estimator, surrogate.ppca, surrogate.regression
        rows, smoothed = [], partial(estimator.smoothed, ppca.queries)
        for trial in sorted(trials, key=lambda trial: -trial.queries.shape[1]):
            prior = regression.predict(trial.prompts), regression.unexplained + 1e-9
            factors, covariance = ppca.infer(trial.queries[0], trial.logits, *prior)
            if full := trial.queries.shape[1] == len(ppca.queries):
                utility = estimator.smoothed(trial.queries[0], trial.logits, ppca.noise)
            else:
                utility = ppca.predict(smoothed, factors, ppca.variance(covariance))
            rows.append((trial.prompts, factors, np.full(len(factors), full), utility))
        prompts, factors, evaluated, utility = map(np.concatenate, zip(*rows, strict=True))
        best_known = np.unique(prompts, axis=0, return_index=True)[1]
        allowed = np.isin(prompts[best_known], contenders(estimator.problem, ppca.queries))
        best_known = best_known[allowed.all(axis=1)]
        order = best_known[np.argsort(-utility[best_known], kind="stable")]
        return cls(prompts[order], factors[order], evaluated[order], utility[order])


def varied(prompts: np.ndarray, count: int, seen: set[bytes] | None = None) -> np.ndarray:
    """Indices of the first `count` new prompts, of which one example fills a quarter at most,
    if there are enough of those."""
    seen = set() if seen is None else seen
    uses = np.zeros(prompts.max(initial=0) + 1, int)
    chosen: list[int] = []
    for limit in (max(2, count // 4), max(2, count // 2), count):
        for index, prompt in enumerate(prompts):
            if len(chosen) == count:
                break
            if uses[prompt].max() < limit and prompt.tobytes() not in seen:
                seen.add(prompt.tobytes())
                uses[prompt] += 1
                chosen.append(index)
    return np.array(sorted(chosen), int)


def local_search(
    estimator: Estimator, scorer: BudgetedScorer, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The leading prompts, best first, and their expected utilities."""
    problem, tuning, queries = estimator.problem, estimator.tuning, scorer.trials[0].queries[0]

    def refit() -> tuple[Surrogate, _Ranking]:
        surrogate = estimator.surrogate(estimator.ppca(scorer.trials), scorer.trials)
        return surrogate, _Ranking.of(surrogate, scorer.trials)

    (surrogate, ranking), calls = refit(), tuning.search_anchors[problem.classes > 2]
    child_cost = problem.tokens_for(
        next_anchors(estimator, surrogate.ppca, scorer.trials, calls, 0)
    )
    tokens, full_cost = scorer.left * tuning.search_share, problem.tokens_for(queries)
    evaluations = max(2, int(tuning.full_evaluation_share * tokens / full_cost))
    children = int(max(tokens - evaluations * full_cost, 0) / child_cost)
    generations = int(np.clip(children // tuning.parents, 1, tuning.generations))
    for generation in range(generations):
        proposals = _propose(surrogate, ranking, rng)
        seen = {prompt.tobytes() for prompt in ranking.prompts}
        count = np.clip(children // generations, 1, tuning.most_children)
        anchors = next_anchors(estimator, surrogate.ppca, scorer.trials, calls, 0)
        scorer.run(LOCAL_SEARCH, proposals[varied(proposals, count, seen)], anchors)
        surrogate, ranking = refit()
        due = (evaluations + generation) // generations
        waiting = ranking.prompts[~ranking.evaluated][: tuning.choice * due]
        scorer.run(FULL_EVALUATION, waiting[varied(waiting, min(due, tuning.parents))], queries)
        ranking = _Ranking.of(surrogate, scorer.trials)
    if not len(ranking.prompts):  # the budget ran out, and every prompt so far shows a doubtful row
        return proposals[:1], np.zeros(1)
    return ranking.prompts[: tuning.finalists], ranking.utility[: tuning.finalists]


def _propose(surrogate: Surrogate, ranking: _Ranking, rng: np.random.Generator) -> np.ndarray:
    """The paper's ordering of the best examples, then new prompts by their predicted utility."""
    estimator, regression, ppca = surrogate.estimator, surrogate.regression, surrogate.ppca
    problem, tuning = estimator.problem, estimator.tuning
    allowed = contenders(problem, ppca.queries)
    shortlist = eliminate([(1.0, surrogate)], tuning.shortlist * problem.stable_per_class, allowed)
    members, utilities = problem.by_class(shortlist), np.zeros(problem.size)
    utilities[shortlist] = surrogate.utilities(shortlist)
    prompts = [balanced_prompts(rng, members, problem.shots, tuning.proposals // 3)]
    factors = [regression.predict(prompts[0])]
    if len(ranking.prompts):
        leaders = varied(ranking.prompts[: tuning.choice * tuning.parents], tuning.parents)
        parents = rng.choice(len(leaders), tuning.proposals)
        residuals = ranking.factors[leaders] - regression.predict(ranking.prompts[leaders])
        donors = np.union1d(shortlist, ranking.prompts[: tuning.donor_prompts])
        changed, swapped = _mutate(estimator, ranking.prompts[leaders][parents], donors, rng)
        inherited = np.where(swapped, tuning.inherited / 2, tuning.inherited)[:, None]
        prompts.append(changed)
        factors.append(regression.predict(changed) + inherited * residuals[parents])
    smoothed = partial(estimator.smoothed, ppca.queries)
    variance = ppca.variance(np.diag(regression.unexplained))
    predicted = np.concatenate([ppca.predict(smoothed, each, variance) for each in factors])
    ranked = np.concatenate(prompts)[np.argsort(-predicted, kind="stable")]
    return np.vstack([ascending_prompt(members, utilities, problem.shots), ranked])


def _mutate(
    estimator: Estimator, prompts: np.ndarray, donors: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Replace one example of each prompt, or swap two places. Also says which were swapped."""
    problem, swap_rate = estimator.problem, estimator.tuning.swap_rate
    rows = np.arange(len(prompts))
    place, other = rng.integers(problem.shots, size=(2, len(prompts)))
    old, new = prompts[rows, place], np.empty(len(prompts), int)
    for label, members in enumerate(problem.by_class(donors)):
        mine = problem.labels[old] == label
        new[mine] = rng.choice(members, mine.sum()) if mine.any() else 0
    if problem.shots < problem.classes:  # then any class that the prompt lacks may come in
        guest = rng.choice(donors, len(prompts))
        lacking = (problem.labels[prompts] != problem.labels[guest][:, None]).all(axis=1)
        new = np.where(lacking, guest, new)
    swap = (prompts == new[:, None]).any(axis=1) | (rng.random(len(prompts)) < swap_rate)
    changed = prompts.copy()
    changed[rows, place] = np.where(swap, prompts[rows, other], new)
    changed[rows[swap], other[swap]] = old[swap]
    return changed, swap
