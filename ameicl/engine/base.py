"""What all engines share: checks, tokenisation and the public `score`."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from types import TracebackType
from typing import Any, Self

import numpy as np

from ameicl.engine.encoding import Encoder
from ameicl.engine.job import Ids, Job, Labels, Readings, length
from ameicl.errors import EngineError, InputError

# Ids that are spelled out in full at one time (4 bytes each), however large the request.
_SLICE_TOKENS = 1 << 24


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
    """Scores labels as continuations of text. One thread may use an engine at a time."""

    name: str  # which engine and path run, in words
    info: ModelInfo
    encoder: Encoder
    spec: Any = None  # the EngineSpec that loaded it, if one did
    has_hidden_states = False  # robustness directions need them
    batch_tokens = 8192  # a job of this many computed tokens keeps the engine busy

    @abstractmethod
    def _run(self, job: Job) -> Readings:
        """Score a job that has been checked and is not empty."""

    def cost(self, job: Job) -> int:
        """Tokens that `run` computes at most."""
        return sum(self._cost(job.take(calls)) for calls in job.slices(_SLICE_TOKENS))

    def _cost(self, job: Job) -> int:
        return job.necessary_tokens()

    def cached_length(self, context: Ids) -> int:
        """Leading tokens that are known to need no computing."""
        return 0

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

    def check(self, job: Job) -> None:
        """Raise InputError if the job cannot be scored as it stands."""
        if (job.gold is not None or job.hidden) and not self.has_hidden_states:
            raise InputError(f"robustness needs hidden states, which {self.name} does not give")
        for context, labels in zip(job.contexts, job.labels, strict=True):
            if not context:
                raise InputError("there is no token before the label: prefix and query are empty")
            if length(context) + labels.longest > self.info.context:
                raise InputError(
                    f"the text has {length(context) + labels.longest} tokens with its label, but "
                    f"the context window of {self.info.model} holds {self.info.context}"
                )
        for gold, labels in zip(job.gold or (), job.labels, strict=False):
            if not 0 <= gold < len(labels.tokens):
                raise InputError(
                    f"gold label {gold} is not an index of {len(labels.tokens)} labels"
                )

    def run(self, job: Job) -> Readings:
        """Score token ids."""
        self.check(job)
        if not len(job):
            return Readings({"logprobs": np.zeros((0, 0))})
        parts = [(calls, self._run(job.take(calls))) for calls in job.slices(_SLICE_TOKENS)]
        readings = Readings.merge(parts)
        if any(np.isnan(array).any() for array in readings.arrays.values()):
            raise EngineError(
                f"{self.info.model} gave NaN in {self.info.dtype}; try the dtype float32"
            )
        return readings

    def jobs(
        self,
        prefixes: Sequence[str],
        queries: Sequence[str],
        labels: Sequence[str],
        gold: Sequence[int] | None = None,
    ) -> Iterator[Job]:
        """Tokenise prefixes x queries, in that order, a bounded part at a time."""
        for name, texts in (("prefixes", prefixes), ("queries", queries), ("labels", labels)):
            if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
                raise InputError(f"{name} must be a list of strings")
        if len(labels) == 0:
            raise InputError("labels is empty")
        if gold is not None and len(gold) != len(queries):
            raise InputError(f"gold has {len(gold)} entries for {len(queries)} queries")
        queries, choices = list(queries), tuple(labels)
        contexts: list[Ids] = []
        label_sets: list[Labels] = []
        answers: list[int] = []
        size = 0
        for prefix in prefixes:
            step = max(1, _SLICE_TOKENS // (len(prefix) + 256))
            for start in range(0, len(queries), step):
                if size > _SLICE_TOKENS:
                    yield Job(contexts, label_sets, None if gold is None else answers)
                    contexts, label_sets, answers, size = [], [], [], 0
                part = queries[start : start + step]
                ids, sets = self.encoder.calls(prefix, part, [choices] * len(part))
                contexts += ids
                label_sets += sets
                answers += [] if gold is None else list(gold[start : start + step])
                size += sum(map(length, ids))
        if contexts:
            yield Job(contexts, label_sets, None if gold is None else answers)

    def score(
        self,
        prefixes: Sequence[str],
        queries: Sequence[str],
        labels: Sequence[str],
        gold: Sequence[int] | None = None,
    ) -> Scores:
        """Score each label as the continuation of each prefix + query.

        `gold`, the index of each query's right label, asks for robustness directions too.
        """
        parts = [self.run(job) for job in self.jobs(prefixes, queries, labels, gold)]
        return self.gather(parts, (len(prefixes), len(queries), len(labels)), gold is not None)

    @staticmethod
    def gather(parts: Sequence[Readings], shape: tuple[int, int, int], robust: bool) -> Scores:
        """Join the readings of `jobs`."""

        def whole(name: str) -> np.ndarray:
            flat = np.concatenate([part.arrays[name] for part in parts]) if parts else np.zeros(0)
            return flat.reshape(shape)

        return Scores(
            whole("logprobs"),
            whole("direction") if robust else None,
            sum(part.computed_tokens for part in parts),
            sum(part.cached_tokens for part in parts),
        )
