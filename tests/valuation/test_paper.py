"""The paper's method on games whose answers are known."""

from itertools import combinations

import numpy as np
import pytest
from games import Game

from ameicl.valuation import paper
from ameicl.valuation.objectives import MEAN_SCORE
from ameicl.valuation.paper import Paper
from ameicl.valuation.problem import BudgetTooSmall


def test_the_regression_recovers_exact_marginal_effects():
    weights, rates = np.array([0.9, 0.5, 0.0, -0.4, 0.2, -0.1]), Paper().rates

    def utility(members):
        return np.tanh(members @ weights) + 0.3 * members[..., 0] * members[..., 2]

    exact = np.zeros(6)
    for i, rate, size in np.ndindex(6, len(rates), 6):
        for others in combinations(np.delete(np.arange(6), i), size):
            members = np.isin(np.arange(6), others)
            chance = rates[rate] ** size * (1 - rates[rate]) ** (5 - size) / len(rates)
            exact[i] += chance * (utility(members | (np.arange(6) == i)) - utility(members))
    rng = np.random.default_rng(0)
    drawn = rng.choice(rates, 200_000)
    memberships = rng.random((len(drawn), 6)) < drawn[:, None]
    effects, _ = paper.marginal_effects(memberships, drawn, utility(memberships), Paper(alpha=1e-5))
    np.testing.assert_allclose(effects, exact, atol=0.01)
    assert Paper().scale == pytest.approx(6.5724, abs=1e-4)


def test_a_planted_example_is_found():
    game = Game(30)
    game.gain[7] = 1.5
    planned = Paper().planned_tokens(game.valuation())
    search = Paper().search(game.valuation(), None)
    values = Paper().values(game.valuation(), search, None, 1.0)
    assert search.signal
    assert values.value.argmax() == values.prompt[-1] == 7
    assert (search.budget, game.tokens) == (None, planned)
    assert search.to_replay == []


def test_free_text_values_are_in_the_metrics_own_units():
    game, method = Game(12, classes=1, shots=12), Paper(300, 1, rates=(0.7,), alpha=1e-4)
    v = game.valuation(objective=MEAN_SCORE)
    search = method.search(v, None)
    assert search.signal
    values = method.values(v, search, None, 0.0)
    np.testing.assert_allclose(values.value, game.bias[:, 0] + game.gain, atol=0.1)


def test_noise_gives_no_signal_and_a_budget_is_kept():
    noise = Game(30, effect=0, separation=0)
    with pytest.raises(BudgetTooSmall, match="for 10 subsets"):
        Paper().check_budget(noise.valuation(), 100_000)
    assert noise.tokens == 0
    search = Paper().search(noise.valuation(), 400_000)
    assert not search.signal
    assert 380_000 < noise.tokens <= search.budget == 400_000
    assert len(search.memberships) == len(search.rates) == len(search.random_trials)
