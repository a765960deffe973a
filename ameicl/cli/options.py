"""Options that several commands share."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ameicl.errors import InputError

if TYPE_CHECKING:
    from ameicl.engine.factory import EngineSpec
    from ameicl.run.settings import Settings

EXAMPLE = Path(__file__).parent.parent / "example"


def command(commands: Any, name: str, run: Callable[[Namespace], None]) -> ArgumentParser:
    """A subcommand that `run`'s docstring describes."""
    parser: ArgumentParser = commands.add_parser(
        name, help=run.__doc__, description=run.__doc__, allow_abbrev=False
    )
    parser.set_defaults(run=run)
    return parser


def command_on_a_run(commands: Any, name: str, run: Callable[[Namespace], None]) -> ArgumentParser:
    parser = command(commands, name, run)
    parser.add_argument("folder", type=Path, metavar="DIR", help="a run folder")
    return parser


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise ValueError(text)
    return number


def names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def escaped(text: str) -> str:
    """Shells make it hard to type a line break, so a backslash and n stands for one."""
    return "\\".join(part.replace("\\n", "\n").replace("\\t", "\t") for part in text.split("\\\\"))


def add_engine(
    parser: ArgumentParser, model_help: str = "Hugging Face id, folder, or name at an endpoint"
) -> None:
    group = parser.add_argument_group("model and engine")
    group.add_argument("--model", metavar="NAME", help=model_help)
    group.add_argument(
        "--engine", default="auto", metavar="E", help="auto, hf, vllm or a server's URL"
    )
    group.add_argument(
        "--dtype", default="auto", metavar="T", help="auto, bfloat16, float16 or float32"
    )
    group.add_argument("--revision", metavar="REV", help="branch, tag or commit of the model")
    group.add_argument(
        "--local-copy", metavar="NAME", help="a folder or id that holds a vLLM server's model"
    )
    group.add_argument(
        "--trust-remote-code", action="store_true", help="run the model repository's own code"
    )
    group.add_argument("--device", metavar="D", help="cpu, cuda or mps (default: the best present)")
    group.add_argument(
        "--gpus",
        type=positive,
        default=1,
        metavar="N",
        help="GPUs that one copy of the model needs",
    )
    group.add_argument(
        "--workers", type=positive, metavar="N", help="copies of the model, as Ray actors"
    )
    group.add_argument("--ray-address", metavar="ADDRESS", help="an existing Ray cluster")


def add_spending(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--budget", type=positive, metavar="TOKENS", help="the most to spend on a chat endpoint"
    )


def add_encoding(parser: Any) -> None:
    parser.add_argument(
        "--encoding", metavar="NAME", help="of text files that are not Unicode, such as cp1252"
    )


def add_task(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("data and prompt")
    add_encoding(group)
    group.add_argument(
        "--template",
        type=escaped,
        metavar="T",
        help=r"such as 'Review: {text}\nSentiment:'; any column can be a field",
    )
    group.add_argument(
        "--instruction",
        type=escaped,
        action="append",
        metavar="TEXT",
        help="stands once, before the examples; several are raced",
    )
    group.add_argument("--text-column", metavar="NAME", help="default: found by its name")
    group.add_argument("--label-column", metavar="NAME", help="default: found by its name")
    group.add_argument(
        "--labels", metavar="MAP", help="words for the labels, such as 0=negative,1=positive"
    )
    group.add_argument(
        "--answer-as",
        metavar="HOW",
        help="how answers name their options: text, letter, name, from-0, from-1 or mixed",
    )
    group.add_argument(
        "--chat",
        action=BooleanOptionalAction,
        help="use the chat template (default: if there is one)",
    )
    group.add_argument(
        "--shots",
        type=int,
        metavar="M",
        help="examples in a prompt (default: 4 for two labels, else one a label)",
    )
    group.add_argument(
        "--unlabelled", action="store_true", help="the pool has no labels; dev and test do"
    )
    group.add_argument(
        "--pairing",
        default="random",
        metavar="P",
        help="give unlabelled texts a random label, all labels, or the model's guess",
    )
    group.add_argument("--embedder", metavar="NAME", help="a sentence-transformers model, or tfidf")
    group.add_argument("--seed", type=int, default=0, metavar="N")


def _given(arguments: Namespace, kind: Any) -> dict[str, Any]:
    return {f.name: getattr(arguments, f.name) for f in fields(kind) if hasattr(arguments, f.name)}


def engine_options(arguments: Namespace) -> dict[str, Any]:
    from ameicl.engine.factory import EngineSpec

    return _given(arguments, EngineSpec)


def engine_spec(arguments: Namespace) -> "EngineSpec":
    from ameicl.engine.factory import EngineSpec

    return EngineSpec(**engine_options(arguments))


def setting_options(arguments: Namespace) -> dict[str, Any]:
    from ameicl.run.settings import Settings

    options = _given(arguments, Settings)
    if arguments.labels:
        pairs = [pair.rpartition("=") for pair in arguments.labels.split(",")]
        if not all(raw.strip() for raw, _, _ in pairs):
            raise InputError(
                f"--labels must look like 0=negative,1=positive, not {arguments.labels!r}"
            )
        options["labels"] = {raw.strip(): word for raw, _, word in pairs}
    return options


def settings(arguments: Namespace) -> "Settings":
    from ameicl.run.settings import Settings

    return Settings(**setting_options(arguments))
