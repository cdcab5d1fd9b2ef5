"""Which tokens a program works on.

Each row of the batch is cut into *segments* of L tokens, which run in parallel. Packed sequences
ignore those cuts, so a program walks through the *pieces* of sequences that lie in its segment.
Every program so gets the same number of tokens, whatever the lengths, and the host never needs
to know them. A piece's chunks are counted from its own first token.

    sequences   |-----------|--|--------------------------|----|
    segments    |------------------|------------------|------------------|
    pieces      |-----------|--|---|------------------|---|----|  uncovered
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.primitives import ABSENT, LAUNCH_OPTIONS, given, offsets, only_if

# A plan is int32: these three, then each segment's range of sequences, then the offsets.
_COVERED = tl.constexpr(0)  # the last offset
_BAD = tl.constexpr(1)  # whether the offsets are invalid, in which case there are no pieces
_BLOCKS = tl.constexpr(2)  # `count_blocks`
_RANGES = tl.constexpr(3)
_NO_PLAN = ABSENT.int()

# A multiple of every chunk size. Unless sequences are packed, segments are whole blocks.
BLOCK = tl.constexpr(64)


class Cuts(NamedTuple):
    """The first four arguments of every kernel that calls `locate`."""

    plan: Tensor  # absent unless sequences are packed
    length: int
    segment_length: int
    heads: int

    @property
    def per_row(self) -> int:
        return cdiv(self.length, self.segment_length)


CUT_SIZES = ["T", "L", "H"]  # for do_not_specialize


class Segment(NamedTuple):
    b: tl.tensor
    h: tl.tensor
    H: tl.tensor
    T: tl.tensor
    start: tl.tensor  # its tokens are start..stop − 1
    stop: tl.tensor
    first: tl.tensor  # and its sequences first..last
    last: tl.tensor
    cut: tl.tensor  # which of the batch's cuts it ends at
    first_block: tl.tensor
    bounds: tl.tensor  # points to the sequences' offsets, or nowhere


class Piece(NamedTuple):
    sequence: tl.tensor
    start: tl.tensor
    length: tl.tensor
    opens: tl.tensor  # whether its sequence starts here, rather than in an earlier segment
    closes: tl.tensor
    scalars: tl.tensor  # its first token's place in a contiguous [B, H, T] tensor
    blocks: tl.tensor  # the same, where each piece is padded to whole blocks


@triton.jit
def is_bad_span(n: tl.tensor, begin: tl.tensor, end: tl.tensor, T: tl.tensor) -> tl.tensor:
    """Whether entries n and n + 1 of cu_seqlens, `begin` and `end`, are invalid for T tokens."""
    return (end < begin) | (end > T) | (n == 0) & (begin != 0)


@triton.jit
def locate(plan: tl.tensor, T: tl.tensor, L: tl.tensor, H: tl.tensor, task: tl.tensor) -> Segment:
    """The segment and head of one of B · segments per row · H tasks."""
    per_row = tl.cdiv(T, L)
    index = task // H
    b = index // per_row
    start = index % per_row * L
    first, last, bounds = b, b, plan
    first_block = (b.to(tl.int64) * H + task % H) * tl.cdiv(T, BLOCK)
    if given(plan):
        first = tl.load(plan + _RANGES + 2 * index)
        last = tl.load(plan + _RANGES + 2 * index + 1)
        bounds = plan + _RANGES + 2 * per_row
        first_block = (task % H).to(tl.int64) * tl.load(plan + _BLOCKS) + index
    stop = start + tl.minimum(L, T - start)
    return Segment(b, task % H, H, T, start, stop, first, last, index - b, first_block, bounds)


@triton.jit
def piece_of(segment: Segment, sequence: tl.tensor) -> Piece:
    sequence = tl.cast(sequence, tl.int32)
    packed = given(segment.bounds)
    begin = tl.load(segment.bounds + sequence, packed, 0)
    end = tl.load(segment.bounds + sequence + 1, packed, segment.T)
    start = tl.maximum(begin, segment.start)
    length = tl.minimum(end, segment.stop) - start
    scalars = (segment.b.to(tl.int64) * segment.H + segment.h) * segment.T + start
    blocks = (segment.first_block + start // BLOCK + tl.where(packed, sequence, 0)) * BLOCK
    opens, closes = begin >= segment.start, end <= segment.stop
    return Piece(sequence, start, length, opens, closes, scalars, blocks)


@triton.jit
def uncut_bounds(plan: tl.tensor, sequence: tl.tensor) -> tl.tuple:
    """A packed sequence's offsets, from the plan of one segment. Zeros if any offset is bad."""
    bounds, good = plan + _RANGES + 2 + sequence, tl.load(plan + _BAD) == 0
    return tl.where(good, tl.load(bounds), 0), tl.where(good, tl.load(bounds + 1), 0)


@triton.jit(do_not_specialize=["T", "L", "N", "stride"])
def _plan(
    plan: tl.tensor,
    T: tl.tensor,
    L: tl.tensor,
    cu_seqlens: tl.tensor,
    stride: tl.tensor,
    N: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    segment, per_row = tl.program_id(0), tl.num_programs(0)
    start = segment.to(tl.int64) * L
    # Empty sequences at the very end belong to the last segment.
    stop = tl.where(segment == per_row - 1, T + 1, start + L)
    before, begun, faults = 0, 0, 0
    for done in range(0, N, TILE):
        n = done + tl.arange(0, TILE)
        real = n < N
        begin = tl.load(cu_seqlens + n.to(tl.int64) * stride, real, 0)
        end = tl.load(cu_seqlens + (n + 1).to(tl.int64) * stride, real, 0)
        before += tl.sum((real & (begin < start) & (end <= start)).to(tl.int32))
        begun += tl.sum((real & (begin < stop)).to(tl.int32))
        faults += tl.sum(is_bad_span(n, begin, end, T).to(tl.int32))
        tl.store(
            plan + _RANGES + 2 * per_row + n + 1, end.to(tl.int32), only_if(segment == 0, real)
        )

    tl.store(plan + _RANGES + 2 * segment, before)
    tl.store(plan + _RANGES + 2 * segment + 1, tl.where(faults > 0, before, begun) - 1)
    if segment == 0:
        tl.store(plan + _RANGES + 2 * per_row, 0)
        tl.store(plan + _COVERED, tl.load(cu_seqlens + N.to(tl.int64) * stride).to(tl.int32))
        tl.store(plan + _BLOCKS, tl.cdiv(T, BLOCK) + per_row + N)
        tl.store(plan + _BAD, tl.minimum(faults, 1))


def count_blocks(cuts: Cuts) -> int:
    """Blocks enough for one head of one row. Each packed piece may waste one."""
    spare = max(0, cuts.plan.shape[0] - _RANGES.value - cuts.per_row - 1)
    return cdiv(cuts.length, BLOCK.value) + spare


def cut(v: Tensor, cu_seqlens: Tensor | None, segment_length: int) -> Cuts:
    _, length, heads, _ = v.shape
    if cu_seqlens is None:
        return Cuts(_NO_PLAN, length, segment_length, heads)
    per_row, count = cdiv(length, segment_length), cu_seqlens.shape[0] - 1
    plan = v.new_empty(_RANGES.value + 2 * per_row + count + 1, dtype=torch.int32)
    _plan[(per_row,)](
        plan,
        length,
        segment_length,
        cu_seqlens,
        cu_seqlens.stride(0),
        count,
        TILE=1024,
        **LAUNCH_OPTIONS,
    )
    return Cuts(plan, length, segment_length, heads)


@triton.jit(do_not_specialize=["rows", "H", "D", "row_stride", "head_stride", "rows_are_tokens"])
def _fill(
    plan: tl.tensor,
    x: tl.tensor,  # [rows, H, D], with D contiguous
    rows: tl.tensor,
    H: tl.tensor,
    D: tl.tensor,
    row_stride: tl.tensor,
    head_stride: tl.tensor,
    rows_are_tokens: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    bad = tl.load(plan + _BAD) != 0
    first = tl.where(bad, 0, tl.where(rows_are_tokens != 0, tl.load(plan + _COVERED), rows))
    row = tl.program_id(0) * TILE + tl.arange(0, TILE)
    if tl.minimum(tl.max(row), rows - 1) >= first:
        value = tl.full([TILE, TILE], 0, tl.float32) + tl.where(bad, float("nan"), 0.0)
        for h in range(H):
            for column in range(0, D, TILE):
                d = column + tl.arange(0, TILE)
                inside = ((row >= first) & (row < rows))[:, None] & (d < D)[None, :]
                head = x + tl.cast(h, tl.int64) * head_stride
                tl.store(head + offsets(row, row_stride, d, 1), value, inside)


def _launch_fill(cuts: Cuts, x: Tensor, rows_are_tokens: int) -> None:
    tile = 64
    _fill[(cdiv(x.shape[0], tile),)](
        cuts.plan, x, *x.shape, *x.stride()[:2], rows_are_tokens, TILE=tile, **LAUNCH_OPTIONS
    )


def fill_tokens(cuts: Cuts, x: Tensor) -> None:
    """Write what no piece does in [T, H, D]: zeros past the last offset, or NaN if any is bad."""
    _launch_fill(cuts, x, rows_are_tokens=1)


def fill_if_bad(cuts: Cuts, x: Tensor) -> None:
    """Fill [N, H, D] with NaN if the offsets are bad."""
    _launch_fill(cuts, x, rows_are_tokens=0)
