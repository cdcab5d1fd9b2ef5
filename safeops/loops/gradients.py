"""Keeps outputs that get no gradient out of a compiled loop's backward.

Eager autograd never visits what only such an output depends on. The loop operators give it a
gradient of zeros, and zero times an infinite derivative is NaN. Both cures here hook the autograd
graph while torch traces the backward, so they become part of the compiled code.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from safeops._compat.loops import is_control_flow

Gradients = tuple[Tensor | None, ...]


def gate(outputs: list[Tensor], marks: list[Tensor]) -> list[Tensor]:
    """Copies of a step's outputs. One whose gradient is all zeros sends no NaN back.

    Which outputs get a gradient is known only at run time, and differs from step to step. So each
    gradient that may stand for none is tested for zeros: those of `outputs` and `marks`, and those
    that a nested loop or cond returns. We call these sources. A node's gradients are cleared of NaN
    if all the sources above it are zeros, before they are added to those of other sources.
    """
    outputs = [x.clone() for x in outputs]
    roots = [x.grad_fn for x in outputs if x.grad_fn is not None]
    marked = {*roots, *(x.grad_fn for x in marks)}
    nodes = list(_backward_order(roots))
    tested = {node for node in nodes if node in marked or is_control_flow(node)}

    sources: dict[Node, set[tuple[int, int]]] = defaultdict(set)  # as (node's number, edge)
    for number, node in enumerate(nodes):
        for edge, child in _children(node):
            sources[child] |= {(number, edge)} if node in tested else sources[node]

    nonzero: dict[tuple[int, int], Tensor] = {}
    for number, node in enumerate(nodes):
        if node in tested:
            node.register_hook(partial(_test_for_zeros, nonzero, number))
        elif edges := [
            edge
            for edge, child in _children(node)
            if child in tested or not child.next_functions or sources[child] != sources[node]
        ]:
            node.register_hook(partial(_clear_nans, nonzero, sorted(sources[node]), edges))
    return outputs


def _test_for_zeros(
    nonzero: dict[tuple[int, int], Tensor], number: int, gradients: Gradients, _: Gradients
) -> None:
    for edge, gradient in enumerate(gradients):
        if gradient is not None:
            nonzero[number, edge] = (gradient != 0).any()


def _clear_nans(
    nonzero: dict[tuple[int, int], Tensor],
    sources: list[tuple[int, int]],
    edges: list[int],
    gradients: Gradients,
    _: Gradients,
) -> Gradients:
    flags = [nonzero[source] for source in sources if source in nonzero]

    def clear(gradient: Tensor) -> Tensor:
        used = reduce(torch.logical_or, (flag.to(gradient.device) for flag in flags))
        return torch.where(gradient.isnan() & ~used, 0, gradient)  # masked_fill changes strides

    return tuple(
        clear(x) if flags and edge in edges and x is not None else x
        for edge, x in enumerate(gradients)
    )


def _children(node: Node) -> list[tuple[int, Node]]:
    return [(i, child) for i, (child, _) in enumerate(node.next_functions) if child is not None]


def _backward_order(roots: list[Node]) -> Iterator[Node]:
    """The nodes below `roots`, each after all that send it a gradient."""
    waiting: Counter[Node] = Counter()
    stack = list(roots)
    while stack:
        for _, child in _children(stack.pop()):
            waiting[child] += 1
            if waiting[child] == 1:
                stack.append(child)
    stack = list(roots)
    while stack:
        node = stack.pop()
        yield node
        for _, child in _children(node):
            waiting[child] -= 1
            if not waiting[child]:
                stack.append(child)


def prune(
    outputs: list[Tensor], inputs: list[Tensor], reads: Sequence[int], carried: int
) -> list[Tensor]:
    """Copies of a loop's outputs. An input that no used output depends on gets None, not zeros.

    Args:
        outputs: The first `carried` are the carry, as are the first `carried` inputs.
        inputs: Copies that nothing but the loop uses.
        reads: A flattened `[outputs, inputs]` matrix of what depends on what within one step.
    """
    places = [i for i, x in enumerate(outputs) if x.requires_grad]
    used: list[bool] = []

    def drop_if_unread(place: int, gradients: Gradients, _: Gradients) -> Gradients:
        pending = [i for i, flag in zip(places, used, strict=True) if flag]
        read: set[int] = set()
        while pending:
            row = pending.pop() * len(inputs)
            found = {i for i in range(len(inputs)) if reads[row + i]} - read
            read |= found
            pending += [i for i in found if i < carried]
        return gradients if place in read else (None,) * len(gradients)

    for place, x in enumerate(inputs):
        if x.grad_fn is not None:
            x.grad_fn.register_hook(partial(drop_if_unread, place))
    copies = iter(_RecordUse.apply(used, *(outputs[i] for i in places)))  # type: ignore[no-untyped-call]
    return [next(copies) if x.requires_grad else x.clone() for x in outputs]


class _RecordUse(torch.autograd.Function):
    """Copies. The backward fills `used` with whether each of them got a gradient."""

    @staticmethod
    def forward(ctx: Any, used: list[bool], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.used = used
        return tuple(x.clone() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        ctx.used[:] = [x is not None for x in gradients]
        return None, *gradients
