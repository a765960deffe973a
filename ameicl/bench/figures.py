"""Records as figures, in PNG, SVG or PDF."""

import io
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ameicl.bench.output import Records
from ameicl.data.files import write_bytes

Panels = Mapping[str, Callable[[Any], None]]  # a title, and what draws on that panel's axes
_OURS, _OTHERS, _FAINT = "#1f6feb", "#57606a", "#d1d9e0"


def save(path: Path, *rows: Panels, width: float = 6.0) -> None:
    """In the format that the file's name asks for."""
    from matplotlib.figure import Figure

    columns = max(map(len, rows))
    canvas = Figure(figsize=(width * columns, 4.4 * len(rows)), layout="constrained")
    for row, panels in enumerate(rows):
        for column, (title, draw) in enumerate(panels.items()):
            axes = canvas.add_subplot(len(rows), columns, row * columns + column + 1)
            axes.spines[["top", "right"]].set_visible(False)
            axes.set_title(title, parse_math=False, fontsize=10)
            draw(axes)
    canvas.savefig(data := io.BytesIO(), format=path.suffix[1:], dpi=110)
    write_bytes(path, data.getvalue())


def accuracy_against_cost(records: Records, title: str) -> Panels:
    """A panel for each kind of figure that the records have, so that like meets like."""
    kinds = {
        "the chosen prompt, with its 95% interval": ("single", _single_error),
        "mean and std of the method's prompts": ("mean", lambda r: r["std"] or 0),
        "the stable set in the method's own order": ("ordered_mean", lambda r: r["ordered_std"]),
    }
    return {
        f"{title}\n{kind}": partial(_draw, [(r["method"], r["tokens"], r[y], bar(r)) for r in some])
        for kind, (y, bar) in kinds.items()
        if (some := [record for record in records if record.get(y) is not None])
    }


def _single_error(record: dict[str, Any]) -> float:
    """From the sample of test rows and, with repeats, that of seeds."""
    variance = record["single"] * (100 - record["single"]) / record["test_rows"]
    if len(singles := record.get("singles", ())) > 1:
        variance += np.var(singles, ddof=1) / len(singles)
    return float(1.96 * np.sqrt(variance))


def _draw(points: list[tuple[str, float, float, float]], axes: Any) -> None:
    """Points are (method, tokens, accuracy, error). Names move up until they are clear."""
    floor = min((tokens for _, tokens, _, _ in points if tokens), default=10) / 3
    top = max(y + error for _, _, y, error in points)
    gap = (top - min(y - error for _, _, y, error in points) or 1) / 24
    placed: list[tuple[float, float]] = []
    for method, tokens, y, error in sorted(points, key=lambda point: point[2]):
        x, colour = max(tokens, floor), _OURS if method == "adaptive" else _OTHERS
        axes.errorbar(x, y, error, fmt="o", color=colour, elinewidth=0.7, capsize=2)
        height = max([y, *(other + gap for at, other in placed if abs(np.log10(at / x)) < 0.75)])
        placed.append((x, height))
        line = {"arrowstyle": "-", "color": _FAINT} if height > y + gap / 2 else None
        style = {"color": colour, "fontsize": 8, "va": "center", "parse_math": False}
        axes.annotate(method, (x, y), (x * 1.25, height), arrowprops=line, **style)
    axes.set(
        xscale="log",
        xlabel="tokens computed to choose (leftmost: none)",
        ylabel="test accuracy (%)",
    )
    axes.set_xlim(floor / 1.5, 6 * max(x for x, _ in placed))
    axes.set_ylim(top=max(top, *(height for _, height in placed)) + gap)
