"""Describes a graph that dynamo has traced as plain data, for the diagnostics."""

import re
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from types import CodeType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.utils._pytree import tree_leaves

from safeops._compat.backends import Backend, wants_cuda_graphs

Line = tuple[str, int]  # a file and a line number; a stack lists them outermost first

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in ', re.MULTILINE)


def parse_stack(text: str | None) -> list[Line]:
    return [(file, int(number)) for file, number in _FRAME.findall(text or "")]


def stack_of(node: fx.Node) -> list[Line]:
    return parse_stack(node.meta.get("stack_trace"))


@dataclass
class Input:
    source: str  # an expression over the frame's locals L and globals G
    holders: list[str]  # the expressions that it is reached through, nearest first
    stack: list[Line]  # of its first use
    static: bool  # a static input, whose address CUDA graphs take to be fixed
    mutated: bool


class Constant(NamedTuple):
    """A module's integer attribute, whose value a guard checks."""

    value: int
    stack: list[Line]  # of its use


class ModuleCall(NamedTuple):
    """A call of a module that dynamo traced into the graph."""

    source: str
    hooks: frozenset[str]  # the kinds that it had. Those have guards, and the other kinds none
    stack: list[Line]


@dataclass
class Graph:
    id: str
    code: CodeType
    module: fx.GraphModule
    inputs: list[Input]
    held: dict[str, Input]  # by attribute, the tensors that the module holds, as of an optimizer
    weights: list[str]  # the shape and dtype of each parameter
    constants: dict[str, Constant]  # by source
    dynamic: set[str]  # the sources of the sizes and numbers that it takes as variables
    floats: list[str]  # the sources of the Python floats that have changed since an earlier graph
    module_calls: list[ModuleCall]
    on_cuda: bool
    backend: Backend
    wants_cuda_graphs: bool


def compile_id() -> str:
    """The id of the graph that is being compiled, which its backward pass shares."""
    return str(torch._guards.CompileContext.current_compile_id())


def version(x: Tensor) -> int | None:
    """The version counter, which counts writes to x. An inference tensor has none."""
    return None if x.is_inference() else x._version


def is_transformed(x: Tensor) -> bool:
    """Whether a torch.func transform keeps us from reading x's storage."""
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(x)
    return wrapped or torch._C._are_functorch_transforms_active()


def depends_on_data(node: fx.Node) -> bool:
    """Whether its value is a number, or has a size, that was read out of a tensor."""
    shapes = torch.fx.experimental.symbolic_shapes
    values = tree_leaves(node.meta.get("example_value"))
    symbolic = [x for x in values if isinstance(x, (Tensor, *torch.types.py_sym_types))]
    return bool(shapes.free_unbacked_symbols(symbolic))


def describe(
    output: Any, module: fx.GraphModule, examples: list[Any], versions: Any, calls: list[ModuleCall]
) -> Graph:
    """`versions` has the version counter that each placeholder's fake tensor started with."""
    inputs = []
    for node, example in zip(module.graph.find_nodes(op="placeholder"), examples, strict=True):
        source = getattr(node, "_dynamo_source", None) or node.meta["grapharg"].source
        static = bool(node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type"))
        if isinstance(example, nn.Parameter) and "._parameters[" in source.name and not static:
            raise LookupError("a module's parameter isn't marked as a static input")
        value = node.meta.get("example_value")
        mutated = node.name in versions and versions[node.name] != version(value)
        inputs.append(Input(source.name, _holders(source), stack_of(node), static, mutated))
    shapes = output.shape_env
    dynamic = {
        source.name
        for symbol, sources in shapes.var_to_sources.items()
        if not shapes.replace(symbol).is_number
        for source in sources
    }
    values = [node.meta.get("example_value") for node in module.graph.nodes]
    numbers = output.unspec_variable_map.items()
    return Graph(
        id=compile_id(),
        code=output.root_tx.f_code,
        module=module,
        inputs=inputs,
        held=_held(output, module),
        weights=[f"{x.shape} {x.dtype}" for x in examples if isinstance(x, nn.Parameter)],
        constants=_constants(output),
        dynamic=dynamic,
        floats=[name for name, x in numbers if isinstance(getattr(x, "raw_value", None), float)],
        module_calls=calls,
        on_cuda=any(isinstance(x, Tensor) and x.is_cuda for x in values),
        backend=Backend.current(output.compiler_fn),
        wants_cuda_graphs=wants_cuda_graphs(output.compiler_fn),
    )


def _held(output: Any, module: fx.GraphModule) -> dict[str, Input]:
    found = {}
    for node in module.graph.find_nodes(op="get_attr"):
        if isinstance(attrgetter(node.target)(module), Tensor):
            source = getattr(output.param_name_to_source.get(node.target), "name", node.target)
            found[node.target] = Input(source, [], stack_of(node), static=True, mutated=True)
    return found


def _constants(output: Any) -> dict[str, Constant]:
    found, scope = {}, {"L": output.local_scope, "G": output.global_scope}
    for guard in output.guards:
        by_value = guard.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH")
        if by_value and guard.source.is_unspecialized_nn_module():
            with suppress(Exception):  # the expression may call a helper that only dynamo has
                if type(value := eval(guard.name, scope)) is int:
                    stack = [(frame.filename, frame.lineno) for frame in guard.user_stack or ()]
                    found[guard.name] = Constant(value, stack)
    return found


def _holders(source: Any) -> list[str]:
    names = []
    while (source := getattr(source, "base", None)) is not None:
        names.append(source.name)
    return names
