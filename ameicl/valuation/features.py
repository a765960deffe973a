"""What each example's text looks like, so that alike examples inform on each other.

A model draws a query towards the label of the examples that look like it.
"""

from collections.abc import Sequence

import numpy as np
from sklearn.preprocessing import scale


def text_features(texts: Sequence[str], tokens: np.ndarray) -> np.ndarray:
    """Length and final punctuation, as standard scores [examples, 2]."""
    ends_in_word = [text.rstrip()[-1:].isalnum() for text in texts]
    return np.asarray(scale(np.column_stack([np.log(tokens), ends_in_word]).round(9))).clip(-3, 3)
