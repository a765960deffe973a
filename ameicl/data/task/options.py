"""The options of multiple-choice rows."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from string import ascii_uppercase
from typing import Any, NamedTuple

from ameicl.data.table import Table, cell_text, fold
from ameicl.data.task.literals import parsed
from ameicl.errors import InputError

_LIST_NAMES = ("options", "choices", "choices.text", "question.choices", "endings")
_OPTION_COLUMN = re.compile(r"((?:option|choice|ending|answer|sol|op)s?[ .]?|)([a-z]|\d\d?)")
_MARKER = re.compile(r"[(\[]?([A-Za-z]|\d\d?)(?:[)\]]\s*|[.:]\s+)(.+)", re.S)
_SAMPLE_ROWS = 200


class Options(NamedTuple):
    texts: Sequence[str] = ()
    names: Sequence[str] = ()  # the file's own for each option, if it has any


@dataclass(frozen=True, eq=False)
class OptionColumns:
    columns: list[str]
    rows: list[Options]
    listed: bool  # the cells are lists; anything else may be ordinary columns after all
    typed: bool = False  # the source, like JSON, tells strings from numbers


def find_options(table: Table) -> OptionColumns | None:
    if column := table.find(*_LIST_NAMES):
        cells = [parsed(record.get(column)) for record in table.records]
        listed = any(isinstance(cell, list | dict) and cell for cell in cells)
        names = (parsed(record.get("choices.label")) for record in table.records)
        rows = []
        for row, (cell, own) in enumerate(zip(cells, names, strict=True)):
            try:
                rows.append(_from_cell(cell, own, listed))
            except ValueError as error:
                raise InputError(f"{table.name}, row {row}: {column!r} {error}") from None
        if any(len(options.texts) > 1 for options in rows):
            typed = any(isinstance(record.get(column), list) for record in table.records)
            return OptionColumns([column], _without_markers(rows), listed, typed)
    if not (columns := _option_columns(table)):
        return None
    rows = []
    for texts in zip(*map(table.texts, columns.values()), strict=True):
        given = {name: t.strip() for name, t in zip(columns, texts, strict=True) if t.strip()}
        rows.append(Options(tuple(given.values()), tuple(given)))
    return OptionColumns(list(columns.values()), _without_markers(rows), listed=False)


def unnamed_options(table: Table, answers: Sequence[str]) -> str | None:
    """A column of equally long lists that the answers seem to choose from."""
    given = ((r, answer) for r, answer in zip(table.records, answers, strict=True) if answer)
    sample, distinct = list(islice(given, _SAMPLE_ROWS)), set(answers) - {""}
    for column in table.columns if sample else ():
        cells = [parsed(record.get(column)) for record, _ in sample]
        sizes = {len(cell) if isinstance(cell, list) else 0 for cell in cells}
        if len(sizes) > 1 or max(sizes) < 2:
            continue
        by_position = sizes == {len(distinct)} and all(len(answer) == 1 for answer in distinct)
        by_text = all(a in map(cell_text, c) for c, (_, a) in zip(cells, sample, strict=True))
        if (by_position or by_text) and len(set(map(str, cells))) > 1:
            return column
    return None


def split_marker(text: str) -> tuple[str, str]:
    """`(A) lamp` as `A` and `lamp`."""
    match = _MARKER.fullmatch(text)
    return (match[1].upper(), match[2]) if match else ("", text)


def _from_cell(cell: Any, names: Any, listed: bool) -> Options:
    if isinstance(cell, dict):
        cell = cell if "text" in cell else {"label": list(cell), "text": list(cell.values())}
        names, cell = cell.get("label"), cell["text"]
    if not isinstance(cell, list):
        text = cell_text(cell).strip()
        if text and listed:
            raise ValueError(f"is not a list of options: {text[:60]!r}")
        separator = next((each for each in "\n|;" if each in text), ",")
        cell = [part for part in text.split(separator) if part.strip()]
    if cell and isinstance(cell[0], dict):
        if not all(isinstance(option, dict) and "text" in option for option in cell):
            raise ValueError("has an option without a 'text'")
        names, cell = [o.get("label", o.get("id")) for o in cell], [o["text"] for o in cell]
    names = tuple(map(cell_text, names)) if isinstance(names, list) else ()
    if names and len(names) != len(cell):
        raise ValueError(f"has {len(cell)} options and {len(names)} names for them")
    return Options(tuple([cell_text(each).strip() for each in cell]), names if all(names) else ())


def _option_columns(table: Table) -> dict[str, str]:
    """Columns such as `A`, `B`, `C` or `option1`, `option2`, by their letter or number."""
    families: dict[str, dict[str, str]] = defaultdict(dict)
    for column in table.columns:
        if match := _OPTION_COLUMN.fullmatch(fold(column)):
            families[match[1]].setdefault(match[2].upper(), column)
    numbers = [str(number) for number in range(100)]
    for prefix, family in sorted(families.items(), reverse=True):
        for names in (ascii_uppercase, numbers, numbers[1:]) if prefix else (ascii_uppercase,):
            if names[0] in family and names[1] in family:
                return {name: family[name] for name in names if name in family}
    return {}


def _without_markers(rows: list[Options]) -> list[Options]:
    """Drop the options' own lettering. In a few rows only, `A. Smith` is somebody's name."""

    def stripped(options: Options) -> Options:
        if len(options.texts) < 2 or not _MARKER.match(options.texts[0]):
            return options
        markers, texts = zip(*map(split_marker, options.texts), strict=True)
        count = len(markers)
        if markers in (tuple(ascii_uppercase[:count]), tuple(map(str, range(1, count + 1)))):
            return Options(texts, options.names or markers)
        return options

    bare = list(map(stripped, rows))
    marked = sum(new is not old for new, old in zip(bare, rows, strict=True))
    return bare if 2 * marked > sum(bool(options.texts) for options in rows) else rows
