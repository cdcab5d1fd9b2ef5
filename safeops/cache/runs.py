"""Reads and checks an index on the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile, pairwise

import torch
from torch import Tensor

from safeops._varlen import describe_bad_offsets
from safeops.cache.faults import bad_index
from safeops_kernels.cache.formats import Fault
from safeops_kernels.cache.problem import Index, Store, position_limit, ring_slack


def wrap(number: int) -> int:
    """As int64 arithmetic leaves it."""
    return (number + 2**63) % 2**64 - 2**63


@dataclass
class Run:
    """Neighbouring sequences in neighbouring rows, with the same tokens at the same positions."""

    sequence: int  # the first one's number
    entry: int  # of the batch
    tokens: range
    positions: range
    row: int
    pages: Tensor | None  # a paged sequence's row of the table; it is then alone in its run
    stamps: list[list[int]] | None  # each one's pair, if the index has them
    size: int = 1

    @property
    def entries(self) -> slice:
        return slice(self.entry, self.entry + self.size)

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + self.size)

    def continues(self, other: "Run") -> bool:
        neighbours = (self.entry, self.row) == (other.entries.stop, other.rows.stop)
        alike = (self.tokens, self.positions) == (other.tokens, other.positions)
        return neighbours and alike and self.pages is None

    def extend(self, other: "Run") -> None:
        self.size += other.size
        if self.stamps is not None and other.stamps is not None:
            self.stamps += other.stamps

    def stamp(self, member: int, position: int) -> int:
        """What this call leaves beside one sequence's token."""
        return 0 if self.stamps is None else wrap(self.stamps[member][1] + position)

    def allows(self, member: int, position: int, stamp: int) -> bool:
        """Whether a token with this stamp is one sequence's own."""
        return self.stamps is None or stamp in (
            self.stamps[member][0],
            self.stamp(member, position),
        )


class _BadIndex(Exception):
    """Its arguments are a fault, and what was found."""


def oldest_seen(store: Store, position: int) -> int:
    return 0 if store.window is None else max(position - store.window + 1, 0)


def _sequences(index: Index) -> Iterator[tuple[int, int, list[int]]]:
    """Each sequence's entry of the batch, first token, and positions."""
    given = index.positions.tolist()
    if index.cu_seqlens is None:
        return ((entry, 0, positions) for entry, positions in enumerate(given))
    if (fault := describe_bad_offsets(index.cu_seqlens, len(given[0]))) is not None:
        raise _BadIndex(Fault.OFFSETS, f"bad ones for {len(given[0])} tokens: {fault}")
    offsets = index.cu_seqlens.tolist()
    return ((0, begin, given[0][begin:end]) for begin, end in pairwise(offsets))


def _live_positions(given: list[int], limit: int) -> tuple[int, range]:
    """The padding on the left, and the positions after it."""
    live = list(dropwhile(lambda position: position < 0, given))
    first = len(given) - len(live)
    while live and live[-1] < 0:
        live.pop()
    if not live:
        return first, range(0)
    if max(live) >= limit:
        raise _BadIndex(Fault.POSITION_RANGE, str(max(live)))
    positions = range(live[0], live[0] + len(live))
    if live != list(positions):
        t = next(t for t in range(1, len(live)) if live[t] != live[t - 1] + 1)
        raise _BadIndex(Fault.NOT_CONSECUTIVE, f"{live[t]} after {live[t - 1]}")
    return first, positions


def _check_ring(store: Store, held: Tensor, positions: range, written: bool) -> None:
    if len(positions) > ring_slack(store):
        raise _BadIndex(Fault.RING_SPAN, str(len(positions)))
    end = positions.stop if written else positions.start
    needed = torch.arange(oldest_seen(store, positions.start), end, device=held.device)
    lost = needed[held[needed % len(held)] != needed + 1]
    if len(lost):
        raise _BadIndex(Fault.OVERWRITTEN, f"no position {int(lost[0])}")


def _homes(store: Store, run: Run) -> tuple[list[int], list[int]]:
    """The pages that a sequence only reads, and the row or pages that it writes."""
    count, slots = store.keys.shape[:2]
    homes, skipped = [run.row], 0
    if run.pages is not None:
        oldest = oldest_seen(store, run.positions.start) // slots
        homes = run.pages[oldest : run.positions[-1] // slots + 1].tolist()
        skipped = run.positions.start // slots - oldest
    for extreme in min(homes), max(homes):
        if not 0 <= extreme < count:
            raise _BadIndex(Fault.PAGE_RANGE, str(extreme))
    return homes[:skipped], homes[skipped:]


def find_runs(store: Store, index: Index, written: bool) -> list[Run]:
    """The live sequences. Raises IndexError for a bad index, as far as it can tell with no ledger.

    `written` says that the call only attends, so a ring must hold its positions already.
    """
    rows = range(index.sequences) if index.rows is None else index.rows.tolist()
    table, limit = index.page_table, position_limit(store, index)
    stamps = None if index.stamps is None else index.stamps.tolist()
    owners: dict[int, int] = {}
    histories: dict[int, list[int]] = {}
    runs: list[Run] = []
    sequence = 0
    try:
        for sequence, (entry, offset, given) in enumerate(_sequences(index)):
            first, positions = _live_positions(given, limit)
            if not positions:
                continue
            tokens = range(offset + first, offset + first + len(positions))
            pages = None if table is None else table[sequence]
            own = None if stamps is None else [stamps[sequence]]
            run = Run(sequence, entry, tokens, positions, rows[sequence], pages, own)
            histories[sequence], homes = _homes(store, run)
            if store.held is not None:
                _check_ring(store, store.held[run.row], positions, written)
            for home in homes:
                if home in owners:
                    kind = "row" if table is None else "page"
                    raise _BadIndex(
                        Fault.SHARED_PAGE, f"{kind} {home} like sequence {owners[home]}"
                    )
                owners[home] = sequence
            if runs and run.continues(runs[-1]):
                runs[-1].extend(run)
            else:
                runs.append(run)
        if table is not None and not written:
            for sequence in histories:
                for page in owners.keys() & histories[sequence]:
                    found = f"page {page}, which sequence {owners[page]} writes"
                    raise _BadIndex(Fault.SHARED_PAGE, found)
    except _BadIndex as bad:
        fault, found = bad.args
        raise bad_index(fault, sequence, store, found, paged=table is not None) from None
    return runs
