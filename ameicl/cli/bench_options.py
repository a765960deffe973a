"""Options that the benchmarks of methods share."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ameicl.cli import options
from ameicl.cli.options import names, positive

if TYPE_CHECKING:
    from ameicl.bench.quality.arena import Protocol
    from ameicl.bench.quality.datasets import Sample

_QUICK = {
    "pool_size": 60,
    "dev_size": 24,
    "test_size": 60,
    "prompts": 5,
    "pool_prompts": 120,
    "subsets": 12,
    "many_shots": 16,
    "gap_prompts": 20,
    "sample": 16,
    "rounds": 16,
}


def add_common(parser: ArgumentParser) -> None:
    parser.set_defaults(resumable=True)
    parser.add_argument(
        "folder",
        type=Path,
        metavar="DATA_DIR",
        help="train, dev and test files, or a DataICL task folder",
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE.json", help="for the records"
    )
    parser.add_argument("--overwrite", action="store_true")
    parser.add_argument(
        "--cache", type=Path, metavar="DIR", help="stored scores (default: `scores` beside --out)"
    )
    parser.add_argument("--quick", action="store_true", help="small defaults for all sizes below")
    parser.add_argument(
        "--budget", type=positive, metavar="TOKENS", help="of adaptive and best-of-n"
    )
    group = parser.add_argument_group("sizes")
    for name, text in {
        "pool-size": "rows of train (default: all)",
        "dev-size": "rows of dev (default: all)",
        "test-size": "rows of test (default: all)",
        "stable-rows": "test rows for the stable-set protocol (default: all)",
        "prompts": "prompts in the stable-set protocol (default: 50)",
        "pool-prompts": "for condacc, datamodels, demoshapley and topprompts (default: 1000)",
        "subsets": "of the paper's method (default: 100)",
        "many-shots": "most shots for many-shot (default: 32)",
    }.items():
        group.add_argument(f"--{name}", type=positive, metavar="N", help=text)
    group.add_argument(
        "--dataicl-prompts", action="store_true", help="allow unbalanced prompts, as DataICL does"
    )
    options.add_task(parser)
    options.add_engine(parser)


def add_methods(parser: ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--methods",
        type=names,
        metavar="A,B",
        help=f"names, module:function or files of values (default: {default})",
    )


def add_figure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--figure",
        choices=("png", "svg", "pdf"),
        default="png",
        help="the format of the figure beside --out",
    )


def figure_path(arguments: Namespace) -> Path:
    return Path(arguments.out.with_suffix(f".{arguments.figure}"))


def sized(arguments: Namespace, kind: Any) -> Any:
    """A dataclass of sizes: as given, else those of --quick, else its own defaults."""
    given = _given(arguments)
    return kind(**{field.name: given[field.name] for field in fields(kind) if field.name in given})


def _given(arguments: Namespace) -> dict[str, Any]:
    stated = {name: value for name, value in vars(arguments).items() if value is not None}
    return (_QUICK if arguments.quick else {}) | stated


def prepare(arguments: Namespace) -> tuple["Sample", "Protocol"]:
    """Check the outputs, settle where scores are stored, and read the sizes."""
    from ameicl.bench.quality.arena import Protocol
    from ameicl.bench.quality.datasets import Sample
    from ameicl.data.writers import check_target

    check_target(arguments.out, arguments.overwrite, [".json"])
    if "figure" in arguments:
        check_target(figure_path(arguments), arguments.overwrite)
    arguments.cache = arguments.cache or arguments.out.parent / "scores"
    sample = Sample(*(_given(arguments).get(f"{split}_size") for split in ("pool", "dev", "test")))
    return sample, sized(arguments, Protocol)


def methods(arguments: Namespace, default: list[str] | None = None) -> list[str]:
    """Each once, and checked before a model loads. The default's default is all."""
    from ameicl.bench.quality.methods import METHODS, find

    chosen = list(dict.fromkeys(arguments.methods or default or METHODS))
    for name in chosen:
        find(name)
    return chosen
