"""A cache call's arguments, as every path takes them."""

from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
SMALLEST_SCALE = 2.0**-126  # keeps a vector of zeros from dividing by zero
RING_POSITIONS = 2**62  # leaves room to add to a position in int64


class Store(NamedTuple):
    keys: Tensor  # [rows or pages, slots, H, D], like values
    values: Tensor
    fault: Tensor  # [1]: the last bad index met on the GPU
    key_scales: Tensor | None = None  # [rows or pages, slots, H], for fp8, like value_scales
    value_scales: Tensor | None = None
    held: Tensor | None = None  # [rows, slots], for a ring: 1 + each slot's position, or 0
    window: int | None = None


class Index(NamedTuple):
    positions: Tensor  # [B, T]
    rows: Tensor | None = None  # [N]; None for a paged cache
    page_table: Tensor | None = None  # [N, P]; None for an unpaged cache
    cu_seqlens: Tensor | None = None  # [N + 1]

    @property
    def sequences(self) -> int:
        return self.positions.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1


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
