"""Which queries the prompts are judged on.

Under a macro objective the few queries of a rare class carry most of the error. Such classes are
oversampled, with labelled pool rows if need be, and the objective weights them back.
"""

import numpy as np

from ameicl.valuation.adaptive.surrogate import Estimator
from ameicl.valuation.problem import Problem
from ameicl.valuation.sampling import stratified_order


def _boosts(estimator: Estimator) -> np.ndarray:
    """Extra queries of each class, for each query that is drawn in the dev set's proportions."""
    shares = estimator.problem.shares
    least = estimator.tuning.rare_share / np.count_nonzero(shares) * estimator.objective.macro
    return np.where(shares > 0, least - shares, 0).clip(min=0)


def evaluation_queries(
    estimator: Estimator, rng: np.random.Generator, tokens: float
) -> tuple[np.ndarray, np.ndarray]:
    """For a pilot of `tokens`: a stratified sample of the dev set, and extra rare queries."""
    problem, tuning, boosts = estimator.problem, estimator.tuning, _boosts(estimator)
    # Without labelled pool rows to spare, the halving needs dev queries that nothing has seen.
    spare = len(problem.gold) - problem.dev >= problem.dev
    available = problem.dev if spare else max(1, round(tuning.evaluation_share * problem.dev))
    # A larger budget buys both more queries and more prompts.
    each = problem.prompt_tokens + tuning.usual_queries * problem.call_tokens
    wanted = tuning.usual_queries * np.sqrt(tokens / (tuning.pilot_prompts[1] * each))
    fewest = min(tuning.fewest_queries, available)
    size = int(np.clip(round(wanted / (1 + boosts.sum())), fewest, available))
    sample = np.sort(stratified_order(rng, problem.gold[: problem.dev])[:size])
    unused, extra = np.setdiff1d(np.arange(len(problem.gold)), sample), []
    for label in np.flatnonzero(boosts):
        rows = rng.permutation(unused[problem.gold[unused] == label])
        count = min(round(size * boosts[label]), int(tuning.borrowed_share * len(rows)))
        extra += list(rows[np.argsort(rows >= problem.dev, kind="stable")][:count])  # dev first
    if len(examples_outside(problem, np.array(extra, int))) < problem.shots:
        extra = []
    return sample, np.array(extra, int)


def examples_outside(problem: Problem, queries: np.ndarray) -> np.ndarray:
    """The examples that a prompt can show without giving away the answer to any of `queries`."""
    return np.setdiff1d(np.arange(problem.size), problem.sources[queries])


def fresh_queries(
    estimator: Estimator, rng: np.random.Generator, evaluated: np.ndarray, shown: np.ndarray
) -> np.ndarray:
    """Queries that are neither `evaluated` nor `shown`, in an order whose every start is fair."""
    problem, gold = estimator.problem, estimator.problem.gold
    unused = np.setdiff1d(np.flatnonzero(~np.isin(problem.sources, shown)), evaluated)
    if estimator.objective.macro:  # weights make up for a class that runs out
        shares = problem.shares + _boosts(estimator)
        return unused[stratified_order(rng, gold[unused], shares, to_the_end=True)]
    dev, pool = unused[unused < problem.dev], unused[unused >= problem.dev]
    counts = np.bincount(gold[: problem.dev], minlength=problem.classes)
    dev = dev[stratified_order(rng, gold[dev])]
    return np.concatenate([dev, pool[stratified_order(rng, gold[pool], counts)]])
