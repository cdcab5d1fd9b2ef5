"""The chunked backward pass: three scans like the forward one, with the operands swapped.

With G_t the gradient of S_t divided by scale, a program takes one of three roles:

    dq_t = scale · S_t do_t     (q, k, v) := (do, v, k)     holds Sᵀ
    dk_t = scale · G_t v_t      (q, k, v) := (v, do, q)     holds Gᵀ, and runs backward in time
    dv_t = scale · G_tᵀ k_t     (q, k, v) := (k, q, do)     holds G, and runs backward in time

To normalize, v gets an extra column of ones, and do one that holds the denominator's gradient.

Two results are small differences of large sums: dq with normalize, and the decay's gradient. For
them the scans of dq and dk read the state in two halves, so that 16-bit inputs lose nothing there.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import LinearInputs
from safeops_kernels.common import state_io, varlen
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import ABSENT, dot, narrow, only_if
from safeops_kernels.common.tile_io import QKV, Tokens, head_of, load_tile, store_tile, tile_view
from safeops_kernels.common.varlen import SEGMENT_SIZES, Segment, Segments, Span
from safeops_kernels.linear.chunk_fwd import add_intra_chunk, leading_digits, read_state
from safeops_kernels.linear.configs import Config
from safeops_kernels.linear.decay import (
    as_written,
    decay_from_start,
    decay_to_end,
    load_decay,
    mask_scores,
    update_state,
)

DQ, DK, DV = (tl.constexpr(role) for role in range(3))


class States(NamedTuple):
    """The states of one direction in time: S forward, or G backward. Any may be absent."""

    entering: tl.tensor  # [N, H, K, columns], like leaving
    boundaries: tl.tensor  # from `state_passing`
    leaving: tl.tensor = ABSENT
    checkpoints: tl.tensor = ABSENT  # one every INTERVAL tokens, for `decay_bwd`


class Backward(NamedTuple):
    """What the kernels of a backward pass share."""

    inputs: LinearInputs
    segments: Segments
    tokens: QKV
    do: Tokens  # with normalize, the numerator's gradient
    d_denominators: Tensor | None
    decays: Tensor | None
    states: States
    d_states: States
    dots: Tensor | None = None  # to fill for `decay_bwd.per_token`
    interval: int = 0  # between checkpoints

    @property
    def arguments(self) -> dict[str, object]:
        """The keywords for a kernel that scans."""
        return self.segments.arguments | {
            "qs": self.tokens.q,
            "ks": self.tokens.k,
            "vs": self.tokens.v,
            "dos": self.do,
            "states": self.states,
            "d_states": self.d_states,
            "decays": self.decays,
            "group": self.inputs.group,
        }


class _Heads(NamedTuple):
    """What a role takes for each operand."""

    q: tl.tuple
    k: tl.tuple
    v: tl.tuple
    o: tl.tuple
    x: tl.tuple  # the input whose gradient o is


@triton.jit
def _chunk(
    views: tl.tuple,
    x_view: tl.core.base_value,
    span: Span,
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
    """Store one chunk's gradient, and return S and Z after it."""
    q_view, k_view, v_view, o_view = views
    q, k, v = load_tile(q_view, t, 0), load_tile(k_view, t, 0), load_tile(v_view, t, column)
    if x_view is not None:
        x = load_tile(x_view, t, column)
    c = tl.arange(0, C)
    ahead = c * tl.where(role == DQ, 1, -1)
    decay = None
    if decays is not None:
        decay = load_decay(decays, span, t, role != DQ, C)
    written = decay_to_end(v, decay)
    if d_denominators is not None:
        # For dq and dk the extra columns are q's and k's, so Z is a row of the state, repeated
        # C times. For dv they would give the gradient of the ones.
        e = tl.load(d_denominators + span.offset + t + c, c < span.length - t, 0.0)
        q_extra = tl.where(role == DQ, e, tl.where(role == DK, 1.0, 0.0))[:, None]
        k_extra = tl.where(role == DK, e, 1.0)[None, :]
        extra = q_extra * k_extra

    o = read_state(q, S, dots is not None or d_denominators is not None)
    if d_denominators is not None:
        o += q_extra * Z
    if dots is not None:
        # A term that crosses a chunk's edge is in both q · dq and k · dk, and must cancel. So x
        # is rounded here as it is when the opposite scan writes it.
        across = tl.sum(o * as_written(x, load_decay(decays, span, t, role == DQ, C)), 1)
    o = decay_from_start(o, decay)
    visible = ahead[:, None] >= ahead[None, :]
    A = dot(q, tl.trans(k))
    if d_denominators is not None:
        A += extra
    A = mask_scores(A, decay, visible)
    if dots is not None:
        # A token's product with itself doesn't depend on the decay. Left in, it would cancel
        # between dq and dk, and take a small gradient's digits with it.
        within = tl.sum(tl.where(c[:, None] == c[None, :], 0.0, A) * dot(x, tl.trans(v)), 1)
        wanted = only_if(role != DV, t + c < span.length)
        tl.store(dots + span.offset + t + c, across + within, wanted)
    o = add_intra_chunk(A, v, o) * scale
    if residuals is None:
        store_tile(o_view, t, column, narrow(o, v.dtype))
    else:
        found = tl.sum(o * x.to(tl.float32), 1)
        tl.store(residuals + span.offset + t + c, found, t + c < span.length)
    if d_denominators is not None:
        leading = leading_digits(k_extra, v.dtype)
        high, low = narrow(leading, v.dtype), narrow(k_extra - leading, v.dtype)
        Z = update_state(Z, tl.broadcast_to(high, C, C), written, decay)
        if v.dtype != tl.float32 and residuals is None:  # for dq it is ones
            Z = dot(tl.broadcast_to(low, C, C), written, Z)
    return update_state(S, tl.trans(k), written, decay), Z


@triton.jit
def _store_transposed(
    state: tl.tensor, i: tl.tensor, j: tl.tensor, SHAPE: tl.constexpr, S: tl.tensor, Z: tl.tensor
) -> None:
    state_io.store_state(state, i, j, SHAPE, True, S)
    if len(Z.shape) == 2:
        top = tl.arange(0, Z.shape[0])[:, None] == 0
        state_io.store_key_sum(state, j, SHAPE, tl.sum(tl.where(top, Z, 0.0), 0))


@triton.jit
def checkpoint_at(
    states: States, segment: Segment, t: tl.tensor, INTERVAL: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Checkpoints lie whole intervals into their span, so no two of a row share a slot."""
    slot = segment.b * ((segment.T - 1) // INTERVAL) + t // INTERVAL - 1
    return state_io.state_of(states.checkpoints, segment, slot, SIZE)


@entry_point
@triton.jit(
    do_not_specialize=[*SEGMENT_SIZES, "dots_stride", "group", "first_role", "roles", "blocks"]
)
def linear_chunk_bwd(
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
    states: States,
    d_states: States,
    decays: tl.tensor,
    d_denominators: tl.tensor,  # [B, H, T], or None
    dots: tl.tensor,  # to fill for `decay_bwd.per_token`, or None
    residuals: tl.tensor,  # [blocks, B, H, T] to fill with q · dq in place of dq, or None
    dots_stride: tl.int64,  # B · H · T
    scale: tl.float32,
    group: tl.tensor,
    first_role: tl.tensor,
    roles: tl.tensor,
    blocks: tl.tensor,
    SHAPE: tl.constexpr,
    INTERVAL: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    # The scans are fused through L2 rather than registers, of which one state leaves too few:
    # dk's and dv's programs are neighbours that read the same tokens at the same time.
    SIZE: tl.constexpr = SHAPE.K * SHAPE.columns
    block = tl.program_id(0) % blocks
    role = first_role + tl.program_id(0) // blocks % roles
    segment = varlen.find_segment(plan, T, L, H, tl.program_id(0) // blocks // roles)
    b, h, column = segment.b, segment.h, block * BLOCK_V
    i, j = tl.arange(0, BLOCK_K), column + tl.arange(0, BLOCK_V)
    reverse = role != DQ
    if dots is not None:
        dots += (2 * block + role).to(tl.int64) * dots_stride
    if residuals is not None:
        residuals += block.to(tl.int64) * dots_stride

    q, k = head_of(qs, b, h // group, SHAPE.K), head_of(ks, b, h // group, SHAPE.K)
    v, do = head_of(vs, b, h, SHAPE.V), head_of(dos, b, h, SHAPE.V)
    if role == DQ:
        heads, direction = _Heads(do, v, k, head_of(dqs, b, h, SHAPE.K), q), states
    elif role == DK:
        heads, direction = _Heads(v, do, q, head_of(dks, b, h, SHAPE.K), k), d_states
    else:
        heads, direction = _Heads(k, q, do, head_of(dvs, b, h, SHAPE.V), v), d_states

    for sequence in tl.range(segment.first, segment.last + 1, disable_licm=True):
        span = varlen.span_of(segment, sequence)
        views = (
            tile_view(heads.q, span, C, BLOCK_K, TMA),
            tile_view(heads.k, span, C, BLOCK_K, TMA),
            tile_view(heads.v, span, C, BLOCK_V, TMA),
            tile_view(heads.o, span, C, BLOCK_V, TMA),
        )
        x_view = None
        if dots is not None or residuals is not None:
            x_view = tile_view(heads.x, span, C, BLOCK_V, TMA)
        state = state_io.state_at_edge(
            direction.entering, direction.boundaries, segment, span, reverse, SIZE
        )
        S = state_io.load_state(state, i, j, SHAPE, role != DV)
        Z = tl.zeros([], tl.float32)
        if d_denominators is not None:
            Z = tl.broadcast_to(state_io.load_key_sum(state, j, SHAPE)[None, :], C, BLOCK_V)

        intervals = 1 if dots is None else tl.cdiv(span.length, INTERVAL)
        for step in tl.range(intervals, disable_licm=True):
            start, stop = 0, span.length
            if dots is not None:
                start = tl.where(reverse, intervals - 1 - step, step) * INTERVAL
                stop = tl.minimum(start + INTERVAL, span.length)
                if (step > 0) & (role != DV):
                    edge = span.start + tl.where(reverse, stop, start)
                    checkpoint = checkpoint_at(direction, segment, edge, INTERVAL, SIZE)
                    _store_transposed(checkpoint, i, j, SHAPE, S, Z)
            count = tl.cdiv(stop - start, C)
            for n in tl.range(count, num_stages=STAGES):
                t = start + tl.where(reverse, count - 1 - n, n) * C
                S, Z = _chunk(
                    views, x_view, span, t, column, role, S, Z,
                    decays, d_denominators, dots, residuals, scale, C,
                )  # fmt: skip

        if tl.where(reverse, span.opens, span.closes) & (role != DV):
            state = state_io.state_of(direction.leaving, segment, span.sequence, SIZE)
            _store_transposed(state, i, j, SHAPE, S, Z)


class Scans(NamedTuple):
    """The scans that one launch runs side by side: `roles` of them, from `first_role` on."""

    first_role: int
    roles: int
    config: Config

    def blocks(self, inputs: LinearInputs) -> int:
        """Of the state's columns. dq and dk hold it transposed."""
        shape = inputs.state_shape
        return cdiv(shape.V if self.first_role == DV.value else shape.K, self.config.block_v)


def run_scans(
    backward: Backward, scans: Scans, results: QKV, residuals: Tensor | None = None
) -> None:
    inputs, segments = backward.inputs, backward.segments
    blocks = scans.blocks(inputs)
    linear_chunk_bwd[(segments.tasks * scans.roles * blocks,)](
        **backward.arguments,
        **scans.config.arguments,
        dqs=results.q,
        dks=results.k,
        dvs=results.v,
        d_denominators=backward.d_denominators,
        dots=backward.dots,
        residuals=residuals,
        dots_stride=segments.batch * segments.heads * segments.length,
        scale=inputs.scale,
        first_role=scans.first_role,
        roles=scans.roles,
        blocks=blocks,
        SHAPE=inputs.state_shape,
        INTERVAL=backward.interval,
    )
