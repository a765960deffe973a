"""Each baseline on a case with a known answer, and every benchmark command for real."""

import json
import shutil

import numpy as np
import pytest
from support import EXAMPLE, example_rows, plain_scores, serving, tiny_model, tiny_tokenizer

from ameicl import Settings
from ameicl.bench.quality import compare
from ameicl.bench.quality.arena import Protocol
from ameicl.bench.quality.datasets import Sample, load_task
from ameicl.bench.quality.methods import METHODS, from_scores, inference, metric_based, ordering
from ameicl.bench.quality.studies import STUDIES
from ameicl.bench.speed.peers import check_agreement
from ameicl.cli.main import run
from ameicl.engine.job import Readings
from ameicl.errors import EngineError
from ameicl.scoring.store import Store
from ameicl.valuation.problem import Trial

SIZES = [
    "--pool-size",
    "30",
    "--dev-size",
    "6",
    "--test-size",
    "9",
    "--prompts",
    "2",
    "--pool-prompts",
    "20",
    "--subsets",
    "6",
]


@pytest.fixture
def arena(tiny_engine):
    inputs = load_task(EXAMPLE, Settings(), Sample(test=12))
    return compare.open_arena(
        inputs, tiny_engine, Store(None), Settings(), Protocol(prompts=6, pool_prompts=600)
    )


@pytest.fixture(scope="module")
def bench(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")

    def records(*arguments, model=tiny_folder):
        chosen = ["--model", model, "--dtype", "float32"] if model else []
        assert (
            run(
                [
                    "bench",
                    *map(str, arguments),
                    *chosen,
                    "--out",
                    str(folder / "out.json"),
                    "--overwrite",
                ]
            )
            == 0
        )
        return json.loads((folder / "out.json").read_text())

    return records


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

    arena.on_dev = on_dev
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


@pytest.mark.parametrize("setup", [[], ["--unlabelled"]])
def test_compare_runs_every_method_and_charges_each_in_full(bench, setup):
    records = {record["method"]: record for record in bench("compare", EXAMPLE, *SIZES, *setup)}
    assert list(records) == list(METHODS)
    assert all(
        0 <= r["worst"] <= r["mean"] + 1e-3 <= 100.1 and r["seconds"] >= 0 for r in records.values()
    )
    assert (
        records["condacc"]["tokens"]
        == records["datamodels"]["tokens"]
        == records["topprompts-5"]["tokens"]
        > 0
    )
    assert [records[name]["calls"] for name in ("vanilla", "calib", "oneshot", "condacc")] == [
        0,
        6,
        180,
        120,
    ]


def test_counted_costs_equal_measured_ones(bench, tmp_path):
    for split in ("train", "dev", "test"):  # DataICL's own layout
        shutil.copy(EXAMPLE / f"{split}.csv", tmp_path / f"tickets_500_0_{split}.csv")
    arguments = ("cost", tmp_path, *SIZES, "--methods", "oneshot,condacc,paper")
    counted, measured = (
        bench(*arguments, "--throughput", 1000),
        bench(*arguments, "--run-below", 10**6),
    )
    for projection, real in zip(counted, measured, strict=True):
        assert (projection["projection"], real["projection"]) == (True, False)
        assert projection["tokens"] == pytest.approx(real["tokens"], rel=0.01)
        assert projection["device_hours"] == pytest.approx(projection["tokens"] / 3.6e6, rel=1e-4)


@pytest.mark.parametrize("name", STUDIES)
def test_every_study(bench, name, tmp_path, tiny_folder):
    folder, other = EXAMPLE, {"ood": EXAMPLE, "transfer": tiny_folder}.get(name)
    if name == "multiple-choice":
        folder = tmp_path
        for split in ("train", "dev"):
            rows = [
                {"question": r["text"], "choices": [r["label"], str(n)], "answer": n % 2}
                for n, r in enumerate(example_rows(split))
            ]
            (folder / f"{split}.json").write_text(json.dumps(rows))
    records = bench("study", name, folder, *SIZES, *(["--other", other] if other else []))
    if name == "length-perplexity":
        assert len(records) == 30
        assert min(record["perplexity"] for record in records) > 1
    else:
        ours = [record for record in records if record["method"] == "paper"]
        assert len({str(record["level"]) for record in ours}) == len(ours) >= 1
        assert not other or ours[0]["mean"] == ours[1]["mean"]  # the other is the same


def test_speed_and_gpu_commands(bench):
    *peers, host = bench("speed", "--shapes", "3x5", "--repeats", "1", "--peers", "ameicl,plain")
    assert peers[0]["tokens_per_query"] < peers[1]["tokens_per_query"] / 2
    assert host["host_tokens_per_s"] > 0
    assert len(bench("gpu", "--shapes", "tiny", "--device", "cpu", model=None)) == 6


def test_the_serve_benchmark(bench, tiny_folder, tmp_path):
    with serving(tmp_path / "log", "--model", tiny_folder) as (url, _):
        local, served = bench("serve", "--url", url, "--requests", "16", "--repeats", "1")
    assert (local["peer"], served["peer"]) == ("in process", "ameicl server 1")
    assert served["p50_ms"] <= served["p99_ms"]


def test_peers_must_agree_over_all_turns():
    def turns(*errors):
        exact = Readings({"logprobs": np.full((3, 2), -1.0)})
        return [{"a": exact, "b": Readings({"logprobs": np.full((1, 2), e - 1)})} for e in errors]

    check_agreement(turns(0.45, 0.0, 0.1), "bfloat16")
    with pytest.raises(EngineError, match=r"b and a disagree by 0\.4"):
        check_agreement(turns(0.5, 0.3), "bfloat16")
