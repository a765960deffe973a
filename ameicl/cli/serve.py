"""The `serve` command."""

from argparse import Namespace
from typing import Any

from ameicl.cli import options
from ameicl.errors import require
from ameicl.server.limits import Limits


def register(commands: Any) -> None:
    parser = options.command(commands, "serve", serve)
    parser.add_argument(
        "--host", default="127.0.0.1", help="any other than loopback needs AMEICL_API_KEY"
    )
    parser.add_argument(
        "--port", type=int, default=8000, metavar="N", help="default: 8000; 0 takes a free one"
    )
    parser.add_argument(
        "--run",
        dest="folder",
        metavar="DIR",
        help="add POST /classify, with this run and its model",
    )
    for name, default in vars(Limits()).items():
        flag = f"--max-{name.replace('_', '-')}"
        parser.add_argument(
            flag,
            dest=name,
            type=options.positive,
            default=default,
            metavar="N",
            help=f"default: {default:,}",
        )
    options.add_engine(parser)


def serve(arguments: Namespace) -> None:
    """Serve prompt scoring over HTTP."""
    limits = Limits(**{name: getattr(arguments, name) for name in vars(Limits())})
    app = require("ameicl.server.app", "serve")
    if arguments.folder is None:
        return app.serve(options.engine_spec(arguments), arguments.host, arguments.port, limits)
    from ameicl.run.reopen import spec_for_mode, spec_of
    from ameicl.run.result import Run

    run = Run.load(arguments.folder)
    spec = spec_for_mode(run, spec_of(run, **options.engine_options(arguments)), run.record.mode)
    app.serve(spec, arguments.host, arguments.port, limits, run)
