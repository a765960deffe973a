"""The paper's studies, as data: each varies one thing about a base condition."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ameicl.bench.quality.arena import Protocol
from ameicl.bench.quality.datasets import Sample
from ameicl.engine.factory import EngineSpec
from ameicl.errors import InputError
from ameicl.run.settings import Settings
from ameicl.valuation import paper


@dataclass(frozen=True)
class Condition:
    folder: Path
    engine: EngineSpec
    settings: Settings
    sample: Sample
    protocol: Protocol
    variant: paper.Paper | None = None  # of the paper's method
    first_class_share: float | None = None  # of the pool
    pool_share: float = 1.0
    ranking: str = "value"  # or generalization, or robustness
    order: str | None = None  # of the single prompt: ascending, descending or random
    test_eps: float = 0.0
    test_typos: bool = False
    test_folder: Path | None = None
    test_model: str | None = None


@dataclass(frozen=True)
class Study:
    axis: str  # what is varied
    levels: Callable[[Condition, list[str]], Sequence[Any]]
    apply: Callable[[Condition, Any], Condition]
    baselines: tuple[str, ...] = ("vanilla",)
    paper_only: bool = False
    per_example: bool = False  # records examples' values instead of accuracies
    multiple_choice: bool = False


TEMPLATES = (
    "Review: {text}\nSentiment:",
    "Text: {text}\nLabel:",
    "{text}\nOverall, that reads as",
    "Comment: {text}\nTone:",
    'Someone wrote "{text}". I would file this under',
    "Item: {text}\nCategory:",
    "Read this: {text}\nIn a word, it is",
    "{text} =>",
    "Passage: {text}\nWhich kind is it?",
    "Entry\n{text}\nVerdict:",
)


def _fixed(*levels: Any) -> Callable[[Condition, list[str]], Sequence[Any]]:
    return lambda base, others: levels


def _others(what: str) -> Callable[[Condition, list[str]], Sequence[Any]]:
    def levels(base: Condition, others: list[str]) -> Sequence[Any]:
        if not others:
            raise InputError(f"this study needs --other, naming one or more {what}")
        return ["same", *others]

    return levels


def _field(name: str) -> Callable[[Condition, Any], Condition]:
    return lambda base, level: replace(base, **{name: level})


def _setting(name: str) -> Callable[[Condition, Any], Condition]:
    return lambda base, level: replace(base, settings=replace(base.settings, **{name: level}))


def _variant(base: Condition, **changes: Any) -> Condition:
    return replace(base, variant=replace(paper.Paper(subsets=base.protocol.subsets), **changes))


def _imbalanced(base: Condition, share: float) -> Condition:
    shots = base.settings.shots or 10
    return replace(base, first_class_share=share, settings=replace(base.settings, shots=shots))


def _fractions(whole: int, *fractions: float) -> list[int]:
    return sorted({max(4, round(whole * fraction)) for fraction in fractions})


def _stresses(base: Condition, others: list[str]) -> list[str]:
    tests = ["clean", "perturbed", "typos", *others]
    return [f"lambda {weight}: {test}" for weight in (0, 1) for test in tests]


def _stressed(base: Condition, level: str) -> Condition:
    weight, test = level.removeprefix("lambda ").split(": ", 1)
    base = replace(base, settings=replace(base.settings, robust_weight=float(weight)))
    changes: dict[str, Any] = {
        "clean": {},
        "perturbed": {"test_eps": 0.02},
        "typos": {"test_typos": True},
    }
    return replace(base, **changes.get(test, {"test_folder": Path(test)}))


_L1_RATIOS = {"ridge": 0.0, "lasso": 1.0, "elastic net": 0.5}
_RATES = {
    "0.1-0.4": (0.1, 0.2, 0.3, 0.4),
    "0.2-0.8": (0.2, 0.4, 0.6, 0.8),
    "0.5-0.8": (0.5, 0.6, 0.7, 0.8),
}

STUDIES = {
    "unlabelled": Study("labels hidden", _fixed(False, True), _setting("unlabelled")),
    "imbalance": Study(
        "first class's share", _fixed(0.1, 0.2, 0.3, 0.4, 0.5), _imbalanced, ("vanilla", "channel")
    ),
    "perturbed": Study("test eps", _fixed(0.0, 0.02, 0.1), _field("test_eps")),
    "ood": Study(
        "test set",
        _others("test folders"),
        lambda base, x: replace(base, test_folder=None if x == "same" else Path(x)),
    ),
    "transfer": Study(
        "model tested",
        _others("models"),
        lambda base, x: replace(base, test_model=None if x == "same" else x),
    ),
    "multiple-choice": Study(
        "task",
        lambda base, _: [base.folder.resolve().name],
        lambda base, _: base,
        multiple_choice=True,
    ),
    "shots": Study("shots", _fixed(1, 4, 8, 12), _setting("shots")),
    "templates": Study("template", _fixed(*TEMPLATES), _setting("template")),
    "ordering": Study("order", _fixed("ascending", "descending", "random"), _field("order"), ()),
    "length-perplexity": Study(
        "example", _fixed("all"), lambda base, _: base, (), per_example=True
    ),
    "regressor": Study(
        "regressor",
        _fixed(*_L1_RATIOS),
        lambda base, x: _variant(base, l1_ratio=_L1_RATIOS[x]),
        (),
        paper_only=True,
    ),
    "alpha": Study(
        "alpha",
        _fixed(0.0001, 0.001, 0.01, 0.1, "five-fold"),
        lambda base, x: _variant(base, alpha=None if x == "five-fold" else x),
        (),
        paper_only=True,
    ),
    "subsets": Study(
        "subsets",
        lambda base, _: _fractions(base.protocol.subsets, 0.25, 0.5, 1, 2),
        lambda base, x: _variant(base, subsets=x),
        paper_only=True,
    ),
    "pool-size": Study(
        "share of the pool",
        _fixed(0.125, 0.25, 0.5, 1.0),
        _field("pool_share"),
        ("vanilla", "condacc"),
    ),
    "clean-robust": Study(
        "ranked by", _fixed("generalization", "robustness", "value"), _field("ranking"), ()
    ),
    "rates": Study(
        "inclusion rates",
        _fixed(*_RATES),
        lambda base, x: _variant(base, rates=_RATES[x]),
        (),
        paper_only=True,
    ),
    "stress": Study("lambda and test", _stresses, _stressed, ()),
    "eps": Study("eps", _fixed(0.02, 0.1, 0.2, 0.3), _setting("eps"), ()),
    "lambda": Study("lambda", _fixed(0.0, 0.5, 1.0, 1.5), _setting("robust_weight"), ()),
}


def find(name: str) -> Study:
    if name not in STUDIES:
        raise InputError(f"unknown study {name!r}; choose from {', '.join(STUDIES)}")
    return STUDIES[name]
