"""`value`: from a pool and a model to a run folder."""

import logging
import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ameicl.data.table import Source
from ameicl.engine.base import Engine
from ameicl.engine.factory import EngineSpec
from ameicl.errors import InputError
from ameicl.run import folder, history
from ameicl.run.answers import load_metric
from ameicl.run.assemble import assemble
from ameicl.run.experiment import planned_tokens, run_experiment
from ameicl.run.inputs import Inputs, fingerprint, read_inputs
from ameicl.run.result import Result
from ameicl.run.settings import Settings
from ameicl.run.store import Store
from ameicl.run.workbench import Workbench
from ameicl.valuation.budget import BudgetTooSmall
from ameicl.valuation.sampling import balanced_prompts

log = logging.getLogger("ameicl")

_TINY_LABEL_MASS = 0.01
_REFITTED = ("eps", "robust_weight")  # stored scores do not depend on these


def _workbench(
    inputs: Inputs, engine: Engine, store: Store, settings: Settings, prior: history.Prior
) -> Workbench:
    metric = None if settings.metric is None else load_metric(settings.metric)
    shots = settings.shots or prior.shots
    return Workbench(inputs.splits, engine, store, shots, settings.chat, metric, prior.retired)


def value(
    pool: Source,
    dev: Source | None = None,
    test: Source | None = None,
    *,
    engine: Engine | EngineSpec | str = "auto",
    model: str | None = None,
    dtype: str = "auto",
    out: str | os.PathLike[str] | None = None,
    update: bool = False,
    restart: bool = False,
    progress: bool = True,
    **options: Any,
) -> Result:
    """Value each example of `pool` as a demonstration, and choose the best prompt.

    `pool`, `dev` and `test` are paths, dataset ids, DataFrames, datasets or lists of dicts. Pass
    an engine from `load_engine`, or a `model`. With `out`, scores are stored as they arrive and
    the same call resumes; `update` builds on them after the pool has changed, and `restart` sets
    them aside. `options` are the fields of `Settings`.
    """
    start = time.perf_counter()
    settings = Settings(**options)
    if isinstance(engine, str):
        engine = EngineSpec(model, engine, dtype)
    elif model is not None or dtype != "auto":
        raise InputError("pass either a loaded engine, or a model and dtype to load")
    inputs = read_inputs(pool, dev, test, settings)
    path = None if out is None else Path(out)
    with folder.opened(path, restart) as store:
        earlier = _earlier_experiment(store, inputs, settings, update)
        if earlier and dev is None:
            inputs = read_inputs(pool, None, test, settings, history.dev_set(earlier))
        _claim_data(store, inputs, settings, earlier)
        with engine.opened() as loaded:
            prior = history.Prior.of(earlier, inputs.splits.candidates)
            bench = _workbench(inputs, loaded, store, settings, prior)
            model_identity = {
                key: getattr(loaded.info, key) for key in ("model", "revision", "dtype")
            }
            folder.claim(store, "model", model_identity)
            notes = _rare_label_notes(bench) + _label_mass_notes(bench)
            for note in notes:
                log.warning(note)
            try:
                experiment = run_experiment(bench, settings, prior.trials, progress)
            except BudgetTooSmall:
                store.save(budget=None)  # nothing was spent, so the folder takes a larger one
                raise
            if settings.method == "adaptive" and path:
                store.save(finished=history.record(bench, experiment.search.trials))
            result = assemble(bench, settings, experiment, inputs.test, notes, progress)
        result.about["seconds"] = round(
            max(time.perf_counter() - start, experiment.usage.seconds), 1
        )
        return result.saved(path) if path else result


def _pool_identity(inputs: Inputs) -> dict[str, str]:
    return {"pool": fingerprint(inputs.splits.rows)}


def _earlier_experiment(
    store: Store, inputs: Inputs, settings: Settings, update: bool
) -> dict[str, Any] | None:
    """The experiment that this pool's valuation builds on, if it is an update."""
    if store.load("pool") == _pool_identity(inputs):
        return store.load("earlier") or None
    if not update:
        folder.claim(store, "pool", _pool_identity(inputs), "pass --update to build on it, ")
        return None
    if settings.method != "adaptive" or not store.load("finished"):
        raise InputError("--update needs the folder of a finished run of the adaptive method")
    return dict(store.load("finished"))


def _claim_data(
    store: Store, inputs: Inputs, settings: Settings, earlier: dict[str, Any] | None
) -> None:
    task = inputs.splits.task
    identity = {
        k: v for k, v in settings.as_json().items() if k not in (*_REFITTED, "budget", "encoding")
    }
    identity |= {
        "template": task.template,
        "labels": list(task.labels),
        "dev set": fingerprint(inputs.splits.dev),
    }
    folder.claim(store, "settings", identity)
    if store.load("pool") != _pool_identity(inputs):  # an update starts, with a budget of its own
        store.save(pool=_pool_identity(inputs), earlier=earlier, budget=None)
    folder.claim(store, "budget", {"budget": settings.budget})


def _rare_label_notes(bench: Workbench) -> list[str]:
    """A misspelt label is a class of its own, and would take a place in every prompt."""
    sizes = [len(members) for members in bench.problem.by_class()]
    rare = [label for label, n in zip(bench.task.labels, sizes, strict=False) if n == 1]
    if not rare or max(sizes) < 5:
        return []
    names = ", ".join(map(repr, rare[:5]))
    return [
        f"Labels with a single example: {names}. If one is a typing error, map it with --labels."
    ]


def _label_mass_notes(bench: Workbench) -> list[str]:
    """Before the long work, check that the model considers the labels at all."""
    if not bench.task.labels:
        return []
    problem = bench.problem
    prompts = balanced_prompts(np.random.default_rng(0), problem.by_class(), problem.shots, 1)
    queries = np.unique(np.linspace(0, problem.dev - 1, 4).astype(int))[None]
    logprobs, _ = bench.scoring.score(bench.rows(prompts, queries), normalize=True)
    mass = float(np.exp(logprobs).sum(axis=-1).mean())
    if mass >= _TINY_LABEL_MASS:
        return []
    note = (
        f"The model puts only {mass:.2%} of its probability on the labels. End --template with a "
        "cue such as 'Answer:', name the labels in --instruction, or map them to common words "
        "with --labels."
    )
    return [note]


@dataclass(frozen=True)
class Forecast:
    examples: int
    shots: int
    tokens: int
    tokens_per_second: float
    seconds: float


def forecast(
    pool: Source, dev: Source | None, engine: Engine | EngineSpec, settings: Settings
) -> Forecast:
    """What a valuation would take, from a count of its tokens and a few seconds of scoring."""
    inputs = read_inputs(pool, dev, None, settings)
    with engine.opened() as loaded:
        bench = _workbench(inputs, loaded, Store(None), settings, history.Prior())
        tokens, rate = planned_tokens(bench, settings), bench.measured_rate()
    return Forecast(len(bench.examples), bench.shots, tokens, rate, tokens / rate)
