"""Each baseline on a case with a known answer."""

from dataclasses import replace

import numpy as np
import pytest
from support import EXAMPLE, plain_scores, tiny_model, tiny_tokenizer

from ameicl import Settings
from ameicl.bench.quality import compare
from ameicl.bench.quality.arena import Protocol
from ameicl.bench.quality.datasets import Sample, load_task
from ameicl.bench.quality.methods import (
    METHODS,
    from_scores,
    inference,
    metric_based,
    ordering,
    search,
)
from ameicl.scoring.scorer import Usage
from ameicl.scoring.store import Store
from ameicl.valuation.problem import Trial


@pytest.fixture
def arena(tiny_engine):
    inputs = load_task(EXAMPLE, Settings(), Sample(test=12))
    return compare.open_arena(
        inputs, tiny_engine, Store(None), Settings(), Protocol(prompts=6, pool_prompts=600)
    )


@pytest.mark.parametrize(
    "method", ["oneshot", "condacc", "datamodels", "best-of-n", "topprompts-5"]
)
def test_score_based_methods_find_planted_examples(arena, method):
    good = [members[3] for members in arena.problem.by_class()]

    def on_dev(prompts):
        lift = np.isin(prompts, good).sum(axis=1)[:, None, None] * np.eye(3)[arena.dev_gold]
        return Trial(
            "check", prompts, None, 3 * lift + np.random.default_rng(0).normal(size=lift.shape)
        )

    arena.on_dev, arena.adaptive_tokens = on_dev, 60_000
    selection = METHODS[method](arena)
    planted = set(arena.demonstrations(good))
    if method in ("oneshot", "condacc"):
        assert set(selection.single) == planted
    else:
        shown = selection.single or [example for prompt in selection.prompts for example in prompt]
        assert planted & set(shown)


def test_conditional_accuracy():
    scores = from_scores.conditional_accuracy(np.array([[0, 1], [1, 2]]), np.array([0.5, 1.0]), 4)
    assert scores.tolist() == [0.5, 0.75, 1.0, 0.0]


def test_datamodels_rank_by_planted_margins():
    rng = np.random.default_rng(0)
    prompts, effects = rng.integers(8, size=(3000, 2)), np.array([1, 1, -1, -1, 1, 1, -1, -1.0])
    margins = effects[prompts].sum(axis=1, keepdims=True) + rng.normal(0, 0.1, (3000, 5))
    scores = from_scores.datamodel_scores(prompts, margins, np.arange(8) % 2, rng)
    assert scores.tolist() == [10, 10, 0, 0, 10, 10, 0, 0]


def test_kcenter_spreads_over_clusters():
    points = np.repeat([0.0, 10, 20, 30], 5)[:, None] + np.linspace(0, 0.1, 20)[:, None]
    scores = metric_based.farthest_first(points, np.arange(20) % 2, 2, np.random.default_rng(0))
    assert (np.flatnonzero(scores) // 5).tolist() == [0, 1, 2, 3]


def test_grand_is_the_gradient_norm():
    import torch

    weight, hidden = (
        torch.linspace(-1, 1, 12).view(3, 4).requires_grad_(),
        torch.tensor([[1.0, -2, 0.5, 3]]),
    )
    torch.nn.functional.cross_entropy(logits := hidden @ weight.T, torch.tensor([1])).backward()
    norm = metric_based.gradient_norms(logits.detach().numpy(), np.array([1]), hidden.norm().item())
    assert norm[0] == pytest.approx(weight.grad.norm().item(), rel=1e-5)


def test_max_entropy_takes_the_least_certain_first(arena):
    doubtful = [members[5] for members in arena.problem.by_class()]
    arena.logits = lambda prompt, queries: np.outer(
        ~np.isin(np.arange(len(queries)), doubtful), [5, 0, 0]
    )
    assert set(metric_based.max_entropy(arena).single) == set(arena.demonstrations(doubtful))


def test_globale_counts_predictions_and_pdo_averages_probabilities():
    barely_one_sided, split_but_lopsided = [[0.1, 0], [0.1, 0]], [[9, 0], [0, 0.1]]
    logits = np.array([barely_one_sided, split_but_lopsided])
    assert ordering.prediction_entropy(logits).argmax() == 1
    assert ordering.closeness_to_uniform(logits).argmax() == 0
    assert len(np.unique(ordering.orders(np.arange(4), None), axis=0)) == 24


def test_calibration_and_retrieval():
    assert (
        inference.calibrated(np.log([[0.7, 0.3]]), np.log([[0.9, 0.1], [0.7, 0.3]])).argmax() == 1
    )
    assert inference.nearest_last(np.eye(3), np.array([[0.6, 0.0, 0.8]]), 2).tolist() == [[0, 2]]


def test_channel_scores_the_text_under_each_label(arena):
    selection = inference.channel(arena)
    prompt, query = selection.prompts[0], arena.test[0]
    prefix = "".join(f"Label: {each.label}\nText: {each.text}\n" for each in prompt)
    cues = [f"Label: {label}\nText:" for label in arena.task.labels]
    expected = plain_scores(
        tiny_model("llama"), tiny_tokenizer(), [prefix], cues, [f" {query.text}"]
    )
    np.testing.assert_allclose(selection.classify(prompt, [query]), expected[..., 0], atol=1e-3)


def test_prompts_without_selection(arena):
    for method, most_examples, shots in (
        ("vanilla", 60, 3),
        ("random", 21, 3),
        ("many-shot", 60, None),
    ):
        prompts = METHODS[method](arena).prompts
        assert len({example for prompt in prompts for example in prompt}) <= most_examples
        assert len(prompts[0]) == shots if shots else len(prompts[0]) >= 12
        assert all(
            np.ptp(np.unique([e.label for e in prompt], return_counts=True)[1]) == 0
            for prompt in prompts
        )


def test_demoshapley_recovers_additive_gains(arena):
    gains = np.arange(arena.problem.size) % 7 / 36  # in dev rows, of which there are 36

    def on_dev(prompts):
        right = arena.dev < 5 + np.round(36 * gains[prompts].sum(axis=1))[:, None]
        return Trial("check", prompts, None, np.eye(3)[(arena.dev_gold + ~right) % 3])

    arena.on_dev = on_dev
    np.testing.assert_allclose(from_scores.demoshapley(arena).values, gains, atol=1e-9)


def test_best_of_n_gets_the_tokens_that_the_adaptive_method_spent(arena, monkeypatch):
    real = search.experiment

    def frugal(*given):
        return replace(real(*given), usage=Usage(tokens=9000))

    monkeypatch.setattr(search, "experiment", frugal)
    arena.settings = replace(arena.settings, budget=20_000)
    selection, cost = compare.select(arena, "best-of-n")
    each = cost["tokens"] / selection.details["candidates"]
    assert 9000 - 1.5 * each < cost["tokens"] <= 9000


def test_the_own_order_is_ascending_value(arena):
    values = np.random.default_rng(0).normal(size=arena.problem.size)
    worth, selection = dict(zip(arena.pool.examples, values, strict=True)), arena.by_scores(values)
    assert selection.ordered == [sorted(prompt, key=worth.get) for prompt in selection.prompts]
    assert selection.ordered != selection.prompts
