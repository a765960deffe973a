"""The user's own prompt, as a program that is measured beside the chosen one."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ameicl.data import limits
from ameicl.data.task import Example
from ameicl.data.template import escape
from ameicl.data.text_files import decode
from ameicl.engine.base import Engine, Messages, Turn
from ameicl.errors import InputError, first_line
from ameicl.programs.context import ContextWindow
from ameicl.programs.layout import Layout
from ameicl.programs.program import Generated, Program, Restricted

_MOST_BYTES = 8 << 20
_FEWEST_ROW_TOKENS = 16
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_FILE_NAME = re.compile(r"[^\s{]+|[^\n{]+\.(txt|md|json|prompt)", re.I)
_STARTS_AS_MESSAGES = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|content|model|messages)["']""")


@dataclass(frozen=True)
class Baseline:
    """A text is one user turn, with `is_text` set."""

    turns: tuple[Turn, ...]
    is_text: bool = False


def read_baseline(
    source: str | os.PathLike[str] | Messages, encoding: str | None = None
) -> Baseline:
    """`source` is a file, or what one would hold: a text, or chat messages."""
    is_file = isinstance(source, os.PathLike) or (
        isinstance(source, str) and (os.path.isfile(source) or _FILE_NAME.fullmatch(source))
    )
    name = f"the baseline {source}" if is_file else "the baseline"
    try:
        if not isinstance(source, str | os.PathLike):
            return _from_messages(source)
        if not is_file:
            return _from_text(str(source))
        with Path(source).open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        limits.check(len(data), _MOST_BYTES, "bytes")
        text = decode(data, encoding).replace("\r\n", "\n") if data else ""
        return _from_text(text, Path(source).suffix.lower() == ".json")
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"cannot use {name}: {error}") from None


def _from_text(text: str, is_json: bool = False) -> Baseline:
    if not text.strip():
        raise InputError("it is empty")
    if not (is_json or _STARTS_AS_MESSAGES.match(text)):
        return Baseline((Turn("user", text),), is_text=True)
    try:
        return _from_messages(json.loads(text))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"it is not valid JSON ({first_line(error)})") from None


def _from_messages(messages: Any) -> Baseline:
    """A list of messages, or a request body that holds one."""
    messages = messages.get("messages") if isinstance(messages, dict) else messages
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('it must be a list such as [{"role": "user", "content": "{text}"}]')
    turns = []
    for number, message in enumerate(messages, start=1):
        try:
            content = message["content"]
            if not isinstance(content, str):
                content = "\n".join(part["text"] for part in content)
            turns.append(Turn(_ROLES[message["role"]], content))
        except (KeyError, TypeError):
            raise InputError(
                f"message {number} needs a role (system, user or assistant) and text as its content"
            ) from None
    _check_places(turns, ["text"])
    return Baseline(tuple(turns))


def _places(fields: Sequence[str]) -> re.Pattern[str]:
    """Matches {field}, and {{field}} as other tools write it."""
    return re.compile(r"\{(\{)? *(" + "|".join(map(re.escape, fields)) + r") *\}(?(1)\})")


def _check_places(turns: Sequence[Turn], fields: Sequence[str]) -> None:
    for number, turn in enumerate(turns, start=1):
        place = _places(fields).search(turn.content)
        if place and (number < len(turns) or turn.role != "user"):
            raise InputError(
                f"the baseline's message {number} has {place[0]}, which can only stand in the "
                "last message, and that must be the user's"
            )


def baseline_program(
    baseline: Baseline, layout: Layout, answer_tokens: int, engine: Engine
) -> Program:
    """`layout` is the run's. A baseline with no place for the row is followed by its template."""
    fields, turns = [*layout.template.fields, "text"], list(baseline.turns)
    _check_places(turns, fields)
    if baseline.is_text:  # refuses text that holds a chat template's control tokens
        next(engine.requests([turns[0].content], [""], ["?"]))
    if _places(fields).search(turns[-1].content):
        template = _template(turns.pop().content, layout)
    else:
        template = layout.template.source
        if baseline.is_text and layout.chat:
            turns = [Turn("system", turns[0].content.strip())]
        elif turns[-1].role == "user":
            text = turns.pop().content
            template = escape(text if text.endswith("\n") else text + "\n\n") + template
    if not layout.chat:
        endings = {"system": "\n\n", "user": layout.space, "assistant": "\n"}
        template, turns = escape("".join(t.content + endings[t.role] for t in turns)) + template, []
    elif turns and turns[0].role == "system" and not layout.system_role:
        opening = turns.pop(0).content + "\n\n"
        if turns:
            turns[0] = turns[0]._replace(content=opening + turns[0].content)
        else:
            template = escape(opening) + template
    task = replace(layout.task, template=template, instruction="")
    own = Layout(task, layout.chat, layout.system_role, earlier_turns=tuple(turns))
    window = ContextWindow(own, engine)
    answer_tokens = max([answer_tokens, *map(window.answer_tokens, task.labels)])
    wording = window.body_tokens(Example(0, dict.fromkeys(fields, ""), None, ""))
    if window.room([], 1, answer_tokens) - wording < _FEWEST_ROW_TOKENS:
        raise InputError(
            f"the baseline leaves no room for a row in the {engine.info.context} tokens that "
            f"{engine.info.model} reads; shorten it"
        )
    return Program(own, [], answer_tokens, Restricted() if task.labels else Generated())


def _template(text: str, layout: Layout) -> str:
    """The text as a template. If {text} is its only place, that stands for the whole row."""
    fields = layout.template.fields
    # An editor ends the file with a line break, which is no part of a cue such as "Label:".
    parts = _places([*fields, "text"]).split(text.removesuffix("\n").rstrip(" "))
    texts, names = parts[::3], parts[2::3]
    places = {name: f"{{{name}}}" for name in fields}
    if set(names) == {"text"} or "text" not in places:
        places["text"] = "\n".join(places.values())
    filled = (places[name] + escape(after) for name, after in zip(names, texts[1:], strict=True))
    return escape(texts[0]) + "".join(filled)
