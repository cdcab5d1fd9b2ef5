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


def _in_chunks(inputs: LinearInputs) -> Chunked:
    """With new buffers for all that the scans read."""
    v, (_, length, heads, _), K = inputs.v, inputs.v.shape, inputs.state_shape.K
    config = configs.choose(hardware.describe(v.device), v.dtype, K)
    slots = heads * configs.count_chunks(v, inputs.packed, chunk := config.chunk)
    readers, writers = (tile_io.allocate(inputs.k, heads=heads) for _ in range(2))
    erasers = writers if inputs.beta is None else tile_io.allocate(inputs.k, heads=heads)
    totals = v.new_empty(slots, 2, configs.block_k_for(K), dtype=torch.float32)
    return Chunked(
        inputs,
        config,
        varlen.plan_segments(inputs, length),
        tile_io.read_qkv(inputs),
        gates=v.new_empty(slots, configs.GATES, chunk, dtype=cumsum_dtype(v.dtype)),
        matrices=v.new_empty(slots, 2, chunk, chunk),
        decayed=Decayed(readers, writers, erasers, totals),
    )


def _transform(chunked: Chunked, *, for_backward: bool) -> Tokens:
    """Fill those buffers. Returns the log decay, as the kernels read it."""
    inputs, decayed, chunk = chunked.inputs, chunked.decayed, chunked.config.chunk
    assert inputs.log_decay is not None
    assert decayed is not None
    gs = as_input(inputs.log_decay)
    channel_wy_fwd[(chunked.slots,)](
        **with_known_strides(chunked.arguments | decayed._asdict() | {"gs": gs}),
        **tile_io.strided("bth", beta=inputs.beta),
        matrices=chunked.matrices,
        scale=inputs.scale,
        L2NORM=inputs.qk_l2norm,
        K=inputs.state_shape.K,
        C=chunk,
        LEVELS=chunk.bit_length() - 1,
        BLOCK_K=TILES[inputs.v.dtype].wy_block_k,
        WHOLE_K=decayed.totals.shape[2],
        FOR_BACKWARD=for_backward,
    )
    return gs


@launcher
def _chunk_forward(inputs: LinearInputs, outputs: LinearOutputs) -> None:
    if widened.is_needed(inputs):
        widened.forward(_chunk_forward, inputs, outputs)
    else:
        _transform(chunked := _in_chunks(inputs), for_backward=False)
        chunk_scan.forward(chunked, outputs)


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
    gs = _transform(chunked := _in_chunks(inputs), for_backward=True)
    found = l2norm.new_gradients(gradients, inputs.group)
    scan, stored = chunk_scan.backward(chunked, d_out, d_final, gradients, found.v)
    dgs = None if gradients.log_decay is None else as_output(gradients.log_decay)
    tensors = stored | {"gs": gs, "dqs": found.q, "dks": found.k, "dgs": dgs}
    blocks, gpu = TILES[inputs.v.dtype].gradients, hardware.describe(d_out.device)
    arguments = with_known_strides(chunked.arguments | tensors)
    arguments |= tile_io.strided("bth", d_beta=gradients.beta)
    arguments["TILES"] = chunk_scan.gradient_tiles(scan, blocks, inputs.qk_l2norm)
    if scan.BLOCK_K == 128 and hopper.serves(gpu, d_out.dtype, scan.K, scan.V):
        from safeops_kernels.delta.channel.hopper_bwd import WARPS, channel_chunk_bwd_hopper

        programs, totals = min(chunked.slots, gpu.multiprocessors), chunked.scan_arguments["totals"]
        channel_chunk_bwd_hopper[(programs,)](**arguments, totals=totals, num_warps=WARPS)
    else:
        channel_chunk_bwd[(chunked.slots,)](**arguments, LEVELS=scan.C.bit_length() - 1)
    if dgs is not None and gradients.log_decay is not None:
        tile_io.copy_back(dgs, gradients.log_decay)
    varlen.fill_gradients(chunked.row, found, gradients)
    l2norm.backward(None, found, gradients)
