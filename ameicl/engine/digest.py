"""A digest of a model folder, which any changed weight changes."""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from huggingface_hub import cached_assets_path

# Smaller files are read every time, which takes a few hundredths of a second.
_WORTH_REMEMBERING = 256 << 20
# File times are coarse, so a file that has just changed could change again and keep its time.
_SETTLED_SECONDS = 3


def _model_files(folder: Path) -> list[Path]:
    suffixes = (".safetensors", ".bin", ".json", ".jinja")
    return [path for path in sorted(folder.iterdir()) if path.suffix in suffixes and path.is_file()]


def folder_digest(folder: Path) -> str:
    """Covers every byte of the weights, the configuration and the tokenizer."""
    files = _model_files(folder)
    with ThreadPoolExecutor(8) as pool:
        return combined(*(path.name for path in files), *pool.map(_file_digest, files))


def combined(*parts: str) -> str:
    """32 digits, so that it cannot be taken for a commit."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _file_digest(path: Path) -> str:
    """A large file's digest is remembered until its inode changes.

    Every write moves the inode's change time, which no program can set back. Windows has no such
    time, so nothing is remembered there.
    """
    status = path.stat()
    settled = time.time() - status.st_ctime > _SETTLED_SECONDS
    if os.name != "posix" or status.st_size < _WORTH_REMEMBERING or not settled:
        return _hash(path)
    identity = (path.resolve(), status.st_ino, status.st_size)
    key = combined(*map(str, (*identity, status.st_mtime_ns, status.st_ctime_ns)))
    with suppress(OSError):
        if len(known := _note(key).read_text()) == 32:  # else it is still being written
            return known
    digest = _hash(path)
    with suppress(OSError):  # a read-only cache only costs time
        _note(key).write_text(digest)
    return digest


def _note(key: str) -> Path:
    return cached_assets_path("ameicl", "digests") / key


def _hash(path: Path) -> str:
    import xxhash  # only model folders need it

    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]


def sampled_digest(folder: Path) -> str:
    """What run folders of version 0.1 hold: the files' sizes, and a thousand samples of each."""
    digest = hashlib.sha256()
    for path in _model_files(folder):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for offset in range(0, size, max(size // 1024, 4096)):
                file.seek(offset)
                digest.update(file.read(4096))
    return digest.hexdigest()[:40]
