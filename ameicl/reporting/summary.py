"""A result in a few lines of text."""

import re
import textwrap

from ameicl.run.result import Run
from ameicl.units import duration

_LINES_SHOWN = 24


def printable(text: str) -> str:
    """Users' text must not steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def measure_name(result: Run) -> str:
    if result.task.labels:
        return "accuracy"
    metric = result.record.settings.as_json()["metric"]
    return "log-likelihood" if metric in (None, "loglik") else str(metric)


def figure(result: Run, number: float) -> str:
    return f"{number:.1f}%" if result.task.labels else f"{number:.2f}"


def findings(result: Run) -> list[str]:
    """Sentences on how good the prompt is, what it cost, and anything that the user should know."""
    record, name, test = result.record, measure_name(result), result.record.test
    lines = []
    optimistic = "; used to choose the prompt, so optimistic"
    for split, part, remark in (("Test", test, ""), ("Dev", record.dev, optimistic)):
        if part:
            random = (
                "" if part.random is None else f", random prompts {figure(result, part.random)}"
            )
            lines.append(
                f"{split} {name}: {figure(result, part.accuracy)}{random} "
                f"({part.rows:,} rows{remark})."
            )
    if test and test.accuracy_with_offsets is not None:
        lines.append(
            f"Test accuracy with label offsets: {figure(result, test.accuracy_with_offsets)}."
        )
    if not result.signal:
        lines.append(
            "No signal: the gain over random prompts is no more than luck would find on these "
            "queries, so do not rely on the values."
        )
    lines.append(
        f"Cost: {record.tokens:,} tokens, {record.calls:,} calls, {duration(record.seconds)}."
    )
    counts = dict(record.counts)
    total = f"Pool: {counts.pop('rows'):,} rows"
    lines.append("; ".join([total, *(f"{count:,} {kind}" for kind, count in counts.items())]) + ".")
    if test:
        remarks = {
            "also in the pool": test.also_in_pool,
            "not counted (empty, unlabelled or shown in the prompt)": test.left_out,
            "shortened": test.shortened,
        }
        if said := [f"{count:,} {remark}" for remark, count in remarks.items() if count]:
            lines.append(f"Test rows: {'; '.join(said)}.")
    if not result.task.labels and record.settings.metric is None:
        lines.append(
            "Most answers differ, so they count as free text; --metric accuracy makes them classes."
        )
    return lines + record.notes


def summary(result: Run) -> str:
    shown = [
        textwrap.shorten(line, 110, placeholder=" [...]")
        for line in printable(result.prompt).splitlines()
    ]
    if len(shown) > _LINES_SHOWN:
        shown[_LINES_SHOWN:] = [f"[{len(shown) - _LINES_SHOWN} more lines]"]
    heading = f"Chosen prompt (rows {', '.join(map(str, result.record.prompt))}):"
    where = [f"Results are in {result.path}."] if result.path else []
    return "\n".join([heading, *(f"    {line}" for line in shown), "", *findings(result), *where])
