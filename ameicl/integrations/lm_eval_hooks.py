"""What lm-eval calls for an exported free-text task. Exported files hold these names."""

import json
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from ameicl.data.table import cell_text
from ameicl.scoring.metrics import load_metric

Judge = Callable[[dict[str, str], Sequence[Any]], dict[str, float]]
_metric = cache(load_metric)


def dataset(data_files: dict[str, str], **metadata: Any) -> Any:
    """Every value as text. The usual loader would turn the answer "2020-01-31" into a time."""
    from datasets import Dataset, DatasetDict

    def split(path: str) -> Any:
        records = map(json.loads, filter(bytes.strip, Path(path).read_bytes().splitlines()))
        return Dataset.from_list(
            [{name: cell_text(value).strip() for name, value in r.items()} for r in records]
        )

    return DatasetDict({name: split(path) for name, path in data_files.items()})


def loglik(record: dict[str, str], results: Sequence[tuple[float, bool]]) -> dict[str, float]:
    return {"loglik": results[0][0]}


def _judge(name: str) -> Judge:
    def judge(record: dict[str, str], results: Sequence[str]) -> dict[str, float]:
        metric = _metric(name)
        assert metric is not None
        return {name: metric(results[0].strip(), record["answer"])}

    return judge


exact, bleu, rouge = map(_judge, ("exact", "bleu", "rouge"))
