"""Notes what Python objects hold before code runs, to tell what it changed and to put that back.

Each of the user's functions is looked at as it is called: the globals that it names, those of its
arguments that existed before, and whatever these lead to by the attributes that it names.
"""

import random
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from traceback import walk_stack
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, Self

import torch

from safeops._compat.traces import running_frames
from safeops.diagnostics.compare.objects import (
    SCALARS,
    UNSET,
    Contents,
    Place,
    changed,
    contents,
    restore,
)
from safeops.diagnostics.source import Owner, is_users, owner_of

_MAX_OBJECTS = 200_000
_REGISTRIES = {"_modules", "_buffers", "_parameters"}  # where a module keeps such attributes
_CACHE: Any = type(cache(len))
_OPAQUE = (Iterator, random.Random, torch.Generator)  # their state isn't in Python objects


class IrreversibleError(Exception):
    """The code mustn't be rehearsed, mostly because its changes couldn't be undone."""


def is_alone() -> bool:
    """Whether no other thread is in the user's code. Undoing our changes would undo its too."""
    others = [x for thread, x in running_frames().items() if thread != threading.get_ident()]
    files = {frame.f_code.co_filename for top in others for frame, _ in walk_stack(top)}
    return Owner.USER not in map(owner_of, files)


def _names(code: CodeType) -> set[str]:
    """Its attributes and globals, and the strings that it may give to getattr."""
    names = {*code.co_names, *(x for x in code.co_consts if isinstance(x, str))}
    return names.union(*(_names(x) for x in code.co_consts if isinstance(x, CodeType)))


def _owner(x: Any) -> Owner:
    """Whose module, class or function it is. Any other object counts as the user's."""
    if issubclass(type(x), type):
        x = sys.modules.get(x.__module__, sys.modules["__main__"])
    if type(x) is FunctionType:
        return owner_of(x.__code__.co_filename)
    if x is sys.modules:
        return Owner.TORCH
    if not issubclass(type(x), ModuleType) or x.__name__ == "__main__":
        return Owner.USER
    if x.__name__.partition(".")[0] in {"torch", *sys.stdlib_module_names}:
        return Owner.TORCH
    return owner_of(vars(x).get("__file__") or "<frozen >")


def _inner(name: str, x: Any) -> list[tuple[str, Any]]:
    """What any use of an object may reach, whichever attributes the code names."""
    if type(x) is FunctionType:
        cells = zip(x.__code__.co_freevars, x.__closure__ or (), strict=True)
        return [*cells, (f"{name}.__defaults__", x.__defaults__)]
    if type(x) is MethodType:
        return [(name, x.__func__), (name.rpartition(".")[0], x.__self__)]
    if type(x) in (staticmethod, classmethod, property, partial):
        return [(name, getattr(x, key, None)) for key in ("__func__", "fget", "func", "args")]
    if issubclass(type(x), type):
        return [
            (f"{name}.{key}", y) for key, y in vars(x).items() if type(y) in (FunctionType, _CACHE)
        ]
    return [(kind.__name__, kind) for kind in type(x).__mro__]


class Journal:
    """As a context, it follows the user's functions, and undoes their changes on the way out."""

    def __init__(self) -> None:
        self.objects: dict[int, Any] = {}
        self.names: dict[int, str] = {}  # how the code reached each; "" for a module's globals
        self.before: dict[int, Contents] = {}
        self.followed: set[tuple[int, CodeType | None]] = set()
        self.cached: dict[Any, int] = {}  # how many results each functools.lru_cache held
        self.is_paused = False

    def __enter__(self) -> Self:
        self.profiler = sys.getprofile()
        if self.profiler is not None and not callable(self.profiler):
            raise IrreversibleError("a Python profiler was running")
        sys.setprofile(self._called)
        return self

    def __exit__(self, *_: object) -> None:
        sys.setprofile(self.profiler)
        for key, before in self.before.items():
            restore(self.objects[key], before)
        for function, count in self.cached.items():  # dynamo bypasses these, and Python doesn't
            if function.cache_info().currsize != count:
                function.cache_clear()

    @contextmanager
    def paused(self) -> Iterator[None]:
        earlier, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = earlier

    def note(self, name: str, x: object) -> None:
        """Note one object, which may be a library's module or class."""
        if type(x) not in SCALARS and id(x) not in self.objects and _owner(x) > Owner.TORCH:
            if issubclass(type(x), _OPAQUE):
                raise IrreversibleError(
                    f"it uses `{name}` ({type(x).__name__}), which can't be reset"
                )
            if len(self.objects) > _MAX_OBJECTS:
                raise IrreversibleError(f"it reaches over {_MAX_OBJECTS:,} objects")
            if type(x) is _CACHE:
                self._note_cache(name, x)
            self.objects[id(x)], self.names[id(x)], self.before[id(x)] = x, name, contents(x)

    def _note_cache(self, name: str, function: Any) -> None:
        """It can only be emptied. A library's does no harm then, but the user's may."""
        self.cached[function] = function.cache_info().currsize
        if self.cached[function] and is_users(function.__wrapped__):
            raise IrreversibleError(f"it calls `{name}`, whose lru_cache holds results")

    def follow(self, name: str, x: object, code: CodeType | None = None) -> None:
        """Note an object, and all that `code` can reach from it."""
        attributes = _REGISTRIES | {"cell_contents"} | (set() if code is None else _names(code))
        waiting = deque([(name, x)])
        while waiting:
            name, x = waiting.popleft()
            if type(x) in SCALARS or (id(x), code) in self.followed or _owner(x) < Owner.USER:
                continue
            self.note(name, x)
            self.followed.add((id(x), code))
            waiting += _inner(name, x)
            for place, value in self.before[id(x)].items():
                if place.kind == "elements":
                    held = enumerate(value)
                    waiting += [(f"{name}[{n}]", y) for n, y in held if type(y) not in SCALARS]
                elif place.kind == "item" or place.key in attributes:
                    waiting.append((place.within(name), value))

    def changes(self) -> Iterator[tuple[int, Place, Any]]:
        """The id of each object that has changed, the place in it, and what that holds now."""
        for key, before in list(self.before.items()):
            now = contents(self.objects[key])
            for place in changed(before, now):
                if not (isinstance(place.key, str) and place.key.startswith("__")):  # Python's own
                    yield key, place, now.get(place, UNSET)

    def _called(self, frame: FrameType, event: str, _: object) -> None:
        code = frame.f_code
        if event != "call" or self.is_paused or owner_of(code.co_filename) != Owner.USER:
            return
        self.note("", frame.f_globals)
        for name in _names(code):
            self.follow(name, self.before[id(frame.f_globals)].get(Place("item", name)), code)
        for value in frame.f_locals.values():
            if id(value) in self.objects:
                self.follow(self.names[id(value)], value, code)
