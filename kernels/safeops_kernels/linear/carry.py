"""Finds the state at each cut, so that the segments of one sequence can be swept at once.

`_summarise` sums each piece that runs into a cut on its own, reading only k and v. `_chain` then
adds to each sum the one before it, decayed. For G, q and do take the place of k and v, and time
runs backward.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.primitives import (
    LAUNCH_OPTIONS,
    SMALLEST_DOT,
    first_column,
    given,
    narrow,
    only_if,
)
from safeops_kernels.common.varlen import CUT_SIZES, Cuts, locate, piece_of
from safeops_kernels.linear.decay import load_weights
from safeops_kernels.linear.products import weigh, write_chunk
from safeops_kernels.linear.states import (
    load_key_sum,
    load_state,
    state_of,
    store_key_sum,
    store_state,
)
from safeops_kernels.linear.tiles import Tiles
from safeops_kernels.linear.tokens import Tokens, head_of, load_chunk, window

_UNLINKED = tl.constexpr(-1.0)  # in place of a decay: this cut owes nothing to the one before


class Source(NamedTuple):
    """What one direction's state is summed from."""

    k: Tokens
    v: Tokens
    entering: Tensor
    extra: Tensor  # [B, H, T]: v's extra column, which is ones if this is absent


@triton.jit
def _in_two_columns(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A matrix of dtype whose rows sum to x. Its second column has what the first one loses."""
    high, column = narrow(x, dtype).to(tl.float32), tl.arange(0, SMALLEST_DOT)[None, :]
    halves = tl.where(column == 0, high[:, None], tl.where(column == 1, (x - high)[:, None], 0.0))
    return narrow(halves, dtype)


@triton.jit(do_not_specialize=[*CUT_SIZES, "group", "directions", "count"])
def _summarise(
    plan: tl.tensor,
    T: tl.tensor,
    L: tl.tensor,
    H: tl.tensor,
    forward: Source,
    backward: Source,
    decays: tl.tensor,
    carried: tl.tensor,  # [directions, count, H, K, V + NORMALIZE]
    links: tl.tensor,  # [directions, count, H]
    group: tl.tensor,
    directions: tl.tensor,
    count: tl.tensor,
    SHAPE: tl.constexpr,
    EXACT: tl.constexpr,
    C: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    blocks: tl.constexpr = (SHAPE[1] + BLOCK_V - 1) // BLOCK_V
    SIZE: tl.constexpr = SHAPE[0] * SHAPE[2]
    NORMALIZE: tl.constexpr = SHAPE[2] > SHAPE[1]
    reverse = tl.program_id(0) // blocks % directions == 1
    segment = locate(plan, T, L, H, tl.program_id(0) // blocks // directions)
    if tl.where(reverse, segment.start == 0, segment.stop == T):
        return
    b, h, column = segment.b, segment.h, tl.program_id(0) % blocks * BLOCK_V
    c, i, j = tl.arange(0, C), tl.arange(0, BLOCK_K), column + tl.arange(0, BLOCK_V)
    cut = tl.where(reverse, count + segment.cut - 1, segment.cut)
    if reverse:
        keys, values = (
            head_of(backward.k, b, h // group, SHAPE[0]),
            head_of(backward.v, b, h, SHAPE[1]),
        )
        entering, extra = backward.entering, backward.extra
    else:
        keys, values = (
            head_of(forward.k, b, h // group, SHAPE[0]),
            head_of(forward.v, b, h, SHAPE[1]),
        )
        entering, extra = forward.entering, forward.extra

    link = _UNLINKED
    if segment.first <= segment.last:
        piece = piece_of(segment, tl.where(reverse, segment.first, segment.last))
        if not tl.where(reverse, piece.opens, piece.closes):
            k_window = window(keys, piece, C, BLOCK_K, TMA)
            v_window = window(values, piece, C, BLOCK_V, TMA)
            begins = tl.where(reverse, piece.closes, piece.opens)
            state = state_of(entering, segment, piece.sequence, SIZE)
            state = tl.where(begins, state.to(tl.int64), 0).to(state.dtype)  # or else absent
            S = load_state(state, i, j, SHAPE, False)
            if NORMALIZE:
                Z = first_column(load_key_sum(state, i, SHAPE), SMALLEST_DOT)
            total = tl.zeros([], tl.float64)

            chunks = tl.cdiv(piece.length, C)
            for n in tl.range(chunks, num_stages=STAGES):
                t = tl.where(reverse, chunks - 1 - n, n) * C
                k, v = load_chunk(k_window, t, 0), load_chunk(v_window, t, column)
                weights = None
                if decays is not None:
                    weights = load_weights(decays, piece, t, reverse, C)
                    total += weights.total
                kT = tl.trans(weigh(k, weights) if EXACT else k)
                if NORMALIZE:
                    live = t + c < piece.length
                    e = tl.load(extra + piece.scalars + t + c, only_if(given(extra), live), 1.0)
                    e = _in_two_columns(e, v.dtype)
                    Z = write_chunk(Z, kT, e if EXACT else weigh(e, weights), weights)
                S = write_chunk(S, kT, v if EXACT else weigh(v, weights), weights)

            state = state_of(carried, segment, cut, SIZE)
            store_state(state, i, j, SHAPE, False, S)
            if NORMALIZE:  # noqa: SIM102  (Triton decides this one as it compiles)
                if column == 0:
                    store_key_sum(state, i, SHAPE, tl.sum(Z, 1))
            link = tl.where(begins, _UNLINKED, tl.exp2(total).to(tl.float32))
    tl.store(state_of(links, segment, cut, 1), link, column == 0)


@triton.jit(do_not_specialize=["B", "per_row", "H", "count"])
def _chain(
    carried: tl.tensor,  # [directions, count, H, SIZE]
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
        # A cut that no sequence crosses holds garbage, which the cut after it doesn't link to.
        own = tl.load(carried + place * SIZE + d, d < SIZE)
        S = own + tl.where(link == _UNLINKED, 0.0, S) * link
        tl.store(carried + place * SIZE + d, S, d < SIZE)


def carry(
    cuts: Cuts,
    sources: list[Source],
    decays: Tensor | None,
    shape: tuple[int, int, int],
    tiles: Tiles,
    *,
    exact: bool = False,
) -> list[Tensor]:
    """For S, and for G if there is a second source: [B · cuts per row, H, K, V + NORMALIZE].

    With `exact` and their chunk size, it rounds as the sweeps of dq and dk do: it decays k, not v.
    """
    keys = sources[0].k.data
    batch, heads, directions = keys.shape[0], cuts.heads, len(sources)
    count = batch * (cuts.per_row - 1)
    size, block = shape[0] * shape[2], 1024
    # Each direction starts at an aligned address, so that no count is a new compilation.
    count += -count % 4 if size % 4 else 0
    carried = keys.new_empty(directions, count, heads, size, dtype=torch.float32)
    links = carried.new_empty(directions, count, heads)
    _summarise[(batch * cuts.per_row * heads * directions * cdiv(shape[1], tiles.block_v),)](
        *cuts,
        sources[0],
        sources[-1],
        decays,
        carried,
        links,
        heads // keys.shape[2],
        directions,
        count,
        SHAPE=shape,
        EXACT=exact and decays is not None,
        **tiles.arguments,
    )
    _chain[(directions * batch * heads * cdiv(size, block),)](
        carried,
        links,
        batch,
        cuts.per_row - 1,
        heads,
        count,
        SIZE=size,
        BLOCK=block,
        **LAUNCH_OPTIONS,
    )
    return list(carried.unbind())
