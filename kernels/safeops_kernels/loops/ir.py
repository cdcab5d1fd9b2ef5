"""The graph that a kernel is generated from. A node is one tensor of one step.

A node computes over its *space*: the axes of its shape, and then those that it reduces. Each
argument is a view, which says where in that space the argument's own axes lie. So a transpose or
a broadcast needs no node. No node has an axis of size 1, or one along which it is constant.

| op                        | args            | data                                             |
|---------------------------|-----------------|--------------------------------------------------|
| constant, number          |                 | its value, which for a number is not in the code |
| iota                      |                 | the first of its consecutive values              |
| time, segment, block      |                 |                                                  |
| lane                      |                 | which of the lanes' axes it counts along         |
| load                      | indices         | the buffer's name                                |
| store, store_last         | indices, value  | the buffer's name                                |
| carry                     | the first value | a key, which its `next` has too                  |
| next                      | the next value  |                                                  |
| index                     | an index        | the size that it is checked against              |
| slice, cat                | the sources     | the axis, and where each part starts and ends    |
| reshape                   | the source      |                                                  |
| sum, amax, amin, lane_sum | the source      |                                                  |
| dot                       | two factors     |                                                  |
| cast, and all the others  | the operands    |                                                  |

The others are elementwise. Of those, `scale` and `unscale` multiply and divide a gradient, but
leave a zero one zero, even where the other operand is NaN.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import torch

Shape = tuple[int, ...]

# Functions of floats that libdevice and torch both have, under these names.
LIBDEVICE = {"acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cos", "cosh", "sin"}
LIBDEVICE |= {"sinh", "tan", "tanh", "erf", "erfc", "exp2", "expm1", "log", "log10", "log1p"}
LIBDEVICE |= {"log2", "pow", "rsqrt", "sqrt", "ceil", "floor", "trunc", "fmod"}
REDUCTIONS = {"sum": "add", "dot": "add", "amax": "maximum", "amin": "minimum"}  # and their folds
STORES = ("store", "store_last")
_KEEP_THEIR_AXES = ("iota", "reshape", "carry", "next", *STORES)


class Unfusable(Exception):
    """Why a step can't run as a kernel, and the (file, line) of the user's that it is due to."""

    def __init__(self, reason: str, line: tuple[str, int] | None = None) -> None:
        super().__init__(reason if line is None else "{}, at {}:{}".format(reason, *line))
        self.reason, self.line = reason, line


class Origin(NamedTuple):
    """The operation that a node comes from. It is only for messages."""

    name: str = "the step"
    line: tuple[str, int] | None = None

    def refuse(self, what: str) -> Unfusable:
        return Unfusable(f"{self.name} {what}", self.line)


NOWHERE = Origin()


class View(NamedTuple):
    node: "Node"
    axes: Shape = ()

    def moved(self, places: Sequence[int] | dict[int, int]) -> "View":
        """The same in another space, where axis i of this one lies at places[i]."""
        return View(self.node, tuple(places[axis] for axis in self.axes))


@dataclass(frozen=True, eq=False)
class Node:
    op: str
    dtype: torch.dtype
    shape: Shape = ()
    args: tuple[View, ...] = ()
    reduced: Shape = ()
    data: Any = None
    origin: Origin = NOWHERE

    @property
    def space(self) -> Shape:
        return self.shape + self.reduced

    @property
    def operands(self) -> list["Node"]:
        return [x.node for x in self.args]

    @property
    def is_zero(self) -> bool:
        return self.op == "constant" and self.data == 0


def make(
    op: str,
    dtype: torch.dtype,
    shape: Sequence[int],
    args: Sequence[View] = (),
    reduced: Sequence[int] = (),
    data: Any = None,
    origin: Origin = NOWHERE,
) -> View:
    """A node without the axes that it needn't have, as a view in the space of `shape`."""
    if op == "iota" and shape[0] == 1:
        return constant(data, dtype)
    if op == "cast" and (args[0].node.dtype == dtype or args[0].node.is_zero):
        return args[0] if args[0].node.dtype == dtype else constant(0, dtype)
    if op in REDUCTIONS and set(reduced) <= {1}:
        factors = [make("cast", dtype, shape, [x], origin=origin) for x in args]
        return make("mul", dtype, shape, factors, origin=origin) if op == "dot" else factors[0]
    if op == "slice" and data[0] not in args[0].axes:
        return args[0]

    used = {axis for x in args for axis in x.axes} | ({data[0]} if op == "cat" else set())
    kept = [i for i, n in enumerate(shape) if n > 1 and (i in used or op in _KEEP_THEIR_AXES)]
    folded = [len(shape) + i for i, n in enumerate(reduced) if n > 1]
    space = [*shape, *reduced]
    if op == "slice" and space[data[0]] == 1:  # It reduces that axis, by picking one entry.
        folded = [data[0]]
    places = {axis: place for place, axis in enumerate(kept + folded)}
    if op in ("slice", "cat"):
        data = places[data[0]], data[1]
    if op != "reshape":  # whose argument has a space of its own
        args = [x.moved(places) for x in args]
    sizes = (tuple(space[axis] for axis in axes) for axes in (kept, folded))
    node = Node(op, dtype, next(sizes), tuple(args), next(sizes), data, origin)
    return View(node, tuple(kept))


def remake(node: Node, space: Sequence[int], args: Sequence[View], data: Any) -> View:
    """The same op over a space with as many axes."""
    shape, reduced = space[: len(node.shape)], space[len(node.shape) :]
    return make(node.op, node.dtype, shape, args, reduced, data, node.origin)


def constant(value: float, dtype: torch.dtype = torch.int64) -> View:
    return View(Node("constant", dtype, data=value))


def iota(shape: Sequence[int], axis: int) -> View:
    return make("iota", torch.int64, [shape[axis]], data=0).moved([axis])


class HasOperands(Protocol):
    @property
    def operands(self) -> Sequence[Self]: ...


N = TypeVar("N", bound=HasOperands)  # a node of this graph, or of a traced step's


def in_order(roots: Iterable[N], given: Iterable[N] = ()) -> list[N]:
    """All that the roots need beyond `given`, with each node after its operands."""
    known, done = set(given), list[N]()
    pending = list(roots)[::-1]
    while pending:
        if pending[-1] in known:
            pending.pop()
        elif missing := [x for x in pending[-1].operands if x not in known]:
            pending += missing[::-1]
        else:
            known.add(pending[-1])
            done.append(pending.pop())
    return done


def reached(nodes: Iterable[N], is_source: Callable[[N], bool]) -> set[N]:
    """The sources among nodes that are in order, and all that depend on one."""
    found: set[N] = set()
    for node in nodes:
        if is_source(node) or not found.isdisjoint(node.operands):
            found.add(node)
    return found


def rewrite(roots: Sequence[Node], change: Callable[[Node, list[View]], View]) -> list[Node]:
    """Replace each node by `change(node, its new arguments)`, a view in that node's space."""
    new: dict[Node, View] = {}
    for node in in_order(roots):
        new[node] = change(node, [new[x.node].moved(x.axes) for x in node.args])
    return [new[root].node for root in roots]


Axis = tuple[Node, int]


class Link(NamedTuple):
    """`part` runs along `whole`, from `start` on."""

    whole: Axis
    part: Axis
    start: int = 0


def size_of(axis: Axis) -> int:
    return axis[0].space[axis[1]]


def links(nodes: Sequence[Node]) -> Iterator[Link]:
    """Which axes of the nodes are the same, or are windows of one another."""
    carries = {node.data: node for node in nodes if node.op == "carry"}
    for node in nodes:
        for axis in range(len(node.shape)) if node.op == "next" else ():
            yield Link((carries[node.data], axis), (node, axis))
        for n, arg in enumerate(node.args if node.op != "reshape" else ()):
            for own, axis in enumerate(arg.axes):
                start = (
                    node.data[1][n] if node.op in ("slice", "cat") and node.data[0] == axis else 0
                )
                pair = (node, axis), (arg.node, own)
                yield Link(*(pair[::-1] if node.op == "slice" else pair), start)
