"""Every method that `bench compare` runs, by name."""

from collections.abc import Callable, Sequence
from functools import partial

from ameicl.bench.quality.arena import Arena, Selection
from ameicl.bench.quality.methods import from_scores, inference, metric_based, ordering, search
from ameicl.errors import InputError

METHODS: dict[str, Callable[[Arena], Selection]] = {
    "vanilla": search.vanilla,
    "calib": inference.calib,
    "random": search.random_subset,
    "oneshot": from_scores.oneshot,
    "topprompts-5": partial(from_scores.top_prompts, count=5),
    "topprompts-10": partial(from_scores.top_prompts, count=10),
    "condacc": from_scores.condacc,
    "datamodels": from_scores.datamodels,
    "kcenter": metric_based.kcenter,
    "grand": metric_based.grand,
    "max-entropy": metric_based.max_entropy,
    "globale": ordering.globale,
    "pdo": ordering.pdo,
    "channel": inference.channel,
    "best-of-n": search.best_of_n,
    "knn": inference.knn,
    "many-shot": search.many_shot,
    "paper": partial(search.valued, name="paper"),
    "adaptive": partial(search.valued, name="adaptive"),
}


def check_names(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in METHODS]:
        raise InputError(f"unknown method {unknown[0]!r}; choose from {', '.join(METHODS)}")
