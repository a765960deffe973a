"""Objectives, and the eps and offsets that they drive."""

import numpy as np
import pytest
from games import Game
from scipy import stats

from ameicl.valuation.objectives import ACCURACY, MEAN_SCORE
from ameicl.valuation.offsets import helpful_offsets
from ameicl.valuation.problem import Trial
from ameicl.valuation.robustness import default_eps


def test_the_paired_test_is_students():
    ours, theirs = np.random.default_rng(0).normal([[[0.3]], [[0]]], size=(2, 200, 1))
    expected = stats.ttest_rel(ours[:, 0], theirs[:, 0], alternative="greater").pvalue
    z = MEAN_SCORE.paired_test(ours, theirs, np.zeros(200, int))
    assert z == pytest.approx(stats.norm.isf(expected), abs=0.02)


@pytest.mark.parametrize("scale", [0.01, 30.0])
def test_the_default_eps_costs_at_most_a_third_of_the_lead(scale):
    gold, queries = np.arange(2000) % 2, np.arange(2000)[None]
    logits = np.random.default_rng(0).normal(size=(1, 2000, 2)) + np.eye(2)[gold]
    trial = Trial("", np.zeros((1, 1), int), queries, logits, -scale * np.eye(2)[gold][None])
    eps = default_eps(Game(dev=2000).valuation(), [trial])
    clean, robust = (ACCURACY.score(t.logits[0], gold) - 50 for t in (trial, trial.perturbed(eps)))
    assert eps == 0.1 if scale < 1 else 0.27 < 1 - robust / clean < 0.34


def test_offsets_come_only_with_a_bias():
    gold = np.arange(600) % 2
    logits = np.random.default_rng(0).normal(size=(600, 2)) + 2 * np.eye(2)[gold]
    assert helpful_offsets(logits, gold, ACCURACY) is None
    offsets = helpful_offsets(logits + np.array([3, 0]), gold, ACCURACY)
    assert np.diff(offsets)[0] == pytest.approx(3, abs=0.4)
