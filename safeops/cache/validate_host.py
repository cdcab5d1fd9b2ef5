"""Validates a cache index on the host, and keeps the ledger there. A bad index raises at once.

It works on Python lists and NumPy arrays, whose calls cost far less than torch's.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from safeops._varlen import describe_bad_offsets
from safeops.cache.errors import bad_index
from safeops_kernels.args import Index, Pool, Progress
from safeops_kernels.cache.formats import (
    FILLED,
    FIRST,
    LINK,
    RING_POSITIONS,
    STAMPS,
    VERSION,
    WRITES,
    Fault,
)

Integers = NDArray[np.int64]


def wrap(number: int) -> int:
    """The number as int64 arithmetic leaves it."""
    return (number + 2**63) % 2**64 - 2**63


@dataclass(slots=True)
class Run:
    """Live sequences that one batched operation can serve.

    They are neighbours in the batch and in their rows, and have their tokens at the same positions.
    """

    sequence: int  # the first one's number
    entry: int  # its place in the batch
    row: int  # its row of the cache, or of the page table
    tokens: range
    positions: range
    oldest: int  # the first position that its queries see
    table: Integers | None  # the whole index's page table
    stamps: list[list[int]] | None  # the whole index's stamps
    size: int = 1

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.size)

    def stamp(self, member: int, position: int) -> int:
        """The stamp that this call gives a token of one of the sequences."""
        return 0 if self.stamps is None else wrap(self.stamps[self.sequence + member][1] + position)

    def allows(self, member: int, position: int, stamp: int) -> bool:
        """Whether a token with this stamp is that sequence's own."""
        if self.stamps is None or stamp == self.stamps[self.sequence + member][0]:
            return True
        return stamp == self.stamp(member, position)


class _Invalid(Exception):
    """Its arguments are a fault, and what was found."""


def oldest_seen(window: int | None, position: int) -> int:
    """The first position in a query's sliding window."""
    return 0 if window is None else max(position - window + 1, 0)


def _sequences(index: Index) -> Iterator[tuple[int, int, list[int]]]:
    """Each sequence's entry of the batch, first token, and positions."""
    given = index.positions.tolist()
    if index.cu_seqlens is None:
        return ((entry, 0, positions) for entry, positions in enumerate(given))
    if (fault := describe_bad_offsets(index.cu_seqlens, len(given[0]))) is not None:
        raise _Invalid(Fault.OFFSETS, f"bad ones for {len(given[0])} tokens: {fault}")
    offsets = index.cu_seqlens.tolist()
    return ((0, begin, given[0][begin:end]) for begin, end in pairwise(offsets))


def _live_positions(given: list[int], limit: int) -> tuple[int, range]:
    """The number of padding tokens on the left, and the positions after them."""
    first, stop = 0, len(given)
    while first < stop and given[first] < 0:
        first += 1
    while first < stop and given[stop - 1] < 0:
        stop -= 1
    if not (live := given[first:stop]):
        return first, range(0)
    if max(live) >= limit:
        raise _Invalid(Fault.POSITION_RANGE, str(max(live)))
    positions = range(live[0], live[0] + len(live))
    if len(live) > 1 and live != list(positions):
        t = next(t for t in range(1, len(live)) if live[t] != live[t - 1] + 1)
        raise _Invalid(Fault.NOT_CONSECUTIVE, f"{live[t]} after {live[t - 1]}")
    return first, positions


def _check_ring(pool: Pool, held: Tensor, positions: range, read_only: bool) -> None:
    if len(positions) > pool.ring_slack:
        raise _Invalid(Fault.RING_SPAN, str(len(positions)))
    end = positions.stop if read_only else positions.start
    needed = np.arange(oldest_seen(pool.window, positions.start), end)
    lost = needed[held.cpu().numpy()[needed % pool.page_size] != needed + 1]
    if len(lost):
        raise _Invalid(Fault.OVERWRITTEN, f"no position {lost[0]}")


def _find_runs(pool: Pool, index: Index, read_only: bool) -> list[Run]:
    """The live sequences, after every check that needs no ledger."""
    table = None if index.page_table is None else index.page_table.cpu().numpy()
    stamps = None if index.stamps is None else index.stamps.tolist()
    rows = None if index.rows is None else index.rows.tolist()
    limit = pool.capacity(index) if pool.held is None else RING_POSITIONS
    num_pages, page_size = pool.num_pages, pool.page_size
    writers: dict[int, int] = {}  # the sequence that writes each row or page
    histories: dict[int, list[int]] = {}  # the pages that each sequence only reads
    runs: list[Run] = []
    n, last = 0, None
    try:
        for n, (entry, offset, given) in enumerate(_sequences(index)):
            first, positions = _live_positions(given, limit)
            if not positions:
                continue
            row, oldest = n if rows is None else rows[n], oldest_seen(pool.window, positions.start)
            seen = written = [row]
            if table is not None:
                seen = table[n, oldest // page_size : positions[-1] // page_size + 1].tolist()
                old = positions.start // page_size - oldest // page_size
                histories[n], written = seen[:old], seen[old:]
            if (page := min(seen)) < 0 or (page := max(seen)) >= num_pages:
                raise _Invalid(Fault.PAGE_RANGE, str(page))
            if pool.held is not None:
                _check_ring(pool, pool.held[row], positions, read_only)
            for page in written:
                if page in writers:
                    found = f"{'row' if table is None else 'page'} {page}"
                    raise _Invalid(Fault.SHARED_PAGE, f"{found} like sequence {writers[page]}")
                writers[page] = n

            tokens = range(offset + first, offset + first + len(positions))
            if (
                last is not None
                and entry - last.entry == row - last.row == last.size
                and (tokens, positions) == (last.tokens, last.positions)
            ):
                last.size += 1
            else:
                runs.append(last := Run(n, entry, row, tokens, positions, oldest, table, stamps))
        for n, history in () if read_only else histories.items():  # noqa: B007 (the error names n)
            for page in writers.keys() & history:
                raise _Invalid(
                    Fault.SHARED_PAGE, f"page {page}, which sequence {writers[page]} writes"
                )
    except _Invalid as invalid:
        fault, found = invalid.args
        raise bad_index(fault, n, pool, found, paged=table is not None) from None
    return runs


def _gaps_in_pages(ledger: Integers, run: Run, table: Integers, end: int) -> dict[int, str]:
    """What the first sequence with a short or unlinked page lacks, by its place in the run."""
    page_size = ledger.shape[1] - STAMPS
    first, last = run.oldest // page_size, (end - 1) // page_size
    if first > last:
        return {}
    entries = ledger[:, :STAMPS][table[run.rows, first : last + 1]]
    short = entries[..., FILLED] < page_size
    short[:, -1] = entries[:, -1, FILLED] <= (end - 1) % page_size
    unlinked = entries[:, 1:, LINK] != entries[:, :-1, VERSION]
    if not np.count_nonzero(short) and not np.count_nonzero(unlinked):
        return {}
    member = int((short.any(1) | unlinked.any(1)).argmax())
    if short[member].any():
        column = short[member].argmax()
        position = (first + column) * page_size + entries[member, column, FILLED]
        return {member: f"no position {position}"}
    position = (first + unlinked[member].argmax() + 1) * page_size
    return {member: f"other tokens before position {position}"}


def check_ledger(pool: Pool, ledger: Tensor, runs: list[Run], *, read_only: bool = False) -> None:
    """Raise IndexError if a sequence would see a slot that it didn't write."""
    entries, page_size = ledger.cpu().numpy(), pool.page_size
    for run in runs:
        end, table = run.positions.stop if read_only else run.positions.start, run.table
        gaps = {} if table is None else _gaps_in_pages(entries, run, table, end)
        for member in range(run.size):
            page, gap = run.row + member, gaps.get(member)
            if gap is None and run.oldest < end:
                if table is not None:
                    page = table.item(page, (end - 1) // page_size)
                elif (filled := entries.item(page, FILLED)) < end:
                    gap = f"no position {filled}"
                elif run.oldest < entries.item(page, FIRST):
                    gap = f"no position {run.oldest}"
                stamp = entries.item(page, STAMPS + (end - 1) % page_size)
                if gap is None and not run.allows(member, end - 1, stamp):
                    gap = f"another token at position {end - 1}"
            if gap is not None:
                n = run.sequence + member
                raise bad_index(Fault.UNWRITTEN, n, pool, gap, paged=table is not None)


def validate(pool: Pool, index: Index, *, read_only: bool = False) -> list[Run]:
    """The live sequences. Raises IndexError for a bad index.

    `read_only` says that the call only attends, so the cache must hold its own positions too.
    """
    runs = _find_runs(pool, index, read_only)
    if pool.ledger is not None:
        check_ledger(pool, pool.ledger, runs, read_only=read_only)
    return runs


def check_progress(pool: Pool, progress: Progress, runs: list[Run]) -> None:
    """Raise IndexError unless each sequence starts afresh, or goes on from its own state."""
    for run in runs:
        if (start := run.positions.start) == 0:
            continue
        for n, expected in enumerate(progress.next_positions[run.rows].tolist(), run.sequence):
            if start != expected:
                found = f"{start} where the next is {expected}"
                raise bad_index(Fault.OUT_OF_STEP, n, pool, found, paged=False)
        if run.stamps is not None and progress.last_stamps is not None:
            for member, stamp in enumerate(progress.last_stamps[run.rows].tolist()):
                if not run.allows(member, start - 1, stamp):
                    n, found = run.sequence + member, "a state that other tokens left"
                    raise bad_index(Fault.UNWRITTEN, n, pool, found, paged=False)


def _record_stamps(entry: Integers, run: Run, member: int, positions: range) -> None:
    """For positions in one row or page, which don't wrap around its end."""
    first = STAMPS + positions.start % (len(entry) - STAMPS)
    stamps = entry[first : first + len(positions)]
    stamps.fill(run.stamp(member, positions.start))
    if run.stamps is not None and len(positions) > 1:
        stamps += np.arange(len(positions))


def _record_row(ledger: Integers, run: Run, member: int) -> None:
    entry, positions = ledger[run.row + member], run.positions
    if not entry[FIRST] <= positions.start <= entry[FILLED]:
        entry[FIRST] = positions.start
    entry[FILLED] = positions.stop
    slots = len(entry) - STAMPS
    before_end = slots - positions.start % slots
    _record_stamps(entry, run, member, positions[:before_end])
    if len(positions) > before_end:  # a ring wraps
        _record_stamps(entry, run, member, positions[before_end:])


def _record_pages(ledger: Integers, run: Run, member: int, pages: Integers) -> None:
    num_pages, page_size = len(ledger), ledger.shape[1] - STAMPS
    start, end = run.positions.start, run.positions.stop
    for column in range(start // page_size, (end - 1) // page_size + 1):
        page, offset = int(pages[column]), column * page_size
        entry, part = ledger[page], range(max(start, offset), min(end, offset + page_size))
        entry[FILLED] = part.stop - offset
        entry[WRITES] += 1
        entry[VERSION] = entry[WRITES] * num_pages + page
        if part.start == offset:  # below a sliding window, the table may name no page
            entry[LINK] = ledger[min(max(pages[max(column - 1, 0)], 0), num_pages - 1), VERSION]
        _record_stamps(entry, run, member, part)


def record_writes(ledger: Tensor, runs: list[Run]) -> None:
    """Make each sequence's history end after its new tokens."""
    on_host = ledger.cpu()
    entries = on_host.numpy()
    for run in runs:
        for member in range(run.size):
            if run.table is None:
                _record_row(entries, run, member)
            else:
                _record_pages(entries, run, member, run.table[run.row + member])
    if on_host is not ledger:
        ledger.copy_(on_host)
