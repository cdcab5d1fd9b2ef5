"""torch's loop operators, and what it takes of dynamo to use them safely."""

from __future__ import annotations  # dynamo would trace those of nested functions

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree

T = TypeVar("T")
Leaves = list[Tensor]

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten


def tree_paths(tree: Any) -> list[str]:
    """How each leaf is reached, such as `['h'][0]`, in the order of `tree_flatten`."""
    return [_pytree.keystr(path) for path, _ in _pytree.tree_flatten_with_path(tree)[0]]


def scan(
    step: Callable[[Leaves, Leaves], tuple[Leaves, Leaves]], init: Leaves, xs: Leaves
) -> tuple[Leaves, Leaves]:
    carry, ys = torch._higher_order_ops.scan(step, init, xs)
    return carry, ys


def while_loop(
    cond: Callable[..., Tensor], body: Callable[..., Sequence[Tensor]], init: Leaves
) -> Leaves:
    return list(torch._higher_order_ops.while_loop(cond, body, tuple(init)))


def in_one_graph(function: Callable[[], T]) -> T:
    """Trace `function` as fullgraph=True would: with sizes read from data, and no graph break."""
    if not torch.compiler.is_dynamo_compiling():
        return function()
    from torch._dynamo.comptime import comptime

    comptime(_allow_unbacked_sizes)
    with torch._dynamo.error_on_graph_break(True):
        return function()


def _allow_unbacked_sizes(context: Any) -> None:
    shapes = torch._guards.TracingContext.get().fake_mode.shape_env
    shapes.settings = dataclasses.replace(
        shapes.settings, allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True
    )


def rehearse(function: Callable[[], T]) -> T:
    """Trace `function` but leave it out of the graph. It must return no tensor and no size."""
    if not torch.compiler.is_dynamo_compiling():
        return function()
    from torch._dynamo.comptime import comptime

    results: list[T] = []
    comptime(_rehearse)
    return results[0]


def _rehearse(context: Any) -> None:
    """Dynamo runs this while it traces `rehearse`, whose variables it sees."""
    from torch._dynamo.variables.higher_order_ops import discard_graph_changes

    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    with discard_graph_changes(frame):
        result = frame.symbolic_locals["function"].call_function(frame, [], {})
    frame.symbolic_locals["results"].call_method(frame, "append", [result], {})


def dynamo_fell_back() -> bool:
    """Whether this runs as plain Python although a caller is under torch.compile."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None
