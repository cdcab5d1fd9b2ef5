"""What the loops need of dynamo, which is imported only once it is running."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NamedTuple, TypeVar
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from safeops._compat.frames import skipped

T = TypeVar("T")


@skipped
def dynamo_fell_back() -> bool:
    """Whether this runs as plain Python although a caller is under torch.compile."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


# Dynamo runs a function given to `comptime` instead of tracing it, and shows it the caller's
# variables. So it can have `function` traced under other conditions, and append to `results`.


def in_one_graph(function: Callable[[], T]) -> T:
    """Trace `function` as fullgraph=True would: with sizes read from data, and no graph break."""
    if not torch.compiler.is_dynamo_compiling():
        return function()
    from torch._dynamo.comptime import comptime

    results: list[T] = []
    with torch._dynamo.error_on_graph_break(True):
        comptime(_trace_in_one_graph)
    return results[0]


def _trace_in_one_graph(context: Any) -> None:
    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    if torch.__version__ < "2.12":  # it ships at DEBUG, and prints each graph of scan's backward
        logging.getLogger("torch._higher_order_ops.partitioner").setLevel(logging.NOTSET)
    if torch.__version__ < "2.16":
        _donate_nothing(frame.output)
    # Inductor's loops read their index with .item(), long after tracing.
    shapes = frame.output.shape_env
    shapes.settings = dataclasses.replace(
        shapes.settings, allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True
    )
    closures = _acceptable_closures(frame.fake_mode)
    with torch._dynamo.config.patch(capture_scalar_outputs=True), closures:
        result = frame.symbolic_locals["function"].call_function(frame, [], {})
    frame.symbolic_locals["results"].call_method(frame, "append", [result], {})


def _donate_nothing(output: Any) -> None:
    """Have this graph's backward pass reuse none of its inputs' memory.

    Inductor takes the places of the inputs that it may overwrite for places in each subgraph too.
    A loop's body then overwrites tensors that later steps, or the user, still need.
    """
    compile_graph = type(output).call_user_compiler

    def call(*arguments: Any) -> Any:
        with import_module("torch._functorch.config").patch(donated_buffer=False):
            return compile_graph(output, *arguments)

    output.call_user_compiler = call


@contextmanager
def _acceptable_closures(fake_mode: Any) -> Iterator[None]:
    """Dynamo hands what a step closes over to the operator. Adapt what the operator would refuse.

    - Symbolic floats, as dynamic=True makes even of a LayerNorm's eps, become constants.
    - Tensors are copied. Views may alias each other, as `w.T` does at each unrolled step. And the
      backward would see whatever is written to one after the loop. Without grad it costs nothing.
    - In a branch of torch.cond, gradients get the layout that they have in the other branch.
    """
    from torch._dynamo.output_graph import SubgraphTracer
    from torch._dynamo.utils import set_example_value
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    name = "maybe_lift_tracked_freevar_to_input"
    lift = getattr(SubgraphTracer, name)
    applied: dict[object, Any] = {}
    copy = torch.ops.safeops.loop_copy.default if torch.is_grad_enabled() else torch.clone

    def apply_once(function: Callable[[Tensor], Tensor], x: Any) -> Any:
        value = x.node.meta["example_value"]
        key = function, x.node.args if x.node.target is getattr else x.node, value._version
        if key not in applied:
            applied[key] = x.tracer.create_proxy("call_function", function, (x,), {})
            with fake_mode:
                set_example_value(applied[key].node, function(value))
        return applied[key]

    def adapt_and_lift(tracer: Any, x: Any) -> Any:
        if not isinstance(x, torch.fx.Proxy) or x.tracer is tracer:
            return lift(tracer, x)
        value = x.node.meta.get("example_value")
        if isinstance(value, torch.SymFloat) and not free_unbacked_symbols(value):
            return float(value)
        if not isinstance(value, Tensor):
            return lift(tracer, x)
        x = lift(tracer, x if x.node.target is copy else apply_once(copy, x))
        if value.requires_grad and tracer.source_target is torch.ops.higher_order.cond:
            return apply_once(torch.ops.safeops.loop_keep_layout.default, x)
        return x

    with (
        torch._dynamo.config.patch(specialize_float=True),  # for floats first read in the step
        mock.patch.object(SubgraphTracer, name, adapt_and_lift),
    ):
        yield


class Habits(NamedTuple):
    """What a function does that a loop operator would get wrong."""

    mutates: bool = False
    draws_random_numbers: bool = False
    differentiates_complex: bool = False


def rehearse(function: Callable[[], T]) -> tuple[T, Habits]:
    """Trace `function` but leave it out of the graph. It must return no tensor and no size."""
    if not torch.compiler.is_dynamo_compiling():
        return function(), Habits()
    from torch._dynamo.comptime import comptime

    results: list[Any] = []
    comptime(_trace_and_discard)
    return results[0], Habits(*results[1])


def _trace_and_discard(context: Any) -> None:
    from torch._dynamo.variables import ConstantVariable
    from torch._dynamo.variables.higher_order_ops import discard_graph_changes

    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    watch = _HabitWatch()  # type: ignore[no-untyped-call]
    with discard_graph_changes(frame), watch:
        result = frame.symbolic_locals["function"].call_function(frame, [], {})
        tracer = frame.output.current_tracer
    inputs = [node.meta["example_value"] for node in tracer.graph.find_nodes(op="placeholder")]
    habits = (
        tracer.has_input_mutation().has_mutation or watch.updates_statistics,
        watch.draws,
        any(isinstance(x, Tensor) and x.is_complex() and x.requires_grad for x in inputs),
    )
    for entry in (result, ConstantVariable.create(habits)):
        frame.symbolic_locals["results"].call_method(frame, "append", [entry], {})


class _HabitWatch(TorchDispatchMode):
    supports_higher_order_operators = True
    draws = False
    updates_statistics = False  # batch norm's schema doesn't declare that it writes

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.OpOverload):
            defaults = {entry.name: entry.default_value for entry in func._schema.arguments}
            given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
            if torch.Tag.nondeterministic_seeded in func.tags:
                self.draws |= given.get("dropout_p") != 0  # attention has the tag either way
            if given.get("running_mean") is not None and given.get("training"):
                self.updates_statistics = True
        return func(*args, **kwargs)
