"""The `bench` command."""

from typing import Any

from ameicl.cli import bench_compare, bench_speed, bench_values


def register(commands: Any) -> None:
    about = "Compare methods, values, costs and speed."
    benches = commands.add_parser("bench", help=about, description=about).add_subparsers(
        metavar="BENCH", required=True
    )
    for module in (bench_compare, bench_values, bench_speed):
        module.register(benches)
