"""A traced step: ATen operations as data, which a graph, a cache key or a saved export can hold.

Its sizes may be symbolic, so one program serves every shape. `specialize` fixes them.
"""

import json
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from safeops_kernels.loops.ir import Origin, in_order

FORMAT_VERSION = 1
# Gradients count the step's outputs: the carry's tensors, and then y's.
Role = Literal["carry", "x", "closure", "size", "kept", "gradient", "slope", "probe"]
Key = tuple[Role, int]

_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "neg", "pow"]
SIZE_OPS: dict[str, Callable[..., Any]] = {f"size.{x}": getattr(operator, x) for x in _ARITHMETIC}
SIZE_OPS |= {f"size.sym_{x}": getattr(torch, f"sym_{x}") for x in ("float", "max", "min")}
SIZE_OPS |= {"sym_size.int": Tensor.size, "sym_numel.default": Tensor.numel}
# A gradient times or over a derivative, but 0 where the gradient is 0, even if the other is NaN.
_OUR_OPS: dict[str, Callable[..., Tensor]] = {
    "scale.mul": lambda gradient, x: torch.where(gradient == 0, gradient, gradient * x),
    "scale.div": lambda gradient, x: torch.where(gradient == 0, gradient, gradient / x),
}


@dataclass(frozen=True, eq=False)
class Value:
    """The result of one operation. Its arguments are values, constants, or lists of those."""

    op: str  # an ATen overload such as "add.Tensor", or "input", whose args are its key
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    origin: Origin = field(default_factory=Origin)
    meta: Any = None  # once specialized, a meta tensor like the result

    @property
    def name(self) -> str:
        return self.op.partition(".")[0]

    @property
    def operands(self) -> list["Value"]:
        flat = [x for arg in self.args for x in (arg if isinstance(arg, list) else [arg])]
        return [x for x in (*flat, *self.kwargs.values()) if isinstance(x, Value)]

    def with_operands(self, new: Callable[["Value"], Any], **changes: Any) -> "Value":
        def replace(x: Any) -> Any:
            if isinstance(x, list):
                return list(map(replace, x))
            return new(x) if isinstance(x, Value) else x

        fields = {"op": self.op, "origin": self.origin, "meta": self.meta} | changes
        kwargs = {name: replace(x) for name, x in self.kwargs.items()}
        return Value(args=tuple(map(replace, self.args)), kwargs=kwargs, **fields)


class Size(int):
    """A number that the step computes from sizes. Kernels take it as an argument."""


class Ratio(float):
    """The same, where it isn't whole."""


class Step(NamedTuple):
    carried: int  # how many of the outputs are the carry's
    outputs: list[Value]
    kept: list[Value]  # what the gradients read as inputs, rather than compute it again
    differentiated: frozenset[Key]  # the inputs that its backward pass was traced for
    gradients: dict[Key, Value]  # of those that have one


def apply(value: Value, device: torch.device) -> Any:
    """Run an operation whose operands have been replaced by tensors and numbers."""
    name, _, overload = value.op.partition(".")
    function = SIZE_OPS.get(value.op) or _OUR_OPS.get(value.op)
    if name == "view":  # The tensors may have other strides than when they were traced.
        function = torch.reshape
    placement = {"device": device} if name in ("full", "arange") else {}
    function = function or getattr(getattr(torch.ops.aten, name), overload)
    return function(*value.args, **value.kwargs, **placement)


def evaluate(
    roots: Sequence[Value],
    inputs: Mapping[Key, Any],
    device: torch.device,
    given: Mapping[Value, Tensor] = {},
) -> list[Any]:
    results: dict[Value, Any] = dict(given)
    for value in in_order(roots, given):
        if value.op == "input":
            results[value] = inputs[value.args]
        else:
            results[value] = apply(value.with_operands(results.__getitem__), device)
    return [results[root] for root in roots]


def call(op: str, *args: Any, origin: Origin | None = None, **kwargs: Any) -> Value:
    """A new operation on specialized values."""
    value = Value(op, args, kwargs, origin or Origin())
    meta = apply(value.with_operands(lambda x: x.meta), torch.device("meta"))
    return Value(op, args, kwargs, value.origin, meta)


def zeros(like: Tensor) -> Value:
    return call("full.default", list(like.shape), 0, dtype=like.dtype)


def specialize(step: Step, inputs: Mapping[Key, Any]) -> Step:
    """With sizes for its symbols. `inputs` has meta tensors and ints for its arguments."""
    new: dict[Value, Any] = {}
    for value in in_order([*step.outputs, *step.gradients.values()]):
        known = value.with_operands(new.__getitem__)
        if value.op == "input":
            role, n = value.args
            results = {"gradient": step.outputs, "kept": step.kept}
            given = new[results[role][n]].meta if role in results else inputs[role, n]
            new[value] = Size(given) if role == "size" else Value("input", (role, n), meta=given)
        elif value.op in SIZE_OPS:
            number = apply(known.with_operands(lambda x: x.meta), torch.device("meta"))
            new[value] = Size(number) if isinstance(number, int) else Ratio(number)
        else:
            new[value] = call(known.op, *known.args, origin=known.origin, **known.kwargs)
    gradients = {key: new[x] for key, x in step.gradients.items()}
    outputs, kept = ([new[x] for x in values] for values in (step.outputs, step.kept))
    return step._replace(outputs=outputs, kept=kept, gradients=gradients)


def dumps(step: Step) -> str:
    """JSON. It leaves out the user's lines, which would change caches' keys and go into files."""
    values = in_order([*step.outputs, *step.gradients.values()])
    numbers = {value: n for n, value in enumerate(values)}

    def encode(x: object) -> object:
        return {"value": numbers[x]} if isinstance(x, Value) else {"dtype": str(x).split(".")[1]}

    saved = {
        "format_version": FORMAT_VERSION,
        "values": [[x.op, x.args, x.kwargs] for x in values],
        "carried": step.carried,
        "outputs": step.outputs,
        "kept": step.kept,
        "differentiated": sorted(step.differentiated),
        "gradients": [[*key, x] for key, x in step.gradients.items()],
    }
    return json.dumps(saved, default=encode, separators=(",", ":"))


@lru_cache(maxsize=256)
def loads(text: str) -> Step:
    saved, values = json.loads(text), list[Value]()
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError("This program's scan was saved by a later safeops. Upgrade safeops.")

    def decode(x: Any) -> Any:
        if isinstance(x, dict):
            return values[x["value"]] if "value" in x else getattr(torch, x["dtype"])
        return list(map(decode, x)) if isinstance(x, list) else x

    for op, args, kwargs in saved["values"]:
        values.append(Value(op, tuple(decode(args)), {k: decode(x) for k, x in kwargs.items()}))
    gradients = {(role, n): decode(x) for role, n, x in saved["gradients"]}
    outputs, kept = decode([saved["outputs"], saved["kept"]])
    differentiated = frozenset(map(tuple, saved["differentiated"]))
    return Step(saved["carried"], outputs, kept, differentiated, gradients)
