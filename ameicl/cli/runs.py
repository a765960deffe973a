"""Commands that make a run folder, or use one."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from ameicl.cli import options
from ameicl.cli.options import command

EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M"


def register(commands: Any) -> None:
    parser = command(commands, "value", value)
    parser.set_defaults(resumable=True)
    parser.add_argument(
        "pool", metavar="POOL", help="CSV, TSV, JSON, JSONL, Parquet, xlsx or a dataset id"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="the run folder (needed unless --dry-run)"
    )
    parser.add_argument("--dev", metavar="FILE", help="default: held out from the pool")
    parser.add_argument(
        "--test", metavar="FILE", help="scored at the end; plays no part in any choice"
    )
    parser.add_argument(
        "--method", default="adaptive", metavar="NAME", help="adaptive (default) or paper"
    )
    parser.add_argument(
        "--budget",
        type=options.positive,
        metavar="TOKENS",
        help="never exceeded (default: a tenth of the paper's)",
    )
    parser.add_argument(
        "--metric",
        metavar="NAME",
        help="accuracy, macro-f1 (the default for uneven classes) or balanced-accuracy; "
        "for free text loglik, exact, bleu or rouge",
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="FILE", help="your own prompt, as text or JSON messages"
    )
    parser.add_argument(
        "--eps",
        type=float,
        metavar="X",
        help="size of the robustness step (default: suits the model)",
    )
    parser.add_argument(
        "--lambda",
        dest="robust_weight",
        type=float,
        default=1.0,
        metavar="X",
        help="weight of the robust value",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="only say how many tokens and how long"
    )
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument(
        "--update", action="store_true", help="the pool has changed: build on DIR's scores"
    )
    earlier.add_argument(
        "--restart", action="store_true", help="move DIR's run to DIR/earlier and start again"
    )
    options.add_task(parser)
    options.add_engine(parser)

    parser = command(commands, "example", example)
    parser.set_defaults(resumable=True)
    parser.add_argument("--out", type=Path, default=Path("runs/example"), metavar="DIR")
    options.add_engine(parser, f"default: {EXAMPLE_MODEL}")

    parser = options.command_on_a_run(commands, "evaluate", evaluate)
    parser.add_argument("--test", required=True, metavar="FILE")
    options.add_encoding(parser)
    parser.add_argument(
        "--prompts",
        type=options.positive,
        default=50,
        metavar="N",
        help="drawn from the stable set",
    )
    options.add_spending(parser)
    options.add_engine(parser, "default: the run's own")

    parser = options.command_on_a_run(commands, "export", export)
    parser.add_argument(
        "--format",
        required=True,
        metavar="NAME",
        help="text, messages, openai, langchain, dspy or lm-eval",
    )
    parser.add_argument("--out", type=Path, metavar="FILE", help="default: standard output")
    parser.add_argument("--overwrite", action="store_true")

    parser = options.command_on_a_run(commands, "report", report)
    parser.add_argument("--overwrite", action="store_true", help="replace another report.html")


def value(arguments: Namespace) -> None:
    """Value each example of a pool, and choose the best prompt."""
    from ameicl import api
    from ameicl.errors import InputError
    from ameicl.run import pipeline
    from ameicl.units import duration

    spec = options.engine_spec(arguments)
    if arguments.dry_run:
        settings = options.settings(arguments)
        plan = pipeline.forecast(arguments.pool, arguments.dev, spec, settings, arguments.test)
        cost = (
            f"up to {plan.tokens:,} tokens in about {plan.requests:,} requests"
            if plan.requests
            else f"about {plan.tokens + plan.comparison_tokens:,} tokens and "
            f"{duration(plan.seconds)}, projected from {plan.tokens_per_second:,.0f} tokens/s"
        )
        print(f"{plan.examples:,} examples, {plan.shots} shots: {cost}.")
    elif arguments.out is None:
        raise InputError("name the run folder with --out")
    else:
        files = (arguments.pool, arguments.dev, arguments.test)
        given = options.setting_options(arguments)
        given |= {"out": arguments.out, "update": arguments.update, "restart": arguments.restart}
        print(api.value(*files, engine=spec, **given))


def example(arguments: Namespace) -> None:
    """Run `value` on the small set of support tickets that comes with ameicl."""
    from ameicl import api

    arguments.model = arguments.model or EXAMPLE_MODEL
    pool, dev, test = (options.EXAMPLE / f"{name}.csv" for name in ("train", "dev", "test"))
    template = "Ticket: {text}\nTeam:"
    print(
        api.value(
            pool,
            dev,
            test,
            engine=options.engine_spec(arguments),
            out=arguments.out,
            template=template,
        )
    )


def evaluate(arguments: Namespace) -> None:
    """Test many prompts from a run's stable set: their mean, spread and worst."""
    from ameicl.data.files import write_text
    from ameicl.reporting.advice import figure, objective_name
    from ameicl.run.evaluate import evaluate as evaluated
    from ameicl.run.reopen import spec_of
    from ameicl.run.result import Run

    result = Run.load(arguments.folder)
    spec = spec_of(result, **options.engine_options(arguments))
    found = evaluated(
        result,
        arguments.test,
        spec,
        arguments.prompts,
        encoding=arguments.encoding,
        budget=arguments.budget,
    )
    size = f"{len(found['prompts'])} prompts on {found['rows']:,} rows"
    print(f"Stable set, {objective_name(result)} of {size}:")
    for name, part in (("In random order", found), ("In the chosen order", found["ordered"])):
        mean, worst = figure(result, part["mean"]), figure(result, part["worst"])
        print(f"  {name}: mean {mean}, std {part['std']:.1f}, worst {worst}.")
    print(f"Chosen prompt: {figure(result, found['chosen'])}.")
    path = arguments.folder / "evaluations.jsonl"
    write_text(path, (path.read_text("utf-8") if path.exists() else "") + json.dumps(found) + "\n")


def export(arguments: Namespace) -> None:
    """Write a run's prompt for another tool."""
    from ameicl.data.files import write_text
    from ameicl.data.writers import check_target
    from ameicl.integrations.export import export as exported
    from ameicl.run.result import Run

    text = exported(Run.load(arguments.folder), arguments.format)
    if arguments.out is None:
        sys.stdout.buffer.write(text.encode())
    else:
        check_target(arguments.out, arguments.overwrite)
        write_text(arguments.out, text)


def report(arguments: Namespace) -> None:
    """Write DIR/report.html, one self-contained page about a run."""
    from ameicl.data.files import write_text
    from ameicl.data.writers import check_target
    from ameicl.reporting.page import report as page
    from ameicl.run.folder import set_aside
    from ameicl.run.result import Run

    path, html = arguments.folder / "report.html", page(Run.load(arguments.folder))
    if path.is_file() and (present := path.read_bytes()) != html.encode():
        if arguments.overwrite or b"<title>ameicl: " not in present:
            check_target(path, arguments.overwrite)
        else:  # an earlier version's page, or an edited one
            set_aside(arguments.folder, (path.name,))
            print(f"The earlier page is kept in {arguments.folder / 'earlier'}.", file=sys.stderr)
    write_text(path, html)
    print(path)
