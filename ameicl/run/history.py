"""A finished experiment in the store, so that a changed pool can build on it."""

import base64
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from ameicl.data.task import Example
from ameicl.errors import InputError
from ameicl.scoring.metrics import Metric
from ameicl.scoring.pool import FittedPool
from ameicl.valuation.problem import Trial


@dataclass(frozen=True, eq=False)
class History:
    keys: list[str]  # of the examples that the trials number
    classes: list[int]
    shots: int
    dev: list[Example]
    trials: Sequence[Trial]
    held_out: bool | None = None  # whether dev came from the pool; the first format did not say
    verdicts: list[Any] = field(default_factory=list)  # a Python metric's: two texts and a score
    instruction: str | None = None  # the wording that won; None if it is the task's own
    words: Sequence[str] = ()
    counts_outside: bool = False

    @classmethod
    def of(cls, pool: FittedPool, trials: Sequence[Trial], held_out: bool) -> "History":
        keys = [*(example.key for example in pool.splits.candidates), *pool.retired]
        verdicts = [[*texts, score] for texts, score in pool.scorer.verdicts.items()]
        classes = pool.problem.labels.tolist()
        wording = pool.layout.task.instruction, list(pool.layout.words), pool.counts_outside
        return cls(keys, classes, pool.shots, pool.splits.dev, trials, held_out, verdicts, *wording)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "History":
        trials = [Trial(stage, *map(_unpack, arrays)) for stage, *arrays in stored["trials"]]
        return replace(cls(**stored), dev=[Example(**e) for e in stored["dev"]], trials=trials)

    def as_json(self) -> dict[str, Any]:
        trials = [
            [t.stage, *map(_pack, (t.prompts, t.queries, t.logits, t.direction))]
            for t in self.trials
        ]
        return vars(self) | {"dev": list(map(asdict, self.dev)), "trials": trials}

    def check_metric(self, metric: Metric) -> None:
        """Functions cannot be told apart by name, so this one must repeat the stored verdicts."""
        if not self.verdicts or any(metric(a, b) != score for a, b, score in self.verdicts):
            raise InputError("--update needs the metric that made the run; pass --restart")

    def with_corrections(self, rows: Sequence[Example]) -> "History":
        """Without the held-out rows that the pool has since changed, disputed or lost."""
        labels: dict[str, set[str | None]] = defaultdict(set)
        for row in rows:
            labels[row.content] |= {row.label} - {None}
        kept = np.array([labels[row.content] == {row.label} for row in self.dev])
        held_out = bool(kept.mean() > 0.5) if self.held_out is None else self.held_out
        if not held_out or kept.all():
            return replace(self, held_out=held_out)
        renumber, trials = np.cumsum(kept) - 1, []
        for trial in self.trials:  # all prompts of a trial have the same queries
            if (calls := kept[trial.queries[0]]).any():
                arrays = (renumber[trial.queries], trial.logits, trial.direction)
                cut: list[Any] = [None if each is None else each[:, calls] for each in arrays]
                trials.append(Trial(trial.stage, trial.prompts, *cut))
        if kept[self.trials[0].queries[0]].sum() < 2:
            raise InputError("too few of the rows held out for dev are unchanged; pass --restart")
        dev = [row for row, keep in zip(self.dev, kept, strict=True) if keep]
        references = {row.label for row in rows}
        verdicts = [verdict for verdict in self.verdicts if verdict[1] in references]
        return replace(self, dev=dev, trials=trials, held_out=True, verdicts=verdicts)

    def renumbered(self, candidates: Sequence[Example]) -> tuple[list[Trial], dict[str, int]]:
        """The trials for today's candidates, and the class of each example that has left."""
        index = {example.key: i for i, example in enumerate(candidates)}
        gone = {k: c for k, c in zip(self.keys, self.classes, strict=True) if k not in index}
        index |= {key: len(candidates) + i for i, key in enumerate(gone)}
        renumber = np.array([index[key] for key in self.keys])
        return [replace(trial, prompts=renumber[trial.prompts]) for trial in self.trials], gone


def _pack(array: np.ndarray | None) -> Any:
    if array is None:
        return None
    stored = array.astype("<f4" if array.dtype.kind == "f" else "<i4")
    return [stored.dtype.str, list(stored.shape), base64.b64encode(stored.tobytes()).decode()]


def _unpack(packed: Any) -> Any:
    if packed is None:
        return None
    dtype, shape, data = packed
    array = np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
    return array.astype(float if "f" in dtype else int)
