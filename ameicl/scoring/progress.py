"""Progress in tokens, with the time remaining, on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from ameicl.scoring.scorer import ProgramScorer
from ameicl.units import duration

_SECONDS_BETWEEN_LINES = 20


@contextmanager
def showing(
    scorer: ProgramScorer, what: str, tokens: float, enabled: bool = True, capped: bool = False
) -> Iterator[None]:
    """A bar in a terminal or notebook; in a log, a line now and then.

    `tokens` are the necessary ones, and the engine is expected to go on exceeding them as it has so
    far, unless they are `capped` by a budget.
    """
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
    surplus_before = scorer.engine.surplus_tokens

    def advance(count: int, stored: bool) -> None:
        nonlocal done, computed, printed
        done, computed, now = done + count, computed + (0 if stored else count), time.monotonic()
        if computed:
            surplus = 0 if capped else scorer.engine.surplus_tokens - surplus_before
            total = tokens * computed / max(computed - surplus, 1)
            left = f"{duration(max(total - done, 0) * (now - start) / computed)} left"
            bar.update(task, total=total, completed=done, description=left)
            if enabled and not live and now - printed > _SECONDS_BETWEEN_LINES:
                printed = now
                console.print(f"{what}: {min(done / total, 1):.0%}, about {left}", highlight=False)

    outer, scorer.on_batch = scorer.on_batch, advance
    try:
        if enabled and live:
            bar.start()
        yield
    finally:
        scorer.on_batch = outer
        if enabled and live:
            bar.stop()
