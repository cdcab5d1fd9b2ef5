"""Launches the backward pass: three sweeps, and what comes before and after them."""

from typing import NamedTuple

import torch
from torch import Tensor

from safeops_kernels.args import LinearGradients, LinearInputs, LinearOutputs
from safeops_kernels.common import hardware, varlen
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.primitives import ABSENT, or_absent
from safeops_kernels.linear import decay_gradient, rows, sweep, tiles, tokens
from safeops_kernels.linear.carry import Source, carry
from safeops_kernels.linear.decay import sum_decays
from safeops_kernels.linear.refine import refine
from safeops_kernels.linear.sweep import Direction
from safeops_kernels.linear.tokens import Tokens

SPAN = 1024  # tokens between the marks that `decay_gradient` reads
SPANS_IN_BFLOAT16 = 4  # its steps are so much finer than its tolerance that it needs fewer marks


class Launch(NamedTuple):
    """Sweeps that run side by side: `roles` of dq, dk and dv, from `first_role` on."""

    first_role: int
    roles: int
    blocks: int  # of the state's columns
    tiles: tiles.Tiles


def _plan(problem: LinearInputs, gpu: hardware.Hardware, laden: bool) -> tuple[list[Launch], int]:
    """The launches, and the segments' length."""
    batch, length, heads, value_dim = problem.v.shape
    key_dim, dtype, decays = problem.q.shape[3], problem.v.dtype, problem.log_decay is not None
    # dq and dk hold the state transposed, and all that is laden on it. dv joins their launch to
    # share its reads, unless that costs it wider tiles on a GPU that is full anyway. With decay,
    # the reads are worth more.
    transposed = tiles.choices(gpu, dtype, value_dim, key_dim)
    widest = tiles.for_sweep(transposed, dtype, decays=decays, laden=laden)
    upright = tiles.choices(gpu, dtype, key_dim, value_dim)
    own = tiles.for_sweep(upright, dtype, decays=decays, laden=False)
    room = 3 * batch * heads <= gpu.multiprocessors
    joins = own.block_v == widest.block_v or room or decays
    roles = 3 if key_dim == value_dim and joins else 2

    chosen, step = tiles.schedule(
        gpu, widest, batch * heads * roles, length, key_dim, problem.packed
    )
    launches = [Launch(sweep.DQ.value, roles, cdiv(key_dim, chosen.block_v), chosen)]
    if roles == 2:
        if step < length:  # on its own, dv may need more segments to fill the GPU
            alone = tiles.schedule(gpu, own, batch * heads, length, value_dim, problem.packed)
            step = min(step, alone.segment_length)
        else:
            own = tiles.narrowed(gpu, own, batch * heads, value_dim)
        launches.append(Launch(sweep.DV.value, 1, cdiv(value_dim, own.block_v), own))
    return launches, step


def differentiate(
    problem: LinearInputs,
    outputs: LinearOutputs | None,
    d_out: Tensor,
    d_final: Tensor | None,
    gradients: LinearGradients,
) -> None:
    """Fill `gradients`. d_final and the initial state's gradient are divided by scale."""
    batch, length, heads, _ = problem.v.shape
    key_dim, value_dim, columns = shape = problem.state_shape
    gpu, dtype = hardware.describe(problem.v.device), problem.v.dtype
    group = heads // problem.q.shape[2]
    per_token = gradients.log_decay is not None and gradients.log_decay.ndim == 3
    laden = per_token or problem.normalize
    launches, step = _plan(problem, gpu, laden)
    cuts = varlen.cut(problem.v, problem.cu_seqlens, step)
    span = SPAN * (SPANS_IN_BFLOAT16 if dtype == torch.bfloat16 and not problem.normalize else 1)

    q, k, v, do = given = tuple(map(tokens.readable, (*problem[:3], d_out)))
    if problem.qk_l2norm:
        q, k = rows.l2norm(q), rows.l2norm(k)
    d_denominator = None
    if outputs is not None and outputs.denominator is not None:
        do, d_denominator = rows.undivide(do, tokens.readable(outputs.out), outputs.denominator)
        if dtype == torch.bfloat16:
            refine(problem, (q, k, v, do), outputs.denominator, d_denominator)
    decays = sum_decays(cuts, problem.log_decay, dtype)

    entering = or_absent(problem.initial_state), or_absent(d_final)
    carried, final, marks, dots = [ABSENT, ABSENT], ABSENT, [ABSENT, ABSENT], None
    if step < length:
        sources = [
            Source(k, v, entering[0], ABSENT),
            Source(q, do, entering[1], or_absent(d_denominator)),
        ]
        summing = tiles.for_carry(gpu, dtype, shape, like=launches[0].tiles if laden else None)
        carried = carry(cuts, sources, decays, shape, summing, exact=laden)
    if per_token:
        final = torch.empty_like(entering[1])
        sizes = batch * ((length - 1) // span), heads, key_dim, columns
        marks = [d_out.new_empty(sizes, dtype=torch.float32) for _ in marks]
        dots = marks[0].new_empty(launches[0].blocks, 2, batch, heads, length)
    directions = (
        Direction(entering[0], carried[0], final, marks[0]),
        Direction(entering[1], carried[1], or_absent(gradients.initial_state), marks[1]),
    )

    dq, dk, dv = results = tuple(map(tokens.writable, gradients[:3]))
    if group > 1:
        dq, dk = (tokens.allocate(x, heads) for x in gradients[:2])
    for first_role, roles, blocks, chosen in launches:
        sweep.backward[(batch * cuts.per_row * heads * roles * blocks,)](
            *cuts,
            *(q, k, v, do, dq, dk, dv),
            *(*directions, decays),
            *((d_denominator, dots) if roles > 1 else (None, None)),
            *(None, batch * heads * length, problem.scale, group, first_role, roles, blocks),
            SHAPE=shape,
            SPAN=span,
            **chosen.arguments,
        )

    if dots is not None:
        decay_gradient.for_each_token(problem, cuts, dots, directions, span, gradients.log_decay)
    elif gradients.log_decay is not None:
        if d_denominator is not None:
            v = tokens.with_column(v, value_dim, 1.0)
            do = tokens.with_column(do, value_dim, d_denominator.mT)
        paired = tiles.choices(gpu, dtype, key_dim, columns).paired
        total = decay_gradient.for_each_head(
            problem, cuts, (q, k, v, do), directions, decays, paired
        )
        gradients.log_decay.copy_(total)
    if problem.cu_seqlens is not None:
        _fill(cuts, (dq, dk, dv), gradients)
    rows.deliver_gradients(problem, given, (dq, dk), results, gradients)


def _fill(cuts: varlen.Cuts, swept: tuple[Tokens, ...], gradients: LinearGradients) -> None:
    for x in swept:
        varlen.fill_tokens(cuts, x.data[0])
    if gradients.initial_state is not None:
        varlen.fill_if_bad(cuts, gradients.initial_state.flatten(2))
    if gradients.log_decay is not None and gradients.log_decay.ndim == 3:
        varlen.fill_tokens(cuts, gradients.log_decay.permute(1, 2, 0))
    elif gradients.log_decay is not None:
        varlen.fill_if_bad(cuts, gradients.log_decay.view(1, -1, 1))
