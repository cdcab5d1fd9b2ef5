"""Every token's gradients, from what the two sweeps left of its chunk, for all chunks at once.

With P = scale · decay · tril(dO Uᵀ), and W = decay · Λ Uᵀ below the diagonal:

    dQ = scale · lead · dO Sᵀ + P K
    dK = tail · U Gᵀ − β lead · Λ Sᵀ + Pᵀ Q − (β W + (β W)ᵀ) K
    dV = β Λ
    dβ_i = λ_i·v_i − lead_i λ_i·Sᵀk_i − Σ_j W_ij k_i·k_j

A token's decay scales every term that was written before it and is read at or after it. Its
gradient is their sum, so nothing cancels across chunks.

`mix_tokens` finds P and W, and `meet_states` the rest. As one kernel they would spill registers,
and would transpose a dot's result, which Triton up to 3.7.0 can miscompile on Hopper.
"""

import triton
import triton.language as tl

from safeops_kernels.delta.chunks import (
    BETA,
    LEAD,
    LOG_LEAD,
    NUMBERING_SIZES,
    TAIL,
    find_chunk,
    gate_at,
    load_gate,
    log_total,
    matrix_at,
)
from safeops_kernels.linear.tokens import Tokens, head_of, load_chunk, store_chunk, window
from safeops_kernels.primitives import dot, narrow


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
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    rows = row + tl.arange(0, M)[:, None]
    at = state + (rows * COLUMNS + column + tl.arange(0, N)[None, :])
    return tl.load(at) if ROWS % M == 0 else tl.load(at, rows < ROWS, 0.0)


@triton.jit(do_not_specialize=NUMBERING_SIZES)
def mix_tokens(
    plan: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    H: tl.tensor,
    chunks: tl.tensor,
    group: tl.tensor,
    qs: Tokens,
    ks: Tokens,
    dos: Tokens,
    us: Tokens,
    adjoints: Tokens,
    gates: tl.tensor,
    mixers: tl.tensor,  # [H · chunks, 2, C, C] to fill, with P and −β W
    d_log_decay: tl.tensor,  # [B, H, T] to fill with this kernel's share, like d_beta
    d_beta: tl.tensor,
    scale: tl.float32,
    vs: Tokens,
    dvs: Tokens,
    SHAPE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    number, h = tl.program_id(0) // H, tl.program_id(0) % H
    span, t = find_chunk(plan, T, N, number, C)
    if t >= span.length:
        return
    K: tl.constexpr = SHAPE[0]
    V: tl.constexpr = SHAPE[1]
    dtype: tl.constexpr = us.data.dtype.element_ty
    b, slot, c, at = span.b, h.to(tl.int64) * chunks + number, tl.arange(0, C), (span, t)
    scalars, live = (b.to(tl.int64) * H + h) * T + span.start + t + c, c < span.length - t
    beta = load_gate(gates, slot, BETA, C)

    P, dbeta = tl.zeros([C, C], tl.float32), tl.zeros([C], tl.float32)
    W, QK, KK = P, P, P
    for column in tl.range(0, V, BLOCK_V, num_stages=STAGES):
        u = tl.trans(_load(head_of(us, b, h, V), at, column, C, BLOCK_V))
        adjoint = _load(head_of(adjoints, b, h, V), at, column, C, BLOCK_V)
        P, W = dot(_load(head_of(dos, b, h, V), at, column, C, BLOCK_V), u, P), dot(adjoint, u, W)
        v = _load(head_of(vs, b, h, V), at, column, C, BLOCK_V).to(tl.float32)
        dbeta += tl.sum(adjoint.to(tl.float32) * v, 1)
        dv = narrow(adjoint.to(tl.float32) * beta[:, None], dtype)
        _store(head_of(dvs, b, h, V), at, column, dv)
    g = tl.load(gate_at(gates, slot, LOG_LEAD, C))
    apart, below = (g[:, None] - g[None, :]).to(tl.float32), c[:, None] > c[None, :]
    decay = tl.exp2(tl.where(c[:, None] >= c[None, :], apart, float("-inf")))
    P, W = P * decay * scale, tl.where(below, W * decay, 0.0)
    tl.store(matrix_at(mixers, 2 * slot, C, C), narrow(P, dtype))
    tl.store(matrix_at(mixers, 2 * slot + 1, C, C), narrow(W * -beta[:, None], dtype))

    for key in tl.range(0, K, BLOCK_K, num_stages=STAGES):
        k = _load(head_of(ks, b, h // group, K), at, key, C, BLOCK_K)
        QK = dot(_load(head_of(qs, b, h // group, K), at, key, C, BLOCK_K), tl.trans(k), QK)
        KK = dot(k, tl.trans(k), KK)
    terms = tl.where(below, P * QK, 0.0) - W * KK * beta[:, None]
    tl.store(d_log_decay + scalars, tl.sum(terms, 1) - tl.sum(terms, 0), live)
    tl.store(d_beta + scalars, dbeta - tl.sum(W * KK, 1), live)


@triton.jit(do_not_specialize=NUMBERING_SIZES)
def meet_states(
    plan: tl.tensor,
    T: tl.tensor,
    N: tl.tensor,
    H: tl.tensor,
    chunks: tl.tensor,
    group: tl.tensor,
    qs: Tokens,
    ks: Tokens,
    dos: Tokens,
    us: Tokens,
    adjoints: Tokens,
    gates: tl.tensor,
    mixers: tl.tensor,
    d_log_decay: tl.tensor,  # to complete, like d_beta
    d_beta: tl.tensor,
    scale: tl.float32,
    dqs: Tokens,  # one head for each value head, like dks
    dks: Tokens,
    states: tl.tensor,  # [H · chunks, ROWS, COLUMNS], transposed, like d_states
    d_states: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHAPE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    number, h = tl.program_id(0) // H, tl.program_id(0) % H
    span, t = find_chunk(plan, T, N, number, C)
    if t >= span.length:
        return
    K: tl.constexpr = SHAPE[0]
    V: tl.constexpr = SHAPE[1]
    dtype: tl.constexpr = us.data.dtype.element_ty
    b, slot, c, at = span.b, h.to(tl.int64) * chunks + number, tl.arange(0, C), (span, t)
    scalars, live = (b.to(tl.int64) * H + h) * T + span.start + t + c, c < span.length - t
    beta = load_gate(gates, slot, BETA, C)
    lead, tail = load_gate(gates, slot, LEAD, C), load_gate(gates, slot, TAIL, C)
    read, dbeta = tl.load(d_log_decay + scalars, live, 0.0), tl.load(d_beta + scalars, live, 0.0)
    written, spanning = tl.zeros([C], tl.float32), tl.zeros([BLOCK_V], tl.float32)

    states, d_states = states + slot * (ROWS * COLUMNS), d_states + slot * (ROWS * COLUMNS)
    for key in tl.range(0, K, BLOCK_K, num_stages=1, disable_licm=True):
        dq = tl.zeros([C, BLOCK_K], tl.float32)
        erased, dk = dq, dq
        for column in tl.range(0, V, BLOCK_V, num_stages=STAGES):
            S = _block_of(states, column, key, ROWS, COLUMNS, BLOCK_V, BLOCK_K)
            G = _block_of(d_states, column, key, ROWS, COLUMNS, BLOCK_V, BLOCK_K)
            dq = dot(_load(head_of(dos, b, h, V), at, column, C, BLOCK_V), S, dq)
            erased = dot(_load(head_of(adjoints, b, h, V), at, column, C, BLOCK_V), S, erased)
            dk = dot(_load(head_of(us, b, h, V), at, column, C, BLOCK_V), G, dk)
            spanning += tl.sum(S.to(tl.float32) * G.to(tl.float32), 1)

        k = _load(head_of(ks, b, h // group, K), at, key, C, BLOCK_K)
        held = tl.sum(erased * k.to(tl.float32), 1) * lead
        written += tl.sum(dk * k.to(tl.float32), 1) * tail
        dk = dk * tail[:, None] - erased * (lead * beta)[:, None]
        q = _load(head_of(qs, b, h // group, K), at, key, C, BLOCK_K)
        dq *= (lead * scale)[:, None]
        dbeta, read = dbeta - held, read + tl.sum(dq * q.to(tl.float32), 1) - held * beta
        P = tl.load(matrix_at(mixers, 2 * slot, C, C))
        _store(head_of(dqs, b, h, K), at, key, narrow(dot(P, k, dq), dtype))
        W = tl.load(matrix_at(mixers, 2 * slot + 1, C, C))
        dk = dot(W, k, dot(tl.trans(W), k, dot(tl.trans(P), q, dk)))
        _store(head_of(dks, b, h, K), at, key, narrow(dk, dtype))

    spanned = tl.sum(tl.where(c[:, None] < c[None, :], written[:, None], read[:, None]), 0)
    spanned += tl.sum(spanning) * tl.exp2(log_total(gates, slot, C))
    tl.debug_barrier()  # other threads read what these replace
    tl.store(d_log_decay + scalars, spanned, live)
    tl.store(d_beta + scalars, dbeta, live)
