"""Scores on disk, written as they arrive, so that an interrupted run loses one batch at most."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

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

    logits: np.ndarray  # float32, flat; the direction follows the logits if it was asked for
    tokens: float
    cached: float
    seconds: float


class Store:
    """An SQLite file, or memory if `path` is None."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        with self._errors():
            self._db = sqlite3.connect(path or ":memory:")
            version = self._db.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT:
                raise InputError(f"{path} has format {version}; upgrade ameicl to open it")
            if version < FORMAT:
                self._db.executescript(_SCHEMA)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise AmeiclError(
                f"cannot use {self._path}: {error}. Scores stored so far are kept, and the same "
                "command resumes"
            ) from error

    def get(self, key: bytes) -> Scored | None:
        with self._errors():
            row = self._db.execute("SELECT * FROM scores WHERE key = ?", (key,)).fetchone()
        return row and Scored(np.frombuffer(row[1], "<f4"), *row[2:])

    def put(self, keys: Sequence[bytes], batch: Sequence[Scored]) -> None:
        """All of the batch, or none of it."""
        rows = (
            (k, s.logits.astype("<f4").tobytes(), *s[1:]) for k, s in zip(keys, batch, strict=True)
        )
        with self._errors(), self._db:
            self._db.executemany("INSERT OR REPLACE INTO scores VALUES (?, ?, ?, ?, ?)", rows)

    def load(self, name: str) -> Any:
        with self._errors():
            row = self._db.execute("SELECT json FROM state WHERE name = ?", (name,)).fetchone()
        return row and json.loads(row[0])

    def save(self, **state: Any) -> None:
        rows = [(name, json.dumps(value)) for name, value in state.items()]
        with self._errors(), self._db:
            self._db.executemany("INSERT OR REPLACE INTO state VALUES (?, ?)", rows)

    def is_empty(self) -> bool:
        with self._errors():
            return self._db.execute("SELECT 1 FROM scores LIMIT 1").fetchone() is None

    def close(self) -> None:
        self._db.close()
