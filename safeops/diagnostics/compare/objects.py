"""Reads and restores what a Python object holds, without running any method of the user's."""

import threading
from collections import OrderedDict, deque
from contextlib import suppress
from types import CellType, MemberDescriptorType
from typing import Any, Literal, NamedTuple

import numpy as np

SCALARS = (type(None), bool, int, float, complex, str, bytes)
_COLLECTIONS = (list, deque, set, bytearray, tuple, frozenset)


class _Unset:
    def __repr__(self) -> str:
        return "unset"


UNSET = _Unset()


class Place(NamedTuple):
    """A dict's item, an attribute, or all the elements of another collection."""

    kind: Literal["item", "attribute", "elements"]
    key: Any = None

    def within(self, name: str) -> str:
        """Its expression, given the object's. A module's globals have none."""
        if self.kind == "elements":
            return f"list({name})" if self == _ORDER else name
        if self.kind == "attribute":
            return name if self.key == "cell_contents" else f"{name}.{self.key}"
        key = repr(self.key) if type(self.key) in SCALARS else f"<{id(self.key):#x}>"
        return f"{name}[{key}]" if name else str(self.key)


Contents = dict[Place, Any]
_ORDER = Place("elements", "keys")  # of an OrderedDict, which may change in nothing else


def _descriptors(x: object) -> dict[str, Any]:
    """The attributes that it keeps outside a `__dict__`."""
    if type(x) is CellType:
        return {"cell_contents": vars(CellType)["cell_contents"]}
    classes = [vars(kind) for kind in type(x).__mro__ if "__slots__" in vars(kind)]
    return {
        name: y for kind in classes for name, y in kind.items() if type(y) is MemberDescriptorType
    }


def _base(x: object, bases: tuple[type, ...]) -> Any:
    return next((base for base in bases if issubclass(type(x), base)), None)


def contents(x: Any) -> Contents:
    found: Contents = {}
    if base := _base(x, (OrderedDict, dict)):
        found = {Place("item", key): value for key, value in base.items(x)}
        found |= {_ORDER: list(base.keys(x))} if base is OrderedDict else {}
    elif base := _base(x, _COLLECTIONS):
        found[Place("elements")] = list(base.__iter__(x))
    elif _base(x, (np.ndarray,)):
        return {Place("elements"): list(x.flat) if x.dtype.hasobject else [x.tobytes()]}
    if type(x).__dictoffset__ or _base(x, (threading.local,)):
        found |= {Place("attribute", name): value for name, value in vars(x).items()}
    for name, descriptor in _descriptors(x).items():
        with suppress(AttributeError, ValueError):  # it is empty
            found[Place("attribute", name)] = descriptor.__get__(x)
    return found


def changed(before: Contents, now: Contents) -> list[Place]:
    def same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) and type(a) in SCALARS and a == b)

    def holds(place: Place) -> bool:
        a, b = before.get(place, UNSET), now.get(place, UNSET)
        return len(a) == len(b) and all(map(same, a, b)) if place.kind == "elements" else same(a, b)

    return [place for place in before | now if not holds(place)]


def restore(x: Any, before: Contents) -> None:
    now = contents(x)
    for place in changed(before, now):
        if place != _ORDER:
            _put(x, place, before.get(place, UNSET))
    keys = [place.key for place in before if place.kind == "item"]
    if (base := _base(x, (OrderedDict, dict))) and list(base.keys(x)) != keys:
        for key in keys:
            base.__setitem__(x, key, base.pop(x, key))


def _put(x: Any, place: Place, value: Any) -> None:
    key = place.key
    if isinstance(x, np.ndarray):
        x.flat[:] = value if x.dtype.hasobject else np.frombuffer(value[0], x.dtype)
    elif place.kind == "elements":
        base = _base(x, _COLLECTIONS)
        base.clear(x)
        (base.update if base is set else base.extend)(x, value)
    elif place.kind == "item":
        base = _base(x, (OrderedDict, dict))
        base.__delitem__(x, key) if value is UNSET else base.__setitem__(x, key, value)
    elif descriptor := _descriptors(x).get(key):
        descriptor.__delete__(x) if value is UNSET else descriptor.__set__(x, value)
    elif isinstance(x, type):
        type.__delattr__(x, key) if value is UNSET else type.__setattr__(x, key, value)
    else:
        _put(vars(x), Place("item", key), value)
