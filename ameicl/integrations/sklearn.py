"""A scikit-learn classifier."""

import threading
from functools import lru_cache
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, column_or_1d

from ameicl.api import value
from ameicl.data.table import cell_text
from ameicl.engine.factory import load_engine
from ameicl.errors import InputError
from ameicl.run.predict import predict

# Clones and unpickled copies share the model that was loaded last, and take turns on it.
_shared_engine = lru_cache(1)(load_engine)
_TURN = threading.Lock()


class FewShotClassifier(ClassifierMixin, BaseEstimator):
    """Labels texts with a language model: `fit` runs `ameicl.value`, and `predict` uses a mode.

    X is a sequence of texts, or one column of them. The parameters are those of `ameicl.value` and
    `ameicl.predict`, and `labels` gives the model words for classes that are codes.

    After `fit`: `classes_`, `values_` (one for each row; NaN for those held out) and `result_`.
    """

    def __init__(
        self,
        model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
        *,
        engine: str = "auto",
        dtype: str = "auto",
        mode: str = "best",
        shots: int | None = None,
        budget: int | None = None,
        metric: str | None = None,
        template: str | None = None,
        instruction: str | None = None,
        labels: dict[Any, str] | None = None,
        embedder: str | None = None,
        random_state: int = 0,
    ) -> None:
        self.model = model
        self.engine = engine
        self.dtype = dtype
        self.mode = mode
        self.shots = shots
        self.budget = budget
        self.metric = metric
        self.template = template
        self.instruction = instruction
        self.labels = labels
        self.embedder = embedder
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string, tags.input_tags.one_d_array = True, True
        tags.input_tags.two_d_array = False
        return tags

    def fit(self, X: Any, y: Any) -> "FewShotClassifier":
        texts, y = _texts(X), column_or_1d(y, warn=True)
        check_consistent_length(texts, y)
        check_classification_targets(y)
        classes, which = np.unique(y, return_inverse=True)
        words = [
            (self.labels or {}).get(each, cell_text(each)).strip() for each in classes.tolist()
        ]
        rows = [{"text": text, "label": words[i]} for text, i in zip(texts, which, strict=True)]
        passed = ("shots", "budget", "metric", "template", "instruction", "embedder")
        options = {name: getattr(self, name) for name in passed}
        # Here a code such as -1 is a class, and never "no label".
        options["labels"] = (
            None if classes.dtype.kind in "OUS" else dict(zip(words, words, strict=True))
        )
        with _TURN:
            engine = _shared_engine(self.model, self.engine, self.dtype)
            result = value(rows, engine=engine, seed=self.random_state, progress=False, **options)
        if sorted(result.task.labels) != sorted(words):
            raise InputError(
                "the classes must be few, with names that differ in more than letter case; name "
                "them with `labels`, or set `metric`"
            )
        self.classes_, self.result_, self._words = classes, result, words
        self._prior = np.bincount(which) / len(which)
        self.values_ = np.array([row["value"] for row in result.rows])
        return self

    def _predictions(self, X: Any) -> list[dict[str, Any]]:
        """A text that is empty gets the classes' shares in the training rows."""
        check_is_fitted(self)
        rows = [{"text": text} for text in _texts(X)]
        blank = {f"p_{word}": share for word, share in zip(self._words, self._prior, strict=True)}
        blank["prediction"] = self._words[self._prior.argmax()]
        if any(row["text"].strip() for row in rows):
            with _TURN:
                engine = _shared_engine(self.model, self.engine, self.dtype)
                rows = predict(
                    self.result_, rows, engine, progress=False, mode=self.mode, budget=self.budget
                ).records
        return [row if row.get("prediction") else blank for row in rows]

    def predict(self, X: Any) -> np.ndarray:
        places = [self._words.index(row["prediction"]) for row in self._predictions(X)]
        return np.asarray(self.classes_[places])

    def predict_proba(self, X: Any) -> np.ndarray:
        """[rows, classes]. Under macro-F1 or balanced accuracy, `predict` leans towards rare
        classes, and so need not give the likeliest one."""
        rows = self._predictions(X)
        shares = np.array([[row[f"p_{word}"] for word in self._words] for row in rows])
        return shares.reshape(len(rows), len(self._words)) / shares.sum(axis=-1, keepdims=True)


def _texts(X: Any) -> list[str]:
    cells = np.asarray(X, dtype=object)
    cells = cells[:, 0] if cells.ndim == 2 and cells.shape[1] == 1 else cells
    if cells.ndim != 1:
        raise InputError(f"X must be a sequence of texts or one column, not of shape {cells.shape}")
    return list(map(cell_text, cells))
