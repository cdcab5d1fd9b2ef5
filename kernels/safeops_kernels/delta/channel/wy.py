"""The UT transform of `delta.wy` with a decay for each channel, and the decayed q and k.

One product for each level finds both kinds of score. Its left operand has q for the tokens that
read and k for the others, and its right operand k for all. So the scores with q come out below the
diagonal, and those between keys above it, transposed.

A second pass over the channels stores the decayed tiles, each rounded once. The writers are first
multiplied by Mᵀ: where keys repeat, their writes cancel, but their roundings would not.
"""

import triton
import triton.language as tl

from safeops_kernels.common.gate import split_decay, to_log2
from safeops_kernels.common.l2norm import inverse_norm_of
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import LOG2_E, dot, narrow, settled, times
from safeops_kernels.common.tile_io import Tokens, stride_names
from safeops_kernels.delta import layout
from safeops_kernels.delta.channel import levels, masks
from safeops_kernels.delta.chunk_io import find_own_chunk, load_chunk, prefetch_chunk, store_chunk
from safeops_kernels.delta.inverse import invert, refine
from safeops_kernels.delta.layout import gate_at, matrix_at
from safeops_kernels.delta.wy import UNDAMPED


@triton.jit
def _store_total(
    at: tl.tensor, log_total: tl.tensor, WHOLE_K: tl.constexpr, dtype: tl.constexpr
) -> None:
    """A 16-bit scan reads only the first row."""
    if dtype == tl.float32:
        kept, lost = split_decay(log_total / LOG2_E)
        tl.store(at, kept)
        tl.store(at + WHOLE_K, lost)
    else:
        tl.store(at, tl.exp2(log_total))


# fmt: off
@triton.jit
def _add_scores(
    X: tl.tensor, q: tl.tensor, k: tl.tensor, g: levels.Gates, ERASES: tl.constexpr,
    LEVELS: tl.constexpr,
) -> tl.tuple:
    # fmt: on
    """Those of a block of channels, but for each token's with itself; and the levels merged."""
    C: tl.constexpr = X.shape[0]
    merged = 0
    if q.dtype != tl.float32:
        merged = levels.count_merged(g, LEVELS)
        if merged > 0:
            top = levels.find_level(merged - 1, C)
            reading, writing = levels.merged_factors(top, g)
            writers = times(k, writing)
            X = masks.add_kept(X, dot(times(q, reading), tl.trans(writers)), top.earlier)
            if ERASES:
                X = masks.add_kept(X, dot(writers, tl.trans(times(k, reading))), top.later)
    for n in tl.range(merged, LEVELS, num_stages=1):
        level = levels.find_level(n, C)
        decay = tl.exp2(levels.sum_over(level.spans, g))
        left = times(masks.choose_rows(level.reads, q, k, decay), decay)
        right = times(k, decay) if ERASES else left
        X = masks.add_kept(X, dot(left, tl.trans(right)), level.others)
    return X, merged


@triton.jit
def _solve(A: tl.tensor, LT: tl.tensor, rates: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Mᵀ, the same as an operand, and A M."""
    fine: tl.constexpr = tl.float32 if dtype == tl.float32 else tl.float16
    largest = tl.maximum(tl.max(tl.abs(A), 1), 2.0**-100)
    A = (A * (1 / largest)[:, None]).to(fine)
    MT = invert(LT, fine)
    if dtype != tl.float32:  # noqa: SIM102 (known when compiling)
        if tl.max(((rates > UNDAMPED) | (rates < 0)).to(tl.int32)) != 0:
            MT = refine(LT, MT.to(fine))
    return MT, settled(MT.to(fine)), dot(A, tl.trans(MT.to(fine))) * largest[:, None]


# fmt: off
@entry_point
@triton.jit(do_not_specialize=layout.CHUNK_SIZES + stride_names(beta="bth"))
def channel_wy_fwd(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    qs: Tokens, ks: Tokens, gs: Tokens,
    beta: tl.tensor, beta_b: tl.int64, beta_t: tl.int64, beta_h: tl.int64,  # or None
    gates: tl.tensor, matrices: tl.tensor,  # to fill, like the fields of `Decayed` below
    readers: Tokens, writers: Tokens, erasers: Tokens, totals: tl.tensor,
    scale: tl.float32, L2NORM: tl.constexpr, K: tl.constexpr, C: tl.constexpr,
    LEVELS: tl.constexpr, BLOCK_K: tl.constexpr, WHOLE_K: tl.constexpr,
    FOR_BACKWARD: tl.constexpr,  # also store M and the gates
) -> None:
    # fmt: on
    dtype: tl.constexpr = matrices.dtype.element_ty
    chunk = find_own_chunk(plan, T, N, H, chunks, gates, C)
    if chunk.count <= 0:
        return
    h, slot, c = chunk.h, chunk.slot, tl.arange(0, C)
    prefetch_chunk(qs, chunk, h // group, K, C, WHOLE_K)
    prefetch_chunk(ks, chunk, h // group, K, C, WHOLE_K)
    prefetch_chunk(gs, chunk, h, K, C, WHOLE_K)
    betas = tl.full([C], 1, tl.float32)
    if beta is not None:
        at = beta + chunk.b * beta_b + (chunk.first + c) * beta_t + h * beta_h
        betas = tl.load(at, c < chunk.count, 0.0).to(tl.float32)
    totals += slot * (2 * WHOLE_K)
    if K <= WHOLE_K - BLOCK_K:  # The loop won't reach the scans' last columns.
        tl.store(totals + tl.arange(0, 2 * WHOLE_K), 0.0)
        tl.debug_barrier()

    X, own = tl.zeros([C, C], tl.float32), tl.zeros([C], tl.float32)
    q_squares, k_squares, least_merged = own, own, LEVELS
    for key in tl.range(0, K, BLOCK_K, num_stages=1, disable_licm=True):
        q = load_chunk(qs, chunk, h // group, key, K, C, BLOCK_K)
        k = load_chunk(ks, chunk, h // group, key, K, C, BLOCK_K)
        g = to_log2(load_chunk(gs, chunk, h, key, K, C, BLOCK_K).to(tl.float32))
        own += tl.sum(q.to(tl.float32) * k.to(tl.float32), 1)
        q_squares += tl.sum(q.to(tl.float32) * q.to(tl.float32), 1)
        k_squares += tl.sum(k.to(tl.float32) * k.to(tl.float32), 1)
        rough = levels.roughly(levels.split_gates(g, X, dtype))
        X, merged = _add_scores(X, q, k, rough, beta is not None, LEVELS)
        least_merged = tl.minimum(least_merged, merged)

    q_norm, k_norm = tl.full([C], 1, tl.float32), tl.full([C], 1, tl.float32)
    if L2NORM:
        q_norm, k_norm = inverse_norm_of(q_squares), inverse_norm_of(k_squares)
    read, write, unit = scale * q_norm, betas * k_norm, 1.0
    earlier = c[None, :] < c[:, None]
    A = tl.where(earlier, X, tl.where(c[None, :] == c[:, None], own[:, None], 0.0)) * write[None, :]
    if beta is not None:
        LT = tl.where(earlier, 0.0, X) * write[:, None] * k_norm[None, :]
        rates = write * k_norm * k_squares
        MT, fine, A = _solve(A, LT, rates, dtype)
        if FOR_BACKWARD:
            tl.store(matrix_at(matrices, 2 * slot, C, C), tl.trans(narrow(MT, dtype)))
        # In this unit, the largest write is near the top of float16's range.
        unit = tl.maximum(tl.max(tl.abs(write) * tl.sqrt(k_squares)), 2.0**-100) * 2.0**-15
    tl.store(matrix_at(matrices, 2 * slot + 1, C, C), narrow(A * read[:, None], dtype))
    at = gate_at(gates, slot, 0, C)
    if FOR_BACKWARD:
        tl.store(at + layout.UNIT * C + layout.MERGED, least_merged)
        tl.store(at + layout.BETA * C + c, betas)
        tl.store(at + layout.Q_NORM * C + c, q_norm)
        tl.store(at + layout.K_NORM * C + c, k_norm)
        tl.store(at + layout.READ * C + c, read)
        tl.store(at + layout.ERASE * C + c, -k_norm)
        tl.store(at + layout.WRITE * C + c, write)

    write, slowest = (write / unit)[:, None], tl.full([BLOCK_K], float("-inf"), tl.float32)
    for key in tl.range(0, K, BLOCK_K, num_stages=1, disable_licm=True):
        q = load_chunk(qs, chunk, h // group, key, K, C, BLOCK_K).to(tl.float32)
        k = load_chunk(ks, chunk, h // group, key, K, C, BLOCK_K).to(tl.float32)
        g = to_log2(load_chunk(gs, chunk, h, key, K, C, BLOCK_K).to(tl.float32))
        d, log_total = key + tl.arange(0, BLOCK_K), tl.sum(g, 0)
        slowest = tl.where(d < K, tl.maximum(slowest, log_total), slowest)
        split = levels.split_gates(g, A, dtype)
        writes = tl.exp2(levels.sum_over(levels.find_tail(C), levels.roughly(split))) * k * write
        if beta is not None:
            writes = dot(fine, writes.to(fine.dtype)) * unit
        lead = tl.exp2(levels.sum_over(levels.find_lead(C), split))
        # The stores come last, because each product's fence waits for all before it.
        store_chunk(writers, chunk, key, writes, K, C, BLOCK_K)
        store_chunk(readers, chunk, key, lead * q * read[:, None], K, C, BLOCK_K)
        if beta is not None:
            store_chunk(erasers, chunk, key, lead * k * -k_norm[:, None], K, C, BLOCK_K)
        _store_total(totals + d, log_total, WHOLE_K, dtype)
    # With beta, the state can move to whichever channel decays least at the time. So the channels'
    # totals bound nothing, and state passing is told that no chunk forgets.
    tl.store(at + layout.UNIT * C + layout.LOG_GAIN, tl.max(slowest) if beta is None else 0.0)
