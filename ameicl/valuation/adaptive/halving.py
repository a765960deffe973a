"""Successive halving of the leading prompts, on queries that played no part in finding them.

The best of many prompts on the evaluation queries is partly lucky. Fresh queries correct that,
and they show whether there was anything to find.
"""

import numpy as np
from scipy.stats import norm

from ameicl.valuation.adaptive.budget import BudgetedScorer
from ameicl.valuation.adaptive.local_search import varied
from ameicl.valuation.adaptive.surrogate import Estimator
from ameicl.valuation.objectives import FALSE_SIGNAL
from ameicl.valuation.problem import FULL_EVALUATION, HALVING, Problem, Trial, of_stages
from ameicl.valuation.sampling import balanced_prompts, stratified_order


def _fresh_queries(
    problem: Problem, rng: np.random.Generator, evaluated: np.ndarray, shown: np.ndarray
) -> np.ndarray:
    """Unused dev queries, then pool rows outside the entrants, in the dev set's proportions."""
    shares = np.bincount(problem.gold[: problem.dev], minlength=problem.classes)
    dev = np.setdiff1d(np.arange(problem.dev), evaluated)
    dev = dev[stratified_order(rng, problem.gold[dev])]
    pool = problem.dev + np.flatnonzero(~np.isin(problem.sources[problem.dev :], shown))
    return np.concatenate([dev, pool[stratified_order(rng, problem.gold[pool], shares)]])


def successive_halving(
    estimator: Estimator,
    scorer: BudgetedScorer,
    rng: np.random.Generator,
    finalists: np.ndarray,
    utilities: np.ndarray,
) -> tuple[np.ndarray, bool]:
    """The winning prompt, and whether the leaders beat random prompts by more than luck."""
    problem, tuning, evaluated = estimator.problem, estimator.tuning, scorer.trials[0].queries[0]
    chosen = varied(finalists, tuning.entrants[0])
    entrants, earlier = finalists[chosen], utilities[chosen]
    fresh = _fresh_queries(problem, rng, evaluated, entrants)
    logits = np.zeros((len(entrants), 0, problem.classes))
    used, pairs = 0, []
    for done, places in enumerate(tuning.entrants):
        entrants, logits, earlier = entrants[:places], logits[:places], earlier[:places]
        rounds, prompts = len(tuning.entrants) - done, len(entrants) + 1
        tokens = tuning.halving_share * scorer.left / rounds - prompts * problem.prompt_tokens
        each = prompts * problem.query_tokens[fresh[used:]]
        spent = np.cumsum(each + problem.prompt_tokens / tuning.calls_per_random_prompt)
        queries = fresh[used : used + min((spent <= tokens).sum(), -(-len(each) // rounds))]
        trial = scorer.run(HALVING, entrants, queries)
        if trial is None or len(trial.prompts) < len(entrants):
            continue
        used += len(queries)
        if random := _under_random_prompts(estimator, scorer, rng, queries):
            # These leaders were named before the queries were seen, so their lead is not luck.
            leaders = trial.logits[: tuning.entrants[-1], : random.queries.size]
            rivals = random.logits.reshape(1, -1, problem.classes)
            pairs.append((leaders, rivals, problem.gold[random.queries].reshape(1, -1)))
        logits = np.concatenate([logits, trial.logits], axis=1)
        total = used * estimator.smoothed(fresh[:used], logits)
        total += tuning.selected_weight * len(evaluated) * earlier
        order = np.argsort(-total, kind="stable")
        entrants, logits, earlier = entrants[order], logits[order], earlier[order]
    evidence = _evidence_beyond_luck(estimator, scorer.trials)
    if pairs:
        leaders, rivals, gold = (np.hstack(part) for part in zip(*pairs, strict=True))
        evidence += estimator.objective.paired_test(leaders, rivals, gold[0])
    return entrants[0], bool(evidence > norm.isf(FALSE_SIGNAL))


def _under_random_prompts(
    estimator: Estimator, scorer: BudgetedScorer, rng: np.random.Generator, queries: np.ndarray
) -> Trial | None:
    """Score the first queries, each under a random prompt that does not contain it."""
    problem, calls = estimator.problem, min(estimator.tuning.calls_per_random_prompt, len(queries))
    rows = queries[: len(queries) // calls * calls].reshape(-1, calls)
    others = np.setdiff1d(np.arange(problem.size), problem.sources[queries])
    prompts = balanced_prompts(rng, problem.by_class(others), problem.shots, len(rows))
    return scorer.run("baseline", prompts, rows)


def _evidence_beyond_luck(estimator: Estimator, trials: list[Trial]) -> float:
    """The best z-score against random prompts on the evaluation queries, where prompts were
    selected, less what the luckiest of all scored prompts would show."""
    gold, test = estimator.problem.gold[trials[0].queries[0]], estimator.objective.paired_test
    leaders = [row for trial in of_stages(trials, FULL_EVALUATION) for row in trial.logits]
    best = max((test(row, trials[0].logits, gold) for row in leaders), default=0.0)
    return max(best - np.sqrt(2 * np.log(sum(len(trial.prompts) for trial in trials))), 0)
