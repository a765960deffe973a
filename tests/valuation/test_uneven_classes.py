"""Both methods on games where nine queries in ten have the same class."""

import numpy as np
import pytest
from games import Game

from ameicl.valuation.methods import METHODS
from ameicl.valuation.objectives import ACCURACY, BALANCED_ACCURACY, MACRO_F1
from ameicl.valuation.paper import Paper

ADAPTIVE = METHODS["adaptive"]
MACRO = pytest.mark.parametrize("objective", [MACRO_F1, BALANCED_ACCURACY], ids=lambda o: o.name)


def uneven(size=300, **options):
    game = Game(size, shares=[0.9, 0.1], **options)
    game.gain *= 0.2  # so that no prompt gets every query right
    return game


def test_each_objective_gets_the_prompt_and_values_that_suit_it():
    objectives, scores, slopes = (ACCURACY, MACRO_F1, BALANCED_ACCURACY), [], []
    for objective in objectives:
        game = uneven(600, separation=0.6)
        v, gold = game.valuation(objective=objective), game.problem.gold
        values = ADAPTIVE.values(v, ADAPTIVE.search(v, None), None, 1.0)
        logits = game.logits(np.tile(values.prompt, (60, 1)), np.tile(np.arange(700), (60, 1)))
        scores.append([each.score(logits, gold).mean() for each in objectives])
        slopes.append(np.polyfit(game.bias @ [1, -1], values.generalization, 1)[0])
    assert np.argmax(scores, axis=0)[1:].tolist() == [1, 2]
    assert scores[0][0] > scores[2][0] + 3  # balanced accuracy pays for recall with accuracy
    assert slopes[0] > slopes[1] > 3 * abs(slopes[2])  # what favouring the common class is worth


@MACRO
def test_rare_queries_are_oversampled_and_callers_still_get_true_proportions(objective):
    game = Game(600, shares=[0.9, 0.1])
    v, problem = game.valuation(objective=objective), game.problem
    search = ADAPTIVE.search(v, 90_000)  # the game refuses a prompt that shows its own query
    assert search.signal and game.tokens <= 90_000
    first_round = next(trial for trial in search.trials if len(trial.prompts) == 12)
    for trial in (search.trials[0], first_round):
        assert problem.gold[trial.queries[0]].mean() > 0.25
    for trial in (*search.random_trials, *search.reusable):
        assert np.isin(trial.queries, search.sample).all()
    assert search.sample.max() < problem.dev
    assert problem.gold[search.sample].mean() == pytest.approx(problem.shares[1], abs=0.03)
    parts = search.scored(search.trials[0].prompts[0])
    assert parts[0][1].tolist() == search.sample.tolist() and problem.gold[parts[1][1]].all()
    update = game.valuation(objective=objective, prior=search.reusable)
    assert ADAPTIVE.values(update, ADAPTIVE.search(update, None), None, 1.0).shown.min() >= 1


@pytest.mark.parametrize("method", [ADAPTIVE, Paper(30)], ids=["adaptive", "paper"])
@pytest.mark.parametrize("objective", [ACCURACY, MACRO_F1], ids=lambda o: o.name)
def test_beating_random_prompts_is_no_signal_unless_a_constant_answer_is_beaten(method, objective):
    game = uneven(150, separation=0)
    game.gain[:] = 0
    game.bias *= 4
    search = method.search(
        game.valuation(objective=objective), 60_000 + 450_000 * (method != ADAPTIVE)
    )
    logits, gold = np.vstack([t.logits for t in search.random_trials]), game.problem.gold
    assert np.ptp(objective.score(logits, gold[search.sample])) > 20
    assert not search.signal


@MACRO
def test_the_papers_method_values_what_helps_the_rare_class(objective):
    game = uneven(30, separation=0.2)
    game.bias[:, 0] += 0.6  # most prompts give the common answer throughout
    game.gain[7] = 2.5
    v = game.valuation(objective=objective)
    search = Paper().search(v, None)
    assert search.signal
    assert Paper().values(v, search, None, 1.0).value.argmax() == 7


@pytest.mark.parametrize(
    "shape",
    [
        {"size": 30, "dev": 8, "shares": [0.85, 0.15]},
        {"size": 8, "shots": 8, "dev": 30, "shares": [0.7, 0.3]},
        {"size": 200, "dev": 20, "classes": 4, "shares": [0.8, 0.15, 0.03, 0.02]},
    ],
)
def test_classes_with_few_or_no_queries(shape):
    game = Game(**shape)
    v = game.valuation(objective=MACRO_F1)
    values = ADAPTIVE.values(v, ADAPTIVE.search(v, None), None, 1.0)
    assert np.isfinite([values.value, values.stderr]).all() and values.shown.min() >= 1
