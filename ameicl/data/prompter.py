"""Examples as the text that a model reads: plain lines, or turns in its chat template."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from jinja2 import TemplateError

from ameicl.data.task import Example, Task
from ameicl.data.template import Template
from ameicl.engine.encoding import Encoder
from ameicl.engine.job import length
from ameicl.errors import InputError, first_line

_SLOT = "\ue000"  # stands for users' text while a chat template is rendered
_GAP = " ... "
_FEWEST_TEXT_TOKENS = 4
# Templates that print today's date would make a prompt differ from one day to the next.
_CHAT_OPTIONS = {"enable_thinking": False, "thinking": False, "date_string": "01 Jan 2025"}


def with_defaults(task: Task, chat: bool) -> Task:
    """Fill in the template and the instruction that suit this kind of model."""
    if task.multiple_choice:
        template = "{text}\n{options}" if chat else "Question: {text}\n{options}\nAnswer:"
        instruction = "Answer each question with the letter of the right option."
    elif task.labels:
        template = "{text}" if chat else "Text: {text}\nLabel:"
        instruction = f"Label each message. Reply with one of: {', '.join(task.labels)}."
    else:
        template, instruction = "{text}" if chat else "Input: {text}\nOutput:", ""
    if task.layout:  # it names each of its fields, so the word before {text} goes
        template = task.layout + template.partition("{text}")[2]
    if task.instruction is not None or not chat:
        instruction = task.instruction or ""
    return replace(task, template=task.template or template, instruction=instruction)


class Prompter:
    """A prompt is `prefix(demonstrations) + query(example) + answer(label)`."""

    def __init__(self, task: Task, encoder: Encoder, chat: bool) -> None:
        if chat and not encoder.tokenizer.chat_template:
            raise InputError("--chat was given, but the model has no chat template")
        self.task = with_defaults(task, chat)
        self.encoder = encoder
        self.chat = chat
        self.template = Template(str(self.task.template))
        self._scaffold = cache(self._chat_scaffold if chat else self._plain_scaffold)
        *_, before_answer, _, self.closing = self._scaffold(1)
        # Some templates put a space between the generation prompt and the answer.
        self._space = " " if before_answer == self.closing + " " else ""
        self.labels = tuple(map(self.answer, self.task.labels))

    def _plain_scaffold(self, shots: int) -> list[str]:
        """The fixed text before, between and after the demonstrations and the query."""
        start = f"{self.task.instruction}\n\n" if self.task.instruction else ""
        space = "" if self.template.source.endswith("\n") else " "
        return [start, *[space, "\n"] * shots, ""]

    def _chat_scaffold(self, shots: int) -> list[str]:
        instruction = self.task.instruction or ""
        roles = ["user", "assistant"] * shots + ["user"]

        def render(roles: list[str]) -> list[str]:
            text = self.encoder.tokenizer.apply_chat_template(
                [{"role": role, "content": _SLOT} for role in roles],
                tokenize=False,
                add_generation_prompt=True,
                **_CHAT_OPTIONS,
            )
            parts = self.encoder.mark_special(text).split(_SLOT)
            if len(parts) != len(roles) + 1:
                raise TemplateError("it does not show each message once")
            return parts

        try:
            if instruction and self.has_system_role:
                before, after, *rest = render(["system", *roles])
                return [before + instruction + after, *rest]
            first, *rest = render(roles)
        except TemplateError as error:
            raise InputError(
                f"the chat template failed ({first_line(error)}); try --no-chat"
            ) from None
        return [first + (f"{instruction}\n\n" if instruction else ""), *rest]

    @property
    def has_system_role(self) -> bool:
        turns = [{"role": "system", "content": _SLOT}, {"role": "user", "content": "?"}]
        try:
            return _SLOT in self.encoder.tokenizer.apply_chat_template(turns, tokenize=False)
        except TemplateError:
            return False

    def body(self, example: Example) -> str:
        text = self.template.render(example.fields)
        return text.strip() if self.chat else text

    def prefix(self, demonstrations: Sequence[Example]) -> str:
        texts = [text for each in demonstrations for text in (self.body(each), str(each.label))]
        scaffold = self._scaffold(len(demonstrations))
        return "".join(a + b for a, b in zip(scaffold, [*texts, ""], strict=False))

    def query(self, example: Example) -> str:
        return self.body(example) + self.closing

    def answer(self, label: str) -> str:
        return self._space + label

    def count(self, text: str) -> int:
        return length(self.encoder.encode(text))

    @property
    def turn_tokens(self) -> int:
        """What a demonstration takes beyond its body and label."""
        return sum(map(self.count, self._scaffold(1)[1:3])) - len(self._space)

    def shortened(self, example: Example, tokens: int) -> Example:
        """The example, with the middle of its longest fields cut out until its body fits. The
        template's wording, and so the answer cue, is never touched."""
        while (size := self.count(self.body(example))) > tokens:
            # Cutting into the options would remove some, so they go last.
            name = max(
                example.fields, key=lambda k: len(example.fields[k]) / (1 + 9 * (k == "options"))
            )
            text = example.fields[name]
            own = self.count(text)
            if own <= _FEWEST_TEXT_TOKENS or (name == "options" and self.task.multiple_choice):
                raise InputError(
                    f"row {example.row} needs more than the {tokens} tokens that the context "
                    "window leaves for each example; use fewer shots or a shorter template"
                )
            others = len(example.fields) > 1
            share = max((own - size + tokens - 2) / own, 0.5 if others else 0.0)
            keep = min(int(len(text) * share), len(text) - len(_GAP) - 1)
            start, end = text[: max(keep * 2 // 3, 1)], text[len(text) - max(keep // 3, 1) :]
            cut = (
                re.sub(r"(?<=\S)\s+\S{0,20}$", "", start) + _GAP + re.sub(r"^\S{0,20}\s+", "", end)
            )
            if len(cut) >= len(text):
                raise InputError(f"row {example.row} cannot be shortened to {tokens} tokens")
            example = replace(example, fields=example.fields | {name: cut})
        return example
