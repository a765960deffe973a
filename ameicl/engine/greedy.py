"""One answer under greedy decoding, with labels as the drafts of speculative decoding."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ameicl.engine.encoding import Encoder
from ameicl.engine.job import Ids, length, pack, unpack


@dataclass(eq=False)
class Answer:
    """Drafts change how many jobs an answer takes, never its tokens."""

    encoder: Encoder
    prompt: Ids
    steps: int
    window: int  # the model's context, in tokens
    stop: str | None  # ends the answer, as any special token does
    labels: Sequence[str] = ()  # drafts, best first; if given, no other answer is finished
    tokens: list[int] = field(default_factory=list)
    ended: bool = False

    @property
    def text(self) -> str:
        text = self.encoder.decode(self.tokens)
        return (text.partition(self.stop)[0] if self.stop else text).strip()

    def next_contexts(self) -> list[Ids]:
        """The texts whose next token is wanted: this one so far, and each step of a draft."""
        room = min(self.steps, max(self.window - length(self.prompt), 1)) - len(self.tokens)
        if self.ended or room <= 0 or (draft := self._draft()) is None:
            return []
        start = self.prompt + pack(self.tokens)
        return [start + pack(draft[:count]) for count in range(min(len(draft) + 1, room))]

    def extend(self, contexts: Sequence[Ids], best: Sequence[int]) -> None:
        """Take the likeliest token after each of `next_contexts`, while the draft holds."""
        for context, token in zip(contexts, best, strict=True):
            if self.ended or not context.endswith(pack(self.tokens)):
                return
            if token in self.encoder.special_ids:
                self.ended = True
            else:
                self.tokens.append(token)
                self.ended = self.stop is not None and self.stop in self.encoder.decode(self.tokens)

    def _draft(self) -> list[int] | None:
        """The tokens that would complete a label, or None if the text starts no label."""
        if not self.labels:
            return []
        text = self.text.rstrip("\ufffd")  # a character may take several tokens
        label = next((each for each in self.labels if each.strip().startswith(text)), None)
        if label is None:
            return None
        ids = unpack(self.encoder.encode(label))
        return ids[len(self.tokens) :] if ids[: len(self.tokens)] == self.tokens else []
