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
from ameicl.programs.baseline import baseline_program
from ameicl.programs.neighbours import MOST_NEIGHBOURS
from ameicl.programs.program import Program
from ameicl.run.experiment import Experiment
from ameicl.run.inputs import Inputs
from ameicl.run.settings import Settings
from ameicl.scoring.apply import tokens_for
from ameicl.scoring.pool import FittedPool
from ameicl.scoring.scorer import ProgramScorer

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


def reserve(pool: FittedPool, settings: Settings, inputs: Inputs) -> Quote:
    """What `value` sends to an endpoint besides the experiment: the probe, checks and test rows."""
    if not (endpoint := endpoint_of(pool.engine)):
        return Quote(0, 0)
    if not pool.layout.answers and settings.metric in (None, "loglik"):
        endpoint.refuse_loglik()
    by_size = np.argsort(-pool.problem.example_tokens[: len(pool.examples)])
    longest = pool.program(by_size[: pool.shots])
    # The paper's method has not scored the prompt that it chooses.
    checked = pool.problem.dev if settings.method == "paper" else 0
    calls = [(longest, pool.queries[: _CHECK_CALLS + checked])]
    if test := inputs.test:
        # The rows of the comparison: the prompt, random ones, none, and neighbours; with classes,
        # also generated answers and the readout.
        shots = [pool.shots, 0, MOST_NEIGHBOURS, *[pool.shots, 4] * bool(pool.layout.answers)]
        typical = np.roll(by_size, len(by_size) // 2 + pool.shots)
        calls += [(each, test) for each in (longest, *(pool.program(typical[:n]) for n in shots))]
        if inputs.baseline:
            own = baseline_program(inputs.baseline, pool.layout, pool.answer_tokens, endpoint)
            calls.append((own, test))
    tokens = sum(_fixed_prompt_tokens(endpoint, *each) for each in calls)
    return Quote(PROBE_TOKENS + tokens, sum(len(queries) for _, queries in calls))


def quote_valuation(experiment: Experiment, inputs: Inputs) -> Quote | None:
    """All that `value` sends to an endpoint."""
    if not endpoint_of(experiment.pool.engine):
        return None
    pool, reserved = experiment.pool, reserve(experiment.pool, experiment.settings, inputs)
    planned = experiment.planned_tokens
    planned += int(experiment.comparison_tokens(planned))
    rows = [(pool.program(range(pool.shots)), pool.queries[: pool.problem.dev])]
    call = pool.scorer.cost(rows, False) / pool.problem.dev
    total = experiment.settings.budget or planned + reserved.tokens
    return Quote(total, round(planned / call) + reserved.requests)


@dataclass(frozen=True)
class Labelling:
    """The work of `predict` or `evaluate`: queries under a run's program, and other `prompts`."""

    queries: Sequence[Example] = ()
    prompts: Sequence[Sequence[Example]] = ()
    budget: int | None = None

    def quote(self, scorer: ProgramScorer, program: Program) -> Quote:
        programs = [program, *(replace(program, demonstrations=each) for each in self.prompts)]
        tokens = sum(
            _fixed_prompt_tokens(scorer.engine, each, self.queries)
            if type(each) is Program
            else tokens_for(scorer, each, self.queries)
            for each in (programs if self.queries else ())
        )
        return Quote(PROBE_TOKENS + math.ceil(tokens), len(programs) * len(self.queries))


def _fixed_prompt_tokens(engine: Engine, program: Program, queries: Sequence[Example]) -> int:
    request = program.layout.request(program.demonstrations, queries)
    return engine.estimate([request], False, 0 if program.layout.answers else program.answer_tokens)


@dataclass(frozen=True)
class Spending:
    endpoint: "EndpointEngine | None"
    budget: int | None = None

    def start(self, quote: Callable[[], Quote | None]) -> None:
        """Have the cost agreed to, then probe the endpoint. What that finds can raise the cost."""
        if self.endpoint:
            self._agree(self.endpoint, quote)
            self.endpoint.probe()
            self._agree(self.endpoint, quote)

    def _agree(self, endpoint: "EndpointEngine", quoted: Callable[[], Quote | None]) -> None:
        limit = endpoint.meter.limit
        if limit == math.inf or (quote := quoted()) is None or quote.tokens <= limit:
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
                meter.save()  # the count, with requests that brought no answer
        _report(endpoint, meter)


def _report(endpoint: "EndpointEngine", meter: Meter) -> None:
    if meter.requests:
        log.info(f"The endpoint counted {meter.spent:,} tokens in {meter.requests:,} requests.")
    if endpoint.unanswered:
        log.warning(
            f"{endpoint.unanswered:,} of {endpoint.answered:,} answers were refusals, empty or "
            "no label."
        )
