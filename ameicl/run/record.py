"""What result.json holds, with types."""

from dataclasses import dataclass, field, fields, is_dataclass
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from ameicl.data.task import Example, Task
from ameicl.run.settings import Settings

FORMAT = 1


_OPTIONAL = {"optional": True}  # such a field is left out of the file while it is None


@dataclass(frozen=True)
class DevFigures:
    accuracy: float  # in percent, or a free-text task's metric
    used_to_choose: bool
    rows: int
    random: float
    random_prompts: list[float]


@dataclass(frozen=True)
class TestFigures:
    accuracy: float
    rows: int
    left_out: int
    also_in_pool: int
    shortened: int
    accuracy_with_offsets: float | None = field(default=None, metadata=_OPTIONAL)
    random: float | None = field(default=None, metadata=_OPTIONAL)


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
    words: tuple[str, ...] = ()  # how the prompt writes each of the task's labels, if not as it is
    test: TestFigures | None = field(default=None, metadata=_OPTIONAL)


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
