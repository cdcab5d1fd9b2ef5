"""The PyTorch back end off CUDA: it reads the index on the host, and works on live slots alone."""

import threading
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from safeops._backend import without_autocast
from safeops.cache import fp8, host_decode
from safeops.cache.sdpa import attend_stored
from safeops.cache.validate_host import (
    Integers,
    Run,
    check_ledger,
    check_progress,
    record_writes,
    validate,
)
from safeops.conv.torch_conv import convolve_padded
from safeops_kernels.args import (
    Index,
    KVBuffers,
    LinearForward,
    LinearInputs,
    LinearOutputs,
    NewKV,
    Pool,
    Progress,
    Query,
    StateStep,
)

MAX_GATHERED = 2**23  # bytes of pages at a time, unless one head of one sequence has more
_thread = threading.local()


def _tokens(x: Tensor, run: Run) -> Tensor:
    """The run's part of `[batch, time, ...]`. In a decode step, each slice that is saved counts."""
    shape = x.shape
    x = x if shape[0] == run.size else x.narrow(0, run.entry, run.size)
    return x if shape[1] == len(run.tokens) else x.narrow(1, run.tokens.start, len(run.tokens))


def _slots(run: Run, positions: range, buffer: Tensor) -> tuple[Tensor | slice, Tensor | slice]:
    """Indexes a buffer's first two axes, to give `[sequences, positions]`."""
    size = buffer.shape[1]
    first = positions.start % size
    if first + len(positions) <= size and (run.table is None or run.size == 1):
        page = run.row if run.table is None else run.table.item(run.row, positions.start // size)
        return slice(page, page + run.size), slice(first, first + len(positions))
    p = np.arange(positions.start, positions.stop)
    slots = torch.from_numpy(p % size)
    if run.table is None:  # around the end of a ring
        return run.rows, slots
    return torch.from_numpy(run.table[run.rows, p // size]), slots


def _view(buffer: Tensor, rows: slice, slots: slice, heads_first: bool = True) -> Tensor:
    """`buffer[rows, slots]`, or its `transpose(1, 2)`, in a third of the time."""
    (_, _, heads, head_dim), (by_row, by_slot, by_head, by_dim) = buffer.shape, buffer.stride()
    count, length = rows.stop - rows.start, slots.stop - slots.start
    offset = buffer.storage_offset() + rows.start * by_row + slots.start * by_slot
    if heads_first:
        strides = by_row, by_head, by_slot, by_dim
        return buffer.as_strided((count, heads, length, head_dim), strides, offset)
    return buffer.as_strided((count, length, heads, head_dim), buffer.stride(), offset)


def _write(buffers: KVBuffers, runs: list[Run], new: NewKV) -> None:
    pairs = fp8.encode(buffers, new)
    for run in runs:
        pages, slots = _slots(run, run.positions, buffers.keys)
        for buffer, entries in pairs:
            if isinstance(pages, slice) and isinstance(slots, slice) and buffer.ndim == 4:
                _view(buffer, pages, slots, heads_first=False).copy_(_tokens(entries, run))
            else:
                buffer[pages, slots] = _tokens(entries, run)
        if buffers.held is not None:
            start, stop = run.positions.start, run.positions.stop
            buffers.held[pages, slots] = torch.arange(start + 1, stop + 1, device=new.k.device)
    if buffers.ledger is not None:
        record_writes(buffers.ledger, runs)


def append(buffers: KVBuffers, index: Index, new: NewKV) -> None:
    _write(buffers, validate(buffers.pool, index), new)


def attend(buffers: KVBuffers, index: Index, new: NewKV | None, query: Query) -> Tensor:
    if new is not None and (batch := _decode_batch(buffers, index, query)) is not None:
        host_decode.write(buffers, batch, new)
        with without_autocast(query.q.device):
            return host_decode.attend(buffers, batch, query, _room_to_gather)
    q, runs = query.q, validate(buffers.pool, index, read_only=new is None)
    if new is not None:
        _write(buffers, runs, new)
    with without_autocast(q.device):
        if len(runs) == 1 and _tokens(q, runs[0]) is q:
            return _attend_run(buffers, runs[0], query).contiguous()
        out = q.new_zeros(buffers.result_shape(q))
        for run in runs:
            _tokens(out, run).copy_(_attend_run(buffers, run, query._replace(q=_tokens(q, run))))
    return out


def _decode_batch(buffers: KVBuffers, index: Index, query: Query) -> host_decode.Batch | None:
    if not host_decode.serves(buffers, index, query):
        return None
    return host_decode.live_batch(buffers, index) if _is_by_head(buffers) else None


def _attend_run(buffers: KVBuffers, run: Run, query: Query) -> Tensor:
    if run.table is not None and _is_by_head(buffers):
        return _attend_pages(buffers, run, run.table, query)
    pages, slots = _slots(run, range(run.oldest, run.positions.stop), buffers.keys)
    if isinstance(pages, slice) and isinstance(slots, slice) and buffers.key_scales is None:
        seen = [_view(data, pages, slots) for data, _ in buffers.stored]
    else:
        seen = [x.transpose(1, 2) for x in fp8.decode(buffers, (pages, slots))]
    return attend_stored(buffers, query, seen)


def _is_by_head(buffers: KVBuffers) -> bool:
    """Whether each page holds its heads one after another, as in a cache made on the CPU."""
    for data, _ in buffers.stored:
        _, page_size, heads, size = data.shape
        if data.stride() != (heads * page_size * size, size, page_size * size, 1):
            return False
    return True


def _attend_pages(buffers: KVBuffers, run: Run, table: Integers, query: Query) -> Tensor:
    """Gathers the live pages, for as many sequences and heads at a time as MAX_GATHERED allows."""
    q, (_, page_size, heads, _) = query.q, buffers.keys.shape
    pages = table[run.rows, None, run.oldest // page_size : run.positions[-1] // page_size + 1]
    blocks = pages * np.int64(heads) + np.arange(heads)[:, None]  # [sequences, heads, pages]
    each = pages.shape[2] * page_size * buffers.width * buffers.keys.itemsize
    if (at_once := max(MAX_GATHERED // each, 1)) >= run.size * heads:
        return attend_stored(buffers, query, _gather(buffers, run, blocks))
    out = q.new_empty(buffers.result_shape(q))
    group, step = q.shape[2] // heads, max(at_once // heads, 1)
    for n, h in product(range(0, run.size, step), range(0, heads, at_once)):
        members, own = slice(n, n + step), slice(h * group, (h + at_once) * group)
        sinks = None if query.sinks is None else query.sinks[own]
        seen = _gather(buffers, run, blocks[members, h : h + at_once])
        part = query._replace(q=q[members, :, own], sinks=sinks)
        out[members, :, own] = attend_stored(buffers, part, seen)
    return out


def _room_to_gather(like: Tensor, count: int) -> Tensor:
    """At least so many elements, which this thread reuses. New memory is slow to fault in."""
    if not like.is_cpu or count * like.itemsize > MAX_GATHERED:
        return like.new_empty(count)
    if not hasattr(_thread, "room"):
        with torch.inference_mode(False):
            _thread.room = like.new_empty(MAX_GATHERED, dtype=torch.uint8)
    room: Tensor = _thread.room
    return room.view(like.dtype)


def _gather(buffers: KVBuffers, run: Run, blocks: Integers) -> list[Tensor]:
    """The keys and any values that a run sees. A block is one head's part of a page."""
    keys, (num_pages, page_size, heads, key_dim) = buffers.keys, buffers.keys.shape
    (sequences, some_heads, pages), slots = blocks.shape, blocks.size * page_size
    first, length = run.oldest % page_size, run.positions.stop - run.oldest
    numbers = torch.from_numpy(blocks.ravel()).to(keys.device)
    room = fp8.raw(_room_to_gather(keys, slots * buffers.width))

    def gather(buffer: Tensor, scales: Tensor | None, offset: int) -> Tensor:
        size = page_size * (head_dim := buffer.shape[3])
        source = fp8.raw(buffer).as_strided((num_pages * heads, size), (size, 1))
        target = room.as_strided((blocks.size, size), (size, 1), offset)
        torch.index_select(source, 0, numbers, out=target)
        strides = some_heads * pages * size, pages * size, head_dim, 1
        shape = sequences, some_heads, length, head_dim
        seen = room.as_strided(shape, strides, offset + first * head_dim)
        if scales is None:
            return seen
        scales = scales[numbers // heads, :, numbers % heads].view(sequences, some_heads, -1)
        return fp8.dequantise(seen, scales.narrow(2, first, length))

    return [gather(*stored, n * slots * key_dim) for n, stored in enumerate(buffers.stored)]


def _advance(step: StateStep) -> list[Run]:
    pool, index, progress, _ = step
    runs = validate(pool, index)
    check_progress(pool, progress, runs)
    for run in runs:
        progress.next_positions[run.rows] = run.positions.stop
        if (last := progress.last_stamps) is not None:
            stamps = [run.stamp(member, run.positions[-1]) for member in range(run.size)]
            last[run.rows] = last.new_tensor(stamps)
    return runs


def _state_rows(buffer: Tensor, run: Run) -> Tensor:
    """The run's rows, cleared if it starts afresh."""
    return buffer[run.rows] if run.positions.start else buffer[run.rows].zero_()


def recur(
    step: StateStep, forward: LinearForward, inputs: LinearInputs, outputs: LinearOutputs
) -> None:
    runs, (out, states, denominator) = _advance(step), outputs
    assert states is not None
    out.zero_()
    for run in runs:
        rows = _state_rows(states, run)
        part = inputs._replace(
            q=_tokens(inputs.q, run),
            k=_tokens(inputs.k, run),
            v=_tokens(inputs.v, run),
            log_decay=None if inputs.log_decay is None else _tokens(inputs.log_decay, run),
            beta=None if inputs.beta is None else _tokens(inputs.beta, run),
            initial_state=rows,
            cu_seqlens=None,
        )
        divisors = None if denominator is None else _tokens(denominator.mT, run).mT
        forward(part, LinearOutputs(_tokens(out, run), rows, divisors))


def convolve(step: StateStep, history: Tensor, x: Tensor, weight: Tensor, y: Tensor) -> None:
    runs = _advance(step)
    y.zero_()
    for run in runs:
        rows = _state_rows(history, run)
        inputs = torch.cat([rows, _tokens(x, run).to(history.dtype)], 1)
        _tokens(y, run).copy_(convolve_padded(inputs, weight.to(history.dtype)))
        rows.copy_(inputs[:, len(run.tokens) :])


def screen_kv(pool: Pool, index: Index, ledgers: Sequence[Tensor], refused: Tensor) -> None:
    runs = validate(pool, index)
    for ledger in ledgers:
        check_ledger(pool, ledger, runs)
    refused.zero_()  # since a bad index raises


def screen_states(pool: Pool, index: Index, layers: Sequence[Progress], refused: Tensor) -> None:
    runs = validate(pool, index)
    for progress in layers:
        check_progress(pool, progress, runs)
    refused.zero_()
