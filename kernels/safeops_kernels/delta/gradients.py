"""The gradients that the two sweeps leave to each chunk, for all chunks at once.

With P = scale · decay · tril(dO Eᵀ) β, and W = decay · (dV Eᵀ) β below the diagonal:

    dQ = scale · lead · dO Sᵀ + P K
    dK = tail · β E Gᵀ − lead · dV Sᵀ + Pᵀ Q − (W + Wᵀ) K

Beta scales every term that its token writes, and a token's decay every term that was written
before it and is read at or after it. Their gradients are sums of those terms, so nothing cancels
across chunks.

A program takes one block of key columns, and finds that block's share of those sums. It computes
Pᵀ and Wᵀ afresh, because Triton up to 3.7.0 can miscompile a transposed result of a dot on Hopper.
"""

import triton
import triton.language as tl

from safeops_kernels.common.primitives import dot, narrow
from safeops_kernels.delta.chunks import (
    BETA,
    LEAD,
    LOG_LEAD,
    NUMBERING_SIZES,
    decay_from,
    find_chunk,
    gate_at,
    load_gate,
    load_log_total,
)
from safeops_kernels.linear.tokens import Tokens, head_of, load_chunk, store_chunk, window

SHARES = tl.constexpr(3)
# For each token, sums of terms: those that its own decay and all earlier ones scale, those that
# only later ones do, and those that its beta does, without it.
_READ, _WRITTEN, _WEIGHED = map(tl.constexpr, range(3))


@triton.jit
def _load(
    head: tl.tuple, at: tl.tuple, column: tl.tensor, C: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    return load_chunk(window(head, at[0], C, N, False), at[1], column)


@triton.jit
def _store(head: tl.tuple, at: tl.tuple, column: tl.tensor, x: tl.tensor) -> None:
    store_chunk(window(head, at[0], x.shape[0], x.shape[1], False), at[1], column, x)


@triton.jit
def _block_of(
    state: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    HISTORY: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    rows = row + tl.arange(0, M)[:, None]
    at = state + (rows * HISTORY[1] + column + tl.arange(0, N)[None, :])
    return tl.load(at) if HISTORY[0] % M == 0 else tl.load(at, rows < HISTORY[0], 0.0)


@triton.jit
def _scores(
    x: tl.tuple, y: tl.tuple, at: tl.tuple, V: tl.constexpr, C: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """X Yᵀ. If V is one block, the compiler reuses the tiles that are already on chip."""
    total = tl.zeros([C, C], tl.float32)
    for column in tl.range(0, V, N, num_stages=1):
        total = dot(_load(x, at, column, C, N), tl.trans(_load(y, at, column, C, N)), total)
    return total


@triton.jit
def _share_at(shares: tl.tensor, part: tl.tensor, SHARE: tl.constexpr, c: tl.tensor) -> tl.tensor:
    return shares + (part * SHARES + SHARE) * c.shape[0] + c


@triton.jit
def _after(x: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """x. Unless something waits for a sum, ptxas puts it off, and its terms spill."""
    return x + 0 * earlier


@triton.jit(do_not_specialize=NUMBERING_SIZES)
def differentiate(
    plan: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    H: tl.tensor,
    chunks: tl.tensor,
    group: tl.tensor,
    qs: Tokens,
    ks: Tokens,
    dos: Tokens,
    es: Tokens,
    dvs: Tokens,
    gates: tl.tensor,
    states: tl.tensor,  # [H · chunks, *HISTORY], transposed, like d_states
    d_states: tl.tensor,
    dqs: Tokens,  # one head for each value head, like dks
    dks: Tokens,
    shares: tl.tensor,  # [H · chunks, blocks, SHARES, C] to fill
    scale: tl.float32,
    HISTORY: tl.constexpr,
    SHAPE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    K: tl.constexpr = SHAPE[0]
    V: tl.constexpr = SHAPE[1]
    blocks: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    program, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    number, h, key = program // H, program % H, block * BLOCK_K
    span, t = find_chunk(plan, T, N, number, C)
    if t >= span.length:
        return
    dtype: tl.constexpr = es.data.dtype.element_ty
    b, slot, c, at = span.b, h.to(tl.int64) * chunks + number, tl.arange(0, C), (span, t)
    do, e, dv = head_of(dos, b, h, V), head_of(es, b, h, V), head_of(dvs, b, h, V)
    size: tl.constexpr = HISTORY[0] * HISTORY[1]
    states, d_states = states + slot * size, d_states + slot * size
    g, total = tl.load(gate_at(gates, slot, LOG_LEAD, C)), load_log_total(gates, slot, C)
    beta, lead = load_gate(gates, slot, BETA, C), load_gate(gates, slot, LEAD, C)
    tail = tl.exp2((total - g).to(tl.float32))
    q = _load(head_of(qs, b, h // group, K), at, key, C, BLOCK_K)
    k = _load(head_of(ks, b, h // group, K), at, key, C, BLOCK_K)

    # The terms that pass through a state.
    dq, spanning = tl.zeros([C, BLOCK_K], tl.float32), 0.0
    erased, dk = dq, dq
    for column in tl.range(0, V, BLOCK_V, num_stages=1):
        x, y = _load(do, at, column, C, BLOCK_V), _load(dv, at, column, C, BLOCK_V)
        z = _load(e, at, column, C, BLOCK_V)
        S = _block_of(states, column, key, HISTORY, BLOCK_V, BLOCK_K)
        G = _block_of(d_states, column, key, HISTORY, BLOCK_V, BLOCK_K)
        spanning += tl.sum(S.to(tl.float32) * G.to(tl.float32))
        dq, erased, dk = dot(x, S, dq), dot(y, S, erased), dot(z, G, dk)
    written = tail * tl.sum(dk * k.to(tl.float32), 1)
    read = lead * (scale * tl.sum(dq * q.to(tl.float32), 1) - tl.sum(erased * k.to(tl.float32), 1))
    lead, tail = _after(lead, read), _after(tail, written)
    dq, dk = dq * (lead * scale)[:, None], dk * (tail * beta)[:, None] - erased * lead[:, None]
    read += tl.where(c == C - 1, spanning * tl.exp2(total.to(tl.float32)), 0.0)

    # The terms within the chunk, with a row for each token that reads.
    own = c[:, None] == c[None, :]
    weights = decay_from(g[None, :], g[:, None], c[None, :] <= c[:, None]) * beta[None, :]
    P = _scores(do, e, at, V, C, BLOCK_V) * weights
    dq = narrow(dot(narrow(P * scale, dtype), k, dq), dtype)
    W = tl.where(own, 0.0, _scores(dv, e, at, V, C, BLOCK_V) * -weights)
    dk = dot(narrow(W, dtype), k, dk)

    # And with a row for each that writes.
    g = _after(g, read)
    weights = decay_from(g[:, None], g[None, :], c[:, None] <= c[None, :])
    P = _scores(e, do, at, V, C, BLOCK_V) * weights
    terms = P * dot(k, tl.trans(q)) * scale
    dk = dot(narrow(P * (beta * scale)[:, None], dtype), q, dk)
    W = tl.where(own, 0.0, _scores(e, dv, at, V, C, BLOCK_V) * -weights)
    terms += W * dot(k, tl.trans(k))
    dk = dot(narrow(W * beta[:, None], dtype), k, dk)
    weighed = written + tl.sum(terms, 1)
    terms = tl.where(own, 0.0, terms)
    read -= beta * tl.sum(terms, 1)
    read += tl.sum(terms * beta[:, None], 0)

    # Stores come last: after one, the compiler would load each tile again.
    part = slot * blocks + block
    tl.store(_share_at(shares, part, _WRITTEN, c), written * beta)
    tl.store(_share_at(shares, part, _WEIGHED, c), weighed)
    tl.store(_share_at(shares, part, _READ, c), read)
    _store(head_of(dqs, b, h, K), at, key, dq)
    _store(head_of(dks, b, h, K), at, key, narrow(dk, dtype))


@triton.jit(do_not_specialize=NUMBERING_SIZES)
def sum_shares(
    plan: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    H: tl.tensor,
    chunks: tl.tensor,
    group: tl.tensor,
    shares: tl.tensor,
    d_log_decay: tl.tensor,  # [B, H, T], like d_beta
    d_beta: tl.tensor,
    C: tl.constexpr,
    BLOCKS: tl.constexpr,
) -> None:
    number, h = tl.program_id(0) // H, tl.program_id(0) % H
    span, t = find_chunk(plan, T, N, number, C)
    if t < span.length:
        c, read = tl.arange(0, C), tl.zeros([C], tl.float32)
        written, weighed = read, read
        for block in tl.static_range(BLOCKS):
            part = (h.to(tl.int64) * chunks + number) * BLOCKS + block
            read += tl.load(_share_at(shares, part, _READ, C - 1 - c))
            written += tl.load(_share_at(shares, part, _WRITTEN, c - 1), c > 0, 0.0)
            weighed += tl.load(_share_at(shares, part, _WEIGHED, c))
        spanned = tl.flip(tl.cumsum(read, 0), 0) + tl.cumsum(written, 0)
        scalars, live = (span.b.to(tl.int64) * H + h) * T + span.start + t + c, c < span.length - t
        tl.store(d_log_decay + scalars, spanned, live)
        tl.store(d_beta + scalars, weighed, live)
