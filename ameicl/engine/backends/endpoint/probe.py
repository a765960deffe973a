"""Find what an endpoint gives, by trying it on a few words."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ameicl.engine.backends.connection import Rejected
from ameicl.engine.backends.endpoint.client import Answer
from ameicl.engine.backends.endpoint.meter import Messages, likely_tokens
from ameicl.engine.backends.endpoint.server import LLAMA_CPP, Server

SCHEMA_TOKENS = 96  # for a schema's wording, if the service counts it, and the JSON of the answer

_QUESTION = [{"role": "user", "content": "Name an animal, in one word."}]
_ODD_WORD = "quokka"
_FEWEST_COMPLETION_TOKENS = 16
_REFUSED = (400, 403, 422)
_TOP_SIZES = (200, 20, 10, 8, 5)  # llama.cpp has no limit, OpenAI's is 20, and some have less
# Ways to ask for less reasoning, the least first.
_EFFORTS: tuple[dict[str, Any], ...] = (
    {"reasoning_effort": "none"},
    {"chat_template_kwargs": {"enable_thinking": False}},
    {"reasoning_effort": "minimal"},
    {"reasoning_effort": "low"},
)


@dataclass(frozen=True)
class Abilities:
    """The defaults stand until the probe has run."""

    top: int = 20  # log-probabilities to ask for at each token, or 0
    limit_name: str = "max_tokens"  # Ollama ignores the newer name, and would write on and on
    settings: dict[str, Any] = field(default_factory=lambda: {"temperature": 0})
    reasoning_tokens: int = 0  # allowed before an answer, if the model cannot do without
    template_tokens: int = 48  # that the server adds to every prompt
    system_role: bool = True
    prefill: bool = False  # continues an answer that the request starts
    constraint: bool = False  # holds an answer to a JSON schema

    def options(self, steps: int, logprobs: bool = True) -> dict[str, Any]:
        top = {"logprobs": True, "top_logprobs": self.top} if self.top and logprobs else {}
        if self.limit_name != "max_tokens":  # such a model may fail, not stop, at a tiny limit
            steps = max(steps, _FEWEST_COMPLETION_TOKENS)
        return {self.limit_name: steps + self.reasoning_tokens, **self.settings, **top}


Ask = Callable[[Messages, dict[str, Any]], Answer]


def one_of(labels: list[str]) -> dict[str, Any]:
    """The option that holds an answer to {"label": one of these}."""
    schema = {
        "type": "object",
        "properties": {"label": {"type": "string", "enum": labels}},
        "required": ["label"],
        "additionalProperties": False,
    }
    named = {"name": "answer", "strict": True, "schema": schema}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


def probe(ask: Ask, server: Server, reasoning_tokens: int) -> tuple[Abilities, Answer]:
    """What the endpoint can do, and its answer to the probe's question."""
    found, answer = _accepted(ask, Abilities(top=_TOP_SIZES[server.kind != LLAMA_CPP]))
    if _reasons(answer):
        found, answer = _with_least_reasoning(ask, found, answer, reasoning_tokens)
    if not answer.positions or len(answer.positions[0].top) < 2:
        found = replace(found, top=0)

    def attempt(messages: Messages, steps: int = 1, **options: Any) -> Answer | None:
        try:
            return ask(messages, replace(found, reasoning_tokens=0).options(steps) | options)
        except Rejected as error:
            if error.status not in _REFUSED:
                raise
            return None

    system_role = attempt([{"role": "system", "content": "Be brief."}, *_QUESTION]) is not None
    prefill = constraint = False
    if found.top and answer.prompt_tokens:
        # A word that is continued adds its own token. One that makes a turn adds the markers too.
        after = attempt([*_QUESTION, {"role": "assistant", "content": "The"}]) or Answer()
        added = (after.prompt_tokens or 0) - answer.prompt_tokens
        prefill = added in (1, 2) and bool(after.positions)
    if found.top and not prefill:
        held = attempt(_QUESTION, 24, **one_of([_ODD_WORD])) or Answer()
        constraint = _ODD_WORD in held.text and bool(held.positions)
    template = max((answer.prompt_tokens or 0) - likely_tokens(_QUESTION), 0) + 8
    found = replace(found, system_role=system_role, prefill=prefill, constraint=constraint)
    return replace(found, template_tokens=template), answer


def _reasons(answer: Answer) -> bool:
    """Hidden reasoning may show only in an answer that is cut off before its first word."""
    return answer.reasoned or not (answer.text or answer.finished)


def _accepted(ask: Ask, tried: Abilities) -> tuple[Abilities, Answer]:
    """Give up the options that the server refuses, one at a time. Refusals cost nothing."""
    while True:
        try:
            return tried, ask(_QUESTION, tried.options(4))
        except Rejected as error:
            simpler = dict(_simpler(tried))
            if error.status not in _REFUSED or not simpler:
                raise
            named = (each for name, each in simpler.items() if name in error.text.lower())
            tried = next(named, next(iter(simpler.values())))


def _simpler(tried: Abilities) -> Iterator[tuple[str, Abilities]]:
    """Each option that could be at fault, with what to try without it."""
    if tried.top:
        yield "logprobs", replace(tried, top=next((n for n in _TOP_SIZES if n < tried.top), 0))
    if "temperature" in tried.settings:
        rest = {name: value for name, value in tried.settings.items() if name != "temperature"}
        yield "temperature", replace(tried, settings=rest)
    if tried.limit_name == "max_tokens":
        yield "max_tokens", replace(tried, limit_name="max_completion_tokens")


def _with_least_reasoning(
    ask: Ask, found: Abilities, answer: Answer, reasoning_tokens: int
) -> tuple[Abilities, Answer]:
    # A model that stops reasoning may take the options that it refused before.
    plain = Abilities(limit_name=found.limit_name)
    least = found
    for effort in _EFFORTS:
        with suppress(Rejected):
            tried = replace(found, settings=found.settings | effort)
            answer = ask(_QUESTION, tried.options(4))
            if effort in _EFFORTS[:2] and not _reasons(answer):
                return _accepted(ask, replace(plain, settings=plain.settings | effort))
            least = tried
            if effort not in _EFFORTS[:2]:
                break
    # Log-probabilities would be those of the thoughts.
    least = replace(least, top=0, reasoning_tokens=reasoning_tokens)
    # An error in place of a cut-off answer names no model and counts no tokens.
    return least, answer if answer.model else ask(_QUESTION, least.options(4))
