"""Where a call's tokens go in a cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from safeops._checks import check_device, check_tensor
from safeops._compat import register_dataclass

INDEX_DTYPES = (torch.int32, torch.int64)


@dataclass(frozen=True)
class CacheIndex:
    """Each token's position and each sequence's row, as int32 or int64 tensors.

    Pass it as an argument at every step. Stored on a module, it would become a static input whose
    address moves, and CUDA graphs would record again for every token.

    Attributes:
        positions: `[batch, time]`, or `[time]` for all sequences alike. A sequence's positions
            are consecutive. Negative ones mark padding, on either side.
        rows: `[batch]`, each sequence's cache row; by default 0, 1, 2, ... Two live sequences
            never share a row. The row of a sequence that is all padding is ignored.
    """

    positions: Tensor
    rows: Tensor | None = None


register_dataclass(CacheIndex, "safeops.CacheIndex")


def unpack_index(
    index: CacheIndex | Tensor, batch: int, length: int, keys: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Positions [batch, length] and rows, after every check that needs no values."""
    if isinstance(index, Tensor):
        index = CacheIndex(index)
    if not isinstance(index, CacheIndex):
        raise TypeError(
            f"index must be a CacheIndex or a tensor of positions, got {type(index).__name__}."
        )
    positions, rows = index.positions, index.rows
    check_tensor("positions", positions, INDEX_DTYPES)
    check_device("positions", positions, "the cache", keys.device)
    if positions.shape != ((length,) if positions.ndim == 1 else (batch, length)):
        raise ValueError(
            f"positions must be [batch, time] = {[batch, length]} or [time] = {[length]}, "
            f"got {list(positions.shape)}. For one token per sequence pass positions[:, None]."
        )
    if rows is not None:
        check_tensor("rows", rows, INDEX_DTYPES)
        check_device("rows", rows, "the cache", keys.device)
        if rows.shape != (batch,):
            raise ValueError(f"rows must be [batch] = {[batch]}, got {list(rows.shape)}.")
    elif batch > keys.shape[0]:
        raise ValueError(
            f"The cache has {keys.shape[0]} rows, got a batch of {batch}. "
            "Make it with a larger batch_size."
        )
    return positions.expand(batch, length), rows
