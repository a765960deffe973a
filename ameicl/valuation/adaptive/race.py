"""The stages that score random prompts: a pilot, then successive elimination of examples."""

from collections.abc import Sequence

import numpy as np

from ameicl.valuation.adaptive.budget import BudgetedScorer, cover_tokens
from ameicl.valuation.adaptive.surrogate import Estimator, eliminate
from ameicl.valuation.problem import PILOT, RACE, Trial, of_stages
from ameicl.valuation.sampling import balanced_prompts, covering_count, stratified_order


def random_prompt_trials(trials: Sequence[Trial]) -> list[Trial]:
    """What values rest on. Searched prompts are too alike to tell their examples' effects apart."""
    return of_stages(trials, PILOT, RACE)


def pilot(estimator: Estimator, scorer: BudgetedScorer, rng: np.random.Generator) -> None:
    """Choose the evaluation queries, and score random prompts on all of them."""
    problem, tuning = estimator.problem, estimator.tuning
    call, (fewest, usual, most) = problem.call_tokens, tuning.pilot_prompts
    cover = cover_tokens(problem, np.arange(problem.size), tuning.fewest_anchors * call)
    tokens = tuning.pilot_share * (scorer.left - cover)
    # Without labelled pool rows to spare, the halving needs dev queries that nothing has seen.
    spare = len(problem.gold) - problem.dev >= problem.dev
    available = problem.dev if spare else max(1, round(tuning.evaluation_share * problem.dev))
    # A larger budget buys both more queries and more prompts.
    usual_tokens = usual * (problem.prompt_tokens + tuning.usual_queries * call)
    wanted = round(tuning.usual_queries * np.sqrt(tokens / usual_tokens))
    size = int(np.clip(wanted, min(tuning.fewest_queries, available), available))
    queries = np.sort(stratified_order(rng, problem.gold[: problem.dev])[:size])
    count = int(np.clip(tokens // problem.tokens_for(queries), fewest, most))
    scorer.run_all(PILOT, balanced_prompts(rng, problem.by_class(), problem.shots, count), queries)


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
