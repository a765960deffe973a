"""Progress in tokens, with the time remaining, on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from ameicl.run.scoring import Scoring
from ameicl.run.units import duration

_SECONDS_BETWEEN_LINES = 20


@contextmanager
def showing(scoring: Scoring, what: str, tokens: float, enabled: bool = True) -> Iterator[None]:
    """A bar in a terminal or notebook; in a log, a line now and then."""
    console = Console(stderr=True)
    live = console.is_terminal or console.is_jupyter
    columns = (
        TextColumn(what),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.description}"),
    )
    bar = Progress(*columns, console=console, transient=True, disable=not (enabled and live))
    task = bar.add_task("", total=tokens)
    start = printed = time.monotonic()
    done = computed = 0

    def advance(count: int, stored: bool) -> None:
        nonlocal done, computed, printed
        done, computed, now = done + count, computed + (0 if stored else count), time.monotonic()
        if computed:
            left = f"{duration(max(tokens - done, 0) * (now - start) / computed)} left"
            bar.update(task, completed=done, description=left)
            if enabled and not live and now - printed > _SECONDS_BETWEEN_LINES:
                printed = now
                console.print(f"{what}: {min(done / tokens, 1):.0%}, about {left}", highlight=False)

    outer, scoring.on_batch = scoring.on_batch, advance
    try:
        if enabled and live:
            bar.start()
        yield
    finally:
        scoring.on_batch = outer
        if enabled and live:
            bar.stop()
