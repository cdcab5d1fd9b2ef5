"""Validates one sequence's part of a cache index on the device, so without a host sync.

A good sequence is one run of live tokens at consecutive positions. Its row or pages exist and no
other sequence writes them, and a ring still holds the positions that it sees.
"""

import triton
import triton.language as tl

from safeops_kernels.cache import formats
from safeops_kernels.cache.formats import Fault
from safeops_kernels.cache.paging import (
    IndexArgs,
    Sequence,
    Sizes,
    held_at,
    oldest_seen,
    page_at,
    slot_of,
)
from safeops_kernels.common.primitives import offsets

BAD_OFFSETS = tl.constexpr(Fault.OFFSETS.value)
POSITION_RANGE = tl.constexpr(Fault.POSITION_RANGE.value)
NOT_CONSECUTIVE = tl.constexpr(Fault.NOT_CONSECUTIVE.value)
PAGE_RANGE = tl.constexpr(Fault.PAGE_RANGE.value)
RING_SPAN = tl.constexpr(Fault.RING_SPAN.value)
OVERWRITTEN = tl.constexpr(Fault.OVERWRITTEN.value)
SHARED_PAGE = tl.constexpr(Fault.SHARED_PAGE.value)
OUT_OF_STEP = tl.constexpr(Fault.OUT_OF_STEP.value)
UNWRITTEN = tl.constexpr(Fault.UNWRITTEN.value)
FAULT_SPAN = tl.constexpr(formats.FAULT_SPAN)
RING_POSITIONS = tl.constexpr(formats.RING_POSITIONS)
ALLOCATOR_STAMPS = tl.constexpr(formats.ALLOCATOR_STAMPS)
BLOCK = tl.constexpr(1024)  # entries of a table that are checked at a time


@triton.jit
def report(index: IndexArgs, n: tl.tensor, fault: tl.tensor) -> None:
    """Leave sequence n's fault, if it has one, for the cache's `check` to raise."""
    tl.store(index.fault, n * FAULT_SPAN + fault, fault != 0)


@triton.jit
def with_fault(seq: Sequence, fault: tl.tensor) -> Sequence:
    return Sequence(seq.row, seq.base, seq.first, seq.count, seq.start, fault)


@triton.jit
def _scan_positions(
    positions: tl.tensor, stride: tl.tensor, T: tl.tensor, limit: tl.tensor, BLOCK_T: tl.constexpr
) -> tl.tuple:
    """The (first, count, start, fault) of T positions. start has limit's dtype."""
    counts = tl.zeros([BLOCK_T], tl.int32)
    firsts, lasts = counts + T, counts - 1
    # The extremes of position − t, which is one number if the positions are consecutive.
    lows, highs = counts + limit, (counts - T).to(limit.dtype)
    for first_token in range(0, T, BLOCK_T):
        t = first_token + tl.arange(0, BLOCK_T)
        p = tl.load(positions + t.to(tl.int64) * stride, t < T, -1)
        live = p >= 0
        shift = tl.minimum(p, limit).to(limit.dtype) - t
        counts += live.to(tl.int32)
        firsts = tl.where(live, tl.minimum(firsts, t), firsts)
        lasts = tl.where(live, t, lasts)
        lows = tl.where(live, tl.minimum(lows, shift), lows)
        highs = tl.where(live, tl.maximum(highs, tl.where(p >= limit, limit, shift)), highs)
    count, first, last = tl.sum(counts), tl.min(firsts), tl.max(lasts)
    low, high = tl.min(lows), tl.max(highs)
    fault = tl.where((low != high) | (last - first + 1 != count), NOT_CONSECUTIVE, 0)
    return first, count, low + first, tl.where(high == limit, POSITION_RANGE, fault)


@triton.jit
def _lacks_pages(
    index: IndexArgs, sizes: Sizes, n: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> tl.tensor:
    """Whether any of the page table's columns begin..end − 1 names no page."""
    missing = tl.zeros([BLOCK], tl.int32)
    for first in range(begin, end, BLOCK):
        column = first + tl.arange(0, BLOCK)
        page = page_at(index, n, column, column < end)
        missing |= ((page < 0) | (page >= sizes.num_pages)).to(tl.int32)
    return tl.max(missing) > 0


@triton.jit
def _ring_has_lost(index: IndexArgs, sizes: Sizes, seq: Sequence, length: tl.tensor) -> tl.tensor:
    """Whether a ring lacks any of the `length` positions from `seq.base` on."""
    lost = tl.zeros([BLOCK], tl.int32)
    for first in range(0, length, BLOCK):
        p = first + tl.arange(0, BLOCK)
        row, slot = slot_of(index, sizes, seq, p, p < length)
        held = tl.load(held_at(index, row, slot), p < length, 0)
        lost |= ((held != seq.base + p + 1) & (p < length)).to(tl.int32)
    return tl.max(lost) > 0


# fmt: off
@triton.jit
def validate_sequence(
    index: IndexArgs, sizes: Sizes, n: tl.tensor, offset: tl.tensor, length: tl.tensor,
    BLOCK_T: tl.constexpr,
) -> Sequence:
    # fmt: on
    """Sequence n, whose `length` tokens start at `offset`, as far as it can be judged alone."""
    row = n if index.rows is None else tl.load(index.rows + n * sizes.row_stride).to(tl.int64)
    limit = sizes.capacity if index.held is None else tl.full([], RING_POSITIONS, tl.int64)
    positions = index.positions + (n * sizes.sequence_stride + offset * sizes.token_stride)
    first, count, start, fault = _scan_positions(
        positions, sizes.token_stride, length, limit, BLOCK_T
    )

    base = tl.zeros([], tl.int64)
    if index.rows is not None:
        fault = tl.where((fault == 0) & ((row < 0) | (row >= sizes.num_pages)), PAGE_RANGE, fault)
    if index.table is not None:
        begin = oldest_seen(index, start) // index.PAGE
        end = tl.where((fault == 0) & (count > 0), tl.cdiv(start + count, index.PAGE), 0)
        fault = tl.where(_lacks_pages(index, sizes, row, begin, end), PAGE_RANGE, fault)
    if index.held is not None:
        base = oldest_seen(index, start)
        start = (start - base).to(tl.int32)
        slack = sizes.capacity - index.window + 1
        fault = tl.where((fault == 0) & (count > slack), RING_SPAN, fault)
        seen = tl.where((fault == 0) & (count > 0), start + count if index.READ_ONLY else start, 0)
        lost = _ring_has_lost(index, sizes, Sequence(row, base, first, count, start, fault), seen)
        fault = tl.where(lost, OVERWRITTEN, fault)
    return Sequence(row, base, first, count, start, tl.where(count > 0, fault, 0))


@triton.jit
def row_is_shared(index: IndexArgs, sizes: Sizes, n: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Whether a live sequence other than n has this row."""
    shared = 0
    for first_other in range(0, sizes.N, 128):
        other = first_other + tl.arange(0, 128)
        other_row = tl.load(index.rows + other.to(tl.int64) * sizes.row_stride, other < sizes.N, -1)
        same = (other_row == row) & (other != n) & (other < sizes.N)
        if tl.max(same.to(tl.int32)) > 0:
            latest = tl.full([128, 8], -1, index.positions.dtype.element_ty)
            for first_token in range(0, sizes.T, 8):
                t = first_token + tl.arange(0, 8)
                tile = offsets(other, sizes.sequence_stride, t, sizes.token_stride)
                inside = same[:, None] & (t < sizes.T)[None, :]
                latest = tl.maximum(latest, tl.load(index.positions + tile, inside, -1))
            shared |= (tl.max(latest) >= 0).to(tl.int32)
    return shared > 0


@triton.jit
def _page_written(index: IndexArgs, sizes: Sizes, n: tl.tensor) -> tl.tensor:
    """In a decode step, the page of each sequence's one token, or −1."""
    p = tl.load(index.positions + n.to(tl.int64) * sizes.sequence_stride, n < sizes.N, -1)
    live = (p >= 0) & (p < sizes.capacity)
    return tl.where(live, page_at(index, n, p.to(tl.uint32) // index.PAGE, live), -1)


# fmt: off
@triton.jit
def _history_is_written(
    index: IndexArgs, sizes: Sizes, n: tl.tensor, begin: tl.tensor, end: tl.tensor,
    BLOCK_P: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Whether a decode step writes a page from columns begin..end − 1 of sequence n."""
    hits = tl.zeros([BLOCK_P], tl.int32)
    for first in range(begin, end, BLOCK_P):
        column = first + tl.arange(0, BLOCK_P)
        pages = tl.where(column < end, page_at(index, n, column, column < end), -2)
        for first_other in range(0, sizes.N, 16):
            written = _page_written(index, sizes, first_other + tl.arange(0, 16))
            hits |= tl.max((written[:, None] == pages[None, :]).to(tl.int32), 0)
    return tl.max(hits) > 0


@triton.jit
def validate_paged_decode(
    index: IndexArgs, sizes: Sizes, n: tl.tensor, BLOCK_P: tl.constexpr
) -> Sequence:
    """The fast path for one token a sequence, in pages. It also finds shared pages.

    No key is read until this ends, so the first loads are all issued before any is waited for.
    """
    column, others = tl.arange(0, BLOCK_P), tl.arange(0, 128)
    position = tl.load(index.positions + n * sizes.sequence_stride)
    pages = page_at(index, n, column, column < sizes.capacity // index.PAGE)
    written = _page_written(index, sizes, others)
    own = _page_written(index, sizes, n)
    by_hand = True  # an allocator never has a shared page written, which spares the search for one
    if index.stamps is not None:
        by_hand = tl.load(index.stamps + 2 * n + 1) < ALLOCATOR_STAMPS

    start = tl.where((position >= 0) & (position < sizes.capacity), position, -1).to(tl.int32)
    begin, end = oldest_seen(index, start) // index.PAGE, tl.cdiv(start + 1, index.PAGE)
    needed = (column >= begin) & (column < end)
    rewritten = needed & (column < end - 1) & (pages == own)
    unknown = needed & ((pages < 0) | (pages >= sizes.num_pages))
    worst = tl.max(tl.where(unknown, 2, rewritten.to(tl.int32)))  # one reduction serves both
    missing = worst == 2
    if end > BLOCK_P:
        missing |= _lacks_pages(index, sizes, n, tl.maximum(begin, BLOCK_P), end)
    writers = (written == own).to(tl.int32)
    for first in range(128, sizes.N, 128):
        writers += (_page_written(index, sizes, first + others) == own).to(tl.int32)
    shared = tl.sum(writers) > 1
    if not index.READ_ONLY:
        shared |= worst == 1
        if ((sizes.N > 1) | (end > BLOCK_P)) & by_hand:
            shared |= _history_is_written(index, sizes, n, begin, end - 1, BLOCK_P)
    fault = tl.where(missing, PAGE_RANGE, tl.where(shared, SHARED_PAGE, 0))
    fault = tl.where(position < 0, 0, tl.where(position >= sizes.capacity, POSITION_RANGE, fault))
    return Sequence(n, tl.zeros([], tl.int64), 0, (position >= 0).to(tl.int32), start, fault)
