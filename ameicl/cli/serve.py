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
    app.serve(options.engine_spec(arguments), arguments.host, arguments.port, limits)
