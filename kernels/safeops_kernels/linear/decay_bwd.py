"""The gradient of log_decay, with no state stored for each chunk.

For each token, it is F_t = ⟨S_{t−1}, G_{t−1}⟩, but no scan holds both states. They do give the
steps, F_{t+1} − F_t = k_t · dk_t − q_t · dq_t. Summing steps sums their rounding errors too, so
every INTERVAL tokens both scans store their state, as a checkpoint that gives F afresh. Tokens up
to the next checkpoint share a step's error, and a parameter behind the gate sums it over them all.
So the scans and state passing round every term alike: bfloat16's steps are good to about 2⁻¹⁷.

For each head, the sum of F over all tokens would add up an error that neighbours share. So it
comes from a scan of its own, which carries the state's derivative D = ∂S/∂log_decay beside S.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.common import hardware, tile_io
from safeops_kernels.common.gate import FORGETS_ALL
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import dot, given
from safeops_kernels.common.state_io import load_state, state_at_edge
from safeops_kernels.common.tile_io import Tokens, head_of, load_tile, stride_names, tile_view
from safeops_kernels.common.varlen import SEGMENT_SIZES, Segment, Span, find_segment, span_of
from safeops_kernels.linear import configs
from safeops_kernels.linear.chunk_bwd import Backward, States, checkpoint_at
from safeops_kernels.linear.chunk_fwd import read_state
from safeops_kernels.linear.decay import Decay, decay_to_end, load_decay, mask_scores, update_state


@triton.jit
def _exact_gradient(
    states: States,
    d_states: States,
    segment: Segment,
    span: Span,
    t: tl.tensor,
    INTERVAL: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:
    """F where both states are stored: at a span's start, at its end, or at a checkpoint."""
    if t == 0:
        S = state_at_edge(states.entering, states.boundaries, segment, span, False, SIZE)
        G = state_at_edge(d_states.leaving, d_states.boundaries, segment, span, False, SIZE)
    elif t == span.length:
        S = state_at_edge(states.leaving, states.boundaries, segment, span, True, SIZE)
        G = state_at_edge(d_states.entering, d_states.boundaries, segment, span, True, SIZE)
    else:
        S = checkpoint_at(states, segment, span.start + t, INTERVAL, SIZE)
        G = checkpoint_at(d_states, segment, span.start + t, INTERVAL, SIZE)
    F = 0.0
    if given(S) & given(G):
        d = tl.arange(0, 8192)
        products = tl.zeros([8192], tl.float32)
        for start in range(0, SIZE, 8192):
            inside = start + d < SIZE
            products += tl.load(S + start + d, inside, 0.0) * tl.load(G + start + d, inside, 0.0)
        F = tl.sum(products)
    return F


# fmt: off
@entry_point
@triton.jit(do_not_specialize=[*SEGMENT_SIZES, *stride_names(g="bth", dg="bth"), "dots_stride"])
def linear_decay_bwd_per_token(
    plan: tl.tensor, T: tl.tensor, L: tl.tensor, H: tl.tensor,
    g: tl.tensor, g_b: tl.int64, g_t: tl.int64, g_h: tl.int64,  # log_decay
    dg: tl.tensor, dg_b: tl.int64, dg_t: tl.int64, dg_h: tl.int64,
    dots: tl.tensor, dots_stride: tl.int64, states: States, d_states: States, scale: tl.float32,
    BLOCKS: tl.constexpr, INTERVAL: tl.constexpr, SIZE: tl.constexpr,
) -> None:
    # fmt: on
    segment = find_segment(plan, T, L, H, tl.program_id(0))
    b, h, c = segment.b.to(tl.int64), segment.h.to(tl.int64), tl.arange(0, INTERVAL)
    g += b * g_b + h * g_h
    dg += b * dg_b + h * dg_h
    for sequence in tl.range(segment.first, segment.last + 1, disable_licm=True):
        span, zero = span_of(segment, sequence), tl.zeros([], tl.int32)
        before = _exact_gradient(states, d_states, segment, span, zero, INTERVAL, SIZE)
        for start in range(0, span.length, INTERVAL):
            count = tl.minimum(INTERVAL, span.length - start)
            t = (span.start + start + c).to(tl.int64)
            log_decay = tl.load(g + t * g_t, c < count, 0.0).to(tl.float32)
            steps, variances = tl.zeros([INTERVAL], tl.float64), tl.zeros([INTERVAL], tl.float64)
            for part in tl.static_range(2 * BLOCKS):
                at = dots + part * dots_stride.to(tl.int64) + span.offset + start + c
                term = tl.load(at, c < count, 0.0).to(tl.float64)
                steps += term * (2 * (part % 2) - 1)
                variances += term * term
            after = _exact_gradient(states, d_states, segment, span, start + count, INTERVAL, SIZE)
            # What the steps miss of the next exact F is their error. Each gives back its share.
            variance = tl.sum(variances)
            missed = after - tl.sum(steps) - before
            steps += missed * variances / tl.where(variance > 0, variance, 1)
            F = (before + (tl.cumsum(steps) - steps)).to(tl.float32)
            F = tl.where(log_decay <= FORGETS_ALL, 0.0, F * scale)
            tl.store(dg + t * dg_t, F, c < count)
            before = after


def per_token(backward: Backward, dots: Tensor, gradient: Tensor) -> None:
    """dots is [blocks of columns, (q · dq, k · dk), B, H, T]."""
    inputs, shape = backward.inputs, backward.inputs.state_shape
    linear_decay_bwd_per_token[(backward.segments.tasks,)](
        **backward.segments.arguments,
        **tile_io.strided("bth", g=inputs.log_decay, dg=gradient),
        dots=dots,
        dots_stride=dots.stride(1),
        states=backward.states,
        d_states=backward.d_states,
        scale=inputs.scale,
        BLOCKS=dots.shape[0],
        INTERVAL=backward.interval,
        SIZE=shape.K * shape.columns,
        num_warps=8,
    )


@entry_point
@triton.jit(do_not_specialize=[*SEGMENT_SIZES, "group"])
def linear_decay_bwd_per_head(
    plan: tl.tensor,
    T: tl.tensor,
    L: tl.tensor,
    H: tl.tensor,
    qs: Tokens,
    ks: Tokens,
    vs: Tokens,
    dos: Tokens,
    states: States,
    d_states: States,
    decays: tl.tensor,
    partials: tl.tensor,  # one for each program
    group: tl.tensor,
    SHAPE: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (SHAPE.V + BLOCK_V - 1) // BLOCK_V
    SIZE: tl.constexpr = SHAPE.K * SHAPE.columns
    segment = find_segment(plan, T, L, H, tl.program_id(0) // blocks)
    b, h, column = segment.b, segment.h, tl.program_id(0) % blocks * BLOCK_V
    c, i, j = tl.arange(0, C), tl.arange(0, BLOCK_K), column + tl.arange(0, BLOCK_V)
    distance = c[:, None] - c[None, :]

    # A term that has decayed n times has n times itself as its derivative. D counts in units of
    # C, so that v times a count stays in float16's range.
    total = 0.0
    for sequence in tl.range(segment.first, segment.last + 1, disable_licm=True):
        span = span_of(segment, sequence)
        q_view = tile_view(head_of(qs, b, h // group, SHAPE.K), span, C, BLOCK_K, TMA)
        k_view = tile_view(head_of(ks, b, h // group, SHAPE.K), span, C, BLOCK_K, TMA)
        v_view = tile_view(head_of(vs, b, h, SHAPE.V), span, C, BLOCK_V, TMA)
        do_view = tile_view(head_of(dos, b, h, SHAPE.V), span, C, BLOCK_V, TMA)
        state = state_at_edge(states.entering, states.boundaries, segment, span, False, SIZE)
        S = load_state(state, i, j, SHAPE, False)
        D = tl.zeros_like(S)
        rows = tl.zeros([C], tl.float32)
        for n in tl.range(tl.cdiv(span.length, C), num_stages=STAGES):
            t = tl.cast(n, tl.int32) * C
            q, k = load_tile(q_view, t, 0), load_tile(k_view, t, 0)
            v, do = load_tile(v_view, t, column), load_tile(do_view, t, column)
            decay = load_decay(decays, span, t, False, C)
            count = tl.minimum(C, span.length - t)

            A = mask_scores(dot(q, tl.trans(k)), decay, distance > 0) * distance
            rows += tl.sum(A * dot(do, tl.trans(v)), 1)
            o = read_state(q, D) * C + read_state(q, S) * (c + 1)[:, None]
            rows += tl.sum(o * do.to(tl.float32), 1) * decay.read
            # The last token hasn't decayed yet, so the largest factor here is one token's decay.
            age = count - 1 - c
            aging = tl.where(age > 0, tl.log2(tl.maximum(age, 1) / C), float("-inf"))
            step = decay.total / count
            aged = Decay(decay.g, decay.read, decay.write + aging, decay.total, step)
            D = update_state(D + S * (count / C), tl.trans(k), decay_to_end(v, aged), aged)
            S = update_state(S, tl.trans(k), decay_to_end(v, decay), decay)
        state = state_at_edge(d_states.entering, d_states.boundaries, segment, span, True, SIZE)
        total += tl.sum(rows) + tl.sum(D * load_state(state, i, j, SHAPE, False)) * C
    tl.store(partials + tl.program_id(0), total)


def _with_column(x: Tokens, width: int, column: Tensor | float) -> Tokens:
    """A copy of x's first `width` columns, and one more."""
    wider = tile_io.allocate(x.data, width=width + 1)
    wider.data.zero_()
    wider.data[..., :width] = x.data[..., :width]
    wider.data[..., width] = column
    return wider


def per_head(backward: Backward, gradient: Tensor) -> None:
    inputs, segments, shape = backward.inputs, backward.segments, backward.inputs.state_shape
    if (dd := backward.d_denominators) is not None:  # here the extra column must be a real one
        v = _with_column(backward.tokens.v, shape.V, 1.0)
        do = _with_column(backward.do, shape.V, dd.mT)
        backward = backward._replace(tokens=backward.tokens._replace(v=v), do=do)
        shape = shape._replace(V=shape.columns)
    gpu = hardware.describe(inputs.v.device)
    config = configs.choose(gpu, inputs.v.dtype, shape.K, shape.V).two_states
    sizes = segments.batch * segments.per_row, segments.heads, cdiv(shape.V, config.block_v)
    partials = inputs.v.new_empty(sizes, dtype=torch.float32)
    linear_decay_bwd_per_head[(partials.numel(),)](
        **backward.arguments, **config.arguments, partials=partials, SHAPE=shape
    )
    gradient.copy_(partials.sum((0, 2)) * inputs.scale)
