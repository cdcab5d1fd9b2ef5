"""The forward and backward passes with a decay for each channel. Their kernels run in this order:

    varlen_plan              for packed sequences
    channel_wy_fwd           The backward pass runs it again, so that nothing is saved for it.
    delta_segment_map        if time is split, and then delta_state_passing
    delta_chunk_fwd          the forward pass itself; or for the backward pass, the rest:
    delta_chunk_bwd_states   each chunk's state and its gradient, and dv
    channel_chunk_bwd        the other gradients, for all chunks at once
    varlen_fill              for packed sequences
    l2norm_gqa_bwd           for the sum over a GQA group

A forward pass over a few tokens is fused_recurrent_fwd.
"""

import torch
from torch import Tensor

from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs
from safeops_kernels.common import hardware, l2norm, recurrent, tile_io, varlen
from safeops_kernels.common.gate import cumsum_dtype
from safeops_kernels.common.launch import launcher
from safeops_kernels.common.padding import honouring_status
from safeops_kernels.common.tile_io import Tokens, as_input, as_output, with_known_strides
from safeops_kernels.delta import chunk_scan, configs, hopper
from safeops_kernels.delta.channel import widened
from safeops_kernels.delta.channel.chunk_bwd import channel_chunk_bwd
from safeops_kernels.delta.channel.configs import TILES
from safeops_kernels.delta.channel.wy import channel_wy_fwd
from safeops_kernels.delta.layout import Chunked, Decayed


def forward(inputs: LinearInputs, outputs: LinearOutputs) -> None:
    if recurrent.suits(inputs):
        recurrent.forward(inputs, outputs)
    else:
        honouring_status(_chunk_forward, inputs, outputs)


def _transform(inputs: LinearInputs, *, keeps: bool) -> tuple[Chunked, Tokens]:
    """All that the scans read, and the log decay as the kernels read it."""
    assert inputs.log_decay is not None
    v, (_, length, heads, _), K = inputs.v, inputs.v.shape, inputs.state_shape.K
    config, erases = (
        configs.choose(hardware.describe(v.device), v.dtype, K),
        inputs.beta is not None,
    )
    chunk, whole_k, tiles = config.chunk, configs.block_k_for(K), TILES[v.dtype, erases]
    slots, gs = heads * configs.count_chunks(v, inputs.packed, chunk), as_input(inputs.log_decay)
    readers, writers = (tile_io.allocate(inputs.k, heads=heads) for _ in range(2))
    erasers = tile_io.allocate(inputs.k, heads=heads) if erases else writers
    decayed = Decayed(
        readers, writers, erasers, v.new_empty(slots, 2, whole_k, dtype=torch.float32)
    )
    chunked = Chunked(
        inputs,
        config,
        varlen.plan_segments(inputs, length),
        tile_io.read_qkv(inputs),
        gates=v.new_empty(slots, configs.GATES, chunk, dtype=cumsum_dtype(v.dtype)),
        matrices=v.new_empty(slots, 2, chunk, chunk),
        decayed=decayed,
    )
    channel_wy_fwd[(slots,)](
        **with_known_strides(chunked.arguments | decayed._asdict() | {"gs": gs}),
        **tile_io.strided("bth", beta=inputs.beta),
        matrices=chunked.matrices,
        scale=inputs.scale,
        L2NORM=inputs.qk_l2norm,
        K=K,
        C=chunk,
        LEVELS=chunk.bit_length() - 1,
        BLOCK_K=min(tiles.wy_block_k, whole_k),
        WHOLE_K=whole_k,
        AHEAD=tiles.ahead,
        STAGES=tiles.stages,
        KEEPS=keeps,
        maxnreg=tiles.wy_registers,
    )
    return chunked, gs


@launcher
def _chunk_forward(inputs: LinearInputs, outputs: LinearOutputs) -> None:
    if widened.is_needed(inputs):
        widened.forward(_chunk_forward, inputs, outputs)
    else:
        chunk_scan.forward(_transform(inputs, keeps=False)[0], outputs)


@launcher
def backward(
    inputs: LinearInputs,
    outputs: LinearOutputs | None,
    d_out: Tensor,
    d_final: Tensor | None,
    gradients: LinearGradients,
) -> None:
    if widened.is_needed(inputs):
        wide, d_wide, found = widened.prepare_backward(_chunk_forward, inputs, d_out, gradients)
        _chunk_backward(wide, d_wide, d_final, found)
        widened.narrow_gradients(found, gradients)
    else:
        _chunk_backward(inputs, d_out, d_final, gradients)


def _chunk_backward(
    inputs: LinearInputs, d_out: Tensor, d_final: Tensor | None, gradients: LinearGradients
) -> None:
    chunked, gs = _transform(inputs, keeps=True)
    found = l2norm.new_gradients(gradients, inputs.group)
    scan, stored = chunk_scan.backward(chunked, d_out, d_final, gradients, found.v)
    dgs = None if gradients.log_decay is None else as_output(gradients.log_decay)
    tensors = stored | {"gs": gs, "dqs": found.q, "dks": found.k, "dgs": dgs}
    config, gpu = TILES[inputs.v.dtype, scan.erases], hardware.describe(d_out.device)
    arguments = with_known_strides(chunked.arguments | tensors)
    arguments |= tile_io.strided("bth", d_beta=gradients.beta)
    arguments["TILES"] = chunk_scan.gradient_tiles(scan, config.gradients, inputs.qk_l2norm)
    if scan.BLOCK_K == 128 and hopper.serves(gpu, d_out.dtype, scan.K, scan.V):
        from safeops_kernels.delta.channel.hopper_bwd import WARPS, channel_chunk_bwd_hopper

        programs, totals = min(chunked.slots, gpu.multiprocessors), chunked.scan_arguments["totals"]
        channel_chunk_bwd_hopper[(programs,)](
            **arguments, totals=totals, LATE=config.late, num_warps=WARPS
        )
    else:
        channel_chunk_bwd[(chunked.slots,)](**arguments, LEVELS=scan.C.bit_length() - 1)
    if dgs is not None and gradients.log_decay is not None:
        tile_io.copy_back(dgs, gradients.log_decay)
    varlen.fill_gradients(chunked.row, found, gradients)
    l2norm.backward(None, found, gradients)
