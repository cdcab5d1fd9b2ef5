"""`channel_chunk_bwd` for Hopper, in Gluon. `chunk_bwd` and `levels` have the formulas.

Tiles are held transposed, with a row for each channel. Every product within the chunk then takes
its left operand from registers, and its right one is a [C, C] matrix that all warps build together.

Each multiprocessor runs one program, which takes many chunks in turn. It copies a chunk's dO, dV,
E, S and G while it finishes and stores the gradients of the one before.

Registers don't suffice to spread each level's terms over its spans. They are added up instead, a
reader's less a writer's, and each gate gets the sum over the tokens from it on.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from safeops_kernels.common.gate import FORGETS_ALL, to_log2
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import LOG2_E, settled
from safeops_kernels.common.tile_io import Tokens, head_of, stride_names
from safeops_kernels.delta import layout
from safeops_kernels.delta.channel.levels import MOST_MERGED
from safeops_kernels.delta.chunk_io import prefetch
from safeops_kernels.delta.gates_bwd import SMALL_BETA
from safeops_kernels.delta.hopper import shared
from safeops_kernels.delta.hopper.shared import C, Sizes, by_column, by_row

WARPS, WIDTH = 8, gl.constexpr(128)  # of a head of q and k, padded
_LEVELS = gl.constexpr(6)
_TILE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [WARPS, 1], [16, 64, 16]))
_SCORES = gl.constexpr(shared.product_layout(64, 2))
_ROWS = gl.constexpr(shared.row_layout(128, WARPS))
_VECTOR = gl.constexpr(gl.BlockedLayout([1], [32], [WARPS], [0]))


class Stage(NamedTuple):
    """Shared memory."""

    do: Any
    dv: Any  # only with beta
    e: Any
    S: Any
    G: Any
    gates: Any  # two turns' worth, because they are read to the end
    q: Any
    k: Any
    high: Any  # The log decay is high + low. At the end, dq and dk pass through these two.
    low: Any
    leads: Any  # the spans of the lead, of the tail, and of a level
    tails: Any
    spans: Any
    P: Any  # a level's part of the gradient of the scores with q, and W of those with k
    W: Any


class Sums(NamedTuple):
    dq: Any
    dk: Any
    terms: Any
    writes: Any  # each token's terms without its beta. They are found only if some beta is small


# fmt: off
@gluon.jit
def _start_loading(
    stage: Stage, sizes: Sizes, task: gl.tensor, sources: gl.tuple, ERASES: gl.constexpr,
    TILES: gl.constexpr,
) -> None:
    # fmt: on
    """All of a task but q, k and the log decay, which L2 fetches meanwhile."""
    qs, ks, gs, dos, dvs, es, gates, states, d_states = sources
    number, h, at = shared.find_task(sizes, task)
    slot = h.to(gl.int64) * sizes.chunks + number
    state, turn = slot * (TILES.state_rows * WIDTH), task // gl.num_programs(0)
    shared.load_tokens(stage.do, dos, at, h, TILES.V)
    if ERASES:
        shared.load_tokens(stage.dv, dvs, at, h, TILES.V)
    shared.load_tokens(stage.e, es, at, h, TILES.V)
    shared.load_matrix(stage.S, states + state, WIDTH, TILES.state_rows, WIDTH)
    shared.load_matrix(stage.G, d_states + state, WIDTH, TILES.state_rows, WIDTH)
    shared.load_vector(stage.gates.index(turn & 1), layout.gate_at(gates, slot, 0, C))
    if at[2] > 0:
        line = gl.arange(0, 4 * C, _VECTOR)
        t = (at[1] + gl.minimum(line // 4, at[2] - 1)).to(gl.int64)
        d = gl.minimum(line % 4 * 32, TILES.K - 1)
        prefetch(head_of(qs, at[0], h // sizes.group, TILES.K)[0] + t * qs.time_stride + d)
        prefetch(head_of(ks, at[0], h // sizes.group, TILES.K)[0] + t * ks.time_stride + d)
        prefetch(head_of(gs, at[0], h, TILES.K)[0] + t * gs.time_stride + d)


# fmt: off
@gluon.jit
def _pointers(
    xs: Tokens, at: gl.tuple, h: gl.tensor, K: gl.constexpr, TRANSPOSED: gl.constexpr = False
) -> gl.tuple:
    # fmt: on
    """To the chunk's tokens, and their mask."""
    if TRANSPOSED:
        t = gl.arange(0, C, gl.SliceLayout(0, _TILE))[None, :]
        d = gl.arange(0, WIDTH, gl.SliceLayout(1, _TILE))[:, None]
    else:
        t = gl.arange(0, C, gl.SliceLayout(1, _ROWS))[:, None]
        d = gl.arange(0, WIDTH, gl.SliceLayout(0, _ROWS))[None, :]
    start, stride, width = head_of(xs, at[0], h, K)
    BAND: gl.constexpr = 8 if TRANSPOSED else 16  # as in `shared.load_matrix`
    start = start + at[1] * stride + (t % BAND * xs.time_stride + d)
    return start + t // BAND * (BAND * xs.time_stride), (t < at[2]) & (d < width)


@gluon.jit
def _start_product(a: gl.base_value, b: gl.base_value, LAYOUT: gl.constexpr) -> gl.base_value:
    """A Bᵀ."""
    ROWS: gl.constexpr = a.shape[0]
    zeros = gl.zeros([ROWS, C], gl.float32, LAYOUT)
    return hopper.warpgroup_mma(a, b.permute((1, 0)), zeros, use_acc=False, is_async=True)


@gluon.jit
def _times(x: gl.tensor, matrix: gl.base_value, total: gl.tensor = None) -> gl.tensor:
    x = gl.convert_layout(x, gl.DotOperandLayout(0, _TILE, 2), assert_trivial=True)
    if total is None:
        zeros = gl.zeros([WIDTH, C], gl.float32, _TILE)
        total = hopper.warpgroup_mma(x, matrix, zeros, use_acc=False)
    else:
        total = hopper.warpgroup_mma(x, matrix, total)
    return total


@gluon.jit
def _sum_over(spans: gl.base_value, stage: Stage) -> gl.tensor:
    total = _start_product(stage.low.permute((1, 0)), spans, _TILE)
    return hopper.warpgroup_mma(stage.high.permute((1, 0)), spans.permute((1, 0)), total)


@gluon.jit
def _load(tile: gl.base_value) -> gl.tensor:
    return tile.permute((1, 0)).load(_TILE)


@gluon.jit
def _wide(x: gl.tensor) -> gl.tensor:
    """In float32, unpacked anew. The compiler would keep the result in registers for next time."""
    return settled(x).to(gl.float32)


@gluon.jit
def _in_halves(x: gl.tensor) -> gl.tuple:
    high = settled(x.to(gl.bfloat16))
    return high, (x - high).to(gl.bfloat16)


@gluon.jit
def _places() -> gl.tuple:
    row = gl.arange(0, C, gl.SliceLayout(1, _SCORES))[:, None]
    return row, gl.arange(0, C, gl.SliceLayout(0, _SCORES))[None, :]


@gluon.jit
def _diagonal(X: gl.tensor) -> gl.tensor:
    own, _ = shared.diagonal_masks(_SCORES)
    return gl.convert_layout(gl.sum(gl.where(own, X, 0.0), 1), _VECTOR)


@gluon.jit
def _by_token(terms: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(terms, 0), _VECTOR)


# fmt: off
@gluon.jit
def _across_edges(
    read: gl.tensor, erased: gl.tensor, written: gl.tensor, stage: Stage, gates: gl.base_value,
    count: gl.tensor, has_small: gl.tensor, ERASES: gl.constexpr,
) -> gl.tuple:
    # fmt: on
    """The first sums, and what the tail's terms add to every gate of a channel."""
    lead = gl.exp2(_sum_over(stage.leads, stage))
    dq = settled(read * lead * by_column(gates, layout.READ, lead)[None, :])
    terms, dk = dq * _wide(_load(stage.q)), gl.zeros([WIDTH, C], gl.float32, _TILE)
    if ERASES:
        dk = settled(erased * lead * by_column(gates, layout.ERASE, lead)[None, :])
        terms += dk * _wide(_load(stage.k))
    terms = settled(terms)
    shared.barrier()  # Here and below, ptxas would otherwise put a sum off, and spill its terms.

    written *= gl.exp2(_sum_over(stage.tails, stage))
    writes = gl.zeros([C], gl.float32, _VECTOR)
    if ERASES:  # noqa: SIM102 (known when compiling)
        if has_small:
            writes = _by_token(written * _wide(_load(stage.k))) * _gate(gates, layout.K_NORM)
    written *= by_column(gates, layout.WRITE, written)[None, :]
    # No gate follows the last token. Its terms aren't decayed, and could drown the others.
    is_followed = gl.arange(0, C, gl.SliceLayout(0, _TILE)) < gl.minimum(count, C) - 1
    leaving = gl.where(is_followed[None, :], written * _wide(_load(stage.k)), 0.0)
    return Sums(dq, settled(dk + written), settled(terms - leaving), writes), gl.sum(leaving, 1)


@gluon.jit
def _gate(gates: gl.base_value, GATE: gl.constexpr) -> gl.tensor:
    return gates.slice(GATE * C, C).load(_VECTOR)


# fmt: off
@gluon.jit
def _add_level(
    sums: Sums, P: gl.tensor, W: gl.tensor, n: gl.tensor, is_merged: gl.tensor, stage: Stage,
    gates: gl.base_value, has_small: gl.tensor, ERASES: gl.constexpr,
) -> Sums:
    # fmt: on
    """Every level is run as a merged one. A factor that no pair uses is only kept finite."""
    row, column = _places()
    size = 1 << n
    block = row & (-2 * size)
    stop = gl.where(is_merged, row, row & -size)
    pairs = (column - block).to(gl.uint32) < (stop - block).to(gl.uint32)
    spans = gl.where(column <= row, 1.0, 0.0) - gl.where(column < block + size, 1.0, 0.0)
    shared.barrier()  # every product has read these tiles
    stage.spans.store(spans.to(gl.bfloat16))
    stage.P.store(gl.where(pairs, P, 0.0).to(gl.bfloat16))
    if ERASES:
        stage.W.store(gl.where(pairs, W, 0.0).to(gl.bfloat16))
    hopper.fence_async_shared()
    shared.barrier()

    g = _sum_over(stage.spans, stage)
    reading = settled(gl.exp2(gl.minimum(g, MOST_MERGED + 1)).to(gl.bfloat16))
    writing = settled(gl.exp2(gl.minimum(-g, MOST_MERGED + 1)).to(gl.bfloat16))
    writers = _load(stage.k) * writing
    if ERASES:
        writers *= by_column(gates, layout.BETA, g).to(gl.bfloat16)[None, :]
    d_read = _times(writers, stage.P.permute((1, 0)))
    dq, dk, writes = settled(sums.dq + d_read * _wide(reading)), sums.dk, sums.writes
    terms = settled(sums.terms + d_read * _wide(_load(stage.q) * reading))
    if ERASES:
        shared.barrier()
        d_read = _times(writers, stage.W.permute((1, 0)))
        dk = settled(dk + d_read * _wide(reading))
        terms = settled(terms + d_read * _wide(_load(stage.k) * reading))
    shared.barrier()

    d_written = _times(_load(stage.q) * reading, stage.P)
    if ERASES:
        d_written = _times(_load(stage.k) * reading, stage.W, d_written)
        if has_small:
            writes += _by_token(d_written * _wide(_load(stage.k) * writing))
        writing *= by_column(gates, layout.BETA, g).to(gl.bfloat16)[None, :]
    terms = settled(terms - d_written * _wide(writers))
    return Sums(dq, settled(dk + d_written * _wide(writing)), terms, writes)


@gluon.jit
def _through_norm(dx: gl.tensor, x: gl.tensor, norm: gl.tensor) -> gl.tensor:
    """dx has the norm's factor. Take away its part along x."""
    return dx - x * (gl.sum(dx * x, 1) * norm * norm)[:, None]


# fmt: off
@entry_point
@gluon.jit(do_not_specialize=layout.CHUNK_SIZES + stride_names(d_beta="bth"))
def channel_chunk_bwd_hopper(
    plan: gl.tensor, T: gl.tensor, N: gl.tensor, H: gl.tensor, chunks: gl.tensor, group: gl.tensor,
    qs: Tokens, ks: Tokens, gs: Tokens, dos: Tokens, es: Tokens, dvs: Tokens, gates: gl.tensor,
    totals: gl.tensor, states: gl.tensor, d_states: gl.tensor,
    dqs: Tokens, dks: Tokens, dgs: Tokens,
    d_beta: gl.tensor, d_beta_b: gl.int64, d_beta_t: gl.int64, d_beta_h: gl.int64,
    TILES: gl.constexpr,
) -> None:
    # fmt: on
    ERASES: gl.constexpr = d_beta is not None
    K: gl.constexpr = TILES.K
    V: gl.constexpr = TILES.BLOCK_V
    new: gl.constexpr = shared.new_tile
    dtype: gl.constexpr = gl.bfloat16
    stage = Stage(
        new(C, V, dtype), new(C, V, dtype), new(C, V, dtype),
        new(V, WIDTH, dtype), new(V, WIDTH, dtype), shared.new_vectors(2, layout.GATES * C),
        new(C, WIDTH, dtype), new(C, WIDTH, dtype), new(C, WIDTH, dtype), new(C, WIDTH, dtype),
        new(C, C, dtype), new(C, C, dtype), new(C, C, dtype), new(C, C, dtype), new(C, C, dtype),
    )  # fmt: skip
    sizes, programs = Sizes(plan, T, N, H, chunks, group, 1), gl.num_programs(0)
    sources = qs, ks, gs, dos, dvs, es, gates, states, d_states
    _start_loading(stage, sizes, gl.program_id(0), sources, ERASES, TILES)
    _, ordered = shared.diagonal_masks(_SCORES)
    stage.leads.store(gl.where(ordered, 1.0, 0.0).to(dtype))
    stage.tails.store(gl.where(ordered, 0.0, 1.0).to(dtype))

    for task in tl.range(gl.program_id(0), H * chunks, programs, disable_licm=True):
        number, h, at = shared.find_task(sizes, task)
        slot, its = h.to(gl.int64) * chunks + number, stage.gates.index(task // programs & 1)
        shared.barrier()  # the last chunk's q and k have been read
        shared.load_tokens(stage.q, qs, at, h // group, K)
        shared.load_tokens(stage.k, ks, at, h // group, K)
        pointers, inside = _pointers(gs, at, h, K)
        g = to_log2(gl.load(pointers, inside, 0.0).to(gl.float32))
        total = gl.load(totals + slot * (2 * WIDTH) + gl.arange(0, WIDTH, gl.SliceLayout(1, _TILE)))
        merged = layout.gate_at(gates, slot, layout.UNIT, C) + layout.MERGED
        merged = gl.load(merged, at[2] > 0, _LEVELS)
        g_high, g_low = _in_halves(g)
        stage.high.store(g_high)
        stage.low.store(g_low)
        shared.finish_loading()
        hopper.fence_async_shared()
        shared.barrier()

        read = _start_product(stage.S.permute((1, 0)), stage.do, _TILE)
        P, W = _start_product(stage.do, stage.e, _SCORES), None
        if ERASES:
            W = _start_product(stage.dv, stage.e, _SCORES)
        passing = gl.zeros([WIDTH], gl.float32, gl.SliceLayout(1, _TILE))
        for v in gl.static_range(0, V, C):
            passing += gl.sum(_wide(_load(stage.S.slice(v, C))) * _load(stage.G.slice(v, C)), 1)
        passing = settled(passing * total)
        shared.barrier()
        written, erased = _start_product(stage.G.permute((1, 0)), stage.e, _TILE), None
        if ERASES:
            erased = _start_product(stage.S.permute((1, 0)), stage.dv, _TILE)
            W, erased = hopper.warpgroup_mma_wait(0, (W, erased))
        read, P, written = hopper.warpgroup_mma_wait(0, (read, P, written))
        shared.barrier()

        c, betas = gl.arange(0, C, _VECTOR), _gate(its, layout.BETA)
        is_small, has_small = gl.abs(betas) < SMALL_BETA, False
        k_norm = by_column(its, layout.K_NORM, P)[None, :]
        P *= by_row(its, layout.READ, P)[:, None] * k_norm
        own, P = _diagonal(P), settled(P.to(dtype))
        if ERASES:
            has_small, along = gl.max((is_small & (c < at[2])).to(gl.int32), 0) != 0, _diagonal(W)
            W = settled((W * by_row(its, layout.ERASE, P)[:, None] * k_norm).to(dtype))
        sums, leaving = _across_edges(read, erased, written, stage, its, at[2], has_small, ERASES)
        everywhere, lowest = settled(passing + leaving), gl.maximum(merged.to(gl.int32) - 1, 0)
        for n in tl.range(lowest, _LEVELS, disable_licm=True):
            sums = _add_level(sums, P, W, n, n == lowest, stage, its, has_small, ERASES)

        if task + programs < H * chunks:  # No sooner, since a level's fence would wait for it.
            _start_loading(stage, sizes, task + programs, sources, ERASES, TILES)
        if dgs is not None:
            high, low = _in_halves(sums.terms)
            dg = _times(high, stage.leads, _times(low, stage.leads))
            # Terms cancel to 17 bits, which a gate that forgets all would magnify.
            forgets = _load(stage.high) <= FORGETS_ALL * LOG2_E + 1
            targets, kept = _pointers(dgs, at, h, K, True)
            dg = gl.where(forgets, 0.0, dg + everywhere[:, None])
            gl.store(targets, dg.to(dgs.data.dtype.element_ty), kept)
        shared.barrier()
        stage.high.permute((1, 0)).store(sums.dq.to(dtype))
        stage.low.permute((1, 0)).store(sums.dk.to(dtype))
        shared.barrier()

        # From here on, a row is a token. What is left is each one's score with itself.
        q, k = stage.q.load(_ROWS).to(gl.float32), stage.k.load(_ROWS).to(gl.float32)
        weight = gl.convert_layout(own * betas, gl.SliceLayout(1, _ROWS))[:, None]
        dq, dk = stage.high.load(_ROWS) + weight * k, stage.low.load(_ROWS) + weight * q
        if TILES.l2norm:
            dq = _through_norm(dq, q, by_row(its, layout.Q_NORM, q))
            dk = _through_norm(dk, k, by_row(its, layout.K_NORM, k))
        pointers, inside = _pointers(dqs, at, h, K)
        gl.store(pointers, dq.to(dtype), inside)
        pointers, inside = _pointers(dks, at, h, K)
        gl.store(pointers, dk.to(dtype), inside)
        if ERASES:
            result = along / betas
            if has_small:
                by_terms = sums.writes + own * gl.convert_layout(gl.sum(q * k, 1), _VECTOR)
                result = gl.where(is_small, by_terms, result)
            target = d_beta + at[0] * d_beta_b + (at[1] + c) * d_beta_t + h * d_beta_h
            gl.store(target, result.to(d_beta.dtype.element_ty), c < at[2])
