"""The two faults of CUDA graphs.

cudagraph_skipped: a graph that was meant to run as a CUDA graph, and doesn't.
moving_input: a static input whose address keeps changing, so its CUDA graph is re-recorded.

A static input is a tensor that is reached through a module. CUDA graphs take its address to be
fixed. One graph that serves many layers rightly sees many addresses, so each address is counted for
the module that holds the tensor. An allocator may hand out a freed address again by luck, so a new
storage counts as a new address wherever it lies.
"""

import inspect
import re
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from safeops._compat.graphs import Graph, Input, Line, parse_stack
from safeops.diagnostics.replay import is_plain
from safeops.diagnostics.report import Recorder, counted
from safeops.diagnostics.source import locate, plain_name

_MAX_FREED = 8  # freed addresses of one module's tensor
_MAX_ADDRESSES = 32  # live addresses of one module's tensor, or freed ones over all modules
_MAX_REMEMBERED = 4096

_MOVING_FIX = (
    "Pass it to the compiled call as an argument, as a safeops.CacheIndex is passed. Or keep one "
    "buffer, and write to it with .copy_()."
)
_MUTATION_FIX = (
    "Make it a buffer of a module, as a safeops.KVCache's are, or mark it with "
    "torch._dynamo.mark_static_address. Or return the new value instead of writing in place."
)


def report_mutated_inputs(recorder: Recorder, graph: Graph) -> bool:
    """Report the mutated inputs that aren't static inputs, and return whether there are any."""
    written = [x for x in graph.inputs if x.mutated and not x.static]
    if written:
        names = ", ".join(f"`{plain_name(x.source)}`" for x in written)
        what = (
            "CUDA graphs are skipped" if graph.on_cuda else "On a GPU, CUDA graphs would be skipped"
        )
        what += f", because the graph writes to {names}, which no module holds."
        where = locate(written[0].stack)
        recorder.add("cudagraph_skipped", what, where, _MUTATION_FIX, key=(names, *where))
    return bool(written)


def report_skip(recorder: Recorder, graph: Graph | None, message: str) -> None:
    """Report a skip that torch logged. `graph` is the current one, or None in a backward pass."""
    if "mutated input" in message and graph is not None and report_mutated_inputs(recorder, graph):
        return
    reason = re.sub(r"(?s)skipping cudagraphs? due to |\.? *Found from.*", "", message)
    stack = parse_stack(message)
    if not stack and graph is not None:
        stack = [(graph.code.co_filename, graph.code.co_firstlineno)]
    fix = "Move that out of the compiled call."
    if "mutated input" in reason:
        fix = _MUTATION_FIX
    elif "re-recording" in reason:
        fix = "Keep a module's tensors in place, and clone an output before passing it back in."
    elif "cpu" in reason.lower() or "multiple devices" in reason:
        fix = "Keep every tensor of the compiled call on one GPU."
    where = locate(stack)
    what = f"CUDA graphs are skipped, due to {reason.strip().rstrip('.')}."
    recorder.add("cudagraph_skipped", what, where, fix, key=(reason, *where))


@dataclass
class _History:
    """The addresses that one input has had."""

    live: dict[int, "weakref.ref[torch.UntypedStorage]"] = field(default_factory=dict)
    freed: int = 0

    def visit(self, x: Tensor, on_free: Callable[[object], None]) -> None:
        storage, address = x.untyped_storage(), x.data_ptr()
        if (known := self.live.get(address)) is None or known() is not storage:
            kept = {at: ref for at, ref in self.live.items() if ref() is not None}
            self.freed += len(self.live) - len(kept)
            self.live = kept | {address: weakref.ref(storage, on_free)}


@dataclass
class _StaticInput:
    """One static input's history, over all modules and for each module that has held it."""

    input: Input
    overall: _History = field(default_factory=_History)
    by_module: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)

    def moves(self, x: Tensor, module: nn.Module | None, on_free: Callable[[object], None]) -> bool:
        self.overall.visit(x, on_free)
        if module is not None:
            own = self.by_module.setdefault(module, _History())
            own.visit(x, on_free)
            if own.freed >= _MAX_FREED or len(own.live) >= _MAX_ADDRESSES:
                return True
        return self.overall.freed >= _MAX_ADDRESSES


class Addresses:
    """Follows the addresses of one graph's static inputs from call to call."""

    def __init__(self, recorder: Recorder, graph: Graph) -> None:
        self.recorder, self.code, self.recordings = recorder, graph.code, 0
        self.inputs = {n: _StaticInput(x) for n, x in enumerate(graph.inputs) if x.static}
        self.moving: list[tuple[str, list[Line]]] = []
        # A hash of the addresses of each earlier call, kept until one of the storages is freed.
        self.known: set[int] = set()

    def call(self, arguments: Sequence[Any]) -> None:
        """Note a call. If its addresses were seen before, this costs only their hash."""
        try:
            addresses = hash(tuple([arguments[n].data_ptr() for n in self.inputs]))
        except (RuntimeError, AttributeError):  # a sparse tensor, or a wrapper of others
            self.inputs = {n: x for n, x in self.inputs.items() if is_plain(arguments[n])}
            return
        if addresses not in self.known:
            if len(self.known) > _MAX_REMEMBERED:
                self.known.clear()
            self.known.add(addresses)
            scope = self._scope()
            for n, static in list(self.inputs.items()):
                x = arguments[n]
                if is_plain(x) and static.moves(x, _holder(static.input, scope), self._forget):
                    del self.inputs[n]
                    name, where = plain_name(static.input.source), locate(static.input.stack)
                    self.moving.append((name, where))
                    self._report()

    def recorded(self) -> None:
        """Note that torch recorded a CUDA graph during a call."""
        self.recordings += 1
        self._report()

    def _scope(self) -> dict[str, Any]:
        wanted = self.code.co_name, self.code.co_filename
        for frame, _ in walk_stack(inspect.currentframe()):
            if (frame.f_code.co_name, frame.f_code.co_filename) == wanted:
                return {"L": frame.f_locals, "G": frame.f_globals}
        raise LookupError(f"no frame of {self.code.co_name} called its graph")

    def _forget(self, _: object) -> None:
        self.known.clear()

    def _report(self) -> None:
        for name, where in self.moving:
            what = (
                f"`{name}` is reached through a module, so CUDA graphs take its address to be "
                "fixed, but it keeps being replaced. Each new address records the graph again"
            )
            what += f": {counted(self.recordings, 'recording')} so far." if self.recordings else "."
            self.recorder.add("moving_input", what, where, _MOVING_FIX, key=(name, *where))


def _holder(input: Input, scope: dict[str, Any]) -> nn.Module | None:
    """The nearest module on the way to an input. The graph's guards evaluate the same names."""
    for expression in input.holders:
        with suppress(Exception):  # the expression may call a helper that only dynamo has
            if isinstance(found := eval(expression, scope), nn.Module):
                return found
    return None
