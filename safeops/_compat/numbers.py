"""Constants: Python floats that mustn't go stale in a graph, and tensors that outlive a call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeGuard, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes

Number = TypeVar("Number", float, float | None)


def constant(number: Number) -> Number:
    """The same number, which a graph is then guarded on. Pass every op's floats through this.

    After its second value, dynamo makes a float symbolic. An op needs it constant again, and if
    it is also used in tensor arithmetic, torch fixes it too late for its caches' keys to show:
    they then serve the graph of an earlier value.
    """
    if number is None:
        return number
    if not torch.compiler.is_compiling():
        return number if isinstance(number, torch.SymFloat) else float(number)
    shapes: Any = torch.fx.experimental.symbolic_shapes  # which is imported by now
    fixed: Number = shapes.guard_scalar(float(number))
    return fixed


def is_known_float(x: object) -> TypeGuard[torch.SymFloat]:
    """Whether it is a symbolic float that isn't read from a tensor, so that `float(x)` fixes it."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return isinstance(x, torch.SymFloat) and not free_unbacked_symbols(x)


@contextmanager
def plain_tensors() -> Iterator[None]:
    """Tensors made here are real and unwrapped, whatever mode or transform the caller is under."""
    with _disable_current_modes(), torch._C._DisableFuncTorch(), torch._C.DisableTorchFunction():
        yield
