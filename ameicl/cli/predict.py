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
    parser.add_argument("--overwrite", action="store_true", help="replace the --out file")
    parser.add_argument(
        "--mode",
        default="best",
        metavar="NAME",
        help="best (default), prompt, neighbours or readout",
    )
    options.add_encoding(parser)
    parser.add_argument(
        "--no-offsets",
        dest="offsets",
        action="store_false",
        help="the fixed prompt, without its fitted label offsets",
    )
    options.add_spending(parser)
    options.add_engine(parser, "default: the run's own")


def predict(arguments: Namespace) -> None:
    """Label a file with a run's best mode."""
    from ameicl.run.predict import predict as predicted
    from ameicl.run.reopen import spec_of
    from ameicl.run.result import Run

    result = Run.load(arguments.folder)
    spec = spec_of(result, **options.engine_options(arguments))
    found = predicted(
        result,
        arguments.file,
        spec,
        arguments.offsets,
        mode=arguments.mode,
        encoding=arguments.encoding,
        out=arguments.out,
        overwrite=arguments.overwrite,
        budget=arguments.budget,
    )
    remarks = [f"Wrote {len(found.records):,} rows to {arguments.out}", f"mode {found.mode}"]
    counts = {"empty": found.empty, "shortened": found.shortened}
    counts |= {f"not labelled ({kind})": n for kind, n in found.skipped.items() if kind != "title"}
    counts["left out above the header"] = found.skipped.get("title", 0)
    remarks += [f"{n:,} {kind}" for kind, n in counts.items() if n]
    remarks += ["with label offsets"] if found.used_offsets else []
    remarks += [] if found.accuracy is None else [f"accuracy {found.accuracy:.1f}%"]
    print("; ".join(remarks) + ".")
