"""Finds whether a sweep is affine in its carry, entry by entry, so that time can be split.

Each segment is first run from a carry of zeros, for its offset, beside the step's linear part, for
its slope. A backward pass is affine in its gradient whatever the step, given the forward carries.
"""

from typing import Any

import torch

from safeops.loops.fused.program import Key, Value, call, zeros
from safeops.loops.fused.sweeps import Sweep, is_linear
from safeops_kernels.loops.ir import in_order, reached

_ARITHMETIC = ("add", "sub", "mul", "div", "scale", "neg", "where")
_COPIES = ("alias", "clone", "detach", "view", "expand", "_to_copy")


def summary(sweep: Sweep) -> Sweep | None:
    """A sweep that carries each offset, then each slope, then each probe; or None."""
    values = in_order(sweep.carried.values())
    carried = reached(values, lambda x: x.op == "input" and x.args in sweep.carried)
    slopes: dict[Key, Value] = {}
    probes: dict[Key, Value] = {}
    for n, (key, result) in enumerate(sweep.carried.items()):
        path = [x for x in in_order([result]) if x in carried]
        # Narrower floats round so much at each step that the result would differ.
        if result.meta.dtype not in (torch.float32, torch.float64):
            return None
        if not all(_keeps_entries_apart(x, key, result, carried) for x in path):
            return None
        wide = torch.empty_like(result.meta, dtype=torch.float64)  # a product of many has range
        slopes["slope", n] = _linear_part(result, path, Value("input", ("slope", n), meta=wide))
        probe = Value("input", ("probe", n), meta=result.meta)
        probes["probe", n] = _linear_part(result, path, probe)
    return Sweep(sweep.carried | slopes | probes, witnesses=sweep.witnesses) if slopes else None


def _keeps_entries_apart(value: Value, key: Key, result: Value, carried: set[Value]) -> bool:
    """Whether each of its entries is affine in that entry of the carry `key`, and in no other."""
    if (value.meta.shape, value.meta.dtype) != (result.meta.shape, result.meta.dtype):
        return False
    if value.op == "input":
        return value.args == key
    return value.name in (*_ARITHMETIC, *_COPIES) and is_linear(value, carried)


def _linear_part(result: Value, path: list[Value], carry: Value) -> Value:
    new: dict[Value, Value] = {}
    zero = zeros(carry.meta)
    for value in path:
        args = [new.get(x, x) if isinstance(x, Value) else x for x in value.args]
        terms = {"add": (0, 1), "sub": (0, 1), "where": (1, 2)}.get(value.name, ())
        for n in (n for n in terms if value.args[n] not in new):
            args[n] = zero
        op = f"{value.name}.Tensor" if value.name in ("add", "sub") else value.op
        if value.op == "input":
            new[value] = carry
        elif value.name in _COPIES:
            new[value] = args[0]
        else:
            new[value] = call(
                op, *args[: len(terms) + 1 if value.name == "where" else 2], **_alpha(value)
            )
    return new.get(result, zero)


def _alpha(value: Value) -> dict[str, Any]:
    if value.name not in ("add", "sub"):
        return {}
    return {"alpha": value.args[2] if len(value.args) > 2 else value.kwargs.get("alpha", 1)}
