"""Turns log_decay into a chunk's weights.

The decay from token j to token i is 2^(g_i − g_j), where g is a running sum of log₂ decays. A
difference of sums loses what a huge term has pushed out of them. So terms are first clamped to
where they forget everything anyway, sums restart with each block, and for float32 inputs they
are float64.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.common.primitives import LAUNCH_OPTIONS, LOG2_E
from safeops_kernels.common.varlen import (
    BLOCK,
    CUT_SIZES,
    Cuts,
    Piece,
    count_blocks,
    locate,
    piece_of,
)

FORGETS_ALL = tl.constexpr(-110.0)  # exp of it is 0 in float32


class Weights(NamedTuple):
    """In a sweep's own direction, so that the same step serves both."""

    g: tl.tensor  # [C]: the sums, negated when going backward
    read: tl.tensor  # [C]: from the incoming state to each token
    write: tl.tensor  # [C]: log₂, from each token to the outgoing state
    total: tl.tensor  # log₂, over the whole chunk
    largest_write: tl.tensor


@triton.jit
def load_weights(
    sums: tl.tensor, piece: Piece, t: tl.tensor, reverse: tl.tensor, C: tl.constexpr
) -> Weights:
    """For a piece's chunk at t. Whole blocks need no masks, which would cost a tenth of a step."""
    sums += piece.blocks + t
    g, first, total = tl.load(sums + tl.arange(0, C)), tl.load(sums), tl.load(sums + C - 1)
    if C < BLOCK:
        before = tl.load(sums - 1, t % BLOCK != 0, 0.0)
        g, first, total = g - before, first - before, total - before
    g *= tl.where(reverse, -1.0, 1.0)
    read = tl.exp2((g + tl.where(reverse, total, 0.0)).to(tl.float32))
    write = (tl.where(reverse, 0.0, total) - g).to(tl.float32)
    largest_write = tl.where(reverse, first, 0.0).to(tl.float32)
    return Weights(g, read, write, total.to(tl.float32), largest_write)


@triton.jit
def between_tokens(weights: Weights, visible: tl.tensor) -> tl.tensor:
    """[C, C]. The hidden half would overflow, so it is masked before the power is taken."""
    exponents = (weights.g[:, None] - weights.g[None, :]).to(tl.float32)
    return tl.exp2(tl.where(visible, exponents, float("-inf")))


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


@triton.jit(do_not_specialize=[*CUT_SIZES, "batch_stride", "time_stride", "head_stride"])
def _sum_decays(
    plan: tl.tensor,
    T: tl.tensor,
    L: tl.tensor,
    H: tl.tensor,
    log_decay: tl.tensor,
    batch_stride: tl.int64,
    time_stride: tl.int64,
    head_stride: tl.int64,
    sums: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    segment = locate(plan, T, L, H, tl.program_id(0))
    log_decay += segment.b.to(tl.int64) * batch_stride + segment.h.to(tl.int64) * head_stride
    tile = tl.arange(0, ROWS)[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    for sequence in range(segment.first, segment.last + 1):
        piece = piece_of(segment, sequence)
        for start in range(0, piece.length, ROWS * BLOCK):
            t = start + tile
            inside = t < piece.length
            x = tl.load(log_decay + (piece.start + t).to(tl.int64) * time_stride, inside, 0.0)
            x = x.to(sums.dtype.element_ty)
            x = tl.where(x < FORGETS_ALL, FORGETS_ALL, x) * LOG2_E  # keeps a NaN
            tl.store(sums + piece.blocks + t, tl.cumsum(x, 1), t // BLOCK * BLOCK < piece.length)


def sum_decays(cuts: Cuts, log_decay: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """g, in blocks, for inputs of this dtype."""
    if log_decay is None:
        return None
    batch, _, heads = log_decay.shape
    wide = torch.float64 if dtype == torch.float32 else torch.float32
    sums = log_decay.new_empty(batch, heads, count_blocks(cuts), BLOCK.value, dtype=wide)
    _sum_decays[(batch * cuts.per_row * heads,)](
        *cuts, log_decay, *log_decay.stride(), sums, ROWS=64, num_warps=8, **LAUNCH_OPTIONS
    )
    return sums
