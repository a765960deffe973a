"""Which columns hold the text and the label."""

import re
from collections.abc import Collection, Sequence
from statistics import fmean

from ameicl.data.table import Table, cell_text, fold
from ameicl.errors import InputError

TEXT_NAMES = (
    *("text", "input", "sentence", "question.stem", "question stem", "question", "prompt"),
    *("review", "message", "body", "content", "utterance", "comment", "tweet", "description"),
)
LABEL_NAMES = (
    *("label", "output", "answerKey", "answer", "class", "category", "intent", "target"),
    *("sentiment", "labels", "completion", "topic"),
)
# Parts of an input, in the order of reading. The text column stands between the two groups.
_HEADINGS = ("title", "headline", "subject")  # these may also be short metadata
_BEFORE = (
    *("system", "instruction", *_HEADINGS, "passage", "context", "paragraph", "article", "story"),
    *("premise", "sentence1", "sentence 1", "question1", "text1", "text a"),
)
_AFTER = (
    *("body", "hypothesis", "sentence2", "sentence 2", "question2", "text2", "text b"),
    *("question", "reply"),
)
_ID_NAME = re.compile(r"(.*[ .])?(id|idx|index|uid|uuid|guid)|(unnamed:.*)?")
_ID = re.compile(r"[a-z]{0,10}[-_#]?\d[\d:/. -]*|[\da-f-]{16,}|https?://\S+", re.I)
# Chinese, Japanese and Thai are written without spaces, so two characters count as a word.
_WORD = re.compile(
    r"[\u0e00-\u0e7f\u3040-\u9fff]{2}|(?<!\S)[\"'(]?[^\s\d_/@.,:;=\"(\[{]+[.,:;\")]*(?!\S)"
)
_SAMPLE_ROWS = 1000


def find_label_column(table: Table, name: str | None) -> str | None:
    if column := (name and table.find(name)) or _usual(table, LABEL_NAMES, "label"):
        return column
    if name is None and len(table.columns) == 2:
        if text := table.find(*TEXT_NAMES):
            other = next(column for column in table.columns if column != text)
            return None if _ID_NAME.fullmatch(fold(other)) and _all_differ(table, other) else other
        few, many = sorted(table.columns, key=lambda column: len(set(table.texts(column))))
        if 2 * len(set(table.texts(few))) <= len(set(table.texts(many))):
            return few
    return None


def find_text_column(table: Table, name: str | None, label_column: str | None) -> str:
    if name and (column := table.find(name)):
        return column
    label = find_label_column(table, label_column)
    if column := _usual(table, TEXT_NAMES, "text", label):
        return column
    others = [column for column in table.columns if column != label]
    if len(others) == 1 and not (_holds_ids(table, others[0]) or _holds_tags(table, others[0])):
        return others[0]
    if name:
        raise InputError(f"{table.name} has no text column {name!r}; it has {table.listing}")
    if parts := [
        c for c in map(table.find, _BEFORE + _AFTER) if c in others and _is_part(table, c)
    ]:
        return parts[-1]
    raise InputError(
        f"cannot tell which column of {table.name} holds the text; name one of {table.listing} "
        "with --text-column"
    )


def input_template(table: Table, text: str, taken: Collection[str], options: bool) -> str | None:
    """A template for an input that spans several columns, such as a passage and its question.

    Running text under any other name may be a note that gives the answer away, so the user decides.
    """
    own = _sample(table, text)
    others = [
        column
        for column in table.columns
        if column != text
        and column not in taken
        and not all(cell in whole for cell, whole in zip(_sample(table, column), own, strict=True))
    ]
    order = [*_BEFORE, *_AFTER]
    if fold(text) not in order:
        order.insert(len(_BEFORE), fold(text))
    parts = [c for c in others if fold(c) in order and _is_part(table, c)]
    unknown = [c for c in others if c not in parts and _is_running_text(table, c)]
    lines = [
        f"{column[:1].upper()}{column[1:]}: {{{'text' if column == text else column}}}"
        for column in [*unknown, *sorted([*parts, text], key=lambda c: order.index(fold(c)))]
    ]
    if unknown:
        template = "\\n".join(lines + ["{options}"] * options).replace("{text}", f"{{{text}}}")
        raise InputError(
            f"{table.name} has text in both {text!r} and {unknown[0]!r}; use one with "
            f"--text-column {text!r}, or both with --template '{template}\\nAnswer:'"
        )
    return "\n".join(lines) if parts else None


def _usual(table: Table, names: Sequence[str], what: str, other: str | None = None) -> str | None:
    """The column with one of the usual names. The first two names win over any others."""
    found = [c for c in dict.fromkeys(map(table.find, names)) if c and c != other]
    if len(found) > 1 and not table.find(*names[:2]):
        both = ", or use both with --template" if what == "text" else ""
        raise InputError(
            f"{table.name} has both {found[0]!r} and {found[1]!r}; "
            f"choose with --{what}-column{both}"
        )
    return found[0] if found else None


def _sample(table: Table, column: str) -> list[str]:
    step = len(table.records) // _SAMPLE_ROWS | 1  # odd, as rows often alternate
    return [cell_text(record.get(column)).strip() for record in table.records[::step]]


def _all_differ(table: Table, column: str) -> bool:
    cells = _sample(table, column)
    return len(set(cells)) == len(cells)


def _holds_ids(table: Table, column: str) -> bool:
    cells = list(filter(None, _sample(table, column)))
    if _ID_NAME.fullmatch(fold(column)) and not any(" " in cell for cell in cells):
        return True
    return all(map(_ID.fullmatch, cells))


def _holds_tags(table: Table, column: str) -> bool:
    """Single words that keep coming back, such as a channel or a country."""
    cells = list(filter(None, _sample(table, column)))
    return 3 * len(set(cells)) <= len(cells) and all(len(_WORD.findall(c)) < 2 for c in cells)


def _is_part(table: Table, column: str) -> bool:
    """Whether a column that is named like a part of the input is one."""
    cells = list(filter(None, _sample(table, column)))
    if not cells or _holds_ids(table, column):
        return False
    words = fmean(len(_WORD.findall(cell)) for cell in cells)
    varied = len(set(cells)) > max(1, 0.3 * len(cells))
    if fold(column) in _HEADINGS:
        return (words >= 1.5 and varied) or _is_running_text(table, column)
    return varied or words >= 3 or all(cell.endswith((".", "?")) for cell in cells)


def _is_running_text(table: Table, column: str) -> bool:
    """Sentences that vary from row to row, unlike ids, dates, names, lists and categories."""
    sample = _sample(table, column)
    cells = [cell[:1000] for cell in sample if cell and cell[0] + cell[-1] not in ("[]", "{}")]
    if len(set(cells)) < 2 or len(cells) < 0.1 * len(sample):
        return False
    words = [word for cell in cells for word in _WORD.findall(cell) if word != "-"]
    uncapitalised = sum(word == word.lower() for word in words) / len(cells)
    digits = fmean(sum(map(str.isdigit, cell)) / len(cell) for cell in cells)
    length, varied = len(words) / len(cells), len(set(cells)) > 0.3 * len(cells)
    return length >= 7 or (varied and length >= 3 and uncapitalised >= 1.5 and digits < 0.2)
