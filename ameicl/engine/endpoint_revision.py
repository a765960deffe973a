"""What tells one model behind a chat endpoint from another, as the text of a `revision`."""

from dataclasses import dataclass
from urllib.parse import quote, unquote, urlsplit

import numpy as np

_MARK = "endpoint"
# One server's probe scores move by about 0.02 with its cache, and two servers' by 0.03.
_SAME_SCORES = 0.1


@dataclass(frozen=True)
class EndpointRevision:
    url: str  # without secrets
    version: str  # a digest of the weights, or else all that the server says of them
    scores: tuple[float, ...] = ()  # the probe's likeliest log-probabilities, if they repeat

    def __str__(self) -> str:
        scores = (f"{score:.2f}" for score in self.scores)
        return " ".join([_MARK, self.url, quote(self.version, safe=":/@,"), *scores])

    @classmethod
    def parse(cls, revision: str | None) -> "EndpointRevision | None":
        """None for any other engine's revision."""
        match (revision or "").split(" "):
            case [mark, url, version, *scores] if mark == _MARK:
                return cls(url, unquote(version), tuple(map(float, scores)))
        return None

    @property
    def host(self) -> str:
        host = str(urlsplit(self.url).hostname)
        return "localhost" if host in ("127.0.0.1", "::1") else host

    def is_same_model(self, other: "EndpointRevision | None") -> bool:
        if not other or (self.version, len(self.scores)) != (other.version, len(other.scores)):
            return False
        gap = np.abs(np.subtract(self.scores, other.scores)).sum()
        return bool(gap <= _SAME_SCORES * len(self.scores))


def endpoint_host(revision: str) -> str | None:
    """None for any other engine's revision."""
    found = EndpointRevision.parse(revision)
    return found.host if found else None
