"""Checks and updates a cache's ledger, which formats.py explains.

Several programs may check a sequence while one records its write. Nothing that `record_write`
stores changes the verdict on that same call, so they all agree.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels.cache import formats
from safeops_kernels.cache.paging import IndexArgs, Sequence, Sizes, oldest_seen, page_at, slot_of

FILLED = tl.constexpr(formats.FILLED)
VERSION = tl.constexpr(formats.VERSION)
LINK = tl.constexpr(formats.LINK)
FIRST = tl.constexpr(formats.FIRST)
WRITES = tl.constexpr(formats.WRITES)
STAMPS = tl.constexpr(formats.STAMPS)
PAGES_RECORDED_AT_ONCE = tl.constexpr(256)


class Ledger(NamedTuple):
    data: Any
    row_stride: Any
    column_stride: Any


@triton.jit
def entry_at(ledger: Ledger, page: tl.tensor, column: tl.tensor) -> tl.tensor:
    row = ledger.data + page.to(tl.int64) * ledger.row_stride
    return row + tl.cast(column, tl.int64) * ledger.column_stride


@triton.jit
def stamp_of(index: IndexArgs, n: tl.tensor, position: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The stamp that this call gives a token of sequence n. `mask` is a scalar."""
    stamp = tl.zeros_like(position).to(tl.int64)
    if index.stamps is not None:
        stamp = tl.load(index.stamps + 2 * n + 1, mask, 0) + position
    return stamp


@triton.jit
def is_foreign(
    index: IndexArgs, n: tl.tensor, position: tl.tensor, found: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Whether the stamp found at a position is neither of the two that sequence n allows."""
    previous = tl.load(index.stamps + 2 * n, mask, 0)
    return mask & (found != previous) & (found != stamp_of(index, n, position, mask))


@triton.jit
def _chain_is_broken(
    ledger: Ledger,
    index: IndexArgs,
    n: tl.tensor,
    oldest: tl.tensor,
    end: tl.tensor,
    BLOCK_P: tl.constexpr,
) -> tl.tensor:
    """Whether a page of positions oldest..end − 1 is short, or doesn't follow the one before it.

    A tile's row has a page's FILLED and LINK, and the VERSION of the page before it. Loaded
    together, they take one cache line for each page.
    """
    begin, stop = oldest // index.PAGE, tl.cdiv(end, index.PAGE)
    broken = tl.zeros([BLOCK_P, 4], tl.int32)
    field = tl.arange(0, 4)[None, :]
    for first in range(begin, stop, BLOCK_P):
        column = first + tl.arange(0, BLOCK_P)[:, None]
        needed = (column < stop) & ((field == FILLED) | (column > begin) & (field != WRITES))
        page = page_at(index, n, tl.where(field == VERSION, column - 1, column), needed)
        found = tl.load(entry_at(ledger, page, field), needed, 0)
        wanted = tl.where(column == stop - 1, end - (stop - 1) * index.PAGE, index.PAGE)
        unlinked = tl.xor_sum(tl.where(field == FILLED, 0, found), 1, keep_dims=True) != 0
        broken |= (unlinked | needed & (field == FILLED) & (found < wanted)).to(tl.int32)
    return tl.max(broken) > 0


# fmt: off
@triton.jit
def lacks_positions(
    ledger: Ledger, index: IndexArgs, sizes: Sizes, n: tl.tensor, seq: Sequence,
    oldest: tl.tensor, end: tl.tensor,
    is_last: tl.tensor,  # whether the history ends at `end`, so that its stamp can be checked
    BLOCK_P: tl.constexpr,  # pages to check at a time
) -> tl.tensor:
    # fmt: on
    """Whether sequence n didn't write one of its positions oldest..end − 1."""
    sees = end > oldest
    if index.stamps is not None:  # loaded first, so that it is in flight during the rest
        page, slot = slot_of(index, sizes, seq, end - 1, sees)
        found = tl.load(entry_at(ledger, page, slot + STAMPS), sees, 0)
    if index.table is None:
        first = tl.load(entry_at(ledger, seq.row, FIRST), sees, 0)
        filled = tl.load(entry_at(ledger, seq.row, FILLED), sees, 0)
        lacks = sees & ((seq.base + oldest < first) | (filled < seq.base + end))
    else:
        lacks = _chain_is_broken(ledger, index, n, oldest, end, BLOCK_P)
    if index.stamps is not None:
        lacks |= is_foreign(index, n, seq.base + end - 1, found, sees & is_last)
    return lacks


# fmt: off
@triton.jit
def lacks_history(
    ledger: Ledger, index: IndexArgs, sizes: Sizes, n: tl.tensor, seq: Sequence,
    BLOCK_P: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Whether a sequence that has no other fault would see a slot that it didn't write."""
    count = tl.where(seq.fault == 0, seq.count, 0)
    end = tl.where(count > 0, seq.start + count if index.READ_ONLY else seq.start, 0)
    oldest = oldest_seen(index, seq.start)
    return lacks_positions(ledger, index, sizes, n, seq, oldest, end, count > 0, BLOCK_P)


@triton.jit
def _record_pages(ledger: Ledger, index: IndexArgs, sizes: Sizes, seq: Sequence) -> None:
    end = seq.start + seq.count
    stop = tl.cdiv(end, index.PAGE)
    for first in range(seq.start // index.PAGE, stop, PAGES_RECORDED_AT_ONCE):
        column = first + tl.arange(0, PAGES_RECORDED_AT_ONCE)
        written = column < stop
        page = page_at(index, seq.row, column, written)
        writes = tl.load(entry_at(ledger, page, WRITES), written, 0) + 1
        tl.debug_barrier()  # every warp has read the count
        filled = tl.where(column == stop - 1, end - (stop - 1) * index.PAGE, index.PAGE)
        tl.store(entry_at(ledger, page, FILLED), filled, written)
        tl.store(entry_at(ledger, page, WRITES), writes, written)
        tl.store(entry_at(ledger, page, VERSION), writes * sizes.num_pages + page, written)
    tl.debug_barrier()  # every version is stored
    # Link each page that this call began to the one before it.
    for first in range(tl.cdiv(seq.start, index.PAGE), stop, PAGES_RECORDED_AT_ONCE):
        column = first + tl.arange(0, PAGES_RECORDED_AT_ONCE)
        begun = column < stop
        # Below a sliding window, the table may name no page.
        before = page_at(index, seq.row, tl.maximum(column - 1, 0), begun)
        before = tl.minimum(tl.maximum(before, 0), sizes.num_pages - 1)
        version = tl.load(entry_at(ledger, before, VERSION), begun, 0)
        tl.store(entry_at(ledger, page_at(index, seq.row, column, begun), LINK), version, begun)


@triton.jit
def record_write(ledger: Ledger, index: IndexArgs, sizes: Sizes, seq: Sequence) -> None:
    """Make a sequence's history end after its new tokens. Only one of its programs may do this."""
    if index.table is None:
        start, live = seq.base + seq.start, seq.count > 0
        first = tl.load(entry_at(ledger, seq.row, FIRST), live, 0)
        filled = tl.load(entry_at(ledger, seq.row, FILLED), live, 0)
        afresh = live & ((start < first) | (filled < start))
        tl.debug_barrier()  # every warp has read both
        tl.store(entry_at(ledger, seq.row, FIRST), start, afresh)
        tl.store(entry_at(ledger, seq.row, FILLED), start + seq.count, live)
    elif seq.count > 0:
        _record_pages(ledger, index, sizes, seq)
