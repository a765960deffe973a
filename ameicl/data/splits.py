"""From a pool and a dev file to candidates and a dev set, counting what was left out."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ameicl.data.task import Example, Task
from ameicl.errors import InputError
from ameicl.valuation.sampling import stratified_order

_DEV_PER_CLASS = 50
_MOST_HELD_OUT = 400


@dataclass(frozen=True, eq=False)
class Splits:
    task: Task
    rows: list[Example]  # every record of the pool
    candidates: list[Example]  # each different text and label once
    dev: list[Example]
    trusted: list[int]  # candidates whose label is given and undisputed: they can serve as queries
    labelled: bool  # False if the candidates' labels were made up
    counts: dict[str, int]  # rows that were not ordinary, by kind


def is_empty(example: Example) -> bool:
    return not example.content.strip("\x1f")


def usable(examples: Sequence[Example], name: str) -> list[Example]:
    """Those with a text and a label."""
    kept = [example for example in examples if example.label and not is_empty(example)]
    if not kept:
        raise InputError(f"{name} has no row with both a text and a label")
    return kept


def classes_of(task: Task, examples: Sequence[Example]) -> np.ndarray:
    return np.array([task.index.get(example.label or "", 0) for example in examples], int)


def _hold_out(task: Task, examples: list[Example], rng: np.random.Generator) -> list[Example]:
    classes = classes_of(task, examples)
    size = min(_DEV_PER_CLASS * max(len(task.labels), 2), _MOST_HELD_OUT, len(examples) // 3)
    # Each class keeps at least one example in the pool.
    spare = np.setdiff1d(np.arange(len(examples)), np.unique(classes, return_index=True)[1])
    chosen = spare[stratified_order(rng, classes[spare])[:size]] if len(spare) else spare
    if len(chosen) < 2:
        raise InputError(f"{len(examples)} labelled rows are too few to hold out a dev set")
    return [examples[index] for index in np.sort(chosen)]


def split(
    task: Task,
    rows: list[Example],
    dev_rows: list[Example] | None,
    rng: np.random.Generator,
    pairing: str | None = None,
) -> Splits:
    """`pairing` hides the pool's labels: each text gets a `random` label, or `all` of them."""
    written = [example for example in rows if not is_empty(example)]
    eligible = written if pairing else usable(written, "the pool")
    first: dict[tuple[str, str | None], Example] = {}
    for example in eligible:
        first.setdefault((example.content, example.label), example)
    versions = Counter(content for content, label in first if label)
    if dev_rows is None:
        sound = [e for e in first.values() if e.label and versions[e.content] == 1]
        dev = _hold_out(task, sound, rng)
    else:
        dev = usable(dev_rows, "the dev set")
    in_dev = {example.content for example in dev}
    candidates = [example for example in first.values() if example.content not in in_dev]
    if not candidates:
        raise InputError("every text of the pool is also in the dev set")
    left_out = Counter(example.left_out for example in written if example.left_out and not pairing)
    counts = {
        "empty": len(rows) - len(written),
        "unlabelled": len(written) - len(eligible) - left_out.total(),
        **left_out,
        "duplicate": len(eligible) - len(first),
        "conflicting": sum(versions[example.content] > 1 for example in eligible),
        "held out for dev" if dev_rows is None else "also in dev": len(first) - len(candidates),
        "dev rows without text or label": len(dev_rows or dev) - len(dev),
    }
    trusted = [i for i, example in enumerate(candidates) if versions[example.content] == 1]
    if pairing:
        candidates, trusted = _paired(task, candidates, pairing, rng), []
    if missing := set(task.labels) - {example.label for example in candidates}:
        raise InputError(f"the pool has no usable example of the class {min(missing)!r}")
    return Splits(
        task, rows, candidates, dev, trusted, not pairing, {k: n for k, n in counts.items() if n}
    )


def _paired(
    task: Task, examples: list[Example], pairing: str, rng: np.random.Generator
) -> list[Example]:
    if not task.labels:
        raise InputError("an unlabelled pool needs a task with classes, not free-text answers")
    texts = list({example.content: example for example in reversed(examples)}.values())[::-1]
    if pairing == "all":
        return [
            replace(e, label=label) for e in texts for label in task.labels[: e.options or None]
        ]
    # The draw follows the text, so an example keeps its label when the pool changes.
    salt = int(rng.integers(1 << 30))
    draws = (np.random.default_rng([salt, int(replace(e, label=None).key, 16)]) for e in texts)
    return [
        replace(e, label=task.labels[draw.integers(e.options or len(task.labels))])
        for e, draw in zip(texts, draws, strict=True)
    ]
