"""The PyTorch path off CUDA: read the index on the host, then work on slices of live slots."""

from functools import partial

import torch
from einops import einsum, rearrange
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from safeops.cache import ledger_host
from safeops.cache.entries import decode, encode
from safeops.cache.runs import Run, find_runs, oldest_seen
from safeops_kernels.cache.problem import Index, Scoring, Store

QUERY_BLOCK = 512  # bounds the size of a mask
MAX_SCORES = 2**24  # that are held at once, where SDPA can't be used


def locate(store: Store, index: Index, written: bool) -> list[Run]:
    """The live sequences. Raises IndexError for a bad index."""
    runs = find_runs(store, index, written)
    if store.ledger is not None:
        ledger_host.check(store, store.ledger, runs, written)
    return runs


def refusals(store: Store, index: Index, ledgers: list[Tensor]) -> Tensor:
    """None at all, since a bad index raises."""
    runs = find_runs(store, index, written=False)
    for ledger in ledgers:
        ledger_host.check(store, ledger, runs, written=False)
    return index.positions.new_zeros(index.sequences, len(ledgers), dtype=torch.bool)


def _slice(numbers: range) -> slice:
    return slice(numbers.start, numbers.stop)


def _place(run: Run, positions: range, buffer: Tensor) -> tuple[Tensor | slice, Tensor | slice]:
    """Indexes a buffer's first two axes, to give [sequences, positions]."""
    slots = buffer.shape[1]
    first = positions.start % slots
    if first + len(positions) <= slots:
        page = 0 if run.pages is None else int(run.pages[positions.start // slots])
        homes = run.rows if run.pages is None else slice(page, page + 1)
        return homes, slice(first, first + len(positions))
    p = torch.arange(positions.start, positions.stop, device=buffer.device)
    if run.pages is None:  # around the end of a ring
        return run.rows, p % slots
    return run.pages[p // slots][None], (p % slots)[None]


def _read(run: Run, positions: range, buffer: Tensor) -> Tensor:
    if run.pages is None or not buffer.is_contiguous():  # index_select would copy it whole
        return buffer[_place(run, positions, buffer)]
    slots = buffer.shape[1]
    pages = run.pages[positions.start // slots : positions[-1] // slots + 1]
    gathered = buffer.index_select(0, pages).flatten(0, 1)
    return gathered.narrow(0, positions.start % slots, len(positions))[None]


def _covers(run: Run, x: Tensor) -> bool:
    """Whether a run is the whole call. In a decode step, each slice that it saves counts."""
    return (run.size, len(run.tokens)) == x.shape[:2]


def write(store: Store, runs: list[Run], k: Tensor, v: Tensor) -> list[Run]:
    pairs = encode(store, k, v)
    for run in runs:
        place, whole = _place(run, run.positions, store.keys), _covers(run, k)
        for buffer, new in pairs:
            buffer[place] = new if whole else new[run.entries, _slice(run.tokens)]
        if store.held is not None:
            start, stop = run.positions.start, run.positions.stop
            store.held[place] = torch.arange(start + 1, stop + 1, device=k.device)
    if store.ledger is not None:
        ledger_host.record(store.ledger, runs)
    return runs


def attend(store: Store, runs: list[Run], q: Tensor, scoring: Scoring) -> Tensor:
    if len(runs) == 1 and _covers(runs[0], q):
        return _attend_run(store, runs[0], q, scoring).contiguous()
    out = q.new_zeros(q.shape)
    for run in runs:
        tokens = run.entries, _slice(run.tokens)
        out[tokens] = _attend_run(store, run, q[tokens], scoring)
    return out


def _attend_run(store: Store, run: Run, q: Tensor, scoring: Scoring) -> Tensor:
    seen = range(oldest_seen(store, run.positions.start), run.positions.stop)
    k, v = decode(store, partial(_read, run, seen))
    count, reach = len(run.tokens), min(len(seen), store.window or len(seen))
    if scoring.softcap is None and scoring.sinks is None and scoring.scale > 0:
        attend_last = _attend_by_sdpa
        block = count if count == len(seen) == reach else QUERY_BLOCK  # the first needs no mask
    else:
        attend_last = _attend_by_scores
        per_query = run.size * q.shape[2] * (reach + QUERY_BLOCK)
        block = max(1, min(QUERY_BLOCK, MAX_SCORES // per_query))
    if count <= block:
        out = attend_last(q, k, v, scoring, store.window)
        return out if out.dtype == q.dtype else out.to(q.dtype)

    out = q.new_empty(q.shape)
    for begin in range(0, count, block):
        p, tokens = run.positions[begin : begin + block], slice(begin, begin + block)
        part = slice(oldest_seen(store, p.start) - seen.start, p.stop - seen.start)
        out[:, tokens] = attend_last(q[:, tokens], k[:, part], v[:, part], scoring, store.window)
    return out


# Both take queries that are the last tokens of k and v, which start at the first query's window.
# All are [B, ·, H, D].


def _visible(q: Tensor, k: Tensor, window: int | None) -> Tensor:
    count, length = q.shape[1], k.shape[1]
    mask = q.new_ones(count, length, dtype=torch.bool).tril_(length - count)
    return mask if window is None else mask.triu_(length - count - window + 1)


def _promote(*tensors: Tensor, least: torch.dtype) -> list[Tensor]:
    dtype = torch.promote_types(tensors[0].dtype, least)
    return [x.to(dtype) for x in tensors]


def _attend_by_sdpa(
    q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, window: int | None
) -> Tensor:
    if q.dtype != k.dtype:  # from fp8
        q, k, v = _promote(q, k, v, least=k.dtype)
    (batch, count, _, size), length = q.shape, k.shape[1]
    if count == 1:
        # A group of heads poses as several queries of one head, and so reads its keys once.
        groups = q.reshape(batch, k.shape[2], -1, size)
        out = scaled_dot_product_attention(
            groups, k.transpose(1, 2), v.transpose(1, 2), scale=scoring.scale
        )
        return out.reshape(q.shape)
    causal = count == length and (window is None or length <= window)
    mask = None if causal else _visible(q, k, window)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scoring.scale, enable_gqa=True
    ).transpose(1, 2)


def _attend_by_scores(
    q: Tensor, k: Tensor, v: Tensor, scoring: Scoring, window: int | None
) -> Tensor:
    """For softcap and sinks, and a scale that isn't positive: SDPA scales its causal mask too."""
    scale, softcap, sinks = scoring
    q, k, v = _promote(q, k, v, least=torch.float32)
    groups = rearrange(q * scale, "b t (h g) d -> b h g t d", h=k.shape[2])
    scores = einsum(groups, k, "b h g t d, b n h d -> b h g t n")
    if softcap is not None:
        scores.div_(softcap).tanh_().mul_(softcap)
    scores.masked_fill_(~_visible(q, k, window), -torch.inf)
    weights = scores.softmax(-1)
    if sinks is not None:
        sinks = rearrange(sinks, "(h g) -> h g 1 1", h=k.shape[2])
        weights *= (scores.logsumexp(-1, keepdim=True) - sinks).sigmoid()
    return einsum(weights, v, "b h g t n, b n h d -> b t h g d").flatten(2, 3)
