"""The stages that score random prompts: a pilot, then successive elimination of examples."""

from collections.abc import Sequence

import numpy as np

from ameicl.valuation.adaptive.budget import BudgetedScorer, cover_tokens
from ameicl.valuation.adaptive.queries import evaluation_queries, examples_outside
from ameicl.valuation.adaptive.surrogate import Estimator, eliminate
from ameicl.valuation.problem import PILOT, RACE, Trial, of_stages
from ameicl.valuation.sampling import balanced_prompts, covering_count


def random_prompt_trials(trials: Sequence[Trial]) -> list[Trial]:
    """What values rest on. Searched prompts are too alike to tell their examples' effects apart."""
    return of_stages(trials, PILOT, RACE)


def pilot(estimator: Estimator, scorer: BudgetedScorer, rng: np.random.Generator) -> np.ndarray:
    """Score random prompts on the evaluation queries. Returns the dev sample among them."""
    problem, tuning = estimator.problem, estimator.tuning
    fewest, _, most = tuning.pilot_prompts
    anchor_tokens = tuning.fewest_anchors * problem.call_tokens
    cover = cover_tokens(problem, np.arange(problem.size), anchor_tokens)
    tokens = tuning.pilot_share * (scorer.left - cover)
    sample, extra = evaluation_queries(estimator, rng, tokens)
    queries, members = np.r_[sample, extra], problem.by_class(examples_outside(problem, extra))
    count = int(np.clip(tokens // problem.tokens_for(queries), fewest, most))
    scorer.run_all(PILOT, balanced_prompts(rng, members, problem.shots, count), queries)
    return sample


def race(
    estimator: Estimator,
    scorer: BudgetedScorer,
    rng: np.random.Generator,
    unseen: np.ndarray,
    anchors: np.ndarray,
) -> None:
    """Show every `unseen` example once, then give ever fewer examples ever more prompts."""
    problem, tuning = estimator.problem, estimator.tuning
    if len(unseen):
        limit, tokens = tuning.cover_share * scorer.left, np.cumsum(problem.query_tokens[anchors])
        fits = sum(cover_tokens(problem, unseen, t) <= limit for t in tokens)
        # Examples that were seen before fill the places of a class with few new ones.
        members = [
            np.r_[new, rng.permutation(np.setdiff1d(all_, new))][: max(len(new), problem.shots)]
            for new, all_ in zip(problem.by_class(unseen), problem.by_class(), strict=True)
        ]
        count = covering_count(list(map(len, members)), problem.shots)
        prompts = balanced_prompts(rng, members, problem.shots, count)
        scorer.run_all(RACE, prompts, anchors[: max(fits, tuning.fewest_anchors)])
    ppca, (first_looks, most_looks) = estimator.ppca(scorer.trials), tuning.looks
    rounds = tuning.rounds + max(0, round(np.log2(problem.size / tuning.usual_pool) / 2))
    affordable = scorer.left * tuning.race_share / problem.tokens_for(anchors)
    count = int(affordable * np.clip(affordable / tuning.useful_race, 0.5, 1) / rounds)
    last = tuning.last_round * problem.stable_per_class
    first = max(last, count * problem.shots / problem.classes / first_looks)
    for per_class in np.geomspace(first, last, rounds).round().astype(int) if count else ():
        surrogate = estimator.surrogate(ppca, random_prompt_trials(scorer.trials))
        survivors = eliminate([(1.0, surrogate)], per_class)
        drawn = min(count, most_looks * len(survivors) // problem.shots)
        members = problem.by_class(survivors)
        scorer.run(RACE, balanced_prompts(rng, members, problem.shots, drawn), anchors)
