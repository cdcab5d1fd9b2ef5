"""Describes what dynamo made of one call of a function, so that the two can be run side by side."""

import inspect
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from importlib import import_module
from types import CodeType, FrameType, FunctionType
from typing import Any

import torch

from safeops._compat.intercept import replaced


@dataclass
class Trace:
    """A call that dynamo traced to its end, with no graph break."""

    code: CodeType
    rewritten: CodeType  # it calls the graph, and then repeats the Python's side effects
    locals: dict[str, Any]
    globals: dict[str, Any]
    closure: tuple[Any, ...]
    sources: list[str]  # expressions for all that dynamo read

    def call(self, code: CodeType) -> Any:
        """Call either code with this call's arguments."""
        names, varargs, varkw = inspect.getargs(self.code)
        count, values = self.code.co_argcount, self.locals
        args = [*(values[name] for name in names[:count]), *values.get(varargs or "", ())]
        kwargs = {name: values[name] for name in names[count:]} | values.get(varkw or "", {})
        return FunctionType(code, self.globals, closure=self.closure)(*args, **kwargs)

    def read_objects(self) -> Iterator[tuple[str, Any]]:
        """Evaluate the sources, as the guards do."""
        helpers = import_module("torch._dynamo.guards")._get_closure_vars()
        scope = {**helpers, "L": self.locals, "G": self.globals}
        for source in self.sources:
            with suppress(Exception):  # some name what exists only in the rewritten code
                yield source, eval(source, scope)


def sources_read(output: Any) -> list[str]:
    found: dict[str, None] = {}
    stored = output.side_effects.id_to_variable.values()
    for source in [*(x.originating_source for x in output.guards), *(x.source for x in stored)]:
        while source is not None:
            with suppress(NotImplementedError):  # a value that dynamo made up has no name
                found[source.name] = None
            source = getattr(source, "base", None)
    return sorted(filter(None, found), key=len)


class _Claim(threading.local):
    is_compiling = False


_claim = _Claim()
_ANSWER = (lambda: _claim.is_compiling).__code__


@contextmanager
def as_when_traced() -> Iterator[None]:
    """Python takes the branches that dynamo took, and inlines the compiled functions it calls."""
    frames = import_module("torch._dynamo.eval_frame")
    with ExitStack() as stack:
        # Code may have imported these by name, so we replace their bodies, but not their globals.
        stack.enter_context(replaced(torch.compiler, "_claim", _claim))
        for function in (torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling):
            stack.callback(setattr, function, "__code__", function.__code__)
            function.__code__ = _ANSWER
        stack.enter_context(replaced(frames, "_stance", frames.DynamoStance("force_eager")))
        stack.enter_context(claiming_to_compile(True))
        yield


def is_changed_on_purpose(x: Any) -> bool:
    """Whether dynamo is meant to treat it otherwise than Python does."""
    if isinstance(x, (torch.optim.Optimizer, logging.Logger)):
        return True
    config = import_module("torch._dynamo.config")
    logging_functions = [*config.reorderable_logging_functions, *config.ignore_logging_functions]
    return any(x is function for function in logging_functions)


def is_assumed_constant(x: Any) -> bool:
    return isinstance(x, FunctionType) and bool(vars(x).get("_dynamo_marked_constant"))


def running_frames() -> dict[int, FrameType]:
    """Each thread's innermost frame."""
    return sys._current_frames()


def claiming_to_compile(answer: bool) -> AbstractContextManager[None]:
    """Within `as_when_traced`, decide what `torch.compiler.is_compiling` says in this thread."""
    return replaced(_claim, "is_compiling", answer)
