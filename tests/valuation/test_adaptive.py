"""The adaptive method on games whose answers are known."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from games import Game, PairsGame

from ameicl import InputError
from ameicl.valuation.methods import METHODS
from ameicl.valuation.objectives import ACCURACY, MEAN_SCORE

ADAPTIVE = METHODS["adaptive"]


def play(game, tokens=None, seed=0, objective=ACCURACY, prior=(), weight=1.0):
    v, before = game.valuation(seed, objective, prior), game.tokens
    search = ADAPTIVE.search(v, tokens)
    assert game.tokens - before <= search.budget == (tokens or ADAPTIVE.planned_tokens(v))
    return search, ADAPTIVE.values(v, search, None, weight)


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


def test_a_game_that_is_not_additive():
    game = PairsGame(120)
    search, values = play(game)
    assert search.signal
    assert np.corrcoef(values.generalization[:40], game.true_values(range(40)))[0, 1] > 0.5
    assert game.fresh_accuracy(values.prompt) > game.fresh_accuracy(game.random_prompts(60)) + 12


def test_free_text_values_are_in_the_metrics_own_units():
    game = Game(60, classes=1)
    values = play(game, 60_000, objective=MEAN_SCORE, weight=0.0)[1]
    assert np.polyfit(values.value, game.bias[:, 0] + game.gain, 1)[0] == pytest.approx(1, abs=0.3)


@pytest.mark.slow
def test_intervals_cover_nine_in_ten():
    covered = []
    for seed in range(8):
        game = Game([200, 1000][seed % 2], seed=seed)
        values = play(game, seed=seed, weight=0.0)[1]
        covered += list(
            abs(values.value[:80] - game.true_values(range(80))) < 1.645 * values.stderr[:80]
        )
    assert 0.85 <= np.mean(covered) <= 0.95


@pytest.mark.slow
def test_pure_noise_gives_no_signal():
    signals = [
        play(Game(60, seed=seed, effect=0, separation=0), 60_000, seed)[0].signal
        for seed in range(20)
    ]
    assert sum(signals) <= 1


def test_equally_good_prompts_give_no_signal():
    assert not play(Game(100, effect=0, separation=0.12))[0].signal


@pytest.mark.slow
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
        {"size": 400, "classes": 3, "shots": 3, "shares": [0.8, 0.19, 0.01]},
        pytest.param(
            {"size": 1500, "classes": 3, "shots": 3, "shares": [0.8, 0.19, 0.01]},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_every_setting_works_at_the_least_budget_named(shape):
    game = Game(**shape)
    with pytest.raises(InputError, match="least that works") as caught:
        play(game, 10)
    assert game.tokens == 0
    _, values = play(game, int(re.search(r"\d+$", str(caught.value))[0]))
    assert values.shown.min() >= 1
    assert np.isfinite([values.value, values.stderr]).all()
    assert len(set(values.prompt)) == game.problem.shots


def test_the_same_seed_gives_the_same_result():
    first, second, other = (play(Game(80), 50_000, seed)[1] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first.value, second.value)
    np.testing.assert_array_equal(first.prompt, second.prompt)
    assert not np.array_equal(first.value, other.value)


def test_a_search_tells_callers_what_it_scored():
    game = Game(80)
    search, values = play(game, 50_000)
    (pilot,) = search.random_trials
    assert (pilot.queries == pilot.queries[0]).all()
    assert search.scored(pilot.prompts[1])[0][0].tolist() == pilot.logits[1].tolist()
    asked = np.concatenate([queries for _, queries in search.scored(values.prompt)])
    assert len(set(asked)) == len(asked) and asked.max() >= game.problem.dev
    assert max(trial.queries.max() for trial in search.reusable) < game.problem.dev
    rounds = [i for i, trial in enumerate(search.trials) if trial.stage == "race"]
    clean = replace(search, trials=[replace(t, direction=None) for t in search.trials])
    assert (search.to_replay, clean.to_replay) == ([], [0, search.final, rounds[-1], rounds[-2]])
    assert np.isnan(ADAPTIVE.values(game.valuation(), clean, None, 1.0).robustness).all()


@pytest.mark.parametrize("lost", ["none", "the anchors", "all"])
def test_an_update_builds_on_the_queries_that_are_left(lost):
    game = Game(80)
    search, first = play(game, 80_000)
    asked = {"none": [], "the anchors": search.trials[1].queries, "all": search.trials[0].queries}
    prior = [t.only(~np.isin(t.queries[0], asked[lost])) for t in search.reusable]
    update, second = play(game, prior=prior)
    assert (update.budget < 80_000) == (lost != "all")
    assert second.shown.min() >= 1
    assert np.corrcoef(first.value, second.value)[0, 1] > (0.9 if lost == "none" else 0.4)


def test_valuation_does_not_import_torch():
    code = "import ameicl.valuation.methods, sys; exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
