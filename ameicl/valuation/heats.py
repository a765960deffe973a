"""The final: leading prompts meet queries that played no part in finding them.

The best of many prompts on one panel is partly lucky. Fresh queries correct that, and they show
whether there was anything to find.
"""

import numpy as np
from scipy.stats import norm

from ameicl.valuation.budget import Ledger
from ameicl.valuation.problem import Problem, Trial
from ameicl.valuation.prompt_search import varied
from ameicl.valuation.sampling import balanced_prompts, stratified_order
from ameicl.valuation.utility import evidence, hits, smooth_utility

_ENTRANTS = (12, 6, 3)
_FALSE_SIGNAL = 0.02
_CALLS_PER_RANDOM_PROMPT = 8
_PANEL_WEIGHT = 0.4  # of a panel query, on which the finalists were selected, against a fresh one


def _fresh_queries(
    problem: Problem, rng: np.random.Generator, panel: np.ndarray, shown: np.ndarray
) -> np.ndarray:
    """Unused dev queries, then pool rows outside the entrants, in the dev set's proportions."""
    shares = np.bincount(problem.gold[: problem.dev], minlength=problem.classes)
    dev = np.setdiff1d(np.arange(problem.dev), panel)
    pool = problem.dev + np.flatnonzero(~np.isin(problem.sources[problem.dev :], shown))
    return np.concatenate(
        [
            dev[stratified_order(rng, problem.gold[dev])],
            pool[stratified_order(rng, problem.gold[pool], shares)],
        ]
    )


def run_heats(
    problem: Problem,
    ledger: Ledger,
    rng: np.random.Generator,
    finalists: np.ndarray,
    expected: np.ndarray,
) -> tuple[np.ndarray, bool]:
    """The winning prompt, and whether the leaders beat random prompts by more than luck."""
    panel = ledger.trials[0].queries[0]
    chosen = varied(finalists, _ENTRANTS[0])
    entrants, panel_score = finalists[chosen], expected[chosen]
    fresh = _fresh_queries(problem, rng, panel, entrants)
    logits = np.zeros((len(entrants), 0, problem.classes))
    used, gains = 0, []
    for heat, places in enumerate(_ENTRANTS):
        entrants, logits, panel_score = entrants[:places], logits[:places], panel_score[:places]
        heats_left = len(_ENTRANTS) - heat
        tokens = 0.98 * ledger.left / heats_left - (len(entrants) + 1) * problem.prompt_tokens
        each = (len(entrants) + 1) * problem.query_tokens[fresh[used:]]
        affordable = np.cumsum(each + problem.prompt_tokens / _CALLS_PER_RANDOM_PROMPT) <= tokens
        queries = fresh[used : used + min(affordable.sum(), -(-len(each) // heats_left))]
        trial = ledger.run("heat", entrants, queries)
        if trial is None or len(trial.prompts) < len(entrants):
            continue
        used += len(queries)
        # These leaders were named before the queries were seen, so their lead is not luck.
        leaders = hits(trial.logits[:3], problem.gold[queries]).mean(axis=0)
        others = _random_hits(problem, ledger, rng, queries)
        gains += list(leaders[: len(others)] - others)
        logits = np.concatenate([logits, trial.logits], axis=1)
        score = used * smooth_utility(logits, problem.gold[fresh[:used]])
        order = np.argsort(-(score + _PANEL_WEIGHT * len(panel) * panel_score), kind="stable")
        entrants, logits, panel_score = entrants[order], logits[order], panel_score[order]
    return entrants[0], _has_signal(problem, ledger.trials, np.array(gains))


def _random_hits(
    problem: Problem, ledger: Ledger, rng: np.random.Generator, queries: np.ndarray
) -> np.ndarray:
    """The utility of the first queries, each under a random prompt that does not contain it."""
    calls = min(_CALLS_PER_RANDOM_PROMPT, len(queries))
    rows = queries[: len(queries) // calls * calls].reshape(-1, calls)
    others = np.setdiff1d(np.arange(problem.size), problem.sources[queries])
    prompts = balanced_prompts(rng, problem.by_class(others), problem.shots, len(rows))
    trial = ledger.run("baseline", prompts, rows)
    return np.zeros(0) if trial is None else hits(trial.logits, problem.gold[trial.queries]).ravel()


def _has_signal(problem: Problem, trials: list[Trial], fresh_gains: np.ndarray) -> bool:
    """Gains on fresh queries count in full. A gain on the panel, where prompts were selected,
    counts only as far as it exceeds what the luckiest of all scored prompts would show."""
    gold = problem.gold[trials[0].queries[0]]
    random = hits(trials[0].logits, gold).mean(axis=0)
    checked = [row for t in trials if t.stage == "panel" for row in hits(t.logits, gold)]
    luck = np.sqrt(2 * np.log(sum(len(trial.prompts) for trial in trials)))
    on_panel = max((evidence(row - random) for row in checked), default=0.0)
    return bool(evidence(fresh_gains) + max(on_panel - luck, 0) > norm.isf(_FALSE_SIGNAL))
