"""Read what the model computes for rows, as blocks of features."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ameicl.data.task import Example
from ameicl.engine.base import Request
from ameicl.engine.job import Readings
from ameicl.programs.context import ContextWindow
from ameicl.programs.program import Program
from ameicl.programs.readout import Reading
from ameicl.scoring.scorer import ProgramScorer, possible


def fitted_request(
    scorer: ProgramScorer, prompt: Program, reading: Reading, rows: Sequence[Example]
) -> tuple[Request, int]:
    """The calls that read the rows, and how many of those were shortened."""
    layout, shown = prompt.layout, prompt.demonstrations
    fitted = ContextWindow(layout, scorer.engine).fit_queries([shown], rows, prompt.answer_tokens)
    request = layout.request(shown, fitted)
    if not reading.labels:  # a call needs a label, and one of a single token costs nothing
        request = replace(request, labels=[(layout.answer("A"),)] * len(rows))
    return request, sum(a is not b for a, b in zip(fitted, rows, strict=True))


def read_features(
    scorer: ProgramScorer,
    request: Request,
    reading: Reading,
    rows: Sequence[Example],
    keep: bool = True,
) -> dict[str, np.ndarray]:
    """Float32 blocks [rows, width]. Each call is stored alone, so it outlives changes to others."""
    wanted = {"hidden": True} if reading.hidden else {}
    layers = {"layers": reading.layers, "pooled": True} if reading.layers else {}
    names = ["last"] * reading.hidden
    names += [f"{kind}{layer}" for kind in ("layer", "mean") for layer in reading.layers]
    labels = len(request.labels[0])

    def pack(readings: Readings) -> list[bytes]:
        logits = readings.logprobs - readings.logprobs.mean(axis=1, keepdims=True)
        parts = [logits.astype("<f4")]
        if reading.hidden:
            arrays = [readings.arrays["hidden"][:, None]]
            arrays += [readings.arrays[k] for k in ("states", "mean_states") if reading.layers]
            parts += [_packed(state, reading.width) for a in arrays for state in a.swapaxes(0, 1)]
        return [b"".join(part[at].tobytes() for part in parts) for at in range(len(logits))]

    data = scorer.read_each(
        [request], str(reading), pack, keep, normalize=False, **wanted, **layers
    )
    table = np.frombuffer(b"".join(data), np.uint8).reshape(len(rows), -1)
    features = {}
    if reading.labels:
        features["labels"] = possible(table[:, : 4 * labels].view("<f4"), rows, gap=0)
    at = 4 * labels
    for name in names:
        end = at + 2 + 2 * int(table[0, at : at + 2].view("<u2")[0])
        features[name], at = table[:, at + 2 : end].view("<f2").astype(np.float32), end
    return features


def _packed(states: np.ndarray, width: int | None) -> np.ndarray:
    """Each state's width, which the last one need not share, then the state in float16. It is
    scaled as by RMSNorm, so that no model's states overflow."""
    states = states[:, :width].astype(float)
    scaled = states / np.sqrt((states**2).mean(axis=1, keepdims=True) + 1e-12)
    sizes = np.full((len(states), 1), states.shape[1], "<u2")
    return np.hstack([sizes, scaled.astype("<f2").view("<u2")])
