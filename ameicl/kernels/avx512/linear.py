"""A linear layer with its bias, activation and gate. Products are summed in float32."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ameicl.kernels.avx512 import LANES, simd
from ameicl.kernels.avx512.launch import kernel
from ameicl.kernels.avx512.simd import ROWS

_SWISH, _GELU, _RELU = 1, 2, 3
ACTIVATIONS = {("none", ""): 0, ("swish", ""): _SWISH, ("gelu", "tanh"): _GELU, ("relu", ""): _RELU}
_UNITS_PER_THREAD = 4  # at least, so that the threads finish together


@kernel("x weight bias gate out rows inputs outputs block stride activation wide")
def _linear(a: Any) -> None:
    panels, pairs, size = a.outputs // LANES, a.inputs // 2, 2 * a.inputs * LANES
    while True:
        unit = simd.count_up(a.units)
        first, column = unit // panels * a.block, unit % panels * LANES
        if first >= a.rows:
            return
        end = min(first + a.block, a.rows)
        # Weights come from memory, so the panel that this thread is likely to get next is fetched.
        panel = a.weight + unit % panels * size
        for row in range(first, end, ROWS):
            rows = simd.some_rows(a.x, 2 * a.inputs, row, end)
            fetched = (row - first) // ROWS * pairs * simd.FETCHED
            ahead = panel + a.stride * size + fetched if fetched < size else 0
            for index in range(ROWS):
                for line in (0, LANES):
                    place = 2 * ((row + index) * a.outputs + column) + line
                    simd.prefetch(a.out + (place << a.wide))
                    if a.gate:
                        simd.prefetch(a.gate + place)
            sums = simd.product(rows, 4, panel, pairs, ahead)
            for index in range(min(ROWS, end - row)):
                at = (row + index) * a.outputs + column
                y = sums[index] + simd.load(a.bias + 4 * column)
                if a.activation == _SWISH:
                    y = y * simd.sigmoid(y)
                elif a.activation == _GELU:  # (1 + tanh(u)) / 2 is sigmoid(2u)
                    y = y * simd.sigmoid(y * (y * y * 0.0713548163 + 1.5957691216))
                elif a.activation == _RELU:
                    y = simd.if_below(y, 0.0, 0.0, y)
                if a.gate:
                    y = y * simd.load_bfloat(a.gate + 2 * at)
                if a.wide:
                    simd.store(a.out + 4 * at, y)
                else:
                    simd.store_bfloat(a.out + 2 * at, y)


class Linear(nn.Module):
    """Like the reference, but `dtype` may ask for float32 results from bfloat16 input."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, activation: tuple[str, str], dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.out_features, self.in_features = weight.shape
        spare = -self.out_features % LANES
        pairs = F.pad(weight.detach(), (0, 0, 0, spare)).contiguous().view(torch.int32)
        self._panels = pairs.view(-1, LANES, pairs.shape[1]).mT.contiguous()
        bias = torch.zeros(self.out_features) if bias is None else bias.detach().float()
        self._bias = F.pad(bias, (0, spare)).contiguous()
        self._activation, self._dtype = ACTIVATIONS[activation], dtype

    def forward(self, x: Tensor) -> Tensor:
        return self.times(x, None)

    def times(self, x: Tensor, gate: Tensor | None) -> Tensor:
        """`self(x) * gate`."""
        inputs, outputs, shape = self.in_features, self._bias.shape[0], x.shape[:-1]
        if x.shape[-1] != inputs or x.dtype != torch.bfloat16:
            raise ValueError(f"expected {inputs} bfloat16 inputs, not {x.shape[-1]} of {x.dtype}")
        if gate is not None and (gate.shape != (*shape, outputs) or gate.dtype != x.dtype):
            return self(x) * gate
        rows, out = shape.numel(), x.new_empty(*shape, outputs, dtype=self._dtype)
        threads = torch.get_num_threads()
        blocks = -(-_UNITS_PER_THREAD * threads * LANES // outputs)
        _linear(
            x.contiguous(),
            self._panels,
            self._bias,
            0 if gate is None else gate.contiguous(),
            out,
            rows,
            inputs,
            outputs,
            (rows // (blocks * ROWS) + 1) * ROWS,
            threads,
            self._activation,
            self._dtype == torch.float32,
        )
        return out if outputs == self.out_features else out[..., : self.out_features].contiguous()
