"""Engines that have the model's tokenizer: requests become jobs of token ids."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import islice, pairwise
from typing import Any

import numpy as np

from ameicl.engine.base import Engine, Frame, Generation, Prefix, Request
from ameicl.engine.chat import ChatTemplate
from ameicl.engine.encoding import Encoder
from ameicl.engine.greedy import Answer
from ameicl.engine.job import Ids, Job, Labels, Readings, length, shared_length
from ameicl.errors import EngineError, InputError

# Ids that are spelled out in full at one time (4 bytes each), however large the request.
_SLICE_TOKENS = 1 << 24
_ANY_TOKEN = Labels.of_tokens([0])


def with_tokenizer(engine: Engine, purpose: str) -> "TokenEngine":
    if not isinstance(engine, TokenEngine):
        raise InputError(f"{purpose} needs the model's tokenizer, which {engine.name} lacks")
    return engine


class TokenEngine(Engine):
    encoder: Encoder

    @abstractmethod
    def _run(self, job: Job) -> Readings:
        """Score a job that has been checked and is not empty."""

    def cost(self, job: Job) -> int:
        """Tokens that `run` computes at most."""
        return sum(self._cost(job.take(calls)) for calls in job.slices(_SLICE_TOKENS))

    def _cost(self, job: Job) -> int:
        return job.necessary_tokens()

    def cached_length(self, context: Ids) -> int:
        """Leading tokens that are known to need no computing."""
        return 0

    def check(self, job: Job) -> None:
        """Raise InputError if the job cannot be scored as it stands."""
        if (job.gold is not None or job.hidden) and not self.has_hidden_states:
            raise InputError(f"robustness needs hidden states, which {self.name} does not give")
        if job.layers and not self.layers:
            raise InputError(
                f"the decoder blocks of {self.info.model} cannot be found by {self.name}"
            )
        for context, labels in zip(job.contexts, job.labels, strict=True):
            if not context:
                raise InputError("there is no token before the label: prefix and query are empty")
            if length(context) + labels.longest > self.info.context:
                raise InputError(
                    f"the text has {length(context) + labels.longest} tokens with its label, but "
                    f"the context window of {self.info.model} holds {self.info.context}"
                )
        for gold, labels in zip(job.gold or (), job.labels, strict=False):
            if not 0 <= gold < len(labels.tokens):
                raise InputError(
                    f"gold label {gold} is not an index of {len(labels.tokens)} labels"
                )

    def run(self, job: Job) -> Readings:
        """Score token ids."""
        self.check(job)
        if not len(job):
            return Readings({"logprobs": np.zeros((0, 0))})
        parts = [(calls, self._run(job.take(calls))) for calls in job.slices(_SLICE_TOKENS)]
        readings = Readings.merge(parts)
        if any(np.isnan(array).any() for array in readings.arrays.values()):
            raise EngineError(
                f"{self.info.model} gave NaN in {self.info.dtype}; try the dtype float32"
            )
        return readings

    @cached_property
    def _chat(self) -> ChatTemplate:
        if not self.reads_chat:
            raise InputError(f"{self.info.model} has no chat template")
        return ChatTemplate(self.encoder)

    @property
    def reads_chat(self) -> bool:
        return bool(self.encoder.tokenizer.chat_template)

    @property
    def has_system_role(self) -> bool:
        return self._chat.has_system_role

    def count(self, text: str) -> int:
        return length(self.encoder.encode(text))

    def frame(self, prefix: Prefix) -> Frame:
        return Frame(prefix) if isinstance(prefix, str) else self._chat.frame(prefix)

    def prefix_tokens(self, prefix: Prefix) -> int:
        return super().prefix_tokens(prefix) + length(self.encoder.bos)

    def spell(self, request: Request) -> Request:
        before, after, space, end = self.frame(request.prefix)
        answers = {
            labels: self._answers(labels, space, end if request.whole_answers else "")
            for labels in set(request.labels)
        }
        return replace(
            request,
            prefix=before,
            queries=[query + after for query in request.queries],
            labels=[answers[labels] for labels in request.labels],
        )

    @cached_property
    def _answers(self) -> Any:
        encode = self.encoder.encode

        def answers(labels: tuple[str, ...], space: str, end: str) -> tuple[str, ...]:
            """A label whose tokens start another's would always be the likelier, so it is scored
            with what ends an answer."""
            ordered = sorted({encode(space + label) for label in labels})
            starts = {ids for ids, following in pairwise(ordered) if following.startswith(ids)}
            return tuple(space + x + end * (encode(space + x) in starts) for x in labels)

        return lru_cache(1024)(answers)

    def job(self, requests: Sequence[Request], pooled: bool = False, **wanted: Any) -> Job:
        contexts: list[Ids] = []
        starts: list[int] = []
        label_sets: list[Labels] = []
        for request in requests:
            # A chat template writes its own beginning-of-sequence token, or goes without.
            spelled, is_plain = self.spell(request), isinstance(request.prefix, str)
            texts = str(spelled.prefix), spelled.queries, spelled.labels
            ids, sets = self.encoder.calls(*texts, add_bos=is_plain)
            contexts += ids
            label_sets += sets
            if pooled:
                head = self.encoder.encode(texts[0])
                head = self.encoder.start(head) if is_plain else head
                # The first position of all holds a huge state that says nothing of the text.
                starts += [min(max(shared_length(head, x), 1), length(x) - 1) for x in ids]
        gold = [each for request in requests for each in request.gold or ()]
        return Job(contexts, label_sets, gold or None, pooled_from=starts or None, **wanted)

    def requests(self, *arguments: Any, **named: Any) -> Iterator[list[Request]]:
        for part in super().requests(*arguments, **named):
            if self.reads_chat and any(map(self._is_rendered_chat, part)):
                raise InputError(
                    "a prefix is chat text, whose control tokens would be read as ordinary text; "
                    "pass its messages instead, such as result.messages"
                )
            yield part

    def _is_rendered_chat(self, request: Request) -> bool:
        if not isinstance(request.prefix, str):
            return False
        text = request.prefix or request.queries[0]
        try:  # a template that is refused has rendered nothing
            return self._chat.has_written(text)
        except InputError:
            return False

    def jobs(self, *arguments: Any) -> Iterator[Job]:
        """The jobs of `score`, which takes the same arguments."""
        return map(self.job, self.requests(*arguments))

    def read(self, requests: Sequence[Request], **wanted: Any) -> Readings:
        readings = self.run(job := self.job(requests, **wanted))
        if requests[0].whole_answers:  # only a valuation shows progress
            self.surplus_tokens += readings.computed_tokens - job.necessary_tokens()
        return readings

    def estimate(self, requests: Sequence[Request], necessary: bool, steps: int = 0) -> int:
        job, measure = self.job(requests), Job.necessary_tokens if necessary else self.cost
        if not steps:
            return measure(job)
        # Every step of `generate` reads its unfinished texts again.
        first = measure(Job(job.contexts, [_ANY_TOKEN] * len(job), top=True))
        return steps * first + len(job) * steps * (steps - 1) // 2

    def _prompt_ids(self, request: Request) -> list[Ids]:
        """Each call's text tokenised alone, as it is when a model is asked to go on."""
        spelled = self.spell(request)
        texts = self.encoder.joined(str(spelled.prefix), spelled.queries)
        return list(map(self.encoder.start, texts)) if isinstance(request.prefix, str) else texts

    def generate(
        self, requests: Sequence[Request], steps: int, guesses: Sequence[int] | None = None
    ) -> Generation:
        """With `guesses`, each call's likeliest label, only answers that are labels matter. A
        guess is verified in one job, and an answer stops once it cannot become a label."""
        contexts = [ids for request in requests for ids in self._prompt_ids(request)]
        stop = "\n" if isinstance(requests[0].prefix, str) else None
        answers = [Answer(self.encoder, ids, steps, self.info.context, stop) for ids in contexts]
        if guesses is not None:
            calls = [(self.frame(r.prefix).space, each) for r in requests for each in r.labels]
            for answer, (space, labels), guess in zip(answers, calls, guesses, strict=True):
                answer.labels = [space + label for label in (labels[guess], *labels)]
        tokens = 0
        while active := [(each, texts) for each in answers if (texts := each.next_contexts())]:
            asked = [ids for _, texts in active for ids in texts]
            readings = self.run(Job(asked, [_ANY_TOKEN] * len(asked), top=True))
            tokens += readings.computed_tokens
            best = iter(readings.arrays["top_token"].tolist())
            for answer, texts in active:
                answer.extend(texts, list(islice(best, len(texts))))
        return Generation([answer.text for answer in answers], tokens)
