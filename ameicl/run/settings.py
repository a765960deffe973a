"""What a user can choose about a valuation."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from ameicl.data.task.answer_key import READINGS
from ameicl.errors import InputError
from ameicl.scoring.metrics import CLASS_METRICS, METRICS, PYTHON, Metric


@dataclass(frozen=True)
class Settings:
    method: str = "adaptive"  # or "paper"
    shots: int | None = None
    budget: int | None = None  # tokens
    seed: int = 0
    unlabelled: bool = False
    pairing: str = "random"  # an unlabelled text gets a "random" label, "all", or a "guess"
    template: str | None = None
    instruction: str | Sequence[str] | None = None  # several are raced
    text_column: str | None = None
    label_column: str | None = None
    labels: Mapping[Any, str | None] | None = None  # a file's label -> the word in the prompt
    encoding: str | None = None  # of text files
    chat: bool | None = None  # None: if the model has a chat template
    metric: str | Metric | None = None
    eps: float | None = None
    robust_weight: float = 1.0  # the paper's lambda
    answer_as: str | None = None  # how multiple-choice answers name their options
    baseline: Any = None  # the user's own prompt: a file, its text, or chat messages
    embedder: str | None = None  # a sentence-transformers model, or "tfidf"

    def __post_init__(self) -> None:
        if not all(isinstance(each, str) for each in self.instructions):
            raise InputError("instruction must be a string, or a list of strings")
        if self.pairing not in ("guess", "random", "all"):
            raise InputError(f"unknown pairing {self.pairing!r}; choose guess, random or all")
        for name, least in (
            ("shots", 0),
            ("budget", 1),
            ("seed", 0),
            ("eps", 0),
            ("robust_weight", 0),
        ):
            number = getattr(self, name)
            if number is not None and not least <= number < math.inf:
                raise InputError(f"{name} must be at least {least}, not {number}")
        named = isinstance(self.metric, str) and not self.metric.startswith(PYTHON)
        if named and self.metric not in METRICS:
            raise InputError(f"unknown metric {self.metric!r}; choose from {', '.join(METRICS)}")
        if self.answer_as not in (None, *READINGS):
            raise InputError(f"unknown answer_as {self.answer_as!r}; choose {', '.join(READINGS)}")

    @property
    def free_text(self) -> bool | None:
        """None leaves it to the data."""
        return None if self.metric is None else self.metric not in CLASS_METRICS

    @property
    def instructions(self) -> list[str]:
        given = self.instruction
        return [given] if isinstance(given, str) else list(dict.fromkeys(given or ()))

    def as_json(self) -> dict[str, Any]:
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        several = self.instructions
        plain["instruction"] = several if len(several) > 1 else next(iter(several), None)
        if isinstance(self.baseline, os.PathLike):
            plain["baseline"] = os.fspath(self.baseline)
        plain["labels"] = self.labels and {str(raw): word for raw, word in self.labels.items()}
        if callable(self.metric):
            name = getattr(self.metric, "__qualname__", type(self.metric).__name__)
            plain["metric"] = f"{PYTHON}{self.metric.__module__}.{name}"
        return plain
