"""A stored score serves only what produced it, and a refused command changes nothing."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from support import example_rows

import ameicl
from ameicl.cli.main import run

BUDGET = 30_000
FREE_TEXT = [{"input": row["text"][:20], "output": row["text"][-9:]} for row in example_rows()[:20]]


def content(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("flag", ["update", "restart"])
@pytest.mark.parametrize(
    "change",
    [{"model": "./no/such/model"}, {"budget": 10}, {"shots": 99}, {"chat": True}, {"method": "x"}],
    ids=str,
)
def test_a_refused_command_changes_nothing(copy, files, tiny_folder, flag, change):
    before = content(copy)
    arguments = {"model": tiny_folder, "dtype": "float32", flag: True} | change
    for out in (copy, copy / "new" / "folder"):
        with pytest.raises(ameicl.InputError):
            ameicl.value(example_rows()[1:], files[1], out=out, **arguments)
    assert content(copy) == before
    assert not (copy / "new").exists()


def test_an_interrupted_restart_resumes(copy, files, tiny_engine, counted, monkeypatch):
    def again():
        return ameicl.value(*files, engine=tiny_engine, out=copy, budget=BUDGET, restart=True)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        real = tiny_engine._run

        def interrupted(job):
            if len(counted) == 5:
                raise KeyboardInterrupt
            return real(job)

        patch.setattr(tiny_engine, "_run", interrupted)
        again()
    again()
    resumed = len(counted)
    assert [path.name for path in (copy / "earlier").iterdir()] == ["1"]
    again()  # a finished run is set aside
    assert len(counted) == 2 * resumed


@pytest.mark.parametrize("damage", [b"", b'{"format": 1, "prom', b"[]", b"\xff"])
def test_a_damaged_result_is_rebuilt(copy, files, tiny_run, tiny_engine, counted, damage):
    (copy / "result.json").write_bytes(damage)
    with pytest.raises(ameicl.InputError, match="rebuilds"):
        ameicl.Result.load(copy)
    ameicl.value(*files, engine=tiny_engine, out=copy, budget=BUDGET)
    assert (ameicl.Result.load(copy).about["test"], counted) == (tiny_run.about["test"], [])


def test_about_is_the_file(tiny_run):
    assert tiny_run.about == json.loads((tiny_run.path / "result.json").read_bytes())
    assert ameicl.Result.load(tiny_run.path).record.test == tiny_run.record.test


def test_another_function_never_gets_the_first_ones_scores(tiny_engine, tmp_path):
    def value(factor, rows=FREE_TEXT, **options):
        metric = lambda got, wanted: factor * (1 + len(got))  # noqa: E731
        return ameicl.value(rows, engine=tiny_engine, out=tmp_path, metric=metric, **options)

    assert value(1).about["dev"]["random"] == -value(-1).about["dev"]["random"] > 0
    with pytest.raises(ameicl.InputError, match="needs the metric that made the run"):
        value(1, FREE_TEXT[:-1], update=True)
    assert value(-1, FREE_TEXT[:-1], update=True).about["dev"]["accuracy"] < 0


def test_a_changed_weight_is_noticed(files, tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    arguments = {"model": str(model), "device": "cpu", "out": tmp_path / "run", "budget": BUDGET}
    result = ameicl.value(files[0], **arguments)
    weights = load_file(model / "model.safetensors")
    weights["lm_head.weight"][[300, 301]] = weights["lm_head.weight"][[301, 300]]
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(ameicl.InputError, match="another revision"):
        ameicl.value(files[0], **arguments)
    with pytest.raises(ameicl.InputError, match="has changed"):
        ameicl.predict(result, files[2])


def test_an_update_obeys_corrections_of_held_out_rows(tiny_engine, tmp_path):
    rows = example_rows() + example_rows("dev")
    first = ameicl.value(rows, engine=tiny_engine, out=tmp_path)
    relabelled, reworded, deleted = first.values.row[first.values.value.isna()][:3]
    changed = [dict(row) for row in rows]
    changed[relabelled]["label"] = min({"billing", "shipping"} - {rows[relabelled]["label"]})
    changed[reworded]["text"] = "A text that is new."
    del changed[deleted]
    second = ameicl.value(changed, engine=tiny_engine, out=tmp_path, update=True)
    assert second.values.value[[relabelled, reworded]].notna().all()
    assert second.values.value.isna().sum() == first.values.value.isna().sum() - 3
    assert second.about["dev"]["rows"] < first.about["dev"]["rows"]
    stored = (tmp_path / "scores.sqlite").read_bytes()
    assert not any(rows[row]["text"].encode() in stored for row in (reworded, deleted))
    assert ameicl.value(changed, engine=tiny_engine, out=tmp_path).about == second.about


def test_a_report_replaces_no_other_file(copy):
    page, command = copy / "report.html", ["report", str(copy)]
    page.write_text("my notes")
    assert (run(command), page.read_text()) == (1, "my notes")
    assert run([*command, "--overwrite"]) == run(command) == 0
    page.write_text(edited := page.read_text() + "my notes")
    assert run(command) == 0
    assert (copy / "earlier" / "1" / "report.html").read_text() == edited != page.read_text()


def test_shortened_test_rows_that_the_prompt_shows_are_left_out(tiny_engine):
    rows = [row | {"text": f"{row['text']} " * 40} for row in example_rows()[:12]]
    result = ameicl.value(rows, test=rows, engine=tiny_engine)
    assert result.about["counts"]["shortened"] == 12
    assert result.about["test"]["left_out"] == len(result.demonstrations)
    assert "no test figure" in repr(
        ameicl.value(rows, test=[rows[result.about["prompt"][0]]], engine=tiny_engine)
    )
