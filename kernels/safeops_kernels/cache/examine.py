"""Reads and checks one sequence's part of a cache index, on the device.

A good sequence is a run of live tokens first..first + count − 1, at positions start,
start + 1, ..., whose row or pages exist. A ring must still hold the positions that it sees.
"""

import triton
import triton.language as tl

from safeops_kernels.cache import problem
from safeops_kernels.cache.formats import Fault
from safeops_kernels.cache.layout import Layout, held_at, page_at, place

POSITION_RANGE = tl.constexpr(Fault.POSITION_RANGE.value)
NOT_CONSECUTIVE = tl.constexpr(Fault.NOT_CONSECUTIVE.value)
PAGE_RANGE = tl.constexpr(Fault.PAGE_RANGE.value)
RING_SPAN = tl.constexpr(Fault.RING_SPAN.value)
OVERWRITTEN = tl.constexpr(Fault.OVERWRITTEN.value)
RING_POSITIONS = tl.constexpr(problem.RING_POSITIONS)
BLOCK = tl.constexpr(1024)  # entries of a table that are checked at a time


@triton.jit
def _scan(
    positions: tl.tensor, stride: tl.tensor, T: tl.tensor, limit: tl.tensor, BLOCK_T: tl.constexpr
) -> tl.tuple:
    """(first, count, start, fault) of T positions. start has limit's dtype."""
    counts = tl.zeros([BLOCK_T], tl.int32)
    firsts, lasts = counts + T, counts - 1
    # The extremes of position − t, which is one number in a good run.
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
def lacks_pages(
    layout: Layout, sequence: tl.tensor, begin: tl.tensor, end: tl.tensor, R: tl.tensor
) -> tl.tensor:
    """Whether any of the table's columns begin..end − 1 names no page."""
    missing = tl.zeros([BLOCK], tl.int32)
    for first in range(begin, end, BLOCK):
        column = first + tl.arange(0, BLOCK)
        page = page_at(layout, sequence, column, column < end)
        missing |= ((page < 0) | (page >= R)).to(tl.int32)
    return tl.max(missing) > 0


@triton.jit
def _has_lost(layout: Layout, home: tl.tuple, length: tl.tensor) -> tl.tensor:
    """Whether a ring lacks any of the positions base..base + length − 1."""
    lost = tl.zeros([BLOCK], tl.int32)
    for first in range(0, length, BLOCK):
        n = first + tl.arange(0, BLOCK)
        row, slot = place(layout, home, n, n < length, 0)
        held = tl.load(held_at(layout, row, slot), n < length, 0)
        lost |= ((held != home[1] + n + 1) & (n < length)).to(tl.int32)
    return tl.max(lost) > 0


@triton.jit
def examine(
    index: tl.tuple,
    layout: Layout,
    sequence: tl.tensor,
    offset: tl.tensor,
    length: tl.tensor,
    BLOCK_T: tl.constexpr,
    PAGE: tl.constexpr,
    WRITTEN: tl.constexpr,  # the cache must hold this call's own positions as well
) -> tl.tuple:
    """(row, base, first, count, start, fault) of `length` tokens from `offset` on.

    Positions are counted from base, which is 0 except in a ring. So they fit in 32 bits.
    The caller checks the ledger, and whether other sequences use the same row or pages.
    """
    positions_ptr, rows_ptr, sequence_stride, token_stride, row_stride, _, _, R, L = index
    row = sequence if rows_ptr is None else tl.load(rows_ptr + sequence * row_stride).to(tl.int64)
    limit = L if layout.held is None else tl.full([], RING_POSITIONS, tl.int64)
    positions_ptr += sequence * sequence_stride + offset * token_stride
    first, count, start, fault = _scan(positions_ptr, token_stride, length, limit, BLOCK_T)

    base = tl.zeros([], tl.int64)
    if rows_ptr is not None:
        fault = tl.where((fault == 0) & ((row < 0) | (row >= R)), PAGE_RANGE, fault)
    if layout.table is not None:
        oldest = 0 if layout.window is None else tl.maximum(start - layout.window + 1, 0)
        end = tl.where((fault == 0) & (count > 0), tl.cdiv(start + count, PAGE), 0)
        fault = tl.where(lacks_pages(layout, row, oldest // PAGE, end, R), PAGE_RANGE, fault)
    if layout.held is not None:
        base = tl.maximum(start - layout.window + 1, 0)
        start = (start - base).to(tl.int32)
        fault = tl.where((fault == 0) & (count > L - layout.window + 1), RING_SPAN, fault)
        needed = tl.where((fault == 0) & (count > 0), start + count if WRITTEN else start, 0)
        fault = tl.where(_has_lost(layout, (row, base, L), needed), OVERWRITTEN, fault)
    return row, base, first, count, start, tl.where(count > 0, fault, 0)
