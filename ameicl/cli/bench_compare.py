"""The `bench` commands that compare methods: compare, cost and study."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from ameicl.cli import bench_options, options
from ameicl.cli.options import command, names, positive
from ameicl.errors import InputError


def register(benches: Any) -> None:
    parser = command(benches, "compare", compare)
    bench_options.add_common(parser)
    bench_options.add_methods(parser, "all")
    bench_options.add_figure(parser)
    parser.add_argument(
        "--repeats", type=positive, default=1, metavar="N", help="seeds to average over"
    )

    parser = command(benches, "cost", cost)
    bench_options.add_common(parser)
    bench_options.add_methods(parser, "all")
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
    bench_options.add_common(parser)
    bench_options.add_figure(parser)
    parser.add_argument(
        "--method", default="paper", metavar="NAME", help="paper (default) or adaptive"
    )
    parser.add_argument(
        "--other", type=names, metavar="A,B", help="test folders for `ood`, models for `transfer`"
    )


def compare(arguments: Namespace) -> None:
    """Accuracy and cost of ameicl and the baselines, on the same engine and test prompts."""
    from ameicl.bench import columns, figures, output
    from ameicl.bench.quality import compare as comparison
    from ameicl.bench.quality.datasets import load_task

    sample, protocol = bench_options.prepare(arguments)
    methods, first = bench_options.methods(arguments), options.settings(arguments)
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
    panels = figures.accuracy_against_cost(records, f"{name}, {engine.info.model}")
    if panels:
        figures.save(bench_options.figure_path(arguments), panels)
    print(output.filled_table(records, columns.COMPARE | {"seconds": ".1f"}))
    print(f"R = {protocol.pool_prompts} pool prompts. Records are in {arguments.out}.")


def cost(arguments: Namespace) -> None:
    """Calls, tokens and GPU-hours of each method, measured or projected."""
    from ameicl.bench import columns, output
    from ameicl.bench.counting import CountingEngine
    from ameicl.bench.quality import compare as comparison
    from ameicl.bench.quality.cost import costs
    from ameicl.bench.quality.datasets import load_task
    from ameicl.engine.encoding import Encoder
    from ameicl.scoring.store import Store

    sample, protocol = bench_options.prepare(arguments)
    methods, settings = bench_options.methods(arguments), options.settings(arguments)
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
    print(output.table(records, columns.COST | {"projection": ""}))
    print(
        "Projections assume a {throughput} {tokens_per_second:,.0f} tokens/s.".format(**records[0])
    )


def study(arguments: Namespace) -> None:
    """Rerun one of the paper's studies."""
    from ameicl.bench import columns, figures, output
    from ameicl.bench.quality import studies, study_runner

    sample, protocol = bench_options.prepare(arguments)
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
    panels = study_runner.panels(chosen, records)
    figures.save(bench_options.figure_path(arguments), panels, width=7.5)
    print(output.filled_table(records, columns.EXAMPLES if chosen.per_example else columns.STUDY))
