"""Traces a step, finds out whether it fuses, and if so calls the op. Dynamo traces this file."""

from __future__ import annotations  # or dynamo would trace nested functions' annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops._compat import is_exporting, plain_tensors, steps
from safeops._compat.frames import untraced
from safeops.loops.compiled import Step
from safeops.loops.fused import ops, program, sweeps
from safeops.loops.fused.backends import TritonRunner
from safeops.loops.fused.passes import Scan, count_chunks, refusal
from safeops.loops.fused.trace import trace
from safeops.loops.ops import require_grad
from safeops.loops.pytrees import Leaves, Structure, copies
from safeops_kernels.limits import device_obstacle
from safeops_kernels.loops.ir import Unfusable

Fused = tuple[Leaves, Leaves, Structure]  # the last carry, the ys with time first, and their tree


class _Traced(NamedTuple):
    program: str
    chunks: int
    closures: Leaves
    sizes: list[int]
    y: Any  # a pytree like the step's


def try_scan(
    step: Step, init: Leaves, xs: Leaves, dim: int, reverse: bool, backend: str
) -> Fused | str:
    """The scan's results, or why its step can't be fused."""
    # An exported program may later be given inputs that need a gradient.
    any_gradient = is_exporting() and torch.is_grad_enabled()

    def run(*tensors: Tensor) -> _Traced | str:
        firsts = copies([*tensors[: len(init)], *(x[0] for x in tensors[len(init) :])])
        if any_gradient:
            leaves = [require_grad(x) if x.is_floating_point() else x for x in firsts]
            if not isinstance(traced := _trace(step, leaves, len(init), reverse), str):
                return traced
        return _trace(step, firsts, len(init), reverse)

    if torch.compiler.is_dynamo_compiling():
        found = run(*init, *xs)
    else:
        found = _through_dynamo(run, [*init, *xs])
    if isinstance(found, str):
        return found
    text, chunks, closures, sizes, y = found
    outputs = ops.fused_scan(Scan(text, init, xs, closures, sizes, dim, reverse, chunks, backend))
    ys = [y.movedim(dim % y.ndim, 0) for y in outputs[len(init) :]]
    return outputs[: len(init)], ys, Structure("fn's y", y)


def require_scan(step: Step, init: Leaves, xs: Leaves, dim: int, reverse: bool) -> Fused:
    fused = try_scan(step, init, xs, dim, reverse, "triton")
    if isinstance(fused, str):
        if not torch.compiler.is_compiling():
            step(copies(init), copies([x[0] for x in xs]))  # A bad step has an error of its own.
        raise ValueError(refusal(fused))
    return fused


@untraced
def _through_dynamo(run: Callable[..., Any], tensors: Leaves) -> Any:
    return steps.compile_and_call(run, tensors)


def _trace(step: Step, firsts: Leaves, carried: int, reverse: bool) -> _Traced | str:
    """`firsts` are the first carry and x, each a tensor of its own."""
    if not torch.compiler.is_dynamo_compiling():
        return "it is traced by torch.compile, which is turned off"

    def one_step(*inputs: Tensor) -> tuple[tuple[Structure, list[bool]], Leaves]:
        # Dynamo takes `.T` of an outer tensor outside the step, where it would pass for a closure.
        own = [x.view_as(x) for x in inputs]
        carry, y = step(own[:carried], own[carried:])
        tree = Structure("fn's y", y)
        return (tree, [x.requires_grad for x in carry]), carry + tree.flatten(y)

    while True:
        (tree, needs), closures, sizes, found = steps.capture(
            one_step, firsts, _prepare, carried, reverse
        )
        if found is not None:
            break
        carry = [require_grad(x) if needs[n] else x for n, x in enumerate(firsts[:carried])]
        firsts = carry + firsts[carried:]
    if isinstance(found, str):
        return found
    text, chunks = found
    return _Traced(
        text, chunks, closures, sizes, tree.unflatten([firsts[0]] * len(tree.tensor_paths))
    )


def _prepare(captured: steps.Captured, carried: int, reverse: bool) -> tuple[str, int] | str | None:
    """Dynamo runs this for real. It returns the program and its chunks, or the obstacle.

    None says that more of the carry comes to need a gradient. The step is then traced again, since
    dynamo leaves out a custom backward whose inputs need none.
    """
    pairs = zip(captured.results[:carried], captured.arguments, strict=False)
    if any(new.requires_grad and not old.requires_grad for new, old in pairs):
        return None
    try:
        return _check_and_save(captured, carried, reverse)
    except Unfusable as error:
        unfused = error
    except Exception as error:  # such as an operation with no derivative. It may yet run unfused.
        unfused = Unfusable(steps.untraceable(error))
    steps.announce(steps.Unfused(unfused.reason, unfused.line))
    return str(unfused)


def _check_and_save(captured: steps.Captured, carried: int, reverse: bool) -> tuple[str, int]:
    groups: Sequence[tuple[program.Role, Sequence[Any]]] = [
        ("carry", captured.arguments[:carried]),
        ("x", captured.arguments[carried:]),
        ("closure", captured.closures),
        ("size", captured.sizes),
    ]
    inputs = {(role, n): x for role, group in groups for n, x in enumerate(group)}
    tensors = [*captured.arguments, *captured.closures]
    device = captured.arguments[carried].device
    with plain_tensors():  # It may import the kernels, which make a tensor as they load.
        obstacle = device_obstacle(device) or captured.obstacle
    if obstacle:
        raise Unfusable(obstacle, captured.line)
    if others := [x.device for x in tensors if x.device != device]:
        raise Unfusable(f"it has a tensor on {others[0]}, and xs is on {device}")

    if not captured.results:
        raise Unfusable("its step returns no tensor")
    traced = trace(captured.function, inputs)
    hints = {key: steps.meta_like(x) for key, x in inputs.items()}
    with plain_tensors():
        step = program.specialize(traced, hints)
        if any(
            x.numel() == 0
            for x in [*map(steps.meta_like, tensors), *(y.meta for y in step.outputs)]
        ):
            raise Unfusable("it has a tensor with no entries")
        chunks = count_chunks(step, sum(x.nbytes for (role, _), x in hints.items() if role == "x"))
        history = bool(step.gradients) and chunks == 1
        runners = [TritonRunner(sweeps.forward(step, ys=True, history=history), device, reverse)]
        if step.gradients:
            seeded = frozenset().union(*sweeps.gradient_sources(step).values())
            sweep = sweeps.backward(step, seeded, frozenset(step.gradients)).sweep
            runners.append(TritonRunner(sweep, device, not reverse))
    for runner in runners:
        steps.announce(steps.Generated(runner.kernel.path, runner.kernel.source.text))
    return program.dumps(traced), chunks
