"""Objectives, and the eps and offsets that they drive."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from games import Game
from scipy import stats
from sklearn import metrics

from ameicl.valuation.objectives import ACCURACY, BALANCED_ACCURACY, MACRO_F1, MEAN_SCORE
from ameicl.valuation.offsets import helpful_offsets
from ameicl.valuation.problem import Trial
from ameicl.valuation.robustness import default_eps

SKLEARN = {
    ACCURACY: metrics.accuracy_score,
    MACRO_F1: partial(metrics.f1_score, average="macro"),
    BALANCED_ACCURACY: metrics.balanced_accuracy_score,
}
EACH = pytest.mark.parametrize("objective", SKLEARN, ids=lambda objective: objective.name)


def sample(seed, rows, shares=(0.9, 0.1), separation=1.5, bias=0.0):
    rng = np.random.default_rng(seed)
    gold = rng.choice(len(shares), rows, p=shares)
    logits = rng.normal(size=(rows, len(shares))) + separation * np.eye(len(shares))[gold]
    logits[:, 0] += bias
    return logits, gold


@EACH
@pytest.mark.filterwarnings("ignore:y_pred contains classes")
@pytest.mark.parametrize("bias", [0, 9])
@pytest.mark.parametrize("shares", [(0.9, 0.1), (0.5, 0, 0.3, 0.15, 0.05, 0)])
def test_scores_equal_scikit_learns(objective, shares, bias):
    logits, gold = sample(0, 80, shares, bias=bias)
    both = np.array([logits, -logits])
    expected = [100 * SKLEARN[objective](gold, each.argmax(axis=1)) for each in both]
    assert objective.score(both, gold) == pytest.approx(expected)


@pytest.mark.parametrize("objective", [MACRO_F1, BALANCED_ACCURACY])
def test_weights_undo_oversampling(objective):
    logits, gold = sample(0, 200)
    rows, weighted = (
        np.r_[:200, np.flatnonzero(gold).repeat(4)],
        replace(objective, shares=tuple(np.bincount(gold) / 200)),
    )
    assert weighted.score(logits[rows], gold[rows]) == pytest.approx(objective.score(logits, gold))
    expected = weighted.expected(logits[rows], gold[rows], np.ones(len(rows)))
    assert expected == pytest.approx(objective.expected(logits, gold, np.ones(200)), abs=1e-5)


@EACH
def test_the_expected_utility_is_the_mean_under_noise(objective):
    logits, gold = sample(0, 300, bias=1.0)
    noisy = logits + np.random.default_rng(1).normal(0, 1.5, (400, *logits.shape))
    expected = 100 * objective.expected(logits, gold, np.full(300, 1.5**2))
    assert expected == pytest.approx(objective.score(noisy, gold).mean(), abs=0.7)


@EACH
@pytest.mark.parametrize(("rows", "shares"), [(150, (0.9, 0.1)), (500, (0.04,) * 25)])
def test_intervals_cover_the_true_score(objective, rows, shares):
    truth = objective.score(*sample(1000, 100_000, shares, bias=1.0))
    bounds = [objective.interval(*sample(seed, rows, shares, bias=1.0)) for seed in range(300)]
    assert 0.92 <= np.mean([low <= truth <= high for low, high in bounds]) <= 0.99


def test_an_interval_for_free_text_is_students():
    scores = np.random.default_rng(0).random((30, 1))
    expected = stats.ttest_1samp(scores[:, 0], 0).confidence_interval()
    assert MEAN_SCORE.interval(scores, np.zeros(30, int)) == pytest.approx(tuple(expected))


@EACH
def test_the_tests_keep_their_level_and_find_real_gains(objective):
    def passed(separation):
        draws = [sample(seed, 200, separation=separation, bias=2.0) for seed in range(200)]
        rivals = np.random.default_rng(200).normal([2, 0], size=(200, 200, 2))
        paired = [
            objective.paired_test(x, r, gold) for (x, gold), r in zip(draws, rivals, strict=True)
        ]
        return np.mean(np.array([paired, [objective.constant_test(*d) for d in draws]]) > 2, axis=1)

    assert passed(0).max() <= 0.06
    assert passed(4).min() > 0.9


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


@pytest.mark.parametrize("objective", [MACRO_F1, BALANCED_ACCURACY])
@pytest.mark.parametrize("shares", [(0.9, 0.1), (0.5, 0.5)], ids=["as they come", "oversampled"])
def test_offsets_come_close_to_the_objectives_best(objective, shares):
    weighted = replace(objective, shares=(0.9, 0.1))
    offsets = helpful_offsets(*sample(0, 1000, shares, bias=4.0), weighted)
    logits, gold = sample(1, 20_000, bias=4.0)
    best = max(objective.score(logits - [shift, 0], gold) for shift in np.arange(0, 5, 0.1))
    assert objective.score(logits + offsets, gold) > best - 1


def test_the_default_eps_follows_the_objective():
    game = Game(dev=4000, shares=[0.9, 0.1])
    gold, queries = game.problem.gold[:4000], np.arange(4000)[None]
    logits = np.random.default_rng(0).normal([2, 0], size=(1, 4000, 2)) + 2 * np.eye(2)[gold]
    trial = Trial("", np.zeros((1, 1), int), queries, logits, -30 * np.eye(2)[gold][None])
    eps = default_eps(game.valuation(objective=BALANCED_ACCURACY), [trial])
    clean, robust = (
        BALANCED_ACCURACY.score(t.logits[0], gold) for t in (trial, trial.perturbed(eps))
    )
    assert 0.27 < (clean - robust) / (clean - 50) < 0.34
