"""A KVCache's ledger, by which it refuses to read what a sequence didn't write.

Three records, whose columns are in `safeops_kernels.cache.problem`, give that between them:

- A row or page counts its filled slots. A call may see only those, and a write ends them.
- A page links to the version of the page before it, and every write makes a new version. So the
  pages of a table form a chain only if they were written one after another, and not since.
- Those can't tell a rollback from a new sequence in the same row or pages. So each slot keeps the
  stamp that the index gave its token, and the next index says which stamp it expects to follow.

`ledger_host`, `ledger_device` and the kernels each check and update it for their own path.
"""

import torch
from torch import Tensor

from safeops_kernels.cache.problem import FILLED, RING_POSITIONS, STAMPS, WRITES


def full_ledger(keys: Tensor, *, ring: bool) -> Tensor:
    """For a cache that was stored without one: until its next write, every slot counts."""
    homes, slots = keys.shape[:2]
    ledger = keys.new_zeros(homes, STAMPS + slots, dtype=torch.int64)
    ledger[:, FILLED] = RING_POSITIONS if ring else slots
    return ledger


def copy_entries(ledger: Tensor, source: Tensor, target: Tensor, length: int | None) -> None:
    """Follow a copy of rows or pages, or of their first `length` slots."""
    cut = length is not None and STAMPS + length < ledger.shape[1]
    columns = ledger[:, : STAMPS + length] if length is not None else ledger
    entries = columns[source]
    entries[:, WRITES] = ledger[target, WRITES]
    if cut:
        filled = entries[:, FILLED]
        entries[:, FILLED] = filled.where(source == target, filled.clamp(max=length))
    columns[target] = entries
