"""What result.json holds, with types."""

from dataclasses import dataclass, field, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from ameicl.data.task import Example, Task
from ameicl.run.settings import Settings

FORMAT = 2


_OPTIONAL = {"optional": True}  # such a field is left out of the file while it is None


@dataclass(frozen=True)
class DevFigures:
    accuracy: float  # in percent, or a free-text task's metric
    used_to_choose: bool
    rows: int
    random: float
    random_prompts: list[float]
    # The same by the run's objective, where that is not accuracy.
    score: float | None = field(default=None, metadata=_OPTIONAL)
    random_scores: list[float] | None = field(default=None, metadata=_OPTIONAL)


@dataclass(frozen=True)
class TestFigures:
    accuracy: float
    rows: int
    left_out: int
    also_in_pool: int
    shortened: int
    accuracy_with_offsets: float | None = field(default=None, metadata=_OPTIONAL)
    random: float | None = field(default=None, metadata=_OPTIONAL)
    macro_f1: float | None = field(default=None, metadata=_OPTIONAL)
    generated_accuracy: float | None = field(default=None, metadata=_OPTIONAL)
    invalid_answers: float | None = field(default=None, metadata=_OPTIONAL)  # percent


@dataclass(frozen=True)
class Entry:
    """A line of the comparison. Intervals hold the true figure 95 times in 100."""

    name: str
    rows: int
    tokens_per_row: float
    accuracy: float  # or a free-text task's metric
    accuracy_interval: tuple[float, ...]
    macro_f1: float | None = None
    macro_f1_interval: tuple[float, ...] | None = None
    balanced_accuracy: float | None = None
    balanced_accuracy_interval: tuple[float, ...] | None = None
    invalid: float | None = field(default=None, metadata=_OPTIONAL)  # percent of answers
    vote_accuracy: float | None = field(default=None, metadata=_OPTIONAL)  # without the model

    def by(self, objective: str) -> tuple[float, float, float]:
        """The figure for an objective's name, and its interval."""
        key = objective.replace("-", "_")
        key = key if hasattr(self, key) else "accuracy"
        return getattr(self, key), *getattr(self, f"{key}_interval")


@dataclass(frozen=True)
class ModelVersion:
    name: str
    revision: str
    dtype: str


@dataclass(frozen=True)
class ChosenExamples:
    prompt: list[Example]
    stable_set: list[Example]


@dataclass(frozen=True)
class Record:
    format: int
    prompt: list[int]  # rows of the pool
    stable_set: list[int]
    tokens: int
    cached_tokens: int
    calls: int
    model_seconds: float
    signal: bool
    dev: DevFigures
    offsets: list[float] | None
    counts: dict[str, int]
    notes: list[str]
    settings: Settings  # with the defaults that were used filled in
    model: ModelVersion
    engine: str
    version: str
    task: Task
    system_role: bool
    answer_tokens: int
    query_ending: str
    examples: ChosenExamples
    seconds: float
    test: TestFigures | None = field(default=None, metadata=_OPTIONAL)
    # Format 1 lacks the rest, and its runs are as these defaults say.
    objective: str = "accuracy"
    words: tuple[str, ...] = ()  # how the prompt writes each label, if not as it is
    instructions: dict[str, float] = field(default_factory=dict)  # those raced, with their scores
    mode: str = "prompt"
    modes: tuple[str, ...] = ("prompt",)  # all that the run offers, best first
    embedder: str | None = None
    comparison: list[Entry] = field(default_factory=list)
    compared_on: str | None = None  # "test", "held-out", or "reused" if the search saw the rows
    comparison_tokens: int = 0  # computed on the pool's own rows, beside `tokens`


def to_json(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.as_json()
    if is_dataclass(value):
        items = ((f, getattr(value, f.name)) for f in fields(value))
        return {f.name: to_json(v) for f, v in items if v is not None or not f.metadata}
    return list(map(to_json, value)) if isinstance(value, list | tuple) else value


def from_json(kind: Any, value: Any) -> Any:
    """`value`, with the dataclasses and tuples that the type `kind` names."""
    if get_origin(kind) is UnionType:
        kind = get_args(kind)[0]
    if value is not None and isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        return kind(**{name: from_json(hints[name], each) for name, each in value.items()})
    if isinstance(value, list) and get_origin(kind) in (list, tuple):
        return get_origin(kind)(from_json(get_args(kind)[0], each) for each in value)
    return value
