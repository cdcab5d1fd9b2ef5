"""Tells each program where its sequence is, and whether its index is good, without a host sync.

In a decode step the first kernel's programs work that out for themselves, which saves a launch. So
they do in a plain prefill. A write then hands what it found to the attention that follows. Other
calls make a plan first.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from safeops_kernels.cache import formats, problem
from safeops_kernels.cache.examine import BLOCK, PAGE_RANGE, POSITION_RANGE, examine, lacks_pages
from safeops_kernels.cache.layout import Layout, page_at
from safeops_kernels.cache.ledger import lacks_history
from safeops_kernels.cache.plan import (
    FIELDS,
    SHARED_PAGE,
    UNWRITTEN,
    make_plan,
    mark_readers,
    read_plan,
)
from safeops_kernels.cache.problem import Index, Store, capacity
from safeops_kernels.common import hardware
from safeops_kernels.common.primitives import LAUNCH_OPTIONS, offsets

FAULT_SPAN = tl.constexpr(formats.FAULT_SPAN)
ALLOCATOR_STAMPS = tl.constexpr(problem.ALLOCATOR_STAMPS)
LEAST_PAGES, MOST_PAGES, PAGES_PER_WARP = 512, 2048, 128

Located = dict[str, Any]  # the arguments that a kernel hands to `find_sequence`


@triton.jit
def _row_is_shared(index: tl.tuple, b: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Whether a live sequence other than b has this row."""
    positions_ptr, rows_ptr, sequence_stride, token_stride, row_stride, N, T, _, _ = index
    shared = 0
    for first_other in range(0, N, 128):
        other = first_other + tl.arange(0, 128)
        other_row = tl.load(rows_ptr + other.to(tl.int64) * row_stride, other < N, -1)
        same = (other_row == row) & (other != b) & (other < N)
        if tl.max(same.to(tl.int32)) > 0:
            latest = tl.full([128, 8], -1, positions_ptr.dtype.element_ty)
            for first_token in range(0, T, 8):
                t = first_token + tl.arange(0, 8)
                tile = positions_ptr + offsets(other, sequence_stride, t, token_stride)
                latest = tl.maximum(latest, tl.load(tile, same[:, None] & (t < T)[None, :], -1))
            shared |= (tl.max(latest) >= 0).to(tl.int32)
    return shared > 0


@triton.jit
def _pages_written(
    index: tl.tuple, layout: Layout, sequences: tl.tensor, PAGE: tl.constexpr
) -> tl.tensor:
    """The page of each sequence's one token, or −1."""
    positions_ptr, _, sequence_stride, _, _, N, _, _, L = index
    p = tl.load(positions_ptr + sequences.to(tl.int64) * sequence_stride, sequences < N, -1)
    live = (p >= 0) & (p < L)
    return tl.where(live, page_at(layout, sequences, p.to(tl.uint32) // PAGE, live), -1)


@triton.jit
def _history_is_written(
    index: tl.tuple,
    layout: Layout,
    b: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    PAGE: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> tl.tensor:
    """Whether this step writes a page from columns begin..end − 1 of sequence b."""
    N = index[5]
    hits = tl.zeros([BLOCK_P], tl.int32)
    for first in range(begin, end, BLOCK_P):
        column = first + tl.arange(0, BLOCK_P)
        pages = tl.where(column < end, page_at(layout, b, column, column < end), -2)
        for first_other in range(0, N, 16):
            written = _pages_written(index, layout, first_other + tl.arange(0, 16), PAGE)
            hits |= tl.max((written[:, None] == pages[None, :]).to(tl.int32), 0)
    return tl.max(hits) > 0


@triton.jit
def _examine_paged_token(
    index: tl.tuple,
    layout: Layout,
    b: tl.tensor,
    PAGE: tl.constexpr,
    WRITTEN: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> tl.tuple:
    """`examine` for a paged decode step, with shared pages among the faults.

    No key is read until this ends, so the first loads are all issued before any is waited for.
    """
    positions_ptr, _, sequence_stride, _, _, N, _, R, L = index
    column, others = tl.arange(0, BLOCK_P), tl.arange(0, 128)
    position = tl.load(positions_ptr + b * sequence_stride)
    pages = page_at(layout, b, column, column < L // PAGE)
    written = _pages_written(index, layout, others, PAGE)
    own = _pages_written(index, layout, b, PAGE)
    by_hand = True  # an allocator never has a shared page written, which spares the search for one
    if layout.stamps is not None:
        by_hand = tl.load(layout.stamps + 2 * b + 1) < ALLOCATOR_STAMPS

    start = tl.where((position >= 0) & (position < L), position, -1).to(tl.int32)
    begin = 0 if layout.window is None else tl.maximum(start - layout.window + 1, 0) // PAGE
    end = tl.cdiv(start + 1, PAGE)
    needed = (column >= begin) & (column < end)
    rewritten = needed & (column < end - 1) & (pages == own)
    worst = tl.max(tl.where(needed & ((pages < 0) | (pages >= R)), 2, rewritten.to(tl.int32)))
    missing = worst == 2
    if end > BLOCK_P:
        missing |= lacks_pages(layout, b, tl.maximum(begin, BLOCK_P), end, R)
    users = (written == own).to(tl.int32)
    for first in range(128, N, 128):
        users += (_pages_written(index, layout, first + others, PAGE) == own).to(tl.int32)
    shared = tl.sum(users) > 1
    if not WRITTEN:
        shared |= worst == 1
        if ((N > 1) | (end > BLOCK_P)) & by_hand:
            shared |= _history_is_written(index, layout, b, begin, end - 1, PAGE, BLOCK_P)
    fault = tl.where(missing, PAGE_RANGE, tl.where(shared, SHARED_PAGE, 0))
    fault = tl.where(position < 0, 0, tl.where(position >= L, POSITION_RANGE, fault))
    return b, tl.zeros([], tl.int64), 0, (position >= 0).to(tl.int32), start, fault


@triton.jit
def find_sequence(
    index: tl.tuple,
    ledger: tl.tuple,
    layout: Layout,
    plan_ptr: tl.tensor,
    fault_ptr: tl.tensor,
    sequence: tl.tensor,
    BLOCK_T: tl.constexpr,
    PAGE: tl.constexpr,
    WRITTEN: tl.constexpr,
    BLOCK_P: tl.constexpr = BLOCK,  # entries of a page table to check at a time
) -> tl.tuple:
    """A sequence's (home, first, count, start, fault), where home is what `place` takes.

    A bad sequence is recorded at fault_ptr, and has a count of 0 like one that is all padding.
    """
    _, rows_ptr, _, _, _, N, T, _, L = index
    if plan_ptr is not None:
        row, base, first, count, start, fault = read_plan(plan_ptr, N, sequence)
    elif layout.table is not None:
        found = _examine_paged_token(index, layout, sequence, PAGE, WRITTEN, BLOCK_P)
        row, base, first, count, start, fault = found
    else:
        found = examine(index, layout, sequence, 0, T, BLOCK_T, PAGE, WRITTEN)
        row, base, first, count, start, fault = found
        if rows_ptr is not None:  # noqa: SIM102 (known when compiling)
            if (count > 0) & (fault == 0):
                fault = tl.where(_row_is_shared(index, sequence, row), SHARED_PAGE, fault)
    home = row, base, L
    if plan_ptr is None and ledger is not None:
        good = tl.where(fault == 0, count, 0)
        lacks = lacks_history(ledger, layout, sequence, home, start, good, PAGE, WRITTEN, BLOCK_P)
        fault = tl.where(lacks, UNWRITTEN, fault)
    tl.store(fault_ptr, sequence * FAULT_SPAN + fault, fault != 0)
    return home, first, tl.where(fault != 0, 0, count), start, fault


def table_options(located: Located) -> dict[str, int]:
    """For a kernel with one program for each sequence, which may check all of its pages.

    Each round of that waits for two loads in turn, so a long table gets more warps.
    """
    examines = located["PAGE"] and located["plan_ptr"] is None
    width = located["L"] // located["PAGE"] if examines else 1
    block = min(max(hardware.next_power_of_2(width), LEAST_PAGES), MOST_PAGES)
    return {"BLOCK_P": block, "num_warps": max(block // PAGES_PER_WARP, 4)}


def locate(store: Store, index: Index, written: bool) -> Located:
    """`written` says that the call only attends, so the cache must hold its positions."""
    positions, rows, table, cu_seqlens, stamps = index
    homes, slots = store.keys.shape[:2]
    length, packed = positions.shape[1], cu_seqlens is not None
    pages, ring = ((None,) * 3 if x is None else (x, *x.stride()) for x in (table, store.held))
    stamps = None if stamps is None else stamps.contiguous()
    located = {
        "plan_ptr": None,
        "ledger": None if store.ledger is None else (store.ledger, *store.ledger.stride()),
        "layout": Layout._make((*pages, *ring, store.window, stamps)),
        "positions_ptr": positions,
        "rows_ptr": rows,
        "sequence_stride": 0 if packed else positions.stride(0),
        "token_stride": positions.stride(1),
        "row_stride": 0 if rows is None else rows.stride(0),
        "N": index.sequences,
        "T": length,
        "R": homes,
        "L": capacity(store, index),
        "PAGE": 0 if table is None else slots,
        "WRITTEN": int(written),
    }
    if packed or (length > 1 and (table is not None or store.window is not None)):
        size = FIELDS.value * (index.sequences + 1) + homes
        located["plan_ptr"] = positions.new_zeros(size, dtype=torch.int64)
        with hardware.device_of(positions):
            make_plan[(index.sequences + 1,)](
                None if cu_seqlens is None else cu_seqlens.contiguous(), **located, **LAUNCH_OPTIONS
            )
            if table is not None and not written:
                arguments = (located[name] for name in ("plan_ptr", "layout", "N", "PAGE"))
                mark_readers[(index.sequences,)](*arguments, **LAUNCH_OPTIONS)
    return located | {
        "fault_ptr": store.fault,
        "PACKED": int(packed),
        "BLOCK_T": 1 if length == 1 or located["plan_ptr"] is not None else 512,
    }
