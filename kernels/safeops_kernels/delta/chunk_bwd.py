"""The gradients of q, k and the gates, for all chunks at once, in the terms of `wy` and `scans`.

Each chunk has its own S and G. With P = scale · decay · tril(dO Eᵀ) β, and W = decay · (dV Eᵀ) β
below the diagonal:

    dQ = scale · lead · dO Sᵀ + P K
    dK = tail · β E Gᵀ − lead · dV Sᵀ + Pᵀ Q − (W + Wᵀ) K

Pᵀ and Wᵀ are transposed by a product with the identity, because Triton up to 3.7.0 can miscompile a
product whose left operand is a transposed result. One program takes the value heads that share q
and k. It adds up their gradients, and then goes back through qk_l2norm while they are still in L2.
It also leaves the sums that `gates_bwd` needs.
"""

import triton
import triton.language as tl

from safeops_kernels.common.gate import decay_between
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import diagonal, dot, narrow
from safeops_kernels.common.tile_io import Tokens
from safeops_kernels.common.varlen import find_chunk
from safeops_kernels.delta import gates_bwd, layout
from safeops_kernels.delta.chunk_io import (
    Chunk,
    add_to,
    gate_of,
    load_chunk,
    load_values,
    state_block,
    through_norm,
    tile_at,
    value_scores,
)


@triton.jit
def _keys(
    xs: Tokens,
    chunk: Chunk,
    h: tl.tensor,
    column: tl.tensor,
    NORM: tl.constexpr,
    TILES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """A tile of q or k. `_fold` is what is left of its norm."""
    x = load_chunk(xs, chunk, h, column, TILES.K, TILES.C, WIDTH)
    if TILES.normalizes:
        x = (x * gate_of(chunk, NORM, TILES.C)[:, None]).to(x.dtype)
    return x


@triton.jit
def _fold(chunk: Chunk, NORM: tl.constexpr, TILES: tl.constexpr) -> tl.tensor:
    C: tl.constexpr = TILES.C
    fold = tl.full([C], 1, tl.float32)
    if TILES.l2norm and not TILES.normalizes:
        fold = gate_of(chunk, NORM, TILES.C).to(tl.float32)
    return fold


@triton.jit
def _after(x: tl.tensor, earlier: tl.tensor) -> tl.tensor:
    """x. Unless something waits for a sum, ptxas puts it off, and its terms spill."""
    return x + 0 * earlier


# fmt: off
@triton.jit
def _within_chunk(
    held: tl.tuple, sources: tl.tuple, q: tl.tensor, k: tl.tensor, chunk: Chunk, zero: tl.tensor,
    sums: tl.tensor, scale: tl.tensor, TILES: tl.constexpr,
) -> tl.tuple:
    # fmt: on
    """P, Pᵀ and −(W + Wᵀ), with the norms of both their tokens. It stores their terms' sums."""
    C: tl.constexpr = TILES.C
    dtype: tl.constexpr = q.dtype
    c = tl.arange(0, C)
    writer, reader = (zero + c)[:, None], c[None, :]
    g, k_fold = gate_of(chunk, layout.LOG_LEAD, C), _fold(chunk, layout.K_NORM, TILES)
    write = (gate_of(chunk, layout.BETA, C).to(tl.float32) * k_fold)[:, None]
    decay = decay_between(g[:, None], g[None, :], writer <= reader)

    PT = value_scores(held, sources, chunk, 2, 0, TILES) * decay
    PT *= scale * _fold(chunk, layout.Q_NORM, TILES)[None, :]
    terms = PT * dot(k, tl.trans(q))
    PT = narrow(PT * write, dtype)
    WT = value_scores(held, sources, chunk, 2, 1, TILES)
    tl.store(sums + gates_bwd.ALONG_ERROR * C, diagonal(WT))
    WT = tl.where(writer == reader, 0.0, WT * decay)
    WT *= -k_fold[None, :]
    terms += WT * dot(k, tl.trans(k))
    WT *= write
    tl.store(sums + gates_bwd.OWN * C, diagonal(terms))
    terms = tl.where(writer == reader, 0.0, terms)
    tl.store(sums + gates_bwd.WITHIN * C, tl.sum(terms, 1))
    tl.store(sums + gates_bwd.READ_WITHIN * C, tl.sum(terms * write, 0))

    identity = narrow(tl.where(writer == reader, 1.0, 0.0), dtype)
    P = narrow(dot(identity, tl.trans(PT)), dtype)
    return P, PT, narrow(dot(identity, tl.trans(narrow(WT, dtype)), WT), dtype)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=[*layout.CHUNK_SIZES, "members"])
def delta_chunk_bwd(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    members: tl.tensor,  # the value heads that one program takes, which share q and k
    qs: Tokens, ks: Tokens, dos: Tokens, es: Tokens, dvs: Tokens, gates: tl.tensor,
    states: tl.tensor, d_states: tl.tensor,
    dqs: Tokens, dks: Tokens,  # one head for each program's members
    partials: tl.tensor,  # [slots, PARTIALS, C] to fill
    scale: tl.float32, TILES: tl.constexpr,
) -> None:
    # fmt: on
    C: tl.constexpr = TILES.C
    K: tl.constexpr = TILES.K
    BLOCK_K: tl.constexpr = TILES.BLOCK_K
    WHOLE_K: tl.constexpr = TILES.state_columns
    number, team = tl.program_id(0) // (H // members), tl.program_id(0) % (H // members)
    sequence, t = find_chunk(plan, T, N, number, C)
    if t >= sequence.length:
        return
    b, first, count = sequence.b, sequence.start + t, sequence.length - t
    sources, c = (dos, dvs, es), tl.arange(0, C)
    for member in tl.range(members, disable_licm=True):
        h = team * members + tl.cast(member, tl.int32)
        # The compiler doesn't know that this is 0. So it can't hoist what would then spill.
        zero = h // H
        chunk = Chunk(b, h, first, count + zero, h.to(tl.int64) * chunks + number, gates)
        held = None
        if TILES.V <= TILES.BLOCK_V:
            held = load_values(None, sources, chunk, 0, TILES)
        whole_q = _keys(qs, chunk, h // group, 0, layout.Q_NORM, TILES, WHOLE_K)
        whole_k = _keys(ks, chunk, h // group, 0, layout.K_NORM, TILES, WHOLE_K)
        sums = partials + chunk.slot * (gates_bwd.PARTIALS * C) + c
        P, PT, W = _within_chunk(held, sources, whole_q, whole_k, chunk, zero, sums, scale, TILES)

        by_q = gate_of(chunk, layout.READ, C).to(tl.float32)
        by_k = gate_of(chunk, layout.ERASE, C).to(tl.float32)
        write = gate_of(chunk, layout.WRITE, C).to(tl.float32)
        read, beyond, spanning = tl.zeros([C], tl.float32), tl.zeros([C], tl.float32), 0.0
        for key in tl.range(0, K, BLOCK_K, num_stages=1, disable_licm=True):
            q = _keys(qs, chunk, h // group, key, layout.Q_NORM, TILES, BLOCK_K)
            k = _keys(ks, chunk, h // group, key, layout.K_NORM, TILES, BLOCK_K)
            dq = tl.zeros([C, BLOCK_K], tl.float32)
            erased, dk = dq, dq
            for column in tl.range(0, TILES.V, TILES.BLOCK_V, num_stages=1):
                do, dv, e = load_values(held, sources, chunk, column, TILES)
                S = state_block(states, chunk, column, key, TILES)
                G = state_block(d_states, chunk, column, key, TILES)
                spanning += tl.sum(S.to(tl.float32) * G.to(tl.float32))
                dq, erased, dk = dot(do, S, dq), dot(dv, S, erased), dot(e, G, dk)
            beyond += tl.sum(dk * k.to(tl.float32), 1)
            read += by_k * tl.sum(erased * k.to(tl.float32), 1)
            read += by_q * tl.sum(dq * q.to(tl.float32), 1)
            dk = dk * _after(write, beyond)[:, None] + erased * _after(by_k, read)[:, None]
            dq = narrow(dot(P, k, dq * _after(by_q, read)[:, None]), q.dtype)
            dk = narrow(dot(W, k, dot(PT, q, dk)), q.dtype)
            add_to(tile_at(dqs, chunk, team, key, TILES.K, C, BLOCK_K), dq, member == 0)
            add_to(tile_at(dks, chunk, team, key, TILES.K, C, BLOCK_K), dk, member == 0)

        tl.store(sums + gates_bwd.READ_BEFORE * C, read)
        tl.store(sums + gates_bwd.BEYOND * C, beyond)
        tl.store(sums + gates_bwd.SPANNING * C, spanning, c == 0)
        tl.debug_barrier()  # all of this member's gradients are written

    if TILES.l2norm:
        h = team * members
        chunk = Chunk(b, h, first, count, h.to(tl.int64) * chunks + number, gates)
        through_norm(qs, dqs, chunk, (h // group, team), layout.Q_NORM, TILES)
        through_norm(ks, dks, chunk, (h // group, team), layout.K_NORM, TILES)
