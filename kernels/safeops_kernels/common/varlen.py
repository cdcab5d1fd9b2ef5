"""Varlen (packed) sequences, and time split across programs: which tokens a program works on.

Each row of the batch is split into *segments* of L tokens, which run in parallel. Packed sequences
ignore the boundaries between segments. A *span* is the part of one sequence that lies in one
segment, and a program walks through its segment's spans. So every program gets the same number of
tokens, and the host never reads `cu_seqlens`. A span's chunks are counted from its own first token.

    sequences   |-----------|--|--------------------------|----|
    segments    |------------------|------------------|------------------|
    spans       |-----------|--|---|------------------|---|----|  uncovered

`varlen_plan` validates `cu_seqlens` on the GPU, and finds each segment's sequences. Afterwards
`varlen_fill` writes the results that no span covers.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import ABSENT, given, offsets, only_if
from safeops_kernels.common.tile_io import QKV

# A plan is int32. It holds these three numbers, each segment's range of sequences, and cu_seqlens.
_COVERED = tl.constexpr(0)  # the last offset
_BAD = tl.constexpr(1)  # whether the offsets are invalid, in which case there are no spans
_BLOCKS = tl.constexpr(2)  # `Segments.blocks`
_RANGES = tl.constexpr(3)
_NO_PLAN = ABSENT.int()
_UNCOVERED_POSITION, BAD_POSITION = tl.constexpr(-1), tl.constexpr(-2)

# A multiple of every chunk size. Unless sequences are packed, segments are whole blocks.
BLOCK = tl.constexpr(64)

# For do_not_specialize, so that a new length compiles nothing. Triton honours that only for a
# kernel's own parameters, so these can't be passed in a record.
SEGMENT_SIZES = ["T", "L", "H"]


class Segments(NamedTuple):
    """How a call is split, as the host sees it."""

    plan: Tensor  # absent unless sequences are packed
    batch: int
    length: int
    segment_length: int
    heads: int

    @property
    def per_row(self) -> int:
        return cdiv(self.length, self.segment_length)

    @property
    def tasks(self) -> int:
        """A task is one head of one segment."""
        return self.batch * self.per_row * self.heads

    @property
    def blocks(self) -> int:
        """Blocks enough for one head of one row. Each packed span may waste one."""
        spare = max(0, self.plan.shape[0] - _RANGES.value - self.per_row - 1)
        return cdiv(self.length, BLOCK.value) + spare

    @property
    def arguments(self) -> dict[str, object]:
        """The keywords for a kernel that calls `find_segment`."""
        return {"plan": self.plan, "T": self.length, "L": self.segment_length, "H": self.heads}


class Segment(NamedTuple):
    """One task, as a kernel sees it."""

    b: tl.tensor
    h: tl.tensor
    H: tl.tensor
    T: tl.tensor
    start: tl.tensor  # its tokens are start..stop − 1
    stop: tl.tensor
    first: tl.tensor  # and its sequences first..last
    last: tl.tensor
    boundary: tl.tensor  # which of the batch's boundaries it ends at
    first_block: tl.tensor
    cu_seqlens: tl.tensor  # the plan's copy, or absent


class Span(NamedTuple):
    sequence: tl.tensor
    start: tl.tensor
    length: tl.tensor
    opens: tl.tensor  # whether its sequence starts here, rather than in an earlier segment
    closes: tl.tensor
    offset: tl.tensor  # of its first token in a contiguous [B, H, T] tensor
    padded_offset: tl.tensor  # the same, where each span is padded to whole blocks


@triton.jit
def is_bad_span(n: tl.tensor, begin: tl.tensor, end: tl.tensor, T: tl.tensor) -> tl.tensor:
    """Whether entries n and n + 1 of cu_seqlens, `begin` and `end`, are invalid for T tokens."""
    return (end < begin) | (end > T) | (n == 0) & (begin != 0)


@triton.jit
def find_segment(
    plan: tl.tensor, T: tl.tensor, L: tl.tensor, H: tl.tensor, task: tl.tensor
) -> Segment:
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
def span_of(segment: Segment, sequence: tl.tensor) -> Span:
    sequence = tl.cast(sequence, tl.int32)
    packed = given(segment.cu_seqlens)
    begin = tl.load(segment.cu_seqlens + sequence, packed, 0)
    end = tl.load(segment.cu_seqlens + sequence + 1, packed, segment.T)
    start = tl.maximum(begin, segment.start)
    length = tl.minimum(end, segment.stop) - start
    offset = (segment.b.to(tl.int64) * segment.H + segment.h) * segment.T + start
    padded = (segment.first_block + start // BLOCK + tl.where(packed, sequence, 0)) * BLOCK
    opens, closes = begin >= segment.start, end <= segment.stop
    return Span(sequence, start, length, opens, closes, offset, padded)


class Sequence(NamedTuple):
    """A whole sequence, for kernels whose plan has one segment and that number all chunks.

    Packed sequence n's chunks start at number offset // C + n. That leaves each sequence enough
    numbers without a running sum, and some numbers have no tokens.
    """

    b: tl.tensor
    start: tl.tensor
    length: tl.tensor
    first_chunk: tl.tensor


@triton.jit
def find_sequence(plan: tl.tensor, T: tl.tensor, n: tl.tensor, C: tl.tensor) -> Sequence:
    """Sequence n, which is empty if any offset is bad."""
    b, start, end, first_chunk = n, n * 0, T, n * tl.cdiv(T, C)
    if given(plan):
        bounds, good = plan + _RANGES + 2 + n, tl.load(plan + _BAD) == 0
        start, end = tl.where(good, tl.load(bounds), 0), tl.where(good, tl.load(bounds + 1), 0)
        b, first_chunk = n * 0, start // C + n
    return Sequence(b, start, end - start, first_chunk)


@triton.jit
def _search(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, number: tl.tensor, C: tl.tensor, GAP: tl.constexpr
) -> tl.tensor:
    """The last packed sequence n whose offset // C + GAP · n is at most `number`."""
    n, above = number * 0, N
    while above - n > 1:
        middle = n + (above - n) // 2
        begun = find_sequence(plan, T, middle, C).start // C + GAP * middle <= number
        n, above = tl.where(begun, middle, n), tl.where(begun, above, middle)
    return n


@triton.jit
def find_owner(plan: tl.tensor, T: tl.tensor, N: tl.tensor, t: tl.tensor) -> tl.tensor:
    """The last packed sequence that starts at or before token t."""
    return _search(plan, T, N, t, 1, 0)


@triton.jit
def find_number(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, number: tl.tensor, C: tl.tensor
) -> tl.tuple:
    """A chunk's sequence's number, and its own within that, which may be past the end."""
    n = number // tl.cdiv(T, C)
    if given(plan):
        n = _search(plan, T, N, number, C, 1)
    return n, number - find_sequence(plan, T, n, C).first_chunk


@triton.jit
def find_chunk(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, number: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """A chunk's sequence, and its first token within that, which may be past the end."""
    n, index = find_number(plan, T, N, number, C)
    return find_sequence(plan, T, n, C), tl.minimum(index, tl.cdiv(T, C)) * C


@entry_point
@triton.jit(do_not_specialize=["T", "L", "N", "stride"])
def varlen_plan(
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


def _make_plan(cu_seqlens: Tensor, length: int, segment_length: int) -> Tensor:
    per_row, count = cdiv(length, segment_length), len(cu_seqlens) - 1
    plan = cu_seqlens.new_empty(_RANGES.value + 2 * per_row + count + 1, dtype=torch.int32)
    varlen_plan[(per_row,)](
        plan, length, segment_length, cu_seqlens, cu_seqlens.stride(0), N=count, TILE=1024
    )
    return plan


def plan_segments(inputs: LinearInputs, segment_length: int) -> Segments:
    (batch, length, heads, _), cu_seqlens = inputs.v.shape, inputs.cu_seqlens
    plan = _NO_PLAN if cu_seqlens is None else _make_plan(cu_seqlens, length, segment_length)
    return Segments(plan, batch, length, segment_length, heads)


@entry_point
@triton.jit(do_not_specialize=["T", "N"])
def varlen_positions(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, positions: tl.tensor, TILE: tl.constexpr
) -> None:
    t, bounds = tl.program_id(0) * TILE + tl.arange(0, TILE), plan + _RANGES + 2
    n, candidates = tl.zeros_like(t), N
    while candidates > 1:  # a binary search for each token's sequence
        half = candidates // 2
        n, candidates = tl.where(tl.load(bounds + n + half) <= t, n + half, n), candidates - half
    found = tl.where(t < tl.load(plan + _COVERED), t - tl.load(bounds + n), _UNCOVERED_POSITION)
    tl.store(positions + t, tl.where(tl.load(plan + _BAD) != 0, BAD_POSITION, found), t < T)


def positions_of(cu_seqlens: Tensor, length: int) -> Tensor:
    """Each token's position in its sequence. Those that are in none get a negative one."""
    positions, tile = cu_seqlens.new_empty(length, dtype=torch.int32), 256
    plan = _make_plan(cu_seqlens, length, length)
    varlen_positions[(cdiv(length, tile),)](plan, length, len(cu_seqlens) - 1, positions, TILE=tile)
    return positions


@entry_point
@triton.jit(do_not_specialize=["rows", "H", "D", "row_stride", "head_stride", "rows_are_tokens"])
def varlen_fill(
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


def _fill(segments: Segments, x: Tensor, *, tokens: bool) -> None:
    """Fill [rows, H, D] with NaN if any offset is bad. Tokens past the last offset get zeros."""
    (rows, heads, width), tile = x.shape, 64
    varlen_fill[(cdiv(rows, tile),)](
        segments.plan, x, rows, heads, width, x.stride(0), x.stride(1), int(tokens), TILE=tile
    )


def fill_outputs(segments: Segments, inputs: LinearInputs, outputs: LinearOutputs) -> None:
    """Write what the spans of a forward pass leave out. A StateCache's rows are never spoiled."""
    if segments.plan is _NO_PLAN:
        return
    _fill(segments, outputs.out[0], tokens=True)
    if outputs.denominator is not None:
        _fill(segments, outputs.denominator.permute(2, 1, 0), tokens=True)
    if outputs.final_state is not None and inputs.state_rows is None:
        _fill(segments, outputs.final_state.flatten(2), tokens=False)


def fill_gradients(segments: Segments, found: QKV, gradients: LinearGradients) -> None:
    """The same for a backward pass, whose dq, dk and dv are still in `found`."""
    if segments.plan is _NO_PLAN:
        return
    for x in found:
        _fill(segments, x.data[0], tokens=True)
    if gradients.initial_state is not None:
        _fill(segments, gradients.initial_state.flatten(2), tokens=False)
    for d_gate in gradients.log_decay, gradients.beta:
        if d_gate is not None and d_gate.ndim == 4:
            _fill(segments, d_gate[0], tokens=True)
        elif d_gate is not None:
            per_token = d_gate.ndim == 3
            rows = d_gate.permute(1, 2, 0) if per_token else d_gate.view(1, -1, 1)
            _fill(segments, rows, tokens=per_token)
