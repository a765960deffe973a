"""Ray workers against one worker, each with the same share of the machine."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ameicl.bench.measure import timed
from ameicl.bench.speed.loads import Loads


def scaling(loads: Loads, repeats: int) -> list[dict[str, Any]]:
    """`driver_tokens_per_s` is tokens per second of the driver's CPU time, tokenising included.
    Divided by one GPU's tokens per second, it is the number of GPUs that one driver can feed."""
    records: list[dict[str, Any]] = []
    for workers in (1, loads.spec.workers or 2):
        with replace(loads.spec, workers=workers, options={"threads": 1}).opened() as engine:
            rates, tokens, busy = [], 0, 0.0
            for repeat in range(-1, repeats):  # the first warms up
                load = loads.draw(
                    workers * max(1, engine.batch_tokens // workers // 1024),
                    6 if repeat < 0 else 20,
                )
                start = time.process_time()
                seconds, scores = timed(
                    partial(engine.score, load.prefixes, load.queries, load.labels)
                )
                if repeat >= 0:
                    rates.append(scores.computed_tokens / seconds)
                    tokens, busy = (
                        tokens + scores.computed_tokens,
                        busy + time.process_time() - start,
                    )
        rate = float(np.median(rates))
        speedup = rate / records[0]["tokens_per_s"] if records else 1.0
        records.append(
            {
                "model": loads.spec.model,
                "workers": workers,
                "tokens_per_s": rate,
                "speedup": speedup,
                "driver_tokens_per_s": tokens / busy,
            }
        )
    return records
