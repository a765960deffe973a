"""Text to token ids, equal to tokenising prefix + query + label as one string.

Tokenising every combination would cost more than a GPU's forward pass. A seam only changes the
tokens of the word before it, so each piece is tokenised once, behind that word, and spliced on.
"""

import re
import secrets
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import product
from typing import Any

from tokenizers import AddedToken, Tokenizer

from ameicl.engine.job import WIDTH, Ids, Labels, length, pack, shared_length
from ameicl.errors import InputError

# Only a special token's spelling behind this mark becomes that token. Users' text cannot hold it.
_MARK = f"\ufdd0{secrets.token_hex(8)}\ufdd1"
# Matched on reversed text: the last word, with the white space on both sides of it.
_LAST_WORD = re.compile(r"\s*\S*\s*")
_CACHED_PIECES = 1 << 14
_CACHED_CHARACTERS = 4096
_SEAM_PROBE = (
    ("It is one of the", "A: 12 yes\n", "so, b.\n\n", "x  y ", "in 1234"),
    ("Review: ok", " best of the", "\nA:", "56 7", "'s  "),
)


def unmark(text: str) -> str:
    """Text as users see it, without the marks that `Encoder.mark_special` adds."""
    return text.replace(_MARK, "")


class Encoder:
    """Wraps a transformers tokenizer, which it leaves unchanged."""

    def __init__(self, tokenizer: Any) -> None:
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise InputError(f"{type(tokenizer).__name__} is not backed by the tokenizers library")
        self.tokenizer = tokenizer
        self._backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = True
        special = {i: t for i, t in self._backend.get_added_tokens_decoder().items() if t.special}
        self._backend.add_tokens(
            [
                AddedToken(_MARK + t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in special.values()
            ]
        )
        self._marked = {self._backend.token_to_id(_MARK + t.content): i for i, t in special.items()}
        self.special_ids = frozenset(special)
        spellings = sorted((t.content for t in special.values()), key=len, reverse=True)
        self.spellings = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        first = tokenizer("a")["input_ids"][:1]
        self.bos = pack(first) if first and first[0] == tokenizer.bos_token_id else b""
        self._short_piece = lru_cache(_CACHED_PIECES)(self._tokenize)
        self._short_seam = lru_cache(_CACHED_PIECES)(self._seam)
        self._labels = lru_cache(1024)(self._label_set)
        self.token_text = lru_cache(_CACHED_PIECES)(lambda token: self.decode([token]))
        self._local = True
        self._local = all(
            self._join(a, self.encode(a), b) == self.encode(a + b) for a, b in product(*_SEAM_PROBE)
        )

    def mark_special(self, text: str) -> str:
        """Let special tokens in trusted text, such as a chat template, act as special tokens."""
        return self.spellings.sub(lambda match: _MARK + match[0], text)

    def encode(self, text: str) -> Ids:
        """The ids of `text` alone, with no token added."""
        return self._short_piece(text) if len(text) < _CACHED_CHARACTERS else self._tokenize(text)

    def start(self, ids: Ids) -> Ids:
        """`ids` behind one beginning-of-sequence token, if the model uses one."""
        return ids if ids.startswith(self.bos) else self.bos + ids

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))

    @cached_property
    def longest_token(self) -> int:
        """In characters, at least."""
        return max(map(len, self._backend.get_vocab()))

    def joined(self, prefix: str, texts: Iterable[str]) -> list[Ids]:
        """The ids of `prefix + text` for each text."""
        head, word = self.encode(prefix), self._last_word(prefix)
        return [self._join(prefix, head, text, word) for text in texts]

    def calls(
        self,
        prefix: str,
        queries: Iterable[str],
        labels: Iterable[tuple[str, ...]],
        add_bos: bool = True,
    ) -> tuple[list[Ids], list[Labels]]:
        """The context and label ids of each query, with its labels, under one prefix."""
        head, word = self.encode(prefix), self._last_word(prefix)
        contexts, label_sets = [], []
        for query, choices in zip(queries, labels, strict=True):
            ids = self._join(prefix, head, query, word)
            replaced, label_ids = self._labels(self._last_word(word + query), choices)
            if not replaced or not ids.endswith(replaced):
                replaced, label_ids = self._label_set(prefix + query, choices)
            context = ids[: len(ids) - len(replaced) + WIDTH] if replaced else b""
            contexts.append(self.start(context) if add_bos else context)
            label_sets.append(label_ids)
        return contexts, label_sets

    def _tokenize(self, text: str) -> Ids:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"text is not valid Unicode: {error}") from None
        ids = self._backend.encode(text, add_special_tokens=False).ids
        return pack([self._marked.get(i, i) for i in ids] if _MARK in text else ids)

    def _last_word(self, text: str) -> str:
        match = _LAST_WORD.match(text[::-1]) if self._local else None
        return text[len(text) - match.end() :] if match else text

    def _seam(self, before: str, after: str) -> tuple[Ids, Ids]:
        """What the end of `before`'s ids turns into when `after` follows. Both results start at
        the last token that stays; the first is empty if none does."""
        alone, joined = self.encode(before), self._tokenize(before + after)
        at = (shared_length(alone, joined) - 1) * WIDTH
        return (alone[at:], joined[at:]) if at >= 0 else (b"", joined)

    def _join(self, before: str, ids: Ids, after: str, word: str | None = None) -> Ids:
        word = self._last_word(before) if word is None else word
        seam = self._short_seam if len(word) + len(after) < _CACHED_CHARACTERS else self._seam
        old, new = seam(word, after)
        if old and ids.endswith(old):
            return ids[: -len(old)] + new
        return self.encode(before + after)

    def _label_set(self, before: str, labels: tuple[str, ...]) -> tuple[Ids, Labels]:
        """The end of `before`'s ids, from the last token that every label leaves alone, and the
        labels' ids after that token. Only from there on do their probabilities compare."""
        alone = self.encode(before)
        joined = [self._tokenize(before + label) for label in labels]
        shared = [shared_length(alone, ids) for ids in joined]
        for label, ids, count in zip(labels, joined, shared, strict=True):
            if count == length(ids):
                raise InputError(f"the label {label!r} adds no token to the text before it")
        stays = min(shared)
        ending = alone[(stays - 1) * WIDTH :] if stays else b""
        return ending, Labels(tuple(ids[stays * WIDTH :] for ids in joined))
