"""Measure a method's values, or any array of values, on one task and model."""

import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr

from ameicl.bench.quality import compare
from ameicl.bench.quality.arena import Arena, Protocol, Selection
from ameicl.bench.quality.datasets import Sample, load_task, with_pool
from ameicl.bench.quality.methods import Method, own
from ameicl.bench.quality.values import flips
from ameicl.bench.quality.values.brute_force import BruteForce, centred, sample_of
from ameicl.bench.quality.values.gap import gap
from ameicl.engine.base import Engine
from ameicl.engine.factory import EngineSpec
from ameicl.errors import InputError
from ameicl.run.inputs import Inputs
from ameicl.run.settings import Settings
from ameicl.scoring.pool import FittedPool
from ameicl.valuation.sampling import stratified_order

log = logging.getLogger("ameicl")

PARTS = ("agreement", "gap", "effects", "flips", "prompt")
_TOP = 50
_LEAST_RELIABILITY = 0.2  # below it, correcting a correlation would mostly magnify noise


@dataclass(frozen=True)
class Sizes:
    held_out: int | None = None  # pool rows that methods never see, and that replace the test rows
    gap_prompts: int = 300  # of each tenth
    sample: int = 100  # examples of the brute force
    rounds: int = 100  # prompts that show each of them


def check_parts(parts: Collection[str]) -> None:
    if unknown := [part for part in parts if part not in PARTS]:
        raise InputError(f"unknown part {unknown[0]!r}; choose from {', '.join(PARTS)}")


def rank_correlation(a: np.ndarray, b: np.ndarray) -> float:
    return float(spearmanr(a, b).statistic) if np.ptp(a) and np.ptp(b) else np.nan


class Yardstick:
    """Arrays of values have an entry for each of `arena.pool.examples`. The pool, the queries and
    the brute force are the same for every method and seed."""

    def __init__(self, whole: Arena, sizes: Sizes) -> None:
        self.sizes, self._whole = sizes, whole.pool
        self.arena = _holding_out(whole, sizes) if sizes.held_out else whole

    @classmethod
    @contextmanager
    def open(
        cls,
        folder: Path | str,
        engine: Engine | EngineSpec,
        cache: Path | str,
        sizes: Sizes | None = None,
        settings: Settings | None = None,
        sample: Sample | None = None,
        protocol: Protocol | None = None,
    ) -> Iterator["Yardstick"]:
        # The seed would otherwise choose dev rows and guessed labels, and so change the pool.
        settings = replace(settings or Settings(), seed=0)
        inputs = load_task(Path(folder), settings, sample or Sample())
        with engine.opened() as loaded, compare.cached_scores(Path(cache), loaded) as store:
            arena = compare.open_arena(inputs, loaded, store, settings, protocol or Protocol())
            yield cls(arena, sizes or Sizes())

    def seeded(self, seed: int) -> Arena:
        arena = self.arena
        return Arena(arena.pool, arena.test, replace(arena.settings, seed=seed), arena.protocol)

    @cached_property
    def brute_force(self) -> BruteForce:
        return BruteForce.run(self._whole, self.sizes.sample, self.sizes.rounds)

    def agreement(self, runs: Sequence[np.ndarray]) -> dict[str, Any]:
        """Over all pairs of runs. `top_overlap` is the share of the top 50 that both have, or of
        the top half in a pool of under 100."""
        runs = list(map(self.arena.checked, runs))
        if len(runs) < 2:
            raise InputError("agreement needs --repeats 2 or more")
        pairs = [rank_correlation(a, b) for a, b in combinations(runs, 2)]
        top = min(_TOP, self.arena.problem.size // 2)
        tops = [np.argsort(self.seeded(n).ranks(run))[-top:] for n, run in enumerate(runs)]
        shared = [len(np.intersect1d(a, b)) / top for a, b in combinations(tops, 2)]
        return {"agreement": np.mean(pairs), "agreements": pairs, "top_overlap": np.mean(shared)}

    def gap(self, values: np.ndarray) -> dict[str, float]:
        return gap(self.arena, self.arena.checked(values), self.sizes.gap_prompts)

    def effects(
        self,
        values: np.ndarray,
        stderr: np.ndarray | None = None,
        eps: float | None = None,
        robust_weight: float = 1.0,
    ) -> dict[str, float | None]:
        """Against the brute force, within classes. Correlations are with effects on clean
        accuracy. Intervals are held to what they estimate: with `eps`, robust accuracy counts."""
        brute = self.brute_force
        index = {example.key: i for i, example in enumerate(self.arena.pool.splits.candidates)}
        sample = [index[self._whole.splits.candidates[i].key] for i in brute.examples]
        ours = centred(self.arena.checked(values)[sample], self.arena.problem.labels[sample])
        real, margin = brute.on_accuracy(), brute.on_margin()
        correlation, reliability = rank_correlation(ours, real.effect), real.reliability
        correctable = reliability >= _LEAST_RELIABILITY
        found = {
            "correlation": correlation,
            "reliability": reliability,
            "corrected": correlation / reliability**0.5 if correctable else None,
            "margin_correlation": rank_correlation(ours, margin.effect),
            "margin_reliability": margin.reliability,
        }
        if stderr is None or (eps is not None and brute.rounds[0].direction is None):
            return found
        own_utility = real if eps is None else brute.on_accuracy(eps, robust_weight)
        errors = self.arena.checked(stderr, "stderr")[sample]
        return found | {
            "coverage": own_utility.coverage(ours, errors),
            "widened_coverage": own_utility.widened_coverage(ours, errors),
        }

    def measure(
        self, method: str | Method, seeds: Sequence[int], parts: Collection[str] = PARTS
    ) -> dict[str, Any]:
        """One record: means over the seeds, and each seed's own figures under `runs`."""
        check_parts(parts)
        name = method if isinstance(method, str) else getattr(method, "__name__", "own")
        if own.is_file(name):  # it can follow neither a seed nor a changed pool
            parts = set(parts) - {"agreement", "flips"}
        runs, values = [], []
        for seed in seeds:
            log.info("%s, seed %d", name, seed)
            arena = self.seeded(seed)
            run: dict[str, Any] = {"seed": seed}
            if "flips" in parts:
                noisy, flipped = flips.with_flips(arena)
                run |= flips.detection(noisy, flipped, compare.select(noisy, method)[0])
            if set(parts) != {"flips"}:
                selection, cost = compare.select(arena, method)
                run |= {"tokens": cost["tokens"], **self._figures(selection, parts)}
                values += [] if selection.values is None else [selection.values]
            runs.append(run)
        record = {"method": name, **compare.means(runs, [k for k in runs[0] if k != "seed"])}
        if "agreement" in parts and len(values) > 1:
            record |= self.agreement(values)
        about = compare.describe(self.arena) | {"seed": list(seeds), "sizes": asdict(self.sizes)}
        return record | {"runs": runs, **about}

    def _figures(self, chosen: Selection, parts: Collection[str]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if "prompt" in parts and chosen.single is not None:
            found["single"] = self.arena.accuracy(chosen, chosen.single, self.arena.test)
        if "gap" in parts and chosen.values is not None:
            found |= self.gap(chosen.values)
        if "effects" in parts and chosen.values is not None:
            weight = self.arena.settings.robust_weight
            found |= self.effects(chosen.values, chosen.stderr, chosen.eps, weight)
        return found


def _holding_out(whole: Arena, sizes: Sizes) -> Arena:
    """Some labelled rows leave the pool and become the test rows. The brute force's stay."""
    pool, problem, splits = whole.pool, whole.problem, whole.pool.splits
    spare = np.setdiff1d(splits.trusted, sample_of(problem, sizes.sample)).astype(int)
    if len(spare) < (sizes.held_out or 0):
        raise InputError(f"the pool has only {len(spare)} labelled rows that --held-out can take")
    held = spare[stratified_order(np.random.default_rng(0), problem.labels[spare])][
        : sizes.held_out
    ]
    kept = with_pool(Inputs(splits, None), np.setdiff1d(np.arange(problem.size), held).tolist())
    test = [splits.candidates[index] for index in np.sort(held)]
    smaller = FittedPool.fit(kept.splits, pool.scorer, pool.layout, pool.shots)
    return Arena(smaller, test, whole.settings, whole.protocol)
