"""How examples are worded and joined into a prompt: as plain lines, or as chat turns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ameicl.data.task import Example, Task
from ameicl.data.template import Template
from ameicl.engine.base import Engine, Prefix, Request, Turn
from ameicl.errors import InputError


def with_defaults(task: Task, chat: bool, words: Sequence[str] = ()) -> Task:
    """Fill in the template and the instruction that suit this kind of model."""
    if task.multiple_choice:
        template = "{text}\n{options}" if chat else "Question: {text}\n{options}\nAnswer:"
        instruction = "Answer each question with the letter of the right option."
    elif task.labels:
        template = "{text}" if chat else "Text: {text}\nLabel:"
        instruction = f"Label each message. Reply with one of: {', '.join(words or task.labels)}."
    else:
        template, instruction = "{text}" if chat else "Input: {text}\nOutput:", ""
    if task.input_template:  # it names each of its fields, so the word before {text} goes
        template = task.input_template + template.partition("{text}")[2]
    if task.instruction is not None or not chat:
        instruction = task.instruction or ""
    return replace(task, template=task.template or template, instruction=instruction)


@dataclass(frozen=True, eq=False)
class Layout:
    """A call reads `prefix(demonstrations)`, then `body(query)`, then `answer(label)`."""

    task: Task  # with its template and instruction filled in
    chat: bool
    system_role: bool  # without one, a chat's instruction opens the first user turn
    words: tuple[str, ...] = ()  # how each of the task's labels is written; empty: as it is
    ending: str = ""  # scored with each label, to tell it from the start of a longer answer
    earlier_turns: tuple[Turn, ...] = ()  # open a chat that has no instruction

    @classmethod
    def for_engine(
        cls, task: Task, engine: Engine, chat: bool | None, words: Sequence[str] = ()
    ) -> "Layout":
        """`chat` is None to use turns wherever the engine reads them."""
        chat = engine.reads_chat if chat is None else chat
        if chat and not engine.reads_chat:
            raise InputError("--chat was given, but the model has no chat template")
        if not chat and not engine.reads_plain_text:
            raise InputError(f"--no-chat was given, but {engine.name} reads only chat messages")
        system_role = chat and engine.has_system_role
        return cls(with_defaults(task, chat, words), chat, system_role, tuple(words))

    def with_ending(self, engine: Engine) -> "Layout":
        """A layout in which a label's probability is that of writing it and stopping there."""
        return replace(self, ending=engine.frame(self.prefix([])).end)

    @cached_property
    def template(self) -> Template:
        source = str(self.task.template)
        return Template(source.strip() if self.chat else source)

    @property
    def opening(self) -> str:
        """What stands before the first example, outside a system turn."""
        return f"{self.task.instruction}\n\n" if self.task.instruction else ""

    @property
    def space(self) -> str:
        """Between a body and its label, in plain lines."""
        return "" if self.template.source.endswith("\n") else " "

    def body(self, example: Example) -> str:
        text = self.template.render(example.fields)
        return text.strip() if self.chat else text

    @cached_property
    def label_of(self) -> dict[str, str]:
        """From the words that the model writes to the task's labels, in the labels' order."""
        return dict(zip(self.words or self.task.labels, self.task.labels, strict=True))

    def word(self, label: str) -> str:
        """A label as the prompt writes it."""
        place = self.task.index.get(label) if self.words else None
        return label if place is None else self.words[place]

    def answer(self, label: str) -> str:
        return self.word(label) if self.chat else self.space + self.word(label)

    @cached_property
    def answers(self) -> tuple[str, ...]:
        return tuple(self.answer(label) + self.ending for label in self.task.labels)

    def pairs(self, demonstrations: Sequence[Example]) -> list[tuple[str, str]]:
        return [(self.body(example), self.word(str(example.label))) for example in demonstrations]

    def turns(self, pairs: Sequence[tuple[str, str]]) -> tuple[Turn, ...]:
        """Bodies and answers as chat turns. A last user turn is the start of the query's."""
        turns = [Turn(*turn) for pair in pairs for turn in zip(_ROLES, pair, strict=True)]
        if not self.task.instruction:
            return *self.earlier_turns, *turns
        if self.system_role or not self.chat:
            return Turn("system", self.task.instruction), *turns
        return Turn("user", self.opening + (turns[0].content if turns else "")), *turns[1:]

    def join(self, pairs: Sequence[tuple[str, str]]) -> Prefix:
        if self.chat:
            return self.turns(pairs)
        return self.opening + "".join(f"{body}{self.space}{label}\n" for body, label in pairs)

    def prefix(self, demonstrations: Sequence[Example]) -> Prefix:
        return self.join(self.pairs(demonstrations))

    def request(
        self, demonstrations: Sequence[Example], queries: Sequence[Example], robust: bool = False
    ) -> Request:
        """A free-text query's only label is its reference answer."""
        labels = [self.answers or (self.answer(query.label or "?"),) for query in queries]
        gold = [self.task.index[str(query.label)] for query in queries] if robust else None
        return Request(self.prefix(demonstrations), list(map(self.body, queries)), labels, gold)


_ROLES = ("user", "assistant")
