"""The loops as torch's operators, on flat lists of tensors, with the operators' faults cured."""

from __future__ import annotations  # dynamo would trace those of nested functions

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from safeops._compat import loops as operators
from safeops._compat.loops import Leaves
from safeops._compat.tracing import Habits, Reads, rehearse
from safeops.loops import ops
from safeops.loops.trees import Structure, copies

T = TypeVar("T")
Step = Callable[[Leaves, Leaves], tuple[Leaves, Any]]
# An iteration of the compiled scan. It returns the carry, the ys, and each unrolled step's outputs.
Block = Callable[[Leaves, Leaves], tuple[Leaves, Leaves, Leaves]]
Kind = tuple[torch.dtype, bool]  # a tensor's dtype, and whether it needs a gradient


def scan(
    step: Step, init: Leaves, xs: Leaves, reverse: bool, unroll: int
) -> tuple[Leaves, Leaves, Structure]:
    if not init:  # the operator must carry something
        spare = [xs[0].new_zeros((), dtype=torch.float32)]
        _, ys, tree = scan(lambda carry, x: (carry, step([], x)[1]), spare, xs, reverse, unroll)
        return [], ys, tree
    init, xs = copies(init), copies([x.flip(0) if reverse else x for x in xs])

    def trial() -> tuple[tuple[Structure, list[Kind], list[Kind]], Leaves, Leaves]:
        first = [x[0] for x in xs]
        carry, new, y = _settle(lambda carry: step(carry, first), init)
        tree = Structure("fn's y", y)
        ys = tree.flatten(y)
        return (tree, _kinds(carry), _kinds(ys)), carry + first, copies(new + ys)

    (tree, kinds, y_kinds), habits, reads = rehearse(trial)
    training = _training(kinds + y_kinds)
    _check_habits("fn", habits, training)

    def flat_step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        carry, y = step(carry, x)
        return carry, tree.flatten(y)

    def run(block: Block, xs: Leaves) -> tuple[Leaves, Leaves]:
        if training:
            return _autocast_inside(_scan_with_grad, [block], init, xs, kinds, y_kinds)
        with torch.no_grad():
            return _scan(lambda carry, x: block(carry, x)[:2], init, xs, len(y_kinds))

    if unroll == 1:
        carry, ys = run(lambda carry, x: (*flat_step(carry, x), []), xs)
    else:
        carry, ys = _unrolled(run, flat_step, xs, unroll)
    if training:
        outputs = _prune(carry + ys, init + xs, reads, len(init))
        carry, ys = outputs[: len(init)], outputs[len(init) :]
    return carry, [y.flip(0) if reverse else y for y in ys], tree


def _unrolled(
    run: Callable[[Block, Leaves], tuple[Leaves, Leaves]], step: Step, xs: Leaves, unroll: int
) -> tuple[Leaves, Leaves]:
    """Run `step` over `xs`, with `unroll` steps an iteration.

    The padding goes first, where each dropped step repeats the first real one. At the end it
    would see a carry that no real step sees, and a NaN from that would reach the gradients.
    """
    length, device = xs[0].shape[0], xs[0].device
    steps = ops.blocks(length, unroll, device)

    def block(carry: Leaves, inputs: Leaves) -> tuple[Leaves, Leaves, Leaves]:
        real, *columns = inputs
        ys, marks = [], []
        for i in range(unroll):
            new, y = step(carry, [x[i] for x in columns])
            new, y = copies(new), copies(y)
            marks += new + y
            carry = [torch.where(real[i], a, b) for a, b in zip(new, carry, strict=True)]
            carry = copies(carry)
            ys.append(y)
        return carry, [torch.stack(column) for column in zip(*ys, strict=True)], marks

    carry, ys = run(block, [steps >= 0, *(x[steps.clamp(min=0)] for x in xs)])
    places = torch.arange(length, device=device) - steps[0, :1]
    return carry, [y[places // unroll, places % unroll] for y in ys]


def _scan_with_grad(
    block: Block, init: Leaves, xs: Leaves, kinds: list[Kind], y_kinds: list[Kind]
) -> tuple[Leaves, Leaves]:
    x_kinds = _kinds(xs)

    def float_step(carry: Leaves, inputs: Leaves) -> tuple[Leaves, Leaves]:
        new, y, marks = block(_from_floats(carry, kinds), _from_floats(inputs, x_kinds))
        outputs = ops.gate(_to_floats(new + y), marks)
        first, *rest = outputs[: len(new)]
        # torch 2.11 fails on an input whose gradient doesn't depend on some output's.
        return [ops.tie(first, carry + inputs), *rest], outputs[len(new) :]

    init, xs = _with_grad(_to_floats(init)), _with_grad(_to_floats(xs))
    carry, ys = _scan(float_step, init, xs, len(y_kinds))
    return _from_floats(carry, kinds), _from_floats(ys, y_kinds)


def _scan(step: Step, init: Leaves, xs: Leaves, y_count: int) -> tuple[Leaves, Leaves]:
    def copying_step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        carry, y = step(carry, x)
        if len(carry + y) == 1:  # inductor fails on a scan with one output
            y = [carry[0].new_zeros((), dtype=torch.float32)]
        return copies(carry), copies(y)

    carry, ys = operators.scan(copying_step, init, xs)
    return _apart(carry), ys[:y_count]


def while_loop(
    proceed: Callable[[Leaves], Tensor], step: Callable[[Leaves], Leaves], init: Leaves
) -> Leaves:
    init = copies(init)

    def trial() -> tuple[list[Kind], Leaves, Leaves]:
        proceed(init)
        carry, new, _ = _settle(lambda carry: (step(carry), None), init)
        # A result depends on the first carry too, since there may be no step.
        last = [torch.stack(pair) for pair in zip(new, carry, strict=True)]
        return _kinds(carry), carry, last

    kinds, habits, reads = rehearse(trial)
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
    last = _autocast_inside(_while_loop_with_grad, [proceed, step], init, kinds)
    return _prune(last, init, reads, len(init))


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
        return copies(ops.gate(_to_floats(step(_from_floats(copies(carry), kinds))), []))

    last = _while_loop(
        lambda carry: proceed(_from_floats(carry, kinds)),
        lambda carry: list(torch.cond(entered, float_step, lambda *x: copies(x), tuple(carry))),
        _with_grad(_to_floats(init)),
    )
    return _from_floats(last, kinds)


def _while_loop(
    proceed: Callable[[Leaves], Tensor], step: Callable[[Leaves], Leaves], init: Leaves
) -> Leaves:
    last = operators.while_loop(
        lambda *carry: proceed(list(carry)).clone(),
        lambda *carry: tuple(copies(step(list(carry)))),
        init,
    )
    return _apart(last)


def _apart(carry: Leaves) -> Leaves:
    """Where a step returns one tensor twice, inductor drops the copies, so the results alias."""
    dtypes = [x.dtype for x in carry]
    return [ops.clone(x) if x.dtype in dtypes[:i] else x for i, x in enumerate(carry)]


def _prune(outputs: Leaves, inputs: Leaves, reads: Reads | None, carried: int) -> Leaves:
    if reads is None:
        return outputs
    return list(ops.prune(outputs, inputs + reads.closures, reads.matrix, carried))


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


def _kinds(tensors: Leaves) -> list[Kind]:
    return [(x.dtype, x.requires_grad) for x in tensors]


def _training(kinds: list[Kind]) -> bool:
    return torch.is_grad_enabled() and any(needs_grad for _, needs_grad in kinds)


def _settle(step: Callable[[Leaves], tuple[Leaves, T]], carry: Leaves) -> tuple[Leaves, Leaves, T]:
    """A carry and the step's results, once the need for a gradient has spread as far as it will."""
    while True:
        carry = [x.view_as(x) for x in carry]  # each with an autograd node of its own
        new, y = step(carry)
        spread = [a if a.requires_grad else b for a, b in zip(new, carry, strict=True)]
        if _kinds(spread) == _kinds(carry):
            return carry, new, y
        carry = spread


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
