"""Turns a graph into plain Python, with the source of the user's ops and kernels that it calls."""

import ast
import inspect
import re
import sys
from functools import partial
from pkgutil import resolve_name
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import fx

from safeops._compat import definitions
from safeops._compat.backends import copy_module
from safeops._compat.pytrees import tree_flatten
from safeops.diagnostics.nodes import (
    AUTOGRAD_FUNCTION,
    CHECKPOINT,
    is_custom_op,
    name_of,
    operations,
)
from safeops.diagnostics.source import is_users

_CONSTANTS = (type(None), bool, int, float, torch.dtype)
_MAX_LITERALS = 4
_FUNCTION = """
class {name}(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *args):
        outputs, ctx.kept = {forward}(*args)
        ctx.mark_non_differentiable(*(outputs[n] for n in {constant}))
        return outputs

    @staticmethod
    def backward(ctx, *gradients):
        return {backward}(*gradients, *ctx.kept)
"""


class Script:
    """Imports and definitions, each after those that it needs."""

    def __init__(self, *, with_data: bool) -> None:
        self.with_data = with_data
        self.imports, self.definitions = {"import torch"}, list[str]()
        self.bound: dict[str, Any] = {"torch": torch}
        self.done = {"torch"}

    def __str__(self) -> str:
        return "\n\n\n".join(["\n".join(sorted(self.imports, reverse=True)), *self.definitions])

    def add_graph(self, name: str, module: fx.GraphModule) -> None:
        module = copy_module(module)
        for node in operations(module):
            if is_custom_op(node):
                self._add_op(node.target)
        for n, node in enumerate(module.graph.nodes):
            node.type = None
            if node.op != "get_attr":  # its name tells of the user's model
                node.name = f"x{n}"
            if node.op == "placeholder":
                node.target = node.name
            if not self.with_data:
                _drop_data(node)
        parts = {x.name: f"{name}_{x.name}" for x in module.graph.find_nodes(op="get_attr")}
        for node in module.graph.find_nodes(op="get_attr"):
            if not isinstance(part := getattr(module, node.target), fx.GraphModule):
                raise ValueError(f"the graph holds a {type(part).__name__}")
            self.add_graph(parts[node.name], part)
        code = module.graph.python_code("self")
        tree = next(x for x in ast.parse(code.src).body if isinstance(x, ast.FunctionDef))
        tree.name, tree.args.args, tree.returns = name, tree.args.args[1:], None
        self._add(_Plain(self, parts).visit(tree), code.globals)

    def bind(self, name: str, x: Any) -> None:
        """Give the script a global, which must be code or a number, and never data."""
        if self.bound.setdefault(name, x) is not x:
            raise ValueError(f"two things in it are named `{name}`")
        if name in self.done:
            return
        self.done.add(name)
        if isinstance(x, ModuleType):
            if is_users(x):
                raise ValueError(f"it needs your module `{x.__name__}`")
            self.imports.add(f"import {x.__name__}" + f" as {name}" * (name != x.__name__))
        elif isinstance(x, _CONSTANTS):
            self.definitions.append(
                f"{name} = " + (f"float('{x}')" if type(x) is float else f"{x}")
            )
        elif type(x).__module__.startswith("triton.") and hasattr(x, "fn"):
            while not isinstance(x, FunctionType):
                x = x.fn
            self._add_function(name, x, decorated=True)
        elif isinstance(x, FunctionType) and is_users(x):
            self._add_function(name, x)
        else:
            self.imports.add(_import_of(name, x))

    def _add(self, tree: ast.stmt, scope: dict[str, Any]) -> None:
        names = [x for x in ast.walk(tree) if isinstance(x, ast.Name)]
        own = {x.id for x in names if isinstance(x.ctx, ast.Store)}
        own |= {x.arg for x in ast.walk(tree) if isinstance(x, ast.arg)}
        for name in dict.fromkeys(x.id for x in names if x.id in scope and x.id not in own):
            self.bind(name, scope[name])
        self.definitions.append(ast.unparse(ast.fix_missing_locations(tree)))

    def _add_function(self, name: str, function: FunctionType, *, decorated: bool = False) -> None:
        def first_line(x: ast.FunctionDef | ast.Lambda) -> int:
            return min(y.lineno for y in [x, *getattr(x, "decorator_list", ())])

        nodes = ast.walk(ast.parse("".join(inspect.findsource(function)[0])))
        functions = [x for x in nodes if isinstance(x, (ast.FunctionDef, ast.Lambda))]
        tree = next(x for x in functions if first_line(x) == function.__code__.co_firstlineno)
        scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        if isinstance(tree, ast.Lambda):
            self._add(ast.Assign([ast.Name(name, ast.Store())], tree), scope)
        else:
            tree.name, tree.decorator_list = name, tree.decorator_list * decorated
            if ast.get_docstring(tree) is not None:
                tree.body = tree.body[1:] or [ast.Pass()]
            self._add(tree, scope)

    def _add_op(self, target: Any) -> None:
        op = definitions.custom_op(target)
        if str(target).startswith("safeops."):
            self.imports.add("import safeops")
        elif op is None:
            raise ValueError(f"`{target}` wasn't made by torch.library.custom_op")
        elif not is_users(op.function):
            self.imports.add(f"import {op.function.__module__}")
        elif (name := re.sub(r"\W+", "_", op.name)) not in self.bound:
            parts = {"fake": op.fake, "backward": op.backward, "setup_context": op.setup_context}
            self.bind(name, op.function)
            for part, function in parts.items():
                if function is not None:
                    self.bind(f"{name}_{part}", function)
            arguments = f"{op.name!r}, {name}, mutates_args={op.mutates}, schema={op.schema!r}"
            lines = [f"op = torch.library.custom_op({arguments})"]
            lines += [f"op.register_fake({name}_fake)"] * (op.fake is not None)
            setup = f", setup_context={name}_setup_context" * (op.setup_context is not None)
            lines += [f"op.register_autograd({name}_backward{setup})"] * (op.backward is not None)
            self.definitions.append("\n".join(lines))


def _drop_data(node: fx.Node) -> None:
    """Some constants of a graph are data: text for a custom op, and a list of numbers."""
    values = tree_flatten((node.args, node.kwargs))[0]
    if name_of(node) in ("tensor", "as_tensor", "new_tensor") and len(values) > _MAX_LITERALS:
        raise ValueError("the graph holds a list of your numbers. --repro-data allows that")
    if is_custom_op(node) and not name_of(node).startswith("safeops."):
        blank = partial(fx.node.map_aggregate, fn=lambda x: "" if isinstance(x, str) else x)
        node.args, node.kwargs = blank(node.args), blank(node.kwargs)


def _import_of(name: str, x: Any) -> str:
    module, own = getattr(x, "__module__", None), getattr(x, "__name__", None)
    if (
        module is None
        or is_users(sys.modules.get(module))
        or getattr(resolve_name(module), str(own), None) is not x
    ):
        raise ValueError(f"it needs `{name}`, which isn't a function or a number")
    return f"from {module} import {own}" + f" as {name}" * (name != own)


class _Plain(ast.NodeTransformer):
    """Takes out fx's bookkeeping, and spells higher-order operators as a user would."""

    def __init__(self, script: Script, parts: dict[str, str]) -> None:
        self.script, self.parts = script, parts

    def visit_Assign(self, node: ast.Assign) -> Any:
        is_freeing = ast.unparse(node.value) == "None"
        is_part = ast.unparse(node.targets[0]) in self.parts
        return None if is_freeing or is_part else self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> Any:
        return ast.Name(self.parts.get(node.id, node.id), node.ctx)

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        name = ast.unparse(node.func).removeprefix("torch.ops.higher_order.")
        args = list(map(ast.unparse, node.args))
        given = {x.arg: ast.unparse(x.value) for x in node.keywords}
        if name == CHECKPOINT:
            self.script.imports.add("import torch.utils.checkpoint")
            text = f"torch.utils.checkpoint.checkpoint({', '.join(args)}, use_reentrant=False)"
        elif name == AUTOGRAD_FUNCTION:
            kind = args[0].title().replace("_", "")
            constant = given["non_differentiable_idx"]
            source = _FUNCTION.format(
                name=kind, forward=args[0], backward=args[1], constant=constant
            )
            self.script.definitions.append(source.strip())
            text = f"{kind}.apply({', '.join(args[2:])})"
        elif name == "triton_kernel_wrapper_mutation":
            indices = int(given["kernel_idx"]), int(given["constant_args_idx"])
            kernel, constants = definitions.triton_kernel(*indices)
            self.script.bind(kind := f"kernel_{indices[0]}", kernel)
            text = f"{kind}[{given['grid']}[0]](**{given['kwargs']}, **{constants})"
        else:
            return node
        return ast.parse(text, mode="eval").body
