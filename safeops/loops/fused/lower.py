"""Lowers a sweep from ATen operations to the kernels' graph. What it doesn't know, it refuses."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch

from safeops.loops.fused import elementwise
from safeops.loops.fused.elementwise import Math, computed_in
from safeops.loops.fused.program import Key, Value
from safeops.loops.fused.sweeps import Sweep
from safeops_kernels.loops import ir
from safeops_kernels.loops.generate import DTYPES
from safeops_kernels.loops.ir import Node, View


class Graph(NamedTuple):
    """The arguments of `make_plan`."""

    roots: list[Node]
    witnesses: list[Node]
    gradients: set[str]


def input_name(key: Key) -> str:
    return "{}{}".format(*key)


def lower(sweep: Sweep) -> Graph:
    """Its buffers are the inputs, `last{n}`, `stack{n}` and `sum{n}`.

    All but the closures have a first axis for time, or if carried or summed, for the segments.
    """
    time, segment = (View(Node(op, torch.int64)) for op in ("time", "segment"))
    views: dict[Value, View] = {}
    roots: list[View] = []

    def load(key: Key, like: torch.Tensor) -> View:
        first = [] if key[0] == "closure" else [segment if key in sweep.carried else time]
        indices = [*first, *_indices(like.shape)]
        return ir.make("load", like.dtype, like.shape, indices, data=input_name(key))

    def store(op: str, name: str, x: View, shape: Sequence[int]) -> None:
        indices = [time if op == "store" else segment, *_indices(shape)]
        roots.append(ir.make(op, x.node.dtype, shape, [*indices, x], data=name))

    def carry(name: str, first: View, shape: Sequence[int]) -> View:
        return ir.make("carry", first.node.dtype, shape, [first], data=name)

    carries = {
        key: carry(input_name(key), load(key, x.meta), x.meta.shape)
        for key, x in sweep.carried.items()
    }
    for value in ir.in_order([*sweep.results, *sweep.witnesses]):
        if not isinstance(value.meta, torch.Tensor):
            raise value.origin.refuse("is not among the operations that fuse")
        if value.meta.dtype not in DTYPES:
            raise value.origin.refuse(f"has {value.meta.dtype}, which the kernels lack")
        if value.op == "input":
            key: Any = value.args
            views[value] = carries.get(key) or load(key, value.meta)
        else:
            views[value] = _lower(value, views.__getitem__)

    for n, (key, x) in enumerate(sweep.carried.items()):
        roots.append(ir.make("next", x.meta.dtype, x.meta.shape, [views[x]], data=input_name(key)))
        store("store_last", f"last{n}", carries[key], x.meta.shape)
    for n, x in enumerate(sweep.stacked):
        store("store", f"stack{n}", views[x], x.meta.shape)
    for n, x in enumerate(sweep.summed):
        math, shape = Math(x, computed_in(x.meta.dtype), views.__getitem__), x.meta.shape
        total = carry(f"sum{n}", ir.constant(0, math.dtype), shape)
        roots.append(ir.make("next", math.dtype, shape, [math("add", total, x)], data=f"sum{n}"))
        store("store_last", f"sum{n}", total, shape)

    keys = [x.args for x in views if x.op == "input"] + list(sweep.carried)
    gradients = {input_name(key) for key in keys if key[0] == "gradient"}
    gradients |= {f"sum{n}" for n in range(len(sweep.summed))}
    return Graph([x.node for x in roots], [views[x].node for x in sweep.witnesses], gradients)


def _indices(shape: Sequence[int]) -> list[View]:
    return [ir.iota(shape, axis) for axis in range(len(shape))]


Viewer = Callable[[Value], View]


def _lower(value: Value, view: Viewer) -> View:
    if value.meta.numel() == 0:  # Only a cat may use it.
        return ir.constant(0, value.meta.dtype)
    if value.name != "cat" and any(x.meta.numel() == 0 for x in value.operands):
        raise value.origin.refuse("is given a tensor with no entries")
    if rule := _RULES.get(value.name):
        return rule(value, view)
    return elementwise.lower(value, view)


def _make(value: Value, op: str, args: Sequence[View], **rest: Any) -> View:
    return ir.make(op, value.meta.dtype, value.meta.shape, args, origin=value.origin, **rest)


def _arange(value: Value, view: Viewer) -> View:
    if value.meta.is_floating_point() and not all(isinstance(x, int) for x in value.args):
        raise value.origin.refuse("fuses only with whole numbers")
    start, step = (value.args[0] if len(value.args) > 1 else 0), (*value.args, 1, 1)[2]
    math = Math(value, torch.int64, view)
    counted = math("add", start, math("mul", ir.iota(value.meta.shape, 0), step))
    return math.cast(counted, value.meta.dtype)


def _permute(value: Value, view: Viewer) -> View:
    x, order = value.args
    return view(x).moved({axis % len(order): place for place, axis in enumerate(order)})


def _regroup(value: Value, source: View, shape: Sequence[int]) -> View:
    """The source, which has `shape`, in the value's."""
    before, after = ([i for i, n in enumerate(x) if n > 1] for x in (shape, value.meta.shape))
    if not source.axes or [shape[i] for i in before] == [value.meta.shape[i] for i in after]:
        return source.moved(dict(zip(before, after, strict=False)))
    for axis in (x for x in before if x not in source.axes):  # A broadcast has to be carried out.
        always = ir.make("ge", torch.bool, shape, [ir.iota(shape, axis), ir.constant(0)])
        source = ir.make("where", source.node.dtype, shape, [always, source, source])
    return _make(value, "reshape", [source])


def _reshape(value: Value, view: Viewer) -> View:
    return _regroup(value, view(value.args[0]), value.args[0].meta.shape)


def _slice(value: Value, view: Viewer) -> View:
    x, dim, *rest = value.args
    shape = list(x.meta.shape)
    whole = range(shape[dim])
    picked = whole[slice(*rest)] if value.name == "slice" else whole[rest[0] :][:1]
    if picked == whole:
        return _regroup(value, view(x), shape)
    if len(picked) > 1 and picked.step != 1:
        raise value.origin.refuse("fuses only with a step of 1")
    shape[dim] = len(picked)
    window = dim % len(shape), (picked[0], picked[-1] + 1)
    part = ir.make("slice", x.meta.dtype, shape, [view(x)], data=window, origin=value.origin)
    return _regroup(value, part, shape)


def _cat(value: Value, view: Viewer) -> View:
    parts, dim = [x for x in value.args[0] if x.meta.numel()], value.args[1] % value.meta.ndim
    math = Math(value, value.meta.dtype, view)
    views = [math.cast(view(x), math.dtype) for x in parts]
    bounds = 0, *accumulate(x.meta.shape[dim] for x in parts)
    return views[0] if len(parts) == 1 else _make(value, "cat", views, data=(dim, bounds))


def _reduce(value: Value, view: Viewer) -> View:
    x = value.args[0]
    dims, keepdim = value.args[1:] or (None, False)
    rank = x.meta.ndim
    folded = sorted({dim % rank for dim in dims or range(rank)}) if rank else []
    kept = [axis for axis in range(rank) if axis not in folded]
    places = dict(zip(kept, kept if keepdim else range(len(kept)), strict=True))
    places |= {axis: value.meta.ndim + n for n, axis in enumerate(folded)}
    math = Math(x, computed_in(value.meta.dtype), view)
    source = math.cast(math.cast(view(x), value.meta.dtype), math.dtype).moved(places)
    reduced = [x.meta.shape[axis] for axis in folded]
    total = ir.make(value.name, math.dtype, value.meta.shape, [source], reduced, None, value.origin)
    return Math(value, math.dtype, view).cast(total, value.meta.dtype)


def _matmul(value: Value, view: Viewer) -> View:
    (a, b), rank = value.args, value.meta.ndim
    batch, wide = list(range(rank - 2)), computed_in(value.meta.dtype)
    pair = view(a).moved([*batch, rank - 2, rank]), view(b).moved([*batch, rank, rank - 1])
    total = ir.make("dot", wide, value.meta.shape, pair, a.meta.shape[-1:], None, value.origin)
    return Math(value, wide, view).cast(total, value.meta.dtype)


def _checked(value: Value, index: View, size: int, *, from_the_end: bool) -> View:
    math = Math(value, torch.int64, lambda x: index)
    index = math.cast(index, torch.int64)
    if from_the_end:
        index = math.where(math.test("lt", index, 0), math("add", index, size), index)
    return ir.make("index", torch.int64, value.meta.shape, [index], (), size, value.origin)


def _look_up(
    value: Value, table: View, sizes: dict[int, int], at: dict[int, View], places: dict[int, int]
) -> View:
    """The table's axes in `at` are indexed, and the others lie at `places` in the result."""
    node, shape = table.node, value.meta.shape
    if node.op == "load" and all(x.node.op == "iota" or not x.axes for x in node.args):
        indices = [x.moved(table.axes) for x in node.args]
        new = [at[x.axes[0]] if x.axes and x.axes[0] in at else x.moved(places) for x in indices]
        return _make(value, "load", new, data=node.data)

    # It is on chip, so the entry is picked by comparing with every position.
    space, wide = [*shape, *sizes.values()], computed_in(node.dtype)
    places = places | {axis: len(shape) + n for n, axis in enumerate(sizes)}
    picked = ir.make("cast", wide, space, [table.moved(places)])
    for axis, index in at.items():
        hit = ir.make("eq", torch.bool, space, [index, ir.iota(space, places[axis])])
        picked = ir.make(
            "where", wide, space, [hit, picked, ir.constant(0, wide)], origin=value.origin
        )
    total = ir.make("sum", wide, shape, [picked], space[len(shape) :], None, value.origin)
    return _make(value, "cast", [total])


def _index(value: Value, view: Viewer) -> View:
    x, given = value.args
    indices = {axis: index for axis, index in enumerate(given) if index is not None}
    rank = max(index.meta.ndim for index in indices.values())
    # The indices' axes stand where the indexed ones did, or first if those weren't neighbours.
    first = min(indices) if max(indices) - min(indices) == len(indices) - 1 else 0
    others = [axis for axis in range(x.meta.ndim) if axis not in indices]
    places = {axis: n + rank * (n >= first) for n, axis in enumerate(others)}
    sizes, at = {axis: x.meta.shape[axis] for axis in indices}, {}
    for axis, index in indices.items():
        aligned = view(index).moved(range(first + rank - index.meta.ndim, first + rank))
        at[axis] = _checked(value, aligned, sizes[axis], from_the_end=True)
    return _look_up(value, view(x), sizes, at, places)


def _gather(value: Value, view: Viewer) -> View:
    x, dim, index = value.args
    others = [axis for axis in range(x.meta.ndim) if axis != dim % x.meta.ndim]
    if x.meta.ndim == 0 or any(x.meta.shape[axis] != value.meta.shape[axis] for axis in others):
        raise value.origin.refuse("fuses only where the index has the input's other sizes")
    dim, size = dim % x.meta.ndim, x.meta.shape[dim]
    at = {dim: _checked(value, view(index), size, from_the_end=False)}
    return _look_up(value, view(x), {dim: size}, at, {axis: axis for axis in others})


_RULES: dict[str, Callable[[Value, Viewer], View]] = {
    "arange": _arange,
    "permute": _permute,
    "cat": _cat,
    "index": _index,
    "gather": _gather,
    **dict.fromkeys(("view", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("slice", "select"), _slice),
    **dict.fromkeys(("sum", "amax", "amin"), _reduce),
    **dict.fromkeys(("mm", "bmm"), _matmul),
}
