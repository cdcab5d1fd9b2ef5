"""LFM2's gated short convolution, which has no recurrence.

B, C, x = in_proj(hidden)
y = out_proj(C · conv(B · x))
"""

from typing import Any

from torch import Tensor

from safeops.hf.recurrent.kind import RecurrentKind
from safeops.hf.recurrent.past import Past


class ShortConv(RecurrentKind):
    rules = ("causal_conv1d_forward", "causal_conv1d_fn")
    parts = ("in_proj", "out_proj")
    conv = "conv"

    def state_sizes(self, layer: Any) -> tuple[int, int, int]:
        return 0, 0, 0

    def mix(self, layer: Any, hidden: Tensor, past: Past) -> Any:
        in_gate, out_gate, x = layer.in_proj(past.mask(hidden)).chunk(3, 2)
        return layer.out_proj(out_gate * past.convolve(in_gate * x, layer.conv, with_silu=False))
