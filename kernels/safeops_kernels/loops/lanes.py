"""Finds the axes that can be spread over programs, and rewrites the graph for a single lane.

A *lane* is one index of the axes that the step treats independently, such as the batch. The other
axes stay on chip: those that it reduces, slices or joins, and those that a tensor has twice.

A backward pass also sums over lanes, wherever the step broadcast along them. It is linear in its
gradients, so those sums can wait. A gradient that lacks an axis of lanes is then a *share*: each
lane holds a part of it. Lane 0 loads it, every lane stores its share, and the launcher adds them.
"""

from collections.abc import Collection, Sequence
from functools import partial
from itertools import chain
from math import prod
from typing import NamedTuple

import torch

from safeops_kernels.loops import ir
from safeops_kernels.loops.ir import Axis, Node, View

_ADDITIVE = ("add", "sub", "neg", "cast", "sum", "slice", "cat", "carry", "next")
_FEWEST_INNER = 16  # lanes, below which a program takes lanes of every axis
BLOCKS = -1  # in `Lanes.shares`, the axis that counts the programs along the inner lanes


class Lanes(NamedTuple):
    sizes: tuple[int, ...]
    inner: tuple[int, ...]  # A program takes a block of these axes, and one index of the others.
    shares: dict[str, tuple[int, ...]]  # the axes that a buffer has before its own, to be summed


def one_lane(
    roots: Sequence[Node], witnesses: Sequence[Node], gradients: Collection[str]
) -> tuple[list[Node], Lanes]:
    """`witnesses` count only in the choice of lanes. `gradients` names buffers and carries."""
    nodes = ir.in_order([*roots, *witnesses])
    linear = ir.reached(nodes, lambda x: x.op in ("load", "carry", "next") and x.data in gradients)
    lane_of, sizes = _choose(nodes, linear, set(ir.in_order(roots)))
    everything, lanes = set(range(len(sizes))), partial(_lanes_of, lane_of)

    stored = [lanes(x) for x in roots if x.op == "store" and x in linear]
    loaded = [lanes(x) for x in ir.in_order(roots) if x.op == "load" and _is_timed(x)]
    inner = _inner(sizes, stored, loaded)
    found = Lanes(sizes, tuple(sorted(inner)), {})

    def strip(node: Node, args: list[View]) -> View:
        if node.op == "iota" and (node, 0) in lane_of:
            return _index(lane_of[node, 0])
        space = [1 if (node, axis) in lane_of else n for axis, n in enumerate(node.space)]
        missing = sorted(everything - lanes(node)) if node in linear else []
        if node.op in ir.STORES and missing:
            if inner and inner <= set(missing):
                args[-1] = ir.make("lane_sum", _wide(node.dtype), space, args[-1:])
                missing = [*(x for x in missing if x not in inner), BLOCKS]
            found.shares[node.data] = tuple(missing)
            args = [*map(_index, missing), *args]
        view = ir.remake(node, space, args, node.data)
        for lane in missing if node.op == "load" else ():
            is_first = ir.make("eq", torch.bool, (), [_index(lane), ir.constant(0)])
            view = ir.make("where", node.dtype, space, [is_first, view, ir.constant(0, node.dtype)])
        return view

    return ir.rewrite(roots, strip), found


def _is_timed(access: Node) -> bool:
    return any(x.op == "time" for x in access.operands)


def _inner(sizes: Sequence[int], stored: list[set[int]], loaded: list[set[int]]) -> set[int]:
    """The axes that a program takes a block of, given those of each step's shares and loads."""
    everything = set(range(len(sizes)))
    # A share that is stored at each step is first summed within its program, if it can be.
    shared = set(chain(*(x for x in stored if x != everything)))
    # Otherwise a load that has only the first axes is made once, instead of by every lane.
    leading = sorted((x for x in loaded if x == set(range(len(x))) != everything), key=len)
    for outer in [shared] * bool(shared) + leading[::-1]:
        if prod(sizes[x] for x in everything - outer) >= _FEWEST_INNER:
            return everything - outer
    return everything


def _index(lane: int) -> View:
    return View(Node("block" if lane == BLOCKS else "lane", torch.int64, data=lane))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _is_linear(node: Node, linear: set[Node]) -> bool:
    flags = [x.node in linear for x in node.args]
    or_zero = [x.node in linear or x.node.is_zero for x in node.args]
    if not node.dtype.is_floating_point:
        return False
    if node.op in _ADDITIVE:
        return all(or_zero)
    if node.op == "where":
        return not flags[0] and all(or_zero[1:])
    if node.op in ("mul", "dot"):
        return sum(flags) == 1
    return node.op in ir.STORES or (
        node.op in ("scale", "unscale", "div") and flags == [True, False]
    )


def _lanes_of(lane_of: dict[Axis, int], node: Node) -> set[int]:
    return {lane_of[x] for axis in range(len(node.shape)) if (x := (node, axis)) in lane_of}


def _choose(
    nodes: list[Node], linear: set[Node], computed: set[Node]
) -> tuple[dict[Axis, int], tuple[int, ...]]:
    """The number of each axis that is spread over lanes, and the size for each number."""
    group = {(x, axis): [(x, axis)] for x in nodes for axis in range(len(x.space))}
    for whole, part, _ in ir.links(nodes):
        small, large = sorted((group[whole], group[part]), key=len)
        if small is not large:
            large += small
            group.update(dict.fromkeys(small, large))
    kinds = {x: [group[x, axis][0] for axis in range(len(x.space))] for x in nodes}

    on_chip: set[Axis] = set()
    for node, own in kinds.items():
        on_chip |= {x for x in own if own.count(x) > 1}
        if node.op in ("slice", "cat"):
            on_chip.add(own[node.data[0]])
        # A sum can wait only if it runs over a gradient's own axis, and not a broadcast of it.
        terms = [x for x in node.args if x.node in linear and node.op in ("sum", "dot")]
        for axis in range(len(node.shape), len(own)):
            if not terms or any(axis not in x.axes for x in terms):
                on_chip.add(own[axis])

    while True:
        numbers = _number([[x for x in own if x not in on_chip] for own in kinds.values()])
        lane_of = {axis: numbers[x[0]] for axis, x in group.items() if x[0] in numbers}
        everything, needed = set(numbers.values()), set[int]()
        for node in linear & computed:
            for source in (x.node for x in node.args if x.node in linear):
                missing = everything - _lanes_of(lane_of, source)
                needed |= (
                    missing & _lanes_of(lane_of, node) if _is_linear(node, linear) else missing
                )
        if not needed:
            sizes = {number: ir.size_of(kind) for kind, number in numbers.items()}
            return lane_of, tuple(sizes[number] for number in sorted(sizes))
        # Their sums can't wait, as when a custom backward clips a parameter's gradient.
        on_chip |= {kind for kind, number in numbers.items() if number in needed}


def _number(free: list[list[Axis]]) -> dict[Axis, int]:
    """Given each tensor's free axes. The lanes are the widest one's: more would repeat its work."""
    widest = max(free, key=lambda own: prod(map(ir.size_of, own)))
    numbers = {kind: number for number, kind in enumerate(widest)}
    for kind in dict.fromkeys(x for own in free for x in own if x not in numbers):
        taken = {numbers.get(x) for own in free if kind in own for x in own}
        twins = [n for n, x in enumerate(widest) if ir.size_of(x) == ir.size_of(kind)]
        if spare := [n for n in twins if n not in taken]:
            numbers[kind] = spare[0]
    return numbers
