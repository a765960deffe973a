"""Improve the leading prompts one change at a time, guided by the fitted effects.

Thousands of changes are proposed and judged by the regression for free. The most promising are
scored on the anchors, and the best of those on the whole panel.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ameicl.valuation.budget import Ledger
from ameicl.valuation.effects import Design
from ameicl.valuation.estimate import Estimate, fit_response, narrow
from ameicl.valuation.problem import Problem, Trial
from ameicl.valuation.response import Response
from ameicl.valuation.sampling import ascending_prompt, balanced_prompts
from ameicl.valuation.utility import smooth_utility

_GENERATIONS = 6
_PARENTS = 8
_FINALISTS = 60
_PROPOSALS = 3000
_MOST_CHILDREN = 200
_PANEL_SHARE = 0.3  # of the stage's tokens
# How much of what the regression missed in a parent is still there after one change.
_INHERITED = 0.6


@dataclass(frozen=True, eq=False)
class _Ranking:
    """Every prompt scored so far whose examples are still in the pool, best first."""

    prompts: np.ndarray
    factors: np.ndarray
    on_panel: np.ndarray  # whether it was scored on the whole panel
    utility: np.ndarray

    @classmethod
    def of(cls, problem: Problem, response: Response, trials: Sequence[Trial]) -> "_Ranking":
        rows = []
        for trial in sorted(trials, key=lambda trial: -trial.queries.shape[1]):
            factors, covariance = response.infer(trial.queries[0], trial.logits)
            whole = trial.queries.shape[1] == len(response.panel)
            utility = response.utility(factors, response.variance(covariance), blur=True)
            if whole:
                gold = problem.gold[trial.queries[0]]
                utility = smooth_utility(trial.logits, gold, response.noise / 2)
            rows.append((trial.prompts, factors, np.full(len(factors), whole), utility))
        prompts, factors, on_panel, utility = map(np.concatenate, zip(*rows, strict=True))
        best_known = np.unique(prompts, axis=0, return_index=True)[1]
        best_known = best_known[prompts[best_known].max(axis=1) < problem.size]
        order = best_known[np.argsort(-utility[best_known], kind="stable")]
        return cls(prompts[order], factors[order], on_panel[order], utility[order])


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


def search_prompts(
    design: Design, ledger: Ledger, rng: np.random.Generator, anchors: np.ndarray, tokens: float
) -> tuple[np.ndarray, np.ndarray]:
    """Spend about `tokens`; return the leading prompts, best first, and their expected utility."""
    problem = design.problem
    panel = ledger.trials[0].queries[0]
    on_panel = problem.prompt_tokens + problem.query_tokens[panel].sum()
    on_anchors = problem.prompt_tokens + problem.query_tokens[anchors].sum()
    checks = max(2, int(_PANEL_SHARE * tokens / on_panel))
    children = int(max(tokens - checks * on_panel, 0) / on_anchors)
    generations = int(np.clip(children // _PARENTS, 1, _GENERATIONS))
    for generation in range(generations):
        response = fit_response(problem, ledger.trials)
        estimate = Estimate.fit(design, response, ledger.trials, updates=1)
        ranking = _Ranking.of(problem, response, ledger.trials)
        proposals = _propose(estimate, ranking, rng)
        seen = {prompt.tobytes() for prompt in ranking.prompts}
        count = np.clip(children // generations, 1, _MOST_CHILDREN)
        ledger.run("search", proposals[varied(proposals, count, seen)], anchors)
        ranking = _Ranking.of(problem, response, ledger.trials)
        due = (checks + generation) // generations
        unchecked = ranking.prompts[~ranking.on_panel][: 20 * due]
        ledger.run("panel", unchecked[varied(unchecked, min(due, _PARENTS))], panel)
    ranking = _Ranking.of(problem, fit_response(problem, ledger.trials), ledger.trials)
    return ranking.prompts[:_FINALISTS], ranking.utility[:_FINALISTS]


def _propose(estimate: Estimate, ranking: _Ranking, rng: np.random.Generator) -> np.ndarray:
    """New prompts, most promising first. The paper's ordering of the best examples leads them."""
    problem, effects, response = estimate.problem, estimate.effects, estimate.response
    everyone = np.arange(problem.size)
    shortlist = narrow([(1.0, estimate)], everyone, 3 * problem.stable_per_class)
    fresh = balanced_prompts(rng, problem.by_class(shortlist), problem.shots, _PROPOSALS // 3)
    merits = np.zeros(problem.size)
    merits[shortlist] = estimate.merits(shortlist)
    papers = ascending_prompt(problem.by_class(shortlist), merits, problem.shots)
    variance = response.variance(np.diag(effects.unexplained))
    prompts, promise = [fresh], [response.utility(effects.predict(fresh), variance, blur=True)]
    if len(ranking.prompts):
        leaders = varied(ranking.prompts[: 20 * _PARENTS], _PARENTS)
        parents = rng.choice(len(leaders), _PROPOSALS)
        missed = ranking.factors[leaders] - effects.predict(ranking.prompts[leaders])
        donors = np.union1d(shortlist, ranking.prompts[: 4 * _PARENTS])
        changed, reordered = _mutate(problem, ranking.prompts[leaders][parents], donors, rng)
        inherited = np.where(reordered, _INHERITED / 2, _INHERITED)[:, None] * missed[parents]
        prompts.append(changed)
        promise.append(response.utility(effects.predict(changed) + inherited, variance, blur=True))
    order = np.argsort(-np.concatenate(promise), kind="stable")
    return np.vstack([papers, np.concatenate(prompts)[order]])


def _mutate(
    problem: Problem, prompts: np.ndarray, donors: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Replace one example of each prompt, or swap two places. Also says which were swapped."""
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
    swap = (prompts == new[:, None]).any(axis=1) | (rng.random(len(prompts)) < 0.05)
    changed = prompts.copy()
    changed[rows, place] = np.where(swap, prompts[rows, other], new)
    changed[rows[swap], other[swap]] = old[swap]
    return changed, swap
