"""Changes how torch compiles a loop. Dynamo is imported only once it is already running.

Both entry points, `in_one_graph` and `dry_run`, use `comptime`. Dynamo runs a function that is
given to `comptime` instead of tracing it, and shows it the caller's variables. That function has
the caller's `function` traced under other conditions, and appends to the caller's `results`.

The ops `loop_copy` and `loop_keep_layout` are registered in safeops/loops/ops.py.
"""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from operator import attrgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode

from safeops._compat.backends import wants_cuda_graphs
from safeops._compat.dispatch import in_forward_mode_ad
from safeops._compat.frames import skipped, traced_as_constant
from safeops._compat.intercept import wrapped
from safeops._compat.numbers import is_known_float

T = TypeVar("T")

scan_operator = torch._higher_order_ops.scan


def is_control_flow(node: Node) -> bool:
    """Whether this is the backward of a loop or a cond, which returns zeros for no gradient."""
    name = node.name().removesuffix("Backward").removesuffix("AutogradOp")
    return name in ("Scan", "WhileLoop", "Cond", "FusedScan")


@traced_as_constant  # Dynamo enters the transforms as it traces, and guards on those outside.
def transforms() -> tuple[str, ...]:
    """The torch.func transforms that this runs under, such as "vmap", "grad" and "jvp"."""
    stack = torch._C._functorch.get_interpreter_stack() or []
    forward_mode = ("jvp",) * in_forward_mode_ad()
    return *(x.key().name.lower() for x in stack), *forward_mode


@skipped
def dynamo_fell_back() -> bool:
    """Whether this runs as plain Python although a caller is under torch.compile."""
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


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
    if torch.__version__ < "2.12":
        # This logger ships at DEBUG, and would print each graph of scan's backward.
        logging.getLogger("torch._higher_order_ops.partitioner").setLevel(logging.NOTSET)
    if torch.__version__ < "2.16":
        _compile_under(frame.output, _no_donated_buffers)
    if wants_cuda_graphs(frame.output.compiler_fn):
        from safeops._compat.recording import scans_recorded  # which loads inductor

        _compile_under(frame.output, scans_recorded)
    # Inductor's loops read their index with .item(), long after tracing.
    shapes = frame.output.shape_env
    shapes.settings = dataclasses.replace(
        shapes.settings, allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True
    )
    closures = _adapted_closures(frame.fake_mode)
    side_effects = frame.output.side_effects
    with torch._dynamo.config.patch(capture_scalar_outputs=True), closures:
        result = frame.symbolic_locals["function"].call_function(frame, [], {})
    # A loop operator swaps this table for a copy. From torch 2.13, objects that were set before
    # still read their attributes from the old one, and would miss whatever is set after the loop.
    vars(side_effects).update(vars(frame.output.side_effects))
    frame.output.side_effects = side_effects
    frame.symbolic_locals["results"].call_method(frame, "append", [result], {})


def _compile_under(output: Any, patch: Callable[[], AbstractContextManager[Any]]) -> None:
    """Have the graph that is being traced, and no other, compiled under `patch()`."""
    patches = vars(output).setdefault("safeops_patches", set())
    patches.add(patch)

    def patched(function: Callable[..., T], *arguments: Any) -> T:
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch())
            return function(*arguments)

    def compile_graph(graph: torch.fx.GraphModule, *arguments: Any) -> Any:
        run = patched(type(output).call_user_compiler, output, graph, *arguments)
        # With backend="eager", scan partitions its step at each call.
        uncompiled = getattr(run, "__self__", run) is graph
        if uncompiled and _save_random_results in patches:
            return lambda *inputs: patched(run, *inputs)
        return run

    output.call_user_compiler = compile_graph


def _no_donated_buffers() -> Any:
    """Keep a backward pass from reusing the memory of its inputs.

    Inductor lists the inputs that it may overwrite by position, and applies that list to each
    subgraph too. A loop's body then overwrites tensors that later steps, or the user, still need.
    """
    return import_module("torch._functorch.config").patch(donated_buffer=False)


@contextmanager
def _save_random_results() -> Iterator[None]:
    """Keep the partitioner from merging or recomputing operations that draw random numbers.

    The partitioner splits both the graph and scan's step into a forward and a backward. It doesn't
    see that a loop is random, it knows only some of the random ops, and under a small memory budget
    it ignores the tag that says to save a result.
    """
    partitioners = import_module("torch._functorch.partitioners")

    def choose(original: Any, graph: torch.fx.Graph, info: Any, *args: Any, **kwargs: Any) -> Any:
        saved = list(original(graph, info, *args, **kwargs))
        for node in graph.nodes:
            # For a checkpointed op, though not for a loop, torch restores the generator's state.
            restored = _is_random_op(node) and partitioners.must_recompute(node)
            if info.is_required_fw(node) and _draws_random_numbers(node) and not restored:
                results = node.users if isinstance(node.meta["val"], (tuple, list)) else [node]
                saved += [x for x in results if isinstance(x.meta.get("val"), Tensor)]
        return list(dict.fromkeys(saved))

    with (
        import_module("torch._functorch.config").patch(cse=False),
        wrapped(partitioners, "choose_saved_values_set", choose),
    ):
        yield


def _draws_random_numbers(node: torch.fx.Node) -> bool:
    """Whether this is a random op, or an operator with one in its subgraphs."""
    names = [str(x.target) for x in node.all_input_nodes if x.op == "get_attr"]
    attributes = [attrgetter(name)(node.graph.owning_module) for name in names]
    subgraphs = [x.graph for x in attributes if isinstance(x, torch.fx.GraphModule)]
    return _is_random_op(node) or any(
        _draws_random_numbers(x) for graph in subgraphs for x in graph.nodes
    )


def _is_random_op(node: torch.fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


@contextmanager
def _adapted_closures(fake_mode: Any) -> Iterator[None]:
    """Adapt what a step closes over, as dynamo lifts it into an input of the loop operator.

    - Symbolic floats become constants, since the operator refuses them. Under dynamic=True even a
      LayerNorm's eps is symbolic.
    - Tensors are copied. Views may alias each other, as `w.T` does at each unrolled step, and the
      backward would see whatever is written to one after the loop. Without grad, inductor removes
      the copy.
    - In a branch of torch.cond, gradients get the layout that they have in the other branch.
    """
    from torch._dynamo.output_graph import SubgraphTracer
    from torch._dynamo.utils import set_example_value

    applied: dict[object, Any] = {}
    copy = torch.ops.safeops.loop_copy.default if torch.is_grad_enabled() else torch.clone

    def apply_once(function: Callable[[Tensor], Tensor], x: Any) -> Any:
        value = x.node.meta["example_value"]
        key = function, x.node.args if x.node.target is getattr else x.node, value._version
        if key not in applied:
            # A step's arguments take these names, which must differ between nested graphs.
            name = f"level{x.tracer.debug_level}_closure"
            applied[key] = x.tracer.create_proxy("call_function", function, (x,), {}, name)
            with fake_mode:
                set_example_value(applied[key].node, function(value))
        return applied[key]

    def adapt_and_lift(lift: Any, tracer: Any, x: Any) -> Any:
        if not isinstance(x, torch.fx.Proxy) or x.tracer is tracer:
            return lift(tracer, x)
        value = x.node.meta.get("example_value")
        if is_known_float(value):
            return float(value)
        if not isinstance(value, Tensor):
            return lift(tracer, x)
        if function := _autograd_function_between(tracer, x.tracer):
            with _lifted_later(function, x):
                x = lift(function, x)
            if function is tracer:
                return x
        x = lift(tracer, x if x.node.target is copy else apply_once(copy, x))
        if value.requires_grad and tracer.source_target is torch.ops.higher_order.cond:
            return apply_once(torch.ops.safeops.loop_keep_layout.default, x)
        return x

    with (
        torch._dynamo.config.patch(specialize_float=True),  # for floats first read in the step
        wrapped(SubgraphTracer, "maybe_lift_tracked_freevar_to_input", adapt_and_lift),
    ):
        yield


def _autograd_function_between(inner: Any, outer: Any) -> Any:
    """The tracer of an autograd.Function, if one lies from `inner` up to just within `outer`.

    That tracer must get the very tensors that `apply` got, since dynamo drops a copy's gradient.
    """
    while inner is not None and inner is not outer:
        if inner.source_target == "autograd.Function":
            return inner
        inner = inner.parent
    return None


def _lifted_later(tracer: Any, x: torch.fx.Proxy) -> AbstractContextManager[Any]:
    """Keep the step around an autograd.Function from lifting `x`. It will lift a copy instead."""
    while tracer.source_target == "autograd.Function":
        tracer = tracer.parent
    return wrapped(tracer, "lift_tracked_freevar_to_input", lambda lift, y: y is x or lift(y))


class StepInfo(NamedTuple):
    """What a step does that a loop operator would get wrong. Only dynamo can find it out."""

    mutates: bool = False
    draws_random_numbers: bool = False
    differentiates_complex: bool = False
    # A flattened [outputs, inputs + closures] of which inputs each output's gradient can reach.
    dependencies: tuple[int, ...] | None = None
    closures: Sequence[Tensor] = ()  # the loop's own copies of what the step closes over


def dry_run(function: Callable[[], tuple[T, list[Tensor], list[Tensor]]]) -> tuple[T, StepInfo]:
    """Trace `function` to see what it does, but leave it out of the graph.

    `function` returns a result that holds no tensor and no size, a step's inputs, and its outputs.
    """
    if not torch.compiler.is_dynamo_compiling():
        return function()[0], StepInfo()
    from torch._dynamo.comptime import comptime

    results: list[Any] = []
    comptime(_trace_and_discard)
    result, *fields = results
    return result, StepInfo._make(fields)


def _trace_and_discard(context: Any) -> None:
    from torch._dynamo.variables import ConstantVariable, ListVariable, TensorVariable
    from torch._dynamo.variables.higher_order_ops import discard_graph_changes

    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    effects = _EffectsMode()  # type: ignore[no-untyped-call]
    with discard_graph_changes(frame), effects:
        returned = frame.symbolic_locals["function"].call_function(frame, [], {})
        result, inputs, outputs = returned.items
        tracer = frame.output.current_tracer
        input_nodes = [x.as_proxy().node for x in inputs.items]
        output_nodes = [x.as_proxy().node for x in outputs.items]
    if effects.draws_random_numbers:
        _compile_under(frame.output, _save_random_results)
    mutates = tracer.has_input_mutation().has_mutation or effects.updates_statistics
    lifted = [node.meta["example_value"] for node in tracer.graph.find_nodes(op="placeholder")]
    differentiates_complex = any(
        isinstance(x, Tensor) and x.is_complex() and x.requires_grad for x in lifted
    )
    closures = [  # within another operator the copies may be shared, so they are left out
        x
        for x in tracer.lifted_freevars
        if tracer.parent.parent is None and x.node.target is torch.ops.safeops.loop_copy.default
    ]
    closure_variables: list[Any] = [
        TensorVariable(x, **TensorVariable.specialize(x.node.meta["example_value"]))
        for x in closures
    ]
    input_nodes += [x.node for x in closures]
    matrix = _dependency_matrix(tracer.graph, input_nodes, output_nodes)
    constants = mutates, effects.draws_random_numbers, differentiates_complex, matrix
    fields = [*map(ConstantVariable.create, constants), ListVariable(closure_variables)]
    for entry in (result, *fields):
        frame.symbolic_locals["results"].call_method(frame, "append", [entry], {})


def _dependency_matrix(
    graph: torch.fx.Graph, inputs: list[torch.fx.Node], outputs: list[torch.fx.Node]
) -> tuple[int, ...]:
    """Whether each output's gradient can reach each input, by the fake tensors' autograd graph."""

    def autograd_node(node: torch.fx.Node) -> Node | None:
        value = node.meta.get("example_value")
        if isinstance(value, Tensor) and value.requires_grad:
            return get_gradient_edge(value).node
        return None

    columns = [autograd_node(x) for x in inputs]
    ends = {*columns, *map(autograd_node, graph.find_nodes(op="placeholder"))}
    # Dynamo doesn't always link a higher-order operator's fake results to its arguments.
    operands = [
        autograd_node(x)
        for node in graph.nodes
        if isinstance(node.target, torch._ops.HigherOrderOperator)
        for x in node.all_input_nodes
    ]

    def row(output: torch.fx.Node) -> list[int]:
        pending, seen = [autograd_node(output), *operands], set()
        while pending:
            node = pending.pop()
            if node is None or node in seen:
                continue
            seen.add(node)
            if node not in ends:
                if not node.next_functions:  # a leaf that may stand for any input
                    return [1] * len(columns)
                pending += [child for child, _ in node.next_functions]
        return [int(column in seen) for column in columns]

    return tuple(flag for output in outputs for flag in row(output))


class _EffectsMode(TorchDispatchMode):
    """Notes the effects that a traced graph doesn't show."""

    supports_higher_order_operators = True
    draws_random_numbers = False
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
                # Attention has the tag even without dropout.
                self.draws_random_numbers |= given.get("dropout_p") != 0
            if given.get("running_mean") is not None and given.get("training"):
                self.updates_statistics = True
        return func(*args, **kwargs)
