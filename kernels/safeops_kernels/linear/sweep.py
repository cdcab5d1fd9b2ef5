"""A sweep over time, with the state held on chip: the forward pass, and thrice the backward one.

    S ← a_t S + k_t v_tᵀ          o_t = scale · Sᵀ q_t

Without decay, a chunk of C tokens is four matrix products. Decay weights each of their terms.

    O = scale · (Q S + tril(Q Kᵀ) V)          S ← S + Kᵀ V

A program owns BLOCK_V columns of one head's S, in registers, through all of its segment. With
G_t the gradient of S_t divided by scale, the gradients are sweeps with the operands swapped:

    dq_t = scale · S_t do_t     (q, k, v) := (do, v, k)     holds Sᵀ
    dk_t = scale · G_t v_t      (q, k, v) := (v, do, q)     holds Gᵀ, and runs backward in time
    dv_t = scale · G_tᵀ k_t     (q, k, v) := (k, q, do)     holds G, and runs backward in time

To normalize, v gets an extra column of ones, and do one that holds the denominator's gradient.
A tile has no room for one more, so the state's extra column is a second tile, Z.

Two results are small differences of large sums: dq with normalize, and the decay's gradient. For
them the sweeps of dq and dk read the state in two halves, so that 16-bit inputs lose nothing there.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from safeops_kernels.common.primitives import SMALLEST_DOT, dot, first_column, narrow, only_if
from safeops_kernels.common.varlen import CUT_SIZES, Piece, Segment, locate, piece_of
from safeops_kernels.linear.decay import Weights, between_tokens, load_weights
from safeops_kernels.linear.products import (
    as_weighed,
    read_chunk,
    read_state,
    split,
    weigh,
    write_chunk,
)
from safeops_kernels.linear.states import (
    load_key_sum,
    load_state,
    rehomed,
    state_at_edge,
    state_of,
    store_key_sum,
    store_state,
)
from safeops_kernels.linear.tokens import Tokens, head_of, load_chunk, store_chunk, window

DQ, DK, DV = (tl.constexpr(role) for role in range(3))


class Direction(NamedTuple):
    """The states of one direction in time: S forward, G backward. Any may be absent."""

    entering: tl.tensor  # [N, H, K, V + NORMALIZE], like leaving
    carried: tl.tensor  # one for each cut
    leaving: tl.tensor
    marks: tl.tensor  # one every SPAN tokens, for `decay_gradient`


@triton.jit
def _scores(
    q: tl.tensor, k: tl.tensor, extra: tl.tensor, weights: Weights | None, visible: tl.tensor
) -> tl.tensor:
    A = dot(q, tl.trans(k))
    if extra is not None:
        A += extra
    return tl.where(visible, A, 0.0) if weights is None else A * between_tokens(weights, visible)


@triton.jit
def _output(
    q: tl.tensor, S: tl.tensor, A: tl.tensor, v: tl.tensor, weights: Weights | None
) -> tl.tensor:
    o = read_state(q, S)
    if weights is not None:
        o *= weights.read[:, None]
    return read_chunk(A, v, o)


@triton.jit(do_not_specialize=[*CUT_SIZES, "group"])
def forward(
    plan: tl.tensor,
    T: tl.tensor,
    L: tl.tensor,
    H: tl.tensor,
    qs: Tokens,
    ks: Tokens,
    vs: Tokens,
    os: Tokens,
    initial: tl.tensor,
    carried: tl.tensor,
    final: tl.tensor,
    sources: tl.tensor,  # see `Homes`; may be None, like targets
    targets: tl.tensor,
    decays: tl.tensor,  # from `sum_decays`, or None
    denominators: tl.tensor,  # [B, H, T] to fill, or None not to normalize
    scale: tl.float32,
    eps: tl.float32,
    group: tl.tensor,  # value heads for each head of q and k
    SHAPE: tl.constexpr,  # a state's: (K, V, V + NORMALIZE)
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    # The grid is flat because only its first axis may exceed 65,535. Programs that read the same
    # tokens are neighbours, so that all but one find them in L2.
    blocks: tl.constexpr = (SHAPE[1] + BLOCK_V - 1) // BLOCK_V
    SIZE: tl.constexpr = SHAPE[0] * SHAPE[2]
    segment = locate(plan, T, L, H, tl.program_id(0) // blocks)
    b, h, column = segment.b, segment.h, tl.program_id(0) % blocks * BLOCK_V
    c, i, j = tl.arange(0, C), tl.arange(0, BLOCK_K), column + tl.arange(0, BLOCK_V)
    visible = c[:, None] >= c[None, :]

    for sequence in tl.range(segment.first, segment.last + 1, disable_licm=True):
        piece = piece_of(segment, sequence)
        q_window = window(head_of(qs, b, h // group, SHAPE[0]), piece, C, BLOCK_K, TMA)
        k_window = window(head_of(ks, b, h // group, SHAPE[0]), piece, C, BLOCK_K, TMA)
        v_window = window(head_of(vs, b, h, SHAPE[1]), piece, C, BLOCK_V, TMA)
        o_window = window(head_of(os, b, h, SHAPE[1]), piece, C, BLOCK_V, TMA)
        own = rehomed(initial, sources, piece.sequence, H.to(tl.int64) * SIZE)
        state = state_at_edge(own, carried, segment, piece, False, SIZE)
        S = load_state(state, i, j, SHAPE, False)
        if denominators is not None:
            Z = first_column(load_key_sum(state, i, SHAPE), SMALLEST_DOT)
            ones = first_column(tl.full([C], 1, tl.float32), SMALLEST_DOT)
            ones = narrow(ones, vs.data.dtype.element_ty)

        # If the loop could be skipped, ptxas would wait for each matrix instruction in turn.
        if piece.length > 0:
            for n in tl.range(tl.cdiv(piece.length, C), num_stages=STAGES):
                t = tl.cast(n, tl.int32) * C
                q, k = load_chunk(q_window, t, 0), load_chunk(k_window, t, 0)
                v = load_chunk(v_window, t, column)
                weights = None
                if decays is not None:
                    weights = load_weights(decays, piece, t, False, C)
                written = weigh(v, weights)  # early, so that v doesn't sit in registers

                A = _scores(q, k, None, weights, visible)
                factor = scale
                if denominators is not None:
                    live = t + c < piece.length
                    denominator = scale * tl.sum(_output(q, Z, A, ones, weights), 1) + eps
                    place = denominators + piece.scalars + t + c
                    tl.store(place, denominator, only_if(column == 0, live))
                    factor = (scale / tl.where(live, denominator, 1.0))[:, None]
                o = _output(q, S, A, v, weights) * factor
                store_chunk(o_window, t, column, narrow(o, v.dtype))
                if denominators is not None:
                    Z = write_chunk(Z, tl.trans(k), weigh(ones, weights), weights)
                S = write_chunk(S, tl.trans(k), written, weights)

        if piece.closes:
            own = rehomed(final, targets, piece.sequence, H.to(tl.int64) * SIZE)
            state = state_of(own, segment, piece.sequence, SIZE)
            store_state(state, i, j, SHAPE, False, S)
            if denominators is not None:  # noqa: SIM102  (Triton decides this one as it compiles)
                if column == 0:
                    store_key_sum(state, i, SHAPE, tl.sum(Z, 1))


@triton.jit
def _gradient_chunk(
    windows: tl.tuple,
    piece: Piece,
    t: tl.tensor,
    column: tl.tensor,
    role: tl.tensor,
    S: tl.tensor,
    Z: tl.tensor,
    decays: tl.tensor,
    d_denominators: tl.tensor,
    dots: tl.tensor,
    residuals: tl.tensor,
    scale: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    q, k = load_chunk(windows[0], t, 0), load_chunk(windows[1], t, 0)
    v = load_chunk(windows[2], t, column)
    if dots is not None or residuals is not None:
        x = load_chunk(windows[4], t, column)
    c = tl.arange(0, C)
    ahead = c * tl.where(role == DQ, 1, -1)
    weights = None
    if decays is not None:
        weights = load_weights(decays, piece, t, role != DQ, C)
    written = weigh(v, weights)
    extra = None
    if d_denominators is not None:
        # For dq and dk the extra columns are q's and k's, so Z is a row of the state, repeated
        # C times. For dv they would give the gradient of the ones.
        e = tl.load(d_denominators + piece.scalars + t + c, c < piece.length - t, 0.0)
        q_extra = tl.where(role == DQ, e, tl.where(role == DK, 1.0, 0.0))[:, None]
        k_extra = tl.where(role == DK, e, 1.0)[None, :]
        extra = q_extra * k_extra

    o = read_state(q, S, dots is not None or d_denominators is not None)
    if d_denominators is not None:
        o += q_extra * Z
    if dots is not None:
        # A term that crosses a chunk's edge is in both q · dq and k · dk, and must cancel. So x
        # is rounded here as it is when the opposite sweep writes it.
        across = tl.sum(o * as_weighed(x, load_weights(decays, piece, t, role == DQ, C)), 1)
    if weights is not None:
        o *= weights.read[:, None]
    A = _scores(q, k, extra, weights, ahead[:, None] >= ahead[None, :])
    if dots is not None:
        # A token's product with itself doesn't depend on the decay. Left in, it would cancel
        # between dq and dk, and take a small gradient's digits with it.
        within = tl.sum(tl.where(c[:, None] == c[None, :], 0.0, A) * dot(x, tl.trans(v)), 1)
        wanted = only_if(role != DV, t + c < piece.length)
        tl.store(dots + piece.scalars + t + c, across + within, wanted)
    o = read_chunk(A, v, o) * scale
    if residuals is None:
        store_chunk(windows[3], t, column, narrow(o, v.dtype))
    else:
        found = tl.sum(o * x.to(tl.float32), 1)
        tl.store(residuals + piece.scalars + t + c, found, t + c < piece.length)
    if d_denominators is not None:
        high, low = split(k_extra, v.dtype)
        Z = write_chunk(Z, tl.broadcast_to(high, C, C), written, weights)
        if v.dtype != tl.float32 and residuals is None:  # for dq it is ones
            Z = dot(tl.broadcast_to(low, C, C), written, Z)
    return write_chunk(S, tl.trans(k), written, weights), Z


@triton.jit
def _store_transposed(
    state: tl.tensor, i: tl.tensor, j: tl.tensor, SHAPE: tl.constexpr, S: tl.tensor, Z: tl.tensor
) -> None:
    store_state(state, i, j, SHAPE, True, S)
    if len(Z.shape) == 2:
        top = tl.arange(0, Z.shape[0])[:, None] == 0
        store_key_sum(state, j, SHAPE, tl.sum(tl.where(top, Z, 0.0), 0))


@triton.jit
def mark_of(
    marks: tl.tensor, segment: Segment, t: tl.tensor, SPAN: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Marks lie a whole number of spans into their piece, so no two of a row share a slot."""
    return state_of(marks, segment, segment.b * ((segment.T - 1) // SPAN) + t // SPAN - 1, SIZE)


@triton.jit(do_not_specialize=[*CUT_SIZES, "dots_stride", "group", "first_role", "roles", "blocks"])
def backward(
    plan: tl.tensor,
    T: tl.tensor,
    L: tl.tensor,
    H: tl.tensor,
    qs: Tokens,
    ks: Tokens,
    vs: Tokens,
    dos: Tokens,
    dqs: Tokens,  # one head for each value head, like dks
    dks: Tokens,
    dvs: Tokens,
    states: Direction,
    d_states: Direction,
    decays: tl.tensor,
    d_denominators: tl.tensor,  # [B, H, T], or None
    dots: tl.tensor,  # to fill for `decay_gradient.for_each_token`, or None
    residuals: tl.tensor,  # [blocks, B, H, T] to fill with q · dq in place of dq, or None
    dots_stride: tl.int64,  # B · H · T
    scale: tl.float32,
    group: tl.tensor,
    first_role: tl.tensor,
    roles: tl.tensor,
    blocks: tl.tensor,
    SHAPE: tl.constexpr,
    SPAN: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    # The sweeps are fused through L2 rather than registers, of which one state leaves too few:
    # dk's and dv's programs are neighbours that read the same tokens at the same time.
    SIZE: tl.constexpr = SHAPE[0] * SHAPE[2]
    block = tl.program_id(0) % blocks
    role = first_role + tl.program_id(0) // blocks % roles
    segment = locate(plan, T, L, H, tl.program_id(0) // blocks // roles)
    b, h, column = segment.b, segment.h, block * BLOCK_V
    i, j = tl.arange(0, BLOCK_K), column + tl.arange(0, BLOCK_V)
    reverse = role != DQ
    if dots is not None:
        dots += (2 * block + role).to(tl.int64) * dots_stride
    if residuals is not None:
        residuals += block.to(tl.int64) * dots_stride

    q, k = head_of(qs, b, h // group, SHAPE[0]), head_of(ks, b, h // group, SHAPE[0])
    v, do = head_of(vs, b, h, SHAPE[1]), head_of(dos, b, h, SHAPE[1])
    if role == DQ:
        heads, direction = (do, v, k, head_of(dqs, b, h, SHAPE[0]), q), states
    elif role == DK:
        heads, direction = (v, do, q, head_of(dks, b, h, SHAPE[0]), k), d_states
    else:
        heads, direction = (k, q, do, head_of(dvs, b, h, SHAPE[1]), v), d_states

    for sequence in tl.range(segment.first, segment.last + 1, disable_licm=True):
        piece = piece_of(segment, sequence)
        windows: tl.tuple = (
            window(heads[0], piece, C, BLOCK_K, TMA),
            window(heads[1], piece, C, BLOCK_K, TMA),
            window(heads[2], piece, C, BLOCK_V, TMA),
            window(heads[3], piece, C, BLOCK_V, TMA),
        )
        if dots is not None or residuals is not None:
            windows += (window(heads[4], piece, C, BLOCK_V, TMA),)
        state = state_at_edge(direction.entering, direction.carried, segment, piece, reverse, SIZE)
        S = load_state(state, i, j, SHAPE, role != DV)
        Z = tl.zeros([], tl.float32)
        if d_denominators is not None:
            Z = tl.broadcast_to(load_key_sum(state, j, SHAPE)[None, :], C, BLOCK_V)

        spans = 1 if dots is None else tl.cdiv(piece.length, SPAN)
        for step in tl.range(spans, disable_licm=True):
            start, stop = 0, piece.length
            if dots is not None:
                start = tl.where(reverse, spans - 1 - step, step) * SPAN
                stop = tl.minimum(start + SPAN, piece.length)
                if (step > 0) & (role != DV):
                    edge = piece.start + tl.where(reverse, stop, start)
                    mark = mark_of(direction.marks, segment, edge, SPAN, SIZE)
                    _store_transposed(mark, i, j, SHAPE, S, Z)
            count = tl.cdiv(stop - start, C)
            for n in tl.range(count, num_stages=STAGES):
                t = start + tl.where(reverse, count - 1 - n, n) * C
                S, Z = _gradient_chunk(
                    windows,
                    piece,
                    t,
                    column,
                    role,
                    S,
                    Z,
                    decays,
                    d_denominators,
                    dots,
                    residuals,
                    scale,
                    C,
                )

        if tl.where(reverse, piece.opens, piece.closes) & (role != DV):
            state = state_of(direction.leaving, segment, piece.sequence, SIZE)
            _store_transposed(state, i, j, SHAPE, S, Z)
