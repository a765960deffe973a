"""A task folder's train, dev and test files, and samples of them."""

import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ameicl.data.splits import classes_of, usable
from ameicl.data.table import SUFFIXES
from ameicl.data.task import Example, Task
from ameicl.errors import InputError
from ameicl.run.inputs import Inputs, read_inputs
from ameicl.run.settings import Settings
from ameicl.valuation.sampling import stratified_order

_NAMES = {"train": "train", "dev": "dev|valid|validation", "test": "test"}


@dataclass(frozen=True)
class Sample:
    """Rows to keep of each split, in its own class proportions; None keeps all."""

    pool: int | None = None
    dev: int | None = None
    test: int | None = None


def find_split(folder: Path, split: str) -> Path | None:
    """`train.csv`, or DataICL's `glue-sst2_500_0_train.jsonl`."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder")
    pattern = re.compile(rf"(.+_\d+_\d+_)?({_NAMES[split]})", re.I)
    found = sorted(
        p for p in folder.iterdir() if pattern.fullmatch(p.stem) and p.suffix.lower() in SUFFIXES
    )
    if len(found) > 1:
        raise InputError(
            f"{folder} has more than one {split} file: {found[0].name}, {found[1].name}"
        )
    return found[0] if found else None


def sampled(task: Task, examples: list[Example], count: int | None, seed: int = 0) -> list[int]:
    order = stratified_order(np.random.default_rng(seed), classes_of(task, examples))
    return sorted(order[:count].tolist())


def with_pool(inputs: Inputs, kept: list[int]) -> Inputs:
    splits = inputs.splits
    trusted = set(splits.trusted)
    candidates = [splits.candidates[index] for index in kept]
    trusted_now = [new for new, old in enumerate(kept) if old in trusted]
    return replace(inputs, splits=replace(splits, candidates=candidates, trusted=trusted_now))


def load_task(folder: Path, settings: Settings, sample: Sample) -> Inputs:
    """Without a test file, the dev file is the test set and dev rows are held out of train."""
    train, dev, test = (find_split(folder, split) for split in _NAMES)
    if test is None:
        dev, test = None, dev
    if train is None or test is None:
        raise InputError(f"{folder} needs a train file, and a test or dev file")
    inputs = read_inputs(train, dev, test, settings)
    splits, rows = inputs.splits, usable(inputs.test or [], str(test))
    dev_rows = [splits.dev[i] for i in sampled(splits.task, splits.dev, sample.dev)]
    test_rows = [rows[i] for i in sampled(splits.task, rows, sample.test)]
    inputs = Inputs(replace(splits, dev=dev_rows), test_rows)
    return with_pool(inputs, sampled(splits.task, splits.candidates, sample.pool))
