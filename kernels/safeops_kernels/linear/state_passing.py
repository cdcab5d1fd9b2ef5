"""State passing: finds the state at each segment boundary, so that all segments can run at once.

`linear_segment_state` sums each span that runs into a boundary on its own, reading only k and v.
`linear_state_passing` then adds to each sum the one before it, decayed. For the state's gradient G,
q and do take the place of k and v, and time runs backward.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import LinearInputs
from safeops_kernels.common import hardware, state_io
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.l2norm import scale_rows, with_norms
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import ABSENT, first_column, given, in_two_columns, only_if
from safeops_kernels.common.tile_io import Tokens, head_of, load_tile, tile_view
from safeops_kernels.common.varlen import SEGMENT_SIZES, Segments, find_segment, span_of
from safeops_kernels.linear import configs
from safeops_kernels.linear.decay import decay_to_end, load_decay, update_state

_UNLINKED = tl.constexpr(-1.0)  # in place of a decay: this boundary owes nothing to the one before


class Source(NamedTuple):
    """What one direction's state is summed from."""

    k: Tokens
    v: Tokens
    entering: Tensor
    extra: Tensor = ABSENT  # [B, H, T]: v's extra column, which is ones if this is absent


@entry_point
@triton.jit(do_not_specialize=[*SEGMENT_SIZES, "group", "directions", "count"])
def linear_segment_state(
    plan: tl.tensor,
    T: tl.tensor,
    L: tl.tensor,
    H: tl.tensor,
    forward: Source,
    backward: Source,
    decays: tl.tensor,
    boundaries: tl.tensor,  # [directions, count, H, K, columns] to fill
    links: tl.tensor,  # [directions, count, H] to fill, with each segment's whole decay
    group: tl.tensor,
    directions: tl.tensor,
    count: tl.tensor,
    SHAPE: tl.constexpr,
    DECAY_K: tl.constexpr,  # rather than v
    L2NORM: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (SHAPE.V + BLOCK_V - 1) // BLOCK_V
    SIZE: tl.constexpr = SHAPE.K * SHAPE.columns
    NORMALIZE: tl.constexpr = SHAPE.columns > SHAPE.V
    reverse = tl.program_id(0) // blocks % directions == 1
    segment = find_segment(plan, T, L, H, tl.program_id(0) // blocks // directions)
    if tl.where(reverse, segment.start == 0, segment.stop == T):
        return
    b, h, column = segment.b, segment.h, tl.program_id(0) % blocks * BLOCK_V
    c, i, j = tl.arange(0, C), tl.arange(0, BLOCK_K), column + tl.arange(0, BLOCK_V)
    boundary = tl.where(reverse, count + segment.boundary - 1, segment.boundary)
    if reverse:
        keys = head_of(backward.k, b, h // group, SHAPE.K)
        values = head_of(backward.v, b, h, SHAPE.V)
        entering, extra = backward.entering, backward.extra
    else:
        keys = head_of(forward.k, b, h // group, SHAPE.K)
        values = head_of(forward.v, b, h, SHAPE.V)
        entering, extra = forward.entering, forward.extra

    link = _UNLINKED
    if segment.first <= segment.last:
        span = span_of(segment, tl.where(reverse, segment.first, segment.last))
        if not tl.where(reverse, span.opens, span.closes):
            k_view = tile_view(keys, span, C, BLOCK_K, TMA)
            v_view = tile_view(values, span, C, BLOCK_V, TMA)
            begins = tl.where(reverse, span.closes, span.opens)
            state = state_io.state_of(entering, segment, span.sequence, SIZE)
            state = tl.where(begins, state.to(tl.int64), 0).to(state.dtype)  # or else absent
            S = state_io.load_state(state, i, j, SHAPE, False)
            if NORMALIZE:
                Z = first_column(state_io.load_key_sum(state, i, SHAPE))
            total = tl.zeros([], tl.float64)

            chunks = tl.cdiv(span.length, C)
            for n in tl.range(chunks, num_stages=STAGES):
                t = tl.where(reverse, chunks - 1 - n, n) * C
                k, v = load_tile(k_view, t, 0), load_tile(v_view, t, column)
                if L2NORM:
                    k, norms = with_norms(k)
                    v = scale_rows(v, norms)
                decay = None
                if decays is not None:
                    decay = load_decay(decays, span, t, reverse, C)
                    total += decay.total
                kT = tl.trans(decay_to_end(k, decay) if DECAY_K else k)
                if NORMALIZE:
                    live = t + c < span.length
                    e = tl.load(extra + span.offset + t + c, only_if(given(extra), live), 1.0)
                    e = in_two_columns(norms if L2NORM else e, v.dtype)
                    Z = update_state(Z, kT, e if DECAY_K else decay_to_end(e, decay), decay)
                S = update_state(S, kT, v if DECAY_K else decay_to_end(v, decay), decay)

            state = state_io.state_of(boundaries, segment, boundary, SIZE)
            state_io.store_state(state, i, j, SHAPE, False, S)
            if NORMALIZE and column == 0:
                state_io.store_key_sum(state, i, SHAPE, tl.sum(Z, 1))
            link = tl.where(begins, _UNLINKED, tl.exp2(total).to(tl.float32))
    tl.store(state_io.state_of(links, segment, boundary, 1), link, column == 0)


@entry_point
@triton.jit(do_not_specialize=["B", "per_row", "H", "count"])
def linear_state_passing(
    boundaries: tl.tensor,  # [directions, count, H, SIZE]
    links: tl.tensor,
    B: tl.tensor,
    per_row: tl.tensor,
    H: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (SIZE + BLOCK - 1) // BLOCK
    row, h = tl.program_id(0) // blocks // H, tl.program_id(0) // blocks % H
    d = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    first = (row // B * count + row % B * per_row).to(tl.int64)
    S = tl.zeros([BLOCK], tl.float32)
    for n in tl.range(per_row, num_stages=4):
        place = (first + tl.where(row < B, n, per_row - 1 - n)) * H + h
        link = tl.load(links + place)
        # A boundary that no sequence crosses holds garbage, which the next one doesn't link to.
        own = tl.load(boundaries + place * SIZE + d, d < SIZE)
        S = own + tl.where(link == _UNLINKED, 0.0, S) * link
        tl.store(boundaries + place * SIZE + d, S, d < SIZE)


def pass_states(
    inputs: LinearInputs,
    segments: Segments,
    decays: Tensor | None,
    forward: Source,
    backward: Source | None = None,
    *,
    l2norm: bool = False,
    round_like: configs.Config | None = None,
) -> tuple[Tensor, Tensor]:
    """S and G at each boundary, as [B · boundaries per row, H, K, columns], or absent if none.

    Given the config of the scans of dq and dk, it rounds as they do: it takes their chunks, and
    decays k rather than v.
    """
    if segments.per_row == 1:
        return ABSENT, ABSENT
    shape, gpu = inputs.state_shape, hardware.describe(inputs.v.device)
    config = configs.choose(gpu, inputs.v.dtype, shape.K, shape.V).segment_state
    if round_like is not None:
        config = config._replace(chunk=round_like.chunk)
    batch, heads, directions = segments.batch, segments.heads, 1 if backward is None else 2
    count, size, block = batch * (segments.per_row - 1), shape.K * shape.columns, 1024
    # Each direction starts at an aligned address, so that no count is a new compilation.
    count += -count % 4 if size % 4 else 0
    boundaries = inputs.v.new_empty(directions, count, heads, size, dtype=torch.float32)
    links = boundaries.new_empty(directions, count, heads)
    shared = {"boundaries": boundaries, "links": links, "count": count}
    linear_segment_state[(segments.tasks * directions * cdiv(shape.V, config.block_v),)](
        **segments.arguments,
        **config.arguments,
        **shared,
        forward=forward,
        backward=backward or forward,
        decays=decays,
        group=inputs.group,
        directions=directions,
        SHAPE=shape,
        L2NORM=l2norm,
        DECAY_K=round_like is not None and decays is not None,
    )
    linear_state_passing[(directions * batch * heads * cdiv(size, block),)](
        **shared, B=batch, per_row=segments.per_row - 1, H=heads, SIZE=size, BLOCK=block
    )
    return boundaries[0], ABSENT if backward is None else boundaries[1]
