"""The stages that score random prompts: a pilot, a look at every example, then their race."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial import KDTree

from ameicl.valuation.adaptive.budget import BudgetedScorer, cover_tokens
from ameicl.valuation.adaptive.queries import evaluation_queries, examples_outside, next_anchors
from ameicl.valuation.adaptive.surrogate import Estimator, eliminate
from ameicl.valuation.adaptive.trust import trusted_examples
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


def _alike_together(
    estimator: Estimator, rng: np.random.Generator, members: Sequence[np.ndarray]
) -> np.ndarray:
    """Balanced prompts that show all `members`, with alike examples of a class in one prompt. The
    effects of their features then add up rather than cancel, and take fewer prompts to measure."""
    problem, features = estimator.problem, estimator.design.descriptions
    count = covering_count(list(map(len, members)), problem.shots)
    prompts = balanced_prompts(rng, members, problem.shots, count)
    if (places := problem.shots // problem.classes) < 2:
        return prompts
    swapped = np.zeros(problem.size, int)
    for examples in filter(len, members):
        dealt = prompts[np.isin(prompts, examples)]
        alike = examples[KDTree(features[examples], leafsize=places).indices]
        turns = np.r_[rng.permutation(len(alike) // places), len(alike)]
        turn = turns[np.arange(len(alike)) // places] + rng.random(len(alike))
        swapped[dealt[np.sort(np.unique(dealt, return_index=True)[1])]] = alike[turn.argsort()]
    return np.asarray(swapped[prompts])


def cover(
    estimator: Estimator, scorer: BudgetedScorer, rng: np.random.Generator, unseen: np.ndarray
) -> None:
    """Show every `unseen` example once, on as many anchors as the budget allows."""
    problem, tuning, ppca = estimator.problem, estimator.tuning, estimator.ppca(scorer.trials)
    # Examples that were seen before fill the places of a class with few new ones.
    members = [
        np.r_[new, rng.permutation(np.setdiff1d(all_, new))][: max(len(new), problem.shots)]
        for new, all_ in zip(problem.by_class(unseen), problem.by_class(), strict=True)
    ]
    prompts, limit = _alike_together(estimator, rng, members), tuning.cover_share * scorer.left
    calls, fewest = tuning.anchors[problem.classes > 2], tuning.fewest_anchors
    roomy = cover_tokens(problem, unseen, fewest * problem.call_tokens) <= limit
    parts = np.clip(len(prompts) // tuning.cover_parts[1], 1, tuning.cover_parts[0] if roomy else 1)
    for part in np.array_split(prompts, parts):
        anchors = next_anchors(estimator, ppca, scorer.trials, calls, tuning.thrift)
        tokens = np.cumsum(problem.query_tokens[anchors])
        fits = sum(cover_tokens(problem, unseen, each) <= limit for each in tokens)
        scorer.run_all(RACE, part, anchors[: max(fits, fewest)])


def race(estimator: Estimator, scorer: BudgetedScorer, rng: np.random.Generator) -> None:
    """Give ever fewer examples ever more prompts."""
    problem, tuning, ppca = estimator.problem, estimator.tuning, estimator.ppca(scorer.trials)
    calls = tuning.anchors[problem.classes > 2]
    anchors = next_anchors(estimator, ppca, scorer.trials, calls, tuning.thrift)
    first_looks, most_looks = tuning.looks
    rounds = tuning.rounds + max(0, round(np.log2(problem.size / tuning.usual_pool) / 2))
    affordable = scorer.left * tuning.race_share / problem.tokens_for(anchors)
    count = int(affordable * np.clip(affordable / tuning.useful_race, 0.5, 1) / rounds)
    last, trusted = tuning.last_round * problem.stable_per_class, trusted_examples(problem)
    first = max(last, count * problem.shots / problem.classes / first_looks)
    for per_class in np.geomspace(first, last, rounds).round().astype(int) if count else ():
        surrogate = estimator.surrogate(ppca, random_prompt_trials(scorer.trials))
        survivors = eliminate([(1.0, surrogate)], per_class, trusted)
        drawn = min(count, most_looks * len(survivors) // problem.shots)
        prompts = balanced_prompts(rng, problem.by_class(survivors), problem.shots, drawn)
        scorer.run(
            RACE, prompts, next_anchors(estimator, ppca, scorer.trials, calls, tuning.thrift)
        )
