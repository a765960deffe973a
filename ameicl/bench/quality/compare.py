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
from ameicl.bench.quality.arena import Arena, Protocol, Selection
from ameicl.bench.quality.datasets import sampled
from ameicl.bench.quality.methods import METHODS
from ameicl.data.task import Example
from ameicl.engine.base import Engine
from ameicl.run.evaluate import spread
from ameicl.run.inputs import Inputs
from ameicl.run.pipeline import fit_pool
from ameicl.run.settings import Settings
from ameicl.scoring.store import Store

log = logging.getLogger("ameicl")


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


def judge(
    arena: Arena, selection: Selection, test: Sequence[Example], stable_rows: int | None
) -> dict[str, Any]:
    """The stable-set protocol on up to `stable_rows` rows, and the single prompt on all."""
    some = [test[i] for i in sampled(arena.task, list(test), stable_rows)]
    prompts = selection.prompts[: arena.protocol.prompts]
    scores = [arena.accuracy(selection, prompt, some) for prompt in prompts]
    summary = spread(scores) if scores else dict.fromkeys(("mean", "std", "worst"))
    single = None if selection.single is None else arena.accuracy(selection, selection.single, test)
    return {
        **summary,
        "single": single,
        "prompts": len(scores),
        "stable_rows": len(some),
        "test_rows": len(test),
    }


def select(arena: Arena, method: str) -> tuple[Selection, dict[str, Any]]:
    """Run a method. It is charged for every score that it reads, whoever computed it first."""
    arena.scorer.reset_usage()
    start, scoring_before = time.perf_counter(), arena.scorer.busy_seconds
    selection = METHODS[method](arena)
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


def averaged(records: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Each figure averaged over a method's repeats, with the single prompt's deviation."""
    rows = []
    for method in dict.fromkeys(record["method"] for record in records):
        own = [record for record in records if record["method"] == method]
        row = dict(own[0])
        for name in (
            "tokens",
            "calls",
            "seconds",
            "device_seconds",
            "mean",
            "std",
            "worst",
            "single",
        ):
            row[name] = (
                None if own[0][name] is None else float(np.mean([record[name] for record in own]))
            )
        if len(own) > 1:
            singles = [record["single"] for record in own]
            row |= {"seed": [record["seed"] for record in own], "singles": singles}
            row["single_std"] = None if row["single"] is None else float(np.std(singles))
        rows.append(row)
    return rows
