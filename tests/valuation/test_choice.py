"""What decides the prompt and the stable set: doubt, margins, robustness and order."""

from dataclasses import replace

import numpy as np
import pytest
from games import Game

from ameicl.valuation.adaptive.trust import trusted_examples, trusted_queries
from ameicl.valuation.methods import METHODS
from ameicl.valuation.problem import BudgetTooSmall
from ameicl.valuation.sampling import ordered_prompts

ADAPTIVE = METHODS["adaptive"]


def knowing(game, **fields):
    game.problem = replace(game.problem, **fields)
    return game


def play(game, tokens, seed=0):
    v = game.valuation(seed)
    search = ADAPTIVE.search(v, tokens)
    return search, ADAPTIVE.values(v, search, None, 1.0)


def least_budget(game):
    with pytest.raises(BudgetTooSmall) as caught:
        ADAPTIVE.check_budget(game.valuation(), 1)
    return caught.value.least


@pytest.mark.parametrize("at_least", [False, True])
def test_doubtful_rows_are_valued_but_neither_chosen_nor_asked(at_least):
    game = Game(120)
    doubt = np.where(game.gain > np.quantile(game.gain, 0.8), 0.9, 0.1)  # the very best ones
    query_doubt = np.r_[np.where(np.arange(100) % 7, 0.1, 0.6), doubt]
    knowing(game, doubt=doubt, query_doubt=query_doubt)
    search, values = play(game, least_budget(game) if at_least else 60_000)
    assert doubt[[*values.prompt, *values.stable_set]].max() < 0.5
    assert max(query_doubt[trial.queries].max() for trial in search.trials) < 0.5
    assert values.shown.min() >= 1 and values.value[doubt > 0.5].mean() > 0


@pytest.mark.parametrize(
    ("doubt", "trusted"),
    [
        ([0.1, 0.9, 0.1, 0.7, 0.1, 0.6, 0.8, 0.95], [0, 2, 3, 4, 5]),  # a class has no other
        ([0.1, 0.2, 0.1, 0.7, 0.1, 0.6, 0.8, 0.95], [0, 1, 2, 4]),
        ([0.1, 0.2, 0.9, 0.7, 0.9, 0.6, 0.8, 0.95], [0, 1, 3, 5]),  # a prompt needs four
    ],
)
def test_doubtful_rows_stand_in_only_where_there_is_no_other(doubt, trusted):
    game = knowing(Game(8, dev=12), doubt=np.array(doubt))
    assert trusted_examples(game.problem).tolist() == trusted
    values = play(game, None)[1]
    assert set(values.prompt) <= set(values.stable_set) == set(trusted)


def test_doubt_that_falls_on_half_the_queries_does_not_choose_among_them():
    game = knowing(Game(20), query_doubt=np.tile([0.45, 0.45, 0.55, 0.55], 30))
    assert len(trusted_queries(game.problem)) == 120


def test_margins_make_values_repeat_and_unknown_ones_do_no_harm():
    def agreement(**fields):
        first, second = (play(knowing(Game(600), **fields), 60_000, seed)[1] for seed in (0, 1))
        return np.corrcoef(first.value, second.value)[0, 1]

    margins = Game(600).gain + np.random.default_rng(1).normal(0, 0.08, 600)
    assert agreement(readout_margins=margins, margins=np.full(600, np.nan)) > agreement() + 0.3


def test_tokens_spent_come_out_of_the_default_budget_down_to_the_least():
    game = Game(200)
    whole = ADAPTIVE.planned_tokens(game.valuation())
    assert ADAPTIVE.planned_tokens(knowing(game, spent=17_000).valuation()) == whole - 17_000
    assert ADAPTIVE.planned_tokens(knowing(game, spent=whole).valuation()) == least_budget(game)


class OrderGame(Game):
    """The last label shown draws the answers to itself."""

    def logits(self, prompts, queries):
        last = np.eye(self.problem.classes)[self.problem.labels[prompts[:, -1]]]
        return super().logits(prompts, queries) + 0.7 * last[:, None]


def test_the_stable_set_cancels_the_bias_of_its_own_order():
    game = OrderGame(200, separation=0.3)
    game.gain *= 0.3
    values = play(game, 90_000)[1]
    members, order = game.problem.by_class(values.stable_set), values.stable_order
    own = game.fresh_accuracy(ordered_prompts(game.rng, members, order, 60))
    assert own > game.fresh_accuracy(ordered_prompts(game.rng, members, 1 - order, 60)) + 10
    anyone = ordered_prompts(game.rng, game.problem.by_class(), order, 60)
    assert own > game.fresh_accuracy(anyone) + 10


def test_a_brittle_winner_loses_to_another_finalist_without_a_model_call():
    game = Game(80)
    v = game.valuation()
    search = ADAPTIVE.search(v, 50_000)
    trials, final, tokens = list(search.trials), search.trials[search.final], game.tokens
    brittle = (final.prompts == search.prompt).all(axis=1)[:, None, None]
    trials[search.final] = replace(final, direction=final.direction * np.where(brittle, 20, 1))
    search = replace(search, trials=trials)
    for eps, weight, stays in ((0.1, 1.0, False), (0.1, 0.0, True), (0.0, 1.0, True)):
        prompt = ADAPTIVE.values(v, search, eps, weight).prompt
        assert np.array_equal(prompt, search.prompt) == stays
        assert search.scored(prompt)
    assert game.tokens == tokens


class ScaleGame(Game):
    """Examples also stretch the logits, which changes no answer but does change robustness."""

    def logits(self, prompts, queries):
        stretch = 1 + 0.2 * np.where(prompts // 3 % 2, 1, -1).sum(axis=1)
        return super().logits(prompts, queries) * stretch[:, None, None]


def test_robustness_tells_what_the_clean_value_cannot():
    game = ScaleGame(90, classes=3, shots=3, separation=1.0)
    v = game.valuation()
    values = ADAPTIVE.values(v, ADAPTIVE.search(v, None), 0.4, 1.0)
    stretches = np.arange(90) // 3 % 2
    assert np.corrcoef(values.robustness - values.generalization, stretches)[0, 1] > 0.5


def test_a_second_engine_replays_little_and_gives_the_same_choice():
    game = Game(200)
    search, values = play(game, None)
    clean = replace(search, trials=[replace(t, direction=None) for t in search.trials])
    replayed = [t if i in clean.to_replay else clean.trials[i] for i, t in enumerate(search.trials)]
    cost = sum(game.cost(t.prompts, t.queries) for t in replayed if t.direction is not None)
    assert cost < 0.35 * search.budget
    second = ADAPTIVE.values(game.valuation(), replace(search, trials=replayed), None, 1.0)
    np.testing.assert_array_equal(second.prompt, values.prompt)
    np.testing.assert_allclose(second.robustness, values.robustness, atol=1e-6)
