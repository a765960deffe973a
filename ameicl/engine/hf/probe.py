"""Choose how a model runs, by comparing each faster path with its plain forward pass."""

import logging
from dataclasses import replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ameicl.engine.hf.packed import CannotPack, PackedPath
from ameicl.engine.hf.trie import Trie
from ameicl.engine.hf.trunk import Trunk, upload
from ameicl.engine.job import pack
from ameicl.errors import first_line
from ameicl.kernels import REFERENCE, Kernels
from ameicl.kernels.head import Perturbation

log = logging.getLogger("ameicl")

PROBE_TEXT = (
    "Review: the film was a quiet surprise, and I would gladly see it again. Sentiment: positive "
    "Question: which river runs through the middle of Paris? Answer: the Seine, from east to west."
)


class Path(Protocol):
    def hidden_states(self, trie: Trie, wanted: np.ndarray) -> Any: ...


class Probe:
    """Three sequences with a common start, and the model's own results for them."""

    def __init__(self, trunk: Trunk, tokens: list[int]) -> None:
        self.trunk = trunk
        tokens = (tokens * 40)[:40]
        sequences = [tokens[:18] + tokens[at : at + 7] for at in (18, 25, 32)]
        self.trie = Trie([pack(ids) for ids in sequences])
        self.wanted = np.unique(self.trie.ends)
        batch = upload(np.array(sequences)[np.unique(self.trie.ends, True)[1]], trunk.device)
        arguments = {"attention_mask": torch.ones_like(batch), "use_cache": False}
        states = trunk(batch, **arguments)[0]
        self.hidden, self._shared = states[:, -1], states[:, 17].float()
        self.logits = trunk.model(input_ids=batch, **arguments).logits[:, -1].float()
        self.tolerance = 2e-4 if self.hidden.dtype == torch.float32 else 0.1

    def is_causal(self) -> bool:
        """The last shared token's state must not depend on what follows it."""
        drift = (self._shared - self._shared[0]).norm()
        return not drift > self.tolerance / 5 * self._shared.norm()

    def head_matches(self) -> bool:
        tokens = self.logits[0].topk(min(64, self.logits.shape[1])).indices
        error = self.trunk.head.logits(self.hidden, tokens) - self.logits[:, tokens]
        return not error.norm() > self.tolerance / 5 * self.logits[:, tokens].norm()

    def run(self, path: Path) -> Tensor:
        return torch.cat([hidden for hidden, _ in path.hidden_states(self.trie, self.wanted)])

    def passes(self, path: Path) -> bool:
        """NaN passes here and is reported by the first job, as the dtype's fault."""
        try:
            hidden = self.run(path)
            if isinstance(path, PackedPath):
                self._check_packed(path)
        except Exception as error:  # an unknown architecture can fail in any way
            log.debug("%s is ruled out: %s", type(path).__name__, first_line(error))
            return False
        # GPT-2's states share a few huge coordinates, so errors are set against their spread.
        expected = self.hidden.float()
        spread = (expected - expected.mean(dim=0)).norm() + 0.1 * expected.norm()
        return not (hidden.float() - expected).norm() > self.tolerance * spread

    def _check_packed(self, path: PackedPath) -> None:
        if len(path.windows) != self.trunk.config.num_hidden_layers:
            raise CannotPack("some layers do not use transformers' attention interface")
        if path.kernels.head is not REFERENCE.head and not self._head_kernel_matches(path.kernels):
            raise CannotPack("the head kernel disagrees with its reference")

    def _head_kernel_matches(self, kernels: Kernels) -> bool:
        head = self.trunk.head
        labels = self.logits[0].topk(2).indices
        perturb = Perturbation(labels, head.gram(labels), labels.new_zeros(len(self.hidden)))
        got = kernels.head(self.hidden, head, perturb)
        # A copy, so that the reference's float32 weights are freed afterwards.
        expected = REFERENCE.head(self.hidden, replace(head), perturb)
        return all(
            a is not None and b is not None and torch.allclose(a, b, rtol=1e-2, atol=1e-2)
            for a, b in zip(got, expected, strict=True)
        )


def length_limit(config: Any, windows: list[int | None] | None) -> float:
    """Longest text for which sharing a prefix is exact, where a short probe cannot tell.

    `windows` are the sliding windows that reached the packed attention, if that path runs.
    """
    limits = [float("inf")]
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if settings.get("rope_type") == "longrope":
            limits.append(settings["original_max_position_embeddings"])
    if windows is not None:
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
        if "sliding_attention" in kinds and not any(windows):
            limits.append(getattr(config, "sliding_window", None) or limits[0])
        limits.append(getattr(config, "attention_chunk_size", None) or limits[0])
    return min(limits)
