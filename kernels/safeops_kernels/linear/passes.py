"""The forward and backward passes: which kernels run, in what order.

    segments.cut         for packed sequences, finds each segment's pieces
    rows                 l2norm; in the backward pass, undoes normalize's division
    decay.sum_decays     with log_decay
    carry                if time is cut, the state at each cut
    sweep                the pass itself
    decay_gradient       if log_decay needs one
    rows                 sums dq and dk over grouped heads, and goes back through l2norm

So a plain call is one launch each way. No kernel uses atomics: every run gives the same bits.
"""

from functools import partial

import torch
from torch import Tensor

from safeops_kernels import hardware
from safeops_kernels.hardware import cdiv
from safeops_kernels.linear import decay_gradient, recurrent, rows, segments, sweep, tiles, tokens
from safeops_kernels.linear.carry import Source, carry
from safeops_kernels.linear.decay import sum_decays
from safeops_kernels.linear.problem import Gradients, Outputs, Problem
from safeops_kernels.linear.sweep import Direction
from safeops_kernels.primitives import absent, launching_on

SPAN = 1024  # tokens between the marks that `decay_gradient` reads
SMALLEST_DIVISOR = 2.0**-40


def _or_absent(x: Tensor | None) -> Tensor:
    return absent(torch.float32) if x is None else x


def _state_shape(problem: Problem) -> tuple[int, int, int]:
    value_dim = problem.v.shape[3]
    return problem.q.shape[3], value_dim, value_dim + problem.normalize


def _count_packed(problem: Problem) -> int:
    return 0 if problem.cu_seqlens is None else problem.cu_seqlens.shape[0] - 1


def _choose(problem: Problem, choices: tiles.Choices, holds_more: bool) -> tiles.Tiles:
    # Keeping float16 in range takes the registers that decay needs.
    decays_in_float16 = problem.log_decay is not None and problem.v.dtype == torch.float16
    return choices.laden if holds_more or problem.normalize or decays_in_float16 else choices.lean


def forward(problem: Problem, outputs: Outputs, eps: float) -> None:
    few = problem.cu_seqlens is None and problem.v.shape[1] <= recurrent.MOST_TOKENS
    launching_on(problem.v, recurrent.forward if few else _forward, problem, outputs, eps)


def _forward(problem: Problem, outputs: Outputs, eps: float) -> None:
    batch, length, heads, _ = problem.v.shape
    key_dim, value_dim, _ = shape = _state_shape(problem)
    gpu = hardware.describe(problem.v.device)
    choices = tiles.choices(gpu, problem.v.dtype, key_dim, value_dim)
    widest = _choose(problem, choices, holds_more=False)
    plan = tiles.schedule(gpu, widest, batch * heads, length, value_dim, _count_packed(problem))
    cuts = segments.cut(problem.v, problem.cu_seqlens, plan.segment_length)

    q, k, v = map(tokens.readable, problem[:3])
    if problem.qk_l2norm:
        q, k = rows.l2norm(q), rows.l2norm(k)
    decays = sum_decays(cuts, problem.log_decay, problem.v.dtype)
    initial, out = _or_absent(problem.initial_state), tokens.writable(outputs.out)
    (carried,) = carry(
        cuts, [Source(k, v, initial, _or_absent(None))], decays, shape, choices.summing
    )
    sweep.forward[(batch * cuts.per_row * heads * cdiv(value_dim, plan.tiles.block_v),)](
        *cuts,
        *(q, k, v, out),
        *(initial, carried, _or_absent(outputs.final_state)),
        *(decays, outputs.denominator, problem.scale, eps),
        heads // problem.q.shape[2],
        SHAPE=shape,
        **plan.tiles.arguments,
    )

    if problem.cu_seqlens is not None:
        segments.fill_uncovered(cuts, out.data[0], rows_are_tokens=True)
        if outputs.denominator is not None:
            segments.fill_uncovered(
                cuts, outputs.denominator.permute(2, 1, 0), rows_are_tokens=True
            )
        if outputs.final_state is not None:
            segments.fill_uncovered(cuts, outputs.final_state.flatten(2), rows_are_tokens=False)
    tokens.deliver(out, outputs.out)


def backward(
    problem: Problem,
    outputs: Outputs | None,
    d_out: Tensor,
    d_final: Tensor | None,
    gradients: Gradients,
) -> None:
    """`outputs` are the forward pass's, and are needed only with normalize."""
    if outputs is not None and problem.v.dtype == torch.float16:
        # d_out over a long sequence's denominators is far below float16's range.
        q, k, v = (x.float() for x in problem[:3])
        wide = Gradients(*map(torch.empty_like, (q, k, v)), *gradients[3:])
        outputs = outputs._replace(out=outputs.out.float())
        backward(problem._replace(q=q, k=k, v=v), outputs, d_out.float(), d_final, wide)
        for target, source in zip(gradients[:3], wide[:3], strict=True):
            target.copy_(source)
    else:
        launching_on(problem.v, _backward, problem, outputs, d_out, d_final, gradients)


def _backward(
    problem: Problem,
    outputs: Outputs | None,
    d_out: Tensor,
    d_final: Tensor | None,
    gradients: Gradients,
) -> None:
    batch, length, heads, _ = problem.v.shape
    key_dim, value_dim, _ = shape = _state_shape(problem)
    dtype, group, scale = problem.v.dtype, heads // problem.q.shape[2], problem.scale
    if d_final is not None:  # G is held divided by scale
        if abs(scale) < SMALLEST_DIVISOR:
            d_out, scale = d_out * scale, 1.0
        d_final = d_final / scale
    per_token = gradients.log_decay is not None and gradients.log_decay.ndim == 3

    # dq and dk hold the state transposed. When it is square, dv shares their tiles and launch.
    gpu = hardware.describe(problem.v.device)
    roles = 3 if key_dim == value_dim else 2
    widest = _choose(problem, tiles.choices(gpu, dtype, value_dim, key_dim), holds_more=per_token)
    sweeps = batch * heads * roles
    plan = tiles.schedule(gpu, widest, sweeps, length, key_dim, _count_packed(problem))
    cuts = segments.cut(problem.v, problem.cu_seqlens, plan.segment_length)
    upright = tiles.choices(gpu, dtype, key_dim, value_dim)

    q, k, v, do = raw = tuple(map(tokens.readable, (*problem[:3], d_out)))
    if problem.qk_l2norm:
        q, k = rows.l2norm(q), rows.l2norm(k)
    d_denominator = None
    if outputs is not None:
        assert outputs.denominator is not None
        do, d_denominator = rows.undivide(do, tokens.readable(outputs.out), outputs.denominator)
    decays = sum_decays(cuts, problem.log_decay, dtype)
    sources = [
        Source(k, v, _or_absent(problem.initial_state), _or_absent(None)),
        Source(q, do, _or_absent(d_final), _or_absent(d_denominator)),
    ]
    carried = carry(cuts, sources, decays, shape, upright.summing)

    blocks = cdiv(key_dim, plan.tiles.block_v)
    dots, final_state, marks = None, None, [None, None]
    if per_token:
        new = partial(d_out.new_empty, dtype=torch.float32)
        dots = new(blocks, 2, 2, batch, heads, length)
        final_state = None if d_final is None else torch.empty_like(d_final)
        marks = [new(batch * ((length - 1) // SPAN), heads, key_dim, shape[2]) for _ in marks]
    directions = (
        Direction(sources[0].entering, carried[0], *map(_or_absent, (final_state, marks[0]))),
        Direction(sources[1].entering, carried[1], *map(_or_absent, (gradients[3], marks[1]))),
    )
    dq, dk, dv = results = tuple(map(tokens.writable, gradients[:3]))
    if group > 1:
        dq, dk = (tokens.allocate(x, heads) for x in gradients[:2])

    def launch(
        chosen: tiles.Tiles, width: int, first: int, count: int, *extras: Tensor | None
    ) -> None:
        blocks = cdiv(width, chosen.block_v)
        sweep.backward[(batch * cuts.per_row * heads * count * blocks,)](
            *cuts,
            *(q, k, v, do, dq, dk, dv),
            *(*directions, decays, *extras, batch * heads * length),
            *(scale, group, first, count, blocks),
            SHAPE=shape,
            SPAN=SPAN,
            **chosen.arguments,
        )

    launch(plan.tiles, key_dim, sweep.DQ.value, roles, d_denominator, dots)
    if roles == 2:
        chosen = _choose(problem, upright, holds_more=False)
        launch(chosen, value_dim, sweep.DV.value, 1, None, None)

    if problem.log_decay is not None and gradients.log_decay is not None and decays is not None:
        if dots is not None:
            decay_gradient.for_each_token(
                cuts, problem.log_decay, gradients.log_decay, dots, directions, shape, SPAN, scale
            )
        else:
            if d_denominator is not None:
                v = tokens.with_column(v, value_dim, 1.0)
                do = tokens.with_column(do, value_dim, d_denominator.mT)
            total = decay_gradient.for_each_head(
                cuts, (q, k, v, do), directions, decays, shape, upright.laden
            )
            gradients.log_decay.copy_(total * scale)
    if gradients.initial_state is not None:
        gradients.initial_state.mul_(scale)

    if problem.cu_seqlens is not None:
        for x in (dq, dk, dv):
            segments.fill_uncovered(cuts, x.data[0], rows_are_tokens=True)
        if (x := gradients.log_decay) is not None:
            x = x.permute(1, 2, 0) if per_token else x.view(1, -1, 1)
            segments.fill_uncovered(cuts, x, rows_are_tokens=per_token)
        if gradients.initial_state is not None:
            segments.fill_uncovered(cuts, gradients.initial_state.flatten(2), rows_are_tokens=False)
    if group > 1 or problem.qk_l2norm:
        for parts, source, result in zip((dq, dk), raw, results, strict=False):
            rows.gather_gradient(parts, source if problem.qk_l2norm else None, result)
    for result, gradient in zip(results, gradients[:3], strict=True):
        tokens.deliver(result, gradient)
