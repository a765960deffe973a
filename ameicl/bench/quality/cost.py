"""Calls, tokens and GPU-hours of each method: measured, or counted and projected."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ameicl.bench.counting import CountingEngine
from ameicl.bench.quality import compare
from ameicl.bench.quality.arena import Arena
from ameicl.scoring.scorer import ProgramScorer
from ameicl.scoring.store import Store

_SHARE_THE_POOL = ("topprompts-5", "topprompts-10", "condacc", "datamodels")
_PROMPTS_AT_ONCE = 1000


def count(arena: Arena, method: str) -> dict[str, Any]:
    """Calls and tokens, without a model call. They are exact where a method's prompts do not depend
    on scores, and close otherwise."""
    if method in _SHARE_THE_POOL:  # too many scores to hold, at the published size
        prompts = arena.pool_prompts(arena.protocol.pool_prompts)
        parts = np.split(prompts, range(_PROMPTS_AT_ONCE, len(prompts), _PROMPTS_AT_ONCE))
        tokens = sum(arena.pool.cost(part, np.tile(arena.dev, (len(part), 1))) for part in parts)
        return {"calls": len(prompts) * len(arena.dev), "tokens": tokens}
    counting = CountingEngine(arena.engine.info, arena.engine.encoder)
    counting.batch_tokens = arena.engine.batch_tokens
    pool = replace(arena.pool, scorer=ProgramScorer(counting, Store(None)))
    _, cost = compare.select(Arena(pool, arena.test, arena.settings, arena.protocol), method)
    return {"calls": cost["calls"], "tokens": cost["tokens"]}


def costs(
    arena: Arena, task: str, methods: Sequence[str], rate: float | None, run_below: int, gpus: int
) -> Iterator[dict[str, Any]]:
    """`rate` is a stated throughput in tokens per second; without one it is measured. Methods of
    fewer than `run_below` tokens are also run, which checks the projection."""
    source = "stated" if rate else "measured"
    rate = rate or arena.pool.measured_rate()
    pool = None
    for method in methods:
        if method in _SHARE_THE_POOL:
            record = dict(pool := pool or count(arena, method))
        else:
            record = count(arena, method)
        record |= {"projected_seconds": record["tokens"] / rate, "device_seconds": None}
        if 0 < record["tokens"] < run_below:
            _, real = compare.select(arena, method)
            record |= {name: real[name] for name in ("calls", "tokens", "device_seconds")}
        seconds = record["device_seconds"] or record["projected_seconds"]
        yield {
            "method": method,
            "task": task,
            **record,
            "device_hours": gpus * seconds / 3600,
            "projection": record["device_seconds"] is None and record["tokens"] > 0,
            "tokens_per_second": rate,
            "throughput": source,
            **compare.describe(arena),
        }
