"""A run inside scikit-learn and LangChain, with the real libraries."""

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks
from support import example_rows

import ameicl
from ameicl.engine.factory import EngineSpec
from ameicl.integrations.langchain import NeighboursSelector

COLOURS = ("red", "green", "blue")
TEXTS = [f"{COLOURS[n % 3]} thing number {n}" for n in range(30)]
CODES = np.arange(30) % 3 - 1


@pytest.fixture(scope="module")
def classifier(tiny_folder):
    return ameicl.FewShotClassifier(tiny_folder, dtype="float32", budget=15_000)


def test_fit_predict_and_joblib(classifier, tmp_path):
    with pytest.raises(NotFittedError):
        classifier.predict(TEXTS)
    fitted = clone(classifier).fit(TEXTS, CODES)
    asked = ["a blue one", "", "a red one"]
    shares = fitted.predict_proba(asked)
    assert (fitted.classes_.tolist(), fitted.predict(asked)[::2].tolist()) == ([-1, 0, 1], [1, -1])
    assert shares.argmax(axis=1)[::2].tolist() == [2, 0]
    np.testing.assert_allclose(shares[1], 1 / 3)
    assert np.isfinite(fitted.values_).sum() == 20
    joblib.dump(fitted, tmp_path / "model")
    np.testing.assert_array_equal(joblib.load(tmp_path / "model").predict_proba(asked), shares)


def test_cross_validating_a_pipeline_loads_the_model_once(classifier, monkeypatch):
    loads, real = [], EngineSpec.load
    monkeypatch.setattr(EngineSpec, "load", lambda spec: loads.append(spec) or real(spec))
    named = clone(classifier).set_params(engine="hf", labels=dict(enumerate(COLOURS, start=-1)))
    pipeline = make_pipeline(ColumnTransformer([("body", "passthrough", ["body"])]), named)
    frame = pd.DataFrame({"id": range(30), "body": TEXTS})
    assert cross_val_score(pipeline, frame, CODES, cv=2).min() > 0.9
    assert len(loads) == 1


@pytest.mark.parametrize(
    "check",
    [
        "check_estimator_cloneable",
        "check_estimator_repr",
        "check_no_attributes_set_in_init",
        "check_parameters_default_constructible",
        "check_do_not_raise_errors_in_init_or_set_params",
        "check_get_params_invariance",
        "check_set_params",
        "check_mixin_order",
        "check_valid_tag_types",
    ],
)
def test_scikit_learns_checks_that_need_no_numbers(classifier, check):
    getattr(estimator_checks, check)("FewShotClassifier", classifier)


@pytest.mark.parametrize(
    ("texts", "classes", "message"),
    [
        (TEXTS, CODES[1:], "inconsistent numbers"),
        (TEXTS, np.linspace(0, 1, 30), "Unknown label type"),
        ([TEXTS, TEXTS], [0, 1], "one column"),
        (TEXTS, ["Yes", "yes", "no"] * 10, "more than letter case"),
    ],
)
def test_bad_input_is_a_value_error(classifier, texts, classes, message):
    with pytest.raises(ValueError, match=message):
        clone(classifier).fit(texts, classes)


def test_the_langchain_selector_shows_what_the_mode_shows(tiny_run, tiny_engine):
    from langchain_core.prompts import FewShotPromptTemplate, PromptTemplate

    from ameicl.scoring.apply import rows_of
    from ameicl.scoring.scorer import ProgramScorer

    row = example_rows("test")[0]
    prompt = FewShotPromptTemplate(
        example_selector=NeighboursSelector(tiny_run),
        example_prompt=PromptTemplate.from_template("Text: {text}\nLabel: {answer}"),
        suffix="Text: {text}\nLabel:",
        example_separator="\n",
        input_variables=["text"],
    )
    queries = tiny_run.task.examples(ameicl.data.table.read_table([row], "input"))
    scorer, program = ProgramScorer(tiny_engine, None), tiny_run.program_for("neighbours")
    ((shown, _),) = rows_of(scorer, program, queries)
    expected = shown.layout.prefix(shown.demonstrations) + shown.layout.body(queries[0])
    assert len(shown.demonstrations) == 8
    assert prompt.format(text=row["text"]) == expected
