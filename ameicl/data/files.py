"""Writing a file so that a failure leaves the old one whole."""

import os
from pathlib import Path


def write_text(path: Path, text: str) -> None:
    """Readers see the old file or the whole new one, even on a full disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
