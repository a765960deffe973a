"""The `bench values` command."""

from argparse import Namespace
from typing import Any

from ameicl.cli import bench_options, options
from ameicl.cli.options import command, names, positive
from ameicl.errors import InputError


def register(benches: Any) -> None:
    parser = command(benches, "values", values)
    bench_options.add_common(parser)
    bench_options.add_methods(parser, "adaptive")
    parser.add_argument(
        "--repeats", type=positive, default=3, metavar="N", help="seeds, from --seed (default: 3)"
    )
    parser.add_argument(
        "--parts",
        type=names,
        metavar="A,B",
        help="of agreement, gap, effects, flips and prompt (default: all that apply)",
    )
    for name, text in {
        "held-out": "test on this many rows taken out of the pool, not on the test file",
        "gap-prompts": "prompts of the best tenth, and of the worst (default: 300)",
        "sample": "examples whose effects are found by brute force (default: 100)",
        "rounds": "prompts that show each of those (default: 100)",
    }.items():
        parser.add_argument(f"--{name}", type=positive, metavar="N", help=text)


def values(arguments: Namespace) -> None:
    """Whether methods' values repeat, predict real effects and find wrong labels."""
    from ameicl.bench import columns, output
    from ameicl.bench.quality.values.yardstick import PARTS, Sizes, Yardstick, check_parts

    sample, protocol = bench_options.prepare(arguments)
    methods, settings = bench_options.methods(arguments, ["adaptive"]), options.settings(arguments)
    parts = arguments.parts or [p for p in PARTS if p != "flips" or not settings.unlabelled]
    check_parts(parts)
    if "agreement" in (arguments.parts or ()) and arguments.repeats < 2:
        raise InputError("agreement needs --repeats 2 or more")
    seeds = range(settings.seed, settings.seed + arguments.repeats)
    with Yardstick.open(
        arguments.folder,
        options.engine_spec(arguments),
        arguments.cache,
        bench_options.sized(arguments, Sizes),
        settings,
        sample,
        protocol,
    ) as yardstick:
        task = {"task": arguments.folder.resolve().name}
        records = [task | yardstick.measure(method, seeds, parts) for method in methods]
    output.save(arguments.out, records)
    print(output.filled_table(records, columns.VALUES))
    print(f"Records are in {arguments.out}.")
