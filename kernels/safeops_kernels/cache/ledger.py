"""Checks and updates a cache's ledger, whose format is in problem.py.

Several programs may check a sequence while one records its write. Nothing that `record_write`
stores changes the verdict on that same call, so they all agree.
"""

import triton
import triton.language as tl

from safeops_kernels.cache import problem
from safeops_kernels.cache.layout import Layout, page_at, place

FILLED = tl.constexpr(problem.FILLED)
VERSION = tl.constexpr(problem.VERSION)
LINK = tl.constexpr(problem.LINK)
FIRST = tl.constexpr(problem.FIRST)
WRITES = tl.constexpr(problem.WRITES)
STAMPS = tl.constexpr(problem.STAMPS)
WRITTEN_AT_ONCE = tl.constexpr(256)  # pages


@triton.jit
def entry_at(ledger: tl.tuple, home: tl.tensor, column: tl.tensor) -> tl.tensor:
    """A kernel takes a ledger as its pointer and its two strides."""
    return ledger[0] + home.to(tl.int64) * ledger[1] + tl.cast(column, tl.int64) * ledger[2]


@triton.jit
def stamp_of(
    layout: Layout, sequence: tl.tensor, position: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """What this call leaves beside a token. `mask` is a scalar."""
    stamp = tl.zeros_like(position).to(tl.int64)
    if layout.stamps is not None:
        stamp = tl.load(layout.stamps + 2 * sequence + 1, mask, 0) + position
    return stamp


@triton.jit
def is_foreign(
    layout: Layout, sequence: tl.tensor, position: tl.tensor, found: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Whether the stamp found at a position is neither of the two that the index allows."""
    previous = tl.load(layout.stamps + 2 * sequence, mask, 0)
    return mask & (found != previous) & (found != stamp_of(layout, sequence, position, mask))


@triton.jit
def _chain_is_broken(
    ledger: tl.tuple,
    layout: Layout,
    sequence: tl.tensor,
    oldest: tl.tensor,
    end: tl.tensor,
    PAGE: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> tl.tensor:
    """Whether a page of positions oldest..end − 1 is short, or was written after another one.

    A tile's row has a page's FILLED and LINK, and the VERSION of the page before it. Loaded
    together, they take one cache line for each page.
    """
    begin, stop = oldest // PAGE, tl.cdiv(end, PAGE)
    broken = tl.zeros([BLOCK_P, 4], tl.int32)
    field = tl.arange(0, 4)[None, :]
    for first in range(begin, stop, BLOCK_P):
        column = first + tl.arange(0, BLOCK_P)[:, None]
        needed = (column < stop) & ((field == FILLED) | (column > begin) & (field != WRITES))
        page = page_at(layout, sequence, tl.where(field == VERSION, column - 1, column), needed)
        found = tl.load(entry_at(ledger, page, field), needed, 0)
        wanted = tl.where(column == stop - 1, end - (stop - 1) * PAGE, PAGE)
        unlinked = tl.xor_sum(tl.where(field == FILLED, 0, found), 1, keep_dims=True) != 0
        broken |= (unlinked | needed & (field == FILLED) & (found < wanted)).to(tl.int32)
    return tl.max(broken) > 0


@triton.jit
def lacks_positions(
    ledger: tl.tuple,
    layout: Layout,
    sequence: tl.tensor,
    home: tl.tuple,
    oldest: tl.tensor,
    end: tl.tensor,
    last: tl.tensor,  # whether the history ends with them, so that its stamp can be checked
    PAGE: tl.constexpr,
    BLOCK_P: tl.constexpr,  # pages to check at a time
) -> tl.tensor:
    """Whether any of positions base + oldest..end − 1 isn't the sequence's own."""
    row, base, _ = home
    sees = end > oldest
    if layout.stamps is not None:  # loaded first, so that it is in flight during the rest
        last_home, slot = place(layout, home, end - 1, sees, PAGE)
        found = tl.load(entry_at(ledger, last_home, slot + STAMPS), sees, 0)
    if layout.table is None:
        first = tl.load(entry_at(ledger, row, FIRST), sees, 0)
        filled = tl.load(entry_at(ledger, row, FILLED), sees, 0)
        lacks = sees & ((base + oldest < first) | (filled < base + end))
    else:
        lacks = _chain_is_broken(ledger, layout, sequence, oldest, end, PAGE, BLOCK_P)
    if layout.stamps is not None:
        lacks |= is_foreign(layout, sequence, base + end - 1, found, sees & last)
    return lacks


@triton.jit
def lacks_history(
    ledger: tl.tuple,
    layout: Layout,
    sequence: tl.tensor,
    home: tl.tuple,
    start: tl.tensor,
    count: tl.tensor,  # 0 unless the sequence is live, and its row or pages exist
    PAGE: tl.constexpr,
    WRITTEN: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> tl.tensor:
    """Whether a sequence would see a slot that it didn't write."""
    end = tl.where(count > 0, start + count if WRITTEN else start, 0)
    oldest = 0 if layout.window is None else tl.maximum(start - layout.window + 1, 0)
    return lacks_positions(ledger, layout, sequence, home, oldest, end, count > 0, PAGE, BLOCK_P)


@triton.jit
def _record_pages(
    ledger: tl.tuple,
    layout: Layout,
    sequence: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    R: tl.tensor,
    PAGE: tl.constexpr,
) -> None:
    stop = tl.cdiv(end, PAGE)
    for first in range(start // PAGE, stop, WRITTEN_AT_ONCE):
        column = first + tl.arange(0, WRITTEN_AT_ONCE)
        written = column < stop
        page = page_at(layout, sequence, column, written)
        writes = tl.load(entry_at(ledger, page, WRITES), written, 0) + 1
        tl.debug_barrier()  # every warp has read the count
        filled = tl.where(column == stop - 1, end - (stop - 1) * PAGE, PAGE)
        tl.store(entry_at(ledger, page, FILLED), filled, written)
        tl.store(entry_at(ledger, page, WRITES), writes, written)
        tl.store(entry_at(ledger, page, VERSION), writes * R + page, written)
    tl.debug_barrier()  # every version is stored
    for first in range(tl.cdiv(start, PAGE), stop, WRITTEN_AT_ONCE):  # those begun in this call
        column = first + tl.arange(0, WRITTEN_AT_ONCE)
        begun = column < stop
        # Below a window, the table may name no page.
        before = page_at(layout, sequence, tl.maximum(column - 1, 0), begun)
        before = tl.minimum(tl.maximum(before, 0), R - 1)
        version = tl.load(entry_at(ledger, before, VERSION), begun, 0)
        tl.store(entry_at(ledger, page_at(layout, sequence, column, begun), LINK), version, begun)


@triton.jit
def record_write(
    ledger: tl.tuple,
    layout: Layout,
    home: tl.tuple,
    start: tl.tensor,
    count: tl.tensor,
    R: tl.tensor,
    PAGE: tl.constexpr,
) -> None:
    """Make a sequence's history end after these tokens. One program does it for the sequence."""
    row, base, _ = home
    if layout.table is None:
        first = tl.load(entry_at(ledger, row, FIRST), count > 0, 0)
        filled = tl.load(entry_at(ledger, row, FILLED), count > 0, 0)
        afresh = (count > 0) & ((base + start < first) | (filled < base + start))
        tl.debug_barrier()  # every warp has read both
        tl.store(entry_at(ledger, row, FIRST), base + start, afresh)
        tl.store(entry_at(ledger, row, FILLED), base + start + count, count > 0)
    elif count > 0:
        _record_pages(ledger, layout, row, start, start + count, R, PAGE)
