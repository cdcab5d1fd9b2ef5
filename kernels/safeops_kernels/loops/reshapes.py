"""Removes reshapes, by splitting every axis into the factors that any reshape regroups.

An axis of 512 that is viewed somewhere as [4, 128] becomes two axes everywhere. Its *strides* are
then {128}: for each split, the product of the sizes inside it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from math import prod

import torch

from safeops_kernels.loops import ir
from safeops_kernels.loops.ir import Axis, Node, Shape, Unfusable, View

Strides = dict[Axis, set[int]]
_MISALIGNED = "splits an axis across the places where another operation splits it"


def remove_reshapes(roots: Sequence[Node]) -> list[Node]:
    nodes, strides = ir.in_order(roots), None
    # Equal chunks are a reshape too. Seen as one, the axis within a chunk can be spread over lanes.
    with suppress(Unfusable):
        strides = _find_strides(nodes, chunks=True)
    strides = strides or _find_strides(nodes, chunks=False)

    new: dict[Node, View] = {}
    for node in nodes:
        new[node] = _split(node, strides, new)
    return [new[root].node for root in roots]


def _factors(axis: Axis, strides: Strides) -> Shape:
    bounds = [ir.size_of(axis), *sorted(strides[axis] - {ir.size_of(axis)}, reverse=True), 1]
    if any(outer % inner for outer, inner in pairwise(bounds)):
        raise axis[0].origin.refuse(_MISALIGNED)
    return tuple(outer // inner for outer, inner in pairwise(bounds))


def _axes_with_strides(node: Node, order: Sequence[int]) -> Iterator[tuple[Axis, int]]:
    for place, axis in enumerate(order):
        yield (node, axis), prod(node.shape[x] for x in order[place + 1 :])


def _find_strides(nodes: list[Node], *, chunks: bool) -> Strides:
    strides: Strides = defaultdict(set)
    links, windows = list(ir.links(nodes)), list(_windows(nodes))
    for whole, start, size in windows if chunks else ():
        if size > 1 and start % size == ir.size_of(whole) % size == 0:
            strides[whole].add(size)

    count = -1
    while count != (count := sum(map(len, strides.values()))):
        for whole, part, _ in links:
            strides[whole] |= strides[part]
            strides[part] |= {x for x in strides[whole] if x <= ir.size_of(part)}
        for node in (x for x in nodes if x.op == "reshape"):
            source = node.args[0]
            order = sorted(range(len(source.axes)), key=source.axes.__getitem__)
            axes = [
                *_axes_with_strides(source.node, order),
                *_axes_with_strides(node, range(len(node.shape))),
            ]
            flat = {stride * x for axis, stride in axes for x in (1, *strides[axis])}
            for axis, stride in axes:
                inside = {x for x in flat if stride < x < stride * ir.size_of(axis)}
                if any(x % stride for x in inside):
                    raise node.origin.refuse(_MISALIGNED)
                strides[axis] |= {x // stride for x in inside}

    for axis in list(strides):
        _factors(axis, strides)
    for whole, start, size in windows:
        if any(start % x or size % x for x in strides[whole] - {ir.size_of(whole)}):
            raise whole[0].origin.refuse(_MISALIGNED)
    return strides


def _windows(nodes: list[Node]) -> Iterator[tuple[Axis, int, int]]:
    """The axis, start and size of each slice, and of each part of a cat."""
    for node in (x for x in nodes if x.op in ("slice", "cat")):
        axis, bounds = node.data
        source = node.args[0]
        whole = (node, axis) if node.op == "cat" else (source.node, source.axes.index(axis))
        for start, end in pairwise(bounds):
            yield whole, start, end - start


def _split(node: Node, strides: Strides, new: dict[Node, View]) -> View:
    """The node over the factors of its axes. `new` has the same of the nodes before it."""
    factors = [_factors((node, axis), strides) for axis in range(len(node.space))]
    data = node.data
    if node.op in ("slice", "cat"):  # which now act on the outermost factor
        whole, *_ = next(_windows([node]))
        axis, (_, *inner) = data[0], _factors(whole, strides)
        factors[axis] = (node.space[axis] // prod(inner), *inner)
        data = sum(map(len, factors[:axis])), tuple(x // prod(inner) for x in data[1])
    ends = list(accumulate(map(len, factors)))
    space, rank = [size for x in factors for size in x], sum(map(len, factors[: len(node.shape)]))

    def places(arg: View) -> list[int]:
        """Of each of the argument's factors, among the node's."""
        counts = [len(_factors((arg.node, own), strides)) for own in range(len(arg.axes))]
        if node.op == "reshape":
            order = [
                (axis, n)
                for axis, count in zip(arg.axes, counts, strict=True)
                for n in range(count)
            ]
            return [sorted(order).index(x) for x in order]
        return [
            x for a, n in zip(arg.axes, counts, strict=True) for x in range(ends[a] - n, ends[a])
        ]

    args = [new[x.node].moved(places(x)) for x in node.args]
    if node.op == "reshape":
        return args[0]
    if node.op == "iota":
        index = ir.iota(space, 0)
        for axis in range(1, rank):
            index = ir.make("mul", torch.int64, space, [index, ir.constant(space[axis])])
            index = ir.make("add", torch.int64, space, [index, ir.iota(space, axis)])
        return index
    view = ir.make(node.op, node.dtype, space[:rank], args, space[rank:], data, node.origin)
    # A slice may have left an outer factor of 1, which its users don't count.
    counted = [n - 1 for n in accumulate(size > 1 for size in space)]
    return view.moved(counted)
