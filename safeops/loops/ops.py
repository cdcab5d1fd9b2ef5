"""The ops that the compiled loops put in a graph. Dynamo doesn't look inside an op.

Most have no fake implementation. AOTAutograd traces through those, so they can do to the autograd
graph what dynamo would refuse, and the effect becomes part of the compiled backward.

The last two keep unused outputs out of the backward. Eager autograd never visits what only such an
output depends on. torch's loop operators give the output a gradient of zeros instead, and zero
times an infinite derivative is NaN.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from safeops._compat.loops import is_control_flow
from safeops._ops import define_op

Gradients = tuple[Tensor | None, ...]
Edge = tuple[int, int]  # of an autograd graph: a node's number, and an index into its gradients


def _fake_step_indices(length: int, unroll: int, device: torch.device) -> Tensor:
    if isinstance(length, int):
        iterations = -(-length // unroll)
    else:
        # If torch knew the formula, it would recompile whenever that comes to 1.
        iterations = torch.library.get_ctx().new_dynamic_size(min=1)
    return torch.empty(iterations, unroll, dtype=torch.int64, device=device)


@define_op(
    "loop_blocks(SymInt length, int unroll, Device device) -> Tensor", fake=_fake_step_indices
)
def step_indices(length: int, unroll: int, device: torch.device) -> Tensor:
    """The steps of an unrolled scan, as `[iterations, unroll]`. Negative ones pad the first row."""
    return torch.arange(-(-length % unroll), length, device=device).view(-1, unroll)


@define_op("loop_require_grad(Tensor x) -> Tensor", fake=None)
def require_grad(x: Tensor) -> Tensor:
    """A copy that is a leaf of autograd, and whose gradient goes nowhere."""
    return x.detach().clone().requires_grad_()


@define_op(
    "loop_clone(Tensor x) -> Tensor",
    fake=torch.clone,
    backward=lambda ctx, gradient: {"x": gradient},
)
def opaque_clone(x: Tensor) -> Tensor:
    """A clone that inductor keeps. It drops a plain one, even where a later write needs it."""
    return x.clone()


# safeops/_compat/loops.py applies the next two ops to the tensors that a step closes over. It
# does so at the first use, which may be under no_grad, and later uses share the result.


@define_op("loop_copy(Tensor x) -> Tensor", fake=None)
def copy_closure(x: Tensor) -> Tensor:
    with torch.enable_grad():
        return opaque_clone(x)


@define_op("loop_keep_layout(Tensor(a) x) -> Tensor(a)", fake=None)
def keep_layout(x: Tensor) -> Any:
    """The identity, with a gradient that has the input's strides."""
    with torch.enable_grad():
        return _KeepLayout.apply(x)  # type: ignore[no-untyped-call]


class _KeepLayout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.zeros_like(ctx.saved_tensors[0]) + gradient


@define_op("loop_tie(Tensor(a) x, Tensor[] others) -> Tensor(a)", fake=None)
def tie(x: Tensor, others: list[Tensor]) -> Any:
    """Return x. The others get gradients of zero, which are computed from x's gradient."""
    return _Tie.apply(x, *others)  # type: ignore[no-untyped-call]


class _Tie(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *others: Tensor) -> Tensor:
        ctx.save_for_backward(*others)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        zeros = (
            torch.zeros_like(x) + gradient.new_zeros((), dtype=x.dtype, device=x.device)
            for x in ctx.saved_tensors
        )
        return gradient, *zeros


@define_op("loop_gate(Tensor[] outputs, Tensor[] marks) -> Tensor[]", fake=None)
def mask_unused_nans(outputs: list[Tensor], marks: list[Tensor]) -> list[Tensor]:
    """Copy a step's outputs, so that one whose gradient is all zeros sends no NaN back.

    Which outputs get a gradient is known only at run time, and differs from step to step. So each
    gradient whose zeros may stand for None is tested: those of `outputs` and `marks`, and those
    that a nested loop or cond returns. We call these sources. If all the sources above a node are
    zeros, its gradients are cleared of NaN before they are added to those of other sources.
    """
    outputs = [x.clone() for x in outputs]
    roots = [x.grad_fn for x in outputs if x.grad_fn is not None]
    marked = {*roots, *(x.grad_fn for x in marks)}
    nodes = _backward_order(roots)
    tested = {node for node in nodes if node in marked or is_control_flow(node)}

    sources: dict[Node, set[Edge]] = defaultdict(set)
    for number, node in enumerate(nodes):
        for edge, child in _children(node):
            sources[child] |= {(number, edge)} if node in tested else sources[node]

    nonzero: dict[Edge, Tensor] = {}

    def note_nonzero(number: int, gradients: Gradients, _: Gradients) -> None:
        for edge, gradient in enumerate(gradients):
            if gradient is not None:
                nonzero[number, edge] = (gradient != 0).any()

    def clear_nans(above: list[Edge], edges: list[int], gradients: Gradients, _: Any) -> Gradients:
        flags, cleared = [nonzero[x] for x in above if x in nonzero], list(gradients)
        for edge in edges:
            if flags and (x := gradients[edge]) is not None:
                used = reduce(torch.logical_or, [flag.to(x.device) for flag in flags])
                cleared[edge] = torch.where(x.isnan() & ~used, 0, x)  # masked_fill changes strides
        return tuple(cleared)

    for number, node in enumerate(nodes):
        if node in tested:
            node.register_hook(partial(note_nonzero, number))
        elif edges := [
            edge
            for edge, child in _children(node)
            if child in tested or not child.next_functions or sources[child] != sources[node]
        ]:
            node.register_hook(partial(clear_nans, sorted(sources[node]), edges))
    return outputs


def _children(node: Node) -> list[tuple[int, Node]]:
    return [(i, child) for i, (child, _) in enumerate(node.next_functions) if child is not None]


def _backward_order(roots: list[Node]) -> list[Node]:
    """The autograd nodes below `roots`, each after all the nodes that send it a gradient."""
    children: dict[Node, list[Node]] = {}
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in children:
            children[node] = [child for _, child in _children(node)]
            pending += children[node]
    return list(TopologicalSorter(children).static_order())[::-1]


@define_op(
    "loop_prune(Tensor[] outputs, Tensor[] inputs, int[] reads, int carried) -> Tensor[]", fake=None
)
def prune_unused_inputs(
    outputs: list[Tensor], inputs: list[Tensor], reads: Sequence[int], carried: int
) -> list[Tensor]:
    """Copy a loop's outputs, so that an input that no used output depends on gets None, not zeros.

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
    """Copies tensors. The backward fills `used` with whether each copy got a gradient."""

    @staticmethod
    def forward(ctx: Any, used: list[bool], *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.used = used
        return tuple(x.clone() for x in tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Gradients:
        ctx.used[:] = [x is not None for x in gradients]
        return None, *gradients
