"""Load a model for a finished run, and fit the run's program to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ameicl.engine.base import Engine
from ameicl.engine.factory import EngineSpec, has_revision
from ameicl.errors import InputError
from ameicl.programs.layout import Layout
from ameicl.programs.program import Program, Restricted
from ameicl.run.result import Run
from ameicl.scoring.metrics import Metric
from ameicl.scoring.scorer import ProgramScorer
from ameicl.scoring.store import Store


def spec_of(run: Run, **changes: Any) -> EngineSpec:
    """The run's own model, revision and dtype, wherever `changes` do not say otherwise."""
    model = run.record.model
    changes = {name: value for name, value in changes.items() if value not in (None, "auto")}
    own: dict[str, Any] = {"model": model.name, "revision": model.revision, "dtype": model.dtype}
    if changes.get("model", own["model"]) != own["model"]:
        own = {}
    if own.get("dtype") == "server":
        del own["dtype"]
    return EngineSpec(**own | changes)


@contextmanager
def reopened(
    run: Run, engine: Engine | EngineSpec | None, metric: str | Metric | None = None
) -> Iterator[tuple[ProgramScorer, Program]]:
    """On another model, the program loses what was fitted to the run's own."""
    with (engine or spec_of(run)).opened() as loaded:
        model, program = run.record.model, run.program
        same_model = loaded.info.model == model.name
        if same_model and not has_revision(loaded.info, model.revision):
            raise InputError(f"{model.name} has changed since this run was made")
        chat = program.layout.chat and (same_model or loaded.reads_chat)
        chat = chat or not loaded.reads_plain_text
        layout = Layout.for_engine(run.task, loaded, chat, program.layout.words)
        rule = Restricted() if run.task.labels and not same_model else program.rule
        yield ProgramScorer(loaded, Store(None), metric), replace(program, layout=layout, rule=rule)
