"""Ways to write labels that are identifiers, such as `declined_cash_withdrawal`."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.stats import hypergeom

from ameicl.data.task import Example, Task

_IDENTIFIER = re.compile(r"(?=.*(?:[^\W_]_|_[^\W_]|[a-z]{2}[A-Z][a-z]))\S+")
_WORD_BREAK = re.compile(r"_+|(?<=[a-z])(?=[A-Z][a-z])")
_WORD = re.compile(r"(?<![\w'\u2019])[^\W\d_]{3,20}(?![\w'\u2019])")
_ROWS_PER_CLASS = 100  # that are read for keywords
_WORDS_PER_CLASS = 30  # its commonest, which may become its keyword
_OWN_WORD = 0.1  # added to the F1 of a word that is in the label itself
_BY_CHANCE = 0.01  # that a class's keyword has nothing to do with it


def wordings(task: Task, examples: Sequence[Example]) -> list[tuple[str, ...]]:
    """Words for the task's labels, plainest first: the user's own, which is the empty wording;
    `declined cash withdrawal`; `atm (declined cash withdrawal)`; and `atm`.

    A small model starts its answer with a word from the text, and greedy decoding cannot take
    that back. So a label that starts with its class's keyword is written far more often.
    """
    given = set(task.label_words.values())  # by --labels, which names the words in the prompt
    spoken = tuple(
        " ".join(_WORD_BREAK.sub(" ", label).lower().split())
        if _IDENTIFIER.fullmatch(label) and label not in given
        else label
        for label in task.labels
    )
    if spoken == task.labels:
        return [()]
    offered = [spoken]
    if not given:
        keys = _keywords(dict(zip(task.labels, spoken, strict=True)), examples)
        pairs = zip(keys, spoken, strict=True)
        offered += [tuple(k if k == s.lower() else f"{k} ({s})" for k, s in pairs), keys]
    distinct = (words for words in offered if len(set(map(str.casefold, words))) == len(words))
    return [(), *dict.fromkeys(distinct)]


def _keywords(spoken: dict[str, str], examples: Sequence[Example]) -> tuple[str, ...]:
    """For each label a different word, whose presence in a text best predicts that label by F1.
    It is one of the label's own unless another is far commoner in the class than chance allows.
    A label that is left without one keeps its words."""
    from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS  # slow to import

    found: dict[str | None, Counter[str]] = {label: Counter() for label in spoken}
    sizes: Counter[str | None] = Counter()
    for example in examples:
        if sizes[example.label] < _ROWS_PER_CLASS:
            sizes[example.label] += 1
            found[example.label].update(sorted(set(_WORD.findall(example.content.lower()))))
    everywhere: Counter[str] = Counter()
    for counts in found.values():
        everywhere.update(counts)
    scores: dict[tuple[int, str], float] = {}
    for place, (label, words) in enumerate(spoken.items()):
        counts, size = found[label], sizes[label]
        own = set(_WORD.findall(words.lower()))
        common = [w for w, _ in counts.most_common(_WORDS_PER_CLASS) if w not in ENGLISH_STOP_WORDS]
        hits, totals = (np.array([each[w] for w in common]) for each in (counts, everywhere))
        chances = hypergeom.sf(hits - 1, sizes.total(), totals, size) * len(counts)
        telling = {w for w, chance in zip(common, chances, strict=True) if chance < _BY_CHANCE}
        for word in own | telling:
            f1 = 2 * counts[word] / max(size + everywhere[word], 1)
            scores[place, word] = f1 + _OWN_WORD * (word in own)
    vocabulary = sorted({word for _, word in scores})
    columns = {word: column for column, word in enumerate(vocabulary)}
    table = np.zeros((len(spoken), len(vocabulary)))
    for (place, word), score in scores.items():
        table[place, columns[word]] = score
    keys = list(spoken.values())
    for place, column in zip(*linear_sum_assignment(table, maximize=True), strict=True):
        if table[place, column]:
            keys[place] = vocabulary[column]
    return tuple(keys)
