"""Both methods on games whose answers are known."""

import re
import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest
from games import Game
from hypothesis import given
from hypothesis import strategies as st

from ameicl import InputError
from ameicl.valuation import adaptive, budget, paper
from ameicl.valuation.offsets import helpful_offsets
from ameicl.valuation.problem import Trial
from ameicl.valuation.sampling import ascending_prompt, balanced_prompts, covering_count
from ameicl.valuation.utility import default_eps, hits


def play(game, tokens=None, seed=0):
    tokens = tokens or budget.default_budget(game.problem, np.arange(game.problem.size))
    search = adaptive.run(game.problem, game, np.random.default_rng(seed), tokens)
    assert game.tokens <= tokens
    return search, adaptive.values(game.problem, search, None, 1.0)


@pytest.mark.parametrize(("classes", "shots"), [(2, 4), (4, 4)])
def test_planted_values_come_back(classes, shots):
    game = Game(120, classes, shots, separation=0.8)
    search, values = play(game)
    assert search.signal
    assert np.corrcoef(values.generalization[:60], game.true_values(range(60)))[0, 1] > 0.65
    assert np.corrcoef(values.generalization, values.robustness)[0, 1] > 0.8
    random = game.fresh_accuracy(game.random_prompts(60))
    assert game.fresh_accuracy(values.prompt) > random + 12
    assert game.fresh_accuracy(game.random_prompts(60, values.stable_set)) > random + 4


def test_intervals_cover_nine_in_ten():
    covered = []
    for seed in range(8):
        game = Game([200, 1000][seed % 2], seed=seed)
        search, _ = play(game, seed=seed)
        values = adaptive.values(game.problem, search, None, 0.0)
        covered += list(
            abs(values.value[:80] - game.true_values(range(80))) < 1.645 * values.stderr[:80]
        )
    assert 0.85 <= np.mean(covered) <= 0.95


def test_pure_noise_gives_no_signal():
    signals = [
        play(Game(60, seed=seed, effect=0, separation=0), 60_000, seed)[0].signal
        for seed in range(20)
    ]
    assert sum(signals) <= 1


def test_equally_good_prompts_give_no_signal():
    assert not play(Game(100, effect=0, separation=0.12))[0].signal


def test_more_budget_gives_better_prompts():
    def mean(tokens):
        games = [Game(600, seed=seed) for seed in range(5)]
        return np.mean([game.fresh_accuracy(play(game, tokens)[1].prompt) for game in games])

    assert mean(400_000) > mean(55_000) + 1


@pytest.mark.parametrize(
    "shape",
    [
        {"size": 20, "dev": 8},
        {"shots": 1},
        {"shots": 3},
        {"shots": 13},
        {"size": 6, "shots": 6, "dev": 4},
        {"classes": 12, "shots": 4},
        {"shares": [0.93, 0.07]},
        {"size": 1500, "classes": 3, "shots": 3, "shares": [0.8, 0.19, 0.01]},
    ],
)
def test_every_setting_works_at_the_least_budget_named(shape):
    game = Game(**shape)
    with pytest.raises(InputError, match="least that works") as caught:
        play(game, 10)
    assert game.tokens == 0
    search, values = play(game, int(re.search(r"\d+$", str(caught.value))[0]))
    assert adaptive.times_shown(game.problem, search.trials).min() >= 1
    assert np.isfinite([values.value, values.stderr]).all()
    assert len(set(values.prompt)) == game.problem.shots


def test_the_same_seed_gives_the_same_result():
    first, second, other = (play(Game(80), 50_000, seed)[1] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.value, second.value)
    np.testing.assert_array_equal(first.prompt, second.prompt)
    assert not np.array_equal(first.value, other.value)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.integers(1, 12), st.integers(0, 9))
def test_prompts_are_balanced_and_cover_the_pool(sizes, shots, seed):
    shots, labels = min(shots, sum(sizes)), np.repeat(np.arange(len(sizes)), sizes)
    members = [np.flatnonzero(labels == label) for label in range(len(sizes))]
    prompts = balanced_prompts(
        np.random.default_rng(seed), members, shots, covering_count(sizes, shots)
    )
    shown = np.bincount(prompts.ravel(), minlength=len(labels))
    assert shown.min() >= 1
    assert all(np.ptp(shown[each]) <= 1 for each in members)
    for prompt in prompts:
        counts = np.bincount(labels[prompt], minlength=len(sizes))
        assert len(set(prompt)) == shots
        assert ((counts >= counts.max() - 1) | (counts == sizes)).all()


def test_the_regression_recovers_exact_marginal_effects():
    weights, rates = np.array([0.9, 0.5, 0.0, -0.4, 0.2, -0.1]), paper.PUBLISHED.rates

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
    effects, _ = paper.marginal_effects(
        memberships, drawn, utility(memberships), paper.Settings(alpha=1e-5)
    )
    np.testing.assert_allclose(effects, exact, atol=0.01)
    assert paper.PUBLISHED.scale == pytest.approx(6.5724, abs=1e-4)


def test_the_papers_method_finds_a_planted_example():
    game = Game(30)
    game.gain[7] = 1.5
    search = paper.run(game.problem, game, np.random.default_rng(0))
    values = paper.values(game.problem, search, None, 1.0)
    assert search.signal
    assert values.value.argmax() == values.prompt[-1] == 7
    noise = Game(30, effect=0, separation=0)
    assert not paper.run(noise.problem, noise, np.random.default_rng(0), 400_000).signal
    assert noise.tokens <= 400_000


def test_the_papers_order_puts_the_best_last():
    members = [np.array([0, 1, 2]), np.array([3, 4, 5])]
    assert ascending_prompt(members, np.array([9, 8, 7, 1, 3, 2]), 4).tolist() == [5, 4, 1, 0]


@pytest.mark.parametrize("scale", [0.01, 30.0])
def test_the_default_eps_costs_at_most_a_third_of_the_lead(scale):
    gold = np.arange(2000) % 2
    logits = np.random.default_rng(0).normal(size=(1, 2000, 2)) + np.eye(2)[gold]
    trial = Trial(
        "race", np.zeros((1, 1), int), np.arange(2000)[None], logits, -scale * np.eye(2)[gold][None]
    )
    eps = default_eps([trial], gold)
    lost = 1 - (hits(trial.perturbed(eps).logits, gold).mean() - 0.5) / (
        hits(logits, gold).mean() - 0.5
    )
    assert eps == 0.1 if scale < 1 else 0.27 < lost < 0.34


def test_offsets_come_only_with_a_bias():
    gold = np.arange(600) % 2
    logits = np.random.default_rng(0).normal(size=(600, 2)) + 2 * np.eye(2)[gold]
    assert helpful_offsets(logits, gold) is None
    assert np.diff(helpful_offsets(logits + np.array([3, 0]), gold))[0] == pytest.approx(3, abs=0.4)


def test_valuation_does_not_import_torch():
    code = "from ameicl.valuation import adaptive, paper; import sys; exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
