"""Scores on disk, written as they arrive, so that an interrupted run loses one batch at most."""

import json
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ameicl.errors import AmeiclError, InputError

FORMAT = 1

_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS scores (
    key BLOB PRIMARY KEY, logits BLOB NOT NULL, tokens REAL, cached REAL, seconds REAL
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS state (name TEXT PRIMARY KEY, json TEXT NOT NULL);
PRAGMA user_version = {FORMAT};
"""


class Scored(NamedTuple):
    """One prompt on its queries, with its share of what the batch cost."""

    data: bytes  # float32 numbers, or generated answers as JSON
    tokens: float
    cached: float
    seconds: float


class Store:
    """An SQLite file, or memory if `path` is None. Reading neither creates nor changes the file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._db: sqlite3.Connection | None = None
        self._version = 0

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        try:
            if self._db is None:
                self._db = sqlite3.connect(self._path or ":memory:")
                self._db.execute("PRAGMA secure_delete = ON")  # replaced text leaves no trace
                self._version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if self._version > FORMAT:
                raise InputError(f"{self._path} has format {self._version}; upgrade ameicl")
            yield self._db
        except sqlite3.Error as error:
            raise AmeiclError(
                f"cannot use {self._path}: {error}. Scores stored so far are kept, and the same "
                "command resumes"
            ) from error

    def _read(self, query: str, *parameters: Any) -> Any:
        if self._db is None and not (self._path and self._path.exists()):
            return None
        with self._connected() as db:
            return db.execute(query, parameters).fetchone() if self._version else None

    def _write(self, statement: str, rows: list[tuple[Any, ...]]) -> None:
        """All of the rows, or none of them."""
        with self._connected() as db, db:
            if self._version < FORMAT:
                db.executescript(_SCHEMA)
                self._version = FORMAT
            db.executemany(statement, rows)

    def get(self, key: bytes) -> Scored | None:
        row = self._read("SELECT * FROM scores WHERE key = ?", key)
        return row and Scored(*row[1:])

    def put(self, batch: Mapping[bytes, Scored]) -> None:
        rows = [(key, *scored) for key, scored in batch.items()]
        self._write("INSERT OR REPLACE INTO scores VALUES (?, ?, ?, ?, ?)", rows)

    def load(self, name: str) -> Any:
        row = self._read("SELECT json FROM state WHERE name = ?", name)
        return row and json.loads(row[0])

    def save(self, **state: Any) -> None:
        rows = [(name, json.dumps(value)) for name, value in state.items()]
        self._write("INSERT OR REPLACE INTO state VALUES (?, ?)", rows)

    def compact(self) -> None:
        """Rewrite the file, which drops text that an earlier release left in its free pages."""
        with self._connected() as db:
            db.execute("VACUUM")

    def is_empty(self) -> bool:
        return self._read("SELECT 1 FROM scores LIMIT 1") is None

    def close(self) -> None:
        """The next use opens the file again."""
        if self._db is not None:
            self._db.close()
            self._db = None
