"""Methods that reorder the vanilla prompts, using dev inputs without their labels."""

import math
from collections.abc import Callable
from itertools import permutations

import numpy as np
from scipy.special import entr, softmax

from ameicl.bench.quality.arena import Arena, Selection

_MOST_ORDERS = 24


def orders(prompt: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if math.factorial(len(prompt)) <= _MOST_ORDERS:
        return np.array(list(permutations(prompt)))
    return rng.permuted(np.tile(prompt, (_MOST_ORDERS, 1)), axis=1)


def prediction_entropy(logits: np.ndarray) -> np.ndarray:
    """Map [orders, queries, classes] to the entropy of each order's predicted labels."""
    shares = np.eye(logits.shape[-1])[logits.argmax(axis=-1)].mean(axis=1)
    return np.asarray(entr(shares).sum(axis=-1))


def closeness_to_uniform(logits: np.ndarray) -> np.ndarray:
    """Minus the KL divergence of each order's mean probabilities from the uniform prior."""
    mean = softmax(logits, axis=-1).mean(axis=1)
    return np.asarray(entr(mean).sum(axis=-1) - np.log(logits.shape[-1]))


def _reordered(arena: Arena, merit: Callable[[np.ndarray], np.ndarray]) -> Selection:
    rng = arena.rng("orders")
    trials = (arena.on_dev(orders(prompt, rng)) for prompt in arena.draw())
    return arena.select(np.array([trial.prompts[merit(trial.logits).argmax()] for trial in trials]))


def globale(arena: Arena) -> Selection:
    return _reordered(arena, prediction_entropy)


def pdo(arena: Arena) -> Selection:
    return _reordered(arena, closeness_to_uniform)
