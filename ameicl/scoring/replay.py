"""The robustness pass: the Hugging Face engine replays prompts for an engine that gives no hidden
states."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache

import numpy as np

from ameicl.engine.base import Engine
from ameicl.engine.factory import EngineSpec
from ameicl.errors import InputError
from ameicl.scoring.pool import FittedPool
from ameicl.scoring.progress import showing
from ameicl.valuation.problem import Search


def replayer_for(engine: Engine) -> EngineSpec:
    """The engine to replay on. Raises an error that says why, if it could not be loaded."""
    if engine.logprobs != "exact":
        raise InputError("a chat endpoint gives no hidden states")
    spec: EngineSpec | None = engine.spec and engine.spec.for_robustness(engine.info.model)
    if spec is None:
        raise InputError("it needs the model's weights here")
    if engine.spec.is_remote:  # the server may fill the GPU, and stays on it
        spec.load().close()
    else:
        from ameicl.engine.hf.weights import check_loadable

        check_loadable(spec.checkpoint)
    return spec


def replayed(
    pool: FittedPool, search: Search, spec: EngineSpec, budget: int | None, progress: bool
) -> Search:
    """The search with directions, for as many trials as the rest of the `budget` pays for."""
    scorer, trials = pool.scorer, list(search.trials)
    rows = {i: pool.rows(trials[i].prompts, trials[i].queries) for i in search.to_replay}
    expected = sum(scorer.cost(each, necessary=True) for each in rows.values())
    left = (budget or np.inf) - scorer.usage.tokens
    with ExitStack() as stack:

        @cache
        def engine() -> Engine:
            """Loaded only if a score is not in the store, once the other has left its device."""
            pool.engine.release()
            return stack.enter_context(spec.opened())

        stack.enter_context(showing(scorer, "Robustness pass", expected, progress))
        for index, calls in rows.items():
            left -= scorer.cost(calls, False, engine()) if budget else 0
            if left < 0:
                break
            trial = trials[index]
            _, direction = pool.score(trial.prompts, trial.queries, True, engine)
            trials[index] = replace(trial, direction=direction)
    return replace(search, trials=trials)
