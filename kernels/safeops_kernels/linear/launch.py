"""The forward and backward passes of linear attention. Their kernels run in this order:

    varlen_plan              for packed sequences, finds each segment's spans
    l2norm_fwd               in the backward pass, with qk_l2norm
    linear_normalize_bwd     in the backward pass, with normalize
    linear_decay_cumsum      with log_decay
    linear_segment_state     if time is split, and then linear_state_passing
    linear_chunk_fwd         the pass itself; or linear_chunk_bwd
    linear_decay_bwd_*       if log_decay needs a gradient
    varlen_fill              for packed sequences
    l2norm_gqa_bwd           in the backward pass, with qk_l2norm or GQA

So a plain call is one launch each way. A forward pass over a few tokens is fused_recurrent_fwd
alone. No kernel uses atomics: every run gives the same bits.
"""

import torch
from torch import Tensor

from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs
from safeops_kernels.common import hardware, l2norm, recurrent, varlen
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.launch import launcher
from safeops_kernels.common.padding import gather_states, honouring_status
from safeops_kernels.common.primitives import or_absent
from safeops_kernels.common.state_io import row_arguments
from safeops_kernels.common.tile_io import as_input, as_output, copy_back, read_qkv
from safeops_kernels.linear import configs, decay, decay_bwd, normalize
from safeops_kernels.linear.chunk_bwd import DQ, DV, Backward, Scans, States, run_scans
from safeops_kernels.linear.chunk_fwd import linear_chunk_fwd
from safeops_kernels.linear.state_passing import Source, pass_states

SMALLEST_DIVISOR = 2.0**-40


def forward(inputs: LinearInputs, outputs: LinearOutputs) -> None:
    if recurrent.suits(inputs):
        recurrent.forward(inputs, outputs)
    else:
        honouring_status(_chunk_forward, inputs, outputs)


@launcher
def _chunk_forward(inputs: LinearInputs, outputs: LinearOutputs) -> None:
    (batch, length, heads, _), shape = inputs.v.shape, inputs.state_shape
    gpu = hardware.describe(inputs.v.device)
    crowded = inputs.normalize or (inputs.qk_l2norm and inputs.log_decay is not None)
    widest = configs.for_scan(gpu, inputs, transposed=False, accumulators=crowded)
    config, step = configs.schedule(gpu, widest, batch * heads, length, shape.V, inputs.packed)
    segments, blocks = varlen.plan_segments(inputs, step), cdiv(shape.V, config.block_v)
    q, k, v = read_qkv(inputs)
    decays, out = decay.cumsum(inputs, segments), as_output(outputs.out)

    initial, rows = or_absent(inputs.initial_state), row_arguments(inputs)
    if inputs.state_rows is not None and (step < length or (inputs.normalize and blocks > 1)):
        # One program would read a state, or its sum of keys, while another overwrites it.
        initial, rows["sources"] = gather_states(initial, inputs.state_rows.sources), None
    boundaries, _ = pass_states(
        inputs, segments, decays, Source(k, v, initial), l2norm=inputs.qk_l2norm
    )
    linear_chunk_fwd[(segments.tasks * blocks,)](
        **segments.arguments,
        **config.arguments,
        **rows,
        qs=q,
        ks=k,
        vs=v,
        os=out,
        initial=initial,
        boundaries=boundaries,
        final=or_absent(outputs.final_state),
        decays=decays,
        denominators=outputs.denominator,
        scale=inputs.scale,
        eps=inputs.eps,
        group=inputs.group,
        SHAPE=shape,
        L2NORM=inputs.qk_l2norm,
    )
    varlen.fill_outputs(segments, inputs, outputs._replace(out=out.data))
    copy_back(out, outputs.out)


def backward(
    inputs: LinearInputs,
    outputs: LinearOutputs | None,
    d_out: Tensor,
    d_final: Tensor | None,
    gradients: LinearGradients,
) -> None:
    if inputs.normalize and inputs.v.dtype == torch.float16:
        _backward_in_float32(inputs, d_out, d_final, gradients)
        return
    d_gate, coarse = gradients.log_decay, inputs.normalize and inputs.v.dtype == torch.bfloat16
    if coarse and d_gate is not None and d_gate.ndim == 1:
        # The scan for each head would narrow the state, and lose what normalize leaves of it.
        per_token = d_gate.new_empty(d_out.shape[:3], dtype=torch.float32)
        backward(inputs, outputs, d_out, d_final, gradients._replace(log_decay=per_token))
        d_gate.copy_(per_token.sum((0, 1)))
        return

    # The scans hold the state's gradient divided by scale.
    if d_final is not None:
        if abs(inputs.scale) < SMALLEST_DIVISOR:
            d_out, inputs = d_out * inputs.scale, inputs._replace(scale=1.0)
        d_final = d_final / inputs.scale
    _chunk_backward(inputs, outputs, d_out, d_final, gradients)
    if gradients.initial_state is not None:
        gradients.initial_state.mul_(inputs.scale)


def _backward_in_float32(
    inputs: LinearInputs, d_out: Tensor, d_final: Tensor | None, gradients: LinearGradients
) -> None:
    """For normalize: d_out over a long sequence's denominators is far below float16's range."""
    q, k, v = inputs.q.float(), inputs.k.float(), inputs.v.float()
    dq, dk, dv, out = map(torch.empty_like, (q, k, v, v))
    inputs, (batch, length, heads, _) = inputs._replace(q=q, k=k, v=v), v.shape
    outputs = LinearOutputs(out, None, v.new_empty(batch, heads, length))
    forward(inputs, outputs)
    backward(inputs, outputs, d_out.float(), d_final, gradients._replace(q=dq, k=dk, v=dv))
    for target, source in (gradients.q, dq), (gradients.k, dk), (gradients.v, dv):
        target.copy_(source)


def _plan_scans(inputs: LinearInputs, accumulators: bool) -> tuple[Scans, Scans | None, int]:
    """The launch for dq and dk, dv's own unless it joins that, and the segments' length."""
    (batch, length, heads, _), shape = inputs.v.shape, inputs.state_shape
    gpu, count, packed = hardware.describe(inputs.v.device), batch * heads, inputs.packed
    # Only dq and dk hold the accumulators. dv joins their launch to share its reads, unless that
    # costs it wider tiles on a GPU that is full anyway. With decay, the reads are worth more.
    widest = configs.for_scan(gpu, inputs, transposed=True, accumulators=accumulators)
    own = configs.for_scan(gpu, inputs, transposed=False, accumulators=False)
    room = 3 * count <= gpu.multiprocessors
    joins = own.block_v == widest.block_v or room or inputs.log_decay is not None
    roles = 3 if shape.K == shape.V and joins else 2

    config, step = configs.schedule(gpu, widest, count * roles, length, shape.K, packed)
    if roles == 3:
        return Scans(DQ.value, roles, config), None, step
    if step < length:  # on its own, dv may need more segments to fill the GPU
        step = min(step, configs.schedule(gpu, own, count, length, shape.V, packed).segment_length)
    else:
        own = configs.narrowed(gpu, own, count, shape.V)
    return Scans(DQ.value, roles, config), Scans(DV.value, 1, own), step


@launcher
def _chunk_backward(
    inputs: LinearInputs,
    outputs: LinearOutputs | None,
    d_out: Tensor,
    d_final: Tensor | None,
    gradients: LinearGradients,
) -> None:
    """Fill `gradients`. d_final and the initial state's gradient are divided by scale."""
    (batch, length, heads, _), shape = inputs.v.shape, inputs.state_shape
    d_gate = gradients.log_decay
    per_token = d_gate is not None and d_gate.ndim == 3
    accumulators = per_token or inputs.normalize
    scans, dv_scan, step = _plan_scans(inputs, accumulators)
    segments, interval = varlen.plan_segments(inputs, step), configs.checkpoint_interval(inputs)

    given, do, dd = read_qkv(inputs), as_input(d_out), None
    tokens = l2norm.normalized_copies(inputs, given)
    if outputs is not None and outputs.denominator is not None:
        do, dd = normalize.backward(inputs, tokens, do, outputs.out, outputs.denominator)
    decays = decay.cumsum(inputs, segments)

    S = Source(tokens.k, tokens.v, or_absent(inputs.initial_state))
    G = Source(tokens.q, do, or_absent(d_final), or_absent(dd))
    round_like = scans.config if accumulators else None
    boundaries, d_boundaries = pass_states(inputs, segments, decays, S, G, round_like=round_like)
    states, dots = States(S.entering, boundaries), None
    d_states = States(G.entering, d_boundaries, or_absent(gradients.initial_state))
    if per_token:
        sizes = batch * ((length - 1) // interval), heads, shape.K, shape.columns
        kept, d_kept = (d_out.new_empty(sizes, dtype=torch.float32) for _ in range(2))
        states = states._replace(leaving=torch.empty_like(G.entering), checkpoints=kept)
        d_states = d_states._replace(checkpoints=d_kept)
        dots = kept.new_empty(scans.blocks(inputs), 2, batch, heads, length)

    backward = Backward(inputs, segments, tokens, do, dd, decays, states, d_states, dots, interval)
    found = l2norm.new_gradients(gradients, inputs.group)
    run_scans(backward, scans, found)
    if dv_scan is not None:
        run_scans(backward._replace(d_denominators=None, dots=None), dv_scan, found)
    if d_gate is not None and dots is not None:
        decay_bwd.per_token(backward, dots, d_gate)
    elif d_gate is not None:
        decay_bwd.per_head(backward, d_gate)
    varlen.fill_gradients(segments, found, gradients)
    l2norm.backward(given if inputs.qk_l2norm else None, found, gradients)
