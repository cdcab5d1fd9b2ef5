"""moving_input: a tensor that CUDA graphs take to be fixed, but whose address keeps changing.

One graph that serves many layers rightly sees many addresses, so each is counted for the module
that holds the tensor. And an allocator may hand out a freed address again, by luck, so a new
storage counts as a new place wherever it lies.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn

from safeops._compat.graphs import Graph, Input, Line
from safeops.diagnostics.places import locate, plain_name
from safeops.diagnostics.replay import is_plain
from safeops.diagnostics.report import Recorder, counted, make_finding

MOST_ABANDONED = 8  # places of one module's tensor that no longer exist
MOST_PLACES = 32  # that still exist; or that don't, over all modules
MOST_REMEMBERED = 4096

CURE = (
    "Pass it to the compiled call as an argument, as a safeops.CacheIndex is passed. Or keep one "
    "buffer, and write to it with .copy_()."
)


@dataclass
class _Places:
    """Where one input has been."""

    living: dict[int, "weakref.ref[torch.UntypedStorage]"] = field(default_factory=dict)
    abandoned: int = 0

    def visit(self, x: Tensor, on_death: Callable[[object], None]) -> None:
        storage, address = x.untyped_storage(), x.data_ptr()
        if (known := self.living.get(address)) is None or known() is not storage:
            kept = {at: ref for at, ref in self.living.items() if ref() is not None}
            self.abandoned += len(self.living) - len(kept)
            self.living = kept | {address: weakref.ref(storage, on_death)}


@dataclass
class _Track:
    input: Input
    overall: _Places = field(default_factory=_Places)
    by_module: dict[int, tuple["weakref.ref[nn.Module]", _Places]] = field(default_factory=dict)

    def moves(
        self, x: Tensor, module: nn.Module | None, on_death: Callable[[object], None]
    ) -> bool:
        self.overall.visit(x, on_death)
        if module is not None:
            if id(module) not in self.by_module or self.by_module[id(module)][0]() is not module:
                self.by_module[id(module)] = weakref.ref(module), _Places()
            own = self.by_module[id(module)][1]
            own.visit(x, on_death)
            if own.abandoned >= MOST_ABANDONED or len(own.living) >= MOST_PLACES:
                return True
        return self.overall.abandoned >= MOST_PLACES


class Addresses:
    """Follows one graph's calls."""

    def __init__(self, recorder: Recorder, graph: Graph) -> None:
        self.recorder, self.code, self.recordings = recorder, graph.code, 0
        self.tracks = {n: _Track(x) for n, x in enumerate(graph.inputs) if x.static}
        self.moving: list[tuple[str, list[Line]]] = []
        self.known: set[int] = set()  # hashes of calls' addresses, while those storages all live

    def call(self, arguments: Sequence[Any]) -> None:
        """A warm call does no more than hash its addresses."""
        try:
            addresses = hash(tuple([arguments[n].data_ptr() for n in self.tracks]))
        except (RuntimeError, AttributeError):  # a sparse tensor, or a wrapper of others
            self.tracks = {n: x for n, x in self.tracks.items() if is_plain(arguments[n])}
            return
        if addresses not in self.known:
            if len(self.known) > MOST_REMEMBERED:
                self.known.clear()
            self.known.add(addresses)
            scope = self._scope()
            for n, track in list(self.tracks.items()):
                x = arguments[n]
                if is_plain(x) and track.moves(x, _holder(track.input, scope), self._forget):
                    del self.tracks[n]
                    self.moving.append((plain_name(track.input.source), locate(track.input.stack)))
                    self._report()

    def recorded(self) -> None:
        self.recordings += 1
        self._report()

    def _scope(self) -> dict[str, Any]:
        frame = inspect.currentframe()
        wanted = self.code.co_name, self.code.co_filename
        while frame is not None:
            if (frame.f_code.co_name, frame.f_code.co_filename) == wanted:
                return {"L": frame.f_locals, "G": frame.f_globals}
            frame = frame.f_back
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
            self.recorder.add((name, *where), make_finding("moving_input", what, where, CURE))


def _holder(input: Input, scope: dict[str, Any]) -> nn.Module | None:
    """The nearest module on the way to an input. The graph's guards evaluate the same names."""
    for expression in input.holders:
        with suppress(Exception):  # it calls a helper of dynamo's
            if isinstance(found := eval(_compiled(expression), scope), nn.Module):
                return found
    return None


@lru_cache(maxsize=MOST_REMEMBERED)
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<input>", "eval")
