"""Checks and updates a ledger on the host, in NumPy, whose calls cost far less than torch's."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from safeops.cache.faults import bad_index
from safeops.cache.runs import Run, oldest_seen
from safeops_kernels.cache.formats import Fault
from safeops_kernels.cache.problem import FILLED, FIRST, LINK, STAMPS, VERSION, WRITES, Store
from safeops_kernels.common.hardware import cdiv

Entries = NDArray[np.int64]


def _gap_in_pages(entries: Entries, table: Entries, oldest: int, end: int) -> str:
    slots = entries.shape[1] - STAMPS
    first = oldest // slots
    pages = entries[table[first : cdiv(end, slots)], :STAMPS]
    if len(pages) == 0:
        return ""
    short = pages[:, FILLED] < slots
    short[-1] = pages[-1, FILLED] <= (end - 1) % slots
    unlinked = pages[1:, LINK] != pages[:-1, VERSION]
    if short.any():
        column = int(short.argmax())
        return f"no position {(first + column) * slots + pages[column, FILLED]}"
    if unlinked.any():
        return f"other tokens before position {(first + int(unlinked.argmax()) + 1) * slots}"
    return ""


def _gap(entries: Entries, run: Run, member: int, oldest: int, end: int) -> str:
    """What a sequence lacks of its history up to `end`, of which it sees `oldest` onward."""
    slots, home = entries.shape[1] - STAMPS, run.row + member
    if run.pages is not None:
        table = run.pages.numpy(force=True)
        if gap := _gap_in_pages(entries, table, oldest, end):
            return gap
        home = table[(end - 1) // slots]
    elif oldest < end and entries[home, FILLED] < end:
        return f"no position {entries[home, FILLED]}"
    elif oldest < min(end, entries[home, FIRST]):
        return f"no position {oldest}"
    if oldest < end and not run.allows(member, end - 1, entries[home, STAMPS + (end - 1) % slots]):
        return f"another token at position {end - 1}"
    return ""


def check(store: Store, ledger: Tensor, runs: list[Run], written: bool) -> None:
    """Raises IndexError if a sequence would see a slot that it didn't write."""
    entries = ledger.numpy(force=True)
    for run in runs:
        oldest = oldest_seen(store, run.positions.start)
        end = run.positions.stop if written else run.positions.start
        for member in range(run.size):
            if gap := _gap(entries, run, member, oldest, end):
                sequence, paged = run.sequence + member, run.pages is not None
                raise bad_index(Fault.UNWRITTEN, sequence, store, gap, paged=paged)


def _stamp(slots: Entries, run: Run, member: int, positions: range) -> None:
    slots[:] = run.stamp(member, positions.start)
    if run.stamps is not None and len(positions) > 1:
        slots += np.arange(len(positions))


def _record_rows(entries: Entries, run: Run) -> None:
    positions, slots = run.positions, entries.shape[1] - STAMPS
    for entry in entries[run.rows]:
        if not entry[FIRST] <= positions.start <= entry[FILLED]:
            entry[FIRST] = positions.start
        entry[FILLED] = positions.stop
    before_end = slots - positions.start % slots
    for part in filter(None, (positions[:before_end], positions[before_end:])):  # a ring wraps
        first = STAMPS + part.start % slots
        for member in range(run.size):
            _stamp(entries[run.row + member, first : first + len(part)], run, member, part)


def _record_pages(entries: Entries, run: Run, table: Entries) -> None:
    homes, slots = len(entries), entries.shape[1] - STAMPS
    start, end = run.positions.start, run.positions.stop
    for column in range(start // slots, cdiv(end, slots)):
        page, offset = int(table[column]), column * slots
        entry, part = entries[page], range(max(start, offset), min(end, offset + slots))
        entry[FILLED] = part.stop - offset
        entry[WRITES] += 1
        entry[VERSION] = entry[WRITES] * homes + page
        if part.start == offset:  # below a window, the table may name no page
            entry[LINK] = entries[min(max(table[max(column - 1, 0)], 0), homes - 1), VERSION]
        _stamp(entry[STAMPS + part.start - offset : STAMPS + part.stop - offset], run, 0, part)


def record(ledger: Tensor, runs: list[Run]) -> None:
    """Make each sequence's history end after its new tokens."""
    on_host = ledger.cpu()
    entries = on_host.numpy()
    for run in runs:
        if run.pages is None:
            _record_rows(entries, run)
        else:
            _record_pages(entries, run, run.pages.numpy(force=True))
    if on_host is not ledger:
        ledger.copy_(on_host)
