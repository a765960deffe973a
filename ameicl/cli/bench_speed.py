"""The `bench` commands that time engines: speed, serve, scaling and gpu."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from ameicl.cli import options
from ameicl.cli.options import command, names, positive


def shapes(text: str) -> list[tuple[int, int]]:
    pairs = (name.lower().split("x") for name in names(text))
    return [(positive(prompts), positive(queries)) for prompts, queries in pairs]


def register(benches: Any) -> None:
    parser = command(benches, "speed", speed)
    _add_load(parser)
    parser.add_argument(
        "--shapes", type=shapes, default="10x100,100x4", metavar="PxQ,PxQ", help="prompts x queries"
    )
    parser.add_argument(
        "--peers",
        type=names,
        metavar="A,B",
        help="default: ameicl, ameicl-strings, plain, and vLLM if installed",
    )

    parser = command(benches, "serve", serve)
    _add_load(parser)
    parser.add_argument(
        "--url",
        action="append",
        required=True,
        help="a running ameicl or vLLM server; may be repeated",
    )
    parser.add_argument("--clients", type=positive, default=32, metavar="N")
    parser.add_argument(
        "--requests", type=positive, default=256, metavar="N", help="in each repeat"
    )

    _add_load(command(benches, "scaling", scaling))

    parser = command(benches, "gpu", gpu)
    parser.add_argument(
        "--shapes", type=names, metavar="A,B", help="default: gpt2-large, qwen3-0.6b, llama-3-8b"
    )
    parser.add_argument(
        "--device",
        default="cuda",
        metavar="D",
        help="cpu, with the shape `tiny`, tries the command itself",
    )
    _add_out(parser)


def _add_out(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, metavar="FILE.json", help="also write the records")
    parser.add_argument("--overwrite", action="store_true")


def _add_load(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        default=options.EXAMPLE / "train.csv",
        metavar="FILE",
        help="default: the embedded example",
    )
    parser.add_argument("--repeats", type=positive, default=3, metavar="N")
    _add_out(parser)
    options.add_task(parser)
    options.add_engine(parser)


def _check_out(arguments: Namespace) -> None:
    from ameicl.data.writers import check_target

    if arguments.out:
        check_target(arguments.out, arguments.overwrite, [".json"])


def _loads(arguments: Namespace) -> Any:
    from ameicl.bench.speed.loads import Loads

    _check_out(arguments)
    arguments.model = arguments.model or "openai-community/gpt2"
    return Loads(arguments.data, options.engine_spec(arguments), options.settings(arguments))


def _finish(arguments: Namespace, records: list[dict[str, Any]], *tables: dict[str, str]) -> None:
    from ameicl.bench import output
    from ameicl.bench.measure import environment

    for columns in tables:
        print(output.table([r for r in records if r.keys() >= columns.keys()], columns), end="\n\n")
    if arguments.out:
        data = (
            {"data": "/".join(Path(arguments.data).parts[-2:]), "shots": arguments.shots}
            if "data" in arguments
            else {}
        )
        output.save(arguments.out, [record | data | environment() for record in records])


def speed(arguments: Namespace) -> None:
    """Queries per second of the engine, vLLM and a plain transformers loop, side by side."""
    from ameicl.bench.speed import peers as bench

    loads, peers = _loads(arguments), arguments.peers or bench.default_peers()
    records = bench.speed(loads.spec, loads.draw, arguments.shapes, peers, arguments.repeats)
    rates = dict.fromkeys(("queries_per_s", "slowest", "fastest", "tokens_per_query"), ".1f")
    columns = {
        "shape": "",
        "peer": "",
        **rates,
        "our_lead": ".2f",
        "share_of_limit": ".0%",
        "peak_gb": ".1f",
    }
    _finish(arguments, [*records, bench.host_rate(loads)], columns, {"host_tokens_per_s": ",.0f"})


def serve(arguments: Namespace) -> None:
    """Throughput and latency of servers under many small requests, beside the engine in process."""
    from ameicl.bench.speed.serving import serving

    records = serving(
        _loads(arguments), arguments.url, arguments.clients, arguments.requests, arguments.repeats
    )
    _finish(
        arguments,
        records,
        {
            "peer": "",
            "queries_per_s": ".1f",
            "slowest": ".1f",
            "fastest": ".1f",
            "p50_ms": ".0f",
            "p99_ms": ".0f",
        },
    )


def scaling(arguments: Namespace) -> None:
    """Throughput of --workers Ray workers against one, and what the driver can feed."""
    from ameicl.bench.speed.scaling import scaling as bench

    records = bench(_loads(arguments), arguments.repeats)
    _finish(
        arguments,
        records,
        {"workers": "d", "tokens_per_s": ",.0f", "speedup": ".2f", "driver_tokens_per_s": ",.0f"},
    )


def gpu(arguments: Namespace) -> None:
    """The engine and the fused head on random-weight models of real shapes; needs no network."""
    from ameicl.bench.speed.gpu import gpu_bench

    _check_out(arguments)
    common = {"shape": "", "peer": ""}
    engines = {
        **common,
        "tokens_per_s": ",.0f",
        "queries_per_s": ",.1f",
        "share_of_limit": ".0%",
        "peak_gb": ".2f",
    }
    _finish(
        arguments,
        gpu_bench(arguments.shapes, arguments.device),
        engines,
        {**common, "head_ms": ".2f", "extra_gb": ".3f"},
    )
