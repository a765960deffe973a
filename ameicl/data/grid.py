"""The table in a grid of cells: its header, and which of the rows under it are data."""

import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Any

from ameicl.data.cells import cell_text, fold
from ameicl.data.limits import MOST_ABOVE
from ameicl.errors import InputError

SAMPLE_ROWS = 200
_MOST_FOOTER_ROWS = 3
_USUAL_NAME = re.compile(
    r"(\w+ )?(id|text|label)|labels|input|output|sentence|question|answer|prompt|completion|review"
    r"|message|body|content|utterance|comment|tweet|description|class|category|intent|target"
    r"|sentiment|topic|title|subject|ticket|options|choices|prediction"
)
_TOTAL = re.compile(
    r"(?=.{3,40}$)((\S+ )?(sub-?)?totals?( \w+)?|sum|count|average|summe|gesamt\w*|totaal|totale)"
    r"[:\s\d.,()]*",
    re.IGNORECASE,
)
_NUMBER = re.compile(r"[-+(]?[$€£]?\s*\d[\d\s.,]*([%€)]|rows|records|items)?|=.*")
# What a failed formula shows, in English, German, French and Spanish spreadsheets.
_ERRORS = frozenset(
    f"#{name}"
    for name in (
        *("N/A", "REF!", "VALUE!", "NAME?", "DIV/0!", "NUM!", "NULL!", "SPILL!", "CALC!", "ERROR!"),
        *("NV", "BEZUG!", "WERT!", "ZAHL!", "VALEUR!", "NOM?", "N/D", "¡REF!", "¡VALOR!"),
    )
)

Grid = list[list[Any]]  # a blank line of a text file is an empty list, and no record


class Formula(str):
    """The text of a formula whose result was never saved."""


@dataclass(frozen=True, eq=False)
class Contents:
    """Everything that a source holds, as it stands there, and which of it is not data."""

    rows: list[Any]
    asides: dict[str, str] = field(default_factory=dict)  # such columns: their key -> header
    not_data: dict[int, str] = field(default_factory=dict)  # such rows: their number -> kind
    title_rows: int = 0
    from_grid: bool = False
    surrounded: bool = False  # the file holds more than the rows: a title, formatting, other keys
    arrow: Any = None  # a Parquet file's own columns, with their types


def is_error(cell: Any) -> bool:
    return isinstance(cell, str) and (isinstance(cell, Formula) or cell.strip() in _ERRORS)


def is_name(cell: str, expected: Collection[str]) -> bool:
    """Whether this is a usual column name, or one of those `expected`."""
    return len(cell) < 1000 and bool(
        _USUAL_NAME.fullmatch(fold(cell)) or fold(cell) in map(fold, expected)
    )


def _could_be_name(cell: str) -> bool:
    return len(cell.split()) <= 3 and not cell.endswith((".", "!", "?", "。"))


def _filled(row: list[str]) -> int:
    return len(row) - row.count("")


class _Columns:
    """What the rows under a header hold, column by column."""

    def __init__(self, header: list[str], rows: list[list[str]]) -> None:
        self._header = [cell.casefold() for cell in header if cell]
        self._rows = [row for row in rows if any(row) and not self.is_header(row)]
        self.counts = cache(self._count)

    def _count(self, column: int) -> Counter[str]:
        return Counter(row[column] for row in self._rows if len(row) > column and row[column])

    def is_header(self, row: list[str]) -> bool:
        if (row[-1] and row[-1].casefold() != self._header[-1]) and len(row) > 1:
            return False
        # Files joined end to end keep their byte order marks.
        return self._header == [
            cell.casefold().removeprefix("\ufeff").strip('"') for cell in row if cell
        ]

    def is_categorical(self, column: int) -> bool:
        return 0 < 2 * len(self.counts(column)) <= self.counts(column).total()

    def is_class(self, column: int, cell: str) -> bool:
        """Whether a cell of these rows is one of a few values that its column repeats."""
        return self.counts(column)[cell] > 1 and self.is_categorical(column)

    def recurring(self, row: list[str]) -> list[str]:
        """The cells of a row above these, which their columns hold again."""
        return [cell for column, cell in enumerate(row) if cell and self.counts(column)[cell]]


def _header_row(texts: list[list[str]], expected: Collection[str]) -> int:
    """The first row as wide as the table, unless a row soon after is plainly the header."""
    sample = list(islice((at for at, row in enumerate(texts) if any(row)), SAMPLE_ROWS))
    counts = [_filled(texts[at]) for at in sample]
    usual = Counter(counts).most_common(1)[0][0]
    # Most rows may be unlabelled, and then fill fewer cells than the header.
    least = min(max(counts), max(2, usual // 2 + 1))
    indexed = all(texts[at][0] for at in sample[1:])  # an index column has no name

    def width(at: int) -> int:
        return _filled(texts[at]) + (indexed and not texts[at][0])

    def names(at: int) -> int:
        return sum(is_name(cell, expected) for cell in texts[at] if cell)

    def stands_alone(at: int) -> bool:
        row = texts[at]
        named = all(_could_be_name(cell) or is_name(cell, expected) for cell in row)
        numbers = any(map(_NUMBER.fullmatch, row))
        return named and not numbers and not _Columns(row, texts[at + 1 :]).recurring(row)

    def heads_classes(at: int) -> bool:
        return any(map(_Columns(texts[at], texts[at + 1 :]).is_categorical, range(len(texts[at]))))

    top = sample[:MOST_ABOVE]
    wide = [at for at in top if width(at) >= least or (usual == 1 and names(at))]
    if not wide:
        return sample[0]
    first = wide[0]
    best = max(wide, key=names)
    if best != first and (names(best) > 1 or width(best) > width(first)) and stands_alone(best):
        return best
    for at in wide[:-1]:
        # Without known names, a title shows itself by a date, a number, a colon or a gap below.
        if any(is_name(cell, expected) for cell in texts[at][1:]):
            break
        if any(texts[at + 1]) and not re.search(r"\b\d{2,}\b|:( |$)", " ".join(texts[at])):
            return at if at > first and stands_alone(at) and heads_classes(at) else first
    return first


def _check_header(header: list[str], columns: _Columns, expected: Collection[str]) -> None:
    named = [cell for cell in header if cell]
    known = [cell for cell in named if is_name(cell, expected)]
    recurring = [] if len(known) > 1 or len(named) == 1 else columns.recurring(header)
    if len(named) == 1:
        is_data = not known and not _could_be_name(named[0])
    elif recurring:
        is_data = set(known) <= set(recurring)
    else:
        is_data = not known and any(c.endswith((".", "!")) and c.count(" ") > 2 for c in named)
    if is_data:
        raise InputError(
            f"it seems to have no header row, since it starts with {', '.join(named)[:60]!r}; "
            "add a first row that names each column, such as text,label"
        )
    if repeated := [name for name, count in Counter(named).items() if count > 1]:
        raise InputError(f"the column {repeated[0]!r} appears twice in the header")


def _is_total(row: list[str], columns: _Columns, is_last: bool) -> bool:
    if not is_last and not any(map(_TOTAL.fullmatch, row)):
        return False
    cells = [(column, cell) for column, cell in enumerate(row) if cell]
    words = [(column, cell) for column, cell in cells if not _NUMBER.fullmatch(cell)]
    if any(columns.is_class(*each) for each in words):
        return False

    def is_out_of_place(column: int, cell: str) -> bool:
        counts = columns.counts(column)
        return 2 * sum(n for each, n in counts.items() if _NUMBER.fullmatch(each)) < counts.total()

    numbers = [each for each in cells if each not in words]
    if not words:  # a bare count under a column of words
        return (
            len(numbers) == 1
            and columns.is_categorical(numbers[0][0])
            and is_out_of_place(*numbers[0])
        )
    if len(words) > 1 or not _TOTAL.fullmatch(words[0][1]):
        return False
    if any(is_out_of_place(*each) for each in numbers):
        return True
    # A text such as "total rubbish" may stand beside an id or a numeric label.
    bare = re.fullmatch(r"(?i)(grand )?\w+[:\s\d.,()]*", words[0][1])
    beside = any(columns.is_class(*each) for each in numbers)
    return bool(bare) and not beside and (is_last or bool(numbers)) and len(row) > 1


def _footer(rows: list[list[str]], columns: _Columns, last: int) -> range:
    """A few rows at the end, set off by a gap, with nothing but strange values for classes."""
    gaps = [at for at in range(last) if not any(rows[at])]
    if not gaps or last - gaps[-1] > _MOST_FOOTER_ROWS or 4 * len(gaps) > last:
        return range(0)
    footer = range(gaps[-1] + 1, last + 1)
    classes = [
        columns.is_class(column, cell)
        for at in footer
        for column, cell in enumerate(rows[at])
        if cell and columns.is_categorical(column)
    ]
    return footer if classes and not any(classes) else range(0)


def _not_data(rows: list[list[str]], columns: _Columns) -> dict[int, str]:
    last = max((at for at, row in enumerate(rows) if any(row)), default=-1)
    kinds = dict.fromkeys(_footer(rows, columns, last), "footer")
    for at, row in enumerate(rows):
        if not any(row):
            continue
        if columns.is_header(row):
            kinds[at] = "repeated header"
        elif _is_total(row, columns, at == last):
            kinds[at] = "total"
    for at in reversed(range(len(rows))):
        if any(rows[at]) and at not in kinds:
            break
        kinds.setdefault(at, "")  # the empty rows after the data are not worth a count
    return kinds


def contents(grid: Grid, expected: Collection[str], is_sheet: bool) -> Contents:
    """The rows under the header. In a text file, a row wider than the header is a mistake."""
    texts = [[cell_text(cell).strip() for cell in row] for row in grid]
    if not any(map(any, texts)):
        return Contents([])
    at = _header_row(texts, expected)
    header, body = texts[at], texts[at + 1 :]
    columns = _Columns(header, body)
    _check_header(header, columns, expected)
    kinds = _not_data(body, columns)
    if is_sheet:
        header = header + [""] * (max(map(len, body), default=0) - len(header))
    keys = [name or f"Unnamed: {column}" for column, name in enumerate(header)]
    asides = {}
    for column, name in enumerate(header):
        while not name and keys[column] in header:
            keys[column] += "_"
        is_note = column > 1 and not header[column - 1] and not columns.counts(column)
        if not name or is_note:
            asides[keys[column]] = name
    rows: list[dict[str, Any]] = []
    not_data = {}
    for index, row in enumerate(grid[at + 1 :]):
        if not row:
            continue
        if any(body[index][len(keys) :]):
            raise InputError(
                f"record {len(rows)} has {len(row)} cells but the header {header} has {len(keys)}; "
                "a text that holds the separator needs quotation marks"
            )
        if index in kinds:
            not_data[len(rows)] = kinds[index]
        rows.append(dict.fromkeys(keys) | dict(zip(keys, row, strict=False)))
    title_rows = sum(map(any, texts[:at]))
    return Contents(rows, asides, not_data, title_rows, True, is_sheet or title_rows > 0)
