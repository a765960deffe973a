"""A result in a few lines of text."""

import re
import statistics
import textwrap

from ameicl.reporting.advice import advice, caption, figure, objective_name, table
from ameicl.reporting.mistakes import doubtful
from ameicl.run.result import Run
from ameicl.units import duration

_LINES_SHOWN = 12


def printable(text: str) -> str:
    """Users' text must not steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)


def _prompt_findings(result: Run) -> list[str]:
    """How good the fixed prompt is."""
    record, test, dev = result.record, result.record.test, result.record.dev
    name = "accuracy" if result.task.labels else objective_name(result)
    lines = []
    if test:
        others = {
            "with label offsets": test.accuracy_with_offsets,
            "by free generation": test.generated_accuracy,
            "for random prompts": test.random,
        }
        said = "".join(f", {figure(result, x)} {how}" for how, x in others.items() if x is not None)
        lines.append(
            f"Test {name} of the chosen prompt: {figure(result, test.accuracy)}{said} "
            f"({test.rows:,} rows)."
        )
    else:
        random = statistics.mean(dev.random_scores or dev.random_prompts)
        lines.append(
            f"Dev {objective_name(result)} of the chosen prompt: "
            f"{figure(result, dev.accuracy if dev.score is None else dev.score)}, "
            f"{figure(result, random)} for random prompts ({dev.rows:,} rows, which chose it)."
        )
    for entry in record.comparison:
        if entry.invalid:
            lines.append(f"Under free generation, {entry.invalid:.1f}% of answers are not a label.")
        if entry.vote_accuracy is not None:
            lines.append(
                f"The neighbours' labels alone, without the model, get {entry.vote_accuracy:.1f}%."
            )
    if len(record.instructions) > 1:
        lines.append(
            f"The best of {len(record.instructions)} instructions: {result.task.instruction!r}."
        )
    if changed := [
        pair for pair in zip(result.task.labels, record.words, strict=False) if pair[0] != pair[1]
    ]:
        lines.append(
            "The prompt writes labels as words, such as {1!r} for {0!r}.".format(*changed[0])
        )
    return lines


def findings(result: Run) -> list[str]:
    """Sentences on how good the prompt is, what it cost, and anything that the user should know."""
    record, test, lines = result.record, result.record.test, _prompt_findings(result)
    if not result.signal:
        lines.append(
            "No signal: the chosen prompt is not shown to beat both random prompts and a constant "
            "answer, so do not rely on it or on the values."
        )
    if count := len(doubtful(result)):
        rows = f"{count:,} row{'s' * (count > 1)}"
        lines.append(
            f"{rows} may have a wrong label; see label_doubt in values.csv, or the report."
        )
    more = f", and {record.comparison_tokens:,} to compare" if record.comparison_tokens else ""
    lines.append(
        f"Cost: {record.tokens:,} tokens in {record.calls:,} calls{more}; "
        f"{duration(record.seconds)}."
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
    rows = (
        f"rows {', '.join(map(str, result.record.prompt))}"
        if result.record.prompt
        else "no example"
    )
    lines = [f"Chosen prompt ({rows}):", *(f"    {line}" for line in shown), "", *findings(result)]
    if result.record.comparison:
        lines += ["", f"{caption(result)}:", *_aligned(table(result)), "", advice(result)]
    lines += [f"Results are in {result.path}."] if result.path else []
    return printable("\n".join(lines))


def _aligned(rows: list[list[str]]) -> list[str]:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join(["", title.ljust(first), *map(str.rjust, cells, widths)])
        for title, *cells in rows
    ]
