"""Writes a plan as Triton source. Nothing of the user's gets into it but numbers.

    (the lanes' indices, and all that is the same at every step)
    carry = first
    for each whole round of `unroll` steps:
        queue = (their loads, which Triton starts `stages - 1` rounds ahead)
        for each step of the queue: (the step, its stores, and carry = next)
    for each step that is left: (the same, with its own loads)
    (the stores of the last carry)

A variable has an axis for the program's lanes, of size 1 where they all agree, and then its node's
axes, padded to powers of 2. Lanes past the end repeat the last one, and store nothing.
"""

from collections.abc import Iterable, Iterator
from math import copysign, isfinite
from typing import NamedTuple

import torch

from safeops_kernels.loops import ir
from safeops_kernels.loops.ir import Node, View
from safeops_kernels.loops.plan import Plan, changing, is_prefetched, padded

DTYPES = {
    torch.bool: "tl.int1",
    torch.uint8: "tl.uint8",
    **{getattr(torch, x): f"tl.{x}" for x in ("int8", "int16", "int32", "int64")},
    **{getattr(torch, x): f"tl.{x}" for x in ("float16", "bfloat16", "float32", "float64")},
}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "//", "residue": "%"}
_SYMBOLS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_SYMBOLS |= {"and": "&", "or": "|", "xor": "^"}
_FUNCTIONS = {x: f"math.{x}" for x in ir.LIBDEVICE} | {"round": "math.rint"}
_FUNCTIONS |= {x: f"tl.{x}" for x in ("abs", "exp", "where")}
_FUNCTIONS |= {x: x for x in ("shift_left", "shift_right", "tanh")}
_REDUCERS = {"sum": "tl.sum", "amax": "amax", "amin": "amin"}


class Source(NamedTuple):
    """Its kernel, `scan`, takes each buffer and its strides, the numbers, the lanes' sizes, the
    length, and the length of a segment."""

    text: str
    buffers: list[str]
    numbers: list[float]
    checks_indices: bool


def generate(plan: Plan, *, reverse: bool) -> Source:
    writer = _Writer(plan, reverse)
    text = "\n".join(writer.kernel()) + "\n"
    checks = any(x.op == "index" for x in plan.nodes)
    return Source(text, list(writer.ranks), [x.data for x in writer.numbers], checks)


def _indent(lines: Iterable[str]) -> Iterator[str]:
    return (f"    {line}" for line in lines)


def _literal(value: float, dtype: torch.dtype) -> str:
    if dtype.is_floating_point and dtype.itemsize == 2:
        return f"narrow({_literal(value, torch.float32)}, {DTYPES[dtype]})"
    if not dtype.is_floating_point:
        text = str(int(value))
    elif value == 0 and copysign(1, value) < 0:  # tl.full would drop the sign
        return f"({_literal(0, dtype)} * -1)"
    else:
        text = repr(float(value)) if isfinite(value) else f'float("{float(value)}")'
    return f"tl.full([1], {text}, {DTYPES[dtype]})"


def _along(text: str, axes: Iterable[int], rank: int) -> str:
    """Add axes of size 1 to a tensor that has only these. Axis -1 is the lanes'."""
    index = [":" if axis in set(axes) else "None" for axis in range(-1, rank)]
    return f"{text}[{', '.join(index)}]" if "None" in index else text


def _within(node: Node, axes: Iterable[int], *, always: bool = False) -> list[str]:
    """Masks in a node's space, which are false in the padding of these axes."""
    sizes, rank = padded(node.space), len(node.space)
    return [
        _along(f"(tl.arange(0, {sizes[axis]}) < {node.space[axis]})", [axis], rank)
        for axis in axes
        if always or sizes[axis] != node.space[axis]
    ]


def _stores_each_lane(node: Node) -> bool:
    return node.op in ir.STORES and not any(x.node.op == "block" for x in node.args)


class _Writer:
    def __init__(self, plan: Plan, reverse: bool) -> None:
        self.plan, self.reverse, self.changes = plan, reverse, changing(plan.nodes)
        self.names = {node: f"v{n}" for n, node in enumerate(plan.nodes)}
        self.numbers = [x for x in plan.nodes if x.op == "number"]
        accesses = [x for x in plan.nodes if x.op in ("load", *ir.STORES)]
        self.ranks = {x.data: len(x.args) - (x.op != "load") for x in accesses}
        self.pointers = {name: f"p{n}" for n, name in enumerate(self.ranks)}
        self.loads = [x for x in plan.nodes if is_prefetched(x, self.changes)]
        self.stores = [x for x in plan.nodes if x.op == "store"]
        self.weights = {x.args[1].node for x in plan.nodes if x.op == "dot"}

    def kernel(self) -> Iterator[str]:
        sizes = [f"size{n}" for n in range(len(self.plan.lanes.sizes))]
        numbers = [f"number{n}" for n in range(len(self.numbers))]
        yield f"@triton.jit(do_not_specialize={[*numbers, *sizes, 'length', 'span']})"
        yield "def scan("
        for name, p in self.pointers.items():
            yield f"    {', '.join([p, *(f'{p}_stride{n}' for n in range(self.ranks[name]))])},"
        for name, node in zip(numbers, self.numbers, strict=True):
            yield f"    {name}: {DTYPES[node.dtype]},"
        yield f"    {', '.join([*sizes, 'length', 'span'])},"
        yield "):"
        yield from _indent([*self._lanes(), *self._before(), *self._loop(), *self._after()])

    def _lanes(self) -> Iterator[str]:
        (sizes, inner, _), width = self.plan.lanes, self.plan.config.lanes
        yield "one = tl.full([], 1, tl.int64)"
        yield f"count = {' * '.join(['one', *(f'size{n}' for n in inner)])}"
        yield f"blocks = tl.cdiv(count, {width})"
        yield "outer = tl.full([1], tl.program_id(0) // blocks, tl.int64)"
        yield "block = tl.program_id(0) % blocks"
        yield f"inner = block * {width} + tl.arange(0, {width})"
        yield "is_lane = inner < count"
        yield "inner = tl.minimum(inner, count - 1)"
        for n in reversed(range(len(sizes))):
            flat = "inner" if n in inner else "outer"
            yield f"lane{n}, {flat} = {flat} % size{n}, {flat} // size{n}"
        yield f"direction = one * {-1 if self.reverse else 1}"
        yield "start = one * tl.program_id(1) * span"
        yield "end = tl.minimum(start + span, length)"

    def _before(self) -> Iterator[str]:
        names, known = self.names, dict[str, str]()
        for node in self.plan.nodes:
            if node.op == "carry":
                yield f"{names[node]} = {self._value(node)}"
            elif node not in self.changes:
                if (value := self._value(node)) not in known:
                    yield f"{known.setdefault(value, names[node])} = {value}"
                names[node] = known[value]
            if node in self.weights:
                matrix = self._zero_padded(names[node], node, range(2))
                yield f"{names[node]}_matrix = tl.reshape({matrix}, {padded(node.shape)})"

    def _loop(self) -> Iterator[str]:
        _, _, unroll, stages = self.plan.config
        yield f"whole = end - (end - start) % {unroll}"
        yield f"for base in tl.range(start, whole, {unroll}, num_stages={stages}):"
        yield from _indent(self._round())
        if unroll > 1:
            yield "for rest in tl.range(whole, end, num_stages=1):"
            yield from _indent(self._seek("rest"))
            yield from (f"    {self.names[x]} = {self._value(x)}" for x in self.loads)
            yield from _indent(self._step())

    def _round(self) -> Iterator[str]:
        """Triton copies ahead no less than 4 bytes, so a lone smaller number comes in its word."""
        each = f"for u in tl.static_range({self.plan.config.unroll}):"
        fetching, taking = list[str](), list[str]()
        yield from self._seek("base")
        for node in self.loads:
            x, size = self.names[node], node.dtype.itemsize
            yield f"{x}_queue = ()"
            if self.plan.config.stages > 1 and size < 4 and not node.shape:
                yield f"{x}_byte = {x}_at.to(tl.int64).to(tl.int32)"
                fetching += [f"{x}_queue += (word_at({x}_at),)"]
                taking += [f"{x} = part_of({x}_queue[u], {x}_byte, {DTYPES[node.dtype]})"]
                taking += [f"{x}_byte += ({self._stride(node)} * {size}).to(tl.int32)"]
            else:
                fetching += [f"{x}_queue += ({self._value(node)},)"]
                taking += [f"{x} = {x}_queue[u]"]
            fetching += [self._advance(node)]
        yield from [each, *_indent(fetching)] if fetching else ()
        yield from [each, *_indent([*taking, *self._step()])]

    def _seek(self, step: str) -> Iterator[str]:
        """Find the addresses at this step. From there on, adding a stride is quicker."""
        yield f"t = length - 1 - {step}" if self.reverse else f"t = {step}"
        yield from (f"{self.names[x]}_at = {self._address(x)}" for x in self.loads + self.stores)

    def _stride(self, node: Node) -> str:
        axis = [x.node.op for x in node.args].index("time")
        return f"{self.pointers[node.data]}_stride{axis} * direction"

    def _advance(self, node: Node) -> str:
        return f"{self.names[node]}_at += {self._stride(node)}"

    def _step(self) -> Iterator[str]:
        nodes, names = self.plan.nodes, self.names
        for node in ir.in_order(x for x in nodes if x.op in ("store", "next")):
            if node.op == "store":
                yield from (self._store(node), self._advance(node))
            elif (
                node in self.changes and node not in self.loads and node.op not in ("carry", "time")
            ):
                yield f"{names[node]} = {self._value(node)}"
        carries = {x.data: names[x] for x in nodes if x.op == "carry"}
        yield from (f"{carries[x.data]} = {names[x]}" for x in nodes if x.op == "next")
        yield "t += direction"

    def _after(self) -> Iterator[str]:
        for node in ir.in_order(x for x in self.plan.nodes if x.op == "store_last"):
            if node.op == "store_last":
                yield self._store(node)
            elif node in self.changes and node.op != "carry":
                yield f"{self.names[node]} = {self._value(node)}"

    def _operands(self, node: Node) -> list[str]:
        return [self._view(x, len(node.space)) for x in node.args]

    def _view(self, view: View, rank: int) -> str:
        if view.node.op == "time":
            return "t"
        text, order = self.names[view.node], sorted(view.axes)
        if order != list(view.axes):
            text = f"tl.permute({text}, {[0, *(1 + view.axes.index(x) for x in order)]})"
        return _along(text, [-1, *order], rank)

    def _full(self, text: str, shape: ir.Shape) -> str:
        return f"tl.broadcast_to({text}, {[self.plan.config.lanes, *padded(shape)]})"

    def _zero_padded(self, text: str, node: Node, axes: Iterable[int]) -> str:
        masks = _within(node, axes)
        zero = _along(_literal(0, node.dtype), [-1], len(node.shape))
        return f"tl.where({' & '.join(masks)}, {text}, {zero})" if masks else text

    def _address(self, node: Node) -> str:
        """The terms that stay the same come first, so that their sum leaves the loop."""
        shape = [self.plan.config.lanes if _stores_each_lane(node) else 1] + [1] * len(node.shape)
        p, indices = self.pointers[node.data], node.args[: self.ranks[node.data]]
        terms = [
            f"{self._view(x, len(node.shape))} * {p}_stride{n}"
            for n, x in sorted(enumerate(indices), key=lambda x: x[1].node in self.changes)
            if not x.node.is_zero
        ]
        return " + ".join([p, f"tl.zeros({shape}, tl.int64)", *terms])

    def _store(self, node: Node) -> str:
        rank, value = len(node.shape), self._operands(node)[-1]
        address = f"{self.names[node]}_at" if node in self.stores else self._address(node)
        masks = [_along("is_lane", [-1], rank)] * _stores_each_lane(node) + _within(
            node, range(rank)
        )
        return f"tl.store({address}, {value}, {' & '.join(masks) or None})"

    def _value(self, node: Node) -> str:
        op, dtype, rank, args = node.op, DTYPES[node.dtype], len(node.shape), self._operands(node)
        match op:
            case "constant":
                return _literal(node.data, node.dtype)
            case "number":
                return f"tl.full([1], number{self.numbers.index(node)}, {dtype})"
            case "iota":
                return f"({node.data} + tl.arange(0, {padded(node.shape)[0]}).to({dtype}))[None, :]"
            case "lane":
                return f"lane{node.data}"
            case "block" | "segment":
                return f"tl.full([1], {'block' if op == 'block' else 'tl.program_id(1)'}, {dtype})"
            case "carry" | "next":
                return self._full(args[0], node.shape)
            case "load":
                masks = " & ".join(_within(node, range(rank)))
                address = f"{self.names[node]}_at" if node in self.loads else self._address(node)
                return f"tl.load({address}, {masks or None})"
            case "index":
                masks = " & ".join(_within(node, range(rank))) or _literal(1, torch.bool)
                return f"checked({args[0]}, {node.data}, {masks})"
            case "cast":
                return (
                    f"narrow({args[0]}, {dtype})"
                    if "float16" in dtype
                    else f"{args[0]}.to({dtype})"
                )
            case "neg":  # Triton's subtracts from 0, which leaves a zero positive.
                return f"{args[0]} * -1" if node.dtype.is_floating_point else f"0 - {args[0]}"
            case "minimum" | "maximum":
                nans = ", tl.PropagateNan.ALL" * node.dtype.is_floating_point
                return f"tl.{op}({args[0]}, {args[1]}{nans})"
            case "scale" | "unscale":
                return f"scale({args[0]}, {args[0]} {'*' if op == 'scale' else '/'} {args[1]})"
            case "lane_sum":
                masked = f"tl.where({_along('is_lane', [-1], rank)}, {args[0]}.to({dtype}), 0)"
                return f"tl.sum({masked}, 0, keep_dims=True)"
            case "dot":
                return self._dot(node)
            case "sum" | "amax" | "amin":
                return self._reduction(node, args[0])
        if op in _SYMBOLS:
            return f"{args[0]} {_SYMBOLS[op]} {args[1]}"
        return f"{_FUNCTIONS[op]}({', '.join(args)})"

    def _dot(self, node: Node) -> str:
        (vector, _), (weights, axes) = node.args
        rows = self._full(self._zero_padded(self.names[vector], vector, [0]), vector.shape)
        matrix = f"{self.names[weights]}_matrix"
        return f"dot({rows}, {matrix if axes == (1, 0) else f'tl.trans({matrix})'})"

    def _reduction(self, node: Node, text: str) -> str:
        axes = range(len(node.shape), len(node.space))
        lacking = [axis for axis in axes if axis not in node.args[0].axes]
        masks = _within(node, sorted({*axes} - {*lacking})) + _within(node, lacking, always=True)
        if masks:
            neutral = _along(_literal(_neutral(node), node.dtype), [-1], len(node.space))
            text = f"tl.where({' & '.join(masks)}, {text}, {neutral})"
        for axis in reversed(axes):
            text = f"{_REDUCERS[node.op]}({text}, {axis + 1})"
        return f"{text}.to({DTYPES[node.dtype]})"


def _neutral(node: Node) -> float:
    if node.op == "sum":
        return 0
    if node.dtype.is_floating_point:
        return -torch.inf if node.op == "amax" else torch.inf
    return torch.iinfo(node.dtype).min if node.op == "amax" else torch.iinfo(node.dtype).max
