"""The gradient of log_decay, with no state stored for each chunk.

For each token. Its gradient is F_t = ⟨S_{t−1}, G_{t−1}⟩, but no sweep holds both states. They do
give the steps, F_{t+1} − F_t = k_t · dk_t − q_t · dq_t. Summing steps sums their rounding errors
too, so every SPAN tokens both sweeps leave their state behind, as a *mark* that gives F afresh.
Tokens up to the next mark share a step's error, and a parameter behind the gate sums it over them
all. So the sweeps and `carry` round every term alike: bfloat16's steps are good to about 2⁻¹⁷.

For each head. The sum of F over all tokens would add up an error that neighbours share. So it
comes from a sweep of its own, which carries the state's derivative D = ∂S/∂log_decay beside S.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import LinearInputs
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.primitives import LAUNCH_OPTIONS, dot, given
from safeops_kernels.common.varlen import CUT_SIZES, Cuts, Piece, Segment, locate, piece_of
from safeops_kernels.linear.decay import FORGETS_ALL, Weights, between_tokens, load_weights
from safeops_kernels.linear.products import read_state, weigh, write_chunk
from safeops_kernels.linear.states import load_state, state_at_edge
from safeops_kernels.linear.sweep import Direction, mark_of
from safeops_kernels.linear.tiles import Tiles
from safeops_kernels.linear.tokens import Tokens, head_of, load_chunk, window

_STRIDES = [
    f"{x}_{axis}_stride" for x in ("source", "target") for axis in ("batch", "time", "head")
]


@triton.jit
def _anchor(
    states: Direction,
    d_states: Direction,
    segment: Segment,
    piece: Piece,
    t: tl.tensor,
    SPAN: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """F at a piece's start, at its end, or at one of its marks."""
    if t == 0:
        S = state_at_edge(states.entering, states.carried, segment, piece, False, SIZE)
        G = state_at_edge(d_states.leaving, d_states.carried, segment, piece, False, SIZE)
    elif t == piece.length:
        S = state_at_edge(states.leaving, states.carried, segment, piece, True, SIZE)
        G = state_at_edge(d_states.entering, d_states.carried, segment, piece, True, SIZE)
    else:
        S = mark_of(states.marks, segment, piece.start + t, SPAN, SIZE)
        G = mark_of(d_states.marks, segment, piece.start + t, SPAN, SIZE)
    F = 0.0
    if given(S) & given(G):
        d = tl.arange(0, 8192)
        products = tl.zeros([8192], tl.float32)
        for start in range(0, SIZE, 8192):
            inside = start + d < SIZE
            products += tl.load(S + start + d, inside, 0.0) * tl.load(G + start + d, inside, 0.0)
        F = tl.sum(products)
    return F


@triton.jit(do_not_specialize=[*CUT_SIZES, *_STRIDES, "dots_stride"])
def _for_each_token(
    plan: tl.tensor,
    T: tl.tensor,
    L: tl.tensor,
    H: tl.tensor,
    log_decay: tl.tensor,
    source_batch_stride: tl.int64,
    source_time_stride: tl.int64,
    source_head_stride: tl.int64,
    gradient: tl.tensor,
    target_batch_stride: tl.int64,
    target_time_stride: tl.int64,
    target_head_stride: tl.int64,
    dots: tl.tensor,
    dots_stride: tl.int64,
    states: Direction,
    d_states: Direction,
    scale: tl.float32,
    BLOCKS: tl.constexpr,
    SPAN: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    segment = locate(plan, T, L, H, tl.program_id(0))
    b, h, c = segment.b.to(tl.int64), segment.h.to(tl.int64), tl.arange(0, SPAN)
    log_decay += b * source_batch_stride + h * source_head_stride
    gradient += b * target_batch_stride + h * target_head_stride
    for sequence in tl.range(segment.first, segment.last + 1, disable_licm=True):
        piece = piece_of(segment, sequence)
        before = _anchor(states, d_states, segment, piece, tl.zeros([], tl.int32), SPAN, SIZE)
        for start in range(0, piece.length, SPAN):
            count = tl.minimum(SPAN, piece.length - start)
            t = (piece.start + start + c).to(tl.int64)
            forgets = tl.load(log_decay + t * source_time_stride, c < count, 0.0).to(tl.float32)
            steps, variances = tl.zeros([SPAN], tl.float64), tl.zeros([SPAN], tl.float64)
            for part in tl.static_range(2 * BLOCKS):
                at = dots + part * dots_stride.to(tl.int64) + piece.scalars + start + c
                term = tl.load(at, c < count, 0.0).to(tl.float64)
                steps += term * (2 * (part % 2) - 1)
                variances += term * term
            after = _anchor(states, d_states, segment, piece, start + count, SPAN, SIZE)
            # What the steps miss of the next anchor is their error. Each gives back its share.
            variance = tl.sum(variances)
            steps += (
                (after - tl.sum(steps) - before) * variances / tl.where(variance > 0, variance, 1)
            )
            F = (before + (tl.cumsum(steps) - steps)).to(tl.float32)
            F = tl.where(forgets <= FORGETS_ALL, 0.0, F * scale)
            tl.store(gradient + t * target_time_stride, F, c < count)
            before = after


def for_each_token(
    problem: LinearInputs,
    cuts: Cuts,
    dots: Tensor,
    directions: tuple[Direction, Direction],
    span: int,
    gradient: Tensor | None,
) -> None:
    """dots is [blocks of columns, (q · dq, k · dk), B, H, T]."""
    log_decay, (key_dim, _, columns) = problem.log_decay, problem.state_shape
    assert log_decay is not None
    assert gradient is not None
    _for_each_token[(log_decay.shape[0] * cuts.per_row * cuts.heads,)](
        *cuts,
        log_decay,
        *log_decay.stride(),
        gradient,
        *gradient.stride(),
        dots,
        dots.stride(1),
        *directions,
        problem.scale,
        BLOCKS=dots.shape[0],
        SPAN=span,
        SIZE=key_dim * columns,
        num_warps=8,
        **LAUNCH_OPTIONS,
    )


@triton.jit(do_not_specialize=[*CUT_SIZES, "group"])
def _for_each_head(
    plan: tl.tensor,
    T: tl.tensor,
    L: tl.tensor,
    H: tl.tensor,
    qs: Tokens,
    ks: Tokens,
    vs: Tokens,
    dos: Tokens,
    states: Direction,
    d_states: Direction,
    decays: tl.tensor,
    parts: tl.tensor,  # one for each program
    group: tl.tensor,
    SHAPE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (SHAPE[1] + BLOCK_V - 1) // BLOCK_V
    SIZE: tl.constexpr = SHAPE[0] * SHAPE[2]
    segment = locate(plan, T, L, H, tl.program_id(0) // blocks)
    b, h, column = segment.b, segment.h, tl.program_id(0) % blocks * BLOCK_V
    c, i, j = tl.arange(0, C), tl.arange(0, BLOCK_K), column + tl.arange(0, BLOCK_V)
    distance = c[:, None] - c[None, :]

    # A term that has decayed n times has n times itself as its derivative. D counts in units of
    # C, so that v times a count stays in float16's range.
    total = 0.0
    for sequence in tl.range(segment.first, segment.last + 1, disable_licm=True):
        piece = piece_of(segment, sequence)
        q_window = window(head_of(qs, b, h // group, SHAPE[0]), piece, C, BLOCK_K, TMA)
        k_window = window(head_of(ks, b, h // group, SHAPE[0]), piece, C, BLOCK_K, TMA)
        v_window = window(head_of(vs, b, h, SHAPE[1]), piece, C, BLOCK_V, TMA)
        do_window = window(head_of(dos, b, h, SHAPE[1]), piece, C, BLOCK_V, TMA)
        state = state_at_edge(states.entering, states.carried, segment, piece, False, SIZE)
        S = load_state(state, i, j, SHAPE, False)
        D = tl.zeros_like(S)
        rows = tl.zeros([C], tl.float32)
        for n in tl.range(tl.cdiv(piece.length, C), num_stages=STAGES):
            t = tl.cast(n, tl.int32) * C
            q, k = load_chunk(q_window, t, 0), load_chunk(k_window, t, 0)
            v, do = load_chunk(v_window, t, column), load_chunk(do_window, t, column)
            weights = load_weights(decays, piece, t, False, C)
            count = tl.minimum(C, piece.length - t)

            A = dot(q, tl.trans(k)) * between_tokens(weights, distance > 0) * distance
            rows += tl.sum(A * dot(do, tl.trans(v)), 1)
            o = read_state(q, D) * C + read_state(q, S) * (c + 1)[:, None]
            rows += tl.sum(o * do.to(tl.float32), 1) * weights.read
            # The last token hasn't decayed yet, so the largest weight here is one token's decay.
            age = count - 1 - c
            aging = tl.where(age > 0, tl.log2(tl.maximum(age, 1) / C), float("-inf"))
            step = weights.total / count
            aged = Weights(weights.g, weights.read, weights.write + aging, weights.total, step)
            D = write_chunk(D + S * (count / C), tl.trans(k), weigh(v, aged), aged)
            S = write_chunk(S, tl.trans(k), weigh(v, weights), weights)
        state = state_at_edge(d_states.entering, d_states.carried, segment, piece, True, SIZE)
        total += tl.sum(rows) + tl.sum(D * load_state(state, i, j, SHAPE, False)) * C
    tl.store(parts + tl.program_id(0), total)


def for_each_head(
    problem: LinearInputs,
    cuts: Cuts,
    tokens: tuple[Tokens, Tokens, Tokens, Tokens],
    directions: tuple[Direction, Direction],
    decays: Tensor | None,
    tiles: Tiles,
) -> Tensor:
    """[H]. tokens is (q, k, v, do), with normalize's extra column made a real one."""
    batch, _, key_heads, key_dim = problem.q.shape
    columns = problem.state_shape[2]
    sizes = batch * cuts.per_row, cuts.heads, cdiv(columns, tiles.block_v)
    parts = problem.q.new_empty(sizes, dtype=torch.float32)
    _for_each_head[(parts.numel(),)](
        *cuts,
        *tokens,
        *directions,
        decays,
        parts,
        cuts.heads // key_heads,
        SHAPE=(key_dim, columns, columns),
        **tiles.arguments,
    )
    return parts.sum((0, 2)) * problem.scale
