"""The forward and backward passes of the delta rule. Their kernels run in this order:

    varlen_plan              for packed sequences
    delta_gates_fwd          These three fill the WY buffer, with the UT transform of every chunk.
    delta_wy_fwd             The backward pass skips them if the forward pass kept it.
    delta_wy_finish
    delta_segment_map        if time is split, and then delta_state_passing
    delta_chunk_fwd          the forward pass itself; or for the backward pass, the rest:
    delta_chunk_bwd_states   each chunk's state and its gradient, and dv
    delta_chunk_bwd          dq and dk, for all chunks at once
    delta_gates_bwd          the gradients of log_decay and beta
    varlen_fill              for packed sequences
    l2norm_gqa_bwd           only to finish the sum over a GQA group of more than four heads

A forward pass over a few tokens is fused_recurrent_fwd. No two programs add to one place, so every
run gives the same bits.
"""

from functools import partial

import torch
from torch import Tensor

from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs
from safeops_kernels.common import hardware, l2norm, recurrent, tile_io, varlen
from safeops_kernels.common.gate import cumsum_dtype
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.launch import launcher
from safeops_kernels.common.padding import honouring_status
from safeops_kernels.common.primitives import or_absent
from safeops_kernels.common.tile_io import with_known_strides
from safeops_kernels.delta import (
    chunk_bwd,
    chunk_scan,
    configs,
    gates_bwd,
    gates_fwd,
    hopper,
    task,
    wy,
)
from safeops_kernels.delta.layout import Chunked

_GATED_HEADS, _FINISHED_SLOTS = 8, 16  # that one program takes


def forward(inputs: LinearInputs, outputs: LinearOutputs) -> None:
    if not recurrent.suits(inputs):
        honouring_status(_chunk_forward, inputs, outputs)
        return
    recurrent.forward(inputs, outputs)
    if inputs.wy is not None:
        _fill_wy(inputs)  # for the backward pass, which always goes by chunks


@launcher
def _fill_wy(inputs: LinearInputs) -> None:
    _transform(_in_chunks(inputs))


def _in_chunks(inputs: LinearInputs) -> Chunked:
    """Its WY buffer is `inputs.wy`, or a new one."""
    v, (_, length, heads, _) = inputs.v, inputs.v.shape
    config = configs.choose(hardware.describe(v.device), v.dtype, inputs.state_shape.K)
    chunk, size = config.chunk, configs.wy_bytes(v, inputs.packed, config.chunk)
    buffer = v.new_empty(size, dtype=torch.uint8) if inputs.wy is None else inputs.wy
    slots = heads * configs.count_chunks(v, inputs.packed, chunk)
    middle = slots * 2 * chunk * chunk * v.dtype.itemsize
    matrices = buffer[:middle].view(v.dtype).view(slots, 2, chunk, chunk)
    gates = buffer[middle:size].view(cumsum_dtype(v.dtype)).view(slots, configs.GATES, chunk)
    row = varlen.plan_segments(inputs, length)
    return Chunked(inputs, config, row, tile_io.read_qkv(inputs), gates, matrices)


def _transform(chunked: Chunked) -> None:
    """Fill the WY buffer."""
    inputs, slots, heads, chunk = (
        chunked.inputs,
        chunked.slots,
        chunked.row.heads,
        chunked.config.chunk,
    )
    given_gates = tile_io.strided("bth", log_decay=inputs.log_decay, beta=inputs.beta)
    gates_fwd.delta_gates_fwd[(slots // heads * cdiv(heads, _GATED_HEADS),)](
        **chunked.sizes,
        **given_gates | {"log_decay": or_absent(inputs.log_decay)},
        gates=chunked.gates,
        C=chunk,
        HEADS=_GATED_HEADS,
    )
    K, gpu = inputs.state_shape.K, hardware.describe(inputs.v.device)
    shared = chunked.arguments | {"matrices": chunked.matrices, "scale": inputs.scale}
    shared |= {"K": K, "BLOCK_K": configs.block_k_for(K)}
    if hopper.serves(gpu, inputs.v.dtype, K):
        from safeops_kernels.delta.hopper.wy import PROGRAMS, REGISTERS, delta_wy_fwd_hopper

        members = configs.members_of(inputs.group)
        delta_wy_fwd_hopper[(min(slots // members, PROGRAMS * gpu.multiprocessors),)](
            **with_known_strides(shared),
            members=members,
            L2NORM=inputs.qk_l2norm,
            maxnreg=REGISTERS,
        )
    else:
        registers = chunked.config.wy_registers
        wy.delta_wy_fwd[(slots,)](**shared, C=chunk, L2NORM=inputs.qk_l2norm, maxnreg=registers)
    wy.delta_wy_finish[(cdiv(slots, _FINISHED_SLOTS),)](**shared, C=chunk, SLOTS=_FINISHED_SLOTS)
    size = configs.wy_bytes(inputs.v, inputs.packed, chunk)
    if inputs.wy is not None and size < len(inputs.wy):
        inputs.wy[size:].zero_()  # an op's result must be the same on every run


@launcher
def _chunk_forward(inputs: LinearInputs, outputs: LinearOutputs) -> None:
    _transform(chunked := _in_chunks(inputs))
    chunk_scan.forward(chunked, outputs)


def backward(
    inputs: LinearInputs,
    outputs: LinearOutputs | None,
    d_out: Tensor,
    d_final: Tensor | None,
    gradients: LinearGradients,
) -> None:
    d_decay = wanted = gradients.log_decay
    if wanted is None or wanted.ndim == 1:
        d_decay = d_out.new_empty(d_out.shape[:3], dtype=torch.float32)
    _chunk_backward(inputs, d_out, d_final, gradients._replace(log_decay=d_decay))
    if wanted is not None and d_decay is not None and wanted.ndim == 1:
        wanted.copy_(d_decay.sum((0, 1)))


@launcher
def _chunk_backward(
    inputs: LinearInputs, d_out: Tensor, d_final: Tensor | None, gradients: LinearGradients
) -> None:
    """It fills in both gates' gradients for each token."""
    chunked = _in_chunks(inputs)
    if inputs.wy is None:
        _transform(chunked)
    found = l2norm.new_gradients(gradients, inputs.group // configs.members_of(inputs.group))
    tiles, stored = chunk_scan.backward(chunked, d_out, d_final, gradients, found.v)
    _differentiate(chunked, tiles, stored | {"dqs": found.q, "dks": found.k}, gradients)
    varlen.fill_gradients(chunked.row, found, gradients)
    l2norm.backward(None, found, gradients)


def _differentiate(
    chunked: Chunked, scan: task.Tiles, tensors: dict[str, object], gradients: LinearGradients
) -> None:
    """The gradients of q, k and the gates, from what the scans have stored."""
    inputs, slots, blocks = chunked.inputs, chunked.slots, chunked.config.gradients
    members, gpu = configs.members_of(inputs.group), hardware.describe(inputs.v.device)
    kernel, parts = chunk_bwd.delta_chunk_bwd[(slots // members,)], gates_bwd.Parts()
    if hopper.serves(gpu, inputs.v.dtype, scan.K, scan.V):
        from safeops_kernels.delta.hopper.chunk_bwd import PARTS, WORKERS, delta_chunk_bwd_hopper

        programs, parts = min(slots // members, gpu.multiprocessors), PARTS
        kernel = partial(delta_chunk_bwd_hopper[(programs,)], num_warps=WORKERS)
    sums = slots, gates_bwd.PARTIALS.value, parts.room, scan.C
    partials = inputs.v.new_empty(sums, dtype=torch.float32)
    kernel(
        **with_known_strides(chunked.arguments | tensors),
        members=members,
        partials=partials,
        scale=inputs.scale,
        TILES=chunk_scan.gradient_tiles(scan, blocks, inputs.qk_l2norm),
    )
    gates_bwd.delta_gates_bwd[(slots,)](
        **chunked.sizes,
        gates=chunked.gates,
        partials=partials,
        **tile_io.strided("bth", d_log_decay=gradients.log_decay, d_beta=gradients.beta),
        C=scan.C,
        PARTS=parts,
        FOLDS=not scan.normalizes,
        FLOAT16=inputs.v.dtype == torch.float16,
        num_warps=1,
    )
