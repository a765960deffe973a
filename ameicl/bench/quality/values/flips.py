"""Plant wrong labels in a pool, and see whether a method finds them and keeps them out."""

from dataclasses import replace

import numpy as np
from sklearn.metrics import roc_auc_score

from ameicl.bench.quality.arena import Arena, Prompt, Selection
from ameicl.errors import InputError
from ameicl.scoring.pool import FittedPool
from ameicl.valuation.sampling import stratified_order

_SHARE = 0.1


def with_flips(arena: Arena) -> tuple[Arena, np.ndarray]:
    """The same arena with a tenth of the pool's labels changed, and a mask of which. The dev and
    test rows keep theirs."""
    pool, splits, rng = arena.pool, arena.pool.splits, arena.rng("flips")
    if not splits.labelled:
        raise InputError("an unlabelled pool has no labels to flip; leave `flips` out of --parts")
    candidates, flipped = list(splits.candidates), np.zeros(arena.problem.size, bool)
    count = max(round(_SHARE * len(candidates)), 1)
    for index in stratified_order(rng, arena.problem.labels)[:count]:
        example = candidates[index]
        others = [x for x in arena.task.labels[: example.options or None] if x != example.label]
        candidates[index] = replace(example, label=others[rng.integers(len(others))])
        flipped[index] = True
    changed = {example.row: example for example in candidates}
    rows = [changed.get(example.row, example) for example in splits.rows]
    splits = replace(splits, candidates=candidates, rows=rows)
    pool = FittedPool.fit(splits, pool.scorer, pool.layout, pool.shots)
    return Arena(pool, arena.test, arena.settings, arena.protocol), flipped


def detection(arena: Arena, flipped: np.ndarray, selection: Selection) -> dict[str, float | None]:
    """`selection` was made in `arena`, whose `flipped` examples have wrong labels."""
    wrong = {arena.pool.examples[index].row for index in np.flatnonzero(flipped)}

    def auc(suspicion: np.ndarray | None) -> float | None:
        return None if suspicion is None else float(roc_auc_score(flipped, suspicion))

    def count(examples: Prompt | None) -> int | None:
        return None if examples is None else sum(example.row in wrong for example in examples)

    return {
        "value_auc": auc(None if selection.values is None else -selection.values),
        "doubt_auc": auc(selection.doubt),
        "flips_in_prompt": count(selection.single),
        "flips_in_stable_set": count(selection.stable_set),
    }
