"""The loops as torch's operators, on flat lists of tensors, with the operators' faults cured."""

from __future__ import annotations  # dynamo would trace those of nested functions

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safeops._compat import loops as operators
from safeops._compat.loops import Leaves
from safeops.loops import ops
from safeops.loops.trees import Structure

Step = Callable[[Leaves, Leaves], tuple[Leaves, Any]]


def scan(
    step: Step, init: Leaves, xs: Leaves, reverse: bool, unroll: int
) -> tuple[Leaves, Leaves, Structure]:
    def trial() -> tuple[Structure, bool]:
        carry, y = step(_copies(init), [x[0] for x in xs])
        tree = Structure("fn's y", y)
        return tree, _needs_grad([*init, *carry, *tree.flatten(y)])

    tree, training = operators.rehearse(trial)

    def flat_step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        carry, y = step(carry, x)
        return carry, tree.flatten(y)

    if training:
        init = _with_grad(init)
    if reverse:
        xs = [x.flip(0) for x in xs]
    if unroll == 1:
        carry, ys = _scan(flat_step, init, xs)
    else:
        carry, ys = _scan_blocks(flat_step, init, xs, unroll)
    return carry, [y.flip(0) if reverse else y for y in ys], tree


def _scan(step: Step, init: Leaves, xs: Leaves) -> tuple[Leaves, Leaves]:
    # The operator needs a carry.
    spare = [] if init else [xs[0].new_zeros((), dtype=torch.int64)]

    def copying_step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        new, y = step(carry[: len(init)], x)
        return _copies(new + carry[len(init) :]), _copies(y)

    carry, ys = operators.scan(copying_step, _copies(init + spare), _copies(xs))
    return carry[: len(init)], ys


def _scan_blocks(step: Step, init: Leaves, xs: Leaves, unroll: int) -> tuple[Leaves, Leaves]:
    """`unroll` steps an iteration.

    The padding goes first, where each dropped step repeats the first real one. At the end it
    would see a carry that no real step sees, and a NaN from that would reach the gradients.
    """
    length, device = xs[0].shape[0], xs[0].device
    steps = ops.blocks(length, unroll, device)

    def block(carry: Leaves, inputs: Leaves) -> tuple[Leaves, Leaves]:
        real, *columns = inputs
        ys = []
        for i in range(unroll):
            new, y = step(carry, [x[i] for x in columns])
            carry = [torch.where(real[i], a, b) for a, b in zip(new, carry, strict=True)]
            ys.append(y)
        return carry, [torch.stack(column) for column in zip(*ys, strict=True)]

    carry, ys = _scan(block, init, [steps >= 0, *(x[steps.clamp(min=0)] for x in xs)])
    places = torch.arange(length, device=device) - steps[0, 0]
    return carry, [y[places // unroll, places % unroll] for y in ys]


def while_loop(
    proceed: Callable[[Leaves], Tensor], step: Callable[[Leaves], Leaves], init: Leaves
) -> Leaves:
    def trial() -> bool:
        proceed(_copies(init))
        return _needs_grad(init + step(_copies(init)))

    def cond(*carry: Tensor) -> Tensor:
        return proceed(list(carry)).clone()

    def body(*carry: Tensor) -> tuple[Tensor, ...]:
        return tuple(_copies(step(list(carry))))

    if not operators.rehearse(trial):
        with torch.no_grad():
            return operators.while_loop(cond, body, _copies(init))

    # After no iteration, the operator's backward still differentiates one. Masking its result
    # wouldn't do: cond may be all that keeps that step from a NaN or an index out of range.
    entered = cond(*init)

    def guarded_body(*carry: Tensor) -> tuple[Tensor, ...]:
        # torch.cond can't be differentiated if it also returns integers.
        floats = iter(_step_if(entered, step, list(carry), floating=True))
        with torch.no_grad():
            others = iter(_step_if(entered, step, list(carry), floating=False))
        return tuple(next(floats if x.is_floating_point() else others) for x in carry)

    return operators.while_loop(cond, guarded_body, _copies(_with_grad(init)))


def _step_if(
    flag: Tensor, step: Callable[[Leaves], Leaves], carry: Leaves, floating: bool
) -> Leaves:
    """The floating-point tensors or else the others, from `step(carry) if flag else carry`."""

    def part(tensors: Leaves) -> Leaves:
        return [x for x in tensors if x.is_floating_point() == floating]

    if not part(carry):
        return []
    return list(torch.cond(flag, lambda: _copies(part(step(carry))), lambda: _copies(part(carry))))


def _copies(tensors: Leaves) -> Leaves:
    """The operators refuse tensors that alias each other, and a carry whose strides change."""
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


def _needs_grad(tensors: Leaves) -> bool:
    return torch.is_grad_enabled() and any(x.requires_grad for x in tensors)


def _with_grad(init: Leaves) -> Leaves:
    """The operators pass no gradient from step to step through a carry that starts without one."""
    return [
        ops.require_grad(x)
        if (x.is_floating_point() or x.is_complex()) and not x.requires_grad
        else x
        for x in init
    ]
