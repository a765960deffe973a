"""The wordings that are offered for labels."""

import random

import pytest

from ameicl.data.task import Example, Task
from ameicl.programs.words import wordings

FILLER = [f"{a}{b}{c}" for a in "bdk" for b in "aiu" for c in "lmnp"]


def examples(keywords):
    """Texts of random words, and of their label's keyword."""
    rng = random.Random(0)
    texts = ((x, " ".join([*rng.sample(FILLER, 6), keywords[x]])) for x in list(keywords) * 20)
    return [Example(row, {"text": text}, label, text) for row, (label, text) in enumerate(texts)]


@pytest.mark.parametrize(
    ("labels", "spoken"),
    [
        (("report_fraud", "Other"), ("report fraud", "Other")),
        (("PlayMusic", "NOT_SPAM", "paid_twice?"), ("play music", "not spam", "paid twice?")),
        (("a_1", "a_2"), ("a 1", "a 2")),
    ],
)
def test_identifiers_are_offered_as_words(labels, spoken):
    assert wordings(Task(None, labels), [])[:2] == [(), spoken]


def test_ordinary_labels_stay():
    labels = ("positive", "Sci/Tech", "iPhone", "A", "_", "two words")
    assert wordings(Task(None, labels), examples(dict.fromkeys(labels, "word"))) == [()]


@pytest.mark.parametrize(
    "labels", [("top_up", "top up"), ("top_up", "TopUp", "top"), ("a_b", "A b")]
)
def test_no_two_labels_share_their_words(labels):
    for words in wordings(Task(None, labels), [])[1:]:
        assert len({word.casefold() for word in words}) == len(labels)


def test_words_that_the_user_gave_stay():
    task = Task(None, ("a_b", "c_d"), label_words={"0": "a_b"})
    assert wordings(task, examples({"a_b": "one", "c_d": "card"})) == [(), ("a_b", "c d")]


def test_a_keyword_comes_from_the_texts_unless_only_chance_speaks_for_it():
    keywords = {"cash_declined": "ATM", "card_lost": "lost", "no_refund": "", "Other": "didn't"}
    *_, explained, alone = wordings(Task(None, tuple(keywords)), examples(keywords))
    assert alone == ("atm", "lost", "refund", "other")
    assert explained == ("atm (cash declined)", "lost (card lost)", "refund (no refund)", "other")
