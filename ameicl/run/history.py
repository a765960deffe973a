"""A finished experiment in the store, so that a changed pool can build on it."""

import base64
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from ameicl.data.task import Example
from ameicl.run.workbench import Retired, Workbench
from ameicl.valuation.problem import Trial

# Later stages use pool rows as queries, and those are numbered anew in a changed pool.
_REUSED_STAGES = ("pilot", "race", "search", "panel")


def _pack(array: np.ndarray | None) -> Any:
    if array is None:
        return None
    stored = array.astype("<f4" if array.dtype.kind == "f" else "<i4")
    return [stored.dtype.str, stored.shape, base64.b64encode(stored.tobytes()).decode()]


def _unpack(packed: Any) -> Any:
    if packed is None:
        return None
    dtype, shape, data = packed
    return (
        np.frombuffer(base64.b64decode(data), dtype)
        .reshape(shape)
        .astype(float if "f" in dtype else int)
    )


def record(bench: Workbench, trials: Sequence[Trial]) -> dict[str, Any]:
    return {
        "keys": [*(example.key for example in bench.splits.candidates), *bench.retired.keys],
        "classes": bench.problem.labels.tolist(),
        "shots": bench.shots,
        "dev": [asdict(example) for example in bench.splits.dev],
        "trials": [
            [t.stage, *map(_pack, (t.prompts, t.queries, t.logits, t.direction))]
            for t in trials
            if t.stage in _REUSED_STAGES
        ],
    }


def dev_set(earlier: dict[str, Any] | None) -> list[Example] | None:
    return [Example(**example) for example in earlier["dev"]] if earlier else None


@dataclass(frozen=True, eq=False)
class Prior:
    """An earlier experiment, renumbered for today's candidates."""

    trials: Sequence[Trial] = ()
    retired: Retired = Retired()  # noqa: RUF009
    shots: int | None = None

    @classmethod
    def of(cls, earlier: dict[str, Any] | None, candidates: Sequence[Example]) -> "Prior":
        if not earlier:
            return cls()
        index = {example.key: i for i, example in enumerate(candidates)}
        gone = {
            k: c for k, c in zip(earlier["keys"], earlier["classes"], strict=True) if k not in index
        }
        index |= {key: len(candidates) + i for i, key in enumerate(gone)}
        renumber = np.array([index[key] for key in earlier["keys"]])
        trials = [
            Trial(stage, renumber[_unpack(prompts)], *map(_unpack, rest))
            for stage, prompts, *rest in earlier["trials"]
        ]
        return cls(trials, Retired(list(gone), list(gone.values())), earlier["shots"])
