"""Load a model for a finished run, and fit the run's program to it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from ameicl.engine.base import Engine
from ameicl.engine.endpoint_revision import EndpointRevision, endpoint_host
from ameicl.engine.factory import EngineSpec, has_revision
from ameicl.errors import InputError
from ameicl.programs.layout import Layout
from ameicl.programs.program import Program, Restricted
from ameicl.run.result import Run
from ameicl.run.spending import Labelling, metered
from ameicl.scoring.metrics import Metric
from ameicl.scoring.scorer import ProgramScorer
from ameicl.scoring.store import Store

log = logging.getLogger("ameicl")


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


def spec_for_mode(run: Run, spec: EngineSpec, mode: str) -> EngineSpec:
    """Left to itself, a machine with a GPU takes vLLM, which gives a readout no hidden states."""
    needs_states = mode == "readout" and "hf (" in run.record.engine
    return replace(spec, engine="hf") if needs_states and spec.engine == "auto" else spec


@contextmanager
def reopened(
    run: Run,
    engine: Engine | EngineSpec | None,
    metric: str | Metric | None = None,
    modes: Sequence[str] = ("prompt",),
    work: Labelling | None = None,
) -> Iterator[tuple[ProgramScorer, Program, str]]:
    """A scorer, and the first of the `modes` that the engine can run, with its program. On another
    model, a program loses what was fitted to the run's own. On a chat endpoint, the cost of the
    `work` is agreed to first."""
    model, source = run.record.model, engine or spec_of(run)
    source = spec_for_mode(run, source, modes[0]) if isinstance(source, EngineSpec) else source
    work = work or Labelling()
    job = [run.prompt, modes, work.queries, work.prompts]
    with (
        source.opened() as loaded,
        metered(loaded, work.budget, run.path, job, shared=True) as spending,
    ):
        # One name can stand for different models on two hosts, or on one and on the hub.
        same_host = endpoint_host(loaded.info.revision) == endpoint_host(model.revision)
        same_model = same_host and loaded.info.model == model.name
        for mode in modes:
            program = run.program_for(mode)
            lack = (
                "the model that it was fitted to"
                if mode == "readout" and not same_model
                else program.needs(loaded)
            )
            if lack is None:
                break
            if mode == modes[-1]:
                raise InputError(f"the mode {mode} needs {lack}")
            log.warning("The mode %s needs %s, so the next best is used.", mode, lack)
        chat = program.layout.chat and (same_model or loaded.reads_chat)
        layout = Layout.for_engine(
            run.task, loaded, chat or not loaded.reads_plain_text, program.layout.words
        )
        if isinstance(program.rule, Restricted) and not same_model and mode == "prompt":
            program = replace(program, rule=Restricted())
        scorer, program = (
            ProgramScorer(loaded, Store(None), metric),
            replace(program, layout=layout),
        )
        spending.start(lambda: work.quote(scorer, program))
        if same_model and not has_revision(loaded.info, model.revision):
            raise InputError(f"{model.name} has changed since this run was made")
        if layout.system_role and not loaded.has_system_role:  # as an endpoint's probe may find
            program = replace(program, layout=replace(layout, system_role=False))
        yield scorer, program, mode
