"""The loops as torch's operators, on flat lists of tensors, with the operators' faults cured."""

from __future__ import annotations  # dynamo would trace those of nested functions

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from safeops._compat import loops as operators
from safeops._compat.loops import Leaves
from safeops._compat.tracing import Habits, rehearse
from safeops.loops import ops
from safeops.loops.trees import Structure

T = TypeVar("T")
Step = Callable[[Leaves, Leaves], tuple[Leaves, Any]]
Kind = tuple[torch.dtype, bool]  # a tensor's dtype, and whether it needs a gradient


def scan(
    step: Step, init: Leaves, xs: Leaves, reverse: bool, unroll: int
) -> tuple[Leaves, Leaves, Structure]:
    if not init:  # the operator must carry something
        spare = [xs[0].new_zeros((), dtype=torch.float32)]
        _, ys, tree = scan(lambda carry, x: (carry, step([], x)[1]), spare, xs, reverse, unroll)
        return [], ys, tree
    init, xs = _copies(init), _copies([x.flip(0) if reverse else x for x in xs])

    def trial() -> tuple[Structure, list[Kind], list[Kind]]:
        kinds, y = _settle(lambda carry: step(carry, [x[0] for x in xs]), init)
        tree = Structure("fn's y", y)
        return tree, kinds, _kinds(tree.flatten(y))

    (tree, kinds, y_kinds), habits = rehearse(trial)
    training = _training(kinds + y_kinds)
    _check_habits("fn", habits, training)

    def flat_step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        carry, y = step(carry, x)
        return carry, tree.flatten(y)

    def run(step: Step, xs: Leaves) -> tuple[Leaves, Leaves]:
        if training:
            return _autocast_inside(_scan_with_grad, [step], init, xs, kinds, y_kinds)
        with torch.no_grad():
            return _scan(step, init, xs)

    carry, ys = run(flat_step, xs) if unroll == 1 else _unrolled(run, flat_step, xs, unroll)
    return carry, [y.flip(0) if reverse else y for y in ys], tree


def _unrolled(
    run: Callable[[Step, Leaves], tuple[Leaves, Leaves]], step: Step, xs: Leaves, unroll: int
) -> tuple[Leaves, Leaves]:
    """`run(step, xs)`, with `unroll` steps an iteration.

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
            carry = _copies(carry)
            ys.append(y)
        return carry, [torch.stack(column) for column in zip(*ys, strict=True)]

    carry, ys = run(block, [steps >= 0, *(x[steps.clamp(min=0)] for x in xs)])
    places = torch.arange(length, device=device) - steps[0, :1]
    return carry, [y[places // unroll, places % unroll] for y in ys]


def _scan_with_grad(
    step: Step, init: Leaves, xs: Leaves, kinds: list[Kind], y_kinds: list[Kind]
) -> tuple[Leaves, Leaves]:
    x_kinds = _kinds(xs)

    def float_step(carry: Leaves, inputs: Leaves) -> tuple[Leaves, Leaves]:
        new, y = step(_from_floats(carry, kinds), _from_floats(inputs, x_kinds))
        first, *rest = _to_floats(new)
        # torch 2.11 fails on an input whose gradient doesn't depend on some output's.
        return [ops.tie(first, carry + inputs), *rest], _to_floats(y)

    carry, ys = _scan(float_step, _with_grad(_to_floats(init)), _with_grad(_to_floats(xs)))
    return _from_floats(carry, kinds), _from_floats(ys, y_kinds)


def _scan(step: Step, init: Leaves, xs: Leaves) -> tuple[Leaves, Leaves]:
    def copying_step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        carry, y = step(carry, x)
        return _copies(carry), _copies(y)

    return operators.scan(copying_step, init, xs)


def while_loop(
    proceed: Callable[[Leaves], Tensor], step: Callable[[Leaves], Leaves], init: Leaves
) -> Leaves:
    init = _copies(init)

    def trial() -> list[Kind]:
        proceed(init)
        return _settle(lambda carry: (step(carry), None), init)[0]

    kinds, habits = rehearse(trial)
    training = _training(kinds)
    _check_habits("cond and body", habits, training)
    if not training:
        with torch.no_grad():
            return _while_loop(proceed, step, init)
    if habits.draws_random_numbers:
        raise NotImplementedError(
            "A compiled while_loop can't differentiate a step that draws random numbers: its "
            "backward would draw others. Draw them before the loop, or use scan."
        )
    return _autocast_inside(_while_loop_with_grad, [proceed, step], init, kinds)


def _while_loop_with_grad(
    proceed: Callable[[Leaves], Tensor],
    step: Callable[[Leaves], Leaves],
    init: Leaves,
    kinds: list[Kind],
) -> Leaves:
    """After no iteration, the operator's backward still differentiates one, so that one is skipped.

    Masking its result wouldn't do: cond may be all that keeps it from a NaN or a bad index.
    """
    entered = proceed(init).clone()

    def float_step(*carry: Tensor) -> Leaves:
        return _copies(_to_floats(step(_from_floats(_copies(carry), kinds))))

    last = _while_loop(
        lambda carry: proceed(_from_floats(carry, kinds)),
        lambda carry: list(torch.cond(entered, float_step, lambda *x: _copies(x), tuple(carry))),
        _with_grad(_to_floats(init)),
    )
    return _from_floats(last, kinds)


def _while_loop(
    proceed: Callable[[Leaves], Tensor], step: Callable[[Leaves], Leaves], init: Leaves
) -> Leaves:
    return operators.while_loop(
        lambda *carry: proceed(list(carry)).clone(),
        lambda *carry: tuple(_copies(step(list(carry)))),
        init,
    )


def _autocast_inside(
    loop: Callable[..., T], functions: list[Callable[..., Any]], *arguments: Any
) -> T:
    """`loop(*functions, *arguments)`, with autocast on in the functions alone.

    Around an operator it also applies to the backward, and there with its default dtype.
    """
    for device in ("cpu", "cuda", "mps", "xpu"):
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            functions = [_under_autocast(function, device, dtype) for function in functions]
            with torch.autocast(device, dtype, enabled=False):
                return _autocast_inside(loop, functions, *arguments)
    return loop(*functions, *arguments)


def _under_autocast(
    function: Callable[..., T], device: str, dtype: torch.dtype
) -> Callable[..., T]:
    def call(*arguments: Any) -> T:
        with torch.autocast(device, dtype, cache_enabled=False):
            return function(*arguments)

    return call


def _check_habits(name: str, habits: Habits, training: bool) -> None:
    if habits.mutates:
        raise ValueError(
            f"{name} must be pure, got a write in place to an argument or a closed-over tensor. "
            "Return a new tensor in the carry instead."
        )
    if training and habits.differentiates_complex:
        raise NotImplementedError(
            "A compiled loop can't differentiate complex tensors. "
            "Pass their real and imaginary parts as real tensors."
        )


def _copies(tensors: Sequence[Tensor]) -> Leaves:
    """The operators refuse tensors that alias each other, and a carry whose strides change."""
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


def _kinds(tensors: Leaves) -> list[Kind]:
    return [(x.dtype, x.requires_grad) for x in tensors]


def _training(kinds: list[Kind]) -> bool:
    return torch.is_grad_enabled() and any(needs_grad for _, needs_grad in kinds)


def _settle(step: Callable[[Leaves], tuple[Leaves, T]], carry: Leaves) -> tuple[list[Kind], T]:
    """The carry's kinds, and a y, once the need for a gradient has spread as far as it will."""
    while True:
        new, y = step(carry)
        new = [a if a.requires_grad else b for a, b in zip(new, carry, strict=True)]
        if _kinds(new) == _kinds(carry):
            return _kinds(carry), y
        carry = new


def _with_grad(init: Leaves) -> Leaves:
    """The operators pass no gradient from step to step through a carry that starts without one."""
    return [x if x.requires_grad else ops.require_grad(x) for x in init]


def _to_floats(tensors: Leaves) -> Leaves:
    """torch can't differentiate a scan or a cond that returns other dtypes, so they go in disguise.

    Integers and bools are cut into 16-bit digits along a new axis, which float32 holds exactly.
    """

    def disguise(x: Tensor) -> Tensor:
        if x.is_complex():
            return torch.stack([x.real, x.imag], -1)
        return ((x.long()[..., None] >> _digit_shifts(x.device)) & 0xFFFF).float()

    return [x if x.is_floating_point() else disguise(x) for x in tensors]


def _from_floats(tensors: Leaves, kinds: list[Kind]) -> Leaves:
    def reveal(x: Tensor, dtype: torch.dtype, needs_grad: bool) -> Tensor:
        x = x if needs_grad else x.detach()
        if dtype.is_floating_point:
            return x
        if dtype.is_complex:
            return torch.complex(x[..., 0], x[..., 1])
        return (x.long() << _digit_shifts(x.device)).sum(-1).to(dtype)

    return [reveal(x, *kind) for x, kind in zip(tensors, kinds, strict=True)]


def _digit_shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 64, 16, device=device)
