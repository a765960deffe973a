"""Load a model for a finished run, and fit the run's program to it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ameicl.data.task import Example
from ameicl.engine.base import Engine
from ameicl.engine.endpoint_revision import EndpointRevision
from ameicl.engine.factory import EngineSpec, has_revision
from ameicl.errors import InputError
from ameicl.programs.layout import Layout
from ameicl.programs.program import Program, Restricted
from ameicl.run.result import Run
from ameicl.run.spending import metered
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
    if endpoint := EndpointRevision.parse(own.get("revision")):
        # The URL is not used unasked: a run folder must not decide where a key and texts go.
        if "engine" not in changes:
            raise InputError(
                f"this run was made with {model.name} on a chat endpoint; pass --engine "
                f"{endpoint.url}, or name another model with --model"
            )
        del own["revision"]
    if own.get("dtype") == "server":
        del own["dtype"]
    return EngineSpec(**own | changes)


@contextmanager
def reopened(
    run: Run,
    engine: Engine | EngineSpec | None,
    metric: str | Metric | None = None,
    budget: int | None = None,
    queries: Sequence[Example] = (),
    prompts: Sequence[Sequence[Example]] = (),
) -> Iterator[tuple[ProgramScorer, Program]]:
    """On another model, the program loses what was fitted to the run's own.

    A chat endpoint is held to `budget`. Its cost is that of the `queries`, under the run's prompt
    and the other `prompts`.
    """
    with (
        (engine or spec_of(run)).opened() as loaded,
        metered(loaded, budget, run.path, [run.prompt, queries, prompts], shared=True) as spending,
    ):
        model, program = run.record.model, run.program
        spending.start_labelling(program, prompts, queries)
        same_model = loaded.info.model == model.name and (
            _endpoint(loaded.info.revision) == _endpoint(model.revision)
            or has_revision(loaded.info, model.revision)
        )
        if same_model and not has_revision(loaded.info, model.revision):
            raise InputError(f"{model.name} has changed since this run was made")
        chat = program.layout.chat and (same_model or loaded.reads_chat)
        layout = Layout.for_engine(run.task, loaded, chat or not loaded.reads_plain_text)
        rule = Restricted() if run.task.labels and not same_model else program.rule
        yield ProgramScorer(loaded, Store(None), metric), replace(program, layout=layout, rule=rule)


def _endpoint(revision: str) -> str | None:
    """One name can stand for different models at two endpoints, or at one and on the hub."""
    found = EndpointRevision.parse(revision)
    return found and found.url
