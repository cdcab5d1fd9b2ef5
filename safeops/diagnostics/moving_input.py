"""moving_input: a static input whose address keeps changing, so its CUDA graph is re-recorded.

A static input is a tensor that is reached through a module. CUDA graphs take its address to be
fixed. One graph that serves many layers rightly sees many addresses, so each address is counted for
the module that holds the tensor. An allocator may hand out a freed address again by luck, so a new
storage counts as a new address wherever it lies.
"""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from safeops._compat.graphs import Graph, Input, Line
from safeops.diagnostics.report import Recorder, counted
from safeops.diagnostics.source import locate, plain_name, scope_of
from safeops.diagnostics.tensors import is_plain

_MAX_FREED = 8  # freed addresses of one module's tensor
_MAX_ADDRESSES = 32  # live addresses of one module's tensor, or freed ones over all modules
_MAX_REMEMBERED = 4096

_MOVING_FIX = (
    "Pass it to the compiled call as an argument, as a safeops.CacheIndex is passed. Or keep one "
    "buffer, and write to it with .copy_()."
)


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
            scope = scope_of(self.code)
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
