"""The forward and backward passes. Their kernels run in this order:

    varlen.cut         for packed sequences, finds each segment's pieces
    rows                 l2norm; in the backward pass, undoes normalize's division
    refine               in bfloat16, corrects the denominators' gradient
    decay.sum_decays     with log_decay
    carry                if time is cut, the state at each cut
    sweep                the pass itself
    decay_gradient       if log_decay needs one
    rows                 sums dq and dk over grouped heads, and goes back through l2norm

So a plain call is one launch each way. No kernel uses atomics: every run gives the same bits.
"""

from typing import TypeGuard

import torch
from torch import Tensor

from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs
from safeops_kernels.common import hardware, varlen
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.padding import gather_states
from safeops_kernels.common.primitives import ABSENT, launching_on, or_absent
from safeops_kernels.linear import recurrent, rows, sweep, tiles, tokens
from safeops_kernels.linear.carry import Source, carry
from safeops_kernels.linear.decay import sum_decays
from safeops_kernels.linear.gradients import differentiate

SMALLEST_DIVISOR = 2.0**-40


def forward(problem: LinearInputs, outputs: LinearOutputs) -> None:
    launch = recurrent.forward if recurrent.suits(problem) else _sweep_forward
    launching_on(problem.v, launch, problem, outputs)


def _sweep_forward(problem: LinearInputs, outputs: LinearOutputs) -> None:
    batch, length, heads, _ = problem.v.shape
    key_dim, value_dim, _ = shape = problem.state_shape
    gpu, dtype = hardware.describe(problem.v.device), problem.v.dtype
    choices = tiles.choices(gpu, dtype, key_dim, value_dim)
    widest = tiles.for_sweep(
        choices, dtype, decays=problem.log_decay is not None, laden=problem.normalize
    )
    chosen, step = tiles.schedule(gpu, widest, batch * heads, length, value_dim, problem.packed)
    cuts = varlen.cut(problem.v, problem.cu_seqlens, step)

    q, k, v = map(tokens.readable, problem[:3])
    if problem.qk_l2norm:
        q, k = rows.l2norm(q), rows.l2norm(k)
    decays = sum_decays(cuts, problem.log_decay, dtype)
    initial, carried, out = or_absent(problem.initial_state), ABSENT, tokens.writable(outputs.out)
    sources, targets = problem.rows
    blocks = cdiv(value_dim, chosen.block_v)
    if sources is not None and (step < length or (problem.normalize and blocks > 1)):
        # One program would read a state, or its sum of keys, while another overwrites it.
        initial, sources = gather_states(initial, sources), None
    if step < length:
        (carried,) = carry(cuts, [Source(k, v, initial, ABSENT)], decays, shape, choices.summing)
    sweep.forward[(batch * cuts.per_row * heads * blocks,)](
        *cuts,
        *(q, k, v, out),
        *(initial, carried, or_absent(outputs.final_state), sources, targets),
        *(decays, outputs.denominator, problem.scale, problem.eps),
        heads // problem.q.shape[2],
        SHAPE=shape,
        **chosen.arguments,
    )

    if problem.cu_seqlens is not None:
        varlen.fill_tokens(cuts, out.data[0])
        if outputs.denominator is not None:
            varlen.fill_tokens(cuts, outputs.denominator.permute(2, 1, 0))
        if outputs.final_state is not None and targets is None:
            varlen.fill_if_bad(cuts, outputs.final_state.flatten(2))
    tokens.deliver(out, outputs.out)


def backward(
    problem: LinearInputs,
    outputs: LinearOutputs | None,
    d_out: Tensor,
    d_final: Tensor | None,
    gradients: LinearGradients,
) -> None:
    """`outputs` are the forward pass's, and are needed only with normalize."""
    if outputs is not None and problem.v.dtype == torch.float16:
        _backward_in_float32(problem, d_out, d_final, gradients)
        return
    per_head = gradients.log_decay
    if outputs is not None and problem.v.dtype == torch.bfloat16 and _is_per_head(per_head):
        # The sweep for each head would narrow the state, and lose what normalize leaves of it.
        per_token = per_head.new_empty(d_out.shape[:3], dtype=torch.float32)
        backward(problem, outputs, d_out, d_final, gradients._replace(log_decay=per_token))
        per_head.copy_(per_token.sum((0, 1)))
        return

    # The sweeps hold the state's gradient divided by scale.
    if d_final is not None:
        if abs(problem.scale) < SMALLEST_DIVISOR:
            d_out, problem = d_out * problem.scale, problem._replace(scale=1.0)
        d_final = d_final / problem.scale
    launching_on(problem.v, differentiate, problem, outputs, d_out, d_final, gradients)
    if gradients.initial_state is not None:
        gradients.initial_state.mul_(problem.scale)


def _is_per_head(gradient: Tensor | None) -> TypeGuard[Tensor]:
    return gradient is not None and gradient.ndim == 1


def _backward_in_float32(
    problem: LinearInputs, d_out: Tensor, d_final: Tensor | None, gradients: LinearGradients
) -> None:
    """For normalize: d_out over a long sequence's denominators is far below float16's range."""
    q, k, v = (x.float() for x in problem[:3])
    dq, dk, dv, out = map(torch.empty_like, (q, k, v, v))
    problem = problem._replace(q=q, k=k, v=v)
    outputs = LinearOutputs(out, None, v.new_empty(v.shape[0], v.shape[2], v.shape[1]))
    forward(problem, outputs)
    backward(problem, outputs, d_out.float(), d_final, gradients._replace(q=dq, k=dk, v=dv))
    for target, source in zip(gradients[:3], (dq, dk, dv), strict=True):
        target.copy_(source)
