"""A valuation from start to finish: check everything, then score, then write the folder."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ameicl.data.table import Source
from ameicl.engine.base import Engine, ModelInfo
from ameicl.engine.factory import EngineSpec, has_revision
from ameicl.errors import AmeiclError, InputError
from ameicl.programs.embedding import TFIDF, load_embedder
from ameicl.programs.layout import Layout
from ameicl.run import checks
from ameicl.run.conclude import conclude
from ameicl.run.experiment import Experiment
from ameicl.run.folder import Folder, opened
from ameicl.run.history import History
from ameicl.run.inputs import Inputs, fingerprint, read_inputs
from ameicl.run.result import Run
from ameicl.run.settings import Settings
from ameicl.run.spending import endpoint_of, metered, quote_valuation, reserve
from ameicl.scoring.pool import FittedPool
from ameicl.scoring.scorer import ProgramScorer
from ameicl.scoring.store import Store
from ameicl.valuation.methods import find_method
from ameicl.valuation.problem import Trial

log = logging.getLogger("ameicl")

_NO_PART_IN_SCORES = ("eps", "robust_weight", "encoding", "baseline", "embedder")


def run_valuation(
    sources: tuple[Source, Source | None, Source | None],
    engine: Engine | EngineSpec,
    settings: Settings,
    out: Path | None,
    update: bool,
    restart: bool,
    progress: bool,
) -> Run:
    """`sources` are the pool, the dev set and the test set."""
    start = time.perf_counter()
    find_method(settings.method)
    if update and restart:
        raise InputError("pass either update or restart")
    inputs, held_out = read_inputs(*sources, settings), sources[1] is None
    with opened(out) as folder:
        starts_update = update and folder.store.load("pool") != _identity(inputs, settings)["pool"]
        history = None if restart else _history(folder, inputs, settings, starts_update, held_out)
        if history and held_out:
            inputs, held_out = read_inputs(*sources, settings, history.dev), bool(history.held_out)
        identity = _identity(inputs, settings)
        # An update has a pool and a budget of its own, and may lose rows that were held out.
        free = ("pool", "budget", *["dev set"] * held_out) if starts_update else ()
        if not restart:
            folder.check(_without(identity, free))
        with engine.opened() as loaded, metered(loaded, settings.budget, out, identity) as spending:
            planned = partial(plan, inputs, loaded, folder.store, settings, history)
            spending.start(lambda: quote_valuation(planned(), inputs))
            identity["model"] = _model_identity(loaded.info, folder.store)
            if not restart:
                folder.check({"model": identity["model"]})
            experiment = planned()
            pool = experiment.pool
            checks.check_test_rows(pool, inputs.test or [], inputs.baseline)

            # Nothing can refuse the command any more, so the folder may change.
            if restart:
                folder.restart(identity)
            folder.begin(identity | {"earlier": history and history.as_json()})
            notes, unsaid = checks.rare_label_notes(pool), checks.label_mass_notes(pool)
            for note in notes + unsaid + experiment.notes:
                log.warning(note)
            found = experiment.run(progress)
            notes += unsaid and checks.label_mass_notes(found.pool)  # another wording may have won
            if experiment.method.updatable and out:
                finished = History.of(found.pool, found.search.reusable, held_out)
                folder.begin({"finished": finished.as_json()})
            if history:
                folder.store.compact()
            run = conclude(experiment, found, inputs, notes, progress)
        seconds = round(max(time.perf_counter() - start, run.record.seconds), 1)
        run = Run(replace(run.record, seconds=seconds), run.prompt, run.rows, files=run.files)
        return run.saved(out) if out else run


def fit_pool(
    inputs: Inputs, engine: Engine, store: Store, settings: Settings, words: Sequence[str] = ()
) -> FittedPool:
    layout = Layout.for_engine(inputs.splits.task, engine, settings.chat, tuple(words))
    scorer = ProgramScorer(engine, store, settings.metric)
    return FittedPool.fit(inputs.splits, scorer, layout, settings.shots)


def plan(
    inputs: Inputs, engine: Engine, store: Store, settings: Settings, history: History | None = None
) -> Experiment:
    prior: Sequence[Trial] = ()
    if history is None:
        pool = fit_pool(inputs, engine, store, settings)
    else:  # earlier trials count only under the same wording and number of shots
        task = replace(
            inputs.splits.task, instruction=history.instruction or inputs.splits.task.instruction
        )
        inputs = replace(inputs, splits=replace(inputs.splits, task=task))
        pool = fit_pool(
            inputs, engine, store, replace(settings, shots=history.shots), history.words
        )
        pool.scorer.verdicts |= {(a, b): score for a, b, score in history.verdicts}
        prior, retired = history.renumbered(inputs.splits.candidates)
        pool = replace(pool, retired=retired, counts_outside=history.counts_outside)
    # A chat endpoint needs no weights on this machine, unless the user names some.
    embedder = load_embedder(settings.embedder or (TFIDF if endpoint_of(engine) else None))
    reserved = reserve(pool, settings, inputs).tokens
    return Experiment.plan(pool, settings, prior, embedder=embedder, reserved=reserved)


def _identity(inputs: Inputs, settings: Settings) -> dict[str, dict[str, Any]]:
    """What the scores depend on, but for the model."""
    splits, chosen = inputs.splits, settings.as_json()
    data = {"template": splits.task.template, "labels": list(splits.task.labels)}
    groups = {
        "pool": {"pool": fingerprint(splits.rows)},
        "budget": {"budget": chosen.pop("budget")},
        "settings": chosen | data | {"dev set": fingerprint(splits.dev)},
    }
    return _without(groups, _NO_PART_IN_SCORES)


def _without(groups: dict[str, dict[str, Any]], keys: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    return {
        name: {k: v for k, v in group.items() if k not in keys} for name, group in groups.items()
    }


def _model_identity(info: ModelInfo, store: Store) -> dict[str, Any]:
    """The same weights can have several spellings of their revision; the stored one stays."""
    revision = info.revision
    with suppress(AmeiclError):  # a damaged store is reported by the checks, or set aside
        stored = (store.load("model") or {}).get("revision")
        revision = stored if stored and has_revision(info, stored) else revision
    return {"model": info.model, "revision": revision, "dtype": info.dtype}


def _history(
    folder: Folder, inputs: Inputs, settings: Settings, starts_update: bool, held_out: bool
) -> History | None:
    """The experiment that this one builds on, if it starts or resumes an update."""
    if not starts_update:
        folder.check({"pool": _identity(inputs, settings)["pool"]})
    stored = folder.store.load("finished" if starts_update else "earlier")
    if starts_update and not (stored and find_method(settings.method).updatable):
        raise InputError("--update needs the folder of a finished run of the adaptive method")
    if not stored:
        return None
    history = History.from_json(stored)
    if callable(settings.metric):
        history.check_metric(settings.metric)
    return history.with_corrections(inputs.splits.rows) if held_out else history


@dataclass(frozen=True)
class Forecast:
    examples: int
    shots: int
    tokens: int
    comparison_tokens: int
    tokens_per_second: float
    seconds: float
    requests: int | None = None  # to a chat endpoint, which is not timed: that may cost money


def forecast(
    pool: Source,
    dev: Source | None,
    engine: Engine | EngineSpec,
    settings: Settings,
    test: Source | None = None,
) -> Forecast:
    """What a valuation would take, from a count of its tokens and a few seconds of scoring."""
    inputs = read_inputs(pool, dev, test, settings)
    with engine.opened() as loaded:
        experiment = plan(inputs, loaded, Store(None), settings)
        tokens, fitted = experiment.planned_tokens, experiment.pool
        if quote := quote_valuation(experiment, inputs):
            size = len(fitted.examples), fitted.shots
            return Forecast(*size, quote.tokens, 0, 0, 0, quote.requests)
        compared = round(experiment.comparison_tokens(tokens))
        rate = fitted.measured_rate()
    return Forecast(
        len(fitted.examples), fitted.shots, tokens, compared, rate, (tokens + compared) / rate
    )
