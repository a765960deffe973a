"""Choose how a model runs, by comparing each faster path with its plain forward pass."""

import copy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ameicl.engine.hardware import is_out_of_memory
from ameicl.engine.hf.packed import CannotPack, PackedPath
from ameicl.engine.hf.trie import Trie
from ameicl.engine.hf.trunk import Trunk, upload
from ameicl.engine.hf.unpacked import UnpackedPath
from ameicl.engine.job import pack, unpack
from ameicl.errors import first_line
from ameicl.kernels import REFERENCE, Kernels
from ameicl.kernels.head import Perturbation

PROBE_TEXT = (
    "Review: the film was a quiet surprise, and I would gladly see it again. Sentiment: positive "
    "Question: which river runs through the middle of Paris? Answer: the Seine, from east to west."
)
# Between them, these take every launch configuration of a head kernel.
_HEAD_ROWS = (3, 40, 520)
_HEAD_LABELS = (0, 2, 150)

Path = PackedPath | UnpackedPath


class Probe:
    """Three sequences with a common start, and the model's own results for them.

    NaN passes every check here and is reported by the first job, as the dtype's fault.
    """

    def __init__(self, trunk: Trunk, tokens: list[int]) -> None:
        self.trunk = trunk
        if len(set(tokens)) < 16:  # a tokenizer that knows none of the words
            tokens = np.random.default_rng(0).integers(len(trunk.head.weight), size=40).tolist()
        tokens = (tokens * 40)[:40]
        sequences = sorted({pack(tokens[:18] + tokens[at : at + 7]) for at in (18, 25, 32)})
        self.trie = Trie(sequences)
        batch = upload(np.array([unpack(ids) for ids in sequences]), trunk.device)
        states, logits = trunk.with_logits(batch)
        self.hidden, self._shared = states[:, -1], states[:, 17].float()
        self.logits = logits[:, -1].float()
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
        return _states(path, self.trie, self.trie.ends)

    def matches(self, hidden: Tensor) -> bool:
        """Whether these are the model's own states at the ends of the sequences."""
        return _close(hidden, self.hidden, self.tolerance)

    def objection(self, path: Path, thorough: bool = True) -> str | None:
        """Why the path cannot be used, if it cannot."""
        try:
            if thorough and isinstance(path, PackedPath):
                hidden = self._run_packed(path)
            else:
                hidden = self.run(path)
        except Exception as error:  # an unknown architecture can fail in any way
            if is_out_of_memory(error):
                raise
            return first_line(error)
        return None if self.matches(hidden) else "it differs from the model's forward pass"

    def _run_packed(self, path: PackedPath) -> Tensor:
        trie = self.trie
        wanted = np.arange(trie.ends[0], len(trie))  # the first branch's end, and all the others
        hidden = _states(path, trie, wanted)
        if len(path.windows) != self.trunk.config.num_hidden_layers:
            raise CannotPack("some layers do not use transformers' attention interface")
        # A recurrent state can leak by less than bfloat16's error, so this check is far stricter.
        # Only experts, whose batches follow the tokens, may round a sibling differently.
        changed = copy.copy(trie)
        changed.tokens = trie.tokens.copy()
        changed.tokens[trie.shared[1] : trie.starts[1]] = trie.tokens[2]
        routed = any("expert" in name for name, _ in self.trunk.model.named_modules())
        tolerance = self.tolerance if routed else 2e-5
        if not _close(_states(path, changed, wanted)[1:], hidden[1:], tolerance):
            raise CannotPack("one branch of the tree changes its siblings")
        if path.kernels.head is not REFERENCE.head:
            self._check_head_kernel(path.kernels)
        return hidden[upload(trie.ends - wanted[0], hidden.device)]

    def _check_head_kernel(self, kernels: Kernels) -> None:
        head = self.trunk.head
        reference = replace(head)  # a copy, so that its float32 weights are freed afterwards
        for count in _HEAD_LABELS:
            labels = self.logits[0].topk(min(count, self.logits.shape[1])).indices
            gram = head.gram(labels)
            for rows in _HEAD_ROWS:
                hidden = self.hidden[torch.arange(rows).to(labels) % len(self.hidden)]
                perturb = Perturbation(labels, gram, labels.new_zeros(rows)) if count else None
                got = kernels.head(hidden, head, perturb)
                expected = REFERENCE.head(hidden, reference, perturb)
                if (got.lse - expected.lse).abs().max() > 1e-2 or (
                    got.direction is not None
                    and expected.direction is not None
                    and (got.direction - expected.direction).norm()
                    > 1e-2 * (expected.direction.norm() + rows**0.5)
                ):
                    raise CannotPack("the head kernel disagrees with its reference")

    def run_last_in_a_full_pass(self, path: PackedPath) -> Tensor:
        """`run`, behind short texts that fill the pass, so that rows lie far from positions."""
        room = path.pass_tokens * path.lanes.count - len(self.trie) - 4
        tail = self.trie.tokens[:15].tolist()
        count = room * 255 // 256 // 16  # each adds 16 nodes, and every 256th one more
        fillers = [pack([0] * 4 + [*divmod(i, 256), *tail]) for i in range(count)]
        trie = Trie(fillers + self.trie.sequences)
        return _states(path, trie, trie.ends[len(fillers) :])


def _states(path: Path, trie: Trie, wanted: np.ndarray) -> Tensor:
    return torch.cat([hidden for hidden, _ in path.hidden_states(trie, wanted)])


def _close(got: Tensor, expected: Tensor, tolerance: float) -> bool:
    # GPT-2's states share a few huge coordinates, so errors are set against their spread.
    expected = expected.float()
    spread = (expected - expected.mean(dim=0)).norm() + 0.1 * expected.norm()
    return not (got.float() - expected).norm() > tolerance * spread


def row_limit(config: Any) -> float:
    """Rows that a pass may have. Llama 4 scales queries by their row, as if it were a position."""
    tuned = getattr(config, "attn_temperature_tuning", False)
    return config.floor_scale - 1 if tuned else float("inf")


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
