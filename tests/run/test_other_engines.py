"""Valuations on engines that give less than the Hugging Face engine does."""

import json
import shutil
from dataclasses import replace
from itertools import zip_longest

import numpy as np
import pytest
from support import example_rows

import ameicl
from ameicl.engine import registry
from ameicl.engine.base import Engine, Generation, ModelInfo
from ameicl.engine.factory import EngineSpec
from ameicl.engine.job import Readings


class WordOverlap(Engine):
    """Has no tokenizer, and reads only chat. A label scores the words that the query shares with
    its demonstrations."""

    name, reads_plain_text = "word overlap", False

    def __init__(self, spec):
        self.info = ModelInfo(spec.model, "1", "none", 4096, 0)

    def count(self, text):
        return len(text.split())

    def estimate(self, requests, necessary, steps=0):
        return sum(self.prefix_tokens(r.prefix) + self.count(" ".join(r.queries)) for r in requests)

    def read(self, requests, **wanted):
        def overlap(turns, query, label):
            shown = (q.content for q, a in zip(turns, turns[1:]) if a.content == label)  # noqa: B905, RUF007
            return len(set(query.split()) & set(" ".join(shown).split()))

        calls = (
            (r.prefix, *call) for r in requests for call in zip(r.queries, r.labels, strict=True)
        )
        rows = [[overlap(t, q, x) for x in labels] for t, q, labels in calls]
        logits = np.array(list(zip_longest(*rows, fillvalue=-np.inf)), float).T
        logprobs = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
        return Readings({"logprobs": logprobs}, self.estimate(requests, True))

    def generate(self, requests, steps, **options):
        labels = [each for request in requests for each in request.labels]
        readings = self.read(requests)
        best = zip(labels, readings.logprobs.argmax(axis=1), strict=True)
        return Generation([choices[i] for choices, i in best], readings.computed_tokens)


def test_an_engine_with_no_tokenizer(files, monkeypatch, tmp_path):
    monkeypatch.setitem(registry.BACKENDS, "overlap", f"{__name__}:WordOverlap")
    result = ameicl.value(*files, engine="overlap", model="words", out=tmp_path)
    words = {e.label: set(e.text.split()) for e in result.demonstrations}
    right = [
        max(sorted(words), key=lambda x: len(words[x] & set(row["text"].split()))) == row["label"]
        for row in example_rows("test")
    ]
    assert result.about["test"]["accuracy"] == pytest.approx(100 * np.mean(right))
    assert result.values.robustness.isna().all()
    engine = ameicl.load_engine("words", "overlap")
    found = ameicl.predict(ameicl.Result.load(tmp_path), files[2], engine, offsets=False)
    assert found.accuracy == result.about["test"]["accuracy"]
    with pytest.raises(ameicl.InputError, match="only chat"):
        ameicl.value(*files, engine=engine, chat=False)


@pytest.fixture
def clean_only(tiny_folder, tmp_path):
    """An engine without hidden states, and the folder that the robustness pass would load."""
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    engine = ameicl.load_engine(str(folder), "hf", "float32")
    engine.has_hidden_states = False
    return engine, folder


def value(engine, **options):
    return ameicl.value(example_rows()[:12], example_rows("dev")[:6], engine=engine, **options)


def test_a_second_engine_gives_the_robust_values_unless_lambda_is_zero(clean_only, monkeypatch):
    engine, _ = clean_only
    assert value(engine).values.robustness.notna().all()
    monkeypatch.setattr(EngineSpec, "load", None)
    result = value(engine, robust_weight=0)
    assert result.values.robustness.isna().all()
    assert "clean scores only" not in repr(result)


def test_a_model_that_the_second_engine_cannot_load_is_found_first(clean_only, monkeypatch, caplog):
    engine, folder = clean_only
    config = json.loads((folder / "config.json").read_text())
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4}}
    (folder / "config.json").write_text(json.dumps(config | awq))
    engine.spec, real, said = replace(engine.spec), engine._run, []
    monkeypatch.setattr("ameicl.run.pipeline.log.warning", said.append)
    monkeypatch.setattr(engine, "_run", lambda job: said.append(len(job)) or real(job))
    result = value(engine)
    warned = next(i for i, each in enumerate(said) if "robustness pass cannot run" in str(each))
    assert sum(each for each in said[:warned] if isinstance(each, int)) <= 4
    assert result.values.value.notna().all()


def test_clean_scores_end_in_a_result_if_the_second_engine_fails_late(clean_only):
    engine, folder = clean_only
    (folder / "model.safetensors").unlink()
    result = value(engine)
    assert result.values.value.notna().all()
    assert "the robustness pass failed" in repr(result)
