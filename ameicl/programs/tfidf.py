"""TF-IDF of words and pairs of words, in a form that is stored as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

# Thai, Japanese and Chinese put no space between words, so each of their characters is one.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_WORD = rf"[^\W{_UNSPACED}]+|\S"
_PAIR_WEIGHT = 0.5  # at full weight, pairs drown the words of short texts
_MOST_TERMS = 200_000
_MOST_CHARACTERS = 20_000_000  # that terms are looked for in


def _counter(**options: Any) -> Any:
    from sklearn.feature_extraction.text import CountVectorizer

    return CountVectorizer(token_pattern=_WORD, ngram_range=(1, 2), dtype=np.float32, **options)


@dataclass(frozen=True, eq=False)
class Tfidf:
    terms: Sequence[str]
    idf: np.ndarray

    @classmethod
    def fit(cls, texts: Sequence[str], most_terms: int = _MOST_TERMS) -> "Tfidf":
        texts = texts[:: sum(map(len, texts)) // _MOST_CHARACTERS + 1]
        counter = _counter(binary=True)
        seen = np.asarray(counter.fit_transform(texts).sum(axis=0))[0]
        terms = counter.get_feature_names_out()
        is_pair = np.array([" " in term for term in terms])
        useful = np.flatnonzero((seen > 1) | ~is_pair)  # most pairs occur once, and tell nothing
        kept = useful[np.argsort(-seen[useful], kind="stable")[: min(most_terms, _MOST_TERMS)]]
        idf = (1 + np.log((1 + len(texts)) / (1 + seen))) * np.where(is_pair, _PAIR_WEIGHT, 1)
        return cls(terms[kept].tolist(), idf[kept].astype(np.float32))

    @cached_property
    def _counter(self) -> Any:
        return _counter(vocabulary=self.terms)

    def vectors(self, texts: Sequence[str]) -> Any:
        """Sparse rows of length 1, or 0 where a text has no known term."""
        from sklearn.preprocessing import normalize

        counts = self._counter.transform(texts)
        counts.data = (1 + np.log(counts.data)) * self.idf[counts.indices]
        return normalize(counts, copy=False)
