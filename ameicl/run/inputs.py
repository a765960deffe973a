"""Read and check a valuation's data, before any model is loaded."""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ameicl.data.splits import Splits, split, usable
from ameicl.data.table import Source, read_table
from ameicl.data.task import Example, infer_task
from ameicl.data.task.labels import check_map
from ameicl.errors import InputError
from ameicl.programs.baseline import Baseline, read_baseline
from ameicl.run.settings import Settings


@dataclass(frozen=True, eq=False)
class Inputs:
    splits: Splits
    test: list[Example] | None
    baseline: Baseline | None = None


def read_inputs(
    pool: Source,
    dev: Source | None,
    test: Source | None,
    settings: Settings,
    held_out: list[Example] | None = None,
) -> Inputs:
    """`held_out` is the dev set of an earlier version of this pool, which an update must keep."""
    named = [settings.text_column, settings.label_column]
    tables = [
        read_table(pool, "pool", settings.encoding, named),
        *([] if dev is None else [read_table(dev, "dev", settings.encoding, named)]),
    ]
    test_table = None if test is None else read_table(test, "test", settings.encoding, named)
    try:
        task = infer_task(
            tables,
            tables[-1] if settings.unlabelled else tables[0],
            settings.free_text,
            settings.template,
            max(settings.instructions, key=len, default=None),  # the dearest, until they are raced
            settings.text_column,
            settings.label_column,
            settings.labels,
            settings.answer_as,
        )
    except InputError as error:
        if (
            settings.unlabelled
            and dev is None
            and re.search("holds the label|0 different", str(error))
        ):
            raise InputError("an unlabelled pool needs a labelled --dev file") from error
        raise
    pool_labelled = not settings.unlabelled or dev is None
    if task.label_words:
        labelled = filter(None, [*tables[0 if pool_labelled else 1 :], test_table])
        check_map(task.label_words, {each for t in labelled for each in task.file_labels(t)})
    rows = task.examples(tables[0], pool_labelled)
    splits = split(
        task,
        rows,
        held_out if dev is None else task.examples(tables[1]),
        np.random.default_rng([settings.seed, 1]),
        settings.pairing if settings.unlabelled else None,
    )
    for role, table in zip(("", "dev "), tables, strict=False):
        splits.counts.update({role + kind: count for kind, count in table.skipped.items()})
    test_rows = task.examples(test_table) if test_table else None
    if test_table and test_rows:
        usable(test_rows, test_table.name)
    baseline = (
        None if settings.baseline is None else read_baseline(settings.baseline, settings.encoding)
    )
    return Inputs(splits, test_rows, baseline)


def fingerprint(examples: Iterable[Example]) -> str:
    return hashlib.sha256("".join(example.key for example in examples).encode()).hexdigest()[:24]
