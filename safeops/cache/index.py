"""Where a call's tokens go in a cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral

import torch
from torch import Tensor

from safeops._checks import INDEX_DTYPES, check_device, check_tensor
from safeops._compat import register_dataclass
from safeops._varlen import check_cu_seqlens
from safeops_kernels.args import Index

RowIds = Tensor | Sequence[int] | int


@dataclass(frozen=True)
class CacheIndex:
    """Each token's position and each sequence's row or pages, as int32 or int64 tensors.

    Pass it as an argument at every step. Stored on a module, it would become a static input whose
    address moves, and CUDA graphs would record again for every token.

    Attributes:
        positions: `[batch, time]`, or `[time]` for all sequences alike. A sequence's positions
            are consecutive. Negative ones mark padding, on either side.
        rows: `[sequences]`, each one's row in an unpaged cache; by default 0, 1, 2, ... Two live
            sequences never share a row. The row of a sequence that is all padding is ignored.
        page_table: `[sequences, width]`, each one's pages in a paged cache.
        cu_seqlens: `[sequences + 1]`, the offsets of sequences packed into a batch of 1. Tokens
            past the last offset are padding. Without it, the batch's entries are the sequences.
        stamps: `[sequences, 2]` in int64, from a `PageAllocator`. They let a cache tell each
            sequence's tokens from what another left in the same row or pages.
    """

    positions: Tensor
    rows: Tensor | None = None
    page_table: Tensor | None = field(default=None, kw_only=True)
    cu_seqlens: Tensor | None = field(default=None, kw_only=True)
    stamps: Tensor | None = field(default=None, kw_only=True)

    def _plan_parts(self) -> tuple[object, ...]:
        return self.positions, self.rows, self.page_table, self.cu_seqlens, self.stamps


register_dataclass(CacheIndex, "safeops.CacheIndex", since_format_2=["stamps"])


def check_indices(name: str, x: Tensor, device: torch.device) -> None:
    if not (isinstance(x, Tensor) and x.dtype in INDEX_DTYPES and x.device == device):
        check_tensor(name, x, INDEX_DTYPES)
        check_device(name, x, "the cache", device)


def unpack_index(
    index: CacheIndex | Tensor, batch: int, length: int, device: torch.device
) -> Index:
    """The index as the ops take it, after the checks that need neither its values nor a cache."""
    if isinstance(index, Tensor):
        positions, rows, page_table, cu_seqlens, stamps = index, None, None, None, None
    elif isinstance(index, CacheIndex):
        positions, rows, stamps = index.positions, index.rows, index.stamps
        page_table, cu_seqlens = index.page_table, index.cu_seqlens
    else:
        raise TypeError(
            f"index must be a CacheIndex or a tensor of positions, got {type(index).__name__}."
        )
    check_indices("positions", positions, device)
    shared = positions.ndim == 1
    if positions.shape != ((length,) if shared else (batch, length)):
        raise ValueError(
            f"positions must be [batch, time] = {[batch, length]} or [time] = {[length]}, "
            f"got {list(positions.shape)}. For one token per sequence pass positions[:, None]."
        )
    sequences = batch
    if cu_seqlens is not None:
        check_cu_seqlens(cu_seqlens, batch, "the cache", device)
        sequences = cu_seqlens.shape[0] - 1
    if rows is not None:
        check_indices("rows", rows, device)
        if rows.shape != (sequences,):
            raise ValueError(f"rows must be [sequences] = {[sequences]}, got {list(rows.shape)}.")
    if page_table is not None:
        check_indices("page_table", page_table, device)
        if page_table.ndim != 2 or page_table.shape[0] != sequences or page_table.shape[1] == 0:
            raise ValueError(
                f"page_table must be [sequences={sequences}, width], with a width of at least 1, "
                f"got {list(page_table.shape)}."
            )
    if stamps is not None:
        check_tensor("stamps", stamps, [torch.int64])
        check_device("stamps", stamps, "the cache", device)
        if stamps.shape != (sequences, 2):
            raise ValueError(
                f"stamps must be [sequences, 2] = {[sequences, 2]}, got {list(stamps.shape)}."
            )
    if shared:
        positions = positions.expand(batch, length)
    return Index(positions, rows, page_table, cu_seqlens, stamps)


def pack_index(index: Index) -> CacheIndex:
    return CacheIndex(**index._asdict())


def find_padding(index: CacheIndex | Index | Tensor) -> Tensor:
    """Like the positions: true for a negative one, and for a token past the last offset."""
    if isinstance(index, Tensor):
        return index < 0
    padding = index.positions < 0
    if index.cu_seqlens is None:
        return padding
    columns = torch.arange(padding.shape[-1], device=padding.device)
    return padding | (columns >= index.cu_seqlens[-1])


def by_rows(index: Index, rows: int) -> Index:
    """The index as a cache with this many rows, and no pages, takes it."""
    if index.rows is None and index.sequences > rows:
        raise ValueError(
            f"The cache has {rows} rows, got a batch of {index.sequences}. "
            "Make it with a larger batch_size."
        )
    return index if index.page_table is None else index._replace(page_table=None)


def as_row_pairs(source: RowIds, target: RowIds, device: torch.device) -> tuple[Tensor, Tensor]:
    """The arguments of a `copy_rows`, as tensors."""
    source, target = _as_rows("source", source, device), _as_rows("target", target, device)
    if source.ndim != 1 or source.shape != target.shape:
        raise ValueError(
            f"source and target must be [count] alike, got {list(source.shape)} and "
            f"{list(target.shape)}. To copy one row to several, repeat it."
        )
    return source, target


def _as_rows(name: str, rows: RowIds, device: torch.device) -> Tensor:
    if not isinstance(rows, Tensor):
        numbers = list(rows) if isinstance(rows, (list, tuple, range)) else [rows]
        if any(isinstance(n, bool) or not isinstance(n, Integral) for n in numbers):
            raise TypeError(f"{name} must be an int, a list of ints or a tensor, got {rows!r}.")
        rows = torch.tensor(numbers, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
    check_indices(name, rows, device)
    return rows[None] if rows.ndim == 0 else rows
