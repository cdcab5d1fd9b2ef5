"""The kernels that scan: each program takes one segment of one head, in one direction.

`delta_chunk_fwd` is the forward pass. For the backward pass, `delta_chunk_bwd_states` runs both
scans side by side, and stores each chunk's S, G, E and dV.
"""

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs, StateShape
from safeops_kernels.common import hardware, tile_io, varlen
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.padding import gather_states
from safeops_kernels.common.primitives import or_absent
from safeops_kernels.common.state_io import (
    load_state,
    nth_state,
    redirect,
    row_arguments,
    store_state,
)
from safeops_kernels.common.tile_io import Tokens, as_input, as_output, copy_back
from safeops_kernels.delta import chunk_io, configs
from safeops_kernels.delta.layout import Chunked
from safeops_kernels.delta.scans import scan_backward, scan_forward
from safeops_kernels.delta.segments import count_segments, find_segment, segment_of
from safeops_kernels.delta.state_passing import entering_state, pass_states
from safeops_kernels.delta.task import SCAN_SIZES, Tiles, make_task, tiles_for


# fmt: off
@entry_point
@triton.jit(do_not_specialize=SCAN_SIZES)
def delta_chunk_fwd(
    plan: tl.tensor, T: tl.tensor, N: tl.tensor, H: tl.tensor, chunks: tl.tensor, group: tl.tensor,
    L: tl.tensor, R: tl.tensor, qs: Tokens, ks: Tokens, vs: Tokens, outs: Tokens,
    erasers: Tokens, gates: tl.tensor, totals: tl.tensor, matrices: tl.tensor,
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
    task = make_task(tokens, h, column, chunks, group, qs, ks, erasers, gates, totals, matrices)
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
    erasers: Tokens, gates: tl.tensor, totals: tl.tensor, matrices: tl.tensor,
    initial: tl.tensor, boundaries: tl.tensor,  # any of these five may be absent
    d_final: tl.tensor, d_boundaries: tl.tensor, d_initial: tl.tensor,
    es: Tokens, dvs: Tokens,  # to fill, like the next two. Without beta, E is V and `es` is None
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
    task = make_task(tokens, h, column, chunks, group, qs, ks, erasers, gates, totals, matrices)
    if reverse:
        state = entering_state(d_final, d_boundaries, cut, h, H, R, True, SIZE)
        G = scan_backward(load_state(state, j, i, SHAPE, True), task, dos, dvs, d_states, TILES)
        if cut.index == 0:
            state = nth_state(d_initial, cut.n.to(tl.int64) * H + h, SIZE)
            store_state(state, j, i, SHAPE, True, G)
    else:
        state = entering_state(initial, boundaries, cut, h, H, R, False, SIZE)
        scan_forward(load_state(state, j, i, SHAPE, True), task, vs, es, states, TILES)


def _schedule(inputs: LinearInputs, directions: int) -> configs.Schedule:
    (batch, length, heads, _), (K, V, _), v = inputs.v.shape, inputs.state_shape, inputs.v
    # A head forgets only as fast as its slowest channel.
    decays = inputs.log_decay is not None and not inputs.decays_by_channel
    job = configs.Job(v.dtype, K, V, length, heads, directions, batch, inputs.packed, decays)
    return configs.schedule(hardware.describe(v.device), job)


def _launch(chunked: Chunked, schedule: configs.Schedule) -> tuple[int, dict[str, object]]:
    """The programs for one direction, and the keywords that both kernels take."""
    row, tiles = chunked.row, tiles_for(chunked, schedule.scan)
    count = count_segments(row.batch, row.length, chunked.inputs.packed, schedule.segment_length)
    return count * row.heads * tiles.blocks, chunked.scan_arguments | {
        "L": schedule.segment_length,
        "R": schedule.parts,
        "vs": chunked.tokens.v,
        "TILES": tiles,
        "num_warps": schedule.scan.warps,
    }


def forward(chunked: Chunked, outputs: LinearOutputs) -> None:
    inputs, schedule = chunked.inputs, _schedule(chunked.inputs, 1)
    initial, rows = or_absent(inputs.initial_state), row_arguments(inputs)
    if inputs.state_rows is not None and schedule.segment_length < chunked.row.length:
        # One segment would read a state while another overwrites it.
        initial, rows["sources"] = gather_states(initial, inputs.state_rows.sources), None
    (boundaries,) = pass_states(chunked, schedule, (chunked.tokens.v, initial))
    out, (programs, arguments) = as_output(outputs.out), _launch(chunked, schedule)
    delta_chunk_fwd[(programs,)](
        **arguments,
        **rows,
        outs=out,
        initial=initial,
        boundaries=boundaries,
        final=or_absent(outputs.final_state),
    )
    varlen.fill_outputs(chunked.row, inputs, outputs._replace(out=out.data))
    copy_back(out, outputs.out)


def backward(
    chunked: Chunked, d_out: Tensor, d_final: Tensor | None, gradients: LinearGradients, dvs: Tokens
) -> tuple[Tiles, dict[str, object]]:
    """Fill in dV and the initial state's gradient. Returns all that was stored, as keywords."""
    inputs, schedule, do = chunked.inputs, _schedule(chunked.inputs, 2), as_input(d_out)
    initial, d_final, v = or_absent(inputs.initial_state), or_absent(d_final), chunked.tokens.v
    boundaries = pass_states(chunked, schedule, (v, initial), (do, d_final))

    # The scans store every chunk's state and its gradient, padded to their whole tiles.
    tiles = tiles_for(chunked, schedule.scan)
    padded = chunked.slots, tiles.blocks * tiles.BLOCK_V, tiles.BLOCK_K
    errors = v if inputs.owns_v or not tiles.erases else tile_io.allocate(d_out)  # v is read once
    stored: dict[str, object] = {"dos": do, "es": errors, "dvs": dvs}
    stored |= {"states": d_out.new_empty(padded), "d_states": d_out.new_empty(padded)}
    programs, arguments = _launch(chunked, schedule)
    delta_chunk_bwd_states[(2 * programs,)](
        **arguments | stored | {"es": errors if tiles.erases else None},
        initial=initial,
        boundaries=boundaries[0],
        d_final=d_final,
        d_boundaries=boundaries[1],
        d_initial=or_absent(gradients.initial_state),
    )
    return tiles, stored


def gradient_tiles(scan: Tiles, blocks: configs.Blocks, l2norm: bool) -> chunk_io.Tiles:
    """For a kernel that reads what these scans have stored."""
    return chunk_io.Tiles(
        K=scan.K,
        V=scan.V,
        C=scan.C,
        BLOCK_K=blocks.block_k,
        BLOCK_V=min(blocks.block_v, max(64, hardware.next_power_of_2(scan.V))),
        state_rows=scan.blocks * scan.BLOCK_V,
        state_columns=scan.BLOCK_K,
        l2norm=l2norm,
        normalizes=scan.normalizes,
    )
