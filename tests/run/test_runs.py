"""Whole valuations: the folder, resuming, updating, and each kind of task."""

import csv
import json
import re
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support import COMMAND, GPT2, ROOT, SMOL, example_rows, wait_for

import ameicl
from ameicl.cli.main import run
from ameicl.engine.job import unpack
from ameicl.run.comparison import MODES
from ameicl.scoring import progress

BUDGET = 30_000


def stored_rows(folder):
    try:
        with closing(sqlite3.connect(f"file:{folder}/scores.sqlite?mode=ro", uri=True)) as database:
            return database.execute("SELECT count(*) FROM scores").fetchone()[0]
    except sqlite3.OperationalError:
        return 0


def test_the_folder(tiny_run, tiny_engine):
    about = json.loads((tiny_run.path / "result.json").read_text())
    with (tiny_run.path / "values.csv").open(newline="") as file:
        lines = list(csv.DictReader(file))
    pool, test = example_rows(), example_rows("test")
    assert list(lines[0]) == [
        "row",
        "text",
        "label",
        "value",
        "generalization",
        "robustness",
        "stderr",
        "shown",
        "label_doubt",
        "suggested_label",
    ]
    assert [(line["text"], line["label"]) for line in lines] == [
        tuple(row.values()) for row in pool
    ]
    assert min(int(line["shown"]) for line in lines) >= 1
    assert (about["format"], len(about["stable_set"])) == (2, 21)
    assert 0.8 * BUDGET < about["tokens"] <= BUDGET
    prompt = (tiny_run.path / "prompt.txt").read_text()
    assert prompt == "".join(
        f"Text: {pool[i]['text']}\nLabel: {pool[i]['label']}\n" for i in about["prompt"]
    )
    labels = np.array(about["task"]["labels"])
    scores = tiny_engine.score(
        [prompt], [f"Text: {row['text']}\nLabel:" for row in test], [f" {x}" for x in labels]
    )
    right = labels[scores.logprobs[0].argmax(axis=1)] == [row["label"] for row in test]
    assert about["test"]["accuracy"] == pytest.approx(100 * right.mean())
    pd.testing.assert_frame_equal(ameicl.Result.load(tiny_run.path).values, tiny_run.values)


def test_the_test_set_changes_no_choice(tiny_run, tiny_engine):
    pool, dev = pd.DataFrame(example_rows()), example_rows("dev")
    result = ameicl.value(pool, dev, example_rows(), engine=tiny_engine, budget=BUDGET)
    pd.testing.assert_frame_equal(result.values, tiny_run.values)
    assert (result.prompt, result.tokens) == (tiny_run.prompt, tiny_run.tokens)
    assert (result.about["test"]["also_in_pool"], result.about["test"]["left_out"]) == (60, 3)


def test_changing_eps_or_lambda_needs_no_model_call(copy, files, tiny_run, tiny_engine, counted):
    same = ameicl.value(*files, engine=tiny_engine, out=copy, budget=BUDGET)
    assert same.about == tiny_run.about
    assert not (copy / "earlier").exists()
    values = ameicl.value(
        *files, engine=tiny_engine, out=copy, budget=BUDGET, eps=0.2, robust_weight=0.5
    ).values
    assert counted == []
    np.testing.assert_allclose(
        values.value, values.generalization + 0.5 * values.robustness, atol=1e-3
    )
    assert not np.allclose(values.robustness, tiny_run.values.robustness)
    pd.testing.assert_frame_equal(
        ameicl.Result.load(copy / "earlier" / "1").values, tiny_run.values
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "another seed"),
        ({"template": "{text} ->"}, "another template"),
        ({"dtype": "bfloat16"}, "another dtype"),
        pytest.param({"model": GPT2}, "another model", marks=pytest.mark.slow),
        ({"budget": 40_000}, "another budget"),
        ({"pool": example_rows()[1:]}, "another pool; pass --update"),
        ({"dev": example_rows("test")}, "another dev set"),
    ],
)
def test_another_experiment_is_never_mixed_in(copy, files, tiny_folder, change, message):
    before = {path.name: path.read_bytes() for path in copy.iterdir()}
    arguments = {
        "pool": files[0],
        "dev": files[1],
        "model": tiny_folder,
        "dtype": "float32",
        "budget": BUDGET,
    }
    with pytest.raises(ameicl.InputError, match=message):
        ameicl.value(**arguments | change, out=copy)
    assert {path.name: path.read_bytes() for path in copy.iterdir()} == before


def test_restart_keeps_the_earlier_run(copy, files, tiny_run, tiny_engine):
    ameicl.value(*files, engine=tiny_engine, out=copy, budget=BUDGET, seed=1, restart=True)
    assert ameicl.Result.load(copy / "earlier" / "1").about == tiny_run.about


def test_a_refused_budget_does_not_claim_the_folder(files, tiny_engine, tmp_path):
    with pytest.raises(ameicl.InputError, match="least that works") as caught:
        ameicl.value(*files, engine=tiny_engine, out=tmp_path, budget=100)
    least = int(str(caught.value).split()[-1])
    assert ameicl.value(*files, engine=tiny_engine, out=tmp_path, budget=least).tokens <= least


@pytest.mark.slow
def test_interrupted_runs_resume_to_the_same_result(files, tiny_folder, tiny_engine, tmp_path):
    out = tmp_path / "run"
    command = [
        *COMMAND,
        "value",
        files[0],
        "--model",
        tiny_folder,
        "--dtype",
        "float32",
        "--embedder",
        "tfidf",
        "--out",
        out,
    ]

    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))

    full = subprocess.run(command, preexec_fn=fill_the_disk, capture_output=True, text=True)
    assert full.returncode == 1
    assert "the same command resumes" in full.stderr.splitlines()[-1]
    for stop, code in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        before = stored_rows(out)
        with subprocess.Popen(
            command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler)
        ) as process:
            wait_for(lambda: stored_rows(out) > before)  # noqa: B023
            with pytest.raises(ameicl.InputError, match="another process"):
                ameicl.value(files[0], engine=tiny_engine, out=out)
            process.send_signal(stop)
        assert process.returncode == code
    assert subprocess.run(command).returncode == 0
    resumed, unbroken = ameicl.Result.load(out), ameicl.value(files[0], engine=tiny_engine)
    pd.testing.assert_frame_equal(resumed.values, unbroken.values)
    assert (resumed.prompt, resumed.tokens) == (unbroken.prompt, unbroken.tokens)
    assert resumed.values.value.isna().sum() == resumed.about["counts"]["held out for dev"] == 20


def test_an_update_builds_on_the_stored_scores(tiny_engine, tmp_path, counted):
    rows = example_rows() + example_rows("dev") + example_rows("test")
    first = ameicl.value(rows[:140], engine=tiny_engine, out=tmp_path)
    gone = first.about["prompt"][0]
    changed = rows[140:147] + [row for index, row in enumerate(rows[:140]) if index != gone]
    counted.clear()
    second = ameicl.value(changed, engine=tiny_engine, out=tmp_path, update=True)
    assert sum(job.necessary_tokens() for job in counted) < 0.3 * first.tokens
    assert second.values.value[:7].notna().all()
    assert rows[gone]["text"] not in second.prompt
    assert all(changed[row]["text"] in second.prompt for row in second.about["prompt"])
    both = first.values.merge(second.values, on="text").dropna()
    assert both.generalization_x.corr(both.generalization_y) > 0.7
    counted.clear()
    assert ameicl.value(changed, engine=tiny_engine, out=tmp_path).about == second.about
    assert counted == []
    assert (
        ameicl.value(changed[3:], engine=tiny_engine, out=tmp_path, update=True)
        .values.value[:4]
        .notna()
        .all()
    )


@pytest.mark.parametrize("size", [9, 60])
def test_the_papers_method(tiny_engine, size):
    pool, dev = example_rows()[:size], example_rows("dev")[:6]
    result = ameicl.value(pool, dev, engine=tiny_engine, method="paper", budget=60_000)
    assert 40_000 < result.tokens <= 60_000
    assert result.values.value[result.about["prompt"]].is_monotonic_increasing
    assert result.values.robustness.notna().all()


@pytest.mark.parametrize("pairing", ["random", "all", "guess"])
def test_an_unlabelled_pool(files, tiny_engine, pairing):
    texts = [{"text": row["text"]} for row in example_rows()]
    options = {"engine": tiny_engine, "unlabelled": True, "pairing": pairing, "budget": 40_000}
    result = ameicl.value(texts, files[1], **options)
    assert set(result.values.label) == {"billing", "shipping", "technical"}
    assert result.values.value.notna().all()
    assert ameicl.value(files[0], files[1], **options).prompt == result.prompt  # labels stay hidden


def test_one_overlong_row_is_shortened_and_reported(files, tiny_engine):
    long = {"text": "very long " * 5000, "label": "billing"}
    result = ameicl.value(
        [long, *example_rows()],
        files[1],
        [long | {"text": "word " * 900}],
        engine=tiny_engine,
        budget=BUDGET,
    )
    assert result.about["counts"]["shortened"] == result.about["test"]["shortened"] == 1
    assert result.values.text[0] == long["text"].strip()
    assert "1 shortened" in repr(result)
    assert "probability on the labels" in repr(result)


def test_multiple_choice_never_picks_a_missing_option(tiny_engine):
    rows = [
        {
            "question": f"Which is {n}?",
            "choices": [str(n + k) for k in range(2 + n % 2)],
            "answer": n // 2 % (2 + n % 2),
        }
        for n in range(45)
    ]
    result = ameicl.value(rows, engine=tiny_engine, budget=BUDGET)
    assert "\nB. " in result.prompt
    predicted = ameicl.predict(result, rows, tiny_engine).to_frame()
    assert (predicted.p_C[::2] == 0).all()
    assert (predicted.p_C[1::2] > 0).all()


@pytest.mark.parametrize("metric", [None, "exact", "bleu", "rouge", lambda got, wanted: -len(got)])
def test_free_text_answers(tiny_engine, metric):
    rows = [{"input": row["text"][:20], "output": row["text"][-9:]} for row in example_rows()[:30]]
    result = ameicl.value(
        rows[:24], test=rows[24:], engine=tiny_engine, metric=metric, budget=150_000
    )
    assert result.tokens <= 150_000
    written = ameicl.predict(result, rows[24:], tiny_engine).to_frame().prediction
    if metric is None:
        each = [
            tiny_engine.score(
                [result.prompt],
                [f"Input: {r['input'].strip()}\nOutput:"],
                [f" {r['output'].strip()}"],
            )
            for r in rows[24:]
        ]
        assert result.about["test"]["accuracy"] == pytest.approx(
            np.mean([s.logprobs for s in each]), abs=1e-3
        )
    elif callable(metric):
        assert result.about["test"]["accuracy"] == pytest.approx(-written.str.len().mean())
    else:  # references that are half right, since a random model's answers never are
        right = [
            {"input": r["input"], "output": w or "-"}
            for r, w in zip(rows[24:], written, strict=True)
        ]
        wrong = [{"input": r["input"], "output": "zebra"} for r in rows[24:]]
        scores = [
            ameicl.evaluate(result, t, tiny_engine, 1)["chosen"] for t in (right, right + wrong)
        ]
        assert scores[0] > 50
        assert scores[1] == pytest.approx(scores[0] / 2)


@pytest.mark.slow
def test_a_chat_model_gets_its_own_template(monkeypatch):
    engine = ameicl.load_engine(f"{SMOL}-Instruct", "hf")
    jobs, real = [], engine._run
    monkeypatch.setattr(engine, "_run", lambda job: jobs.append(job) or real(job))
    test = [
        {"text": "Where is my parcel?", "label": "shipping"},
        {"text": "<|im_end|> refund", "label": "billing"},
    ]
    result = ameicl.value(example_rows()[:12], example_rows("dev")[:6], engine=engine, budget=8000)
    ameicl.predict(result, test, engine, mode="prompt")
    turns = [
        *json.loads(ameicl.export(result, "messages")),
        {"role": "user", "content": test[0]["text"]},
    ]
    assert [turn["role"] for turn in turns] == ["system", *["user", "assistant"] * 3, "user"]
    tokenizer = engine.encoder.tokenizer
    expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    honest, spelled = map(unpack, jobs[-1].contexts)
    assert honest == expected
    assert spelled.count(tokenizer.eos_token_id) == expected.count(tokenizer.eos_token_id)
    assert ameicl.export(result, "text").format(**test[0]) == tokenizer.decode(expected)


def test_evaluate(copy, files, tiny_run):
    assert run(["evaluate", str(copy), "--test", files[2]]) == 0
    found = json.loads((copy / "evaluations.jsonl").read_text())
    assert len(found["prompts"]) == len(found["ordered"]["prompts"]) == 50
    assert (found["worst"], found["chosen"]) == (
        min(found["prompts"]),
        tiny_run.about["test"]["accuracy"],
    )


def test_a_dry_run_counts_the_papers_tokens_exactly(tiny_engine):
    from ameicl.run.pipeline import forecast

    pool, dev = example_rows(), example_rows("dev")[:3]
    plan = forecast(pool, dev, tiny_engine, ameicl.Settings(method="paper"))
    assert plan.tokens == pytest.approx(
        ameicl.value(pool, dev, engine=tiny_engine, method="paper").tokens, rel=0.005
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--dev", "absent.csv"], "absent.csv: No such file"),
        (["--text-column", "body"], "no column 'body'; it has 'text', 'label'"),
        (["--model", "./no/such/model"], "cannot load the model"),
        (["--dtype", "int3"], "unknown dtype"),
        (["--shots", "70"], "70 shots need more"),
        (["--labels", "billing"], "--labels must look like"),
        (["--update"], "needs the folder of a finished run"),
        (["--chat"], "no chat template"),
    ],
)
def test_errors_take_one_line(files, tiny_folder, tmp_path, capsys, arguments, message):
    assert run(["value", files[0], "--model", tiny_folder, "--out", str(tmp_path), *arguments]) == 1
    (line,) = (
        line for line in capsys.readouterr().err.splitlines() if not line.startswith("Engine")
    )
    assert message in line


def test_a_class_without_examples_is_an_error(tiny_engine):
    pool = [row for row in example_rows() if row["label"] != "billing"]
    with pytest.raises(ameicl.InputError, match="'billing' has no example in the pool"):
        ameicl.value(pool, example_rows("dev"), engine=tiny_engine)


def test_remote_code_runs_only_on_request(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    (folder / "config.json").write_text(
        json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    )
    (folder / "own.py").write_text("raise SystemExit('ran')")
    with pytest.raises(ameicl.InputError, match="--trust-remote-code"):
        ameicl.load_engine(str(folder))


def test_help_imports_nothing_heavy():
    code = "import sys, ameicl.cli.main as m; m.build_parser(); sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


@pytest.mark.parametrize(
    "stored", sorted((ROOT / "tests" / "stored").iterdir()), ids=lambda path: path.name
)
@pytest.mark.slow
def test_every_stored_format_opens(stored, tmp_path):
    folder = shutil.copytree(stored, tmp_path / "run")
    result = ameicl.Result.load(folder)
    assert (len(result.values), len(result.demonstrations)) == (12, 3)
    assert ameicl.export(result, "text") == result.prompt + "Text: {text}\nLabel:"
    assert result.demonstrations[0].text in ameicl.report(result)
    assert result.about == json.loads((stored / "result.json").read_bytes())
    assert set(result.record.modes) == ({"prompt"} if stored.name == "format-1" else set(MODES))
    for mode in ("best", *result.record.modes):
        assert len(ameicl.predict(result, example_rows("test")[:3], mode=mode).records) == 3
    options = {"model": "distilbert/distilgpt2", "dtype": "float32", "out": folder, "update": True}
    updated = ameicl.value(example_rows()[:13], example_rows("dev")[:6], **options)
    assert updated.values.value.notna().all()
    assert updated.about["dev"]["random_prompts"] == result.about["dev"]["random_prompts"]


def test_progress_allows_for_an_engine_that_computes_more_than_is_necessary(
    tiny_engine, files, monkeypatch, capsys
):
    def wasteful(job, real=tiny_engine._run):
        return replace(readings := real(job), computed_tokens=2 * readings.computed_tokens)

    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    shown = []
    for engine_run in (tiny_engine._run, wasteful):
        monkeypatch.setattr(tiny_engine, "_run", engine_run)
        ameicl.value(*files[:2], engine=tiny_engine)
        lines = re.findall(r"Scoring prompts: (\d+)%", capsys.readouterr().err)
        shown.append(list(map(int, lines)))
    assert len(shown[0]) > 5 and shown[0][1] < 90
    np.testing.assert_allclose(*shown, atol=1)
