"""How kernels are launched.

    @entry_point            # a kernel that the host launches, as kernel[grid](...)
    @triton.jit
    def add_one(...): ...

    @launcher               # a back end's function, which fills in the tensors that it is given
    def forward(inputs, outputs) -> None: ...

A caller can record a launcher's launches, and repeat them later at less cost. That works if the
launcher only allocates, takes views and launches, and asks about addresses only by `is_aligned`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar, copy_context
from functools import partial, wraps
from typing import Any, Protocol, TypeVarTuple

import torch
from torch import Tensor

from safeops_kernels.common import ptxas

Ts = TypeVarTuple("Ts")

ALIGNMENT = 16  # bytes. Triton compiles a kernel apart for pointers that are multiples of it


class Recorder(Protocol):
    def paused(self) -> AbstractContextManager[None]:
        """What is done to tensors meanwhile needn't be repeated."""

    def note_launch(self, run: Callable[..., None] | None, arguments: Sequence[object]) -> None:
        """`run(*arguments, stream=...)` repeats it, and takes addresses in place of tensors."""


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


def is_aligned(x: Tensor) -> bool:
    with nullcontext() if (active := recorder.get()) is None else active.paused():
        return x.data_ptr() % ALIGNMENT == 0


def _with_scratch(function: Callable[..., None], *args: object, **kwargs: object) -> None:
    """Call it with the memory that TMA descriptors are built in."""
    import triton

    def call() -> None:
        triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device="cuda"))
        function(*args, **kwargs)

    copy_context().run(call)  # in a copy, so that the user's own allocator stays set


class entry_point:
    """Marks a `triton.jit` function that launchers call."""

    def __init__(self, kernel: Any) -> None:
        self.kernel = kernel
        ptxas.guard(kernel)

    def __getitem__(self, grid: Sequence[int]) -> Callable[..., None]:
        return partial(self._launch, grid)

    def _launch(self, grid: Sequence[int], *args: object, **kwargs: object) -> None:
        # Triton 3.9 warns unless fusion is stated, because 3.10 turns it off by default.
        launch = partial(self.kernel[grid], *args, **{"enable_fp_fusion": True} | kwargs)
        if (active := recorder.get()) is None:
            launch()
            return
        with active.paused():
            binary, signature = launch(), self.kernel.signature
            named = {name: x for name, x in kwargs.items() if name in signature.parameters}
            bound = signature.bind(*args, **named)
            bound.apply_defaults()
            run = binary and binary[(*grid, 1, 1)[:3]]  # the interpreter has no binary
            if run and binary.metadata.global_scratch_size > 0:
                run = partial(_with_scratch, run)
            active.note_launch(run, list(bound.arguments.values()))


def _tensors(x: object) -> Iterator[Tensor]:
    if isinstance(x, Tensor):
        yield x
    for part in x if isinstance(x, tuple) else ():
        yield from _tensors(part)


def launcher(function: Callable[[*Ts], None]) -> Callable[[*Ts], None]:
    """Runs a function on its tensors' GPU, which need not be the current one."""

    @wraps(function)
    def call(*arguments: *Ts) -> None:
        with torch.cuda.device_of(next(_tensors(arguments))):
            _with_scratch(function, *arguments)

    return call
