"""Records as a JSON file, a table and a figure."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ameicl.data.files import write_text

Records = Sequence[dict[str, Any]]


def save(path: Path, records: Records) -> None:
    def plain(value: Any) -> Any:
        if isinstance(value, np.generic | np.ndarray):
            return plain(value.tolist())
        if isinstance(value, dict):
            return {key: plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return (
            (float(f"{value:.6g}") if np.isfinite(value) else None)
            if isinstance(value, float)
            else value
        )

    write_text(path, "[\n" + ",\n".join(json.dumps(plain(record)) for record in records) + "\n]\n")


def table(records: Records, columns: Mapping[str, str]) -> str:
    """A Markdown table, aligned for a terminal. `columns` maps each key to its format."""
    rows = [[name.replace("_", " ") for name in columns]]
    rows += [
        [
            "" if r.get(k) is None else format(r[k], spec).replace("\n", "\\n")
            for k, spec in columns.items()
        ]
        for r in records
    ]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(
        1,
        [
            "-" * (w - 1) + (":" if spec else "-")
            for w, spec in zip(widths, columns.values(), strict=True)
        ],
    )
    align = [str.rjust if spec else str.ljust for spec in columns.values()]
    return "\n".join(
        "| " + " | ".join(a(c, w) for a, c, w in zip(align, row, widths, strict=True)) + " |"
        for row in rows
    )


def figure(path: Path, panels: Mapping[str, Callable[[Any], None]], width: float = 6.0) -> None:
    from matplotlib.figure import Figure

    canvas = Figure(figsize=(width * len(panels), 4.4), layout="constrained")
    for axes, (title, draw) in zip(
        canvas.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(title, parse_math=False)
        draw(axes)
    canvas.savefig(path, dpi=110)


def accuracy_against_cost(records: Records) -> Callable[[Any], None]:
    """Each method's single prompt, or its stable set's mean where it names no single prompt."""

    def draw(axes: Any) -> None:
        floor = min((r["tokens"] for r in records if r["tokens"]), default=10) / 3
        points = [
            (max(r["tokens"], floor), r["mean"] if r["single"] is None else r["single"], r)
            for r in records
        ]
        gap = (np.ptp([y for _, y, _ in points]) or 1) / 24
        placed: list[tuple[float, float]] = []
        for x, y, record in sorted(points, key=lambda point: point[1]):
            colour = "#1f6feb" if record["method"] == "adaptive" else "#57606a"
            axes.plot(
                x, y, "o", color=colour, fillstyle="none" if record["single"] is None else "full"
            )
            height = max(
                [y, *(other + gap for at, other in placed if abs(np.log10(at / x)) < 0.75)]
            )
            placed.append((x, height))
            line = {"arrowstyle": "-", "color": "#d1d9e0"} if height > y + gap / 2 else None
            axes.annotate(
                record["method"],
                (x, y),
                (x * 1.25, height),
                color=colour,
                fontsize=8,
                va="center",
                arrowprops=line,
            )
        axes.plot([], [], "o", color="#57606a", label="the chosen prompt")
        axes.plot(
            [], [], "o", color="#57606a", fillstyle="none", label="mean of the method's prompts"
        )
        axes.legend(fontsize=8, loc="upper left")
        axes.set(
            xscale="log",
            xlabel="tokens computed to choose (leftmost: none)",
            ylabel="test accuracy (%)",
        )
        axes.set_xlim(floor / 1.5, 6 * max(x for x, _, _ in points))
        axes.set_ylim(top=max(height for _, height in placed) + 2 * gap)

    return draw
