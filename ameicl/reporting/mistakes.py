"""Where the default mode goes wrong, and which labels of the pool look wrong themselves."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from ameicl.run.result import Run

_MOST_CLASSES = 20  # in the confusion matrix
_MOST_ROWS = 20
DOUBTFUL = 0.5


@dataclass(frozen=True)
class Mistakes:
    recalls: list[tuple[str, int, float, str]]  # label, rows, percent found, usual wrong answer
    classes: list[str]  # those of the matrix: all, or the ones most often confused
    matrix: list[list[int]]  # [label, prediction]
    worst: list[dict[str, str]]  # the wrong answers that it was surest of


def mistakes(result: Run) -> Mistakes | None:
    if not (lines := result.predictions):
        return None
    pairs = Counter((line["label"], line["prediction"]) for line in lines)
    sizes = Counter(line["label"] for line in lines)
    wrong = [(pair, count) for pair, count in pairs.most_common() if pair[0] != pair[1]]
    usual = {label: answer for (label, answer), _ in reversed(wrong)}
    recalls = [(x, n, 100 * pairs[x, x] / n, usual.get(x, "")) for x, n in sorted(sizes.items())]
    confused = dict.fromkeys([*(label for pair, _ in wrong for label in pair), *result.task.labels])
    classes = sorted(list(confused)[:_MOST_CLASSES])
    errors = (line for line in lines if line["label"] != line["prediction"])
    return Mistakes(
        sorted(recalls, key=lambda each: each[2]),
        classes,
        [[pairs[label, answer] for answer in classes] for label in classes],
        sorted(errors, key=lambda line: -float(line["confidence"]))[:_MOST_ROWS],
    )


def doubtful(result: Run) -> list[dict[str, Any]]:
    """Rows of the pool whose label is more likely wrong than right, the most doubtful first."""
    rows = (row for row in result.rows if row["label_doubt"] > DOUBTFUL)
    return sorted(rows, key=lambda row: -row["label_doubt"])
