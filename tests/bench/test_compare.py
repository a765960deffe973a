"""`bench compare` and `bench cost`, for real, on a tiny model."""

import re
import runpy
import shutil
import sys

import numpy as np
import pytest
from benching import SIZES, bench, status
from matplotlib.figure import Figure
from support import EXAMPLE, ROOT, example_rows, plain_scores, tiny_model, tiny_tokenizer

from ameicl.bench import figures
from ameicl.bench.quality.methods import METHODS


@pytest.mark.slow
@pytest.mark.parametrize("setup", [[], ["--unlabelled"]])
def test_compare_runs_every_method_and_charges_each_in_full(tiny_folder, tmp_path, setup):
    found = bench(tmp_path, tiny_folder, "compare", EXAMPLE, *SIZES, *setup)
    records = {record["method"]: record for record in found}
    assert list(records) == list(METHODS)
    sharing = {records[name]["tokens"] for name in ("condacc", "datamodels", "topprompts-5")}
    assert len(sharing) == 1
    assert 0.9 < records["best-of-n"]["tokens"] / records["adaptive"]["tokens"] <= 1
    calls = {"zero-shot": 0, "vanilla": 0, "calib": 6, "oneshot": 180, "condacc": 120}
    calls["demoshapley"] = 6 * (1 + 18)
    assert {name: records[name]["calls"] for name in calls} == calls


def plain_accuracy(rows):
    """Of a prompt of these train rows, on the whole test file, by a plain forward pass."""
    train, test = example_rows("train"), example_rows("test")
    labels = sorted({row["label"] for row in train})
    prefix = "".join(f"Text: {train[i]['text']}\nLabel: {train[i]['label']}\n" for i in rows)
    queries, answers = [f"Text: {row['text']}\nLabel:" for row in test], [f" {x}" for x in labels]
    scores = plain_scores(tiny_model("llama"), tiny_tokenizer(), [prefix], queries, answers)
    said = np.reshape(scores, (len(test), -1)).argmax(axis=1)
    return 100 * np.mean([labels[n] == row["label"] for n, row in zip(said, test, strict=True)])


@pytest.mark.slow
def test_recorded_rows_give_the_recorded_accuracies(tiny_folder, tmp_path):
    options = ("--methods", "random,zero-shot", "--repeats", 2, "--prompts", 3, "--figure", "svg")
    random, zero = bench(tmp_path, tiny_folder, "compare", EXAMPLE, *options)
    first, second = random["runs"]
    assert (first["seed"], second["seed"]) == (0, 1)
    assert first["stable_set_rows"] != second["stable_set_rows"]
    assert {row for rows in second["prompt_rows"] for row in rows} <= set(second["stable_set_rows"])
    accuracies = list(map(plain_accuracy, second["prompt_rows"]))
    assert len(set(accuracies)) > 1
    expected = {
        "accuracies": accuracies,
        "mean": np.mean(accuracies),
        "std": np.std(accuracies),
        "worst": min(accuracies),
        "ordered_accuracies": list(map(plain_accuracy, second["ordered_prompt_rows"])),
        "single": plain_accuracy(second["single_rows"]),
    }
    for name, figure in expected.items():
        assert second[name] == pytest.approx(figure, abs=1e-3), name
    assert random["worst"] == pytest.approx((first["worst"] + second["worst"]) / 2, abs=1e-3)
    assert zero["single"] == pytest.approx(plain_accuracy([]), abs=1e-3)
    assert "<svg" in (tmp_path / "out.svg").read_text()


@pytest.mark.slow
def test_the_documented_method_and_a_file_of_values(tiny_folder, tmp_path, monkeypatch):
    manual = (ROOT / "docs" / "benchmarks.md").read_text()
    (tmp_path / "mine.py").write_text(re.search(r"```python\n(# mine\.py.*?)```", manual, re.S)[1])
    train = example_rows("train")
    lines = [f"{row},{-len(train[row]['text'])}" for row in reversed(range(len(train)))]
    (tmp_path / "short.csv").write_text("\n".join(["row,value", *lines]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    options = ("--methods", "mine:shortest,short.csv,mine:alone", "--figure", "pdf")
    function, file, alone = bench(tmp_path, tiny_folder, "compare", EXAMPLE, *SIZES[2:], *options)
    rows = function["runs"][0]["single_rows"]
    assert rows == file["runs"][0]["single_rows"]
    for row in rows:
        rivals = [len(each["text"]) for each in train if each["label"] == train[row]["label"]]
        assert len(train[row]["text"]) == min(rivals)
    assert (function["calls"], alone["calls"]) == (0, 60 * 6)
    assert (tmp_path / "out.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("method", "text", "cause"),
    [
        ("shapley", "", "unknown method 'shapley'"),
        ("absent_module:f", "", "No module named 'absent_module'"),
        ("math:pi", "", "not a function"),
        ("builtins:repr", "", "must be 30 finite numbers"),
        ("v.csv", "row,score\n0,1\n1,2", "no column 'value'"),
        ("v.csv", "row,value\n0,high", "a number as value"),
        ("v.csv", "row,value\n0,1\n0,2", "row 0 more than once"),
        ("v.csv", "row,value\n0,1\n1,2", "has no value for"),
    ],
)
def test_a_bad_method_is_named(tiny_folder, tmp_path, monkeypatch, capsys, method, text, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "v.csv").write_text(text)
    assert status(tmp_path, tiny_folder, "compare", EXAMPLE, *SIZES, "--methods", method) == 1
    assert cause in capsys.readouterr().err


def test_the_figure_keeps_single_prompts_and_means_apart():
    common = {"tokens": 10, "test_rows": 100, "std": 2}
    records = [
        common | {"method": "a", "mean": 60, "single": 80, "ordered_mean": 70, "ordered_std": 1},
        common | {"method": "b", "mean": 55, "single": None},
    ]
    drawn = []
    for draw in figures.accuracy_against_cost(records, "").values():
        draw(axes := Figure().subplots())
        drawn.append([bars[2][0].get_segments()[0][:, 1].tolist() for bars in axes.containers])
    assert drawn == [[pytest.approx([72.16, 87.84])], [[53, 57], [58, 62]], [[69, 71]]]


@pytest.mark.slow
def test_the_docs_records_render_as_the_docs_show_them(tmp_path):
    script = runpy.run_path(str(ROOT / "scripts" / "tables.py"))
    pages = [page.read_text() for page in (ROOT / "docs").glob("*.md")]
    assert sum(len(script["MARKED"].findall(page)) for page in pages) >= 5
    for page in pages:
        assert script["MARKED"].sub(script["filled"], page) == page
    script["draw"](tmp_path / "figure.svg")
    assert "max-entropy" in (tmp_path / "figure.svg").read_text()


@pytest.mark.slow
def test_every_method_can_be_costed_without_weights(tiny_folder, tmp_path):
    records = bench(tmp_path, tiny_folder, "cost", EXAMPLE, *SIZES, "--throughput", 1000)
    free = {record["method"] for record in records if not record["tokens"]}
    assert free == {"zero-shot", "vanilla", "random", "channel", "many-shot"}


@pytest.mark.slow
def test_counted_costs_equal_measured_ones(tiny_folder, tmp_path):
    for split in ("train", "dev", "test"):  # DataICL's own layout
        shutil.copy(EXAMPLE / f"{split}.csv", tmp_path / f"tickets_500_0_{split}.csv")
    arguments = ("cost", tmp_path, *SIZES, "--methods", "oneshot,condacc,paper,readout")
    counted = bench(tmp_path, tiny_folder, *arguments, "--throughput", 1000)
    measured = bench(tmp_path, tiny_folder, *arguments, "--run-below", 10**6)
    for projection, real in zip(counted, measured, strict=True):
        assert (projection["projection"], real["projection"]) == (True, False)
        assert projection["tokens"] == pytest.approx(real["tokens"], rel=0.01)
        assert projection["device_hours"] == pytest.approx(projection["tokens"] / 3.6e6, rel=1e-4)
