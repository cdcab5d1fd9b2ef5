"""Examines every sequence once, in a launch of its own, for the kernels that follow.

A plan is int64 `[FIELDS, N + 1]`, followed by the owner of each row or page. Sequence N stands for
the tokens past the last offset of a packed batch.
"""

import triton
import triton.language as tl

from safeops_kernels.cache.examine import BLOCK, PAGE_RANGE, examine
from safeops_kernels.cache.formats import Fault
from safeops_kernels.cache.layout import Layout, page_at
from safeops_kernels.cache.ledger import lacks_history

FIELDS = tl.constexpr(9)
OFFSET, LENGTH, ROW, BASE, FIRST, COUNT, START, FAULT, SHARED = map(tl.constexpr, range(9))
BAD_OFFSETS = tl.constexpr(Fault.OFFSETS.value)
SHARED_PAGE = tl.constexpr(Fault.SHARED_PAGE.value)
UNWRITTEN = tl.constexpr(Fault.UNWRITTEN.value)

# Kernel arguments whose values must not select a new compilation.
INDEX_SCALARS = ["sequence_stride", "token_stride", "row_stride", "N", "T", "R", "L"]


@triton.jit
def _field(plan: tl.tensor, N: tl.tensor, FIELD: tl.constexpr) -> tl.tensor:
    return plan + FIELD * (N.to(tl.int64) + 1)


@triton.jit
def _tokens_of(offsets: tl.tensor, sequence: tl.tensor, N: tl.tensor, T: tl.tensor) -> tl.tuple:
    """A packed sequence's (offset, length, bad). If any offset is bad, sequence 0 gets all."""
    faults = tl.zeros([BLOCK], tl.int32)
    for first in range(0, N + 1, BLOCK):
        n = first + tl.arange(0, BLOCK)
        begin, end = tl.load(offsets + n, n <= N, 0), tl.load(offsets + n + 1, n < N, T)
        faults |= ((begin > end) | ((n == 0) & (begin != 0))).to(tl.int32)
    bad = tl.max(faults) > 0
    begin, end = tl.load(offsets + sequence), tl.load(offsets + sequence + 1, sequence < N, T)
    begin = tl.where(bad, tl.where(sequence == 0, 0, T), begin)
    return begin.to(tl.int64), (tl.where(bad, T, end) - begin).to(tl.int32), bad


@triton.jit
def _claim(
    plan: tl.tensor, N: tl.tensor, sequence: tl.tensor, homes: tl.tensor, mask: tl.tensor
) -> None:
    """Take rows or pages. Finding one taken marks both sequences, in whichever order they ran."""
    mine = tl.zeros_like(homes).to(tl.int64) + sequence
    owners = tl.atomic_xchg(_field(plan, N, FIELDS) + homes, mine + 1, mask)
    taken = mask & (owners > 0)
    tl.store(_field(plan, N, SHARED) + mine, 1, taken)
    tl.store(_field(plan, N, SHARED) + owners - 1, 1, taken)


@triton.jit(do_not_specialize=INDEX_SCALARS)
def make_plan(
    offsets_ptr: tl.tensor,  # [N + 1], contiguous; None unless packed
    plan_ptr: tl.tensor,  # zeros
    ledger: tl.tuple,
    layout: Layout,
    positions_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    sequence_stride: tl.tensor,
    token_stride: tl.tensor,
    row_stride: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    R: tl.tensor,
    L: tl.tensor,
    PAGE: tl.constexpr,
    WRITTEN: tl.constexpr,
) -> None:
    sequence = tl.program_id(0).to(tl.int64)
    index = (positions_ptr, rows_ptr, sequence_stride, token_stride, row_stride, N, T, R, L)
    offset, length, bad = tl.zeros([], tl.int64), T, T < 0
    if offsets_ptr is not None:
        offset, length, bad = _tokens_of(offsets_ptr, sequence, N, T)
    tl.store(_field(plan_ptr, N, OFFSET) + sequence, offset)
    tl.store(_field(plan_ptr, N, LENGTH) + sequence, length)
    if bad:
        tl.store(_field(plan_ptr, N, FAULT) + sequence, BAD_OFFSETS, sequence == 0)
    elif sequence < N:
        found = examine(index, layout, sequence, offset, length, BLOCK, PAGE, WRITTEN)
        row, base, first_live, count, start, fault = found
        if layout.table is not None:
            placed = (count > 0) & ((fault == 0) | (fault == PAGE_RANGE))
            end = tl.where(placed, tl.cdiv(start + count, PAGE), 0)
            for first in range(tl.where(placed, start // PAGE, 0), end, BLOCK):
                column = first + tl.arange(0, BLOCK)
                pages = page_at(layout, sequence, column, column < end)
                _claim(plan_ptr, N, sequence, pages, (column < end) & (pages >= 0) & (pages < R))
        elif rows_ptr is not None:
            _claim(plan_ptr, N, sequence, row, (count > 0) & (row >= 0) & (row < R))
        home = row, base, L
        if ledger is not None:
            good = tl.where(fault == 0, count, 0)
            lacks = lacks_history(ledger, layout, sequence, home, start, good, PAGE, WRITTEN, BLOCK)
            fault = tl.where(lacks, UNWRITTEN, fault)
        write_plan(plan_ptr, N, sequence, (home, first_live, count, start, fault))


@triton.jit(do_not_specialize=["N"])
def mark_readers(plan_ptr: tl.tensor, layout: Layout, N: tl.tensor, PAGE: tl.constexpr) -> None:
    """Once all pages are claimed, mark each sequence whose history has one of them."""
    sequence = tl.program_id(0).to(tl.int64)
    _row, _base, _first, count, start, fault = read_plan(plan_ptr, N, sequence)
    oldest = 0 if layout.window is None else tl.maximum(start - layout.window + 1, 0)
    end = tl.where((count > 0) & (fault == 0), start // PAGE, 0)
    owners = tl.zeros([BLOCK], tl.int64)
    for first in range(oldest // PAGE, end, BLOCK):
        column = first + tl.arange(0, BLOCK)
        pages = page_at(layout, sequence, column, column < end)
        owners |= tl.load(_field(plan_ptr, N, FIELDS) + pages, column < end, 0)
    tl.store(_field(plan_ptr, N, SHARED) + sequence, 1, tl.max(owners) > 0)


@triton.jit
def write_plan(plan: tl.tensor, N: tl.tensor, sequence: tl.tensor, found: tl.tuple) -> None:
    """Store a sequence's (home, first, count, start, fault)."""
    home, first, count, start, fault = found
    fields = home[0], home[1], first, count, start, fault
    for field in tl.static_range(6):
        tl.store(_field(plan, N, ROW + field) + sequence, fields[field])


@triton.jit
def hand_on(plan: tl.tensor, N: tl.tensor, sequence: tl.tensor, found: tl.tuple) -> None:
    """Store all that `read_plan` reads, in a plan that starts out empty."""
    write_plan(plan, N, sequence, found)
    tl.store(_field(plan, N, SHARED) + sequence, 0)


@triton.jit
def read_plan(plan: tl.tensor, N: tl.tensor, sequence: tl.tensor) -> tl.tuple:
    """What `examine` found, with shared rows and pages among the faults."""
    plan += sequence
    row, base = tl.load(_field(plan, N, ROW)), tl.load(_field(plan, N, BASE))
    first = tl.load(_field(plan, N, FIRST)).to(tl.int32)
    count = tl.load(_field(plan, N, COUNT)).to(tl.int32)
    start = tl.load(_field(plan, N, START)).to(tl.int32)
    fault = tl.load(_field(plan, N, FAULT)).to(tl.int32)
    shared = tl.load(_field(plan, N, SHARED)) > 0
    fault = tl.where(((fault == 0) | (fault == UNWRITTEN)) & shared, SHARED_PAGE, fault)
    return row, base, first, count, start, fault


@triton.jit
def read_span(plan: tl.tensor, N: tl.tensor, sequence: tl.tensor) -> tl.tuple:
    """A sequence's (offset, length), padding included."""
    offset = tl.load(_field(plan, N, OFFSET) + sequence)
    return offset, tl.load(_field(plan, N, LENGTH) + sequence).to(tl.int32)


@triton.jit
def find_tile(
    plan: tl.tensor, N: tl.tensor, number: tl.tensor, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr
) -> tl.tuple:
    """A packed batch's tile, as (sequence, tile within it, offset, length).

    A token takes WIDTH of a tile's rows. Sequence n's tiles start at offset · WIDTH // BLOCK_M + n,
    which leaves each enough, and needs no running sum.
    """
    passed = tl.zeros([BLOCK], tl.int32)
    for first in range(0, N + 1, BLOCK):
        n = first + tl.arange(0, BLOCK)
        offsets = tl.load(_field(plan, N, OFFSET) + n, n <= N, 0)
        passed += ((n <= N) & (offsets * WIDTH // BLOCK_M + n <= number)).to(tl.int32)
    sequence = tl.sum(passed).to(tl.int64) - 1
    offset, length = read_span(plan, N, sequence)
    return sequence, (number - offset * WIDTH // BLOCK_M - sequence).to(tl.int32), offset, length


def count_packed_tiles(sequences: int, rows: int, block_m: int) -> int:
    """How many tiles `find_tile` numbers."""
    return rows // block_m + sequences + 1
