"""The `predict` command."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from ameicl.cli import options


def register(commands: Any) -> None:
    parser = options.command_on_a_run(commands, "predict", predict)
    parser.add_argument("file", metavar="FILE")
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="FILE",
        help="CSV, TSV, JSON, JSONL, Parquet or xlsx",
    )
    parser.add_argument("--overwrite", action="store_true")
    parser.add_argument(
        "--no-offsets",
        dest="offsets",
        action="store_false",
        help="leave out the fitted label offsets",
    )
    options.add_engine(parser, "default: the run's own")


def predict(arguments: Namespace) -> None:
    """Label a file with a run's prompt."""
    from ameicl.data import writers
    from ameicl.run import evaluate as use
    from ameicl.run.predict import predict as predicted
    from ameicl.run.result import Result

    result = Result.load(arguments.folder)
    writers.check_target(arguments.out, arguments.overwrite, writers.SUFFIXES)
    spec = use.spec_of(result, **options.engine_options(arguments))
    found = predicted(result, arguments.file, spec, arguments.offsets)
    writers.write_records(arguments.out, found.records)
    remarks = [f"Wrote {len(found.records):,} rows to {arguments.out}"]
    remarks += [
        f"{n:,} {kind}" for kind, n in (("empty", found.empty), ("shortened", found.shortened)) if n
    ]
    remarks += ["with label offsets"] if found.used_offsets else []
    remarks += [] if found.accuracy is None else [f"accuracy {found.accuracy:.1f}%"]
    print("; ".join(remarks) + ".")
