"""Linear classifiers on what the model computes for a row, its embedding and its words."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ameicl.data.task import Example
from ameicl.engine.base import Engine
from ameicl.programs.embedding import Embedder
from ameicl.programs.program import Program
from ameicl.programs.tfidf import Tfidf

Features = Mapping[str, Any]  # by name, dense or sparse blocks [rows, width]


@dataclass(frozen=True)
class Reading:
    """What is taken from the model's one call on a row."""

    labels: bool  # the labels' log-probabilities
    hidden: bool = False  # the head's input
    layers: tuple[int, ...] = ()  # these blocks' last outputs, and their means over the row
    width: int | None = None  # the leading coordinates that are kept of each state


@dataclass(frozen=True, eq=False)
class Linear:
    weights: Mapping[str, np.ndarray]  # [width, classes] for each block of features
    bias: np.ndarray

    def __call__(self, features: Features) -> np.ndarray:
        return sum((features[name] @ w for name, w in self.weights.items()), self.bias)

    @staticmethod
    def mix(shares: Sequence[float] | np.ndarray, members: Sequence["Linear"]) -> "Linear":
        weights: dict[str, np.ndarray] = {}
        for share, member in zip(map(float, shares), members, strict=True):
            for name, block in member.weights.items():
                weights[name] = (weights.get(name, 0) + share * block).astype(np.float32)
        bias = np.asarray(shares) @ np.array([member.bias for member in members])
        return Linear(weights, bias.astype(np.float32))


@dataclass(frozen=True, eq=False, kw_only=True)
class LinearProgram(Program):
    """The readout, or without a `reading`, a baseline that never calls the model. `linear` gives
    calibrated logits, and the rule's offsets turn them into the decisions that an objective wants.
    """

    linear: Linear
    reading: Reading | None = None
    embedder: Embedder | None = None
    tfidf: Tfidf | None = None

    def needs(self, engine: Engine) -> str | None:
        if self.reading and self.reading.hidden and not engine.has_hidden_states:
            return "hidden states"
        if self.reading and any(layer >= engine.layers for layer in self.reading.layers):
            return "the states of middle layers"
        return None


def text_features(
    rows: Sequence[Example], embedder: Embedder | None, tfidf: Tfidf | None
) -> dict[str, Any]:
    """The blocks that need no call."""
    texts, sources = [row.text for row in rows], {"embedding": embedder, "tfidf": tfidf}
    return {name: source.vectors(texts) for name, source in sources.items() if source}
