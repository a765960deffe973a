"""What one server accepts."""

from dataclasses import dataclass

from ameicl.errors import AmeiclError


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 32 << 20
    # Counted as if nothing were shared: each prefix x query x label spelled out in full.
    request_tokens: int = 32_000_000
    request_scores: int = 1_000_000
    queue: int = 256  # requests that have been accepted and are not yet answered


class Refused(AmeiclError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
