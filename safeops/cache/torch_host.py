"""The PyTorch back end off CUDA: it reads the index on the host, and works on live slots alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from einops import einsum, rearrange
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from safeops._backend import without_autocast
from safeops._conv import convolve_padded
from safeops.cache import fp8
from safeops.cache.validate_host import (
    Run,
    check_ledger,
    check_progress,
    oldest_seen,
    record_writes,
    validate,
)
from safeops_kernels.args import (
    Index,
    KVBuffers,
    LinearInputs,
    LinearOutputs,
    NewKV,
    Pool,
    Progress,
    Query,
)

QUERY_BLOCK = 512  # bounds the size of a mask
MAX_SCORES = 2**24  # that are held at once, where SDPA can't be used
MAX_GATHERED = 2**22  # bytes of pages, which are then still in the CPU's cache when SDPA reads them


def _tokens(x: Tensor, run: Run) -> Tensor:
    """The run's part of `[batch, time, ...]`. In a decode step, each slice that is saved counts."""
    if (run.size, len(run.tokens)) == x.shape[:2]:
        return x
    return x[run.entries, run.tokens.start : run.tokens.stop]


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


def _write(buffers: KVBuffers, runs: list[Run], new: NewKV) -> None:
    pairs = fp8.encode(buffers, new)
    for run in runs:
        slots = _slots(run, run.positions, buffers.keys)
        for buffer, entries in pairs:
            buffer[slots] = _tokens(entries, run)
        if buffers.held is not None:
            start, stop = run.positions.start, run.positions.stop
            buffers.held[slots] = torch.arange(start + 1, stop + 1, device=new.k.device)
    if buffers.ledger is not None:
        record_writes(buffers.ledger, runs)


def append(buffers: KVBuffers, index: Index, new: NewKV) -> None:
    _write(buffers, validate(buffers.pool, index), new)


def attend(buffers: KVBuffers, index: Index, new: NewKV | None, query: Query) -> Tensor:
    q, runs = query.q, validate(buffers.pool, index, read_only=new is None)
    if new is not None:
        _write(buffers, runs, new)
    if index.page_table is not None:
        runs = [part for run in runs for part in _split_to_gather(buffers, run)]
    with without_autocast(q.device):
        if len(runs) == 1 and _tokens(q, runs[0]) is q:
            return _attend_run(buffers, runs[0], q, query).contiguous()
        out = q.new_zeros(q.shape)
        for run in runs:
            _tokens(out, run).copy_(_attend_run(buffers, run, _tokens(q, run), query))
    return out


def _split_to_gather(buffers: KVBuffers, run: Run) -> Iterator[Run]:
    _, _, heads, head_dim = buffers.keys.shape
    each = 2 * (run.positions.stop - run.oldest) * heads * head_dim * buffers.keys.itemsize
    if (most := max(MAX_GATHERED // each, 1)) >= run.size:
        yield run
        return
    for n in range(0, run.size, most):
        size = min(most, run.size - n)
        yield replace(
            run, sequence=run.sequence + n, entry=run.entry + n, row=run.row + n, size=size
        )


def _read(buffers: KVBuffers, run: Run) -> tuple[Tensor, Tensor]:
    """The keys and values that a run sees, as `[sequences, heads, positions, head_dim]`."""
    keys, values, seen = buffers.keys, buffers.values, range(run.oldest, run.positions.stop)
    if run.table is None or not (keys.is_contiguous() and values.is_contiguous()):
        k, v = fp8.decode(buffers, _slots(run, seen, keys))
        return k.transpose(1, 2), v.transpose(1, 2)

    # Whole pages are gathered several times faster than single slots.
    _, page_size, heads, head_dim = keys.shape
    table = run.table[run.rows, seen.start // page_size : seen[-1] // page_size + 1]
    pages = torch.from_numpy(table.flatten()).to(keys.device)
    # One allocation for both. malloc would hand two back to the system, to fault in at each call.
    both = keys.new_empty(2, table.size, page_size, heads, head_dim)
    for buffer, gathered in zip((keys, values), fp8.raw(both).unbind(), strict=True):
        torch.index_select(fp8.raw(buffer), 0, pages, out=gathered)
    if buffers.key_scales is not None and buffers.value_scales is not None:
        both = fp8.dequantise(
            both, torch.stack([buffers.key_scales[pages], buffers.value_scales[pages]])
        )
    both = both.view(2, run.size, -1, heads, head_dim).narrow(2, seen.start % page_size, len(seen))
    k, v = both.transpose(2, 3).unbind()
    return k, v


def _attend_run(buffers: KVBuffers, run: Run, q: Tensor, query: Query) -> Tensor:
    (k, v), window = _read(buffers, run), buffers.window
    count, length = len(run.tokens), run.positions.stop - run.oldest
    reach = min(length, window or length)
    if query.softcap is None and query.sinks is None and query.softmax_scale > 0:
        attend_last = _attend_by_sdpa
        block = count if count == length == reach else QUERY_BLOCK  # the first needs no mask
    else:
        attend_last = _attend_by_scores
        per_query = run.size * q.shape[2] * (reach + QUERY_BLOCK)
        block = max(1, min(QUERY_BLOCK, MAX_SCORES // per_query))
    if count <= block:
        out = attend_last(q, k, v, query, window)
        return out if out.dtype == q.dtype else out.to(q.dtype)

    out = q.new_empty(q.shape)
    for begin in range(0, count, block):
        p, tokens = run.positions[begin : begin + block], slice(begin, begin + block)
        part = slice(oldest_seen(window, p.start) - run.oldest, p.stop - run.oldest)
        out[:, tokens] = attend_last(q[:, tokens], k[:, :, part], v[:, :, part], query, window)
    return out


# These take q as [B, T, H, D], and k and v as [B, H, N, D]. The queries are the last tokens of k
# and v, which start at the first query's window.


def _visible(q: Tensor, k: Tensor, window: int | None) -> Tensor:
    count, length = q.shape[1], k.shape[2]
    mask = q.new_ones(count, length, dtype=torch.bool).tril_(length - count)
    return mask if window is None else mask.triu_(length - count - window + 1)


def _promote(*tensors: Tensor, least: torch.dtype) -> list[Tensor]:
    dtype = torch.promote_types(tensors[0].dtype, least)
    return [x.to(dtype) for x in tensors]


def _attend_by_sdpa(q: Tensor, k: Tensor, v: Tensor, query: Query, window: int | None) -> Tensor:
    if q.dtype != k.dtype:  # from fp8
        q, k, v = _promote(q, k, v, least=k.dtype)
    (batch, count, heads, size), (_, kv_heads, length, _) = q.shape, k.shape
    if count == 1:
        # GQA: a group of heads poses as several queries of one head, and so reads its keys once.
        groups = q.reshape(batch, kv_heads, -1, size)
        out = scaled_dot_product_attention(groups, k, v, scale=query.softmax_scale)
        return out.reshape(batch, 1, heads, size)
    causal = count == length and (window is None or length <= window)
    mask = None if causal else _visible(q, k, window)
    return scaled_dot_product_attention(
        q.transpose(1, 2), k, v, mask, is_causal=causal, scale=query.softmax_scale, enable_gqa=True
    ).transpose(1, 2)


def _attend_by_scores(q: Tensor, k: Tensor, v: Tensor, query: Query, window: int | None) -> Tensor:
    """For softcap and sinks, and a scale that isn't positive: SDPA scales its causal mask too."""
    q, k, v = _promote(q, k, v, least=torch.float32)
    groups = rearrange(q * query.softmax_scale, "b t (h g) d -> b h g t d", h=k.shape[1])
    scores = einsum(groups, k, "b h g t d, b h n d -> b h g t n")
    if query.softcap is not None:
        scores.div_(query.softcap).tanh_().mul_(query.softcap)
    scores.masked_fill_(~_visible(q, k, window), -torch.inf)
    weights = scores.softmax(-1)
    if query.sinks is not None:
        sinks = rearrange(query.sinks, "(h g) -> h g 1 1", h=k.shape[1])
        weights *= (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
    return einsum(weights, v, "b h g t n, b h n d -> b t h g d").flatten(2, 3)


def _advance(pool: Pool, index: Index, progress: Progress) -> list[Run]:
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
    pool: Pool,
    index: Index,
    progress: Progress,
    forward: Callable[[LinearInputs, LinearOutputs], None],
    inputs: LinearInputs,
    outputs: LinearOutputs,
) -> None:
    runs, (out, states, denominator) = _advance(pool, index, progress), outputs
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


def convolve(
    pool: Pool,
    index: Index,
    progress: Progress,
    history: Tensor,
    x: Tensor,
    weight: Tensor,
    y: Tensor,
) -> None:
    runs = _advance(pool, index, progress)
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
