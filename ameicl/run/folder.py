"""A run folder: one process at a time, one experiment, and nothing overwritten."""

import operator
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ameicl.data.files import write_text
from ameicl.engine.fingerprint import same_revision
from ameicl.errors import InputError
from ameicl.run.store import Store

STORE = "scores.sqlite"
RESULTS = ("values.csv", "prompt.txt", "result.json")
_DERIVED = ("report.html", "evaluations.jsonl")


def _set_aside(folder: Path, names: tuple[str, ...]) -> None:
    """Move files to `earlier/N`."""
    if present := [folder / name for name in names if (folder / name).exists()]:
        number = 1
        while (target := folder / "earlier" / str(number)).exists():
            number += 1
        target.mkdir(parents=True)
        for path in present:
            path.rename(target / path.name)


@contextmanager
def opened(folder: Path | None, restart: bool = False) -> Iterator[Store]:
    """Lock the folder and open its store. `restart` sets an earlier run aside first."""
    if folder is None:
        yield Store(None)
        return
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another process is working in {folder}") from None
    with lock:
        if restart:
            _set_aside(folder, (*RESULTS, *_DERIVED, STORE, f"{STORE}-journal"))
        if not (folder / STORE).exists() and any((folder / name).exists() for name in RESULTS):
            raise InputError(
                f"{folder} holds other results; choose another --out, or pass --restart"
            )
        store = Store(folder / STORE)
        try:
            yield store
        finally:
            store.close()


def claim(store: Store, name: str, identity: Mapping[str, Any], advice: str = "") -> None:
    """Record what the scores depend on, or refuse if the folder's scores depend on other things."""
    earlier = store.load(name)
    if earlier and not store.is_empty():
        for key in identity:
            same = same_revision if key == "revision" else operator.eq
            if not same(earlier.get(key), identity[key]):
                shown = (
                    ""
                    if key in ("pool", "dev set")
                    else f" ({earlier.get(key)!r}, not {identity[key]!r})"
                )
                raise InputError(
                    f"the folder holds a run with another {key}{shown}; {advice}choose another "
                    "--out, or pass --restart"
                )
    elif earlier != identity:
        store.save(**{name: dict(identity)})


def write_results(folder: Path, files: Mapping[str, str]) -> None:
    """Write the result files, keeping earlier ones that say something else."""

    def differs(name: str) -> bool:
        return (folder / name).exists() and (folder / name).read_bytes() != files[name].encode()

    if any(map(differs, files)):
        _set_aside(folder, (*RESULTS, *_DERIVED))
    for name, text in files.items():
        write_text(folder / name, text)
