"""The arithmetic of the decay gate, which every kernel of linear attention shares.

The decay from token j to token i is 2^(g_i − g_j), where g is a running sum of log₂ decays. A
difference of sums loses what a huge term has pushed out of them. So terms are first clamped to
where they forget everything anyway, sums restart at least every 64 tokens, and they are twice as
wide as the inputs.
"""

import torch
import triton
import triton.language as tl

from safeops_kernels.common.primitives import LOG2_E

FORGETS_ALL = tl.constexpr(-110.0)  # exp of it is 0 in float32


def cumsum_dtype(inputs: torch.dtype) -> torch.dtype:
    return torch.float64 if inputs == torch.float32 else torch.float32


@triton.jit
def to_log2(log_decay: tl.tensor) -> tl.tensor:
    """The terms of g. Unlike `tl.maximum`, this clamp keeps a NaN."""
    return tl.where(log_decay < FORGETS_ALL, FORGETS_ALL, log_decay) * LOG2_E


@triton.jit
def decay_between(earlier: tl.tensor, later: tl.tensor, ordered: tl.tensor) -> tl.tensor:
    """The decay between tokens, given their g. Pairs out of order would overflow, and get 0."""
    return tl.exp2(tl.where(ordered, (later - earlier).to(tl.float32), float("-inf")))


@triton.jit
def split_decay(x: tl.tensor) -> tl.tuple:
    """exp(x) as two terms, for S · kept + (S · lost + update).

    A factor just under 1 rounds the same way at every step, and that adds up. Its distance from
    1, taken from the series, doesn't.
    """
    slow = tl.abs(x) < 1 / 32
    small = tl.where(slow, x, 0.0)
    lost = small * (1 + small * (1 / 2 + small * (1 / 6 + small / 24)))
    return tl.where(slow, 1.0, tl.exp(x)), lost
