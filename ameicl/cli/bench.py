"""The `bench` commands that compare methods: compare, cost and study."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ameicl.cli import bench_speed, options
from ameicl.cli.options import command, names, positive
from ameicl.errors import InputError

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
}


def register(commands: Any) -> None:
    about = "Compare methods, costs and speed."
    benches = commands.add_parser("bench", help=about, description=about).add_subparsers(
        metavar="BENCH", required=True
    )
    parser = command(benches, "compare", compare)
    _add_common(parser)
    parser.add_argument("--methods", type=names, metavar="A,B", help="default: all")
    parser.add_argument(
        "--repeats", type=positive, default=1, metavar="N", help="seeds to average over"
    )

    parser = command(benches, "cost", cost)
    _add_common(parser)
    parser.add_argument("--methods", type=names, metavar="A,B", help="default: all")
    parser.add_argument(
        "--throughput",
        type=positive,
        metavar="TOKENS_PER_S",
        help="project from this rate; loads no weights",
    )
    parser.add_argument(
        "--run-below",
        type=int,
        default=0,
        metavar="TOKENS",
        help="also run the methods that cost less",
    )

    parser = command(benches, "study", study)
    parser.add_argument("name", metavar="NAME", help="a study; an unknown name lists them")
    _add_common(parser)
    parser.add_argument(
        "--method", default="paper", metavar="NAME", help="paper (default) or adaptive"
    )
    parser.add_argument(
        "--other", type=names, metavar="A,B", help="test folders for `ood`, models for `transfer`"
    )
    bench_speed.register(benches)


def _add_common(parser: ArgumentParser) -> None:
    parser.set_defaults(resumable=True)
    parser.add_argument(
        "folder",
        type=Path,
        metavar="DATA_DIR",
        help="train, dev and test files, or a DataICL task folder",
    )
    parser.add_argument(
        "--out", type=Path, required=True, metavar="FILE.json", help="the figure goes beside it"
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
        "pool-prompts": "random prompts for condacc, datamodels and topprompts (default: 1000)",
        "subsets": "of the paper's method (default: 100)",
        "many-shots": "most shots for many-shot (default: 32)",
    }.items():
        group.add_argument(f"--{name}", type=positive, metavar="N", help=text)
    group.add_argument(
        "--dataicl-prompts", action="store_true", help="allow unbalanced prompts, as DataICL does"
    )
    options.add_task(parser)
    options.add_engine(parser)


def _sizes(arguments: Namespace) -> tuple["Sample", "Protocol"]:
    from ameicl.bench.quality.arena import Protocol
    from ameicl.bench.quality.datasets import Sample
    from ameicl.data.writers import check_target

    check_target(arguments.out, arguments.overwrite, [".json"])
    check_target(arguments.out.with_suffix(".png"), arguments.overwrite)
    arguments.cache = arguments.cache or arguments.out.parent / "scores"
    given: dict[str, Any] = (_QUICK if arguments.quick else {}) | {
        k: v for k, v in vars(arguments).items() if v is not None
    }
    sample = Sample(*(given.get(f"{split}_size") for split in ("pool", "dev", "test")))
    return sample, Protocol(**{name: given[name] for name in vars(Protocol()) if name in given})


def _methods(arguments: Namespace) -> list[str]:
    from ameicl.bench.quality.methods import METHODS, check_names

    check_names(methods := arguments.methods or list(METHODS))
    return methods


def compare(arguments: Namespace) -> None:
    """Accuracy and cost of ameicl and the baselines, on the same engine and test prompts."""
    from ameicl.bench import output
    from ameicl.bench.quality import compare as comparison
    from ameicl.bench.quality.datasets import load_task

    (sample, protocol), methods, first = (
        _sizes(arguments),
        _methods(arguments),
        options.settings(arguments),
    )
    repeats = [replace(first, seed=first.seed + n) for n in range(arguments.repeats)]
    tasks = [load_task(arguments.folder, settings, sample) for settings in repeats]
    name = arguments.folder.resolve().name
    records: list[dict[str, Any]] = []
    with (
        options.engine_spec(arguments).opened() as engine,
        comparison.cached_scores(arguments.cache, engine) as store,
    ):
        for inputs, settings in zip(tasks, repeats, strict=True):
            arena = comparison.open_arena(inputs, engine, store, settings, protocol)
            records += comparison.compare(arena, name, methods, arguments.stable_rows)
    records = comparison.averaged(records)
    output.save(arguments.out, records)
    output.figure(
        arguments.out.with_suffix(".png"),
        {f"{name}, {engine.info.model}": output.accuracy_against_cost(records)},
    )
    figures = dict.fromkeys(("mean", "std", "worst", "single"), ".1f")
    print(output.table(records, {"method": "", "tokens": ",.0f", "seconds": ".1f", **figures}))
    print(f"R = {protocol.pool_prompts} pool prompts. Records are in {arguments.out}.")


def cost(arguments: Namespace) -> None:
    """Calls, tokens and GPU-hours of each method, measured or projected."""
    from ameicl.bench import output
    from ameicl.bench.counting import CountingEngine
    from ameicl.bench.quality import compare as comparison
    from ameicl.bench.quality.cost import costs
    from ameicl.bench.quality.datasets import load_task
    from ameicl.engine.encoding import Encoder
    from ameicl.scoring.store import Store

    (sample, protocol), methods, settings = (
        _sizes(arguments),
        _methods(arguments),
        options.settings(arguments),
    )
    if arguments.throughput and arguments.run_below:
        raise InputError("--throughput loads no model, so it cannot be combined with --run-below")
    inputs, spec = load_task(arguments.folder, settings, sample), options.engine_spec(arguments)
    source: Any = spec
    if arguments.throughput:
        source = CountingEngine(spec.checkpoint.info("none"), Encoder(spec.checkpoint.tokenizer))
    with source.opened() as engine:
        arena = comparison.open_arena(inputs, engine, Store(None), settings, protocol)
        devices = spec.gpus * (spec.workers or 1)
        records = list(
            costs(
                arena,
                arguments.folder.resolve().name,
                methods,
                arguments.throughput,
                arguments.run_below,
                devices,
            )
        )
    output.save(arguments.out, records)
    columns = {
        "calls": ",",
        "tokens": ",",
        "device_seconds": ",.1f",
        "projected_seconds": ",.1f",
        "device_hours": ".4f",
    }
    print(output.table(records, {"method": "", **columns, "projection": ""}))
    print(
        "Projections assume a {throughput} {tokens_per_second:,.0f} tokens/s.".format(**records[0])
    )


def study(arguments: Namespace) -> None:
    """Rerun one of the paper's studies."""
    from ameicl.bench import output
    from ameicl.bench.quality import studies, study_runner

    sample, protocol = _sizes(arguments)
    base = studies.Condition(
        arguments.folder,
        options.engine_spec(arguments),
        options.settings(arguments),
        sample,
        protocol,
    )
    chosen = studies.find(arguments.name)
    records = study_runner.run_study(
        chosen, base, arguments.other or [], arguments.cache, arguments.stable_rows
    )
    output.save(arguments.out, records)
    output.figure(
        arguments.out.with_suffix(".png"), study_runner.panels(chosen, records), width=7.5
    )
    print(output.table(records, study_runner.columns(records)))
