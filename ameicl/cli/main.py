"""The entry point: parses arguments, and turns every expected failure into one line."""

import logging
import sys
from argparse import ArgumentParser
from collections.abc import Sequence

from ameicl.cli import bench, predict, runs, serve
from ameicl.errors import AmeiclError
from ameicl.process import tune_process
from ameicl.version import __version__


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="ameicl",
        description="Value examples as few-shot demonstrations, and find the best prompt.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (runs, predict, serve, bench):
        module.register(commands)
    return parser


def run(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    log = logging.getLogger("ameicl")
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)
    try:
        arguments.run(arguments)
    except (AmeiclError, OSError) as error:
        log.error("ameicl: %s", " ".join(str(error).splitlines()))
        return 1
    except KeyboardInterrupt:
        resumes = getattr(arguments, "resumable", False)
        log.error("ameicl: interrupted%s", "; the same command resumes" if resumes else "")
        return 130
    return 0


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # a legacy code page must not end a finished run
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    tune_process()
    sys.exit(run())
