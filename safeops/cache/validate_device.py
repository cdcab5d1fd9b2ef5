"""Validates a cache index and keeps the ledger with tensor operations alone, so with no host sync.

Tensors have an entry for each of the N sequences, and one more for tokens past the last offset.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops._varlen import are_bad_offsets, sequence_ids
from safeops_kernels.args import Index, Pool, Progress
from safeops_kernels.cache.formats import (
    FAULT_SPAN,
    FILLED,
    FIRST,
    LINK,
    RING_POSITIONS,
    STAMPS,
    VERSION,
    WRITES,
    Fault,
)


class Validated(NamedTuple):
    given: Index
    sequence: Tensor  # [B, T], each token's
    live: Tensor  # [B, T]: it isn't padding
    valid: Tensor  # [B, T]: it is live, and in a good sequence
    pages: Tensor  # [N + 1, width] pages or [N + 1, 1] rows, forced into range
    start: Tensor  # [N + 1], each sequence's first position
    oldest: Tensor  # [N + 1], the first position that it sees
    size: Tensor  # [N + 1], how many of its tokens are valid

    @property
    def refused(self) -> Tensor:
        """[N + 1], whether each sequence has a bad index."""
        dropped = (self.live & ~self.valid).flatten().long()
        return torch.zeros_like(self.size).index_add_(0, self.sequence.flatten(), dropped) > 0


def oldest_seen(window: int | None, positions: Tensor) -> Tensor:
    """The first position in each query's sliding window."""
    return (positions - window + 1).clamp(min=0) if window else torch.zeros_like(positions)


def report(pool: Pool, faults: Tensor) -> None:
    """Of each sequence's fault, or 0, leave the last for the cache's `check` to raise."""
    numbers = torch.arange(len(faults), device=faults.device)
    pool.fault.clamp_(min=((numbers * FAULT_SPAN + faults) * (faults > 0)).max())


def _sequence_of_each_token(index: Index) -> tuple[Tensor, Tensor | None]:
    """Also whether the offsets are bad, in which case sequence 0 gets every token."""
    (batch, length), device = index.positions.shape, index.positions.device
    if index.cu_seqlens is None:
        return torch.arange(batch, device=device)[:, None].expand(batch, length), None
    bad = are_bad_offsets(index.cu_seqlens, length)
    return (sequence_ids(index.cu_seqlens, length) * ~bad)[None], bad


def _ring_has_lost(held: Tensor, rows: Tensor, begin: Tensor, end: Tensor, most: int) -> Tensor:
    """Whether each ring lacks any of the positions begin..end − 1, which are at most `most`."""
    slots = held.shape[1]
    p = begin[:, None] + torch.arange(min(slots, most), device=held.device)
    return ((held[rows, p % slots] != p + 1) & (p < end[:, None])).any(1)


def validate(pool: Pool, index: Index, *, read_only: bool = False) -> Validated:
    """Reports a fault, if there is one.

    `read_only` says that the call only attends, so the cache must hold its own positions too.
    """
    numbers = torch.arange(index.sequences + 1, device=pool.fault.device)
    sequence, bad_offsets = _sequence_of_each_token(index)
    live = (index.positions >= 0) & (sequence < index.sequences)
    p, owner, alive = index.positions.long().flatten(), sequence.flatten(), live.flatten()

    def total(x: Tensor) -> Tensor:
        return torch.zeros_like(numbers).index_add_(0, owner[: len(x)], x.long())

    limit, count = pool.capacity(index) if pool.held is None else RING_POSITIONS, total(alive)
    steps = total(alive[:-1] & (owner[1:] == owner[:-1]) & (p[1:] == p[:-1] + 1))
    start = torch.full_like(numbers, limit)
    start.scatter_reduce_(0, owner, torch.where(alive, p, limit), "amin")
    oldest, end = oldest_seen(pool.window, start), start + read_only * count
    found = {
        Fault.POSITION_RANGE: total(alive & (p >= limit)) > 0,
        Fault.NOT_CONSECUTIVE: steps != count - 1,
    }

    if index.page_table is None:
        pages = (numbers if index.rows is None else pad(index.rows.long(), (0, 1)))[:, None]
        reads = writes = (count > 0)[:, None]
    else:
        pages, page_size = pad(index.page_table.long(), (0, 0, 0, 1)), pool.page_size
        columns = torch.arange(pages.shape[1], device=pages.device)
        placed = ~(found[Fault.POSITION_RANGE] | found[Fault.NOT_CONSECUTIVE])
        reached = placed[:, None] & (columns * page_size < (start + count)[:, None])
        reads, writes = (reached & (columns >= x[:, None] // page_size) for x in (oldest, start))
    safe = pages.clamp(0, pool.num_pages - 1)
    found[Fault.PAGE_RANGE] = (reads & (pages != safe)).any(1)
    if pool.held is not None and pool.window is not None:
        found[Fault.RING_SPAN] = count > pool.ring_slack
        most = pool.window + index.positions.shape[1] - 1
        found[Fault.OVERWRITTEN] = _ring_has_lost(pool.held, safe, oldest, end, most)
    writes = writes & (pages == safe)
    writers = safe.new_zeros(pool.num_pages).index_add_(0, safe.flatten(), writes.flatten().long())
    shared = writes & (writers[safe] > 1)
    if not read_only:
        shared |= reads & ~writes & (writers[safe] > 0)
    found[Fault.SHARED_PAGE] = shared.any(1)
    if pool.ledger is not None:
        found[Fault.UNWRITTEN] = lacks_history(pool.ledger, index, safe, oldest, end)

    faults = torch.zeros_like(numbers)
    for fault, applies in reversed(found.items()):
        faults.masked_fill_(applies & (count > 0), fault.value)
    if bad_offsets is not None:
        faults[:1].masked_fill_(bad_offsets, Fault.OFFSETS.value)
    report(pool, faults)
    valid = live & (faults[sequence] == 0)
    return Validated(index, sequence, live, valid, safe, start, oldest, count * (faults == 0))


def stamp_of(index: Index, sequence: Tensor, positions: Tensor) -> Tensor:
    """The stamps that this call gives tokens."""
    if index.stamps is None:
        return torch.zeros_like(positions, dtype=torch.int64)
    return pad(index.stamps[:, 1], (0, 1))[sequence] + positions


def _is_foreign(index: Index, positions: Tensor, found: Tensor) -> Tensor:
    """Whether the stamp found at each sequence's position is neither of the two that it allows."""
    if index.stamps is None:
        return torch.zeros_like(found, dtype=torch.bool)
    previous, base = pad(index.stamps, (0, 0, 0, 1)).unbind(1)
    return (found != previous) & (found != base + positions)


def lacks_history(
    ledger: Tensor, index: Index, pages: Tensor, oldest: Tensor, end: Tensor
) -> Tensor:
    """Whether each sequence didn't write one of its positions oldest..end − 1."""
    page_size, entries = ledger.shape[1] - STAMPS, ledger[:, :STAMPS][pages]
    if index.page_table is None:
        lacks = (oldest < end) & ((oldest < entries[:, 0, FIRST]) | (entries[:, 0, FILLED] < end))
    else:
        columns = torch.arange(pages.shape[1], device=pages.device)
        wanted = (end[:, None] - columns * page_size).clamp(max=page_size)
        needed = (columns >= oldest[:, None] // page_size) & (wanted > 0)
        unlinked = entries[:, 1:, LINK] != entries[:, :-1, VERSION]
        lacks = (needed & (entries[..., FILLED] < wanted)).any(1)
        lacks |= (needed[:, 1:] & needed[:, :-1] & unlinked).any(1)
    last = end - 1
    page = pages.gather(1, (last // page_size).clamp(0, pages.shape[1] - 1)[:, None])[:, 0]
    stamp = ledger[page, STAMPS + last % page_size]
    return lacks | (oldest < end) & _is_foreign(index, last, stamp)


def progress_faults(found: Validated, progress: Progress) -> Tensor:
    """`[N + 1]`: why each sequence can't go on from its row's state, or 0."""
    rows, start = found.pages[:, 0], found.start
    faults = (start != progress.next_positions[rows]) * Fault.OUT_OF_STEP.value
    if progress.last_stamps is not None:
        foreign = _is_foreign(found.given, start - 1, progress.last_stamps[rows])
        faults.masked_fill_(foreign & (faults == 0), Fault.UNWRITTEN.value)
    return faults * ((found.size > 0) & (start != 0))


def record_writes(
    ledger: Tensor, found: Validated, sequence: Tensor, positions: Tensor, wrote: Tensor
) -> None:
    """Make each sequence's history end after its new tokens, if anything was written at all.

    `sequence` and `positions` are the new tokens'. Those of one row or page store the same numbers.
    """
    page_size = ledger.shape[1] - STAMPS
    start, end = found.start[sequence], (found.start + found.size)[sequence]
    column = (positions // page_size).clamp(0, found.pages.shape[1] - 1)
    page = found.pages[sequence, column]

    def store(field: int, new: Tensor, mask: Tensor = wrote) -> None:
        ledger[page, field] = new.where(mask, ledger[page, field])

    if found.given.page_table is None:
        afresh = (start < ledger[page, FIRST]) | (ledger[page, FILLED] < start)
        store(FIRST, start, wrote & afresh)
        store(FILLED, end)
        return
    writes = ledger[page, WRITES] + 1
    store(FILLED, (end - column * page_size).clamp(max=page_size))
    store(WRITES, writes)
    store(VERSION, writes * len(ledger) + page)
    before = found.pages[sequence, (column - 1).clamp(min=0)]
    store(LINK, ledger[before, VERSION], wrote & (column * page_size >= start))
