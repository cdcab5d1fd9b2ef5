"""Lowers ATen's elementwise operations, with torch's type promotion and rounding."""

from collections.abc import Callable
from typing import Any

import torch

from safeops.loops.fused.program import Ratio, Size, Value
from safeops_kernels.loops import ir
from safeops_kernels.loops.ir import Node, View

Operand = Value | View | float
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_COPIES = ("alias", "clone", "detach", "lift_fresh_copy", "_to_copy", "expand")


def computed_in(dtype: torch.dtype) -> torch.dtype:
    """As in torch's kernels, 16-bit floats are computed in float32, and rounded after each op."""
    if dtype.is_floating_point:
        return torch.promote_types(dtype, torch.float32)
    return torch.int32 if dtype == torch.bool else dtype


class Math:
    """Makes nodes of one value's shape, which compute in one dtype."""

    def __init__(self, value: Value, dtype: torch.dtype, view: Callable[[Value], View]) -> None:
        self.shape, self.origin = value.meta.shape, value.origin
        self.dtype, self.view = dtype, view

    def __call__(self, op: str, *operands: Operand) -> View:
        return self._make(op, self.dtype, [self.cast(x, self.dtype) for x in operands])

    def test(self, op: str, a: Operand, b: Operand) -> View:
        return self._make(op, torch.bool, [self.cast(x, self.dtype) for x in (a, b)])

    def where(self, condition: Operand, a: Operand, b: Operand) -> View:
        choices = [self.cast(x, self.dtype) for x in (a, b)]
        return self._make("where", self.dtype, [self.cast(condition, torch.bool), *choices])

    def logic(self, op: str, a: Operand, b: Operand) -> View:
        return self._make(op, torch.bool, [self.cast(x, torch.bool) for x in (a, b)])

    def cast(self, x: Operand, dtype: torch.dtype) -> View:
        if isinstance(x, Value):
            rank = len(self.shape)
            x = self.view(x).moved(range(rank - x.meta.ndim, rank))
        elif isinstance(x, (Size, Ratio)):
            kind = torch.int64 if isinstance(x, Size) else torch.float64
            x = View(Node("number", kind, data=+x))
        elif not isinstance(x, View):
            return self._constant(x, dtype)
        if x.node.dtype == dtype:
            return x
        if torch.float16 in (dtype, x.node.dtype) or torch.bfloat16 in (dtype, x.node.dtype):
            x = self._make("cast", torch.float32, [x])
        if dtype == torch.bool:
            return self._make("ne", dtype, [x, ir.constant(0, x.node.dtype)])
        return self._make("cast", dtype, [x])

    def _constant(self, x: float, dtype: torch.dtype) -> View:
        if dtype == torch.bool or dtype.is_floating_point:
            return ir.constant(bool(x) if dtype == torch.bool else float(x), dtype)
        low, span = torch.iinfo(dtype).min, 2 ** (8 * dtype.itemsize)
        return ir.constant((int(x) - low) % span + low, dtype)  # It wraps, as in torch.

    def _make(self, op: str, dtype: torch.dtype, args: list[View]) -> View:
        return ir.make(op, dtype, self.shape, args, origin=self.origin)


def lower(value: Value, view: Callable[[Value], View]) -> View:
    name, args, dtype = value.name, value.args, value.meta.dtype
    if name in (*_COPIES, "full"):
        return Math(value, dtype, view).cast(args[name == "full"], dtype)
    if name == "where":
        return Math(value, dtype, view).where(*args)
    if name in _COMPARISONS:
        metas = [x.meta if isinstance(x, Value) else x for x in args]
        math = Math(value, computed_in(common := torch.result_type(*metas)), view)
        return math.test(name, *(math.cast(x, common) for x in args))
    if (rule := _RULES.get(name)) is None or value.op == "round.decimals":
        raise value.origin.refuse("is not among the operations that fuse")
    math = Math(value, computed_in(args[0].meta.dtype if name in _TESTS else dtype), view)
    if not name.startswith(
        ("logical", "is")
    ):  # Tensors, though not numbers, take the result's dtype.
        args = tuple(math.cast(x, dtype) if isinstance(x, Value) else x for x in args)
    options = {"operation": value.op.partition(".")[2]} if name == "scale" else value.kwargs
    return math.cast(rule(math, *args, **options), dtype)


def _plus(op: str) -> Callable[..., View]:
    def rule(m: Math, a: Operand, b: Operand, alpha: float = 1) -> View:
        is_one = alpha == 1 and not isinstance(alpha, (Size, Ratio))
        return m(op, a, b if is_one else m("mul", b, alpha))

    return rule


def _rounding(op: str) -> Callable[..., View]:
    return lambda m, x: m(op, x) if m.dtype.is_floating_point else x


def _fmod(m: Math, a: Operand, b: Operand) -> View:
    return m("fmod" if m.dtype.is_floating_point else "residue", a, b)


def _wraps(m: Math, rest: View, b: Operand) -> View:
    """Whether division toward zero, which left this, differs from division toward −∞."""
    return m.logic(
        "and", m.test("ne", rest, 0), m.logic("xor", m.test("lt", rest, 0), m.test("lt", b, 0))
    )


def _remainder(m: Math, a: Operand, b: Operand) -> View:
    rest = _fmod(m, a, b)
    return m.where(_wraps(m, rest, b), m("add", rest, b), rest)


def _divide(m: Math, a: Operand, b: Operand, rounding_mode: str | None = None) -> View:
    if rounding_mode is None:
        return m("div", a, b)
    if m.dtype.is_floating_point:
        raise m.origin.refuse("fuses with a rounding_mode only for integers")
    whole = m("quotient", a, b)
    if rounding_mode == "trunc":
        return whole
    return m.where(_wraps(m, _fmod(m, a, b), b), m("sub", whole, 1), whole)


def _power(m: Math, base: Operand, exponent: Operand) -> View:
    if type(exponent) in (int, float):
        if exponent in (0.5, -0.5):  # which differ from pow at −∞
            return m("sqrt" if exponent == 0.5 else "rsqrt", base)
        if exponent in range(-2 * m.dtype.is_floating_point, 5):
            result = m.cast(1, m.dtype)
            for _ in range(abs(int(exponent))):  # type: ignore[arg-type]
                result = m("mul", result, base)
            return m("div", 1, result) if exponent in (-1, -2) else result
    if not m.dtype.is_floating_point:
        raise m.origin.refuse("fuses for integers only with an exponent from 0 to 4")
    return m("pow", base, exponent)


def _not(m: Math, x: View) -> View:
    return m.test("eq", x, 0) if x.node.dtype == torch.bool else m("xor", x, -1)


def _scale(m: Math, gradient: Operand, x: Operand, operation: str) -> View:
    return m("scale" if operation == "mul" else "unscale", gradient, x)


def _same(op: str) -> Callable[..., View]:
    return lambda m, *operands: m(op, *operands)


def _logic(op: str) -> Callable[..., View]:
    return lambda m, a, b: m.logic(op, a, b)


_TESTS: dict[str, Callable[..., View]] = {
    "isnan": lambda m, x: m.test("ne", x, x),
    "isinf": lambda m, x: m.logic(
        "and",
        m.dtype.is_floating_point,
        m.test("eq", m("abs", x), torch.inf if m.dtype.is_floating_point else 0),
    ),
}
_RULES: dict[str, Callable[..., Any]] = {
    **{op: _same(op) for op in (*ir.LIBDEVICE, "mul", "neg", "abs", "exp", "minimum", "maximum")},
    **{op: _rounding(op) for op in ("floor", "ceil", "trunc", "round")},
    **{op: _plus(op) for op in ("add", "sub")},
    **{f"bitwise_{op}": _same(op) for op in ("and", "or", "xor")},
    **{f"logical_{op}": _logic(op) for op in ("and", "or", "xor")},
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _same("shift_left")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _same("shift_right")),
    **_TESTS,
    "bitwise_not": _not,
    "logical_not": lambda m, x: m.logic("xor", x, True),
    "div": _divide,
    "floor_divide": lambda m, a, b: _divide(m, a, b, "floor"),
    "fmod": _fmod,
    "remainder": _remainder,
    "pow": _power,
    "reciprocal": lambda m, x: m("div", 1, x),
    "sigmoid": lambda m, x: m("div", 1, m("add", 1, m("exp", m("neg", x)))),
    "sign": lambda m, x: m("sub", m.test("gt", x, 0), m.test("lt", x, 0)),
    "scale": _scale,
}
