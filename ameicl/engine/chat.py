"""Chat messages as the text that a model reads.

Every template is held to one rule, which is checked when it loads: the text is what
`apply_chat_template` gives for the messages, and the label stands where the final answer starts.
Where the template's generation prompt stops short of that place, because a reasoning block is open
or a channel's header is missing, the text goes on as the template writes a finished answer.
"""

import re
from collections.abc import Sequence
from datetime import datetime
from functools import lru_cache

from ameicl.engine.base import Frame, Turn
from ameicl.engine.encoding import Encoder, unmark
from ameicl.errors import InputError, first_line

# A template that prints today's date would give another prompt every day. Templates cannot be
# handed a function, so a macro takes the place of transformers' `strftime_now`.
_OPTIONS = {"enable_thinking": False, "thinking": False, "date_string": "01 Jan 2025"}
_DATE = {f"%{code}": f"{datetime(2025, 1, 1):%{code}}" for code in "aAbBcdDeFHIjmMpSTwxXyYzZ"}
_CLOCK = (
    "{% macro strftime_now(format) %}{% set date = namespace(text=format.replace('%-d', '1')) %}"
    "{% for code, part in fixed_date.items() %}{% set date.text = date.text.replace(code, part) %}"
    "{% endfor %}{{ date.text }}{% endmacro %}\n"
)

# Private characters stand for the query and the answer, and for special tokens in users' text.
_QUERY, _ANSWER, _SPELLING = "\ufdd2", "\ufdd3", "\ufdd4"
_PROBE = 'a "b" <c> & é\\\n\nd'
_PIECE = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|◁[^◁▷]+▷|\w+|\S")
_REASONING_TAG = re.compile(r"[<\[◁].*(think|thought|reason).*", re.I)
_CLOSING_TAG = re.compile(r"/|end|close", re.I)


class ChatTemplate:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self.frame = lru_cache(4096)(self._frame)
        self._check_messages()
        self._bridge, self._space, self._end = self._answer_place()
        try:
            self.has_system_role = _ANSWER in self._render([Turn("system", _ANSWER), _asking()])
        except InputError:
            self.has_system_role = False

    def _render(self, turns: Sequence[Turn], answering: bool = True, **options: object) -> str:
        try:
            text: str = self._encoder.tokenizer.apply_chat_template(
                [turn._asdict() for turn in turns],
                tokenize=False,
                add_generation_prompt=answering,
                chat_template=_CLOCK + self._encoder.tokenizer.get_chat_template(),
                fixed_date=_DATE,
                **_OPTIONS | options,
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise _refusal(f"fails ({first_line(error)})") from None
        return text

    def _frame(self, turns: tuple[Turn, ...]) -> Frame:
        """The query is a new user turn, or the rest of the last turn if that is the user's."""
        spellings: list[str] = []

        def hide(spelling: re.Match[str]) -> str:
            spellings.append(spelling[0])
            return f"{_SPELLING}{len(spellings) - 1}{_SPELLING}"

        unsafe = re.compile(f"{self._encoder.spellings.pattern}|[{_QUERY}{_SPELLING}]")
        hidden = [Turn(role, unsafe.sub(hide, content)) for role, content in turns]
        opening = hidden.pop().content if hidden and hidden[-1].role == "user" else ""
        parts = (self._render([*hidden, _asking(opening)]) + self._bridge).split(_QUERY)
        if len(parts) != 2:
            raise _refusal("does not show the query exactly once")
        before, after = (
            re.sub(f"{_SPELLING}(\\d+){_SPELLING}", lambda n: spellings[int(n[1])], marked)
            for marked in map(self._encoder.mark_special, parts)
        )
        return Frame(before, after, self._space, self._encoder.mark_special(self._end))

    def has_written(self, text: str) -> bool:
        """Whether `text` starts as this template's do, and goes on to further control tokens."""
        before, spellings = unmark(self.frame(()).before), self._encoder.spellings
        opening = before[: first.end()] if (first := spellings.search(before)) else before
        return text.startswith(opening) and bool(spellings.search(text, len(opening)))

    def _check_messages(self) -> None:
        """Each message must be shown once, in order and as it is."""
        turns = [Turn(("user", "assistant")[n % 2], f"{n}{_PROBE}{n}") for n in range(5)]
        text = self._render(turns)
        places = [text.find(turn.content) for turn in turns]
        if any(text.count(turn.content) != 1 for turn in turns) or places != sorted(places):
            raise _refusal("drops, repeats or rewrites messages")

    def _answer_place(self) -> tuple[str, str, str]:
        """What lies between the generation prompt and the answer, with a last space set apart so
        that it joins the label; and what ends the answer."""
        shown = [Turn("user", "a"), Turn("assistant", "b"), _asking()]
        asked = self._render(shown).partition(_QUERY)[2]
        finished = self._render([*shown, Turn("assistant", _ANSWER)], answering=False)
        answered, found, end = finished.partition(_QUERY)[2].partition(_ANSWER)
        if not found:
            raise _refusal("does not show a finished answer")
        thinking = self._render(shown, enable_thinking=True, thinking=True).partition(_QUERY)[2]
        bridge = _bridge(asked, answered, obeys_switch=asked != thinking)
        if (closing := _closing_tag(asked + bridge)) is not None:
            bridge += closing
        space = " " if bridge.endswith(" ") else ""
        if not end.strip():  # then the next turn's start is what ends an answer
            continued = self._render([Turn("user", "a"), Turn("assistant", _ANSWER), _asking()])
            end = continued.partition(_ANSWER)[2].partition(_QUERY)[0]
        first = re.match(r"\s*(<[^<>\s]+>|\S+)", end)
        return bridge.removesuffix(space), space, first[0] if first else end or "\n"


def _asking(opening: str = "") -> Turn:
    return Turn("user", opening + _QUERY)


def _refusal(fault: str) -> InputError:
    return InputError(f"the model's chat template {fault}; pass --no-chat for plain lines")


def _bridge(asked: str, answered: str, obeys_switch: bool) -> str:
    """Text that leads from the generation prompt to where a finished answer has its content.
    Both are given from the end of the query on."""
    if answered.startswith(asked):
        return answered[len(asked) :]
    # Reasoning tags and white space aside, the two must agree for as long as both go on.
    ours, theirs = (
        [piece for piece in _PIECE.finditer(text) if not _REASONING_TAG.fullmatch(piece[0])]
        for text in (asked, answered)
    )
    agree = all(a[0] == b[0] for a, b in zip(ours, theirs, strict=False))
    if agree and len(ours) <= len(theirs):
        header = answered[theirs[len(ours)].start() :] if len(ours) < len(theirs) else ""
        return (_closing_tag(asked) or "") + header
    if obeys_switch:  # the template's own way to an answer without reasoning
        return ""
    raise _refusal("does not show where the final answer starts")


def _closing_tag(text: str) -> str | None:
    """What closes the reasoning block that `text` leaves open, if it does."""
    tags = [piece for piece in _PIECE.finditer(text) if _REASONING_TAG.fullmatch(piece[0])]
    if not tags or _CLOSING_TAG.search(tag := tags[-1][0]):
        return None
    if text[tags[-1].end() :].strip():
        raise _refusal("starts to reason before the answer")
    if "START" not in tag and not re.fullmatch(r".[\w:]+.", tag):
        raise _refusal(f"leaves the reasoning block {tag} open")
    closing = tag.replace("START", "END") if "START" in tag else f"{tag[0]}/{tag[1:]}"
    gap = text[tags[-1].end() :]
    return gap + closing + gap * 2
