"""A cache call's arguments, as every path takes them."""

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_SCALE = 2.0**-126  # keeps a vector of zeros from dividing by zero
RING_POSITIONS = 2**62  # leaves room to add to a position in int64

# A ledger says whose tokens a cache holds. It is int64, with these columns for each row or page:
FILLED = 0  # how many slots, from the first, hold its sequence's history; in a ring, positions
VERSION = 1  # of a page's contents: WRITES · pages + page, at its last write. A copy takes it along
LINK = 2  # the version that the page before it had, when this one was begun
FIRST = LINK  # in a row, the position that its history starts at: 0, unless a window of 1 skipped
WRITES = 3  # how often the page has been written. A copy leaves it, so that no version recurs
STAMPS = 4  # from here, one column for each slot: the stamp of its token, or 0
ALLOCATOR_STAMPS = 2**62  # stamps from here up are a PageAllocator's


class Store(NamedTuple):
    keys: Tensor  # [rows or pages, slots, H, D], like values
    values: Tensor
    fault: Tensor  # [1]: the last bad index met on the GPU
    key_scales: Tensor | None = None  # [rows or pages, slots, H], for fp8, like value_scales
    value_scales: Tensor | None = None
    held: Tensor | None = None  # [rows, slots], for a ring: 1 + each slot's position, or 0
    window: int | None = None
    ledger: Tensor | None = None  # [rows or pages, STAMPS + slots]


class Index(NamedTuple):
    positions: Tensor  # [B, T]
    rows: Tensor | None = None  # [N]; None for a paged cache
    page_table: Tensor | None = None  # [N, P]; None for an unpaged cache
    cu_seqlens: Tensor | None = None  # [N + 1]
    # [N, 2]: the stamp of the token before each sequence's first, and the number that gives this
    # call's tokens their stamps, when added to their positions.
    stamps: Tensor | None = None

    @property
    def sequences(self) -> int:
        return self.positions.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1


class Progress(NamedTuple):
    """How far each row of a recurrent state has come."""

    next_positions: Tensor  # [rows]
    last_stamps: Tensor | None = None  # [rows], of the token before that position


class Scoring(NamedTuple):
    scale: float
    softcap: float | None = None
    sinks: Tensor | None = None  # [query heads]


def capacity(store: Store, index: Index) -> int:
    """The slots that one sequence has."""
    return store.keys.shape[1] * (1 if index.page_table is None else index.page_table.shape[1])


def position_limit(store: Store, index: Index) -> int:
    return capacity(store, index) if store.held is None else RING_POSITIONS


def ring_slack(store: Store) -> int:
    """The most tokens that a ring takes in a call, without overwriting what they see."""
    return store.keys.shape[1] - (store.window or 0) + 1
