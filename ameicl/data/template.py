"""Templates: text with {field} places. Values go in once, and are never read as template text."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from ameicl.errors import InputError

_TOKEN = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")


def escape(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


@dataclass(frozen=True)
class Template:
    source: str

    @cached_property
    def parts(self) -> list[str]:
        """Literal text and field names in turn, starting and ending with literal text."""
        parts, at = [""], 0
        for match in _TOKEN.finditer(self.source):
            parts[-1] += self.source[at : match.start()]
            at = match.end()
            if match[1]:
                parts += [match[1].strip(), ""]
            elif len(match[0]) == 2:
                parts[-1] += match[0][0]
            else:
                raise InputError(
                    f"the template has a lone {match[0]!r}; double it to keep it as text"
                )
        parts[-1] += self.source[at:]
        if len(parts) == 1:
            raise InputError("the template has no field; put {text} where the text goes")
        return parts

    @cached_property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(self.parts[1::2]))

    def render(self, values: Mapping[str, str]) -> str:
        return "".join(values[part] if i % 2 else part for i, part in enumerate(self.parts))

    def field_of(self, cell: str) -> str:
        """A cell's text, less this template's own wording if the cell is already in it."""
        head, tail = self.parts[0], self.parts[-1]
        whole = cell.strip()
        framed = len(self.parts) == 3 and whole.startswith(head) and whole.endswith(tail)
        return whole[len(head) : len(whole) - len(tail)] if framed else whole

    def without_answer(self, *names: str) -> "Template":
        """Drop a final {label}: the answer always follows the template."""
        parts = self.parts
        if len(parts) > 3 and parts[-2] in names and not parts[-1].strip():
            parts = parts[:-2]
        if given_away := set(parts[1::2]) & set(names):
            raise InputError(f"{{{given_away.pop()}}} can only stand at the end of the template")
        written = (f"{{{part}}}" if i % 2 else escape(part) for i, part in enumerate(parts))
        return Template("".join(written).rstrip(" "))


def own_template(texts: Sequence[str], known_to_be_prompts: bool) -> Template | None:
    """The wording that all of these texts share, if they are prompts that end in an answer cue."""
    texts = [text.strip() for text in texts if text.strip()]
    start = os.path.commonprefix(texts)
    end = os.path.commonprefix([text[::-1] for text in texts])[::-1]
    cue = re.search(r"(\n[^\n]*|\s\S+):$", end)
    if len(set(texts)) < 2 or not (cue or known_to_be_prompts):
        return None
    head = re.match(r".*(: |\n)|", start, re.S)
    tail = cue[0] if cue else end[-1:] if end.endswith("?") else ""
    return Template(escape(head[0] if head else "") + "{text}" + escape(tail))
