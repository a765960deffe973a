"""The default method: a pilot, a race of examples, a search over prompts, and final heats."""

from collections.abc import Sequence

import numpy as np

from ameicl.valuation import budget as costs
from ameicl.valuation.budget import Ledger
from ameicl.valuation.effects import Design
from ameicl.valuation.estimate import Estimate, fit_response, narrow
from ameicl.valuation.heats import run_heats
from ameicl.valuation.problem import Problem, Scorer, Search, Trial, Values
from ameicl.valuation.prompt_search import search_prompts
from ameicl.valuation.sampling import (
    balanced_prompts,
    covering_count,
    stratified_order,
)
from ameicl.valuation.utility import default_eps

# Shares of the tokens left when each stage starts, after those that cover the pool.
_PILOT, _RACE, _SEARCH = 0.17, 0.32, 0.42
_COVER = 0.33  # at most, unless the pool needs more
_PANEL = 100
_FEWEST_PILOTS, _MOST_PILOTS = 6, 40
_USEFUL_RACE = 240  # prompts
_MOST_LOOKS = 24  # at one example in one round


def times_shown(problem: Problem, trials: Sequence[Trial]) -> np.ndarray:
    """Different prompts that contained each example."""
    prompts = {tuple(prompt) for trial in trials for prompt in trial.prompts.tolist()}
    shown = np.array([example for prompt in prompts for example in prompt], int)
    return np.bincount(shown, minlength=problem.size)[: problem.size]


def unseen_examples(problem: Problem, prior: Sequence[Trial]) -> np.ndarray:
    return np.flatnonzero(times_shown(problem, _random_trials(prior)) == 0)


def _random_trials(trials: Sequence[Trial]) -> list[Trial]:
    """Searched prompts resemble each other, so their examples' effects cannot be told apart."""
    return [trial for trial in trials if trial.stage in ("pilot", "race")]


def run(
    problem: Problem,
    scorer: Scorer,
    rng: np.random.Generator,
    budget: int,
    prior: Sequence[Trial] = (),
) -> Search:
    """Spend at most `budget` tokens. `prior` holds the trials of an earlier version of the pool."""
    unseen = unseen_examples(problem, prior)
    if budget < (least := costs.least_budget(problem, unseen)):
        raise costs.BudgetTooSmall(budget, least, f"to show {len(unseen):,} examples")
    pilot_rng, race_rng, search_rng, heat_rng = rng.spawn(4)
    ledger = Ledger(scorer, budget, list(prior))
    if not prior:
        _pilot(problem, ledger, pilot_rng)
    design = Design(problem)
    response = fit_response(problem, ledger.trials[:1])
    count = 6 if problem.classes <= 2 else 4  # with more classes, each call gives more numbers
    anchors = response.anchors(problem.query_tokens[response.panel], 2 * count)
    _race(design, ledger, race_rng, unseen, anchors[:count])
    finalists = search_prompts(design, ledger, search_rng, anchors, ledger.left * _SEARCH)
    prompt, signal = run_heats(problem, ledger, heat_rng, *finalists)
    return Search(ledger.trials, prompt, signal)


def _pilot(problem: Problem, ledger: Ledger, rng: np.random.Generator) -> None:
    """Score random prompts on a whole panel of dev queries, to learn how prompts differ."""
    call = problem.query_tokens[: problem.dev].mean()
    cover = costs.cover_tokens(problem, np.arange(problem.size), costs.FEWEST_ANCHORS * call)
    tokens = _PILOT * (ledger.left - cover)
    # Without labelled pool rows to spare, the heats need dev queries that nothing has seen.
    spare = len(problem.gold) - problem.dev >= problem.dev
    available = problem.dev if spare else max(1, round(0.65 * problem.dev))
    # A larger budget buys both more queries and more prompts.
    wanted = _PANEL * np.sqrt(tokens / (10 * (problem.prompt_tokens + _PANEL * call)))
    size = int(np.clip(round(wanted), min(8, available), available))
    panel = np.sort(stratified_order(rng, problem.gold[: problem.dev])[:size])
    each = problem.prompt_tokens + problem.query_tokens[panel].sum()
    count = int(np.clip(tokens // each, _FEWEST_PILOTS, _MOST_PILOTS))
    ledger.must_run("pilot", balanced_prompts(rng, problem.by_class(), problem.shots, count), panel)


def _race(
    design: Design,
    ledger: Ledger,
    rng: np.random.Generator,
    unseen: np.ndarray,
    anchors: np.ndarray,
) -> None:
    """Show every example once, then give ever fewer of them ever more prompts."""
    problem = design.problem
    everyone = problem.by_class()
    if len(unseen):
        tokens = np.cumsum(problem.query_tokens[anchors])
        fits = sum(costs.cover_tokens(problem, unseen, t) <= _COVER * ledger.left for t in tokens)
        # Examples that were seen before fill the places of a class with few new ones.
        members = [
            np.concatenate([new, rng.permutation(np.setdiff1d(all_, new))])[
                : max(len(new), problem.shots)
            ]
            for new, all_ in zip(problem.by_class(unseen), everyone, strict=True)
        ]
        count = covering_count(list(map(len, members)), problem.shots)
        prompts = balanced_prompts(rng, members, problem.shots, count)
        ledger.must_run("race", prompts, anchors[: max(fits, costs.FEWEST_ANCHORS)])
    response = fit_response(problem, ledger.trials)
    last = 1.6 * problem.stable_per_class
    rounds = 4 + max(0, round(np.log2(problem.size / 1000) / 2))
    each = problem.prompt_tokens + problem.query_tokens[anchors].sum()
    affordable = ledger.left * _RACE / each
    # A race of few prompts learns little, and the search makes better use of those tokens.
    count = int(affordable * np.clip(affordable / _USEFUL_RACE, 0.5, 1) / rounds)
    first = max(last, count * problem.shots / problem.classes / 1.5)
    for per_class in np.geomspace(first, last, rounds).round().astype(int) if count else ():
        estimate = Estimate.fit(design, response, _random_trials(ledger.trials), updates=1)
        survivors = narrow([(1.0, estimate)], np.arange(problem.size), per_class)
        drawn = min(count, _MOST_LOOKS * len(survivors) // problem.shots)
        members = problem.by_class(survivors)
        ledger.run("race", balanced_prompts(rng, members, problem.shots, drawn), anchors)


def values(problem: Problem, search: Search, eps: float | None, weight: float) -> Values:
    """Value every example on one scale, with no model call. `weight` is the paper's lambda."""
    design = Design(problem)

    def estimate(trials: Sequence[Trial]) -> Estimate:
        return Estimate.fit(
            design, fit_response(problem, trials), _random_trials(trials), updates=4
        )

    estimates = [(1.0, estimate(search.trials))]
    robust = [trial for trial in search.trials if trial.direction is not None]
    if any(trial.stage == "pilot" for trial in robust):
        # The last round's prompts lead chance clearly even where random ones barely do.
        eps = (
            default_eps(_random_trials(robust)[:1] + _random_trials(robust)[-1:], problem.gold)
            if eps is None
            else eps
        )
        estimates.append((weight, estimate([trial.perturbed(eps) for trial in robust])))
    clean, *rest = (problem.points * np.array(each.values()) for _, each in estimates)
    stable_set = narrow(estimates, np.arange(problem.size), problem.stable_per_class)
    assert search.prompt is not None
    return Values.combine(clean, rest[0] if rest else None, weight, eps, stable_set, search.prompt)
