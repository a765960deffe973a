"""Run methods on one task and model, and record their accuracy and cost."""

import hashlib
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ameicl.bench.measure import environment
from ameicl.bench.quality.arena import Arena, Prompt, Protocol, Selection
from ameicl.bench.quality.datasets import sampled
from ameicl.bench.quality.methods import Method, find, search
from ameicl.data.task import Example
from ameicl.engine.base import Engine
from ameicl.run.evaluate import spread
from ameicl.run.inputs import Inputs
from ameicl.run.pipeline import fit_pool
from ameicl.run.settings import Settings
from ameicl.scoring.store import Store

log = logging.getLogger("ameicl")

_SPREAD = ("mean", "std", "worst")
_AVERAGED = (
    *("tokens", "calls", "seconds", "device_seconds", "single"),
    *(prefix + name for prefix in ("", "ordered_") for name in _SPREAD),
)
_OF_ONE_RUN = (
    *("single_rows", "stable_set_rows"),
    *(prefix + name for prefix in ("", "ordered_") for name in ("accuracies", "prompt_rows")),
)


@contextmanager
def cached_scores(folder: Path, engine: Engine) -> Iterator[Store]:
    """One store for each model, revision and dtype, so that their scores never mix."""
    info = engine.info
    digest = hashlib.sha256(repr((info.model, info.revision, info.dtype)).encode()).hexdigest()
    folder.mkdir(parents=True, exist_ok=True)
    with closing(Store(folder / f"{digest[:16]}.sqlite")) as store:
        yield store


def open_arena(
    inputs: Inputs, engine: Engine, store: Store, settings: Settings, protocol: Protocol
) -> Arena:
    return Arena(fit_pool(inputs, engine, store, settings), inputs.test or [], settings, protocol)


def _rows(prompt: Prompt | None) -> list[int] | None:
    return None if prompt is None else [example.row for example in prompt]


def judge(
    arena: Arena, selection: Selection, test: Sequence[Example], stable_rows: int | None
) -> dict[str, Any]:
    """The stable-set protocol on up to `stable_rows` rows, and the single prompt on all."""
    some = [test[i] for i in sampled(arena.task, list(test), stable_rows)]
    found: dict[str, Any] = {}
    for prefix, drawn in (("", selection.prompts), ("ordered_", selection.ordered)):
        prompts = drawn[: arena.protocol.prompts]
        scores = [arena.accuracy(selection, prompt, some) for prompt in prompts]
        figures: dict[str, Any] = spread(scores) if scores else dict.fromkeys(_SPREAD)
        figures |= {"accuracies": scores, "prompt_rows": list(map(_rows, prompts))}
        found |= {prefix + name: figure for name, figure in figures.items()}
    single = None if selection.single is None else arena.accuracy(selection, selection.single, test)
    return found | {
        "single": single,
        "single_rows": _rows(selection.single),
        "stable_set_rows": _rows(selection.stable_set),
        "prompts": len(found["accuracies"]),
        "stable_rows": len(some),
        "test_rows": len(test),
    }


def select(arena: Arena, method: str | Method) -> tuple[Selection, dict[str, Any]]:
    """Run a method. It is charged for every score that it reads, whoever computed it first."""
    run = find(method) if isinstance(method, str) else method
    if run is search.best_of_n:  # before the clock starts
        search.adaptive_tokens(arena)
    arena.scorer.reset_usage()
    start, scoring_before = time.perf_counter(), arena.scorer.busy_seconds
    found = run(arena)
    selection = found if isinstance(found, Selection) else arena.by_scores(found)
    own = time.perf_counter() - start - (arena.scorer.busy_seconds - scoring_before)
    usage = arena.scorer.reset_usage()
    cost = {"tokens": round(usage.tokens), "calls": usage.calls, "seconds": usage.seconds + own}
    return selection, cost | {"device_seconds": usage.seconds}


def describe(arena: Arena) -> dict[str, Any]:
    problem, engine = arena.problem, arena.engine
    settings = {
        name: value
        for name, value in arena.settings.as_json().items()
        if value is not None and name != "method"
    }
    return {
        "model": engine.info.model,
        "revision": engine.info.revision,
        "engine": engine.name,
        "seed": arena.settings.seed,
        "settings": settings
        | asdict(arena.protocol)
        | {"shots": problem.shots, "pool": problem.size, "dev": problem.dev},
        **environment(),
    }


def compare(
    arena: Arena, task: str, methods: Sequence[str], stable_rows: int | None
) -> Iterator[dict[str, Any]]:
    """A record for each method. `mean`, `std` and `worst` are of the stable-set protocol."""
    for method in methods:
        log.info("%s, seed %d: %s", task, arena.settings.seed, method)
        selection, cost = select(arena, method)
        found = judge(arena, selection, arena.test, stable_rows)
        per_query = arena.scorer.reset_usage()
        found["test_tokens_per_call"] = per_query.tokens / max(per_query.calls, 1)
        yield {
            "method": method,
            "task": task,
            **cost,
            **found,
            **selection.details,
            **describe(arena),
        }


def means(runs: Sequence[dict[str, Any]], names: Sequence[str]) -> dict[str, float | None]:
    """None for a figure that any run lacks."""
    columns = {name: [run.get(name) for run in runs] for name in names}
    return {k: None if None in v else float(np.mean(np.array(v))) for k, v in columns.items()}


def averaged(records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """A record for each method: means over its repeats, and under `runs` each one's own figures,
    prompts and rows."""
    rows = []
    for method in dict.fromkeys(record["method"] for record in records):
        own = [record for record in records if record["method"] == method]
        row = {k: v for k, v in own[0].items() if k not in _OF_ONE_RUN} | means(own, _AVERAGED)
        if len(own) > 1:
            singles = [record["single"] for record in own]
            row |= {"seed": [record["seed"] for record in own], "singles": singles}
            row["single_std"] = None if row["single"] is None else float(np.std(singles))
        kept = ("seed", *_AVERAGED, *_OF_ONE_RUN)
        rows.append(row | {"runs": [{name: record[name] for name in kept} for record in own]})
    return rows
