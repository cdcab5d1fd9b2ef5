"""mismatch: what eager mode would run, and a compiled graph is known to leave out.

Dynamo has no guard on a module's lack of hooks, so a graph that was traced without one goes on
serving a module that has one. And a custom op that gives and writes nothing counts as dead code.
"""

import re
from contextlib import suppress
from types import FunctionType
from typing import Any

from torch import nn

from safeops._compat.eager import is_dropped_if_unused
from safeops._compat.graphs import Graph, stack_of
from safeops._compat.module_calls import hooks_of, hooks_registered
from safeops.diagnostics.nodes import is_custom_op, name_of, operations
from safeops.diagnostics.report import Recorder
from safeops.diagnostics.source import Owner, locate, owner_of, plain_name, scope_of

_HOOK_FIX = (
    "Register it before the first compiled call, or call torch.compiler.reset() after you do. Or "
    "set torch._dynamo.config.skip_nnmodule_hook_guards = False before anything compiles."
)
_MAX_REMEMBERED = 4096


def report_dropped_ops(recorder: Recorder, graph: Graph) -> None:
    if graph.backend.name not in ("inductor", "aot_eager"):
        return
    for node in operations(graph.module):
        if is_custom_op(node) and is_dropped_if_unused(node.target):
            name = name_of(node)
            what = f"`{name}` never runs compiled: it returns nothing and declares no write."
            fix = (
                "List what it writes in mutates_args, or have it return a tensor that is then used."
            )
            details = {"operation": name, "direction": "forward", "stage": "autograd"}
            recorder.add("mismatch", what, locate(stack_of(node)), fix, details=details)


class Hooks:
    """Looks for new hooks on the modules whose calls one graph stands for."""

    def __init__(self, recorder: Recorder, graph: Graph) -> None:
        self.recorder, self.code = recorder, graph.code
        self.calls = {x.source: x for x in reversed(graph.module_calls)}
        self.expressions = {x: compile(x, "<source>", "eval") for x in reversed(self.calls)}
        self.checked: set[int] = set()

    def call(self) -> None:
        """Look again only after a hook is registered, or for other modules, as of another layer."""
        if not self.calls or not hooks_registered():
            return
        scope = scope_of(self.code)
        modules = [id(x) for x in scope["L"].values() if isinstance(x, nn.Module)]
        if (key := hash((hooks_registered(), *modules))) in self.checked:
            return
        if len(self.checked) > _MAX_REMEMBERED:
            self.checked.clear()
        self.checked.add(key)
        missed: dict[str, tuple[str, Any]] = {}
        for source, expression in self.expressions.items():
            with suppress(Exception):  # the expression may call a helper that only dynamo has
                for kind, hooks in hooks_of(eval(expression, scope)).items():
                    if kind not in self.calls[source].hooks:
                        missed.setdefault(kind, (source, next(iter(hooks.values()))))
        for kind, (source, hook) in missed.items():
            name = f" `{hook.__name__}`" if isinstance(hook, FunctionType) else ""
            module = plain_name(source)
            if owner_of(self.code.co_filename) == Owner.TORCH:  # its wrapper of a Sequential
                module = re.sub(r"^fn\b", "module", module)
            what = (
                f"The {kind.strip('_').replace('_', ' ').removesuffix('s')}{name} never runs for "
                f"`{module}`, because its graph was traced without it."
            )
            where, details = locate(self.calls[source].stack), {"stage": "tracing"}
            self.recorder.add("mismatch", what, where, _HOOK_FIX, (kind, *where), details)
