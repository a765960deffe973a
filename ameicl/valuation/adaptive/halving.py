"""Successive halving of the leading prompts, on queries that played no part in finding them.

The best of many prompts on the evaluation queries is partly lucky. Fresh queries correct that,
and they show whether there was anything to find.
"""

import numpy as np
from scipy.stats import norm

from ameicl.valuation.adaptive.budget import BudgetedScorer
from ameicl.valuation.adaptive.local_search import varied
from ameicl.valuation.adaptive.queries import examples_outside, fresh_queries
from ameicl.valuation.adaptive.surrogate import Estimator
from ameicl.valuation.objectives import FALSE_SIGNAL
from ameicl.valuation.problem import FULL_EVALUATION, HALVING, Trial, of_stages
from ameicl.valuation.sampling import balanced_prompts


def successive_halving(
    estimator: Estimator,
    scorer: BudgetedScorer,
    rng: np.random.Generator,
    finalists: np.ndarray,
    utilities: np.ndarray,
) -> tuple[np.ndarray, np.ndarray | None, bool]:
    """The winning prompt; the utilities of the last round's prompts, if there was a round; and
    whether the leaders beat random prompts and a constant answer."""
    problem, tuning, evaluated = estimator.problem, estimator.tuning, scorer.trials[0].queries[0]
    chosen = varied(finalists, tuning.entrants[0])
    entrants, earlier = finalists[chosen], utilities[chosen]
    fresh = fresh_queries(estimator, rng, evaluated, entrants)
    logits = np.zeros((len(entrants), 0, problem.classes))
    used, final = 0, None
    pairs: list[tuple[np.ndarray, ...]] = []
    for done, places in enumerate(tuning.entrants):
        entrants, logits, earlier = entrants[:places], logits[:places], earlier[:places]
        rounds, prompts = len(tuning.entrants) - done, len(entrants) + 1
        tokens = tuning.halving_share * scorer.left / rounds - prompts * problem.prompt_tokens
        each = prompts * problem.query_tokens[fresh[used:]]
        spent = np.cumsum(each + problem.prompt_tokens / tuning.calls_per_random_prompt)
        queries = fresh[used : used + min((spent <= tokens).sum(), -(-len(each) // rounds))]
        trial = scorer.run(HALVING, entrants, queries, whole=True)
        if trial is None:
            continue
        used += len(queries)
        if random := _under_random_prompts(estimator, scorer, rng, queries):
            # These leaders were named before the queries were seen, so their lead is not luck.
            leaders = trial.logits[: tuning.entrants[-1], : random.queries.size]
            rivals = random.logits.reshape(1, -1, problem.classes)
            pairs.append((leaders, rivals, problem.gold[random.queries].reshape(1, -1)))
        logits = np.concatenate([logits, trial.logits], axis=1)
        weights = used, tuning.selected_weight * len(evaluated)
        final = np.average([estimator.smoothed(fresh[:used], logits), earlier], 0, weights)
        order = np.argsort(-final, kind="stable")
        entrants, logits, earlier = entrants[order], logits[order], earlier[order]
    return entrants[0], final, _has_signal(estimator, scorer.trials, pairs)


def _under_random_prompts(
    estimator: Estimator, scorer: BudgetedScorer, rng: np.random.Generator, queries: np.ndarray
) -> Trial | None:
    """Score the first queries, each under a random prompt that does not contain it."""
    problem, calls = estimator.problem, min(estimator.tuning.calls_per_random_prompt, len(queries))
    rows = queries[: len(queries) // calls * calls].reshape(-1, calls)
    others = examples_outside(problem, queries)
    prompts = balanced_prompts(rng, problem.by_class(others), problem.shots, len(rows))
    return scorer.run("baseline", prompts, rows)


def _has_signal(
    estimator: Estimator, trials: list[Trial], pairs: list[tuple[np.ndarray, ...]]
) -> bool:
    """Test the leaders against random prompts and against a constant answer; both must pass.

    `pairs` are the leaders' logits, random prompts' logits and the classes on fresh queries, whose
    z-scores count in full. The evaluation queries selected the prompts, so a z-score there counts
    only beyond what the luckiest of all scored prompts would show.
    """
    objective, gold = estimator.objective, estimator.problem.gold[trials[0].queries[0]]

    def z_scores(leaders: np.ndarray, random: np.ndarray, gold: np.ndarray) -> list[float]:
        return [
            objective.paired_test(leaders, random, gold),
            objective.constant_test(leaders, gold),
        ]

    evaluated = [row for trial in of_stages(trials, FULL_EVALUATION) for row in trial.logits]
    best = np.max(
        [z_scores(row, trials[0].logits, gold) for row in evaluated or trials[0].logits], axis=0
    )
    evidence = (best - np.sqrt(2 * np.log(sum(len(t.prompts) for t in trials)))).clip(min=0)
    if pairs:
        leaders, random, gold = (np.hstack(part) for part in zip(*pairs, strict=True))
        evidence += z_scores(leaders, random, gold[0])
    return bool(evidence.min() > norm.isf(FALSE_SIGNAL))
