"""The work that every engine does, on token ids: contexts x labels -> log-probabilities."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

# Token ids as int32 bytes, which join, sort, hash and compare at C speed.
Ids = bytes
WIDTH = 4


def pack(tokens: Iterable[int]) -> Ids:
    return array("i", tokens).tobytes()


def unpack(ids: Ids) -> list[int]:
    return array("i", ids).tolist()


def length(ids: Ids) -> int:
    return len(ids) // WIDTH


def shared_length(a: Ids, b: Ids) -> int:
    """How many leading tokens two sequences have in common."""
    size = min(len(a), len(b))
    difference = int.from_bytes(a[:size], "big") ^ int.from_bytes(b[:size], "big")
    return (size - (difference.bit_length() + 7) // 8) // WIDTH


def shared_lengths(ordered: Sequence[Ids]) -> list[int]:
    """For each sequence, the tokens that it shares with the one before."""
    return [0, *(shared_length(a, b) for a, b in pairwise(ordered))][: len(ordered)]


@dataclass(frozen=True)
class Labels:
    """Continuations of a context. Where a label merges with the text's last tokens, the context
    stops before those, for all labels alike."""

    tokens: tuple[Ids, ...]

    @classmethod
    def of_tokens(cls, tokens: Iterable[int]) -> "Labels":
        return cls(tuple(pack([token]) for token in tokens))

    @cached_property
    def longest(self) -> int:
        return max(map(length, self.tokens))

    @cached_property
    def paths(self) -> list[Ids]:
        """What the model must read after the context: the labels less their last tokens."""
        stems = sorted({ids[:-WIDTH] for ids in self.tokens})
        return [a for a, b in pairwise(stems) if not b.startswith(a)] + stems[-1:]

    @cached_property
    def reads(self) -> np.ndarray:
        """A column (label, path, offset, token) for each scored token."""
        columns = []
        for label, ids in enumerate(self.tokens):
            path = next(i for i, p in enumerate(self.paths) if p.startswith(ids[:-WIDTH]))
            columns += [(label, path, *read) for read in enumerate(unpack(ids))]
        return np.array(columns).T

    @cached_property
    def fork(self) -> int:
        """The offset at which the labels first differ, or the shortest one's last token."""
        shared = shared_length(min(self.tokens), max(self.tokens))
        return min(shared, min(map(length, self.tokens)) - 1)

    @cached_property
    def fork_tokens(self) -> tuple[int, ...]:
        return tuple(unpack(ids)[self.fork] for ids in self.tokens)


@dataclass(frozen=True, eq=False)
class Job:
    """One call for each context. Calls that start alike share that work."""

    contexts: Sequence[Ids]
    labels: Sequence[Labels]
    gold: Sequence[int] | None = None  # each call's right label: asks for robustness directions
    normalize: bool = True  # False lets a call's scores be off by a constant, which is cheaper
    top: bool = False  # asks for the likeliest token after each context
    hidden: bool = False  # asks for the head's input after each context
    keep: Sequence[Ids] = ()  # prefixes worth caching for later jobs
    layers: tuple[int, ...] = ()  # asks for these decoder blocks' outputs (from 1, not the last)
    pooled_from: Sequence[int] | None = None  # asks for their means from each of these positions

    def __len__(self) -> int:
        return len(self.contexts)

    def take(self, calls: Iterable[int]) -> "Job":
        return replace(
            self,
            contexts=[self.contexts[i] for i in calls],
            labels=[self.labels[i] for i in calls],
            gold=None if self.gold is None else [self.gold[i] for i in calls],
            pooled_from=None if self.pooled_from is None else [self.pooled_from[i] for i in calls],
        )

    def by_labels(self) -> Iterator[tuple[Labels, np.ndarray]]:
        """Each distinct set of labels, with the calls that use it."""
        groups: dict[Labels, list[int]] = {}
        for call, labels in enumerate(self.labels):
            groups.setdefault(labels, []).append(call)
        return ((labels, np.array(calls)) for labels, calls in groups.items())

    def slices(self, tokens: int) -> Iterator[range]:
        """Runs of calls that each spell out at most this many tokens, or are a single call."""
        start = size = 0
        for call, (context, labels) in enumerate(zip(self.contexts, self.labels, strict=True)):
            spelled = (length(context) + labels.longest) * len(labels.paths)
            if size and size + spelled > tokens:
                yield range(start, call)
                start, size = call, 0
            size += spelled
        if size:
            yield range(start, len(self))

    def sequences(self) -> list[Ids]:
        """Everything that the model reads, call by call and path by path."""
        calls = zip(self.contexts, self.labels, strict=True)
        return [context + path for context, labels in calls for path in labels.paths]

    def necessary_tokens(self) -> int:
        """Tokens computed when every shared prefix is computed once."""
        ordered = sorted(self.sequences())
        return sum(map(length, ordered)) - sum(shared_lengths(ordered))

    @property
    def state_scores(self) -> int:
        """What the states of one call count for, against a limit on scores."""
        return 1024 * (self.hidden + 2 * len(self.layers))

    @property
    def width(self) -> int:
        return max((len(labels.tokens) for labels in self.labels), default=0)


@dataclass(frozen=True, eq=False)
class Readings:
    """A job's results, as arrays with one row for each call.

    `logprobs` [calls, labels] is -inf past a call's own labels. On request there are also
    `direction` [calls, labels], `top_token`, `top_logprob` [calls], `hidden` [calls, size], and
    `states` and `mean_states` [calls, layers, size].
    """

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    computed_tokens: int = 0
    cached_tokens: int = 0

    @property
    def logprobs(self) -> np.ndarray:
        return self.arrays["logprobs"]

    @property
    def direction(self) -> np.ndarray | None:
        return self.arrays.get("direction")

    @staticmethod
    def merge(parts: Sequence[tuple[Sequence[int] | np.ndarray, "Readings"]]) -> "Readings":
        """Put together the readings of a job that was split, given each part's calls."""
        count = sum(len(calls) for calls, _ in parts)
        arrays = {}
        for name, first in parts[0][1].arrays.items():
            shape = max(part.arrays[name].shape[1:] for _, part in parts)
            whole = np.full((count, *shape), -np.inf if name == "logprobs" else 0, first.dtype)
            for calls, part in parts:
                block = part.arrays[name]
                columns = whole[:, : block.shape[1]] if block.ndim > 1 else whole
                columns[np.asarray(calls)] = block
            arrays[name] = whole
        return Readings(
            arrays,
            sum(part.computed_tokens for _, part in parts),
            sum(part.cached_tokens for _, part in parts),
        )


def blank_logprobs(job: Job) -> np.ndarray:
    """Zeros to add token log-probabilities to, and -inf where a call has no such label."""
    counts = np.array([len(labels.tokens) for labels in job.labels])
    return np.where(np.arange(job.width) < counts[:, None], 0.0, -np.inf)
