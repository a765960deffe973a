"""Methods that score examples by the prompts that held them: Chang and Jia's (ACL 2023), and
DemoShapley (Xie et al., arXiv 2410.07523)."""

import numpy as np
from scipy import sparse

from ameicl.bench.quality.arena import Arena, Selection
from ameicl.valuation.sampling import balanced_prompts

_RATE, _MOMENTUM, _DECAY, _BATCH, _EPOCHS = 0.1, 0.9, 5e-4, 512, 50


def oneshot(arena: Arena) -> Selection:
    return arena.by_scores(arena.accuracies(arena.on_dev(np.arange(arena.problem.size)[:, None])))


def top_prompts(arena: Arena, count: int) -> Selection:
    pool = arena.scored_pool()
    best = pool.prompts[np.argsort(-arena.accuracies(pool), kind="stable")[:count]]
    return arena.select(arena.draw(np.unique(best)), pool_prompts=len(pool.prompts))


def conditional_accuracy(prompts: np.ndarray, accuracies: np.ndarray, size: int) -> np.ndarray:
    """The mean accuracy of the prompts that hold each example; zero if there is none."""
    total = np.bincount(prompts.ravel(), accuracies.repeat(prompts.shape[1]), size)
    return np.asarray(total / np.bincount(prompts.ravel(), minlength=size).clip(min=1))


def condacc(arena: Arena) -> Selection:
    pool = arena.scored_pool()
    scores = conditional_accuracy(pool.prompts, arena.accuracies(pool), arena.problem.size)
    return arena.by_scores(scores, pool_prompts=len(pool.prompts))


def demoshapley(arena: Arena) -> Selection:
    """Each example's mean gain in dev accuracy when it is appended to a random shorter prompt.
    Every start of a random prompt is scored, down to none, in as many calls as CondAcc makes."""
    problem, shots = arena.problem, arena.problem.shots
    count = max(arena.protocol.pool_prompts // shots, 1)
    prompts = balanced_prompts(arena.rng("demoshapley"), [np.arange(problem.size)], shots, count)
    starts = [prompts[:1, :0], *(prompts[:, : length + 1] for length in range(shots))]
    accuracies = np.broadcast_arrays(*(arena.accuracies(arena.on_dev(each)) for each in starts))
    gains = np.diff(accuracies, axis=0).T
    scores = conditional_accuracy(prompts.reshape(-1, 1), gains.ravel(), problem.size)
    return arena.by_scores(scores, permutations=count)


def _descend(
    design: sparse.csr_array, margins: np.ndarray, start: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """SGD on each dev example's own mean squared error; one column of weights for each."""
    weights, velocity = start.copy(), np.zeros_like(start)
    for _ in range(_EPOCHS):
        order = rng.permutation(len(margins))
        for at in range(0, len(order), _BATCH):
            rows = order[at : at + _BATCH]
            error = design[rows] @ weights - margins[rows]
            velocity = (
                _MOMENTUM * velocity + design[rows].T @ error * (2 / len(rows)) + _DECAY * weights
            )
            weights -= _RATE * velocity
    return weights


def datamodel_scores(
    prompts: np.ndarray, margins: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """How often an example, in a place that fits a label pattern, raises a dev example's margin."""
    (count, shots), size = prompts.shape, len(labels)
    columns = np.column_stack([prompts + size * np.arange(shots), np.full(count, size * shots)])
    starts = np.arange(count + 1) * (shots + 1)
    design = sparse.csr_array(
        (np.ones(columns.size, np.float32), columns.ravel(), starts), (count, size * shots + 1)
    )
    margins = margins.astype(np.float32)
    shared = _descend(
        design, margins, np.zeros((size * shots + 1, margins.shape[1]), np.float32), rng
    )
    scores = np.zeros(size)
    patterns, which = np.unique(labels[prompts], axis=0, return_inverse=True)
    for index, pattern in enumerate(patterns):
        if len(set(pattern)) > 1 or shots == 1:
            rows = np.flatnonzero(which.ravel() == index)
            weights = _descend(design[rows], margins[rows], shared, rng)[:-1].reshape(
                shots, size, -1
            )
            scores += ((weights > 0).sum(axis=-1) * (pattern[:, None] == labels)).sum(axis=0)
    return scores


def datamodels(arena: Arena) -> Selection:
    pool = arena.scored_pool()
    is_gold = np.arange(arena.problem.classes) == arena.dev_gold[:, None]
    margins = pool.logits[:, is_gold] - np.where(is_gold, -np.inf, pool.logits).max(axis=-1)
    scores = datamodel_scores(pool.prompts, margins, arena.problem.labels, arena.rng("datamodels"))
    return arena.by_scores(scores, pool_prompts=len(pool.prompts))
