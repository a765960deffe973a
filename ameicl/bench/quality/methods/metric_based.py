"""Methods that pick examples by a measure of their own, without the dev set."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import entr, softmax

from ameicl.bench.quality.arena import Arena, Selection
from ameicl.data.task import Example
from ameicl.engine.job import WIDTH, Job, Labels, length

_TEXTS_AT_ONCE = 64
_NO_LABEL = Labels.of_tokens([0])


def embeddings(arena: Arena, examples: Sequence[Example]) -> np.ndarray:
    """The unit-length mean of the last hidden states over each untemplated text."""
    encoder = arena.engine.encoder
    most = (arena.engine.info.context - 1) * WIDTH

    def sums(some: Sequence[Example]) -> np.ndarray:
        # A mean over the part that fits the context window stands for a longer text.
        texts = [encoder.start(encoder.encode(" ".join(e.fields.values())))[:most] for e in some]
        contexts = [ids[: (at + 1) * WIDTH] for ids in texts for at in range(length(ids))]
        starts = np.cumsum([0, *map(length, texts[:-1])])
        job = Job(contexts, [_NO_LABEL] * len(contexts), normalize=False, hidden=True)
        return arena.derive(job, len(some), lambda r: np.add.reduceat(r.arrays["hidden"], starts))

    batches = range(0, len(examples), _TEXTS_AT_ONCE)
    stacked = np.concatenate([sums(examples[at : at + _TEXTS_AT_ONCE]) for at in batches])
    return np.asarray(stacked / np.linalg.norm(stacked, axis=1, keepdims=True))


def greedy(labels: np.ndarray, quota: int, gains: Callable[[list[int]], np.ndarray]) -> np.ndarray:
    """Scores that rank examples by when they were picked: each time the one with the largest
    `gains(picked)` among the classes that are below their quota."""
    picked: list[int] = []
    scores = np.zeros(len(labels))
    while (
        free := (scores == 0)
        & (np.bincount(labels[picked], minlength=labels.max() + 1)[labels] < quota)
    ).any():
        picked.append(int(np.where(free, gains(picked), -np.inf).argmax()))
        scores[picked[-1]] = 1 / len(picked)
    return scores


def farthest_first(
    points: np.ndarray, labels: np.ndarray, quota: int, rng: np.random.Generator
) -> np.ndarray:
    def distances(picked: list[int]) -> np.ndarray:
        if not picked:
            return rng.random(len(points))
        return np.asarray(
            np.min([np.linalg.norm(points - points[i], axis=1) for i in picked], axis=0)
        )

    return greedy(labels, quota, distances)


def kcenter(arena: Arena) -> Selection:
    points, problem = embeddings(arena, arena.pool.examples), arena.problem
    return arena.by_scores(
        farthest_first(points, problem.labels, problem.stable_per_class, arena.rng("kcenter"))
    )


def gradient_norms(
    logits: np.ndarray, labels: np.ndarray, hidden_norms: np.ndarray | float
) -> np.ndarray:
    """Of the loss over the labels, with respect to their rows of the output layer."""
    error = softmax(logits, axis=1) - np.eye(logits.shape[1])[labels]
    return np.asarray(np.linalg.norm(error, axis=1) * hidden_norms)


def grand(arena: Arena) -> Selection:
    examples, labels = arena.pool.examples, arena.problem.labels
    if not arena.engine.has_hidden_states:
        return arena.by_scores(
            gradient_norms(arena.logits([], examples), labels, 1.0), variant="EL2N"
        )
    job = arena.engine.job([arena.pool.layout.request([], examples)], normalize=False, hidden=True)
    norms = arena.derive(
        job,
        len(job),
        lambda r: gradient_norms(r.logprobs, labels, np.linalg.norm(r.arrays["hidden"], axis=1))[
            :, None
        ],
    )
    return arena.by_scores(norms[:, 0])


def max_entropy(arena: Arena) -> Selection:
    examples, problem = arena.pool.examples, arena.problem

    def entropies(picked: list[int]) -> np.ndarray:
        logits = arena.logits([examples[i] for i in picked[-problem.shots :]], examples)
        return np.asarray(entr(softmax(logits, axis=1)).sum(axis=1))

    return arena.by_scores(greedy(problem.labels, problem.stable_per_class, entropies))
