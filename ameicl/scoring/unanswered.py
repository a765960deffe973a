"""Calls to which a chat endpoint gave no label: a refusal, an empty answer or other words."""

from collections.abc import Iterable

import numpy as np

from ameicl.data.task import Example, Task
from ameicl.engine.base import Engine

_BEHIND = 1.0  # nats


def mark_unanswered(
    engine: Engine, task: Task, logits: np.ndarray, queries: Iterable[Example]
) -> list[int]:
    """Find these calls by their equal scores, and return their places.

    Their right label is put last in `logits`, since a tie would go to the first label.
    """
    if engine.logprobs == "exact" or not task.labels:
        return []
    found = []
    for call, (scores, query) in enumerate(zip(logits, queries, strict=True)):
        if not np.ptp(scores[: query.options or None]):
            found.append(call)
            if query.label in task.index:
                scores[task.index[query.label]] -= _BEHIND
    return found
