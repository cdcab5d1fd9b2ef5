"""The chunked forward pass: a scan over time, with the state held on chip.

    S ← a_t S + k_t v_tᵀ          o_t = scale · Sᵀ q_t

Without decay, a chunk of C tokens is four matrix products. Decay weights each of their terms.

    O = scale · (Q S + tril(Q Kᵀ) V)          S ← S + Kᵀ V

A program owns BLOCK_V columns of one head's S, in registers, through all of its segment. To
normalize, v gets an extra column of ones. A tile has no room for one more column, so the state's
extra column is a second tile, Z.

States and scores are float32, and must be narrowed to the inputs' dtype to be multiplied. In
float16 they leave its range long before the output does, so they are first divided by a unit.
Only loaded tiles are transposed: on Hopper, Triton up to 3.7.0 can miscompile a dot whose operand
is another dot's transposed result.
"""

import triton
import triton.language as tl

from safeops_kernels.common import state_io
from safeops_kernels.common.l2norm import scale_rows, with_norms
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import dot, first_column, narrow, only_if
from safeops_kernels.common.tile_io import Tokens, head_of, load_tile, store_tile, tile_view
from safeops_kernels.common.varlen import SEGMENT_SIZES, find_segment, span_of
from safeops_kernels.linear.decay import (
    Decay,
    decay_from_start,
    decay_to_end,
    load_decay,
    mask_scores,
    update_state,
)


@triton.jit
def _unit(largest: tl.tensor) -> tl.tensor:
    """A power of two, so that it changes no rounding, which brings `largest` under 2¹⁵."""
    bits = tl.maximum(largest * 2.0**-14, 2.0**-50).to(tl.int32, bitcast=True)
    return (bits & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def leading_digits(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The part of a float32 that dtype holds. The rest fits in a second number of that dtype."""
    if dtype == tl.bfloat16:  # there and back, each number would take a slow scalar conversion
        x = (x.to(tl.int32, bitcast=True) + 0x8000 & -0x10000).to(tl.float32, bitcast=True)
    else:
        x = x.to(dtype).to(tl.float32)
    return x


@triton.jit
def read_state(q: tl.tensor, S: tl.tensor, SPLIT: tl.constexpr = False) -> tl.tensor:
    """Q S. With SPLIT, a second product takes in what narrowing S would lose."""
    if q.dtype == tl.float16:
        unit = _unit(tl.max(tl.abs(S)))
        S *= 1 / unit
    if SPLIT and q.dtype != tl.float32:
        high = leading_digits(S, q.dtype)
        o = dot(q, narrow(high, q.dtype))
        o = dot(q, narrow(S - high, q.dtype), o)  # only now, so that the halves share one buffer
    else:
        o = dot(q, narrow(S, q.dtype))
    if q.dtype == tl.float16:
        o *= unit
    return o


@triton.jit
def add_intra_chunk(A: tl.tensor, v: tl.tensor, o: tl.tensor) -> tl.tensor:
    """O + A V."""
    if v.dtype == tl.float16:
        unit = _unit(tl.max(tl.abs(A), 1))[:, None]
        o = dot((A * (1 / unit)).to(tl.float16), v, o * (1 / unit)) * unit
    else:
        o = dot(narrow(A, v.dtype), v, o)
    return o


@triton.jit
def _output(
    q: tl.tensor, S: tl.tensor, A: tl.tensor, v: tl.tensor, decay: Decay | None
) -> tl.tensor:
    return add_intra_chunk(A, v, decay_from_start(read_state(q, S), decay))


@entry_point
@triton.jit(do_not_specialize=[*SEGMENT_SIZES, "group"])
def linear_chunk_fwd(
    plan: tl.tensor,
    T: tl.tensor,
    L: tl.tensor,
    H: tl.tensor,
    qs: Tokens,
    ks: Tokens,
    vs: Tokens,
    os: Tokens,
    initial: tl.tensor,  # may be absent, like the next two
    boundaries: tl.tensor,  # from `state_passing`
    final: tl.tensor,
    sources: tl.tensor,  # see `StateRows`; may be None, like targets
    targets: tl.tensor,
    decays: tl.tensor,  # from `decay.cumsum`, or None
    denominators: tl.tensor,  # [B, H, T] to fill, or None not to normalize
    scale: tl.float32,
    eps: tl.float32,
    group: tl.tensor,  # GQA: value heads for each head of q and k
    SHAPE: tl.constexpr,  # a `StateShape`
    L2NORM: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    # The grid is flat because only its first axis may exceed 65,535. Programs that read the same
    # tokens are neighbours, so that all but one find them in L2.
    blocks: tl.constexpr = (SHAPE.V + BLOCK_V - 1) // BLOCK_V
    SIZE: tl.constexpr = SHAPE.K * SHAPE.columns
    segment = find_segment(plan, T, L, H, tl.program_id(0) // blocks)
    b, h, column = segment.b, segment.h, tl.program_id(0) % blocks * BLOCK_V
    c, i, j = tl.arange(0, C), tl.arange(0, BLOCK_K), column + tl.arange(0, BLOCK_V)
    visible = c[:, None] >= c[None, :]

    for sequence in tl.range(segment.first, segment.last + 1, disable_licm=True):
        span = span_of(segment, sequence)
        q_view = tile_view(head_of(qs, b, h // group, SHAPE.K), span, C, BLOCK_K, TMA)
        k_view = tile_view(head_of(ks, b, h // group, SHAPE.K), span, C, BLOCK_K, TMA)
        v_view = tile_view(head_of(vs, b, h, SHAPE.V), span, C, BLOCK_V, TMA)
        o_view = tile_view(head_of(os, b, h, SHAPE.V), span, C, BLOCK_V, TMA)
        own = state_io.redirect(initial, sources, span.sequence, H.to(tl.int64) * SIZE)
        state = state_io.state_at_edge(own, boundaries, segment, span, False, SIZE)
        S = state_io.load_state(state, i, j, SHAPE, False)
        if denominators is not None:
            Z = first_column(state_io.load_key_sum(state, i, SHAPE))
            ones = first_column(tl.full([C], 1, tl.float32))
            ones = narrow(ones, vs.data.dtype.element_ty)

        # If the loop could be skipped, ptxas would wait for each matrix instruction in turn.
        if span.length > 0:
            for n in tl.range(tl.cdiv(span.length, C), num_stages=STAGES):
                t = tl.cast(n, tl.int32) * C
                q, k = load_tile(q_view, t, 0), load_tile(k_view, t, 0)
                v = load_tile(v_view, t, column)
                decay = None
                if decays is not None:
                    decay = load_decay(decays, span, t, False, C)
                factor = tl.full([C], scale, tl.float32)
                if L2NORM:
                    # A key's norm can go on its value, and a query's on its output.
                    k, k_norms = with_norms(k)
                    v = scale_rows(v, k_norms)
                    if denominators is not None:
                        ones = narrow(first_column(k_norms), v.dtype)
                    q, q_norms = with_norms(q)
                    factor *= q_norms
                written = decay_to_end(v, decay)  # early, so that v doesn't sit in registers

                A = mask_scores(dot(q, tl.trans(k)), decay, visible)
                if denominators is not None:
                    live = t + c < span.length
                    denominator = factor * tl.sum(_output(q, Z, A, ones, decay), 1) + eps
                    at = denominators + span.offset + t + c
                    tl.store(at, denominator, only_if(column == 0, live))
                    factor /= tl.where(live, denominator, 1.0)
                o = _output(q, S, A, v, decay) * factor[:, None]
                store_tile(o_view, t, column, narrow(o, v.dtype))
                if denominators is not None:
                    Z = update_state(Z, tl.trans(k), decay_to_end(ones, decay), decay)
                S = update_state(S, tl.trans(k), written, decay)

        if span.closes:
            own = state_io.redirect(final, targets, span.sequence, H.to(tl.int64) * SIZE)
            state = state_io.state_of(own, segment, span.sequence, SIZE)
            state_io.store_state(state, i, j, SHAPE, False, S)
            if denominators is not None and column == 0:
                state_io.store_key_sum(state, i, SHAPE, tl.sum(Z, 1))
