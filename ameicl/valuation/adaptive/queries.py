"""Which queries the prompts are judged on.

Under a macro objective the few queries of a rare class carry most of the error. Such classes are
oversampled, with labelled pool rows if need be, and the objective weights them back.
"""

from collections.abc import Sequence

import numpy as np

from ameicl.valuation.adaptive.ppca import PPCA
from ameicl.valuation.adaptive.surrogate import Estimator
from ameicl.valuation.adaptive.trust import trusted_examples, trusted_queries
from ameicl.valuation.problem import LOCAL_SEARCH, RACE, Problem, Trial, of_stages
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
    trusted = trusted_queries(problem)
    dev = trusted[trusted < problem.dev]
    spare = len(trusted) >= 2 * len(dev)
    available = len(dev) if spare else max(1, round(tuning.evaluation_share * len(dev)))
    # A larger budget buys both more queries and more prompts.
    each = problem.prompt_tokens + tuning.usual_queries * problem.call_tokens
    wanted = tuning.usual_queries * np.sqrt(tokens / (tuning.pilot_prompts[1] * each))
    fewest = min(tuning.fewest_queries, available)
    size = int(np.clip(round(wanted / (1 + boosts.sum())), fewest, available))
    sample = np.sort(dev[stratified_order(rng, problem.gold[dev])[:size]])
    unused, extra = np.setdiff1d(trusted, sample), []
    for label in np.flatnonzero(boosts):
        rows = rng.permutation(unused[problem.gold[unused] == label])
        count = min(round(size * boosts[label]), int(tuning.borrowed_share * len(rows)))
        extra += list(rows[np.argsort(rows >= problem.dev, kind="stable")][:count])  # dev first
    if len(contenders(problem, np.array(extra, int))) < problem.shots:
        extra = []
    return sample, np.array(extra, int)


def examples_outside(problem: Problem, queries: np.ndarray) -> np.ndarray:
    """The examples that a prompt can show without giving away the answer to any of `queries`."""
    return np.setdiff1d(np.arange(problem.size), problem.sources[queries])


def contenders(problem: Problem, queries: np.ndarray) -> np.ndarray:
    """Those of them that the chosen prompt may show."""
    return np.setdiff1d(trusted_examples(problem), problem.sources[queries])


def fresh_queries(
    estimator: Estimator, rng: np.random.Generator, evaluated: np.ndarray, shown: np.ndarray
) -> np.ndarray:
    """Queries that are neither `evaluated` nor `shown`, in an order whose every start is fair."""
    problem, gold = estimator.problem, estimator.problem.gold
    unused = np.setdiff1d(trusted_queries(problem), evaluated)
    unused = unused[~np.isin(problem.sources[unused], shown)]
    if estimator.objective.macro:  # weights make up for a class that runs out
        shares = problem.shares + _boosts(estimator)
        return unused[stratified_order(rng, gold[unused], shares, to_the_end=True)]
    dev, pool = unused[unused < problem.dev], unused[unused >= problem.dev]
    counts = np.bincount(gold[: problem.dev], minlength=problem.classes)
    dev = dev[stratified_order(rng, gold[dev])]
    return np.concatenate([dev, pool[stratified_order(rng, gold[pool], counts)]])


def next_anchors(
    estimator: Estimator, ppca: PPCA, trials: Sequence[Trial], count: int, thrift: float
) -> np.ndarray:
    """Anchors for one more trial. A query costs its tokens to the power of `thrift`: short ones
    alone would hide how a prompt fails on long ones. Those that were asked before cost more, or
    examples would be selected for suiting the same few queries."""
    problem, queries = estimator.problem, ppca.queries
    asked = [trial.queries[0] for trial in of_stages(trials, RACE, LOCAL_SEARCH)]
    uses = sum(np.isin(queries, each) for each in asked)
    tokens = problem.query_tokens[queries] ** thrift * (1 + estimator.tuning.anchor_wear * uses)
    # Any example may be shown on the anchors, so none of them may be a pool row.
    dev = queries[queries < problem.dev]
    trusted = np.intersect1d(dev, trusted_queries(problem))
    return ppca.anchors(tokens, count, trusted if len(trusted) else dev)
