"""Fresh prompts and queries from a data file, for the speed benchmarks."""

from dataclasses import dataclass

import numpy as np

from ameicl.bench.counting import CountingEngine
from ameicl.data.splits import usable
from ameicl.data.table import Source, read_table
from ameicl.data.task import infer_task
from ameicl.engine.encoding import Encoder
from ameicl.engine.factory import EngineSpec
from ameicl.engine.job import Job
from ameicl.programs.context import ContextWindow
from ameicl.programs.layout import Layout, with_defaults
from ameicl.run.settings import Settings


@dataclass(frozen=True)
class Load:
    prefixes: list[str]
    queries: list[str]
    labels: list[str]

    def job(self, encoder: Encoder) -> Job:
        choices = [tuple(self.labels)] * len(self.queries)
        parts = [encoder.calls(prefix, self.queries, choices) for prefix in self.prefixes]
        return Job([c for part in parts for c in part[0]], [s for part in parts for s in part[1]])


class Loads:
    def __init__(self, data: Source, spec: EngineSpec, settings: Settings) -> None:
        table = read_table(data, "pool")
        columns = (settings.text_column, settings.label_column)
        task = infer_task(
            [table],
            table,
            False,
            settings.template,
            next(iter(settings.instructions), None),
            *columns,
            settings.labels,
        )
        self.spec = spec
        self.encoder = Encoder(spec.checkpoint.tokenizer)
        self._layout = layout = Layout(with_defaults(task, chat=False), False, False)
        window = ContextWindow(layout, CountingEngine(spec.checkpoint.info("none"), self.encoder))
        self._shots = settings.shots or 4
        # With many shots, a prompt's long and short examples even out.
        answer = max(map(window.answer_tokens, task.labels))
        room = window.room([], min(self._shots + 1, 8), answer)
        self._examples = [
            window.shortened(e, room) for e in usable(task.examples(table), table.name)
        ]
        self._rng = np.random.default_rng(settings.seed)

    def draw(self, prompts: int, queries: int) -> Load:
        def some(count: int) -> list:
            chosen = self._rng.choice(
                len(self._examples), count, replace=count > len(self._examples)
            )
            return [self._examples[index] for index in chosen]

        layout = self._layout
        prefixes = [str(layout.prefix(some(self._shots))) for _ in range(prompts)]
        return Load(prefixes, list(map(layout.body, some(queries))), list(layout.answers))
