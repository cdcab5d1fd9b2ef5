"""From a step's graph to a plan: the graph of one lane, and how to spread lanes over a GPU."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from math import prod
from typing import NamedTuple

import torch

from safeops_kernels.common.hardware import Hardware, cdiv, next_power_of_2
from safeops_kernels.loops import configs, ir
from safeops_kernels.loops.ir import Node, View
from safeops_kernels.loops.lanes import Lanes, one_lane
from safeops_kernels.loops.pieces import remove_slices
from safeops_kernels.loops.reshapes import remove_reshapes


class Plan(NamedTuple):
    nodes: list[Node]  # in order, and with no reshape, slice or cat
    lanes: Lanes
    config: configs.Config

    @property
    def blocks(self) -> int:
        return cdiv(prod(self.lanes.sizes[x] for x in self.lanes.inner), self.config.lanes)

    @property
    def warps(self) -> int:
        return self.programs * self.config.warps

    @property
    def programs(self) -> int:
        outer = (n for axis, n in enumerate(self.lanes.sizes) if axis not in self.lanes.inner)
        return self.blocks * prod(outer)


def changing(nodes: Sequence[Node]) -> set[Node]:
    """The nodes whose values change from step to step."""
    return ir.reached(nodes, lambda x: x.op in ("time", "carry", "next"))


def is_prefetched(node: Node, changes: set[Node]) -> bool:
    """Whether it is a load whose address is known ahead for every step."""
    return node.op == "load" and {x.node.op for x in node.args if x.node in changes} == {"time"}


def _varying(nodes: Sequence[Node], lanes: Lanes) -> set[Node]:
    """The nodes whose values may differ among one program's lanes."""
    return ir.reached(
        nodes, lambda x: x.op == "carry" or (x.op == "lane" and x.data in lanes.inner)
    )


def padded(shape: Sequence[int]) -> list[int]:
    return [next_power_of_2(size) for size in shape]


def make_plan(
    gpu: Hardware, roots: Sequence[Node], witnesses: Sequence[Node], gradients: Collection[str]
) -> Plan:
    """Raises `Unfusable`. The roots are the stores and the `next`s; see `one_lane` for the rest."""
    split = remove_reshapes([*roots, *witnesses])
    roots, lanes = one_lane(split[: len(roots)], split[len(roots) :], gradients)
    roots = remove_slices(roots)
    try:
        return _fit(gpu, _multiply_out(roots, lanes, tensor_cores=True), lanes)
    except ir.Unfusable as error:
        # The tensor cores take 16 lanes at once. Small weights beside a large tensor fit without.
        with suppress(ir.Unfusable):
            return _fit(gpu, _multiply_out(roots, lanes, tensor_cores=False), lanes)
        raise error


def _fit(gpu: Hardware, roots: list[Node], lanes: Lanes) -> Plan:
    nodes = ir.in_order(roots)
    changes, varying = changing(nodes), _varying(nodes, lanes)
    dots = [x for x in nodes if x.op == "dot"]
    weights = set(ir.in_order(x.args[1].node for x in dots))
    # What only leads to a product's weights passes through registers once, before the loop.
    held = {x for x in nodes if x not in weights or x in varying}
    tiles = {x: prod(padded(x.shape if x.op == "dot" else x.space)) for x in nodes if x in held}
    largest = max(tiles, key=tiles.__getitem__)
    inner = prod(lanes.sizes[x] for x in lanes.inner)
    job = configs.Job(
        inner,
        tiles[largest],
        loads=[max(tiles[x] * x.dtype.itemsize, 4) for x in nodes if is_prefetched(x, changes)],
        stores=sum(x.op == "store" for x in nodes),
        nodes=len(changes),
        weights=_bytes_of_weights(gpu, dots),
        looks_up=any(x.op == "index" for x in changes),
    )
    config = configs.choose(gpu, job)
    most_lanes = configs.DOT_LANES if dots else config.lanes

    carries = [x for x in nodes if x.op == "carry"]
    for what, count, limit in (
        ("of one tensor", tiles[largest], configs.MAX_TILE // most_lanes),
        ("in its carries", sum(map(tiles.__getitem__, carries)), configs.MAX_HELD // most_lanes),
    ):
        if count > limit:
            named = (x.origin for x in nodes if x.origin.line and tiles.get(x) == tiles[largest])
            raise next(named, ir.Origin()).refuse(
                f"needs {count:,} numbers {what} on chip together, where {limit:,} fit"
            )
    return Plan(nodes, lanes, config)


def _multiply_out(roots: list[Node], lanes: Lanes, *, tensor_cores: bool) -> list[Node]:
    """Leave only the dots that suit the tensor cores, as (a lane's vector, shared weights)."""
    nodes = ir.in_order(roots)
    unshared = changing(nodes) | _varying(nodes, lanes)

    def change(node: Node, args: list[View]) -> View:
        if node.op != "dot":
            return ir.remake(node, node.space, args, node.data)
        large = len(node.space) == 2 and min(node.space) > configs.DOT_LANES // 2
        for vector, weights in (0, 1), (1, 0):
            fits = args[vector].axes == (1,) and len(args[weights].axes) == 2
            shared = node.args[weights].node not in unshared
            if tensor_cores and large and fits and shared and node.dtype == torch.float32:
                return ir.remake(node, node.space, [args[vector], args[weights]], None)
        wide = [ir.make("cast", node.dtype, node.space, [x], origin=node.origin) for x in args]
        terms = ir.make("mul", node.dtype, node.space, wide, origin=node.origin)
        return ir.make("sum", node.dtype, node.shape, [terms], node.reduced, origin=node.origin)

    return ir.rewrite(roots, change)


def _bytes_of_weights(gpu: Hardware, dots: list[Node]) -> int:
    # Each orientation gets a copy of its own, and products of float32 split each number in two.
    copies = {x.args[1] for x in dots}
    size = sum(
        prod(padded(x.node.shape)) * (8 if x.node.dtype == torch.float32 else 2) for x in copies
    )
    if size > (room := gpu.shared_memory - configs.SPARE_SHARED_MEMORY):
        raise dots[0].origin.refuse(
            f"needs {size // 1024:,} KiB of weights on chip, where {room // 1024} fit"
        )
    return size
