"""A run folder: one process at a time, one experiment, and nothing overwritten."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ameicl.data.files import write_bytes
from ameicl.errors import AmeiclError, InputError
from ameicl.scoring.store import Store

STORE = "scores.sqlite"
RESULTS = ("values.csv", "prompt.txt", "result.json")
CALLS = "calls.parquet"
PREDICTIONS = {"test": "test_predictions.csv", "held-out": "held_out_predictions.csv"}
PROGRAMS = {"readout": "readout.npz", "neighbours": "neighbours.npz"}
_DERIVED = (CALLS, *PREDICTIONS.values(), *PROGRAMS.values(), "report.html", "evaluations.jsonl")

# What stored scores depend on, in groups: the pool, the settings, the budget and the model.
Identity = Mapping[str, Mapping[str, Any]]


def set_aside(folder: Path, names: tuple[str, ...]) -> None:
    """Move files to `earlier/N`."""
    if present := [folder / name for name in names if (folder / name).exists()]:
        number = 1
        while (target := folder / "earlier" / str(number)).exists():
            number += 1
        target.mkdir(parents=True)
        for path in present:
            path.rename(target / path.name)


class Folder:
    """Nothing is written before `begin`, so a command that is refused changes nothing."""

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.store = Store(path and path / STORE)

    def _has(self, *names: str) -> bool:
        return self.path is not None and any((self.path / name).exists() for name in names)

    def check(self, identity: Identity) -> None:
        """Refuse if the folder's scores depend on other things."""
        if self._has(*RESULTS) and not self._has(STORE):
            raise InputError(
                f"{self.path} holds other results; choose another --out, or pass --restart"
            )
        for group, now in {} if self.store.is_empty() else identity.items():
            stored = self.store.load(group) or now
            for key in (key for key in now if stored.get(key) != now[key]):
                shown = (
                    ""
                    if key in ("pool", "dev set")
                    else f" ({stored.get(key)!r}, not {now[key]!r})"
                )
                advice = "pass --update to build on it, " if key == "pool" else ""
                raise InputError(
                    f"the folder holds a run with another {key}{shown}; {advice}choose another "
                    "--out, or pass --restart"
                )

    def restart(self, identity: Identity) -> None:
        """Set the folder's run aside, unless it is this very run and was interrupted."""
        with suppress(AmeiclError):
            self.check(identity)
            if not self._has(*RESULTS) and not self.store.load("earlier"):
                return
        self.store.close()
        if self.path is not None:
            set_aside(self.path, (*RESULTS, *_DERIVED, STORE, f"{STORE}-journal"))

    def begin(self, state: Mapping[str, Any]) -> None:
        """Record the run's identity, and whatever else it needs to resume."""
        if changed := {name: new for name, new in state.items() if self.store.load(name) != new}:
            self.store.save(**changed)


@contextmanager
def opened(path: Path | None) -> Iterator[Folder]:
    """Lock the folder. One that was made for a command that is then refused is removed again."""
    if path is None:
        yield Folder(None)
        return
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, not a folder")
    made = [each for each in (path, *path.parents) if not each.exists()]
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another process is working in {path}") from None
    folder = Folder(path)
    try:
        with lock, closing(folder.store):
            yield folder
    finally:
        if not (path / STORE).exists():
            with suppress(OSError):
                (path / ".lock").unlink(missing_ok=True)
                for each in made:
                    each.rmdir()


def write_results(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write the result files in order, keeping earlier ones that say something else."""
    present = [name for name in files if (folder / name).exists()]
    if any((folder / name).read_bytes() != files[name] for name in present):
        set_aside(folder, (*reversed(RESULTS), *_DERIVED))
    for name in (name for name in files if not (folder / name).exists()):
        write_bytes(folder / name, files[name])
