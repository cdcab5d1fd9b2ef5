"""Launch plans, which take the Python out of repeated calls on a GPU.

Checking arguments, choosing tiles and having Triton bind a launch take longer than most of our
kernels run. But all of that follows from the arguments' shapes, strides and dtypes. So the second
time that a `planned` function meets the same ones, we record its allocations and launches. From
then on, we repeat those with the new addresses, and don't run the function.

A function that does anything else to a tensor, such as copying it, simply runs every time.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, wraps
from operator import itemgetter
from types import NoneType
from typing import Any, NamedTuple, TypeVar, TypeVarTuple
from weakref import ref

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from safeops._compat import dispatch
from safeops._compat.frames import skipped
from safeops_kernels.common import launch

Ts = TypeVarTuple("Ts")
R = TypeVar("R")

MAX_KEYS, MAX_SHAPES = 1024, 16  # kinds of call that are remembered, and shapes for each
MAX_EXTRA = 2**26  # bytes past the function's own peak: a plan holds all temporaries at once
_ALLOCATION_ALIGNMENT = 512  # as in torch's allocator

# What a function may do to tensors, and still be repeated. `__get__` reads an attribute.
_READS = {"__get__", "__len__", "dim", "element_size", "get_device", "is_contiguous", "numel"}
_READS |= {"size", "stride", "is_neg", "_is_zerotensor"}
_ALLOCATIONS = {"empty_like", "new_empty"}
_VIEWS = {"__get__", "__getitem__", "contiguous", "detach", "expand", "flatten", "permute", "to"}
_VIEWS |= {"movedim", "reshape", "transpose", "view"}
_TENSORS, _CONSTANTS = {Tensor, torch.nn.Parameter}, {NoneType, bool, int, float, str}
_TRITON_CONSTANTS = {"constexpr", "dtype"}


def _tuple_getter(places: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    return itemgetter(*places) if len(places) > 1 else lambda x: tuple(x[i] for i in places)


class _Allocation(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


@dataclass(slots=True)
class _Plan:
    """A *base* is the address of an argument or of an allocation, which are numbered in that order.

    Kernels' arguments are picked from `values`, once its addresses and tuples are filled in.
    """

    conditions: list[tuple[Callable[..., bool], list[int]]] = field(default_factory=list)
    written: list[int] = field(default_factory=list)  # of the arguments
    results: list[tuple[int, _Allocation] | None] = field(default_factory=list)  # with their bases
    returns_tuple: bool = False
    scratch_offsets: list[int] = field(default_factory=list)  # of each allocation that isn't one
    scratch_bytes: int = 0
    values: list[object] = field(default_factory=list)
    addresses: list[tuple[int, int, int]] = field(default_factory=list)  # place, base and offset
    tuples: list[tuple[int, Callable[..., object]]] = field(default_factory=list)
    launches: list[tuple[Callable[..., None], int]] = field(default_factory=list)

    def applies(self, tensors: Sequence[Tensor]) -> bool:
        for condition, places in self.conditions:
            if not condition(*[tensors[i] for i in places]):
                return False
        return True

    def run(self, tensors: Sequence[Tensor], bases: list[int], stream: int) -> Any:
        like, start = tensors[0], 0
        if self.scratch_bytes:
            scratch = like.new_empty(self.scratch_bytes, dtype=torch.int8)
            start = scratch.data_ptr()
        bases += [start + offset for offset in self.scratch_offsets]
        results: list[Tensor | None] = []
        for result in self.results:
            if result is None:
                results.append(None)
                continue
            base, (shape, strides, dtype) = result
            results.append(new := like.new_empty_strided(shape, strides, dtype=dtype))
            bases[base] = new.data_ptr()
        values = self.values.copy()
        for place, base, offset in self.addresses:
            values[place] = bases[base] + offset
        for place, pick in self.tuples:
            values[place] = pick(values)
        if self.written:
            dispatch.note_writes([tensors[i] for i in self.written])
        for run, place in self.launches:
            run(*values[place], stream=stream)  # type: ignore[misc]
        return tuple(results) if self.returns_tuple else results[0]


class _Recorder(TorchFunctionMode):
    """Watches a function run, and follows each tensor back to an argument or an allocation."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.plan, self.device, self.count = _Plan(), tensors[0].device, len(tensors)
        self.repeatable = self.watching = True
        # All of these are weak, so that temporaries are freed as usual.
        self.known: Any = WeakIdKeyDictionary()  # each tensor's base and offset
        self.known.update((x, (base, 0)) for base, x in enumerate(tensors))
        self.allocations: Any = WeakIdKeyDictionary()  # each one's base
        self.storages: list[tuple[ref[Any], int]] = []  # each allocation's, with its size
        self.peak = 0

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if self.watching and self.repeatable:
            self.repeatable = self._follow(func.__name__, args[0] if args else None, result)
        return result

    def _follow(self, name: str, source: Any, result: object) -> bool:
        if not isinstance(result, Tensor):
            return name in _READS
        storage = result.untyped_storage()
        if name in _ALLOCATIONS:
            self.allocations[result] = base = self.count + len(self.storages)
            self.known[result] = base, 0
            self.storages.append((ref(storage), storage.nbytes()))
            held = sum(size for alive, size in self.storages if alive() is not None)
            self.peak = max(self.peak, held)
            return result.device == self.device
        if name not in _VIEWS or source not in self.known:
            return False
        base, offset = self.known[source]
        self.known[result] = base, offset + result.data_ptr() - source.data_ptr()
        return result.numel() > 0 and storage.data_ptr() == source.untyped_storage().data_ptr()

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self.watching = self.watching, False
        try:
            yield
        finally:
            self.watching = before

    def arguments(self, tensors: Sequence[Tensor]) -> list[int]:
        """The places of the arguments that these tensors are views of. Others are left out."""
        bases = [self.known[x][0] for x in tensors if x in self.known]
        return [base for base in bases if base < self.count]

    def note_launch(self, run: Callable[..., None] | None, arguments: Sequence[object]) -> None:
        self.repeatable &= run is not None
        if run is not None and self.repeatable:
            self.plan.launches.append((run, self._add_value(tuple(arguments))))

    def _add_value(self, x: object) -> int:
        plan = self.plan
        value: object = None
        if isinstance(x, tuple):
            pick = _tuple_getter([self._add_value(part) for part in x])
            plan.tuples.append((len(plan.values), pick))
        elif isinstance(x, Tensor) and x.data_ptr() == 0:
            value = 0
        elif isinstance(x, Tensor) and x in self.known:
            base, offset = self.known[x]
            plan.addresses.append((len(plan.values), base, offset))
        else:
            self.repeatable &= type(x) in _CONSTANTS or type(x).__name__ in _TRITON_CONSTANTS
            value = x
        plan.values.append(value)
        return len(plan.values) - 1

    def finish(self, returned: Any) -> _Plan | None:
        plan = self.plan
        plan.returns_tuple = type(returned) is tuple
        results = returned if plan.returns_tuple else [returned]
        sizes = {base: size for base, (_, size) in enumerate(self.storages, self.count)}
        if not (self.repeatable and plan.launches) or sum(sizes.values()) > self.peak + MAX_EXTRA:
            return None
        for x in results:
            if x is None:
                plan.results.append(None)
                continue
            if x not in self.allocations or x.requires_grad:
                return None
            sizes[base := self.allocations.pop(x)] = 0
            plan.results.append((base, _Allocation(x.shape, x.stride(), x.dtype)))
        for size in sizes.values():
            plan.scratch_offsets.append(plan.scratch_bytes)
            plan.scratch_bytes += size + -size % _ALLOCATION_ALIGNMENT
        return plan


def _record(
    function: Callable[..., R], arguments: Sequence[object], tensors: Sequence[Tensor]
) -> tuple[R, _Plan | None]:
    recorder = _Recorder(tensors)
    token = launch.recorder.set(recorder)
    try:
        with recorder:
            recorder.repeatable = dispatch.in_function_mode()  # false if they are switched off
            result = function(*arguments)
    finally:
        launch.recorder.reset(token)
    return result, recorder.finish(result)


def is_recording() -> bool:
    return launch.recorder.get() is not None


def holds(condition: Callable[..., bool], *tensors: Tensor) -> bool:
    """`condition(*tensors)`, of a planned function's arguments. Its plan will check it again."""
    if not isinstance(recorder := launch.recorder.get(), _Recorder):
        return condition(*tensors)
    with recorder.paused():
        met, places = condition(*tensors), recorder.arguments(tensors)
    recorder.repeatable &= met and len(places) == len(tensors)
    recorder.plan.conditions.append((condition, places))
    return met


def forgo_plan() -> None:
    """For a call that does something which a plan wouldn't repeat, such as a warning."""
    if isinstance(recorder := launch.recorder.get(), _Recorder):
        recorder.repeatable = False


def note_writes(tensors: list[Tensor]) -> None:
    """So that autograd notices if it has saved a tensor that an op changes."""
    dispatch.note_writes(tensors)
    if isinstance(recorder := launch.recorder.get(), _Recorder):
        recorder.plan.written += recorder.arguments(tensors)


@cache
def _sorter(kinds: tuple[type, ...]) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """What picks the tensors, and the constants, from values of these types."""
    if not _TENSORS.intersection(kinds) or set(kinds) - _TENSORS - _CONSTANTS:
        return None
    tensors = [i for i, kind in enumerate(kinds) if kind in _TENSORS]
    return _tuple_getter(tensors), _tuple_getter([i for i in range(len(kinds)) if i not in tensors])


def _flatten(arguments: Sequence[Any]) -> list[Any]:
    values = []
    for x in arguments:
        if (kind := type(x)) in _TENSORS or kind in _CONSTANTS:
            values.append(x)
        elif isinstance(x, (tuple, list)):
            values += len(x), *x
        else:
            values += x._plan_parts() if hasattr(kind, "_plan_parts") else [x]
    return values


@dataclass(slots=True)
class _Entry:
    matches: Callable[..., bool]
    recorded: bool = False
    plan: _Plan | None = None


_entries: dict[Hashable, list[_Entry]] = {}


def planned(function: Callable[[*Ts], R]) -> Callable[[*Ts], R]:
    """Gives launch plans to a function that returns new tensors, or None, or a tuple of those.

    It may depend only on its positional arguments. Those are tensors, constants, flat records or
    lists of them, and objects whose `_plan_parts()` lists all that matters of them. To decide
    anything by the tensors' addresses, it must ask through `holds`.
    """

    @wraps(function)
    def call(*arguments: *Ts) -> R:
        if torch.compiler.is_compiling() or (modes := dispatch.plannable_modes()) is None:
            return function(*arguments)
        values = _flatten(arguments)
        if (sorter := _sorter(kinds := tuple(map(type, values)))) is None or is_recording():
            return function(*arguments)
        tensors = sorter[0](values)
        if (stream := dispatch.current_stream(tensors[0])) is None:
            return function(*arguments)
        ids, repeats = list(map(id, tensors)), None
        if len(set(ids)) < len(ids):  # one tensor is passed twice, as when k is v
            repeats = tuple(map(ids.index, ids))
            tensors = [tensors[i] for i in dict.fromkeys(repeats)]
        try:
            bases = list(map(Tensor.data_ptr, tensors))
        except RuntimeError:  # it has no memory of its own, like a batched gradient
            bases = []
        if not bases:
            return function(*arguments)
        alignments = tuple([base % launch.ALIGNMENT for base in bases])
        key = function, modes, kinds, sorter[1](values), repeats, alignments

        for entry in _entries.get(key, ()):
            if entry.matches(*tensors):
                break
        else:
            if len(_entries) >= MAX_KEYS:
                forget_plans()
            others = _entries.get(key, [])[: MAX_SHAPES - 1]
            _entries[key] = [_Entry(dispatch.tensor_guard(tensors)), *others]
            return function(*arguments)
        result: R
        if (plan := entry.plan) is not None and plan.applies(tensors):
            result = plan.run(tensors, bases, stream)
        elif plan is None and entry.recorded:
            result = function(*arguments)
        else:
            result, new = _record(function, arguments, tensors)
            entry.plan, entry.recorded = new or plan, True
        return result

    return skipped(call, recursive=True)  # as in `define_op`


def forget_plans() -> None:
    """Needed only after changing what functions read besides their arguments, such as tiles."""
    _entries.clear()
