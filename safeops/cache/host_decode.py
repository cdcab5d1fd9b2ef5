"""A decode step of many sequences on pages, for `torch_host`, with no loop over the sequences.

Each sequence is at its own position, so `torch_host` would serve them one by one. Here they are
validated and written together, and attend in groups of similar length.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from safeops.cache.sdpa import fused_sdpa
from safeops.cache.validate_host import Integers
from safeops_kernels.args import Index, KVBuffers, NewKV, Query
from safeops_kernels.cache.formats import FILLED, LINK, STAMPS, VERSION, WRITES

MIN_BATCH = 8  # For fewer, NumPy's calls cost more than the loop does.
GROUP_BYTES = 2**21  # of keys and values that are gathered at once, to stay in the CPU's cache


class Batch(NamedTuple):
    """The live sequences."""

    entries: Integers  # their places in the call's batch
    positions: Integers
    oldest: Integers  # the first position that each one sees
    table: Integers
    stamps: Integers  # of the new tokens


def serves(buffers: KVBuffers, index: Index, query: Query) -> bool:
    batch, length = index.positions.shape
    if length != 1 or batch < MIN_BATCH or index.page_table is None or not buffers.keys.is_cpu:
        return False
    is_plain = query.softcap is None and query.sinks is None and query.softmax_scale > 0
    return is_plain and buffers.key_scales is None and buffers.ledger is not None


def live_batch(buffers: KVBuffers, index: Index) -> Batch | None:
    """None if it is empty or bad. `validate_host` has the same rules, and says what is wrong."""
    assert index.page_table is not None
    assert buffers.ledger is not None
    (num_pages, page_size, _, _), ledger = buffers.keys.shape, buffers.ledger.numpy()
    given = index.positions.numpy()[:, 0].astype(np.int64)
    entries = np.flatnonzero(given >= 0)
    positions, table = given[entries], index.page_table.numpy()[entries].astype(np.int64)
    if len(entries) == 0 or positions.max() >= table.shape[1] * page_size:
        return None
    oldest = np.maximum(positions + 1 - (buffers.window or positions + 1), 0)

    # Each sequence's pages, from the oldest that it sees. Its last is repeated to fill the row.
    first, last = (oldest // page_size)[:, None], (positions // page_size)[:, None]
    columns = first + np.arange((last - first).max() + 1)
    pages = np.take_along_axis(table, np.minimum(columns, last), 1)
    if pages.min() < 0 or pages.max() >= num_pages:
        return None
    written, is_history = pages[:, -1], columns < last
    if len(np.unique(written)) < len(written) or np.isin(pages[is_history], written).any():
        return None

    read = np.clip(positions[:, None] - columns * page_size, 0, page_size)  # slots of each page
    unlinked = ledger[pages[:, 1:], LINK] != ledger[pages[:, :-1], VERSION]
    if (ledger[pages, FILLED] < read).any() or (unlinked & (read[:, 1:] > 0)).any():
        return None
    if index.stamps is None:
        return Batch(entries, positions, oldest, table, np.zeros_like(positions))
    (previous, base), before = index.stamps.numpy()[entries].T, np.maximum(positions - 1, oldest)
    found = ledger[table[np.arange(len(table)), before // page_size], STAMPS + before % page_size]
    if ((oldest < positions) & (found != previous) & (found != base + before)).any():
        return None
    return Batch(entries, positions, oldest, table, base + positions)


def write(buffers: KVBuffers, batch: Batch, new: NewKV) -> None:
    assert buffers.ledger is not None
    (num_pages, page_size, _, _), ledger = buffers.keys.shape, buffers.ledger.numpy()
    members, (columns, slots) = np.arange(len(batch.table)), np.divmod(batch.positions, page_size)
    pages, entries = batch.table[members, columns], torch.from_numpy(batch.entries)
    for (buffer, _), x in zip(buffers.stored, new.tensors, strict=True):
        buffer[torch.from_numpy(pages), torch.from_numpy(slots)] = x[entries, 0]
    ledger[pages, FILLED] = slots + 1
    ledger[pages, WRITES] += 1
    ledger[pages, VERSION] = ledger[pages, WRITES] * num_pages + pages
    ledger[pages, STAMPS + slots] = batch.stamps
    before = batch.table[members, np.maximum(columns - 1, 0)].clip(0, num_pages - 1)
    ledger[pages[slots == 0], LINK] = ledger[before[slots == 0], VERSION]


def attend(
    buffers: KVBuffers, batch: Batch, query: Query, room: Callable[[Tensor, int], Tensor]
) -> Tensor:
    """The buffers must hold each page's heads one after another. `room` lends memory."""
    q, (_, page_size, heads, head_dim) = query.q, buffers.keys.shape
    out, lengths = q.new_zeros(buffers.result_shape(q)), batch.positions + 1 - batch.oldest
    for group in _groups(lengths, GROUP_BYTES // (heads * buffers.width * q.itemsize)):
        # A shorter sequence repeats its last slot. Any other slot might hold NaN.
        seen = batch.oldest[group, None] + np.arange(lengths[group[0]])
        mask = seen <= batch.positions[group, None]
        columns, slots = np.divmod(np.minimum(seen, batch.positions[group, None]), page_size)
        starts = batch.table[group[:, None], columns] * (heads * page_size) + slots
        vectors = torch.from_numpy(
            (starts[:, None] + page_size * np.arange(heads)[:, None]).ravel()
        )
        free, gathered = room(q, len(vectors) * buffers.width), []
        for buffer, _ in buffers.stored:
            size = len(vectors) * (dim := buffer.shape[3])
            target, free = free[:size].view(-1, dim), free[size:]
            torch.index_select(buffer.transpose(1, 2).view(-1, dim), 0, vectors, out=target)
            gathered.append(target.view(len(group), heads, -1, dim))
        entries = torch.from_numpy(batch.entries[group])
        grouped = q[entries].reshape(len(group), heads, -1, head_dim)  # GQA, as in sdpa.py
        visible = None if mask.all() else torch.from_numpy(mask)[:, None, None]
        result = fused_sdpa(grouped, gathered[0], gathered[-1], visible, scale=query.softmax_scale)
        out[entries] = result[..., : buffers.value_dim].reshape(len(group), *out.shape[1:])
    return out


def _groups(lengths: Integers, max_slots: int) -> Iterator[Integers]:
    """The sequences, longest first, in groups that have at most so many slots when padded."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        size = max(max_slots // lengths[order[0]], 1)
        yield order[:size]
        order = order[size:]
