"""Attention over a prefix tree of tokens that is packed in depth-first order.

A token attends to its ancestors. In depth-first order, those of a run of consecutive tokens are
the ancestors of the first one plus the run itself, so each tile of `TILE` rows gets one short list
of keys and there is no [tokens, tokens] mask.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

TILE = 64
# Keys gathered at once by the reference: they should stay in the cache, however long the prefix.
_GATHERED_KEYS = 640
# A GPU's time goes to launches instead, so it takes as many as some hundreds of megabytes hold.
_GPU_GATHERED_KEYS = 1 << 15


@dataclass(frozen=True, eq=False)
class TreeLayout:
    """Who attends to whom. Keys live in `slots`, and the query rows are the last slots.

    Slot j is an ancestor of slot i, or i itself, when
    `node[j] <= node[i] < until[j]` and `depth[j] <= depth[i]`.
    """

    node: Tensor  # [slots] depth-first index
    until: Tensor  # [slots] depth-first index of the next node at the same depth
    depth: Tensor  # [slots] position in the sequence
    keys: Tensor  # [tiles, widest] slots that a tile may attend to, then padding
    counts: Tensor  # [tiles] entries of `keys` that are not padding
    rows: int
    # The reference's masks, which all layers with the same window share.
    groups: dict[tuple[int | None, int], list["_Tiles"]] = field(default_factory=dict, repr=False)
    _copies: dict[torch.device, "TreeLayout"] = field(default_factory=dict, repr=False)

    def to(self, device: torch.device) -> "TreeLayout":
        """For a model that is spread over several devices."""
        if device == self.node.device:
            return self
        if device not in self._copies:
            tensors = (self.node, self.until, self.depth, self.keys, self.counts)
            node, until, depth, keys, counts = (tensor.to(device) for tensor in tensors)
            self._copies[device] = TreeLayout(node, until, depth, keys, counts, self.rows)
        return self._copies[device]


@dataclass(frozen=True, eq=False)
class _Tiles:
    rows: slice
    keys: Tensor  # [kv heads * tiles * width] index into [slots * kv heads]
    mask: Tensor  # [tiles, rows per tile, 1, width], additive


def _tile_groups(
    layout: TreeLayout, window: int | None, kv_heads: int, dtype: torch.dtype
) -> list[_Tiles]:
    counts = layout.counts.tolist()
    offset = len(layout.node) - layout.rows
    whole, on_cpu = layout.rows // TILE, layout.node.device.type == "cpu"
    step = max(1, (_GATHERED_KEYS if on_cpu else _GPU_GATHERED_KEYS) // max(counts))
    spans = [(first, min(first + step, whole)) for first in range(0, whole, step)]
    if whole < len(counts):
        spans.append((whole, whole + 1))
    groups = []
    for first, last in spans:
        rows = slice(first * TILE, min(last * TILE, layout.rows))
        # oneDNN builds a kernel for each shape, so widths come in steps.
        width = min(-(-max(counts[first:last]) // 16) * 16, layout.keys.shape[1])
        keys = layout.keys[first:last, None, :width].long()
        node = layout.node[offset:][rows].view(last - first, -1, 1)
        distance = layout.depth[offset:][rows].view(last - first, -1, 1) - layout.depth[keys]
        visible = (layout.node[keys] <= node) & (node < layout.until[keys]) & (distance >= 0)
        visible &= torch.arange(width, device=keys.device) < layout.counts[first:last, None, None]
        if window is not None:
            visible &= distance < window
        mask = torch.where(visible, 0.0, -torch.inf).to(dtype)
        by_head = keys.flatten() * kv_heads + torch.arange(kv_heads, device=keys.device)[:, None]
        groups.append(_Tiles(rows, by_head.flatten(), mask[:, :, None]))
    return groups


def tree_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: TreeLayout,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """Map query [rows, heads, dim] and key, value [slots, kv heads, dim] to [rows, heads, dim]."""
    _, kv_heads, dim = key.shape
    if (window, kv_heads) not in layout.groups:
        layout.groups[window, kv_heads] = _tile_groups(layout, window, kv_heads, query.dtype)
    out = query.new_empty(*query.shape[:2], value.shape[-1])
    for group in layout.groups[window, kv_heads]:
        tiles, rows, _, width = group.mask.shape
        # Two batched products beat PyTorch's fused CPU attention twice over in bfloat16. Query
        # heads that share a key head count as more rows, so keys are not repeated for them.
        q = query[group.rows].view(tiles, rows, kv_heads, -1, dim).permute(2, 0, 1, 3, 4)
        q = torch.mul(q, scale, out=q.new_empty(q.shape)).view(kv_heads * tiles, -1, dim)
        k, v = (
            x.flatten(0, 1).index_select(0, group.keys).view(len(q), width, -1)
            for x in (key, value)
        )
        scores = torch.bmm(q, k.mT).view(kv_heads, tiles, rows, -1, width)
        if softcap is not None:
            scores = scores.div_(softcap).tanh_().mul_(softcap)
        weights = scores.add_(group.mask).softmax(dim=-1).view(len(q), -1, width)
        mixed = torch.bmm(weights, v).view(kv_heads, tiles, rows, -1).permute(1, 2, 0, 3)
        out[group.rows].view(mixed.shape).copy_(mixed)
    return out
