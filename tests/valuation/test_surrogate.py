"""The two halves of the surrogate, each on its own."""

import numpy as np
import pytest
from games import Game

from ameicl.valuation.adaptive.ppca import PPCA
from ameicl.valuation.adaptive.regression import Design, regress
from ameicl.valuation.adaptive.tuning import Tuning


def fitted(queries, logits, components):
    gold = np.arange(len(queries)) % logits.shape[-1]
    return PPCA.fit(queries, logits, gold, np.zeros(len(queries)), components)


def test_separation_is_measured_in_full_though_it_is_too_weak_for_pca():
    rng, queries = np.random.default_rng(0), np.arange(100)
    gains, right = rng.normal(0, 0.04, 2010), np.eye(2)[queries % 2]
    easy = rng.normal(1, 0.4, (100, 1))
    logits = (0.2 + gains[:, None, None]) * easy * right + rng.normal(0, 0.08, (2010, 100, 2))
    logits += rng.normal(0, 0.3, (2010, 1, 2))
    ppca = fitted(queries, logits[:10], 6)
    anchors = ppca.anchors(np.ones(100), 10, queries)
    factors, _ = ppca.measure(anchors, logits[10:, anchors])
    found = ppca.predict(lambda each, _: (each * (2 * right - 1)).sum(-1).mean(-1), factors, 0)
    assert np.corrcoef(gains[10:], found)[0, 1] > 0.5
    assert np.polyfit(gains[10:], found, 1)[0] == pytest.approx(1, abs=0.35)


def test_ppca_predicts_all_queries_from_its_anchors():
    rng, queries = np.random.default_rng(0), np.arange(100, 40, -1)
    loadings = rng.normal(size=(2, 60, 3))
    logits = np.tensordot(rng.normal(size=(80, 2)), loadings, 1) + rng.normal(size=(80, 1, 3))
    logits += rng.normal(size=(60, 3)) + rng.normal(0, 0.1, logits.shape)
    ppca = fitted(queries, logits[:40] + rng.normal(0, 9, (40, 60, 1)), 2)
    assert np.sqrt(ppca.noise.mean()) == pytest.approx(0.1, rel=0.15)
    anchors = ppca.anchors(np.ones(60), 4, queries)
    factors, covariance = ppca.infer(anchors, logits[40:, 100 - anchors])
    variance = ppca.variance(covariance)
    predicted = ppca.predict(lambda logits, _: logits, factors, variance)
    error = np.diff(predicted - logits[40:])
    assert error.std() < 0.2 < np.diff(logits - ppca.mean).std() / 8
    assert error.var() == pytest.approx(2 * variance.mean(), rel=0.3)


def test_anchors_are_the_queries_that_tell_most_for_their_tokens():
    rng, tokens = np.random.default_rng(0), np.ones(30)
    logits = rng.normal(0, 0.1, (40, 30, 2))
    logits[:, [3, 7], 0] += rng.normal(0, 2, (40, 1))
    ppca = fitted(np.arange(30), logits, 1)
    for dear, cheap in ((3, 7), (7, 3)):
        tokens[[dear, cheap]] = 5, 1
        assert set(ppca.anchors(tokens, 2, np.arange(30))) & {cheap, dear} == {cheap}
        assert cheap not in ppca.anchors(tokens, 30, np.delete(np.arange(30), cheap))


def test_the_regression_recovers_effects_of_examples_and_of_order():
    game, rng = Game(40), np.random.default_rng(1)
    labels, prompts, effects = game.problem.labels, game.random_prompts(900), rng.normal(size=40)
    clean = 5 + effects[prompts].sum(axis=1) + 2 * labels[prompts[:, -1]]
    factors = np.column_stack([clean + rng.normal(0, 0.5, 900), np.full(900, 3.0)])
    design = Design(game.problem, Tuning())
    fit = regress(design, prompts[:600], factors[:600], np.zeros(2), updates=4)
    error = design.per_example(fit.coefficients)[:, 0] - effects
    assert max(error[labels == label].std() for label in (0, 1)) < 0.12
    assert np.abs(fit.predict(prompts[600:])[:, 0] - clean[600:]).mean() < 0.2
    np.testing.assert_allclose(fit.predict(prompts)[:, 1], 3)
    assert fit.unexplained == pytest.approx([0.25, 0], abs=0.06)
