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

    @property
    def body_values(self) -> int:
        """Numbers, strings and other JSON values in one body."""
        return max(self.body_bytes, Limits.body_bytes) // 4

    @property
    def body_lists(self) -> int:
        """Lists and objects in one body."""
        return self.body_values // 4


class Refused(AmeiclError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status
