"""A run as one self-contained HTML page."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader

from ameicl.reporting.advice import advice, caption, objective_name, table
from ameicl.reporting.mistakes import doubtful, mistakes
from ameicl.reporting.summary import findings
from ameicl.run.result import Run

_ERROR_BARS = 80
_SCATTERED = 2000
_MOST_DOUBTFUL = 100
_INK, _GREY = "#1f6feb", "#8b949e"
_pages = Environment(loader=PackageLoader("ameicl.reporting"), autoescape=True, trim_blocks=True)


def _svg(draw: Callable[[Any], None], width: float = 4.6, height: float = 3.0) -> str:
    """Figures hold numbers and our own words only, so they can go into the page unescaped."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ameicl", "font.size": 9}):
        canvas = Figure(figsize=(width, height), layout="constrained")
        axes = canvas.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes)
        text = io.StringIO()
        canvas.savefig(
            text, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"])
        )
    return text.getvalue()[text.getvalue().index("<svg") :]


def _valued(result: Run) -> list[dict[str, Any]]:
    return sorted(
        (row for row in result.rows if row["value"] == row["value"]), key=lambda row: -row["value"]
    )


def _charts(result: Run, rows: list[dict[str, Any]]) -> dict[str, str]:
    value, stderr, clean, robust = (
        np.array([row[name] for row in rows])
        for name in ("value", "stderr", "generalization", "robustness")
    )
    dev = result.record.dev

    def some(count: int) -> np.ndarray:
        return np.unique(np.linspace(0, len(rows) - 1, count).astype(int))

    def spread(axes: Any) -> None:
        axes.hist(
            dev.random_scores or dev.random_prompts,
            bins=14,
            color=_GREY,
            label=f"{len(dev.random_prompts)} random prompts",
        )
        axes.axvline(
            dev.accuracy if dev.score is None else dev.score,
            color=_INK,
            linewidth=2.5,
            label="chosen prompt",
        )
        axes.set(
            xlabel=f"dev {objective_name(result)} (%)" if result.task.labels else "dev score",
            ylabel="prompts",
        )
        axes.yaxis.get_major_locator().set_params(integer=True)
        axes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)

    def ranked(axes: Any) -> None:
        at = some(_ERROR_BARS)
        axes.axhline(0, color=_GREY, linewidth=0.8)
        axes.errorbar(
            at + 1, value[at], 1.645 * stderr[at], fmt=".", color=_INK, ecolor=_GREY, elinewidth=0.8
        )
        axes.set(xlabel="rank", ylabel="value, with 90% interval")

    def against(axes: Any) -> None:
        at = some(_SCATTERED)
        axes.plot(clean[at], robust[at], ".", color=_INK, alpha=0.4, markersize=4)
        axes.set(xlabel="clean value", ylabel="robust value")

    charts = {
        "The chosen prompt beside random ones": _svg(spread),
        "Values and their uncertainty": _svg(ranked),
    }
    return (
        charts if np.isnan(robust).all() else charts | {"Clean against robust value": _svg(against)}
    )


def _overview(result: Run) -> dict[str, Any]:
    """What the page and a notebook both show."""
    compared = (
        {"caption": caption(result), "table": table(result), "advice": advice(result)}
        if result.record.comparison
        else None
    )
    turns = result.messages if result.record.settings.chat else None
    return {
        "prompt": result.prompt,
        "turns": turns,
        "findings": findings(result),
        "comparison": compared,
    }


def report(result: Run) -> str:
    """The page's HTML."""
    rows, suspects = _valued(result), doubtful(result)
    numbers = ("value", "stderr", "generalization", "robustness")
    examples = [
        [
            row["row"],
            row["text"],
            row["label"],
            *(round(row[n], 2) if row[n] == row[n] else None for n in numbers),
            row["shown"],
        ]
        for row in rows
    ]
    return _pages.get_template("report.html").render(
        record=result.record,
        mistakes=mistakes(result),
        doubtful=suspects[:_MOST_DOUBTFUL],
        doubtful_count=len(suspects),
        charts=_charts(result, rows) if rows else {},
        examples=examples,
        **_overview(result),
    )


def notebook_view(result: Run) -> str:
    rows = _valued(result)
    ends = rows if len(rows) <= 10 else rows[:5] + rows[-5:]
    return _pages.get_template("notebook.html").render(rows=ends, **_overview(result))
