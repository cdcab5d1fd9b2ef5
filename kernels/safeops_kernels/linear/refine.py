"""Corrects the gradient of normalize's denominators, by one step of iterative refinement.

With dn and dd the gradients of the numerator and the denominator, dd_t = −dn_t · out_t, and

    dq_t = scale · Σ_j decay_tj k_j (dn_t · v_j + dd_t)

The part that all values share cancels in each bracket. An error in dd doesn't, and is multiplied
by the whole sum of keys, so `out` in bfloat16 is too coarse to give it. But scaling q changes
`out` only through eps, which makes q_t · dq_t = −eps · dd_t. A trial sweep finds how far that is
missed, and the miss over the denominator is the error in dd.
"""

import torch
from torch import Tensor

from safeops_kernels.args import LinearInputs
from safeops_kernels.common import hardware, varlen
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.primitives import ABSENT, or_absent
from safeops_kernels.linear import sweep, tiles
from safeops_kernels.linear.carry import Source, carry
from safeops_kernels.linear.decay import sum_decays
from safeops_kernels.linear.tokens import Tokens


def refine(
    problem: LinearInputs,
    tokens: tuple[Tokens, Tokens, Tokens, Tokens],
    denominator: Tensor,
    d_denominator: Tensor,
) -> None:
    """Update `d_denominator` in place. tokens is (q, k, v, dn), as the sweeps take them."""
    batch, length, heads, _ = problem.v.shape
    key_dim, value_dim, _ = shape = problem.state_shape
    gpu, dtype = hardware.describe(problem.v.device), problem.v.dtype
    widest = tiles.choices(gpu, dtype, value_dim, key_dim).laden
    chosen, step = tiles.schedule(gpu, widest, batch * heads, length, key_dim, problem.packed)
    cuts = varlen.cut(problem.v, problem.cu_seqlens, step)
    decays = sum_decays(cuts, problem.log_decay, dtype)

    (q, k, v, _), initial, carried = tokens, or_absent(problem.initial_state), ABSENT
    if step < length:
        sources, summing = (
            [Source(k, v, initial, ABSENT)],
            tiles.for_carry(gpu, dtype, shape, chosen),
        )
        (carried,) = carry(cuts, sources, decays, shape, summing, exact=True)
    states, blocks = (
        sweep.Direction(initial, carried, ABSENT, ABSENT),
        cdiv(key_dim, chosen.block_v),
    )
    residuals = denominator.new_empty(blocks, batch, heads, length)
    sweep.backward[(batch * cuts.per_row * heads * blocks,)](
        *(*cuts, *tokens, q, k, v),  # nothing is stored in the last three
        *(states, states, decays, d_denominator, None, residuals),
        *(batch * heads * length, problem.scale, heads // problem.q.shape[2]),
        *(sweep.DQ.value, 1, blocks),
        SHAPE=shape,
        SPAN=0,
        **chosen.arguments,
    )
    missed = torch.add(residuals.sum(0), d_denominator, alpha=problem.eps)
    d_denominator.addcdiv_(missed, denominator, value=-1)
