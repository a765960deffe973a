"""The three modes, the comparison that ranks them, and the figures that a user will really get."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score
from support import example_rows

import ameicl
from ameicl.cli.main import run
from ameicl.reporting.advice import advice
from ameicl.run.record import Entry

BUDGET = 30_000


def entries(result):
    return {entry["name"]: entry for entry in result.about["comparison"]}


@pytest.mark.parametrize("mode", ["prompt", "neighbours", "readout", "best"])
def test_predict_gets_the_reported_figures(tiny_run, files, tmp_path, mode):
    out = tmp_path / "out.csv"
    assert run(["predict", str(tiny_run.path), files[2], "--mode", mode, "--out", str(out)]) == 0
    frame, saved = pd.read_csv(out), pd.read_csv(tiny_run.path / "test_predictions.csv")
    mode = tiny_run.about["mode"] if mode == "best" else mode
    entry = entries(tiny_run)[mode]
    assert 100 * (frame.prediction == frame.label).mean() == pytest.approx(entry["accuracy"])
    assert 100 * f1_score(frame.label, frame.prediction, average="macro") == pytest.approx(
        entry["macro_f1"]
    )
    assert entry["accuracy_interval"][0] < entry["accuracy"] < entry["accuracy_interval"][1]
    column = "prediction" if mode == tiny_run.about["mode"] else mode
    assert saved[column].tolist() == frame.prediction.tolist()


def test_the_best_mode_beats_a_random_models_prompt(tiny_run):
    found = entries(tiny_run)
    assert list(found) == [
        "majority",
        "tfidf",
        "zero-shot",
        "random",
        "generated",
        "prompt",
        "neighbours",
        "readout",
    ]
    assert found[tiny_run.about["mode"]]["accuracy"] > found["prompt"]["accuracy_interval"][1]
    assert found["majority"]["accuracy"] == pytest.approx(100 / 3)
    assert (found["tfidf"]["tokens_per_row"], found["generated"]["invalid"]) == (0, 100)
    assert found["neighbours"]["tokens_per_row"] > 3 * found["prompt"]["tokens_per_row"] > 0
    assert tiny_run.about["test"]["generated_accuracy"] == 0


def test_the_mode_is_chosen_without_the_test_file(tiny_run, tiny_engine, files):
    wrong = [row | {"label": "billing"} for row in example_rows("test")]
    for test in (None, wrong):
        result = ameicl.value(*files[:2], test, engine=tiny_engine, budget=BUDGET)
        assert result.about["modes"][0] == tiny_run.about["mode"]
        assert result.files["readout.npz"] == tiny_run.files["readout.npz"]
        assert result.about["tokens"] + result.about["comparison_tokens"] <= BUDGET


def test_predict_applies_the_offsets(tiny_run, tiny_engine, files):
    shifted = ameicl.Result(replace(tiny_run.record, offsets=[0.0, 0.0, 2.0]), tiny_run.prompt)
    plain, moved = (
        ameicl.predict(shifted, files[2], tiny_engine, offsets, mode="prompt")
        for offsets in (False, True)
    )
    odds = [np.log(f.p_technical / f.p_billing) for f in (plain.to_frame(), moved.to_frame())]
    usable = np.isfinite(odds[1] - odds[0]) & (abs(odds[0]) < 4)
    assert usable.any()
    np.testing.assert_allclose((odds[1] - odds[0])[usable], 2, atol=0.05)
    assert (plain.used_offsets, moved.used_offsets) == (False, True)


def test_a_readout_is_never_used_on_another_model(tiny_run, tiny_engine, files, monkeypatch):
    monkeypatch.setattr(tiny_engine, "info", replace(tiny_engine.info, model="another"))
    assert ameicl.predict(tiny_run, files[2], tiny_engine).mode != "readout"
    for options, message in (
        ({"mode": "readout"}, "model that it was fitted to"),
        ({"mode": "vote"}, "has no mode 'vote'"),
        ({"mode": "readout", "offsets": False}, "offsets belong"),
    ):
        with pytest.raises(ameicl.InputError, match=message):
            ameicl.predict(tiny_run, files[2], tiny_engine, **options)


def test_uneven_classes_are_judged_by_macro_f1_and_a_constant_answer_is_no_signal(tiny_engine):
    rows = [
        {"text": f"ticket {n}", "label": "billing" if n % 8 else "shipping"} for n in range(120)
    ]
    for metric, objective in ((None, "macro-f1"), ("accuracy", "accuracy")):
        result = ameicl.value(rows, engine=tiny_engine, metric=metric, budget=20_000)
        assert (result.about["objective"], result.signal) == (objective, False)


def test_zero_shots_several_instructions_and_the_users_own_prompt(
    files, tiny_folder, tiny_engine, tmp_path
):
    (own := tmp_path / "own.txt").write_text("Which team gets {text}?\nTeam:")
    command = ["value", files[0], "--test", files[2], "--model", tiny_folder, "--dtype", "float32"]
    command += ["--shots", "0", "--instruction", "Sort.", "--instruction", "Route each one."]
    assert run([*command, "--baseline", str(own), "--out", str(tmp_path / "run")]) == 0
    result, test = ameicl.Result.load(tmp_path / "run"), example_rows("test")
    scores = result.about["instructions"]
    assert result.prompt == f"{max(scores, key=scores.get)}\n\n"
    assert result.values.value.isna().all()
    labels = np.array(result.task.labels)
    asked = [f"Which team gets {row['text']}?\nTeam:" for row in test]
    answers = labels[
        tiny_engine.score([""], asked, [f" {x}" for x in labels]).logprobs[0].argmax(1)
    ]
    right = 100 * np.mean(answers == [row["label"] for row in test])
    assert entries(result)["yours"]["accuracy"] == pytest.approx(right)
    assert "Your prompt" in ameicl.report(result)
    assert json.loads(ameicl.export(result, "messages"))[0]["role"] == "system"


def test_free_text_has_neighbours(tiny_engine):
    rows = [{"input": row["text"][:30], "output": row["text"][-9:]} for row in example_rows()]
    result = ameicl.value(rows[:50], test=rows[50:], engine=tiny_engine)
    assert set(result.about["modes"]) == {"prompt", "neighbours"}
    assert entries(result)["neighbours"]["accuracy"] < 0
    assert len(ameicl.predict(result, rows[50:], tiny_engine, mode="neighbours").records) == 10


def test_scores_has_every_call(tiny_run, tiny_engine):
    calls, pool = ameicl.Result.load(tiny_run.path).scores, example_rows()
    assert {row for prompt in calls.prompt for row in prompt} == set(range(len(pool)))
    for _, call in calls.sample(5, random_state=0).iterrows():
        query = example_rows("dev" if call.query_set == "dev" else "train")[call.query]
        prefix = "".join(
            f"Text: {pool[i]['text']}\nLabel: {pool[i]['label']}\n" for i in call.prompt
        )
        expected = tiny_engine.score(
            [prefix], [f"Text: {query['text']}\nLabel:"], [" billing", " shipping"]
        )
        assert call.label == query["label"]
        assert call.logit_shipping - call.logit_billing == pytest.approx(
            np.diff(expected.logprobs).item(), abs=1e-3
        )


@pytest.mark.parametrize(
    ("figures", "start"),
    [
        ({"tfidf": 80, "readout": 90}, "Use `ameicl predict`"),
        ({"tfidf": 90, "readout": 90}, "Use TF-IDF"),
        ({"tfidf": 60, "yours": 95, "readout": 80}, "Use your own prompt"),
        ({"tfidf": 52, "readout": 53}, "Nothing here is shown to beat a constant answer"),
    ],
)
def test_the_advice_names_what_is_best(tiny_run, figures, start):
    lines = [Entry(n, 99, 0, x, (x - 5, x + 5)) for n, x in ({"majority": 50} | figures).items()]
    record = replace(tiny_run.record, mode="readout", comparison=lines)
    assert advice(ameicl.Result(record, "")).startswith(start)


@pytest.mark.slow
def test_the_example_command(tmp_path, capsys):
    assert run(["example", "--out", str(tmp_path)]) == 0
    result = ameicl.Result.load(tmp_path)
    assert "Mode readout" in capsys.readouterr().out
    assert entries(result)[result.about["mode"]]["accuracy"] > 75
    assert result.about["test"]["accuracy"] > result.about["test"]["random"]
