"""Any supported source as a list of records."""

import os
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from ameicl.data import frames, limits, text_files, workbook
from ameicl.data.cells import cell_text, fold
from ameicl.data.grid import Contents, is_error
from ameicl.errors import InputError, first_line

_MOST_NESTING = 8
SUFFIXES = (*text_files.SUFFIXES, ".parquet", *workbook.SUFFIXES)

Source = Any  # a path, a dataset id, a DataFrame, a datasets.Dataset or a list of dicts


@dataclass(frozen=True, eq=False)
class Table:
    name: str
    records: list[dict[str, Any]]  # nested objects are flattened to names such as `question.stem`
    skipped: dict[str, int] = field(default_factory=dict)  # rows that are not data, by kind
    contents: Contents | None = None  # all that the source holds, unchanged
    path: Path | None = None

    @cached_property
    def row_numbers(self) -> Sequence[int]:
        """Each record's 0-based place under the header, where skipped rows count too."""
        if self.contents is None or not self.contents.not_data:
            return range(len(self.records))
        return [n for n in range(len(self.contents.rows)) if n not in self.contents.not_data]

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for record in self.records for name in record))

    def find(self, *names: str) -> str | None:
        """The first of these columns that exists, in any letter case."""
        folded = {fold(column): column for column in reversed(self.columns)}
        found = (name if name in self.columns else folded.get(fold(name)) for name in names)
        return next(filter(None, found), None)

    def need(self, name: str) -> str:
        if column := self.find(name):
            return column
        raise InputError(f"{self.name} has no column {name!r}; it has {self.listing}")

    @property
    def listing(self) -> str:
        return ", ".join(repr(column[:40]) for column in self.columns[:30])

    def texts(self, column: str) -> list[str]:
        return [cell_text(record.get(column)) for record in self.records]


def read_table(
    source: Source, role: str, encoding: str | None = None, expected: Collection[str | None] = ()
) -> Table:
    """`role` names a source that has no name in messages. `expected` columns help find a header."""
    if isinstance(source, Table):
        return source
    is_path = isinstance(source, str | os.PathLike)
    name, path = os.fspath(source) if is_path else f"the {role} data", None
    try:
        if is_path:
            contents, path = _from_name(name, role, encoding, list(filter(None, expected)))
        else:
            contents = frames.from_object(source)
        limits.check_shape(len(contents.rows))
        records = _records(contents)
    except RecursionError:
        raise InputError(f"cannot read {name}: it is nested too deeply") from None
    # A damaged workbook fails as a zip archive, or as XML with a SyntaxError.
    except (OSError, ValueError, KeyError, SyntaxError, zipfile.BadZipFile, zlib.error) as error:
        reason = (
            error.strerror if isinstance(error, OSError) and error.strerror else first_line(error)
        )
        raise InputError(f"cannot read {name}: {reason}") from error
    if not records:
        raise InputError(f"{name} has no rows")
    skipped = Counter(title=contents.title_rows) + Counter(filter(None, contents.not_data.values()))
    return Table(name, records, dict(skipped), contents, path)


def _records(contents: Contents) -> list[dict[str, Any]]:
    rows = ((n, row) for n, row in enumerate(contents.rows) if n not in contents.not_data)
    asides = contents.asides
    if contents.from_grid:
        return [
            {
                key: None if is_error(cell) else cell
                for key, cell in row.items()
                if key not in asides
            }
            for _, row in rows
        ]
    records = [flatten(row, number) for number, row in rows]
    return [{k: v for k, v in r.items() if k not in asides} for r in records] if asides else records


def flatten(row: Any, number: int, depth: int = 0) -> dict[str, Any]:
    if not isinstance(row, Mapping):
        raise InputError(f"record {number} is {type(row).__name__}, not an object with fields")
    cells: list[tuple[str, Any]] = []
    for key, cell in row.items():
        if isinstance(cell, dict) and cell and depth < _MOST_NESTING:
            cells += [(f"{key}.{k}", v) for k, v in flatten(cell, number, depth + 1).items()]
        else:  # arrays and tensors become lists and numbers
            cells.append((str(key), cell.tolist() if hasattr(cell, "tolist") else cell))
    if len(flat := dict(cells)) < len(cells):
        name = Counter(name for name, _ in cells).most_common(1)[0][0]
        raise InputError(f"record {number} has two fields named {name!r}; rename one")
    return flat


def _from_name(
    name: str, role: str, encoding: str | None, expected: Collection[str]
) -> tuple[Contents, Path | None]:
    path, sheet = Path(name).expanduser(), None
    if not path.exists() and "#" in name:
        file, _, sheet = name.rpartition("#")
        path = Path(file).expanduser()
    suffix = path.suffix.lower()
    is_dataset = path.is_dir() or (frames.DATASET_ID.fullmatch(name) and not path.exists())
    if is_dataset and suffix not in SUFFIXES:
        return frames.from_dataset_id(name, role), None
    limits.check(path.stat().st_size, limits.MOST_BYTES, "bytes")
    if suffix == ".parquet":
        return frames.from_parquet(path), path
    if suffix in workbook.SUFFIXES:
        return workbook.read(path, sheet, expected), path
    if suffix not in text_files.SUFFIXES:
        raise InputError(f"it must be a file ending in one of {' '.join(SUFFIXES)}")
    return text_files.read(path, encoding, expected), path
