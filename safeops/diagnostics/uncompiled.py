"""not_compiled: something was given to torch.compile, and its code then ran in eager mode.

torch.compile leaves a module as it is, and returns a wrapper that compiles only its `forward`. So
the module's other methods run uncompiled, and so does the module itself.
"""

import dis
import inspect
import itertools
import re
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, wraps
from inspect import currentframe
from traceback import walk_stack
from types import CodeType, FrameType, MethodType
from typing import Any

import torch
from torch import nn

from safeops._compat import module_calls, skipped
from safeops._compat.graphs import Line
from safeops.diagnostics.report import Recorder
from safeops.diagnostics.source import Owner, locate, owner_of

_COMPUTES = re.compile(r"(^|add|b)mm$|matmul$|^linear$|einsum$|^conv\w*\dd$|dot_product_attention$")


def report_failure(recorder: Recorder, code: CodeType, error: Exception) -> None:
    reason = str(error).strip().partition("\n\n")[0]
    what = f"`{code.co_name}` runs uncompiled, since suppress_errors hides this failure: {reason}"
    recorder.add("not_compiled", what, locate([(code.co_filename, code.co_firstlineno)]), None)


@cache
def _multiplies_matrices(code: CodeType) -> bool:
    is_users = owner_of(code.co_filename) == Owner.USER
    return is_users and any(x.argrepr == "@" for x in dis.get_instructions(code))


def _caller_of_compile() -> FrameType | None:
    """The user's frame that called torch.compile, unless torch or a library did."""
    frames = [frame for frame, _ in walk_stack(currentframe())]
    for called, caller in itertools.pairwise(frames):
        if (owner := owner_of(caller.f_code.co_filename)) >= Owner.LIBRARY:
            is_direct = called.f_code.co_filename == torch.__file__
            return caller if is_direct and owner == Owner.USER else None
    return None


def _drops_result(frame: FrameType) -> bool:
    following = (x for x in dis.get_instructions(frame.f_code) if x.offset > frame.f_lasti)
    return next(following).opname == "POP_TOP"


class _Work:
    """A profiler that stops at the first sign of a model's work, unlike saving or counting."""

    found = False

    @partial(skipped, recursive=True)
    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call":
            self.found = bool(_COMPUTES.search(getattr(function, "__name__", "")))
        elif event == "call":
            self.found = frame.f_code.co_name == "forward" or _multiplies_matrices(frame.f_code)
        if self.found:
            sys.setprofile(None)


class _Thread(threading.local):
    graph_calls = 0


class Uncompiled:
    def __init__(self, recorder: Recorder, undo: ExitStack) -> None:
        self.recorder: Recorder | None = recorder  # a method of ours may outlive the watch
        self.thread, self.methods = _Thread(), dict[Any, Any]()
        # Until anything is traced: the modules that were given to torch.compile, and by their ids,
        # the class and the first call of those that have run since.
        self.probed = weakref.WeakSet[nn.Module]()
        self.bypassed: dict[int, tuple[str, list[Line]]] = {}
        undo.callback(self._close)

    def graph_called(self) -> None:
        self.thread.graph_calls += 1

    def made(self, original: object) -> None:
        """torch.compile has wrapped a function or a module."""
        if (frame := _caller_of_compile()) is not None and _drops_result(frame):
            what = "The result of torch.compile is thrown away, so the original runs uncompiled."
            self._add(what, locate([]), "Keep the result, and call that.")
        elif frame is not None and isinstance(original, nn.Module):
            self.probed.add(original)
            module_calls.probe_calls(original, self._module_called)

    def stop_probing(self) -> None:
        """Call it before dynamo traces anything, since it mustn't meet a probe."""
        for module in list(self.probed):
            module_calls.remove_probe(module)
        self.probed.clear()
        self.bypassed.clear()

    def fetched(self, value: Any) -> Any:
        """Stands in for an attribute that was read through a compiled module."""
        if not (type(value) is MethodType and isinstance(value.__self__, nn.Module)):
            return value
        code = getattr(inspect.unwrap(function := value.__func__), "__code__", None)
        if code is None or owner_of(code.co_filename) == Owner.TORCH:
            return value
        if function not in self.methods:
            self.methods[function] = self._watching(function)
        return MethodType(self.methods[function], value.__self__)

    def _watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @skipped
        @wraps(function)
        def method(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or module_calls.is_in_compiled_call():
                return function(module, *args, **kwargs)
            work, calls = _Work(), self.thread.graph_calls
            if self.recorder is not None and sys.getprofile() is None:
                sys.setprofile(work)
            try:
                result = function(module, *args, **kwargs)
            finally:
                if sys.getprofile() is work:
                    sys.setprofile(None)
            if work.found and calls == self.thread.graph_calls and result is not None:
                self._report_method(module, function.__name__)
            return result

        return method

    def _report_method(self, module: nn.Module, name: str) -> None:
        self.stop_probing()  # one finding is enough
        what = (
            f"`{name}` ran wholly uncompiled. torch.compile(module) compiles only `forward`, and "
            "passes other methods on to the original module."
        )
        fix = f"If it calls the module, use module.compile(). If not, compile `{name}` itself."
        if name == "generate" and hasattr(module, "generation_config"):
            fix = "Use safeops.Engine, or else model.compile() and cache_implementation='static'."
        self._add(what, locate([]), fix)

    def _module_called(self, module: nn.Module, is_compiled: bool) -> None:
        if is_compiled:
            self.stop_probing()
        elif id(module) not in self.bypassed:
            self.bypassed[id(module)] = type(module).__name__, locate([])

    def _add(self, what: str, where: list[Line], fix: str) -> None:
        if self.recorder is not None:
            self.recorder.add("not_compiled", what, where, fix)

    def _close(self) -> None:
        for name, where in self.bypassed.values():
            what = f"This `{name}` was given to torch.compile, but only the original was called."
            self._add(what, where, "Call what torch.compile returned, or use module.compile().")
        self.stop_probing()
        self.recorder = None
