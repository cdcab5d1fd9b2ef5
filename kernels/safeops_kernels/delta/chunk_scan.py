"""The kernels that scan: each program takes one segment of one head, in one direction.

`delta_chunk_fwd` is the forward pass. For the backward pass, `delta_chunk_bwd_states` runs both
scans side by side, and stores each chunk's S, G, E and dV.
"""

import triton
import triton.language as tl

from safeops_kernels.args import StateShape
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.state_io import load_state, nth_state, redirect, store_state
from safeops_kernels.common.tile_io import Tokens
from safeops_kernels.delta.scans import SCAN_SIZES, make_task, scan_backward, scan_forward
from safeops_kernels.delta.segments import find_segment, segment_of
from safeops_kernels.delta.state_passing import entering_state


# fmt: off
@entry_point
@triton.jit(do_not_specialize=SCAN_SIZES)
def delta_chunk_fwd(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    L: tl.tensor, R: tl.tensor, qs: Tokens, ks: Tokens, vs: Tokens, outs: Tokens,
    gates: tl.tensor, matrices: tl.tensor,
    initial: tl.tensor, boundaries: tl.tensor, final: tl.tensor,  # any may be absent
    sources: tl.tensor, targets: tl.tensor,  # see `StateRows`; may be None
    TILES: tl.constexpr,
) -> None:
    # fmt: on
    SHAPE: tl.constexpr = StateShape(TILES.K, TILES.V, TILES.V)
    SIZE: tl.constexpr = TILES.K * TILES.V
    head, column = tl.program_id(0) // TILES.blocks, tl.program_id(0) % TILES.blocks * TILES.BLOCK_V
    cut, h = find_segment(plan, T, N, L, R, head // H, TILES.C), head % H
    if cut.index >= cut.segments:
        return
    i, j = tl.arange(0, TILES.BLOCK_K), column + tl.arange(0, TILES.BLOCK_V)
    initial = redirect(initial, sources, cut.n, H.to(tl.int64) * SIZE)
    entering = entering_state(initial, boundaries, cut, h, H, R, False, SIZE)
    S = load_state(entering, j, i, SHAPE, True)
    tokens = segment_of(cut, cut.index, R, TILES.C)
    task = make_task(tokens, h, column, chunks, group, qs, ks, gates, matrices)
    S = scan_forward(S, task, vs, outs, None, TILES)
    if cut.index == cut.segments - 1:
        final = redirect(final, targets, cut.n, H.to(tl.int64) * SIZE)
        store_state(nth_state(final, cut.n.to(tl.int64) * H + h, SIZE), j, i, SHAPE, True, S)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=SCAN_SIZES)
def delta_chunk_bwd_states(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    L: tl.tensor, R: tl.tensor, qs: Tokens, ks: Tokens, vs: Tokens, dos: Tokens,
    gates: tl.tensor, matrices: tl.tensor,
    initial: tl.tensor, boundaries: tl.tensor,  # any of these five may be absent
    d_final: tl.tensor, d_boundaries: tl.tensor, d_initial: tl.tensor,
    es: Tokens, dvs: Tokens,  # to fill, like the next two
    states: tl.tensor, d_states: tl.tensor,  # [slots, V in whole blocks, BLOCK_K]
    TILES: tl.constexpr,
) -> None:
    # fmt: on
    SHAPE: tl.constexpr = StateShape(TILES.K, TILES.V, TILES.V)
    SIZE: tl.constexpr = TILES.K * TILES.V
    # The backward scans take longer, so they start first.
    half = tl.num_programs(0) // 2
    program, reverse = tl.program_id(0) % half, tl.program_id(0) < half
    head, column = program // TILES.blocks, program % TILES.blocks * TILES.BLOCK_V
    cut, h = find_segment(plan, T, N, L, R, head // H, TILES.C), head % H
    if cut.index >= cut.segments:
        return
    i, j = tl.arange(0, TILES.BLOCK_K), column + tl.arange(0, TILES.BLOCK_V)
    tokens = segment_of(cut, cut.index, R, TILES.C)
    task = make_task(tokens, h, column, chunks, group, qs, ks, gates, matrices)
    if reverse:
        state = entering_state(d_final, d_boundaries, cut, h, H, R, True, SIZE)
        G = scan_backward(load_state(state, j, i, SHAPE, True), task, dos, dvs, d_states, TILES)
        if cut.index == 0:
            state = nth_state(d_initial, cut.n.to(tl.int64) * H + h, SIZE)
            store_state(state, j, i, SHAPE, True, G)
    else:
        state = entering_state(initial, boundaries, cut, h, H, R, False, SIZE)
        scan_forward(load_state(state, j, i, SHAPE, True), task, vs, es, states, TILES)
