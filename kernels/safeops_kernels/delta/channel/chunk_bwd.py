"""The gradients of q, k and both gates, for all chunks at once, with a decay for each channel.

It goes back through each product of `wy`: the lead, the tail, and every level. A token's factor
scales all of its *terms*, which are its q and k times their gradients from that product. The
log decay's gradient is the sum of the terms whose spans hold it. Only where levels are merged
do any cancel, and there both sides of a pair are made from the same rounded numbers.

A write's terms are first found without its beta, and so add up to beta's gradient. As in
`delta.gates_bwd`, that is taken from e · dv instead, unless beta is small.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels.common.gate import to_log2
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import diagonal, dot, narrow, settled, times
from safeops_kernels.common.tile_io import Tokens, stride_names
from safeops_kernels.delta import layout
from safeops_kernels.delta.channel import levels, masks
from safeops_kernels.delta.chunk_io import (
    Chunk,
    find_own_chunk,
    gate_of,
    load_chunk,
    load_values,
    state_block,
    store_chunk,
    through_norm,
    value_scores,
)
from safeops_kernels.delta.gates_bwd import SMALL_BETA

DO, DV, E = map(tl.constexpr, range(3))  # among the tiles of `load_values`
# Rows of a chunk's gates that are free by now, for each token's gradient of its score with itself,
# and for e · dv.
OWN, ALONG_ERROR = layout.LOG_LEAD, layout.UNIT


class Gradients(NamedTuple):
    """Running sums, for one block of channels."""

    q: Any
    k: Any
    g: Any
    beta: Any


@triton.jit
def _gate(chunk: Chunk, GATE: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    return gate_of(chunk, GATE, C).to(tl.float32)


# fmt: off
@triton.jit
def _score_gradients(
    held: tl.tuple, sources: tl.tuple, chunk: Chunk, ERASES: tl.constexpr, TILES: tl.constexpr
) -> tl.tuple:
    # fmt: on
    """The gradient of `wy`'s scores without the writers' beta, and its transpose, to the bit.

    Their diagonals go in the gates' rows OWN and ALONG_ERROR, to be loaded in any layout.
    """
    C: tl.constexpr = TILES.C
    dtype: tl.constexpr = sources[DO].data.dtype.element_ty
    c, read, k_norm = tl.arange(0, C), _gate(chunk, layout.READ, C), _gate(chunk, layout.K_NORM, C)
    earlier, erasing = c[None, :] < c[:, None], -k_norm[:, None] * k_norm[None, :]
    P = value_scores(held, sources, chunk, DO, E, TILES) * (read[:, None] * k_norm[None, :])
    at = layout.gate_at(chunk.gates, chunk.slot, 0, C) + c
    tl.store(at + OWN * C, diagonal(P))
    if ERASES:
        WT = value_scores(held, sources, chunk, E, DV, TILES)
        tl.store(at + ALONG_ERROR * C, diagonal(WT))
        dX = settled(narrow(tl.where(earlier, P, WT * erasing), dtype))
        P = value_scores(held, sources, chunk, DV, E, TILES) * erasing
    PT = value_scores(held, sources, chunk, E, DO, TILES) * (k_norm[:, None] * read[None, :])
    dXT = settled(narrow(tl.where(earlier, P, PT), dtype))
    if not ERASES:  # Both operands were the same, so one matrix holds both triangles.
        dX = dXT
    tl.debug_barrier()
    return dX, dXT


# fmt: off
@triton.jit
def _across_edges(
    held: tl.tuple, sources: tl.tuple, states: tl.tensor, d_states: tl.tensor, chunk: Chunk,
    key: tl.tensor, q: tl.tensor, k: tl.tensor, g: levels.Gates, total: tl.tensor,
    ERASES: tl.constexpr, TILES: tl.constexpr,
) -> Gradients:
    # fmt: on
    """From what is read of the state before the chunk, and written to the one after it."""
    C: tl.constexpr = TILES.C
    BLOCK_K: tl.constexpr = TILES.BLOCK_K
    dq, passing = tl.zeros([C, BLOCK_K], tl.float32), tl.zeros([BLOCK_K], tl.float32)
    dk, written = dq, dq
    for column in tl.range(0, TILES.V, TILES.BLOCK_V, num_stages=1):
        do, dv, e = load_values(held, sources, chunk, column, TILES)
        S = state_block(states, chunk, column, key, TILES)
        G = state_block(d_states, chunk, column, key, TILES)
        passing += tl.sum(S.to(tl.float32) * G.to(tl.float32), 0)
        dq, written = dot(do, S, dq), dot(e, G, written)
        if ERASES:
            dk = dot(dv, S, dk)

    spans = levels.find_lead(C)
    lead = tl.exp2(levels.sum_over(spans, g))
    dq *= lead * _gate(chunk, layout.READ, C)[:, None]
    terms = dq * q.to(tl.float32)
    if ERASES:
        dk *= lead * _gate(chunk, layout.ERASE, C)[:, None]
        terms += dk * k.to(tl.float32)
    dg = tl.broadcast_to((passing * total)[None, :], dq.shape)
    dg = levels.spread(terms, spans, g, dg)

    spans = levels.find_tail(C)
    written *= tl.exp2(levels.sum_over(spans, g))
    terms, write = written * k.to(tl.float32), _gate(chunk, layout.WRITE, C)[:, None]
    dg = levels.spread(terms * write, spans, g, dg)
    d_beta = tl.sum(terms, 1) * _gate(chunk, layout.K_NORM, C)
    return Gradients(dq, dk + written * write, dg, d_beta)


class Operands(NamedTuple):
    """What the levels of a block of channels share."""

    q: Any
    k: Any
    g: levels.Gates
    betas: Any
    dX: Any
    dXT: Any


@triton.jit
def _add_level(
    found: Gradients, level: levels.Level, x: Operands, ERASES: tl.constexpr
) -> Gradients:
    by_q, decay = level.reads.to(tl.float32)[:, None], tl.exp2(levels.sum_over(level.spans, x.g))
    beta = tl.where(level.reads, 1.0, x.betas)[:, None] if ERASES else 1.0
    mixed = masks.choose_rows(level.reads, x.q, x.k, decay)
    left = times(mixed, decay * beta)
    d_left = dot(masks.keep(x.dX, level.others), times(x.k, decay * beta) if ERASES else left)
    d_left *= decay
    terms, d_beta = d_left * mixed.to(tl.float32), found.beta
    dq, dk = found.q + d_left * by_q, found.k + d_left * (beta - beta * by_q)
    if ERASES:
        d_right = dot(masks.keep(x.dXT, level.others), left) * decay
        terms, dk = terms + d_right * x.k.to(tl.float32), dk + d_right * beta
        d_beta += tl.where(level.reads, 0.0, tl.sum(terms, 1))
    return Gradients(dq, dk, levels.spread(terms * beta, level.spans, x.g, found.g), d_beta)


@triton.jit
def _add_merged(
    found: Gradients, top: levels.Level, x: Operands, ERASES: tl.constexpr
) -> Gradients:
    reading, writing = levels.merged_factors(top, x.g)
    beta = x.betas[:, None] if ERASES else 1.0
    queries, writers = times(x.q, reading), times(x.k, writing * beta)
    d_queries = dot(masks.keep(x.dX, top.earlier), writers)
    dq, terms = found.q + d_queries * reading, d_queries * queries.to(tl.float32)
    dk, d_beta = found.k, found.beta
    if ERASES:
        erasers, d_erasers = times(x.k, reading), dot(masks.keep(x.dXT, top.earlier), writers)
        dk, terms = dk + d_erasers * reading, terms + d_erasers * erasers.to(tl.float32)
    d_writers = dot(masks.keep(x.dXT, top.later), queries)
    if ERASES:
        d_writers = dot(masks.keep(x.dX, top.later), erasers, d_writers)
        d_beta += tl.sum(d_writers * writing * x.k.to(tl.float32), 1)
    dk, terms = dk + d_writers * writing * beta, terms - d_writers * writers.to(tl.float32)
    terms *= tl.where(top.reads, 1.0, -1.0)[:, None]
    return Gradients(dq, dk, levels.spread(terms, top.spans, x.g, found.g, CANCEL=True), d_beta)


# fmt: off
@triton.jit
def _add_within(
    found: Gradients, own: tl.tensor, x: Operands, ERASES: tl.constexpr, LEVELS: tl.constexpr
) -> Gradients:
    # fmt: on
    """From the scores within the chunk."""
    C: tl.constexpr = own.shape[0]
    q, k, weight = x.q.to(tl.float32), x.k.to(tl.float32), (own * x.betas)[:, None]
    d_beta = found.beta + own * tl.sum(q * k, 1)
    found, merged = Gradients(found.q + weight * k, found.k + weight * q, found.g, d_beta), 0
    if x.q.dtype != tl.float32:
        merged = levels.count_merged(x.g, LEVELS)
        if merged > 0:
            found = _add_merged(found, levels.find_level(merged - 1, C), x, ERASES)
    for n in tl.range(merged, LEVELS, num_stages=1):
        found = _add_level(found, levels.find_level(n, C), x, ERASES)
    return found


# fmt: off
@entry_point
@triton.jit(do_not_specialize=layout.CHUNK_SIZES + stride_names(d_beta="bth"))
def channel_chunk_bwd(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    qs: Tokens, ks: Tokens, gs: Tokens, dos: Tokens, es: Tokens, dvs: Tokens, gates: tl.tensor,
    states: tl.tensor, d_states: tl.tensor,
    dqs: Tokens, dks: Tokens,  # with a head for each value head
    dgs: Tokens,  # or None, like d_beta
    d_beta: tl.tensor, d_beta_b: tl.int64, d_beta_t: tl.int64, d_beta_h: tl.int64,
    LEVELS: tl.constexpr, TILES: tl.constexpr,
) -> None:
    # fmt: on
    C: tl.constexpr = TILES.C
    K: tl.constexpr = TILES.K
    BLOCK_K: tl.constexpr = TILES.BLOCK_K
    ERASES: tl.constexpr = d_beta is not None
    chunk = find_own_chunk(plan, T, N, H, chunks, gates, C)
    if chunk.count <= 0:
        return
    sources, h, held, c = (dos, dvs, es), chunk.h, None, tl.arange(0, C)
    if TILES.V <= TILES.BLOCK_V:
        held = load_values(None, sources, chunk, 0, TILES)
    dX, dXT = _score_gradients(held, sources, chunk, ERASES, TILES)
    by_terms = tl.zeros([C], tl.float32)
    for key in tl.range(0, K, BLOCK_K, num_stages=1, disable_licm=True):
        # The compiler doesn't know that this is 0. So it can't hoist what would then spill.
        zero = key // (H * K)
        part = Chunk(chunk.b, h, chunk.first + zero, chunk.count + zero, chunk.slot + zero, gates)
        q = load_chunk(qs, part, h // group, key, K, C, BLOCK_K)
        k = load_chunk(ks, part, h // group, key, K, C, BLOCK_K)
        g = to_log2(load_chunk(gs, part, h, key, K, C, BLOCK_K).to(tl.float32))
        split, total = levels.split_gates(g, dX, q.dtype), tl.exp2(tl.sum(g, 0))
        found = _across_edges(
            held, sources, states, d_states, part, key, q, k, split, total, ERASES, TILES
        )
        operands = Operands(q, k, split, _gate(part, layout.BETA, C), dX, dXT)
        found = _add_within(found, _gate(part, OWN, C), operands, ERASES, LEVELS)
        by_terms += found.beta
        store_chunk(dqs, part, key, found.q, K, C, BLOCK_K)
        store_chunk(dks, part, key, found.k, K, C, BLOCK_K)
        if dgs is not None:
            store_chunk(dgs, part, key, found.g, K, C, BLOCK_K)

    if ERASES:
        betas = _gate(chunk, layout.BETA, C)
        is_small = tl.abs(betas) < SMALL_BETA
        direct = _gate(chunk, ALONG_ERROR, C) / tl.where(is_small, 1.0, betas)
        d_beta += chunk.b * d_beta_b + (chunk.first + c) * d_beta_t + h * d_beta_h
        result = narrow(tl.where(is_small, by_terms, direct), d_beta.dtype.element_ty)
        tl.store(d_beta, result, c < chunk.count)
    if TILES.l2norm:
        tl.debug_barrier()  # all of dq and dk is written
        through_norm(qs, dqs, chunk, (h // group, h), layout.Q_NORM, TILES)
        through_norm(ks, dks, chunk, (h // group, h), layout.K_NORM, TILES)
