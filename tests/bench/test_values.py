"""The yardstick, in a world where each example's effect is known, and as a command."""

import json

import numpy as np
import pytest
from benching import SIZES, bench, status
from support import EXAMPLE

from ameicl.bench.quality.values.brute_force import Effects, centred
from ameicl.bench.quality.values.yardstick import Sizes, Yardstick
from ameicl.errors import InputError

ROWS, LABELS = 400, ("no", "yes")
POINTS = np.random.default_rng(0).uniform(-7, 7, ROWS)  # that each train row adds to a prompt


def true_label(example):
    return LABELS[example.row % 2]


def planted_scores(asked):
    """A call is right with a chance that its examples, their order and its query add up to."""
    rng = np.random.default_rng(1)

    def score(rows, robust=False, *_):
        logits = []
        for program, queries in rows:
            shown = program.demonstrations
            chance = 45 + sum(POINTS[e.row] for e in shown) + 10 * (shown[-1].label == "yes")
            for query in queries:
                asked.add(query.text)
                right = 100 * rng.random() < chance + 5 * (query.row % 5 - 2)
                logits.append(np.eye(2)[(LABELS.index(query.label) + (not right)) % 2])
        return np.array(logits), -np.array(logits) if robust else None

    return score


@pytest.fixture
def world(tiny_engine, tmp_path):
    for split, count in (("train", ROWS), ("dev", 10), ("test", 200)):
        rows = [{"text": f"{split} {n}", "label": LABELS[n % 2]} for n in range(count)]
        (tmp_path / f"{split}.json").write_text(json.dumps(rows))

    def opened(**sizes):
        with Yardstick.open(tmp_path, tiny_engine, tmp_path / "scores", Sizes(**sizes)) as stick:
            stick.arena.scorer.score = planted_scores(asked := set())
            return stick, asked

    return opened


def truth(arena):
    return POINTS[[example.row for example in arena.pool.examples]]


def test_the_brute_force_finds_planted_effects_and_knows_its_noise(world):
    stick, asked = world()
    brute, labels = stick.brute_force, stick.arena.problem.labels
    found, real = brute.on_accuracy(), centred(POINTS[brute.examples], labels[brute.examples])
    assert np.polyfit(real, found.effect, 1)[0] == pytest.approx(1, abs=0.12)
    assert np.std((found.effect - real) / found.stderr) == pytest.approx(1, abs=0.2)
    assert found.reliability == pytest.approx(np.corrcoef(real, found.effect)[0, 1] ** 2, abs=0.07)
    assert all(text.startswith("train") for text in asked)
    assert not asked & {f"train {row}" for row in brute.examples}

    perfect = stick.effects(POINTS + 100 * labels)  # a class's level is nobody's effect
    assert perfect["correlation"] < perfect["corrected"] == pytest.approx(1, abs=0.06)
    assert abs(stick.effects(np.random.default_rng(2).random(ROWS))["correlation"]) < 0.25
    # At eps 2 every robust answer is the opposite of the clean one, so their sum is constant.
    narrow = np.full(ROWS, 0.5)
    assert stick.effects(np.zeros(ROWS), narrow)["coverage"] < 0.25
    assert stick.effects(np.zeros(ROWS), narrow, eps=2)["coverage"] > 0.99


@pytest.mark.parametrize(("claimed", "covered"), [(1, 0.9), (0.41, 0.5), (2, 1)])
def test_coverage_allows_for_the_brute_forces_noise(claimed, covered):
    real, ours, theirs = np.random.default_rng(0).normal(size=(3, 50_000))
    measured = Effects(real + 2 * theirs, np.full(len(real), 2), 0.2)
    found = measured.coverage(real + ours, np.full(len(real), claimed))
    assert found == pytest.approx(covered, abs=0.02)


def test_the_gap_is_that_of_the_planted_tenths(world):
    stick, asked = world()
    by_class = np.sort(POINTS.reshape(-1, 2), axis=0)
    expected = 4 * (by_class[-20:].mean() - by_class[:20].mean())
    found = stick.gap(POINTS)
    assert 0.8 < found["gap_stderr"] < 1.6
    assert found["gap"] == pytest.approx(expected, abs=3 * found["gap_stderr"])
    assert stick.gap(-POINTS)["gap"] == pytest.approx(-expected, abs=3 * found["gap_stderr"])
    assert asked == {f"test {n}" for n in range(200)}


def test_held_out_rows_replace_the_test_file_and_leave_the_brute_force_alone(world):
    (stick, asked), (whole, _) = world(held_out=80, rounds=20), world(rounds=20)
    stick.measure(truth, [0], ["gap", "prompt"])
    pool = {example.text for example in stick.arena.pool.examples}
    assert len(asked) == 80
    assert asked == {f"train {n}" for n in range(ROWS)} - pool
    for ours, theirs in zip(stick.brute_force.rounds, whole.brute_force.rounds, strict=True):
        assert (ours.prompts == theirs.prompts).all() and (ours.queries == theirs.queries).all()
    assert stick.effects(truth(stick.arena))["correlation"] > 0.5


def test_agreement_between_seeds(world):
    stick, _ = world()

    def half_noise(arena):
        return POINTS + arena.rng("noise").permutation(POINTS)

    noisy = stick.measure(half_noise, range(4), ["agreement"])
    assert noisy["agreement"] == pytest.approx(0.5, abs=0.08)
    ranks = np.arange(ROWS)
    assert stick.agreement([ranks, np.roll(ranks, -10)])["top_overlap"] == 0.8
    assert stick.agreement([ranks // 390, ranks // 390])["top_overlap"] < 0.5  # ties do not agree
    with pytest.raises(InputError, match="400 finite numbers"):
        stick.agreement([ranks, ranks[1:]])


@pytest.mark.parametrize(("sign", "expected"), [(1, [1, 1, 0, 0]), (-1, [0, 1, 4, 20])])
def test_flipped_labels_are_planted_and_counted(world, sign, expected):
    def knowing(arena):
        wrong = np.array([e.label != true_label(e) for e in arena.pool.examples])
        assert wrong.sum() == ROWS // 10
        assert all(example.label == true_label(example) for example in arena.pool.splits.dev)
        return arena.by_scores(-sign * wrong, doubt=wrong)

    found = world()[0].measure(knowing, [0, 1], ["flips"])
    names = ("value_auc", "doubt_auc", "flips_in_prompt", "flips_in_stable_set")
    assert [found[name] for name in names] == expected


@pytest.mark.slow
def test_the_readout_learns_the_pool_and_doubts_flipped_rows(tiny_folder, tmp_path):
    words = ("invoice refund payment", "parcel courier delivery")
    for split, count in (("train", 100), ("dev", 10), ("test", 20)):
        rows = [
            {"text": f"{words[n % 2]} {split}{n}", "label": LABELS[n % 2]} for n in range(count)
        ]
        (tmp_path / f"{split}.json").write_text(json.dumps(rows))
    options = ("--methods", "readout", "--repeats", 1)
    (found,) = bench(tmp_path, tiny_folder, "values", tmp_path, *options)
    assert found["single"] == 100
    assert found["doubt_auc"] > 0.95
    assert found["tokens"] > 100


SMALL = (*SIZES, "--gap-prompts", 4, "--sample", 12, "--rounds", 8, "--repeats", 2)


@pytest.mark.slow
def test_the_command_stores_every_score(tiny_folder, tiny_engine, tmp_path, monkeypatch):
    arguments = ("values", EXAMPLE, *SMALL, "--methods", "adaptive,condacc,vanilla")
    ours, condacc, vanilla = first = bench(tmp_path, tiny_folder, *arguments, "--seed", 5)
    assert [run["seed"] for run in ours["runs"]] == [5, 6]
    assert {"agreement", "gap", "correlation", "coverage", "value_auc", "single"} <= set(ours)
    assert "coverage" not in condacc
    assert "gap" not in vanilla
    assert condacc["margin_reliability"] == ours["margin_reliability"]
    monkeypatch.setattr(type(tiny_engine), "_run", lambda *_: pytest.fail("the model was called"))
    again = bench(tmp_path, tiny_folder, *arguments, "--seed", 5)
    assert [record["runs"] for record in again] == [record["runs"] for record in first]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--parts", "gaps"], "unknown part 'gaps'"),
        (["--parts", "agreement", "--repeats", 1], "--repeats 2"),
        (["--parts", "flips", "--unlabelled"], "no labels to flip"),
        (["--parts", "effects", "--rounds", 2], "--rounds 8 or more"),
        (["--shots", 0], "--shots 1 or more"),
        (["--instruction", "Sort.", "--instruction", "File."], "at most one --instruction"),
        (["--held-out", 29], "only 18 labelled rows"),
        (["--held-out", 18, "--sample", 3, "--shots", 13], "13 shots need more"),
    ],
)
def test_impossible_sizes_are_named(tiny_folder, tmp_path, capsys, options, cause):
    arguments = ("values", EXAMPLE, *SMALL, "--methods", "random", *options)
    assert status(tmp_path, tiny_folder, *arguments) == 1
    assert cause in capsys.readouterr().err
