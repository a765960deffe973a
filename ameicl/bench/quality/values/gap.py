"""How much better prompts of the best examples are than prompts of the worst."""

from collections.abc import Sequence

import numpy as np

from ameicl.bench.quality.arena import Arena
from ameicl.bench.quality.values.brute_force import CALLS, in_one_label_order
from ameicl.data.splits import classes_of
from ameicl.scoring.apply import fit_queries
from ameicl.valuation.objectives import ACCURACY
from ameicl.valuation.problem import Problem
from ameicl.valuation.sampling import balanced_prompts, quotas, stratified_order


def tenths(problem: Problem, ranks: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The best and the worst tenth of each class, or as many as a prompt needs."""
    classes = problem.by_class()
    places = quotas(list(map(len, classes)), problem.shots)[0]
    spare = int(places.sum() < problem.shots)
    best, worst = [], []
    for members, least in zip(classes, places + spare, strict=True):
        ranked, count = members[np.argsort(ranks[members])], max(len(members) // 10, least)
        # In the pool's order, so that the same tenth always gives the same, stored, prompts.
        best.append(np.sort(ranked[-count:]))
        worst.append(np.sort(ranked[:count]))
    return best, worst


def _accuracies(arena: Arena, members: Sequence[np.ndarray], prompts: int) -> np.ndarray:
    """Of random prompts of these members. Whoever they are, the nth prompt has the same order of
    labels and the same test rows."""
    problem, rng = arena.problem, np.random.default_rng(0)
    gold = classes_of(arena.task, arena.test)
    asked = np.resize(stratified_order(rng, gold), (prompts, min(CALLS, len(gold))))
    programs = [
        arena.pool.program(in_one_label_order(rng, prompt[None], problem.labels)[0])
        for prompt in balanced_prompts(rng, members, problem.shots, prompts)
    ]
    fitted = fit_queries(arena.scorer, programs, arena.test)
    rows = [(p, [fitted[i] for i in some]) for p, some in zip(programs, asked, strict=True)]
    logits = arena.scorer.score(rows)[0].reshape(*asked.shape, -1)
    counted = np.array([[not program.shows(query) for query in some] for program, some in rows])
    hits = ACCURACY.points * ACCURACY.per_call(logits, gold[asked])
    return np.asarray((hits * counted).sum(axis=1) / counted.sum(axis=1).clip(min=1))


def gap(arena: Arena, values: np.ndarray, prompts: int) -> dict[str, float]:
    """In points. The standard error is that of the draws of prompts and rows, for these tenths."""
    best, worst = (
        _accuracies(arena, members, prompts)
        for members in tenths(arena.problem, arena.ranks(values))
    )
    return {
        "gap": float(np.mean(best - worst)),
        "gap_stderr": float(np.std(best - worst) / np.sqrt(max(prompts - 1, 1))),
        "best_tenth": float(best.mean()),
        "worst_tenth": float(worst.mean()),
    }
