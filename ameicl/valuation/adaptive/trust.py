"""What the method takes from the reading of every row as a query, if there was one."""

import numpy as np
from scipy.stats import norm, rankdata

from ameicl.valuation.problem import DOUBTFUL, Problem

# Past this share of doubtful queries, the rest would be chosen for agreeing with the model.
_MOST_DOUBTFUL = 0.4


def _normal_scores(numbers: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Ranks within each class, as quantiles of the standard normal. An unknown number gets 0."""
    scores = np.zeros(len(numbers))
    for label in np.unique(labels):
        rows = np.flatnonzero((labels == label) & ~np.isnan(numbers))
        scores[rows] = norm.ppf((rankdata(numbers[rows]) - 0.5) / max(len(rows), 1))
    return scores


def example_features(problem: Problem) -> np.ndarray:
    """The text's features, and the example's margins as a query. [examples, features]"""
    columns = [
        np.pad(
            _normal_scores(each[: problem.size], problem.labels[: problem.size]),
            (0, problem.retired),
        )
        for each in (problem.margins, problem.readout_margins)
        if each is not None
    ]
    return np.column_stack([problem.features, *columns])


def ease(problem: Problem, queries: np.ndarray) -> np.ndarray:
    """How plainly each of these queries belongs to its class, as a standard score."""
    if problem.query_doubt is None:
        return np.zeros(len(queries))
    return _normal_scores(-problem.query_doubt[queries], problem.gold[queries])


def trusted_queries(problem: Problem) -> np.ndarray:
    """The queries that are not doubtful. A class keeps its dev rows if all of them are."""
    if problem.query_doubt is None:
        return np.arange(len(problem.gold))
    doubtful, dev = problem.query_doubt >= DOUBTFUL, problem.gold[: problem.dev]
    doubtful &= doubtful.mean() <= _MOST_DOUBTFUL
    doubtful[: problem.dev] &= np.isin(dev, dev[~doubtful[: problem.dev]])
    return np.flatnonzero(~doubtful)


def trusted_examples(problem: Problem) -> np.ndarray:
    """The examples that are not doubtful. The least doubtful of the rest stand in for a class
    that has no other, and fill a prompt that would be short."""
    if problem.doubt is None:
        return np.arange(problem.size)
    doubt = problem.doubt[: problem.size]
    trusted, places = ~(doubt >= DOUBTFUL), -(-problem.shots // problem.classes)
    ranked = np.argsort(doubt, kind="stable")
    for members in problem.by_class(ranked):
        trusted[members[:places]] |= not trusted[members].any()
    trusted[ranked[~trusted[ranked]][: max(problem.shots - trusted.sum(), 0)]] = True
    return np.flatnonzero(trusted)
