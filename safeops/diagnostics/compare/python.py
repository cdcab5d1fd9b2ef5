"""Checks the tracing stage: that dynamo's rewritten function does what the user's Python does.

When a function has been compiled, each of the two is rehearsed once, with the graph in eager mode.
Then their results are compared, and so are their side effects on tensors and Python objects.
"""

import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from types import FrameType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from safeops._compat.eager import is_higher_order, outside_function_modes
from safeops._compat.graphs import Line
from safeops._compat.traces import Trace, is_assumed_constant, is_changed_on_purpose
from safeops.diagnostics.compare.aside import aside
from safeops.diagnostics.compare.comparison import Comparison
from safeops.diagnostics.compare.difference import find_difference
from safeops.diagnostics.compare.journal import IrreversibleError, Journal, is_alone
from safeops.diagnostics.compare.modes import Noise
from safeops.diagnostics.compare.objects import UNSET, changed, contents
from safeops.diagnostics.compare.rehearsal import RESULT, Rehearsal, RunError
from safeops.diagnostics.compare.replay import Replay
from safeops.diagnostics.compare.snapshot import gpus_of
from safeops.diagnostics.nodes import INLINED, name_of, operations, starts_transform
from safeops.diagnostics.report import Recorder
from safeops.diagnostics.source import (
    Owner,
    callers,
    is_users,
    locate,
    owner_of,
    plain_name,
    shorten,
)

_FIX = "Move that out of the compiled call, or run it with torch.compiler.disable."


def _obstacle(comparison: Comparison | None) -> str | None:
    """Why the Python can't be rehearsed, as far as its graph and the other threads tell."""
    if comparison is not None:
        if comparison.lockstep:
            return "it communicates with other ranks"
        for node in operations(comparison.module):
            if starts_transform(node):
                return "it calls a torch.func transform"
            if is_higher_order(node.target) and (name := name_of(node)) not in INLINED:
                return "it calls a Triton kernel" if "triton" in name else f"it calls `{name}`"
        if comparison.gpus and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph was being captured"
    return None if is_alone() else "another thread was in your code"


def _needs_dynamo(x: Any) -> bool:
    """Whether Python alone wouldn't, or mustn't, do with it what dynamo does."""
    is_loop = isinstance(x, FunctionType) and str(x.__module__).startswith("safeops.loops")
    return is_loop or is_changed_on_purpose(x) or (is_assumed_constant(x) and is_users(x))


class TraceCheck:
    def __init__(self, recorder: Recorder, trace: Trace, comparison: Comparison | None) -> None:
        self.recorder, self.trace, self.comparison = recorder, trace, comparison
        self.journal, self.gpus = Journal(), comparison.gpus if comparison else []

    def run(self) -> None:
        try:
            if (obstacle := _obstacle(self.comparison)) is not None:
                raise IrreversibleError(obstacle)
            self._note_roots()
            try:
                compiled = self._compiled()
            except RunError:
                with suppress(RunError):
                    self._python()
                    raise ValueError("only the trace raises") from None
                return  # the error is the program's own
            python = self._python()
            if (found := self._difference(compiled, python)) is not None:
                self._report(*found, python)
        except IrreversibleError as error:
            self.recorder.skip_trace(self.trace.code, self.trace.locals, str(error))
        except Exception as error:
            reason = error if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
            what = f"the Python of `{self.trace.code.co_name}` couldn't be compared with its trace"
            self.recorder.mark_unchecked("mismatch", f"{what} ({reason}).")

    def _note_roots(self) -> None:
        trace, journal = self.trace, self.journal
        journal.note("", trace.globals)
        for source, x in trace.read_objects():
            if _needs_dynamo(x):
                what = f"`{plain_name(source)}` ({type(x).__name__})"
                raise IrreversibleError(f"it uses {what}, which is meant to act otherwise compiled")
            journal.note(plain_name(source), x)
        for x in self.comparison.held if self.comparison else ():
            journal.note("a constant", x)
        for name, x in [
            *zip(trace.code.co_freevars, trace.closure, strict=True),
            *trace.locals.items(),
        ]:
            journal.follow(name, x, trace.code)
        self.gpus = sorted({*self.gpus, *gpus_of(list(journal.objects.values()))})

    def _python(self, noise: Noise | None = None, *, logs: bool = False) -> Rehearsal:
        def call() -> Any:
            with noise or nullcontext():
                return self.trace.call(self.trace.code)

        return Rehearsal(self.journal, self.gpus, logs=logs).run(call)

    def _compiled(self, *, logs: bool = False) -> Rehearsal:
        rehearsal = Rehearsal(self.journal, self.gpus, logs=logs)

        def run_graph(arguments: Sequence[Any]) -> Any:
            assert self.comparison is not None
            # AOTAutograd traces through a function under allow_in_graph, for its tensors alone.
            is_traced = self.comparison.graph.backend.name != "eager"
            undoing = self.comparison.undoing_python() if is_traced else nullcontext()
            eager = Replay(self.comparison.module, [])
            with undoing, outside_function_modes(), rehearsal:
                outputs = eager(*rehearsal.swap([*arguments, *self.comparison.held]))
            if eager.wrong_fake is not None:
                raise IrreversibleError("a custom op's fake implementation is wrong")
            return outputs

        with aside.diverting(run_graph):
            return rehearsal.run(partial(self.trace.call, self.trace.rewritten))

    def _difference(self, compiled: Rehearsal, python: Rehearsal) -> tuple[str, str] | None:
        """The expression of the first value that differs, and how it does."""
        for one, other in ((compiled, python), (python, compiled)):  # what only one has changed
            for name, (key, place) in other.places.items():
                if name not in one.places:
                    is_array = isinstance(x := self.journal.objects[key], np.ndarray)
                    one.flatten(name, x if is_array else self.journal.before[key].get(place, UNSET))
            for name, x in other.written.items():
                one.values.setdefault(name, x.detach())
        for name in python.values | compiled.values:
            ours, theirs = compiled.values.get(name, UNSET), python.values.get(name, UNSET)
            is_numeric = all(isinstance(x, (Tensor, float)) for x in (ours, theirs))
            if not is_numeric and (
                isinstance(ours, Tensor) or isinstance(theirs, Tensor) or ours != theirs
            ):
                return name, f"is {_show(ours)} compiled, and {_show(theirs)} in eager"
        found = find_difference(compiled.values, python.values, lambda x: self._python(x).values)
        return found and (found.key, found.text)

    def _report(self, name: str, text: str, python: Rehearsal) -> None:
        code, operation = self.trace.code, None
        inner = name.removeprefix("len(")
        is_result = inner.startswith(RESULT)
        subject = f"`{name.replace(RESULT, f'{code.co_name}(…)')}`"
        what = f"{subject} {text}." if is_result else f"After the call, {subject} {text}."
        stack: list[Line] = []
        if isinstance(python.values.get(name), Tensor):
            made = {x.digest for x in self._compiled(logs=True).log or ()}
            if first := next(
                (x for x in self._python(logs=True).log or () if x.digest not in made), None
            ):
                operation, stack = first.name.strip("_"), first.stack
                what += f" The first operation that differs is `{operation}`, in the forward pass."
        elif changes := [x for x in python.places if inner.startswith(x)]:
            stack = self._find_change(*python.places[max(changes, key=len)])
        what += (
            " The tracing stage brings it in: the graph and its side effects aren't the Python's."
        )
        where = locate(stack or [(code.co_filename, code.co_firstlineno)])
        details = {"operation": operation, "direction": "forward", "stage": "tracing"}
        self.recorder.add("mismatch", what, where, _FIX if stack else None, (code, name), details)

    def _find_change(self, key: int, place: Any) -> list[Line]:
        """Rehearse the Python a line at a time, for the first line that changes that place."""
        x, before = self.journal.objects[key], self.journal.before[key]
        found: list[Line] = []
        previous: list[Line] = []

        def step(frame: FrameType, event: str, _: object) -> Any:
            if found or owner_of(frame.f_code.co_filename) < Owner.LIBRARY:
                return None
            if event != "call" and place in changed(before, contents(x)):
                found.extend(previous)
            elif event == "line":
                previous[:] = callers()
            return step

        def call() -> None:
            tracer = sys.gettrace()
            sys.settrace(step)
            try:
                self.trace.call(self.trace.code)
            finally:
                sys.settrace(tracer)

        Rehearsal(self.journal, self.gpus).run(call)
        return found


def _show(x: Any) -> str:
    return "a tensor" if isinstance(x, Tensor) else shorten(repr(x), 60)
