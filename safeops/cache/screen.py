"""Checks an index with tensor operations alone, so without a host sync."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops._varlen import are_bad_offsets
from safeops.cache.ledger_device import lacks_history
from safeops_kernels.cache.formats import FAULT_SPAN, Fault
from safeops_kernels.cache.problem import Index, Store, position_limit, ring_slack


class Screened(NamedTuple):
    given: Index
    sequence: Tensor  # [B, T], each token's; N past the last offset
    live: Tensor  # [B, T], not padding
    kept: Tensor  # [B, T], live and in a good sequence
    homes: Tensor  # [N + 1, P] pages or [N + 1, 1] rows, forced into range
    start: Tensor  # [N + 1], each sequence's first position
    size: Tensor  # [N + 1], how many of its tokens are kept

    @property
    def refused(self) -> Tensor:
        """[N + 1], whether each sequence has a bad index."""
        dropped = (self.live & ~self.kept).flatten().long()
        return torch.zeros_like(self.size).index_add_(0, self.sequence.flatten(), dropped) > 0


def _sequence_of_each_token(index: Index) -> tuple[Tensor, Tensor | None]:
    """Also whether the offsets are bad, in which case sequence 0 gets every token."""
    (batch, length), device = index.positions.shape, index.positions.device
    if index.cu_seqlens is None:
        return torch.arange(batch, device=device)[:, None].expand(batch, length), None
    offsets = index.cu_seqlens.long().contiguous()
    bad = are_bad_offsets(offsets, length)
    sequence = torch.bucketize(torch.arange(length, device=device), offsets[1:], right=True)
    return (sequence * ~bad)[None], bad


def _has_lost(held: Tensor, rows: Tensor, begin: Tensor, end: Tensor, most: int) -> Tensor:
    """Whether each ring lacks any of the positions begin..end − 1, which are at most `most`."""
    slots = held.shape[1]
    p = begin[:, None] + torch.arange(min(slots, most), device=held.device)
    return ((held[rows, p % slots] != p + 1) & (p < end[:, None])).any(1)


def oldest_seen(store: Store, start: Tensor) -> Tensor:
    return (start - store.window + 1).clamp(min=0) if store.window else torch.zeros_like(start)


def record_faults(store: Store, faults: Tensor) -> None:
    """Of each sequence's fault, or 0, keep the last."""
    numbers = torch.arange(len(faults), device=faults.device)
    store.fault.clamp_(min=((numbers * FAULT_SPAN + faults) * (faults > 0)).max())


def screen(store: Store, index: Index, written: bool) -> Screened:
    """Records a fault, if there is one."""
    home_count, slots = store.keys.shape[:2]
    numbers = torch.arange(index.sequences + 1, device=store.keys.device)
    sequence, bad_offsets = _sequence_of_each_token(index)
    live = (index.positions >= 0) & (sequence < index.sequences)
    p, owner, alive = index.positions.long().flatten(), sequence.flatten(), live.flatten()

    def total(x: Tensor) -> Tensor:
        return torch.zeros_like(numbers).index_add_(0, owner[: len(x)], x.long())

    limit, count = position_limit(store, index), total(alive)
    steps = total(alive[:-1] & (owner[1:] == owner[:-1]) & (p[1:] == p[:-1] + 1))
    start = torch.full_like(numbers, limit)
    start.scatter_reduce_(0, owner, torch.where(alive, p, limit), "amin")
    oldest = oldest_seen(store, start)
    found = {
        Fault.POSITION_RANGE: total(alive & (p >= limit)) > 0,
        Fault.NOT_CONSECUTIVE: steps != count - 1,
    }

    if index.page_table is None:
        homes = (numbers if index.rows is None else pad(index.rows.long(), (0, 1)))[:, None]
        reads = writes = (count > 0)[:, None]
    else:
        homes = pad(index.page_table.long(), (0, 0, 0, 1))
        columns = torch.arange(homes.shape[1], device=homes.device)
        placed = ~(found[Fault.POSITION_RANGE] | found[Fault.NOT_CONSECUTIVE])
        reached = placed[:, None] & (columns * slots < (start + count)[:, None])
        reads, writes = (reached & (columns >= x[:, None] // slots) for x in (oldest, start))
    safe = homes.clamp(0, home_count - 1)
    found[Fault.PAGE_RANGE] = (reads & (homes != safe)).any(1)
    if store.held is not None and store.window is not None:
        found[Fault.RING_SPAN] = count > ring_slack(store)
        end, most = start + written * count, store.window + index.positions.shape[1] - 1
        found[Fault.OVERWRITTEN] = _has_lost(store.held, safe, oldest, end, most)
    writes = writes & (homes == safe)
    users = safe.new_zeros(home_count).index_add_(0, safe.flatten(), writes.flatten().long())
    shared = writes & (users[safe] > 1)
    if not written:
        shared |= reads & ~writes & (users[safe] > 0)
    found[Fault.SHARED_PAGE] = shared.any(1)
    if store.ledger is not None:
        end = start + written * count
        found[Fault.UNWRITTEN] = lacks_history(store.ledger, index, safe, oldest, end)

    faults = torch.zeros_like(numbers)
    for fault, applies in reversed(found.items()):
        faults.masked_fill_(applies & (count > 0), fault.value)
    if bad_offsets is not None:
        faults[:1].masked_fill_(bad_offsets, Fault.OFFSETS.value)
    record_faults(store, faults)
    kept = live & (faults[sequence] == 0)
    return Screened(index, sequence, live, kept, safe, start, count * (faults == 0))
