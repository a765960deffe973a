"""Every method that `bench compare` runs, by name."""

from collections.abc import Callable
from functools import partial

from numpy.typing import ArrayLike

from ameicl.bench.quality.arena import Arena, Selection
from ameicl.bench.quality.methods import from_scores, inference, metric_based, ordering, own, search
from ameicl.errors import InputError

Method = Callable[[Arena], Selection | ArrayLike]  # an array holds a value for each example

METHODS: dict[str, Method] = {
    "zero-shot": search.zero_shot,
    "vanilla": search.vanilla,
    "calib": inference.calib,
    "random": search.random_subset,
    "oneshot": from_scores.oneshot,
    "topprompts-5": partial(from_scores.top_prompts, count=5),
    "topprompts-10": partial(from_scores.top_prompts, count=10),
    "condacc": from_scores.condacc,
    "datamodels": from_scores.datamodels,
    "demoshapley": from_scores.demoshapley,
    "kcenter": metric_based.kcenter,
    "grand": metric_based.grand,
    "max-entropy": metric_based.max_entropy,
    "globale": ordering.globale,
    "pdo": ordering.pdo,
    "channel": inference.channel,
    "best-of-n": search.best_of_n,
    "knn": inference.knn,
    "readout": inference.readout,
    "many-shot": search.many_shot,
    "paper": partial(search.valued, name="paper"),
    "adaptive": partial(search.valued, name="adaptive"),
}


def find(name: str) -> Method:
    """A built-in method, a file of values or `module:function`."""
    if name in METHODS:
        return METHODS[name]
    if own.is_file(name):
        return own.from_file(name)
    if ":" in name:
        return own.imported(name)
    raise InputError(
        f"unknown method {name!r}; give module:function, a file of values or one of "
        f"{', '.join(METHODS)}"
    )
