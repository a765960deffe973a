"""Calls to which a chat endpoint gave no label: a refusal, an empty answer or other words."""

from collections.abc import Sequence

import numpy as np

from ameicl.data.task import Example, Task
from ameicl.engine.base import Engine

_BEHIND = 1.0  # nats


def mark_unanswered(
    engine: Engine, task: Task, logits: np.ndarray, queries: Sequence[Example]
) -> np.ndarray:
    """Find these calls by their equal scores, and return a mask of them.

    Their right label is put last in `logits`, since a tie would go to the first label.
    """
    if engine.logprobs == "exact" or not task.labels:
        return np.zeros(len(queries), bool)
    rows = zip(logits, queries, strict=True)
    mask = np.array([not np.ptp(row[: query.options or None]) for row, query in rows])
    for call in np.flatnonzero(mask).tolist():
        if (gold := task.index.get(str(queries[call].label))) is not None:
            logits[call, gold] -= _BEHIND
    return mask
