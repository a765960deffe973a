"""The interface of every engine: labels after a text or after chat messages, as strings.

Token ids are the business of `TokenEngine`, so an engine without a tokenizer is possible.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from ameicl.engine.job import Readings
from ameicl.errors import InputError

# Characters that are spelled out in full at one time, however large the call to `score`.
_PART_CHARACTERS = 1 << 26


class Turn(NamedTuple):
    role: str
    content: str


Prefix = str | tuple[Turn, ...]
Messages = Sequence[Mapping[str, str]]  # turns as users write them


class Frame(NamedTuple):
    """A call reads `before + query + after`, and its answer is `space + label + end`."""

    before: str
    after: str = ""
    space: str = ""
    end: str = "\n"


@dataclass(frozen=True, eq=False)
class Request:
    """Queries under one prefix, each of them a call. After turns, a query is the next user turn,
    or the rest of the last turn if that is the user's."""

    prefix: Prefix
    queries: Sequence[str]
    labels: Sequence[tuple[str, ...]]  # for each query
    gold: Sequence[int] | None = None  # each query's right label: asks for robustness directions
    whole_answers: bool = True  # False if a label may be the mere start of what follows


@dataclass(frozen=True)
class Generation:
    texts: list[str]
    computed_tokens: int


@dataclass(frozen=True)
class ModelInfo:
    model: str
    revision: str
    dtype: str
    context: int  # tokens
    vocab: int


@dataclass(frozen=True, eq=False)
class Scores:
    logprobs: np.ndarray  # [prefixes, queries, labels], natural log over the whole vocabulary
    direction: np.ndarray | None  # same shape; robust label logits are logprobs + eps * direction
    computed_tokens: int
    cached_tokens: int


class Engine(ABC):
    """Scores labels as continuations of a prompt. One thread may use an engine at a time."""

    name: str  # which engine and path run, in words
    info: ModelInfo
    spec: Any = None  # the EngineSpec that loaded it, if one did
    batch_tokens = 8192  # a job of this many computed tokens keeps the engine busy
    surplus_tokens = 0  # computed so far beyond the necessary ones, as vLLM does

    # What it can give.
    logprobs: Literal["exact", "top", "none"] = "exact"  # "top": bounds for unlikely labels
    has_hidden_states = False  # robustness directions need them
    layers = 0  # decoder blocks, if their outputs can be read
    reads_plain_text = True

    @property
    def reads_chat(self) -> bool:
        return True

    @property
    def has_system_role(self) -> bool:
        return True

    @abstractmethod
    def count(self, text: str) -> int:
        """The tokens in a text, or an estimate."""

    @abstractmethod
    def read(self, requests: Sequence[Request], **wanted: Any) -> Readings:
        """One row for each call. `wanted` are the options of a `Job`, such as `normalize`.
        `pooled` asks for the means of the `layers` over each query."""

    @abstractmethod
    def generate(self, requests: Sequence[Request], steps: int) -> Generation:
        """Greedy answers of at most `steps` tokens, up to the end of the line or the turn."""

    @abstractmethod
    def estimate(self, requests: Sequence[Request], necessary: bool, steps: int = 0) -> int:
        """Tokens that `read` computes at most, or `generate` if `steps` are given. With
        `necessary`, those of an engine that computes every shared prefix once."""

    def frame(self, prefix: Prefix) -> Frame:
        """The text around a query, as the model reads it."""
        if isinstance(prefix, str):
            return Frame(prefix)
        return Frame(json.dumps([turn._asdict() for turn in prefix], ensure_ascii=False))

    def prefix_tokens(self, prefix: Prefix) -> int:
        return self.count(self.frame(prefix).before)

    def spell(self, request: Request) -> Request:
        """The request with the frame's text put in. Equal spellings give equal scores."""
        return replace(request, prefix=self.frame(request.prefix).before)

    def release(self) -> None:  # noqa: B027
        """Give up the device so that another engine fits on it. The next job takes it back."""

    def close(self) -> None:
        """Let go of the model, workers or connections for good."""
        self.release()

    def opened(self) -> AbstractContextManager["Engine"]:
        """Like `EngineSpec.opened`, but whoever loaded this engine keeps it."""
        return nullcontext(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def requests(
        self,
        prefixes: Sequence[str | Messages],
        queries: Sequence[str],
        labels: Sequence[str],
        gold: Sequence[int] | None = None,
    ) -> Iterator[list[Request]]:
        """Check the arguments of `score`, and yield its calls in order, in bounded parts."""
        for name, texts in (("queries", queries), ("labels", labels)):
            if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
                raise InputError(f"{name} must be a list of strings")
        if len(labels) == 0:
            raise InputError("labels is empty")
        if gold is not None and len(gold) != len(queries):
            raise InputError(f"gold has {len(gold)} entries for {len(queries)} queries")
        queries, choices = list(queries), tuple(labels)
        part: list[Request] = []
        size = 0
        for prefix in _checked(prefixes):
            each = len(str(prefix)) + 1024
            step = max(1, _PART_CHARACTERS // each)
            for start in range(0, len(queries), step):
                if size > _PART_CHARACTERS:
                    yield part
                    part, size = [], 0
                some = queries[start : start + step]
                answers = None if gold is None else list(gold[start : start + step])
                is_chat = not isinstance(prefix, str)
                part.append(Request(prefix, some, [choices] * len(some), answers, is_chat))
                size += each * len(some)
        if part:
            yield part

    def score(
        self,
        prefixes: Sequence[str | Messages],
        queries: Sequence[str],
        labels: Sequence[str],
        gold: Sequence[int] | None = None,
    ) -> Scores:
        """Score each label as the continuation of each prefix + query.

        If a prefix is a list of chat messages, the query is the next user message and the label is
        the answer. `gold`, the index of each query's right label, asks for robustness directions.
        """
        parts = [self.read(part) for part in self.requests(prefixes, queries, labels, gold)]
        return self.gather(parts, (len(prefixes), len(queries), len(labels)), gold is not None)

    @staticmethod
    def gather(parts: Sequence[Readings], shape: tuple[int, int, int], robust: bool) -> Scores:
        """Join the readings of `requests`."""

        def whole(name: str) -> np.ndarray:
            flat = np.concatenate([part.arrays[name] for part in parts]) if parts else np.zeros(0)
            return flat.reshape(shape)

        return Scores(
            whole("logprobs"),
            whole("direction") if robust else None,
            sum(part.computed_tokens for part in parts),
            sum(part.cached_tokens for part in parts),
        )


def _checked(prefixes: Sequence[str | Messages]) -> list[Prefix]:
    try:
        checked = [p if isinstance(p, str) else tuple(Turn(**m) for m in p) for p in prefixes]
        turns = (turn for prefix in checked if not isinstance(prefix, str) for turn in prefix)
        if not isinstance(prefixes, str) and all(isinstance(s, str) for t in turns for s in t):
            return checked
    except TypeError:
        pass
    raise InputError(
        "prefixes must be a list of strings, or of lists of messages with a role and a content"
    )
