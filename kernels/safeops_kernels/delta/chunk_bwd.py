"""The delta rule's chunked backward pass, in the terms of `wy` and `chunk_fwd`.

`delta_chunk_bwd_state` scans backward in time with G, the gradient of S, held transposed:

    dV = Mᵀ (tail · β K G) + (A M)ᵀ dO
    G ← total · G + Qᵀ (scale · lead · dO) − Kᵀ (lead · dV)

`delta_chunk_bwd` then takes all chunks at once, each with its own S and G. With
P = scale · decay · tril(dO Eᵀ) β, and W = decay · (dV Eᵀ) β below the diagonal:

    dQ = scale · lead · dO Sᵀ + P K
    dK = tail · β E Gᵀ − lead · dV Sᵀ + Pᵀ Q − (W + Wᵀ) K

It computes Pᵀ and Wᵀ afresh, because Triton up to 3.7.0 can miscompile a transposed result of a dot
on Hopper.

Beta scales every term that its token writes, and a token's decay every term that was written
before it and is read at or after it. Their gradients are sums of those terms, so nothing cancels
across chunks. Each block of key columns finds partial sums, which `delta_gates_bwd` adds up.
"""

import triton
import triton.language as tl

from safeops_kernels.common.gate import decay_between
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import dot, narrow
from safeops_kernels.common.state_io import load_state, nth_state, store_state
from safeops_kernels.common.tile_io import Tokens, head_of, load_tile, store_tile, tile_view
from safeops_kernels.common.varlen import find_chunk, find_sequence
from safeops_kernels.delta import wy
from safeops_kernels.delta.chunk_fwd import load_gate, slots_view, update_state

# For each token, three partial sums of terms: those that its own decay and all earlier ones scale,
# those that only later ones do, and those that its beta does, without that factor.
PARTIALS = tl.constexpr(3)
_READ, _WRITTEN, _D_BETA = map(tl.constexpr, range(3))


# fmt: off
@entry_point
@triton.jit(do_not_specialize=wy.CHUNK_SIZES)
def delta_chunk_bwd_state(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    qs: Tokens, ks: Tokens, dos: Tokens, dvs: Tokens, gates: tl.tensor, matrices: tl.tensor,
    d_final: tl.tensor, d_initial: tl.tensor,  # either may be absent
    d_states: tl.tensor,  # for Gᵀ at each chunk's end
    scale: tl.float32, SHAPE: tl.constexpr, C: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, STAGES: tl.constexpr, TMA: tl.constexpr,
) -> None:
    # fmt: on
    blocks: tl.constexpr = (SHAPE.V + BLOCK_V - 1) // BLOCK_V
    SIZE: tl.constexpr = SHAPE.K * SHAPE.columns
    head, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    sequence, h, column = find_sequence(plan, T, head // H, C), head % H, block * BLOCK_V
    b, i, j = sequence.b, tl.arange(0, BLOCK_K), column + tl.arange(0, BLOCK_V)
    G = load_state(nth_state(d_final, head, SIZE), j, i, SHAPE, True)

    if sequence.length > 0:
        q_view = tile_view(head_of(qs, b, h // group, SHAPE.K), sequence, C, BLOCK_K, TMA)
        k_view = tile_view(head_of(ks, b, h // group, SHAPE.K), sequence, C, BLOCK_K, TMA)
        do_view = tile_view(head_of(dos, b, h, SHAPE.V), sequence, C, BLOCK_V, TMA)
        dv_view = tile_view(head_of(dvs, b, h, SHAPE.V), sequence, C, BLOCK_V, TMA)
        count, first = tl.cdiv(sequence.length, C), h.to(tl.int64) * chunks + sequence.first_chunk
        gate_view = slots_view(gates, first, count, wy.GATES, 1, C, TMA)
        matrix_view = slots_view(matrices, first, count, 2 * C, C, C, TMA)
        for step in tl.range(count, num_stages=STAGES):
            n = count - 1 - step
            q, k = load_tile(q_view, n * C, 0), load_tile(k_view, n * C, 0)
            do = tl.trans(load_tile(do_view, n * C, column))
            M, AM = load_tile(matrix_view, 2 * n * C, 0), load_tile(matrix_view, (2 * n + 1) * C, 0)
            after, lead = narrow(G, k.dtype), load_gate(gate_view, n, wy.LEAD)
            tl.store(wy.matrix_at(d_states, (first + n) * blocks + block, BLOCK_V, BLOCK_K), after)

            dE = narrow(dot(after, tl.trans(k)) * load_gate(gate_view, n, wy.WRITE), k.dtype)
            dv = dot(dE, M, dot(do, AM) * wy.unit_of(load_gate(gate_view, n, wy.BETA), k.dtype))
            erased = narrow(dv * -lead, k.dtype)
            G = update_state(G, gates, first + n, do.to(tl.float32) * (lead * scale), q)
            G = dot(erased, k, G)
            store_tile(dv_view, n * C, column, tl.trans(narrow(dv, k.dtype)))
    store_state(nth_state(d_initial, head, SIZE), j, i, SHAPE, True, G)


@triton.jit
def _load(
    head: tl.tuple, chunk: tl.tuple, column: tl.tensor, C: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    sequence, t = chunk
    return load_tile(tile_view(head, sequence, C, N, False), t, column)


@triton.jit
def _store(head: tl.tuple, chunk: tl.tuple, column: tl.tensor, x: tl.tensor) -> None:
    sequence, t = chunk
    store_tile(tile_view(head, sequence, x.shape[0], x.shape[1], False), t, column, x)


@triton.jit
def _load_state_block(
    state: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    PADDED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    rows = row + tl.arange(0, M)[:, None]
    at = state + (rows * PADDED.K + column + tl.arange(0, N)[None, :])
    return tl.load(at) if PADDED.V % M == 0 else tl.load(at, rows < PADDED.V, 0.0)


@triton.jit
def _scores(
    x: tl.tuple, y: tl.tuple, chunk: tl.tuple, V: tl.constexpr, C: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """X Yᵀ. If V is one block, the compiler reuses the tiles that are already on chip."""
    total = tl.zeros([C, C], tl.float32)
    for column in tl.range(0, V, N, num_stages=1):
        total = dot(_load(x, chunk, column, C, N), tl.trans(_load(y, chunk, column, C, N)), total)
    return total


@triton.jit
def _partial_at(sums: tl.tensor, part: tl.tensor, KIND: tl.constexpr, c: tl.tensor) -> tl.tensor:
    return sums + (part * PARTIALS + KIND) * c.shape[0] + c


@triton.jit
def _after(x: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """x. Unless something waits for a sum, ptxas puts it off, and its terms spill."""
    return x + 0 * earlier


# fmt: off
@entry_point
@triton.jit(do_not_specialize=wy.CHUNK_SIZES)
def delta_chunk_bwd(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    qs: Tokens, ks: Tokens, dos: Tokens, es: Tokens, dvs: Tokens, gates: tl.tensor,
    states: tl.tensor, d_states: tl.tensor,  # [slots, PADDED.V, PADDED.K]
    dqs: Tokens, dks: Tokens,  # one head for each value head
    partials: tl.tensor,  # [slots, blocks, PARTIALS, C] to fill
    scale: tl.float32, PADDED: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
) -> None:
    # fmt: on
    blocks: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    program, block = tl.program_id(0) // blocks, tl.program_id(0) % blocks
    number, h, key = program // H, program % H, block * BLOCK_K
    sequence, t = find_chunk(plan, T, N, number, C)
    if t >= sequence.length:
        return
    dtype: tl.constexpr = es.data.dtype.element_ty
    b, slot, c, at = sequence.b, h.to(tl.int64) * chunks + number, tl.arange(0, C), (sequence, t)
    do, e, dv = head_of(dos, b, h, V), head_of(es, b, h, V), head_of(dvs, b, h, V)
    size: tl.constexpr = PADDED.V * PADDED.K
    states, d_states = states + slot * size, d_states + slot * size
    g, total = tl.load(wy.gate_at(gates, slot, wy.LOG_LEAD, C)), wy.load_log_total(gates, slot, C)
    beta = tl.load(wy.gate_at(gates, slot, wy.BETA, C)).to(tl.float32)
    lead = tl.load(wy.gate_at(gates, slot, wy.LEAD, C)).to(tl.float32)
    tail = tl.exp2((total - g).to(tl.float32))
    q = _load(head_of(qs, b, h // group, K), at, key, C, BLOCK_K)
    k = _load(head_of(ks, b, h // group, K), at, key, C, BLOCK_K)

    # The inter-chunk terms, which pass through a state.
    dq, spanning = tl.zeros([C, BLOCK_K], tl.float32), 0.0
    erased, dk = dq, dq
    for column in tl.range(0, V, BLOCK_V, num_stages=1):
        x, y = _load(do, at, column, C, BLOCK_V), _load(dv, at, column, C, BLOCK_V)
        z = _load(e, at, column, C, BLOCK_V)
        S = _load_state_block(states, column, key, PADDED, BLOCK_V, BLOCK_K)
        G = _load_state_block(d_states, column, key, PADDED, BLOCK_V, BLOCK_K)
        spanning += tl.sum(S.to(tl.float32) * G.to(tl.float32))
        dq, erased, dk = dot(x, S, dq), dot(y, S, erased), dot(z, G, dk)
    written = tail * tl.sum(dk * k.to(tl.float32), 1)
    read = lead * (scale * tl.sum(dq * q.to(tl.float32), 1) - tl.sum(erased * k.to(tl.float32), 1))
    lead, tail = _after(lead, read), _after(tail, written)
    dq, dk = dq * (lead * scale)[:, None], dk * (tail * beta)[:, None] - erased * lead[:, None]
    read += tl.where(c == C - 1, spanning * tl.exp2(total.to(tl.float32)), 0.0)

    # The intra-chunk terms, with a row for each token that reads.
    own = c[:, None] == c[None, :]
    weights = decay_between(g[None, :], g[:, None], c[None, :] <= c[:, None]) * beta[None, :]
    P = _scores(do, e, at, V, C, BLOCK_V) * weights
    dq = narrow(dot(narrow(P * scale, dtype), k, dq), dtype)
    W = tl.where(own, 0.0, _scores(dv, e, at, V, C, BLOCK_V) * -weights)
    dk = dot(narrow(W, dtype), k, dk)

    # The same terms, with a row for each token that writes.
    g = _after(g, read)
    weights = decay_between(g[:, None], g[None, :], c[:, None] <= c[None, :])
    P = _scores(e, do, at, V, C, BLOCK_V) * weights
    terms = P * dot(k, tl.trans(q)) * scale
    dk = dot(narrow(P * (beta * scale)[:, None], dtype), q, dk)
    W = tl.where(own, 0.0, _scores(e, dv, at, V, C, BLOCK_V) * -weights)
    terms += W * dot(k, tl.trans(k))
    dk = dot(narrow(W * beta[:, None], dtype), k, dk)
    d_beta = written + tl.sum(terms, 1)
    terms = tl.where(own, 0.0, terms)
    read -= beta * tl.sum(terms, 1)
    read += tl.sum(terms * beta[:, None], 0)

    # Stores come last: after one, the compiler would load each tile again.
    part = slot * blocks + block
    tl.store(_partial_at(partials, part, _WRITTEN, c), written * beta)
    tl.store(_partial_at(partials, part, _D_BETA, c), d_beta)
    tl.store(_partial_at(partials, part, _READ, c), read)
    _store(head_of(dqs, b, h, K), at, key, dq)
    _store(head_of(dks, b, h, K), at, key, narrow(dk, dtype))


# fmt: off
@entry_point
@triton.jit(do_not_specialize=wy.CHUNK_SIZES)
def delta_gates_bwd(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    partials: tl.tensor,
    d_log_decay: tl.tensor, d_beta: tl.tensor,  # [B, H, T] to fill
    C: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:
    # fmt: on
    number, h = tl.program_id(0) // H, tl.program_id(0) % H
    sequence, t = find_chunk(plan, T, N, number, C)
    if t < sequence.length:
        c, read = tl.arange(0, C), tl.zeros([C], tl.float32)
        written, weighed = read, read
        for block in tl.static_range(BLOCKS):
            part = (h.to(tl.int64) * chunks + number) * BLOCKS + block
            read += tl.load(_partial_at(partials, part, _READ, C - 1 - c))
            written += tl.load(_partial_at(partials, part, _WRITTEN, c - 1), c > 0, 0.0)
            weighed += tl.load(_partial_at(partials, part, _D_BETA, c))
        spanned = tl.flip(tl.cumsum(read, 0), 0) + tl.cumsum(written, 0)
        offset = (sequence.b.to(tl.int64) * H + h) * T + sequence.start + t + c
        live = c < sequence.length - t
        tl.store(d_log_decay + offset, spanned, live)
        tl.store(d_beta + offset, weighed, live)
