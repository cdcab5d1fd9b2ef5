"""The compiled loops: torch's operators on flat lists of tensors, with a workaround for each bug.

docs/loops.md lists the bugs. Dynamo traces all of this file. Each loop first makes a dry run of its
step, to learn the outputs' dtypes and which of them need a gradient.
"""

from __future__ import annotations  # or dynamo would trace nested functions' annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from safeops._compat.loops import StepInfo, dry_run, scan_operator
from safeops.loops import ops
from safeops.loops.pytrees import Leaves, Structure, copies

T = TypeVar("T")
Step = Callable[[Leaves, Leaves], tuple[Leaves, Any]]  # (carry, x) -> (carry, y)


class _Meta(NamedTuple):
    dtype: torch.dtype
    requires_grad: bool


class _Iteration(NamedTuple):
    """The result of one iteration of a compiled scan, which runs `unroll` steps."""

    carry: Leaves
    ys: Leaves
    step_outputs: Leaves  # of each of its steps, if it has several


_Iterate = Callable[[Leaves, Leaves], _Iteration]


def scan(
    step: Step, init: Leaves, xs: Leaves, reverse: bool, unroll: int
) -> tuple[Leaves, Leaves, Structure]:
    if not init:  # the operator must carry something
        spare = [xs[0].new_zeros((), dtype=torch.float32)]
        _, ys, tree = scan(lambda carry, x: (carry, step([], x)[1]), spare, xs, reverse, unroll)
        return [], ys, tree
    init, xs = copies(init), copies([x.flip(0) if reverse else x for x in xs])

    def first_step() -> tuple[tuple[Structure, list[_Meta], list[_Meta]], Leaves, Leaves]:
        first = [x[0] for x in xs]
        carry, new, y = _propagate_requires_grad(lambda carry: step(carry, first), init)
        tree = Structure("fn's y", y)
        ys = tree.flatten(y)
        return (tree, _metas(carry), _metas(ys)), carry + first, copies(new + ys)

    (tree, carry_metas, y_metas), info = dry_run(first_step)
    training = _is_training(carry_metas + y_metas)
    _check_effects("fn", info, training)

    def one_step(carry: Leaves, x: Leaves) -> _Iteration:
        carry, y = step(carry, x)
        return _Iteration(carry, tree.flatten(y), step_outputs=[])

    def run(iterate: _Iterate, xs: Leaves) -> tuple[Leaves, Leaves]:
        if training:
            return _autocast_inside(_scan_with_grad, [iterate], init, xs, carry_metas, y_metas)

        def plain_step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
            result = iterate(carry, x)
            return result.carry, result.ys

        with torch.no_grad():
            return _scan(plain_step, init, xs, len(y_metas))

    carry, ys = run(one_step, xs) if unroll == 1 else _unrolled(run, one_step, xs, unroll)
    if training:
        outputs = _prune(carry + ys, init + xs, info, len(init))
        carry, ys = outputs[: len(init)], outputs[len(init) :]
    return carry, [y.flip(0) if reverse else y for y in ys], tree


def _unrolled(
    run: Callable[[_Iterate, Leaves], tuple[Leaves, Leaves]],
    one_step: _Iterate,
    xs: Leaves,
    unroll: int,
) -> tuple[Leaves, Leaves]:
    """Scan over `xs` with `unroll` steps in each iteration.

    The padding goes first, where each dropped step repeats the first real one. At the end it
    would see a carry that no real step sees, and a NaN from that would reach the gradients.
    """
    length, device = xs[0].shape[0], xs[0].device
    steps = ops.step_indices(length, unroll, device)

    def iterate(carry: Leaves, inputs: Leaves) -> _Iteration:
        is_real, *columns = inputs
        ys, step_outputs = [], []
        for i in range(unroll):
            result = one_step(carry, [x[i] for x in columns])
            new, y = copies(result.carry), copies(result.ys)
            step_outputs += new + y
            carry = [torch.where(is_real[i], a, b) for a, b in zip(new, carry, strict=True)]
            carry = copies(carry)
            ys.append(y)
        stacks = [torch.stack(column) for column in zip(*ys, strict=True)]
        return _Iteration(carry, stacks, step_outputs)

    carry, ys = run(iterate, [steps >= 0, *(x[steps.clamp(min=0)] for x in xs)])
    padded = torch.arange(length, device=device) - steps[0, :1]  # each step's index, with padding
    return carry, [y[padded // unroll, padded % unroll] for y in ys]


def _scan_with_grad(
    iterate: _Iterate, init: Leaves, xs: Leaves, carry_metas: list[_Meta], y_metas: list[_Meta]
) -> tuple[Leaves, Leaves]:
    x_metas = _metas(xs)

    def float_step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        result = iterate(_from_floats(carry, carry_metas), _from_floats(x, x_metas))
        outputs = ops.mask_unused_nans(_to_floats(result.carry + result.ys), result.step_outputs)
        first, *rest = outputs[: len(carry)]
        # torch 2.11 fails on an input whose gradient doesn't depend on some output's.
        return [ops.tie(first, carry + x), *rest], outputs[len(carry) :]

    init, xs = _with_grad(_to_floats(init)), _with_grad(_to_floats(xs))
    carry, ys = _scan(float_step, init, xs, len(y_metas))
    return _from_floats(carry, carry_metas), _from_floats(ys, y_metas)


def _scan(step: Step, init: Leaves, xs: Leaves, y_count: int) -> tuple[Leaves, Leaves]:
    def copying_step(carry: Leaves, x: Leaves) -> tuple[Leaves, Leaves]:
        carry, y = step(carry, x)
        if len(carry + y) == 1:  # inductor fails on a scan with one output
            y = [carry[0].new_zeros((), dtype=torch.float32)]
        return copies(carry), copies(y)

    carry, ys = scan_operator(copying_step, init, xs)
    return _unalias(carry), ys[:y_count]


def while_loop(
    predicate: Callable[[Leaves], Tensor], step: Callable[[Leaves], Leaves], init: Leaves
) -> Leaves:
    init = copies(init)

    def first_step() -> tuple[list[_Meta], Leaves, Leaves]:
        predicate(init)
        carry, new, _ = _propagate_requires_grad(lambda carry: (step(carry), None), init)
        # A result depends on the first carry too, since there may be no step.
        last = [torch.stack(pair) for pair in zip(new, carry, strict=True)]
        return _metas(carry), carry, last

    metas, info = dry_run(first_step)
    training = _is_training(metas)
    _check_effects("cond and body", info, training)
    if not training:
        with torch.no_grad():
            return _while_loop(predicate, step, init)
    if info.draws_random_numbers:
        raise NotImplementedError(
            "A compiled while_loop can't differentiate a step that draws random numbers: its "
            "backward would draw others. Draw them before the loop, or use scan."
        )
    last = _autocast_inside(_while_loop_with_grad, [predicate, step], init, metas)
    return _prune(last, init, info, len(init))


def _while_loop_with_grad(
    predicate: Callable[[Leaves], Tensor],
    step: Callable[[Leaves], Leaves],
    init: Leaves,
    metas: list[_Meta],
) -> Leaves:
    """The operator differentiates one step even if it ran none, so a torch.cond skips that step.

    Masking the step's result isn't enough. The user's cond may be all that keeps the step from a
    NaN or a bad index.
    """
    entered = predicate(init).clone()

    def float_step(*carry: Tensor) -> Leaves:
        new = step(_from_floats(copies(carry), metas))
        return copies(ops.mask_unused_nans(_to_floats(new), marks=[]))

    last = _while_loop(
        lambda carry: predicate(_from_floats(carry, metas)),
        lambda carry: list(torch.cond(entered, float_step, lambda *x: copies(x), tuple(carry))),
        _with_grad(_to_floats(init)),
    )
    return _from_floats(last, metas)


def _while_loop(
    predicate: Callable[[Leaves], Tensor], step: Callable[[Leaves], Leaves], init: Leaves
) -> Leaves:
    last = torch.while_loop(
        lambda *carry: predicate(list(carry)).clone(),
        lambda *carry: tuple(copies(step(list(carry)))),
        tuple(init),
    )
    return _unalias(list(last))


def _unalias(carry: Leaves) -> Leaves:
    """Copy the results that may alias. They do under inductor if a step returns a tensor twice."""
    dtypes = [x.dtype for x in carry]
    return [ops.opaque_clone(x) if x.dtype in dtypes[:i] else x for i, x in enumerate(carry)]


def _prune(outputs: Leaves, inputs: Leaves, info: StepInfo, carried: int) -> Leaves:
    if info.dependencies is None:
        return outputs
    inputs = [*inputs, *info.closures]
    return list(ops.prune_unused_inputs(outputs, inputs, list(info.dependencies), carried))


def _autocast_inside(
    loop: Callable[..., T], functions: list[Callable[..., Any]], *arguments: Any
) -> T:
    """Call `loop(*functions, *arguments)` with autocast turned on inside the functions alone.

    Autocast around a loop operator would also apply to its backward, and with the default dtype.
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


def _check_effects(name: str, info: StepInfo, training: bool) -> None:
    if info.mutates:
        raise ValueError(
            f"{name} must be pure, got a write in place to an argument or a closed-over tensor. "
            "Return a new tensor in the carry instead."
        )
    if training and info.differentiates_complex:
        raise NotImplementedError(
            "A compiled loop can't differentiate complex tensors. "
            "Pass their real and imaginary parts as real tensors."
        )


def _metas(tensors: Leaves) -> list[_Meta]:
    return [_Meta(x.dtype, x.requires_grad) for x in tensors]


def _is_training(metas: list[_Meta]) -> bool:
    return torch.is_grad_enabled() and any(meta.requires_grad for meta in metas)


def _propagate_requires_grad(
    step: Callable[[Leaves], tuple[Leaves, T]], carry: Leaves
) -> tuple[Leaves, Leaves, T]:
    """Repeat a step until no more of the carry comes to need a gradient.

    Returns the carry that the last step was given, and that step's carry and y.
    """
    while True:
        carry = [x.view_as(x) for x in carry]  # gives each tensor an autograd node of its own
        new, y = step(carry)
        spread = [a if a.requires_grad else b for a, b in zip(new, carry, strict=True)]
        if [x.requires_grad for x in spread] == [x.requires_grad for x in carry]:
            return carry, new, y
        carry = spread


def _with_grad(init: Leaves) -> Leaves:
    """The operators pass no gradient from step to step through a carry that starts without one."""
    return [x if x.requires_grad else ops.require_grad(x) for x in init]


def _to_floats(tensors: Leaves) -> Leaves:
    """Encode tensors as floats. torch can't differentiate a scan or cond that returns other dtypes.

    Integers and bools are cut into 16-bit digits along a new axis, which float32 holds exactly.
    """

    def encode(x: Tensor) -> Tensor:
        if x.is_complex():
            return torch.stack([x.real, x.imag], -1)
        return ((x.long()[..., None] >> _digit_shifts(x.device)) & 0xFFFF).float()

    return [x if x.is_floating_point() else encode(x) for x in tensors]


def _from_floats(tensors: Leaves, metas: list[_Meta]) -> Leaves:
    def decode(x: Tensor, meta: _Meta) -> Tensor:
        x = x if meta.requires_grad else x.detach()
        if meta.dtype.is_floating_point:
            return x
        if meta.dtype.is_complex:
            return torch.complex(x[..., 0], x[..., 1])
        return (x.long() << _digit_shifts(x.device)).sum(-1).to(meta.dtype)

    return [decode(x, meta) for x, meta in zip(tensors, metas, strict=True)]


def _digit_shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 64, 16, device=device)
