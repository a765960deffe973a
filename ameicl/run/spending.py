"""What a command may spend on a chat endpoint: it is told first, agreed to, and then held to.

On any other engine, nothing here has an effect.
"""

import hashlib
import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from ameicl.data.task import Example
from ameicl.engine.backends.endpoint.meter import PROBE_TOKENS, Meter
from ameicl.engine.base import Engine
from ameicl.errors import InputError
from ameicl.programs.layout import Layout
from ameicl.programs.program import Program
from ameicl.run.experiment import Experiment
from ameicl.valuation.problem import BudgetTooSmall

if TYPE_CHECKING:
    from ameicl.engine.backends.endpoint.engine import EndpointEngine

log = logging.getLogger("ameicl")

_CHECK_CALLS = 4  # of `checks.label_mass_notes`


class Quote(NamedTuple):
    tokens: int  # at most, as the server counts them
    requests: int

    def __str__(self) -> str:
        return f"up to {self.tokens:,} tokens in about {self.requests:,} requests"


def endpoint_of(engine: Engine) -> "EndpointEngine | None":
    # Importing the class would slow the start of every other run.
    return cast("EndpointEngine", engine) if hasattr(engine, "meter") else None


def within_budget(unlimited: Experiment, budget: int, test: Sequence[Example] | None) -> Experiment:
    """An experiment whose search leaves room in the budget for the rest of the command."""
    beside = _beside_the_search(unlimited, test).tokens
    try:
        unlimited.method.check_budget(unlimited.valuation, budget - beside)
    except BudgetTooSmall as error:
        raise BudgetTooSmall(budget, error.least + beside, error.purpose) from None
    settings = replace(unlimited.settings, budget=budget)
    return replace(unlimited, settings=settings, clean_budget=budget - beside)


def quote_valuation(experiment: Experiment, test: Sequence[Example] | None) -> Quote | None:
    """All that `value` sends: the search, and what comes before and after it."""
    if not endpoint_of(experiment.pool.engine):
        return None
    pool, beside = experiment.pool, _beside_the_search(experiment, test)
    search = experiment.clean_budget or experiment.planned_tokens
    rows = [(pool.program(range(pool.shots)), pool.queries[: pool.problem.dev])]
    call = pool.scorer.cost(rows, False) / pool.problem.dev
    return Quote(search + beside.tokens, round(search / call) + beside.requests)


def _beside_the_search(experiment: Experiment, test: Sequence[Example] | None) -> Quote:
    pool, test = experiment.pool, test or []
    endpoint = endpoint_of(pool.engine)
    if endpoint and not pool.layout.answers and experiment.settings.metric in (None, "loglik"):
        endpoint.refuse_loglik()
    longest = np.argsort(pool.problem.example_tokens[: len(pool.examples)])[-pool.shots :]
    # The paper's method has not scored the prompt that it chooses.
    dev = pool.queries[: pool.problem.dev] if experiment.settings.method == "paper" else []
    # Test rows are read under the chosen prompt, and under random ones.
    queries = [*pool.queries[:_CHECK_CALLS], *dev, *test, *test]
    return quote_calls(pool.engine, [pool.program(longest)], queries)


def quote_calls(engine: Engine, programs: Sequence[Program], queries: Sequence[Example]) -> Quote:
    """The probe, and each program on each query."""
    tokens = sum(
        engine.estimate(
            [program.layout.request(program.demonstrations, queries)],
            necessary=False,
            steps=0 if program.layout.answers else program.answer_tokens,
        )
        for program in programs
    )
    return Quote(tokens + PROBE_TOKENS, len(programs) * len(queries) + 3)


@dataclass(frozen=True)
class Spending:
    endpoint: "EndpointEngine | None"
    budget: int | None = None

    def start(self, quote: Callable[[], Quote | None]) -> None:
        """Have the cost agreed to, then probe the endpoint. What that finds can raise the cost."""
        if self.endpoint:
            self._agree(self.endpoint, quote())
            self.endpoint.probe()
            self._agree(self.endpoint, quote())

    def start_labelling(
        self, program: Program, prompts: Sequence[Sequence[Example]], queries: Sequence[Example]
    ) -> None:
        if endpoint := self.endpoint:
            layout = Layout.for_engine(program.layout.task, endpoint, chat=True)
            shown = (program.demonstrations, *prompts)
            programs = [replace(program, layout=layout, demonstrations=each) for each in shown]
            self.start(lambda: quote_calls(endpoint, programs, queries))

    def _agree(self, endpoint: "EndpointEngine", quote: Quote | None) -> None:
        if quote is None or quote.tokens <= endpoint.meter.limit:
            return
        cost = f"{endpoint.server.model} at {endpoint.server.url} would be sent {quote}"
        if self.budget is not None:
            raise InputError(f"{cost}, which a budget of {self.budget:,} does not cover")
        if not _says_yes(f"{cost}, which can cost money. Go on? [y/N] "):
            raise InputError(
                f"{cost}, which can cost money; to agree, pass --budget {quote.tokens}"
            )
        endpoint.meter.limit = quote.tokens


def _says_yes(question: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    print(question, end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


@contextmanager
def metered(
    engine: Engine, budget: int | None, folder: Path | None, job: Any, shared: bool = False
) -> Iterator[Spending]:
    """Count what the block spends. Until it has ended well, its answers are kept in `folder`.

    `job` is all that decides which requests are sent. In a folder that is `shared` with other
    processes, each job has a file of its own.
    """
    if not (endpoint := endpoint_of(engine)):
        yield Spending(None)
        return
    if budget is not None and budget < 1:
        raise InputError(f"budget must be at least 1, not {budget}")
    own = endpoint.meter  # a budget given to `load_engine` holds for all that the engine does
    if 0 < own.limit < math.inf:
        budget = int(min(budget or math.inf, own.limit - own.spent))
    name = hashlib.sha256(
        json.dumps([endpoint.server.model, job], default=repr).encode()
    ).hexdigest()[:12]
    journal = None
    if folder and os.access(folder, os.W_OK):
        journal = folder / (f"answers-{name}.jsonl" if shared else "answers.jsonl")
    meter = endpoint.meter = Meter(own.limit if budget is None else budget, journal, name)
    before, endpoint.answered, endpoint.unanswered = meter.spent, 0, 0
    try:
        yield Spending(endpoint, budget)
        if journal:
            journal.unlink(missing_ok=True)
    finally:
        endpoint.meter = own
        own.spent += meter.spent - before
        if journal and journal.exists() and meter.spent > before:
            with suppress(OSError):
                meter.keep({})  # the count, with requests that brought no answer
        _report(endpoint, meter)


def _report(endpoint: "EndpointEngine", meter: Meter) -> None:
    if meter.requests:
        log.info(f"The endpoint counted {meter.spent:,} tokens in {meter.requests:,} requests.")
    if endpoint.unanswered:
        log.warning(
            f"{endpoint.unanswered:,} of {endpoint.answered:,} answers were refusals, empty or "
            "no label; they count as wrong."
        )
