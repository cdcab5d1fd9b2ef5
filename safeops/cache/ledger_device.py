"""Checks and updates a ledger with tensor operations alone, so without a host sync.

As in `screen`, there is one entry for each sequence and one more, and `homes` are in range.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops_kernels.cache.problem import FILLED, FIRST, LINK, STAMPS, VERSION, WRITES, Index


def stamp_of(index: Index, sequence: Tensor, positions: Tensor) -> Tensor:
    """What this call leaves beside tokens."""
    if index.stamps is None:
        return torch.zeros_like(positions, dtype=torch.int64)
    return pad(index.stamps[:, 1], (0, 1))[sequence] + positions


def is_foreign(index: Index, positions: Tensor, found: Tensor) -> Tensor:
    """Whether the stamp found at each sequence's position is neither of the two it allows."""
    if index.stamps is None:
        return torch.zeros_like(found, dtype=torch.bool)
    previous, base = pad(index.stamps, (0, 0, 0, 1)).unbind(1)
    return (found != previous) & (found != base + positions)


def lacks_history(
    ledger: Tensor, index: Index, homes: Tensor, oldest: Tensor, end: Tensor
) -> Tensor:
    """Whether each sequence lacks its history up to `end`, of which it sees `oldest` onward."""
    slots, entries = ledger.shape[1] - STAMPS, ledger[:, :STAMPS][homes]
    if index.page_table is None:
        lacks = (oldest < end) & ((oldest < entries[:, 0, FIRST]) | (entries[:, 0, FILLED] < end))
    else:
        columns = torch.arange(homes.shape[1], device=homes.device)
        wanted = (end[:, None] - columns * slots).clamp(max=slots)
        needed = (columns >= oldest[:, None] // slots) & (wanted > 0)
        unlinked = entries[:, 1:, LINK] != entries[:, :-1, VERSION]
        lacks = (needed & (entries[..., FILLED] < wanted)).any(1)
        lacks |= (needed[:, 1:] & needed[:, :-1] & unlinked).any(1)
    last = end - 1
    home = homes.gather(1, (last // slots).clamp(0, homes.shape[1] - 1)[:, None])[:, 0]
    return lacks | (oldest < end) & is_foreign(index, last, ledger[home, STAMPS + last % slots])


def record(
    ledger: Tensor,
    spans: tuple[Tensor, Tensor, Tensor],
    written: tuple[Tensor, Tensor, Tensor],
    *,
    paged: bool,
) -> None:
    """Make each sequence's history end after its new tokens.

    Args:
        spans: Each sequence's homes, first position and end.
        written: The new tokens' sequences and positions, and whether they count at all. Tokens of
            one row or page all store the same numbers.
    """
    (homes, start, end), (sequence, positions, counts) = spans, written
    slots = ledger.shape[1] - STAMPS
    column = (positions // slots).clamp(0, homes.shape[1] - 1)
    home = homes[sequence, column]

    def store(field: int, new: Tensor, mask: Tensor = counts) -> None:
        ledger[home, field] = new.where(mask, ledger[home, field])

    if not paged:
        first = start[sequence]
        store(
            FIRST, first, counts & ((first < ledger[home, FIRST]) | (ledger[home, FILLED] < first))
        )
        store(FILLED, end[sequence])
        return
    writes = ledger[home, WRITES] + 1
    store(FILLED, (end[sequence] - column * slots).clamp(max=slots))
    store(WRITES, writes)
    store(VERSION, writes * len(ledger) + home)
    before = homes[sequence, (column - 1).clamp(min=0)]
    store(LINK, ledger[before, VERSION], counts & (column * slots >= start[sequence]))
