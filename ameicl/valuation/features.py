"""A few numbers that describe each example's text, so that alike examples inform on each other.

They need no model, so every engine runs the same experiment.
"""

from collections.abc import Sequence

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.preprocessing import scale
from sklearn.utils.extmath import randomized_svd

_TOPICS = 4


def text_features(texts: Sequence[str], labels: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Length, final punctuation, likeness to the rest of the class, and main topics."""
    hasher = HashingVectorizer(
        token_pattern=r"\w+|[^\w\s]", n_features=1 << 16, alternate_sign=False, norm=None
    )
    words = TfidfTransformer(sublinear_tf=True).fit_transform(hasher.transform(texts))
    own = np.asarray(words.multiply(words).sum(axis=1))[:, 0]

    def likeness(rows: np.ndarray) -> np.ndarray:
        """Mean similarity of each of `rows` to the others."""
        total = np.asarray(words[rows].sum(axis=0))[0]
        return (words[rows] @ total - own[rows]) / max(len(rows) - 1, 1)

    typical = -likeness(np.arange(len(texts)))
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        typical[rows] += likeness(rows)
    topics = randomized_svd(words, _TOPICS, n_iter=3, random_state=0)[0]
    ends_in_word = [text.rstrip()[-1:].isalnum() for text in texts]
    columns = np.column_stack([np.log(tokens), ends_in_word, typical, topics]).round(9)
    return np.asarray(scale(columns)).clip(-3, 3)
