"""Launches kernels with little host time.

Triton spends tens of microseconds on each launch, to bind its arguments and find its binary. That
is longer than a decode step's kernels run. But what a launcher does follows from its arguments'
shapes, strides and dtypes. So when it meets the same ones again, we note its launches, and from
then on repeat them with the new addresses, without running the launcher.

    @entry_point            # a kernel that the host launches, as kernel[grid](...)
    @triton.jit
    def add_one(...): ...

    @launcher               # a back end's function, which fills in the tensors that it is given
    def forward(inputs, outputs) -> None: ...

Only launchers that allocate, take views and launch are repeated. One that does anything else to a
tensor, such as copying it, simply runs every time.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import partial, wraps
from typing import Any, NamedTuple, TypeVarTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.overrides import TorchFunctionMode

Ts = TypeVarTuple("Ts")

ALIGNMENT = 16  # bytes; Triton compiles a kernel apart for pointers that are multiples of it
MAX_PLANS = 1024
MAX_SCRATCH = 2**25  # bytes. A plan holds all temporaries at once, and large calls need no plan
_SCRATCH_ALIGNMENT = 512  # as in torch's allocator
_SCRATCH = -1  # its place among a call's addresses

# What a launcher may do to tensors, and still be repeated.
_READS = {"__get__", "__len__", "dim", "element_size", "is_contiguous", "numel", "size", "stride"}
_ALLOCATIONS = {"empty_like", "new_empty"}
_VIEWS = {"__get__", "__getitem__", "contiguous", "expand", "flatten", "permute", "view"}
_CONSTANTS = (type(None), int, float, str, tl.constexpr, tl.dtype)


class _Address(NamedTuple):
    base: int  # which of the call's tensors, or _SCRATCH
    offset: int  # in bytes


class _Arguments:
    """A kernel's arguments, or a tuple among them, with gaps for addresses."""

    def __init__(self, values: Sequence[object]) -> None:
        self.values = list(values)
        self.addresses = [(i, *x) for i, x in enumerate(values) if isinstance(x, _Address)]
        self.tuples = [(i, x) for i, x in enumerate(values) if isinstance(x, _Arguments)]

    def fill(self, bases: list[int]) -> tuple[object, ...]:
        values = self.values.copy()
        for place, base, offset in self.addresses:
            values[place] = bases[base] + offset
        for place, inner in self.tuples:
            values[place] = inner.fill(bases)
        return tuple(values)


class _Plan(NamedTuple):
    launches: list[tuple[Callable[..., None], _Arguments]]
    scratch: int  # bytes for the launcher's temporaries
    builds_descriptors: bool

    def run(self, like: Tensor, bases: list[int], stream: int) -> None:
        if self.scratch:
            scratch = like.new_empty(self.scratch, dtype=torch.int8)
            bases.append(scratch.data_ptr())
        for run, arguments in self.launches:
            run(*arguments.fill(bases), stream=stream)


class _Recorder(TorchFunctionMode):
    """Watches a launcher run, and follows each tensor back to an argument or an allocation."""

    def __init__(self) -> None:
        super().__init__()
        self.addresses: dict[int, tuple[_Address, Tensor]] = {}  # the tensor keeps its id in use
        self.launches: list[tuple[Callable[..., None], _Arguments]] = []
        self.scratch = 0
        self.repeatable, self.watching, self.builds_descriptors = True, True, False

    def adopt(self, x: Any) -> Any:
        """An argument, with a new object for each tensor: the next call's q needn't be its k."""
        if isinstance(x, Tensor):
            x = x.detach()
            self.addresses[id(x)] = _Address(len(self.addresses), 0), x
        elif isinstance(x, tuple):
            return getattr(x, "_make", tuple)(map(self.adopt, x))
        return x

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
            self.addresses[id(result)] = _Address(_SCRATCH, self.scratch), result
            self.scratch += storage.nbytes() + -storage.nbytes() % _SCRATCH_ALIGNMENT
            if self.scratch > MAX_SCRATCH:
                self.addresses.clear()  # so that the temporaries are freed as usual
            return self.scratch <= MAX_SCRATCH
        if name not in _VIEWS or id(source) not in self.addresses:
            return False
        (base, offset), _ = self.addresses[id(source)]
        offset += result.data_ptr() - source.data_ptr()
        self.addresses[id(result)] = _Address(base, offset), result
        return result.numel() > 0 and storage.data_ptr() == source.untyped_storage().data_ptr()

    def _with_gaps(self, x: object) -> object:
        if isinstance(x, tuple):
            inner = _Arguments([self._with_gaps(part) for part in x])
            return inner if inner.addresses or inner.tuples else tuple(inner.values)
        if isinstance(x, Tensor) and x.data_ptr() == 0:
            return 0
        if id(x) in self.addresses:
            return self.addresses[id(x)][0]
        self.repeatable &= isinstance(x, _CONSTANTS)
        return x

    def note(self, compiled: Any, grid: Sequence[int], arguments: Sequence[object]) -> None:
        run = compiled[(*grid, 1, 1)[:3]]
        self.launches.append((run, _Arguments([self._with_gaps(x) for x in arguments])))
        self.builds_descriptors |= compiled.metadata.global_scratch_size > 0


_recorder: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)
# For each kind of call: True if it has come once, then its plan, or False if it can have none.
_plans: dict[Hashable, _Plan | bool] = {}


@contextmanager
def _unwatched(recorder: _Recorder) -> Iterator[None]:
    recorder.watching = False
    yield
    recorder.watching = True


def is_aligned(x: Tensor) -> bool:
    """The one thing that a launcher may ask about an address."""
    if (recorder := _recorder.get()) is None:
        return x.data_ptr() % ALIGNMENT == 0
    with _unwatched(recorder):
        return x.data_ptr() % ALIGNMENT == 0


class entry_point:
    """Marks a `triton.jit` function that launchers call, as `kernel[grid](...)`."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: Sequence[int], *args: object, **kwargs: object) -> None:
        # Triton 3.9 warns unless fusion is stated, because 3.10 turns it off by default.
        launch = partial(self.kernel[grid], *args, **kwargs, enable_fp_fusion=True)
        if (recorder := _recorder.get()) is None:
            launch()
            return
        with _unwatched(recorder):
            signature = self.kernel.signature
            named = {name: x for name, x in kwargs.items() if name in signature.parameters}
            bound = signature.bind(*args, **named)
            bound.apply_defaults()
            recorder.note(launch(), grid, list(bound.arguments.values()))


def _describe(values: tuple[Any, ...], key: list[Any], tensors: list[Tensor]) -> None:
    for x in values:
        if x is None:
            key.append(x)
        elif isinstance(x, Tensor):
            key.append((x.shape, x.stride(), x.dtype, x.data_ptr() % ALIGNMENT))
            tensors.append(x)
        elif isinstance(x, tuple):
            key.append(len(x))
            _describe(x, key, tensors)
        else:
            key.append(x)


def _on_device_of(like: Tensor, function: Callable[..., Any], *arguments: object) -> Any:
    """Call it on a tensor's GPU, with the scratch memory that TMA descriptors are built in."""

    def call() -> Any:
        triton.set_allocator(lambda size, *_: like.new_empty(size, dtype=torch.int8))
        return function(*arguments)

    with torch.cuda.device_of(like):
        return copy_context().run(call)  # in a copy, so that the user's own allocator stays set


def _record(function: Callable[..., None], arguments: tuple[Any, ...]) -> _Plan | bool:
    recorder = _Recorder()
    arguments = recorder.adopt(arguments)
    _recorder.set(recorder)  # in the caller's copy of the context
    with recorder:
        torch.empty(0, device="cpu")
        # That must have counted against it. If not, torch function modes are switched off.
        recorder.repeatable = not recorder.repeatable
        function(*arguments)
    plan = _Plan(recorder.launches, recorder.scratch, recorder.builds_descriptors)
    return recorder.repeatable and plan


def _current_stream(like: Tensor) -> int | None:
    """None unless a binary can be launched for this tensor as things stand."""
    device = like.get_device()
    if device < 0 or triton.knobs.runtime.interpret or device != torch.cuda.current_device():
        return None
    stream: int = triton.runtime.driver.active.get_current_stream(device)
    return stream


def launcher(function: Callable[[*Ts], None]) -> Callable[[*Ts], None]:
    """Marks a function that launches kernels, and returns nothing.

    Its arguments are positional: tensors on one device, hashable constants, and tuples of those.
    """

    @wraps(function)
    def call(*arguments: *Ts) -> None:
        if _recorder.get() is not None:  # it is a part of another launcher's plan
            function(*arguments)
            return
        parts: list[Any] = [function]
        tensors: list[Tensor] = []
        _describe(arguments, parts, tensors)
        like = tensors[0]
        if (stream := _current_stream(like)) is None:
            _on_device_of(like, function, *arguments)
            return
        plan = _plans.get(key := (*parts, like.get_device()))
        if isinstance(plan, _Plan):
            bases = [x.data_ptr() for x in tensors]
            if plan.builds_descriptors:
                _on_device_of(like, plan.run, like, bases, stream)
            else:
                plan.run(like, bases, stream)
        elif plan:
            _plans[key] = _on_device_of(like, _record, function, arguments)
        else:
            _on_device_of(like, function, *arguments)
            if len(_plans) >= MAX_PLANS:
                forget_plans()
            _plans.setdefault(key, True)

    return call


def forget_plans() -> None:
    """Needed only after changing what launchers read besides their arguments, such as tiles."""
    _plans.clear()
