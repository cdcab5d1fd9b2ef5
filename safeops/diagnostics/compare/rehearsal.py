"""Runs Python on copies of its tensors, notes all that it does, and undoes it."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from safeops._compat.eager import outside_function_modes
from safeops._compat.graphs import Line
from safeops._compat.intercept import replaced
from safeops._compat.pytrees import tree_flatten
from safeops._compat.traces import as_when_traced, claiming_to_compile
from safeops.diagnostics.compare.difference import mark_unwritten
from safeops.diagnostics.compare.journal import IrreversibleError, Journal
from safeops.diagnostics.compare.objects import SCALARS, UNSET, contents
from safeops.diagnostics.compare.snapshot import attach, isolated
from safeops.diagnostics.source import callers, plain_name
from safeops.diagnostics.tensors import bytes_of, is_plain, plain_tensors

RESULT = "the result"
_MAX_DEPTH = 8


class RunError(Exception):
    """The rehearsed code raised."""


@dataclass(frozen=True)
class Known:
    """Stands for an object that existed before the run."""

    key: int
    name: str

    def __repr__(self) -> str:
        return f"`{self.name}`"


class Operation(NamedTuple):
    name: str
    stack: list[Line]
    digest: str  # of its results


class Rehearsal(TorchFunctionMode):
    """One run. Python sees its own tensors, and each of torch's functions gets their copies."""

    def __init__(self, journal: Journal, gpus: list[int], *, logs: bool = False) -> None:
        super().__init__()
        self.journal, self.gpus = journal, gpus
        self.copies: dict[int, Tensor] = {}  # by the original's id
        self.originals: dict[int, Tensor] = {}  # by the copy's
        self.storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
        self.log: list[Operation] | None = [] if logs else None
        # By expression, the result and all that the run changed, down to tensors and scalars.
        self.values: dict[str, Any] = {}
        self.places: dict[str, tuple[int, Any]] = {}  # the object and place of each change
        self.written: dict[str, Tensor] = {}  # the original of each tensor that changed

    def run(self, function: Callable[[], Any]) -> "Rehearsal":
        apply: Any = vars(torch.autograd.Function)["apply"]
        state: Any = np.random.get_state()

        def on_copies(kind: type, *args: Any, **kwargs: Any) -> Any:
            return apply.__get__(None, kind)(*self.swap(args), **self.swap(kwargs))

        with isolated(self.gpus), self.journal:
            with (
                as_when_traced(),
                replaced(torch.autograd.Function, "apply", classmethod(on_copies)),
                self,
            ):
                try:
                    result = contextvars.copy_context().run(function)
                except IrreversibleError:
                    raise
                except Exception as error:
                    raise RunError(f"{type(error).__name__}: {error}") from None
            if not all(map(np.array_equal, state, np.random.get_state())):
                raise IrreversibleError("it draws random numbers with numpy")
            self._describe(result)
        self.copies, self.originals, self.storages = {}, {}, {}
        return self

    def swap(self, tree: Any) -> Any:
        """The tree, with copies in place of the tensors that existed before."""
        return _mapped(self._copy_of, tree)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A custom op's code runs as it does in the graph, and what it does to Python is its own.
        with self.journal.paused(), claiming_to_compile(False):
            result = func(*self.swap(args), **self.swap(kwargs or {}))
            mark_unwritten(name := getattr(func, "__name__", ""), result)
            if self.log is not None and (tensors := plain_tensors(result)):
                sums = [(x.shape, x.detach().to(torch.complex128).sum()) for x in tensors]
                digest = repr([(shape, total.item()) for shape, total in sums])
                self.log.append(Operation(name, callers(), digest))
        return _mapped(lambda x: self.originals.get(id(x), x), result)

    def _copy_of(self, x: Tensor) -> Tensor:
        if id(x) not in self.journal.objects:
            return x
        if id(x) not in self.copies:
            with outside_function_modes():
                self.copies[id(x)] = copy = self._copy(x)
            self.originals[id(copy)] = x
        return self.copies[id(x)]

    def _copy(self, x: Tensor) -> Tensor:
        if not is_plain(x) or x.is_conj() or x.is_neg():
            raise IrreversibleError(f"it takes a {type(x).__name__} that can't be copied")
        if (storage := x.untyped_storage()) not in self.storages:
            self.storages[storage] = storage.clone()
        copy = x.detach().new_empty(0)
        copy.set_(self.storages[storage], x.storage_offset(), x.shape, x.stride())
        if x.requires_grad:
            attach(copy, as_leaf=x.is_leaf)
        if x.is_leaf and x.grad is not None:
            self.journal.note(f"{self.journal.names[id(x)]}.grad", x.grad)
            copy.grad = self._copy_of(x.grad)
        return copy

    def _describe(self, result: Any) -> None:
        self.flatten(RESULT, result)
        for key, place, value in self.journal.changes():
            name = plain_name(place.within(self.journal.names[key]))
            self.places[name] = key, place
            is_array = isinstance(x := self.journal.objects[key], np.ndarray)
            self.flatten(name, x if is_array else value)
        for key, copy in self.copies.items():
            x, name = self.journal.objects[key], self.journal.names[key]
            if x.shape != copy.shape or not torch.equal(bytes_of(x), bytes_of(copy)):
                self.values[name], self.written[name] = copy.detach(), x

    def flatten(self, name: str, x: Any, within: tuple[int, ...] = ()) -> None:
        if isinstance(x, Tensor):
            self.values[name] = self.copies.get(id(x), x).detach()
        elif isinstance(x, (np.ndarray, np.generic)):
            self.values[name] = torch.tensor(x.copy()) if x.dtype.kind in "biufc" else None
        elif id(x) in self.journal.objects and not isinstance(x, tuple):
            self.values[name] = Known(id(x), self.journal.names[id(x)])
        elif isinstance(x, (*SCALARS, torch.dtype, torch.device)) or x is UNSET:
            self.values[name] = x
        elif (
            not (callable(x) or isinstance(x, ModuleType) or id(x) in within)
            and len(within) < _MAX_DEPTH
        ):
            for place, value in contents(x).items():
                if place.kind == "elements":
                    self.values[f"len({place.within(name)})"] = len(value)
                    ordered = () if isinstance(x, (set, frozenset)) else value
                    for n, element in enumerate(ordered):
                        self.flatten(f"{place.within(name)}[{n}]", element, (*within, id(x)))
                elif type(place.key) in SCALARS and not str(place.key).startswith("__"):
                    self.flatten(place.within(name), value, (*within, id(x)))


def _mapped(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    leaves, layout = tree_flatten(tree)
    mapped = [function(x) if isinstance(x, Tensor) else x for x in leaves]
    return (
        tree
        if all(a is b for a, b in zip(leaves, mapped, strict=True))
        else layout.unflatten(mapped)
    )
