"""Keeps a Python float from going stale in a compiled graph."""

from typing import Any, TypeVar

import torch

Number = TypeVar("Number", float, float | None)


def constant(number: Number) -> Number:
    """The same number, which a graph is then guarded on. Pass every op's floats through this.

    After its second value, dynamo makes a float symbolic. An op needs it constant again, and if
    it is also used in tensor arithmetic, torch fixes it too late for its caches' keys to show:
    they then serve the graph of an earlier value.
    """
    if number is None or not torch.compiler.is_compiling():
        return number
    shapes: Any = torch.fx.experimental.symbolic_shapes  # which is imported by now
    fixed: Number = shapes.guard_scalar(float(number))
    return fixed
