"""Hands out a paged cache's pages, on the host."""

import copy
from bisect import bisect_left
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from safeops._backend import Device
from safeops._checks import check_flag, check_size
from safeops.cache.index import CacheIndex
from safeops.cache.kv import KVCache
from safeops.cache.reservations import (
    Arrays,
    check_id,
    check_out,
    check_request,
    lay_out,
    new_stamp_bases,
    padded_size,
    send,
)
from safeops.cache.state import StateCache
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.limits import MAX_TOKENS

NO_PAGE = -1
DEFAULT_PAGE_SIZE = 16

Cache = KVCache | StateCache


class CacheFullError(RuntimeError):
    """There are too few free pages or rows. Nothing was changed: free a sequence and try again."""


@dataclass
class _Sequence:
    row: int
    length: int = 0
    released: int = 0  # its first pages, which `release_before` gave up
    # Each reservation's first position, and the number that gave its tokens their stamps.
    reservations: list[tuple[int, int]] = field(default_factory=list)

    @property
    def last_stamp(self) -> int:
        return self.reservations[-1][1] + self.length - 1 if self.reservations else 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Format 1 had no reservations. Its tokens have no stamps, which is a stamp of 0."""
        vars(self).update({"reservations": []} | state)


class _Growth(NamedTuple):
    """What a reservation would do."""

    known: list[_Sequence | None]  # None for a new id
    starts: NDArray[np.int64]
    added: NDArray[np.int64]  # each sequence's new pages
    unshared: list[_Sequence]  # those that would write a shared page, and so get a copy


class PageAllocator:
    """Keeps each sequence's length and pages, and builds the index for each call.

    It runs outside the graph, and one serves all of a model's layers. Sequences are named by any
    hashable id.

    >>> pages = PageAllocator(num_pages=8, page_size=4, max_length=12)
    >>> index = pages.reserve(["a", "b"], [5, 2])
    >>> index.positions.tolist(), index.page_table.tolist()
    ([[0, 1, 2, 3, 4], [0, 1, -1, -1, -1]], [[0, 1, -1], [2, -1, -1]])

    Args:
        num_pages, page_size: As given to `KVCache.paged`.
        max_length: The most tokens in one sequence, which fixes the tables' width.
        max_sequences: The most sequences at once. Each keeps one row below this number.
        device: Of the indices.
    """

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        max_length: int,
        *,
        max_sequences: int = 256,
        device: Device = None,
    ) -> None:
        check_size("num_pages", num_pages, most=MAX_TOKENS)
        check_size("page_size", page_size, most=MAX_TOKENS)
        check_size("max_length", max_length, most=MAX_TOKENS // page_size * page_size)
        check_size("max_sequences", max_sequences, most=MAX_TOKENS)
        self.num_pages, self.page_size = int(num_pages), int(page_size)
        self.max_length, self.max_sequences = int(max_length), int(max_sequences)
        self.device = torch.empty(0, device=device).device
        self._sequences: dict[Hashable, _Sequence] = {}
        self._table = np.full((max_sequences, cdiv(max_length, page_size)), NO_PAGE, np.int32)
        self._users = np.zeros(num_pages, np.int32)  # how many sequences hold each page
        self._free_pages = list(reversed(range(num_pages)))
        self._free_rows = list(reversed(range(max_sequences)))
        self._caches: list[Cache] = []

    def __contains__(self, id: Hashable) -> bool:
        return id in self._sequences

    @property
    def ids(self) -> list[Hashable]:
        """The sequences, oldest first."""
        return list(self._sequences)

    @property
    def free_pages(self) -> int:
        return len(self._free_pages)

    def length(self, id: Hashable) -> int:
        """The tokens reserved so far, which is also the next position."""
        return self._find(id).length

    def pages_needed(self, ids: Iterable[Hashable], counts: Iterable[int] | int) -> int:
        """The free pages that `reserve` would take for these tokens."""
        ids, counts, _ = check_request(ids, counts)
        growth = self._plan_growth(ids, counts)
        return sum(growth.added.tolist()) + len(growth.unshared)

    def reserve(
        self,
        ids: Iterable[Hashable],
        counts: Iterable[int] | int,
        *,
        batch_size: int | None = None,
        length: int | None = None,
        packed: bool = False,
        out: CacheIndex | None = None,
    ) -> CacheIndex:
        """Extend each sequence, starting any whose id is new, and return the new tokens' index.

        Args:
            counts: The new tokens of each sequence, or one number for all.
            batch_size: Pad with idle sequences up to this many.
            length: Pad on the right up to this many tokens: in each sequence, or if packed in all.
            packed: Join the sequences into a batch of 1, with `cu_seqlens`.
            out: An earlier result to fill in place, for a graph that you captured. Its shapes
                stand in for the three arguments above.

        Raises:
            CacheFullError: If pages or rows run out. After any error, nothing has changed.
        """
        check_flag("packed", packed)
        ids, counts, longest = check_request(ids, counts)
        width = self._table.shape[1]
        if out is not None:
            batch_size, length, packed = check_out(
                out, batch_size, length, packed, width, self.device
            )
        known, starts, added, unshared = self._plan_growth(ids, counts)
        if (ends := starts + np.array(counts)).max(initial=0) > self.max_length:
            raise ValueError(
                f"Sequence {ids[ends.argmax()]!r} would have {ends.max()} tokens, but max_length "
                f"is {self.max_length}. End it, or use a larger max_length."
            )
        owner = "" if out is None else "out's "
        batch_size = padded_size(f"{owner}batch_size", batch_size, len(ids))
        length = padded_size(f"{owner}length", length, sum(counts) if packed else longest)
        self._check_room(int(added.sum()) + len(unshared), sum(x is None for x in known))
        # Made before anything changes, since padding can make them too large to allocate.
        positions = lay_out(starts, counts, batch_size, length, packed)
        rows = np.full(batch_size, -1, np.int32)
        table = np.full((batch_size, width), NO_PAGE, np.int32)
        stamps, bases = np.zeros((batch_size, 2), np.int64), new_stamp_bases(len(ids))

        self._unshare(unshared)
        sequences = [x or self._start(id) for x, id in zip(known, ids, strict=True)]
        for n in added.nonzero()[0].tolist():
            held, pages = self._count(sequences[n].length), self._take(int(added[n]))
            self._table[sequences[n].row, held : held + len(pages)] = pages
        rows[: len(ids)] = [x.row for x in sequences]
        stamps[: len(ids)].T[:] = [x.last_stamp for x in sequences], bases
        for sequence, count, base in zip(sequences, counts, bases, strict=True):
            if count:
                sequence.reservations.append((sequence.length, base))
                sequence.length += count
        table[: len(ids)] = self._table[rows[: len(ids)]]
        fields: Arrays = {
            "positions": positions,
            "rows": rows,
            "page_table": table,
            "stamps": stamps,
        }
        if packed:
            padded = [0, *counts, *[0] * (batch_size - len(ids))]
            fields["cu_seqlens"] = np.cumsum(padded, dtype=np.int32)
        return send(fields, out, self.device)

    def fork(self, parent: Hashable, child: Hashable, caches: Iterable[Cache] | Cache) -> None:
        """Start `child` as a copy of `parent`, after the step that writes its reserved tokens.

        Full pages are shared, and a partly filled one is copied. A cache that missed the copy, or
        had nothing to copy yet, refuses the child's next step.

        Args:
            caches: Every cache that these pages serve. An unpaged one, or a `StateCache`, has its
                row copied. They are remembered, so that a shared page can be copied before it
                would be written.
        """
        self._fork([(parent, child)], caches, copy_tails=True)

    def fork_many(
        self, pairs: Iterable[tuple[Hashable, Hashable]], caches: Iterable[Cache] | Cache
    ) -> None:
        """`fork` each (parent, child), with one copy for each cache. It takes no page.

        A partly filled page is shared too, until `reserve` would write it.
        """
        self._fork(list(pairs), caches, copy_tails=False)

    def _fork(
        self,
        pairs: list[tuple[Hashable, Hashable]],
        caches: Iterable[Cache] | Cache,
        *,
        copy_tails: bool,
    ) -> None:
        sources = {}
        for parent, child in pairs:
            source = self._find(parent)
            check_id(child)
            if child in self or child in sources:
                raise ValueError(f"Sequence {child!r} already exists. Free it, or pick another id.")
            sources[child] = source
        caches = self._check_caches(caches)
        partial = [id for id, x in sources.items() if copy_tails and x.length % self.page_size]
        self._check_room(len(partial), len(sources))
        self._caches = list(dict.fromkeys([*self._caches, *caches]))

        for child, source in sources.items():
            row = self._free_rows.pop()
            self._sequences[child] = replace(source, row=row, reservations=[*source.reservations])
            self._table[row] = self._table[source.row]
            self._users[self._table[row, source.released : self._count(source.length)]] += 1
        self._unshare([self._sequences[child] for child in partial])
        rows = [x.row for x in sources.values()], [self._sequences[id].row for id in sources]
        for cache in self._caches if sources else ():
            if isinstance(cache, StateCache):
                cache.copy_rows(*rows)
            elif not cache.is_paged:
                for source, row in zip(sources.values(), rows[1], strict=True):
                    cache.copy_rows(source.row, row, length=source.length)

    def release_before(self, id: Hashable, position: int) -> None:
        """Release the pages wholly before this position, once they have left a sliding window."""
        sequence = self._find(id)
        check_size("position", position, least=0, most=sequence.length)
        if (end := int(position) // self.page_size) > sequence.released:
            self._release(sequence, 0, end)
            sequence.released = end

    def truncate(self, id: Hashable, length: int) -> None:
        """Roll a sequence back to its first `length` tokens, and release the pages after them."""
        sequence = self._find(id)
        check_size("length", length, least=0, most=sequence.length)
        if 0 < length < (first := sequence.released * self.page_size):
            raise ValueError(
                f"Sequence {id!r} has released its pages before position {first}, got a length of "
                f"{length}. Truncate it to 0, and feed it again."
            )
        self._release(sequence, self._count(length), self._count(sequence.length))
        sequence.length, sequence.released = int(length), sequence.released if length else 0
        del sequence.reservations[bisect_left(sequence.reservations, (length,)) :]

    def free(self, id: Hashable) -> None:
        """End a sequence. Its id can then start a new one."""
        self.truncate(id, 0)
        self._free_rows.append(self._sequences.pop(id).row)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Alone, the copy would unshare pages in copies of the caches that nobody else has."""
        if any(id(cache) not in memo for cache in self._caches):
            raise TypeError(
                "After a fork, an allocator can be copied only with its caches, and after them: "
                "copy.deepcopy((caches, pages))."
            )
        other = memo[id(self)] = type(self).__new__(type(self))
        vars(other).update(copy.deepcopy(vars(self), memo))
        return other

    def __repr__(self) -> str:
        return (
            f"PageAllocator({len(self._sequences)} of {self.max_sequences} sequences, "
            f"{self.free_pages} of {self.num_pages} pages of {self.page_size} free)"
        )

    def _find(self, id: Hashable) -> _Sequence:
        if id not in self:
            raise KeyError(f"There is no sequence {id!r}. It starts with reserve or fork.")
        return self._sequences[id]

    def _start(self, id: Hashable) -> _Sequence:
        return self._sequences.setdefault(id, _Sequence(self._free_rows.pop()))

    def _plan_growth(self, ids: list[Hashable], counts: list[int]) -> _Growth:
        known, size = list(map(self._sequences.get, ids)), self.page_size
        starts = np.array([x.length if x else 0 for x in known], np.int64)
        rows = np.array([x.row if x else 0 for x in known], np.int64)
        ends = starts + np.array(counts, np.int64)
        writers = ((starts % size > 0) & (ends > starts)).nonzero()[0]
        tails = self._table[rows[writers], starts[writers] // size]
        is_shared, unshared, leaving = self._users[tails] > 1, [], Counter[int]()
        for n, page in zip(writers[is_shared].tolist(), tails[is_shared].tolist(), strict=True):
            if self._users[page] - leaving[page] > 1:  # Its last holder may keep it.
                leaving[page] += 1
                unshared.append(self._sequences[ids[n]])
        added = (ends + size - 1) // size - (starts + size - 1) // size
        return _Growth(known, starts, added, unshared)

    def _release(self, sequence: _Sequence, first: int, end: int) -> None:
        """Give up these entries of its table, except any that it has given up before."""
        pages = self._table[sequence.row, max(first, sequence.released) : end]
        self._users[pages] -= 1
        self._free_pages += pages[self._users[pages] == 0][::-1].tolist()
        pages.fill(NO_PAGE)

    def _count(self, length: int) -> int:
        """The pages that this many tokens take."""
        return cdiv(length, self.page_size)

    def _take(self, count: int) -> list[int]:
        pages = [self._free_pages.pop() for _ in range(count)]
        self._users[pages] = 1
        return pages

    def _tail(self, sequence: _Sequence) -> tuple[int, int]:
        """The table's entry for a sequence's next position."""
        return sequence.row, sequence.length // self.page_size

    def _unshare(self, sequences: list[_Sequence]) -> None:
        """Give each its own copy of its last page."""
        if not sequences:
            return
        shared = [int(self._table[self._tail(sequence)]) for sequence in sequences]
        copies = self._free_pages[: -len(shared) - 1 : -1]
        for cache in self._caches:
            if cache.is_paged:
                cache.copy_rows(shared, copies)
        for sequence, page, own in zip(sequences, shared, self._take(len(shared)), strict=True):
            self._users[page] -= 1
            self._table[self._tail(sequence)] = own

    def _check_room(self, pages: int, rows: int) -> None:
        if rows > len(self._free_rows):
            raise CacheFullError(
                f"That would make {len(self._sequences) + rows} sequences, but max_sequences is "
                f"{self.max_sequences}. Free one first."
            )
        if pages > self.free_pages:
            raise CacheFullError(
                f"That needs {pages:d} more pages, but {self.free_pages} of {self.num_pages} are "
                "free. Free or truncate a sequence, or use more pages."
            )

    def _check_caches(self, caches: Iterable[Cache] | Cache) -> list[Cache]:
        caches = list(caches) if isinstance(caches, Iterable) else [caches]
        for cache in caches:
            if not isinstance(cache, Cache):
                raise TypeError(
                    f"caches must hold KVCaches or StateCaches, got {type(cache).__name__}."
                )
            count, slots = (cache.keys if isinstance(cache, KVCache) else cache.states).shape[:2]
            if cache.is_paged and (count, slots) != (self.num_pages, self.page_size):
                raise ValueError(
                    f"A paged cache must have {self.num_pages} pages of {self.page_size} like the "
                    f"allocator, got {count} of {slots}."
                )
            if not cache.is_paged and count < self.max_sequences:
                raise ValueError(
                    f"An unpaged cache must have max_sequences={self.max_sequences} rows, "
                    f"got {count}."
                )
        if not caches:
            raise ValueError("caches is empty. Pass every layer's cache, so that each is copied.")
        return caches


def pool_sizes(
    batch_size: int, max_length: int, num_pages: int | None, page_size: int | None
) -> tuple[int, int] | None:
    """(num_pages, page_size), by default with room for every sequence. None if both are None."""
    check_size("batch_size", batch_size)
    check_size("max_length", max_length)
    if num_pages is None and page_size is None:
        return None
    page_size = DEFAULT_PAGE_SIZE if page_size is None else page_size
    check_size("page_size", page_size)
    return batch_size * cdiv(max_length, page_size) if num_pages is None else num_pages, page_size
