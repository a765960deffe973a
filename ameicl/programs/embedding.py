"""Sentence embeddings, from sentence-transformers."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from ameicl.errors import InputError, first_line

# It has 11 million weights outside its vocabulary, so it adds little to the time of any run.
DEFAULT_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
TFIDF = "tfidf"
_HUB_SECONDS = 3
_TEXTS_AT_ONCE = 1024
_REMEMBERED_TEXTS = 300_000
_SPARE_TOKENS = 8  # for special tokens, and for a chunk that starts inside a word


@dataclass(frozen=True)
class Embedder:
    """Names a model, which is loaded when it is first used."""

    name: str
    revision: str = ""
    note: str | None = None  # why TF-IDF stands in for the default

    @property
    def is_tfidf(self) -> bool:
        return self.name == TFIDF

    def vectors(self, texts: Sequence[str]) -> np.ndarray:
        """Float32 rows of length 1."""
        return _model(self.name, self.revision).vectors(texts)


def load_embedder(name: str | None = None) -> Embedder:
    """`name` is a model on the Hugging Face hub, a folder, or "tfidf"."""
    if (chosen := name or DEFAULT_EMBEDDER) == TFIDF:
        return Embedder(TFIDF)
    if Path(chosen).is_dir():
        chosen = str(Path(chosen).resolve())
    try:
        _model(chosen, revision := _revision(chosen))
    except InputError as error:
        if name:
            raise
        return Embedder(TFIDF, note=f"TF-IDF stands in for sentence embeddings: {error}.")
    return Embedder(chosen, revision)


def _cached_folder(name: str, revision: str | None = None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(found).parent if isinstance(found, str) else None


def _revision(name: str) -> str:
    """A folder's digest, or a commit: the one that is here, or else the hub's."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    from ameicl.engine.digest import folder_digest

    try:
        if Path(name).is_dir():
            return folder_digest(Path(name))
        if folder := _cached_folder(name):
            return folder.name
        # One try: a download would go on retrying for a minute where there is no network.
        url = hf_hub_url(name, "config.json")
        return str(get_hf_file_metadata(url, timeout=_HUB_SECONDS).commit_hash)
    except Exception as error:  # each HTTP client of the hub's has errors of its own
        raise InputError(f"cannot get the embedder {name!r} ({first_line(error)})") from error


@cache
def _model(name: str, revision: str) -> "_Model":
    from sentence_transformers import SentenceTransformer

    from ameicl.engine.checkpoint import has_local_weights, loading

    is_newest = _revision(name) == revision
    if Path(name).is_dir() and not is_newest:
        raise InputError(f"the embedder {name} has changed since this run was made")
    # A download by commit would leave no record of which commit `main` is.
    commit = None if is_newest else revision
    with loading(name, commit):
        is_here = has_local_weights(name, commit)
        return _Model(SentenceTransformer(name, revision=commit, local_files_only=is_here))


class _Model:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._known: dict[str, bytes] = {}
        self._turn = threading.Lock()  # a server's requests share the model and its tokenizer

    def vectors(self, texts: Sequence[str]) -> np.ndarray:
        with self._turn:
            return self._vectors(texts)

    def _vectors(self, texts: Sequence[str]) -> np.ndarray:
        known = self._known
        for text in list(islice(known, max(len(known) - _REMEMBERED_TEXTS, 0))):
            del known[text]
        new = [text for text in dict.fromkeys(texts) if text not in known]
        for start in range(0, len(new), _TEXTS_AT_ONCE):
            some = new[start : start + _TEXTS_AT_ONCE]
            known |= zip(some, self._embed(some), strict=True)
        flat = np.frombuffer(b"".join(known[text] for text in texts), np.float16)
        return flat.reshape(len(texts), -1).astype(np.float32)

    def _embed(self, texts: list[str]) -> Iterator[bytes]:
        """The mean of each text's chunks."""
        chunks = list(map(self._chunks, texts))
        flat = [chunk for some in chunks for chunk in some]
        rows = iter(self._model.encode(flat, normalize_embeddings=True, show_progress_bar=False))
        for some in chunks:
            total = np.sum(list(islice(rows, len(some))), axis=0, dtype=np.float32)
            yield (total / (np.linalg.norm(total) or 1)).astype(np.float16).tobytes()

    def _chunks(self, text: str) -> list[str]:
        """Equal parts that each fit the model, which would otherwise drop the end of the text."""
        room = max((self._model.max_seq_length or np.inf) - _SPARE_TOKENS, _SPARE_TOKENS)
        if len(text.encode()) <= room:
            return [text]
        spans = self._model.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )["offset_mapping"]
        parts = -(-len(spans) // int(room))
        cuts = [spans[len(spans) * part // parts][0] for part in range(1, parts)]
        return [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
