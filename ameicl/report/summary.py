"""A result in a few lines of text."""

import re
import textwrap
from typing import TYPE_CHECKING

from ameicl.units import duration

if TYPE_CHECKING:
    from ameicl.run.result import Result

_LINES_SHOWN = 24


def printable(text: str) -> str:
    """Users' text must not steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def measure_name(result: "Result") -> str:
    metric = result.about["settings"]["metric"]
    return (
        "accuracy"
        if result.task.labels
        else "log-likelihood"
        if metric in (None, "loglik")
        else metric
    )


def figure(result: "Result", number: float) -> str:
    return f"{number:.1f}%" if result.task.labels else f"{number:.2f}"


def findings(result: "Result") -> list[str]:
    """Sentences on how good the prompt is, what it cost, and anything that the user should know."""
    about, name = result.about, measure_name(result)
    lines = []
    for split, remark in (("test", ""), ("dev", "; used to choose the prompt, so optimistic")):
        if part := about.get(split):
            random = (
                f", random prompts {figure(result, part['random'])}" if "random" in part else ""
            )
            lines.append(
                f"{split.title()} {name}: {figure(result, part['accuracy'])}{random} "
                f"({part['rows']:,} rows{remark})."
            )
    test = about.get("test", {})
    if "accuracy_with_offsets" in test:
        lines.append(
            f"Test accuracy with label offsets: {figure(result, test['accuracy_with_offsets'])}."
        )
    if not result.signal:
        lines.append(
            "No signal: the gain over random prompts is no more than luck would find on these "
            "queries, so do not rely on the values."
        )
    lines.append(
        f"Cost: {about['tokens']:,} tokens, {about['calls']:,} calls, {duration(about['seconds'])}."
    )
    counts = dict(about["counts"])
    total = f"Pool: {counts.pop('rows'):,} rows"
    lines.append("; ".join([total, *(f"{count:,} {kind}" for kind, count in counts.items())]) + ".")
    remarks = {
        "also_in_pool": "also in the pool",
        "left_out": "not counted (empty, unlabelled or shown in the prompt)",
        "shortened": "shortened",
    }
    if said := [f"{test[key]:,} {remark}" for key, remark in remarks.items() if test.get(key)]:
        lines.append(f"Test rows: {'; '.join(said)}.")
    if not result.task.labels and about["settings"]["metric"] is None:
        lines.append(
            "Most answers differ, so they count as free text; --metric accuracy makes them classes."
        )
    return lines + list(about["notes"])


def summary(result: "Result") -> str:
    shown = [
        textwrap.shorten(line, 110, placeholder=" [...]")
        for line in printable(result.prompt).splitlines()
    ]
    if len(shown) > _LINES_SHOWN:
        shown[_LINES_SHOWN:] = [f"[{len(shown) - _LINES_SHOWN} more lines]"]
    heading = f"Chosen prompt (rows {', '.join(map(str, result.about['prompt']))}):"
    where = [f"Results are in {result.path}."] if result.path else []
    return "\n".join([heading, *(f"    {line}" for line in shown), "", *findings(result), *where])
