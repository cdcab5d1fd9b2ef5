"""Removes slices and cats, by cutting every tensor into the pieces that any of them picks.

A kernel can't slice what it holds in registers. So an LSTM's gates become four tensors from the
start, with a matrix product each, and a shift register becomes a variable for each entry.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise, product
from math import prod

from safeops_kernels.loops import configs, ir
from safeops_kernels.loops.ir import Axis, Node, Shape, View

Cuts = dict[Axis, set[int]]
Pieces = dict[Shape, View]  # by where each starts


def remove_slices(roots: Sequence[Node]) -> list[Node]:
    nodes = ir.in_order(roots)
    cuts, new, count = _find_cuts(nodes), dict[Node, Pieces](), 0
    for node in nodes:
        spans = [
            list(pairwise(sorted({0, size} | cuts[node, axis])))
            for axis, size in enumerate(node.space)
        ]
        if (count := count + prod(map(len, spans))) > configs.MAX_NODES:
            raise _too_long(nodes)
        new[node] = {}
        for box in product(*spans):
            starts, space = tuple(a for a, _ in box), [b - a for a, b in box]
            piece, key = _piece(node, starts, space, new), starts[: len(node.shape)]
            if key in new[node]:  # another piece of the same reduction
                pair = new[node][key], piece
                piece = ir.make(ir.REDUCTIONS[node.op], node.dtype, space[: len(key)], pair)
            new[node][key] = piece
    return [piece.node for root in roots for piece in new[root].values()]


def _too_long(nodes: list[Node]) -> ir.Unfusable:
    origin = next((x.origin for x in nodes if x.op in ("slice", "cat")), ir.Origin())
    return origin.refuse(f"takes the kernel past {configs.MAX_NODES} operations")


def _find_cuts(nodes: list[Node]) -> Cuts:
    cuts: Cuts = defaultdict(set)
    links = list(ir.links(nodes))
    for whole, part, start in links:
        cuts[whole] |= {start, start + ir.size_of(part)} - {0, ir.size_of(whole)}
    for node in (x for x in nodes if x.op == "cat"):
        cuts[node, node.data[0]] |= set(node.data[1][1:-1])

    count = -1
    while count != (count := sum(map(len, cuts.values()))):
        if count > 8 * configs.MAX_NODES:  # A shift of a long axis would go on for each entry.
            raise _too_long(nodes)
        for whole, part, start in links:
            cuts[whole] |= {start + x for x in cuts[part]}
            cuts[part] |= {x - start for x in cuts[whole] if 0 < x - start < ir.size_of(part)}
    return cuts


def _piece(node: Node, starts: Shape, space: list[int], new: dict[Node, Pieces]) -> View:
    def piece_of(arg: View, starts: Sequence[int]) -> View:
        return new[arg.node][tuple(starts[axis] for axis in arg.axes)].moved(arg.axes)

    if node.op in ("slice", "cat"):
        (axis, bounds), shifted = node.data, list(starts)
        part = bisect(bounds, starts[axis]) - 1 if node.op == "cat" else 0
        shifted[axis] += -bounds[part] if node.op == "cat" else bounds[0]
        return piece_of(node.args[part], shifted)
    data = node.data
    if node.op == "iota":
        data += starts[0]
    elif node.op in ("carry", "next"):
        data = data, starts
    return ir.remake(node, space, [piece_of(x, starts) for x in node.args], data)
