"""Text files: CSV and its relatives, one text a line, fastText lines and JSON."""

import codecs
import csv
import json
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ameicl.data import grid, limits
from ameicl.data.cells import unguard
from ameicl.data.grid import Contents, Grid
from ameicl.errors import InputError

SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".json", ".jsonl", ".ndjson")
_SEPARATORS = ",\t;|"
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
# Other code pages use the bytes of Windows-1252's remaining characters for their own letters.
_DOUBTFUL = re.compile(r"[^\0-\x7f\xa0\u2013\u2014\u2018\u2019“”„«»…•·€£°§©®ßäöüÄÖÜáéíóúÉç]")


def read(path: Path, encoding: str | None, expected: Collection[str]) -> Contents:
    suffix = path.suffix.lower()
    limits.check_lines(path, quoted="json" not in suffix)
    text = decode(path.read_bytes(), encoding)
    if text.startswith("```") and text.rstrip().endswith("\n```"):  # pasted from Markdown
        text = text.partition("\n")[2].rstrip().removesuffix("```")
    if "json" in suffix:
        try:
            return _json(text)
        except json.JSONDecodeError as error:
            raise InputError(f"it is not valid JSON: {error}") from None
    if suffix == ".txt" and not _is_table(text, expected):
        return _plain_lines(text, expected)
    rows = _delimited(text, suffix)
    if rows and "prediction" in rows[0]:  # `predict` wrote it, and guarded its cells
        rows = [list(map(unguard, row)) for row in rows]
    return grid.contents(rows, expected, is_sheet=False)


def decode(data: bytes, encoding: str | None) -> str:
    """A file in Unicode is read as such even with `encoding`, which may be meant for another."""
    from charset_normalizer import from_bytes

    try:
        named = codecs.lookup(encoding or "cp1252").name.removesuffix("-sig")
    except LookupError:
        raise InputError(f"--encoding {encoding} is unknown; try a name such as cp1252") from None
    passes_for_utf_8 = named.startswith(("utf-16-", "utf-32-", "iso2022"))
    allowed = [named] if passes_for_utf_8 else ["utf_8", "utf_16", "utf_32", named]
    # With so small a sample nothing is guessed from the words: the first that decodes wins.
    best = from_bytes(
        data, 1, 1, threshold=1, cp_isolation=allowed, preemptive_behaviour=False
    ).best()
    text = str(best or "").removeprefix("\ufeff")
    assumed = best is not None and best.encoding == "cp1252" and not encoding
    if best is None or (assumed and _DOUBTFUL.search(text)) or "\0" in text[:4]:
        raise InputError(
            f"it is not {encoding or 'UTF-8'} text; save it as UTF-8, or name its encoding: "
            "--encoding cp1252 (Western Europe), cp1250 (Central Europe), cp1251 (Cyrillic), ..."
        )
    return text


def _lines(text: str) -> Iterator[str]:
    return (line[0] for line in _LINE.finditer(text))


def _parse(text: str, separator: str, **dialect: Any) -> Iterator[list[str]]:
    reader = csv.reader(_lines(text), delimiter=separator, **dialect)
    start, after_gap = 1, False
    try:
        for row in limits.bounded(reader, header=True):
            is_gap = not row or (len(row) == 1 and row[0].isspace())
            if not (is_gap and after_gap):
                yield [] if is_gap else row
            start, after_gap = reader.line_num + 1, is_gap
    except csv.Error as error:
        raise InputError(
            f"the record on line {start} has a stray quotation mark ({error})"
        ) from None


def _sample(text: str, separator: str) -> Grid:
    csv.field_size_limit(max(csv.field_size_limit(), limits.MOST_LINE))
    reader = csv.reader(
        _lines(text[: limits.MOST_LINE]), delimiter=separator, skipinitialspace=True
    )
    return list(islice(filter(None, reader), grid.SAMPLE_ROWS))


def _evenness(rows: Grid) -> float:
    """The share of the rows that are cut into the same two or more cells."""
    width, count = Counter(map(len, rows)).most_common(1)[0] if rows else (0, 0)
    if width < 2:
        return 0.0
    # In a file of one column, every text may hold a comma while its header does not.
    return count / len(rows) - 0.4 * (len(rows[0]) == 1 and " " not in rows[0][0].strip())


def _names(row: list[str], expected: Collection[str] = ()) -> int:
    return sum(grid.is_name(cell, expected) for cell in row[:100]) if len(row) > 1 else 0


def _separator(text: str, usual: str) -> str:
    samples = {each: _sample(text, each) for each in dict.fromkeys(usual + _SEPARATORS)}
    evenness = {each: _evenness(rows) for each, rows in samples.items()}
    # A header of known names settles it, even if most rows leave out their last cells.
    best = max(samples, key=lambda each: (_names((samples[each] or [[]])[0]) > 1, evenness[each]))
    return best if evenness[best] > 0.4 or _names((samples[best] or [[]])[0]) > 1 else usual


def _delimited(text: str, suffix: str) -> Grid:
    if declared := re.match(r'"?sep=(.)"?\r?\n', text):
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = _separator(text, "\t" if suffix == ".tsv" else ",")
    if separator != "\t":
        mark = re.escape(separator)
        padded = bool(re.search(rf'[{mark}\n] +"(?!["{mark}\r\n])', text))
        try:
            return list(_parse(text, separator, strict=True, skipinitialspace=padded))
        except InputError:
            # Spaces between a closing quotation mark and the separator are harmless.
            tidy = re.sub(rf'" +(?=[{mark}\r\n]|$)', '"', text)
            return list(_parse(tidy, separator, strict=True, skipinitialspace=True))
    # Spreadsheets quote cells in tab-separated files; most programs leave quotation marks as text.
    literal = list(_parse(text, separator, quoting=csv.QUOTE_NONE))
    try:
        quoted = list(_parse(text, separator, strict=True))
    except InputError:
        return literal
    swallowed_lines = len(quoted) < len(literal) and len({len(r) for r in literal if r}) == 1
    return literal if swallowed_lines else quoted


def _is_table(text: str, expected: Collection[str]) -> bool:
    """Whether a `.txt` file has columns, rather than one text a line."""
    if _FASTTEXT_LABEL.match(text):
        return False
    separator = _separator(text, "\t")
    rows = _sample(text, separator)
    if text.startswith("sep=") or any(_names(r, expected) > 1 for r in rows[: limits.MOST_ABOVE]):
        return True
    if separator == "\t":
        return _evenness(rows) > 0.5
    # In a sentence, a space follows the comma.
    return (
        len(rows) > 2
        and _evenness(rows) > 0.9
        and f"{separator} " not in next(_lines(text.lstrip()))
    )


def _plain_lines(text: str, expected: Collection[str]) -> Contents:
    lines = limits.bounded([line.rstrip("\r\n")] for line in _lines(text.rstrip("\r\n")))
    texts = [line for (line,) in lines]
    if texts and _FASTTEXT_LABEL.search(texts[0]):
        rows = []
        for line in texts:
            labels = _FASTTEXT_LABEL.findall(line)
            label = labels if len(labels) > 1 else "".join(labels)
            rows.append({"text": _FASTTEXT_LABEL.sub("", line).strip(), "label": label})
        return Contents(rows)
    has_header = (
        texts and grid.is_name(texts[0], ["text", *expected]) and " " not in texts[0].strip()
    )
    column = texts.pop(0).strip() if has_header else "text"
    return Contents([{column: line} for line in texts])


def _values(text: str, decoder: json.JSONDecoder) -> Iterator[Any]:
    gap, at = re.compile(r"[\s\ufeff]*"), 0
    while (space := gap.match(text, at)) and space.end() < len(text):
        value, at = decoder.raw_decode(text, space.end())
        yield value


def _check_json(text: str) -> None:
    """Parse once and keep no object, to refuse too many rows before they fill the memory."""
    objects = 0

    def counted(fields: dict[str, Any]) -> None:
        nonlocal objects
        objects += 1
        if objects > limits.MOST_OBJECTS:
            limits.check(objects, limits.MOST_OBJECTS, "JSON objects")
        for value in fields.values():
            if type(value) is list:
                limits.check_shape(len(value))

    for number, value in enumerate(_values(text, json.JSONDecoder(object_hook=counted)), 1):
        limits.check_shape(len(value) if isinstance(value, list) else number)


def _json(text: str) -> Contents:
    """One value after another, on one line each or not: records, or one list of them."""
    if text.count("{") > limits.MOST_ROWS:
        _check_json(text)
    values = list(_values(text, json.JSONDecoder()))
    if len(values) != 1:
        return Contents(values)
    whole = values[0]
    if not isinstance(whole, dict):
        return Contents(whole if isinstance(whole, list) else values)
    if any(isinstance(cell, str) and grid.is_name(key, ()) for key, cell in whole.items()) and (
        "\n" not in text.strip() and not {"data", "rows", "records", "examples"} & set(whole)
    ):
        return Contents(values)  # a file of one record, which may hold lists of its own
    lists = [v for v in whole.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(lists) > 1:
        raise InputError(f"it holds several lists ({', '.join(whole)}); save one to a file")
    if lists:
        return Contents(lists[0], surrounded=len(whole) > 1)
    if whole and all(isinstance(v, dict | list) for v in whole.values()):  # one entry a column
        columns = [list(v.values()) if isinstance(v, dict) else v for v in whole.values()]
        limits.check_shape(len(columns[0]))
        rows = [dict(zip(whole, row, strict=True)) for row in zip(*columns, strict=True)]
        return Contents(rows, surrounded=True)
    return Contents(values)
