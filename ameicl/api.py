"""`value` and its `Result`."""

import os
from dataclasses import fields
from pathlib import Path
from typing import Any

from ameicl.data.table import Source
from ameicl.engine.base import Engine
from ameicl.engine.factory import EngineSpec
from ameicl.errors import InputError
from ameicl.reporting.page import notebook_view
from ameicl.reporting.summary import summary
from ameicl.run.result import Run
from ameicl.run.settings import Settings


class Result(Run):
    """A run that shows itself in a terminal or a notebook."""

    def __repr__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        return notebook_view(self)


def value(
    pool: Source,
    dev: Source | None = None,
    test: Source | None = None,
    *,
    engine: Engine | EngineSpec | str = "auto",
    out: str | os.PathLike[str] | None = None,
    update: bool = False,
    restart: bool = False,
    progress: bool = True,
    **options: Any,
) -> Result:
    """Value each example of `pool` as a demonstration, and choose the best prompt.

    `pool`, `dev` and `test` are paths, dataset ids, DataFrames, datasets or lists of dicts. Pass
    an engine from `load_engine`, or a `model` with any other arguments of `load_engine`. With
    `out`, scores are stored as they arrive and the same call resumes; `update` builds on them after
    the pool has changed, and `restart` sets them aside. Other `options` are fields of `Settings`.
    """
    from ameicl.run.pipeline import run_valuation  # `Result.load` needs no scikit-learn

    loading = {f.name: options.pop(f.name) for f in fields(EngineSpec) if f.name in options}
    if unknown := options.keys() - {f.name for f in fields(Settings)}:
        raise InputError(f"value has no option {min(unknown)!r}")
    if isinstance(engine, str):
        engine = EngineSpec(engine=engine, **loading)
    elif given := [name for name, each in loading.items() if each not in (None, "auto")]:
        raise InputError(f"pass either a loaded engine, or the {given[0]} of one to load")
    path = None if out is None else Path(out)
    settings = Settings(**options)
    run = run_valuation((pool, dev, test), engine, settings, path, update, restart, progress)
    return Result(run.record, run.prompt, run.rows, run.path, run.files)
