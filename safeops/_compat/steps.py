"""Gets a loop's step out of dynamo as a function of plain arguments, and traces that to ATen."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import GraphModule, Node
from torch.fx import traceback as fx_traceback
from torch.utils._python_dispatch import _disable_current_modes

from safeops._compat.cells import plain_cells
from safeops._compat.graphs import Line
from safeops._compat.intercept import wrapped
from safeops._compat.numbers import is_known_float, plain_tensors

T = TypeVar("T")

_FRAME = re.compile(r'File "(.+)", line (\d+)')
_LIBRARIES = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])
_TRANSPARENT = ("autograd_function_apply",)  # the higher-order operators that only call a graph


class Unfused(NamedTuple):
    reason: str
    line: Line | None


class Generated(NamedTuple):
    path: Path
    code: str


listeners: list[Callable[[Unfused | Generated], None]] = []  # for `watch`


def announce(event: Unfused | Generated) -> None:
    for listener in listeners:
        listener(event)


class Captured(NamedTuple):
    """A step with nothing left that it closes over. Its tensors are fake."""

    function: Callable[..., Sequence[Tensor]]  # of the next three, in one row
    arguments: list[Tensor]
    closures: list[Tensor]
    sizes: list[Any]  # the symbolic ints that it reads
    results: list[Tensor]
    obstacle: str | None
    line: Line | None


def capture(
    function: Callable[..., tuple[T, list[Tensor]]],
    arguments: list[Tensor],
    prepare: Callable[..., Any],
    *options: Any,
) -> tuple[T, list[Tensor], list[int], Any]:
    """Under dynamo, trace `function(*arguments)` but leave it out of the graph.

    Returns its first result, which must hold no tensor; the tensors and sizes that it closes over;
    and the constant that `prepare(captured, *options)` gives. `options` must be constants.
    """
    from torch._dynamo.comptime import comptime

    results: list[Any] = []
    with torch._dynamo.error_on_graph_break(True):
        comptime(_capture)
    return results[0], results[1], results[2], results[3]


def _capture(context: Any) -> None:
    from torch._dispatch.python import enable_python_dispatcher
    from torch._dynamo.output_graph import SubgraphTracer
    from torch._dynamo.variables import ConstantVariable, ListVariable
    from torch._dynamo.variables.builder import wrap_fx_proxy
    from torch._dynamo.variables.higher_order_ops import discard_graph_changes

    frame = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    given = frame.symbolic_locals
    arguments = given["arguments"].items
    with (
        torch._dynamo.config.patch(specialize_float=True, capture_scalar_outputs=True),
        wrapped(SubgraphTracer, "maybe_lift_tracked_freevar_to_input", _with_fixed_floats),
        _no_autocast_cache(),
        plain_cells(),
        discard_graph_changes(frame),
    ):
        tracer = frame.output.current_tracer
        inputs = [tracer.maybe_lift_tracked_freevar_to_input(x.as_proxy()).node for x in arguments]
        result, outputs = given["function"].call_function(frame, list(arguments), {}).items
        roots = [
            tracer.maybe_lift_tracked_freevar_to_input(x.as_proxy()).node for x in outputs.items
        ]
    tracer.graph.output(roots)
    module = GraphModule(frame.output.nn_modules, tracer.graph)

    lifted = {x.node: outer for outer, x in tracer.lifted_freevars.items()}
    read = [x for x in lifted if x not in inputs and x.users]
    closures = [x for x in read if isinstance(_example(x), Tensor)]
    sizes = [x for x in read if isinstance(_example(x), torch.SymInt)]

    def function(*values: Any) -> Any:
        known = dict.fromkeys(lifted) | dict(zip([*inputs, *closures, *sizes], values, strict=True))
        return torch.fx.Interpreter(module).run(
            *map(known.get, tracer.graph.find_nodes(op="placeholder"))
        )

    examples: Any = [list(map(_example, x)) for x in (inputs, closures, sizes, roots)]
    obstacle = _obstacle(module, set(read) - {*closures, *sizes})
    captured = Captured._make([function, *examples, *obstacle])
    options = given["options"].as_python_constant()
    no_hooks = torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing()
    # Without the Python dispatcher, some composite operations would fix their sizes.
    with frame.fake_mode, enable_python_dispatcher(), no_hooks, _no_autocast_cache(), plain_cells():
        found = given["prepare"].get_function()(captured, *options)
    outer = [
        ListVariable([wrap_fx_proxy(frame, _again(frame, lifted[x])) for x in group])
        for group in (closures, sizes)
    ]
    for entry in (result, *outer, ConstantVariable.create(found)):
        given["results"].call_method(frame, "append", [entry], {})


def _again(frame: Any, x: torch.fx.Proxy) -> Any:
    """A new node with x's value, since dynamo wraps only one that it hasn't run yet."""
    same = torch.ops.aten.alias.default if isinstance(_example(x.node), Tensor) else torch.sym_int
    return frame.output.create_proxy("call_function", same, (x,), {})


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _with_fixed_floats(lift: Any, tracer: Any, x: Any) -> Any:
    is_outer = isinstance(x, torch.fx.Proxy) and x.tracer is not tracer
    return (
        float(value) if is_outer and is_known_float(value := _example(x.node)) else lift(tracer, x)
    )


@contextmanager
def _no_autocast_cache() -> Iterator[None]:
    """Or a weight's cast would be left over from an earlier trace."""
    earlier = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(earlier)


def _obstacle(module: GraphModule, strange: set[Node]) -> tuple[str | None, Line | None]:
    """What mustn't even be traced further."""
    from torch._subclasses.fake_tensor import FakeTensor
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    graphs = [x.graph for x in module.modules() if isinstance(x, GraphModule)]
    for node in (x for graph in graphs for x in graph.nodes):
        value, target = _example(node), node.target
        line = _line(next(iter(node.users), node) if node.op == "placeholder" else node)
        if isinstance(target, torch._ops.HigherOrderOperator) and target.name() not in _TRANSPARENT:
            return f"{target.name()} is not among the operations that fuse", line
        if isinstance(value, Tensor) and type(value) is not FakeTensor:
            return f"it has a {type(value).__name__}", line
        is_sized = isinstance(value, (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool))
        if node in strange or (is_sized and free_unbacked_symbols(value)):
            return "it uses a number or a size that is read from a tensor's values", line
    return None, None


def _line(node: Node) -> Line | None:
    """The innermost of the user's lines that the node comes from."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = [(file, int(line)) for file, line in frames if not file.startswith(_LIBRARIES)]
    return own[-1] if own else None


def blank(like: Tensor) -> Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=like.device)


def meta_like(x: Any) -> Any:
    """A meta tensor or an int, with the sizes that a fake one has in this call."""

    def hint(size: Any) -> int:
        return size if isinstance(size, int) else int(size.node.hint)

    if not isinstance(x, Tensor):
        return hint(x)
    with plain_tensors():
        return torch.empty([hint(size) for size in x.shape], dtype=x.dtype, device="meta")


def number_in(x: Tensor) -> Any:
    with plain_tensors():
        constant = getattr(x, "constant", None)  # of a fake tensor
        return (x if constant is None else constant).item()


def as_in_a_backward_pass() -> Any:
    return torch._C._DisableAutocast()


def decompositions(more: Sequence[Any], kept: Sequence[Any]) -> dict[Any, Callable[..., Any]]:
    from torch._decomp import core_aten_decompositions, get_decompositions

    table = {**dict(core_aten_decompositions().items()), **get_decompositions(list(more))}
    return {op: x for op, x in table.items() if op not in kept and op.overloadpacket not in kept}


def to_aten(
    function: Callable[..., Any], arguments: list[Any], table: dict[Any, Callable[..., Any]]
) -> GraphModule:
    """A graph with no writes to its own tensors, whose nodes know the user's lines."""
    from torch.fx.experimental.proxy_tensor import make_fx

    with fx_traceback.preserve_node_meta():
        graph = make_fx(function)(*arguments)
        run = torch.func.functionalize(torch.fx.Interpreter(graph).run)
        detached = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
        with torch.no_grad(), torch._C._DisableAutocast():
            graph = make_fx(lambda *x: run(*x), table)(*detached)
    graph.graph.eliminate_dead_code()
    return graph


class Operation(NamedTuple):
    op: str  # such as "add.Tensor"
    args: tuple[Any, ...]  # with the defaults filled in
    kwargs: dict[str, Any]
    result: Any
    is_aten: bool
    has_effects: bool
    title: str  # what the user called
    line: Line | None


def read_node(graph: GraphModule, node: Node, convert: Callable[[Node], Any]) -> Operation:
    def plain(x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return [plain(part) for part in x]
        return convert(x) if isinstance(x, Node) else x

    args, kwargs = plain(node.args), {name: plain(x) for name, x in node.kwargs.items()}
    target: Any = node.target
    result = getattr(graph, target) if node.op == "get_attr" else node.meta.get("val")
    name = getattr(target, "__name__", "torch.tensor")
    op, title, is_aten, has_effects = f"size.{name}", name, False, False
    if isinstance(target, torch._ops.OpOverload):
        positional = [x for x in target._schema.arguments if not x.kwarg_only]
        args += [kwargs.pop(x.name, x.default_value) for x in positional[len(args) :]]
        op, title, is_aten = name, name.partition(".")[0], target.namespace == "aten"
        has_effects = target._schema.is_mutable or torch.Tag.nondeterministic_seeded in target.tags
    return Operation(op, tuple(args), kwargs, result, is_aten, has_effects, title, _line(node))


def untraceable(error: Exception) -> str:
    return (
        f"torch can't trace its step ({next(iter(str(error).strip().splitlines()), repr(error))})"
    )


def compile_and_call(function: Callable[..., T], tensors: list[Tensor]) -> T | str:
    """Through dynamo, as torch's own loop operators go in eager mode and in torch.export."""
    from torch._dynamo.exc import TorchDynamoException

    utils = import_module("torch._higher_order_ops.utils")
    try:
        # Dynamo wouldn't start under a dispatch mode, other than the ones of torch.export.
        with nullcontext() if torch.compiler.is_compiling() else _disable_current_modes():
            result: T = utils._maybe_compile_and_run_fn(function, *tensors)
    except TorchDynamoException as error:
        return untraceable(error)
    return result


def version(x: Tensor) -> int | None:
    """How often a tensor that is being traced into a graph has been written to. Otherwise None."""
    return x._version if isinstance(x, FunctionalTensor) else None
