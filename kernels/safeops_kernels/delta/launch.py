"""The forward and backward passes of the delta rule. Their kernels run in this order:

    varlen_plan              for packed sequences
    delta_wy_fwd             the WY (UT) transform of every chunk, unless the forward pass kept it
    delta_segment_map        if time is split, and then delta_state_passing
    delta_chunk_fwd          the forward pass itself; or
    delta_chunk_bwd_states   each chunk's state and its gradient, and dv
    delta_chunk_bwd          dq and dk, for all chunks at once
    l2norm_gqa_bwd           only to finish the sum over a large GQA group
    delta_gates_bwd          the gradients of log_decay and beta
    varlen_fill              for packed sequences

A forward pass over a few tokens is fused_recurrent_fwd. No kernel uses atomics: every run gives the
same bits.
"""

from functools import partial

import torch
from torch import Tensor

from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs
from safeops_kernels.common import hardware, l2norm, recurrent, varlen
from safeops_kernels.common.gate import cumsum_dtype
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.launch import launcher
from safeops_kernels.common.padding import gather_states, honouring_status
from safeops_kernels.common.primitives import INTERPRETED, or_absent
from safeops_kernels.common.state_io import row_arguments
from safeops_kernels.common.tile_io import (
    QKV,
    allocate,
    strided,
    as_input,
    as_output,
    copy_back,
    read_qkv,
    with_known_strides,
)
from safeops_kernels.delta import chunk_bwd, configs, gates_bwd, gates_fwd, layout, wy
from safeops_kernels.delta.chunk_scan import delta_chunk_bwd_states, delta_chunk_fwd
from safeops_kernels.delta.scans import tiles_for
from safeops_kernels.delta.segments import count_segments
from safeops_kernels.delta.state_passing import pass_states

_GATED_HEADS, _FINISHED_SLOTS = 8, 16
WY = True


def forward(inputs: LinearInputs, outputs: LinearOutputs) -> None:
    if not recurrent.suits(inputs):
        honouring_status(_chunk_forward, inputs, outputs)
        return
    recurrent.forward(inputs, outputs)
    if inputs.wy is not None:
        _fill_wy(inputs)  # for the backward pass, which always goes by chunks


@launcher
def _fill_wy(inputs: LinearInputs) -> None:
    _transform(inputs, read_qkv(inputs))


def _uses_gluon(gpu: hardware.Hardware, inputs: LinearInputs) -> bool:
    """Whether the kernels in `hopper` serve this call. The interpreter can't run Gluon."""
    fits = inputs.v.dtype == torch.bfloat16 and inputs.state_shape.K <= 128
    return fits and gpu.generation == 9 and gpu.fits_large_tiles and not INTERPRETED


def _transform(inputs: LinearInputs, tokens: QKV, *, reuse: bool = False) -> layout.Chunked:
    """Fill the WY buffer, `inputs.wy` or a new one. With `reuse`, a given one is filled already."""
    v, K, packed, gpu = inputs.v, inputs.state_shape.K, inputs.packed, hardware.describe(inputs.v.device)
    (_, length, heads, _), config = v.shape, configs.choose(gpu, v.dtype, K)
    chunk, size = config.chunk, configs.wy_bytes(v, packed, config.chunk)
    buffer = v.new_empty(size, dtype=torch.uint8) if inputs.wy is None else inputs.wy
    slots = heads * configs.count_chunks(v, packed, chunk)
    middle = slots * 2 * chunk * chunk * v.dtype.itemsize
    matrices = buffer[:middle].view(v.dtype).view(slots, 2, chunk, chunk)
    gates = buffer[middle:size].view(cumsum_dtype(v.dtype)).view(slots, configs.GATES, chunk)
    row = varlen.plan_segments(inputs, length)
    chunked = layout.Chunked(inputs, config, row, tokens, gates, matrices)
    if reuse and inputs.wy is not None:
        return chunked

    shared = chunked.arguments | {"matrices": matrices, "scale": inputs.scale, "K": K}
    shared["BLOCK_K"] = configs.block_k_for(K)
    given_gates = strided("bth", log_decay=inputs.log_decay, beta=inputs.beta)
    gates_fwd.delta_gates_fwd[(slots // heads * cdiv(heads, _GATED_HEADS),)](
        **chunked.sizes,
        **given_gates | {"log_decay": or_absent(inputs.log_decay)},
        gates=gates,
        C=chunk,
        HEADS=_GATED_HEADS,
    )
    first = with_known_strides(shared) | {"L2NORM": inputs.qk_l2norm}
    if _uses_gluon(gpu, inputs) and WY:
        from safeops_kernels.delta.hopper.wy import PROGRAMS, REGISTERS, delta_wy_fwd_hopper

        members = configs.members_of(inputs.group)
        programs = min(slots // members, PROGRAMS * gpu.multiprocessors)
        delta_wy_fwd_hopper[(programs,)](**first, members=members, maxnreg=REGISTERS)
    else:
        wy.delta_wy_fwd[(slots,)](**first, C=chunk, maxnreg=config.wy_registers)
    wy.delta_wy_finish[(cdiv(slots, _FINISHED_SLOTS),)](**shared, C=chunk, SLOTS=_FINISHED_SLOTS)
    if size < len(buffer):
        buffer[size:].zero_()  # an op's result must be the same on every run
    return chunked


def _schedule(inputs: LinearInputs, directions: int) -> configs.Schedule:
    (batch, length, heads, _), (K, V, _), v = inputs.v.shape, inputs.state_shape, inputs.v
    decays = inputs.log_decay is not None
    job = configs.Job(v.dtype, K, V, length, heads, directions, batch, inputs.packed, decays)
    return configs.schedule(hardware.describe(v.device), job)


def _scan_launch(chunked: layout.Chunked, schedule: configs.Schedule) -> tuple[int, dict[str, object]]:
    """The programs for one direction, and the keywords of a kernel that scans segments."""
    row, tiles = chunked.row, tiles_for(chunked, schedule.scan)
    count = count_segments(row.batch, row.length, chunked.inputs.packed, schedule.segment_length)
    return count * row.heads * tiles.blocks, chunked.arguments | {
        "L": schedule.segment_length,
        "R": schedule.parts,
        "vs": chunked.tokens.v,
        "matrices": chunked.matrices,
        "TILES": tiles,
        "num_warps": schedule.scan.warps,
    }


@launcher
def _chunk_forward(inputs: LinearInputs, outputs: LinearOutputs) -> None:
    chunked, schedule = _transform(inputs, read_qkv(inputs)), _schedule(inputs, 1)
    initial, rows = or_absent(inputs.initial_state), row_arguments(inputs)
    if inputs.state_rows is not None and schedule.segment_length < chunked.row.length:
        # One segment would read a state while another overwrites it.
        initial, rows["sources"] = gather_states(initial, inputs.state_rows.sources), None
    (boundaries,) = pass_states(chunked, schedule, (chunked.tokens.v, initial))
    out, (programs, arguments) = as_output(outputs.out), _scan_launch(chunked, schedule)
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
    inputs: LinearInputs,
    outputs: LinearOutputs | None,
    d_out: Tensor,
    d_final: Tensor | None,
    gradients: LinearGradients,
) -> None:
    batch, length, heads, _ = d_out.shape
    d_decay = d_out.new_empty(batch, heads, length, dtype=torch.float32).mT
    d_beta = d_decay.new_empty(batch, heads, length).mT
    _chunk_backward(inputs, d_out, d_final, gradients._replace(log_decay=d_decay, beta=d_beta))
    for target, found in (gradients.log_decay, d_decay), (gradients.beta, d_beta):
        if target is not None:
            target.copy_(found.sum_to_size(target.shape))


@launcher
def _chunk_backward(
    inputs: LinearInputs, d_out: Tensor, d_final: Tensor | None, gradients: LinearGradients
) -> None:
    """Both gates' gradients must be float32, and laid out in memory as [B, H, T]."""
    given, do, (K, V, _) = read_qkv(inputs), as_input(d_out), inputs.state_shape
    chunked, schedule = _transform(inputs, given, reuse=True), _schedule(inputs, 2)
    initial, d_final = or_absent(inputs.initial_state), or_absent(d_final)
    boundaries, d_boundaries = pass_states(chunked, schedule, (given.v, initial), (do, d_final))

    slots, chunk, members = chunked.slots, chunked.config.chunk, configs.members_of(inputs.group)
    found, errors = l2norm.new_gradients(gradients, inputs.group // members), allocate(d_out)
    # The scans store every chunk's state and its gradient, padded to their whole tiles.
    scan, blocks = tiles_for(chunked, schedule.scan), chunked.config.gradients
    rows, columns = scan.blocks * scan.BLOCK_V, scan.BLOCK_K
    states, d_states = (inputs.v.new_empty(slots, rows, columns) for _ in range(2))
    shared = {"dos": do, "es": errors, "dvs": found.v, "states": states, "d_states": d_states}
    programs, arguments = _scan_launch(chunked, schedule)
    delta_chunk_bwd_states[(2 * programs,)](
        **arguments,
        **shared,
        initial=initial,
        boundaries=boundaries,
        d_final=d_final,
        d_boundaries=d_boundaries,
        d_initial=or_absent(gradients.initial_state),
    )

    tiles = chunk_bwd.Tiles(
        K=K,
        V=V,
        C=chunk,
        BLOCK_K=blocks.block_k,
        BLOCK_V=min(blocks.block_v, max(64, next_power_of_2(V))),
        state_rows=rows,
        state_columns=columns,
        l2norm=inputs.qk_l2norm,
        normalizes=scan.normalizes,
    )
    gpu, kernel = hardware.describe(d_out.device), chunk_bwd.delta_chunk_bwd[(slots // members,)]
    parts = gates_bwd.Parts()
    if _uses_gluon(gpu, inputs) and V <= 128:
        from safeops_kernels.delta.hopper.chunk_bwd import PARTS, WORKERS, delta_chunk_bwd_hopper

        programs, parts = min(slots // members, gpu.multiprocessors), PARTS
        kernel = partial(delta_chunk_bwd_hopper[(programs,)], num_warps=WORKERS)
    partials = d_out.new_empty(slots, gates_bwd.PARTIALS.value, parts.room, chunk, dtype=torch.float32)
    kernel(
        **with_known_strides(chunked.arguments | shared | {"dqs": found.q, "dks": found.k}),
        members=members,
        partials=partials,
        scale=inputs.scale,
        TILES=tiles,
    )
    gates_bwd.delta_gates_bwd[(slots,)](
        **chunked.sizes,
        gates=chunked.gates,
        partials=partials,
        d_log_decay=gradients.log_decay,
        d_beta=gradients.beta,
        C=chunk,
        PARTS=parts,
        FOLDS=not scan.normalizes,
        num_warps=1,
    )
    varlen.fill_gradients(chunked.row, found, gradients)
    l2norm.backward(None, found, gradients)
