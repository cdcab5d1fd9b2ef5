"""The forward and backward passes of the delta rule. Their kernels run in this order:

    l2norm_fwd               with qk_l2norm
    varlen_plan              for packed sequences
    delta_wy_fwd             the WY (UT) transform of every chunk, unless the forward pass kept it
    delta_chunk_fwd          the forward pass itself; or in the backward pass, each chunk's state
    delta_chunk_bwd_state    the gradient of each chunk's state, and dv
    delta_chunk_bwd          dq and dk, for all chunks at once
    delta_gates_bwd          the gradients of log_decay and beta
    varlen_fill              for packed sequences
    l2norm_gqa_bwd           in the backward pass, with qk_l2norm or GQA

A forward pass over a few tokens is fused_recurrent_fwd. No kernel uses atomics: every run gives the
same bits.
"""

import torch
from torch import Tensor

from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs, StateShape
from safeops_kernels.common import l2norm, recurrent, varlen
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.launch import launcher
from safeops_kernels.common.padding import honouring_status
from safeops_kernels.common.primitives import ABSENT, or_absent
from safeops_kernels.common.state_io import row_arguments
from safeops_kernels.common.tile_io import allocate, as_input, as_output, copy_back, read_qkv
from safeops_kernels.delta import chunk_bwd, configs, wy
from safeops_kernels.delta.chunk_bwd import PARTIALS
from safeops_kernels.delta.chunk_fwd import delta_chunk_fwd, run_scan


def forward(inputs: LinearInputs, outputs: LinearOutputs) -> None:
    if not recurrent.suits(inputs):
        honouring_status(_chunk_forward, inputs, outputs)
        return
    recurrent.forward(inputs, outputs)
    if inputs.wy is not None:
        _fill_wy(inputs)  # for the backward pass, which always goes by chunks


@launcher
def _fill_wy(inputs: LinearInputs) -> None:
    wy.transform(inputs, l2norm.forward(inputs, read_qkv(inputs)))


@launcher
def _chunk_forward(inputs: LinearInputs, outputs: LinearOutputs) -> None:
    chunked = wy.transform(inputs, l2norm.forward(inputs, read_qkv(inputs)))
    out = as_output(outputs.out)
    run_scan(
        delta_chunk_fwd,
        chunked,
        vs=chunked.tokens.v,
        outs=out,
        initial=or_absent(inputs.initial_state),
        final=or_absent(outputs.final_state),
        states=None,
        **row_arguments(inputs),
    )
    varlen.fill_outputs(chunked.segments, inputs, outputs._replace(out=out.data))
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
    given, do, shape = read_qkv(inputs), as_input(d_out), inputs.state_shape
    chunked = wy.transform(inputs, l2norm.forward(inputs, given), reuse=True)
    found, errors = l2norm.new_gradients(inputs, gradients), allocate(d_out)
    config, slots = chunked.config, chunked.slots

    # The two scans store every chunk's state and its gradient, padded to their whole tiles.
    value_rows = cdiv(shape.V, config.scan.block_v) * config.scan.block_v
    padded = StateShape(configs.block_k_for(shape.K), value_rows, value_rows)
    states, d_states = (inputs.v.new_empty(slots, padded.V, padded.K) for _ in range(2))
    run_scan(
        delta_chunk_fwd,
        chunked,
        vs=given.v,
        outs=errors,
        initial=or_absent(inputs.initial_state),
        final=ABSENT,
        states=states,
        **row_arguments(inputs),
    )
    run_scan(
        chunk_bwd.delta_chunk_bwd_state,
        chunked,
        dos=do,
        dvs=found.v,
        d_final=or_absent(d_final),
        d_initial=or_absent(gradients.initial_state),
        d_states=d_states,
    )

    blocks = cdiv(shape.K, config.gradients.block_k)
    partials = d_out.new_empty(slots, blocks, PARTIALS.value, config.chunk, dtype=torch.float32)
    chunk_bwd.delta_chunk_bwd[(slots * blocks,)](
        **chunked.arguments,
        dos=do,
        es=errors,
        dqs=found.q,
        dks=found.k,
        dvs=found.v,
        states=states,
        d_states=d_states,
        partials=partials,
        PADDED=padded,
        K=shape.K,
        V=shape.V,
        BLOCK_K=config.gradients.block_k,
        BLOCK_V=config.gradients.block_v,
    )
    d_gates = {"d_log_decay": gradients.log_decay, "d_beta": gradients.beta}
    chunk_bwd.delta_gates_bwd[(slots,)](
        **chunked.sizes, **d_gates, partials=partials, BLOCKS=blocks, num_warps=1
    )
    varlen.fill_gradients(chunked.segments, found, gradients)
    l2norm.backward(inputs, given, found, gradients)
