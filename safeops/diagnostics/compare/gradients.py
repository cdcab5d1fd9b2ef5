"""Listens to the backward pass of one compiled call: what goes into it, and what comes out.

The call's part of the autograd graph is mostly one node. Views of its results, and the pieces that
DistributedDataParallel cuts a graph into, make it several. So each of its nodes gets hooks, which
change nothing. They hold no node, since that would keep the graph alive.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from safeops._compat import eager, skipped
from safeops._compat.eager import unobserved
from safeops.diagnostics.compare.aside import aside
from safeops.diagnostics.compare.replay import Part, Results
from safeops.diagnostics.tensors import is_plain

Crop = Callable[[Tensor], Tensor]
Edge = tuple[Node, int]
Slot = tuple[int, int]  # an edge, with the node's number in place of the node


class Listener(NamedTuple):
    # It gets the cotangents, the gradients, and whether the missing ones are zero or just unknown.
    heard: Callable[[dict[Part, Tensor], Results, bool], None]
    failed: Callable[[Exception], None]
    code: dict[
        Path, str
    ]  # it gains what inductor generates, since it compiles a backward pass late


class UntraceableError(Exception):
    """Gradients enter or leave the call in a way that a replay can't repeat."""


def _edge(x: object) -> Edge | None:
    return (x.grad_fn, x.output_nr) if isinstance(x, Tensor) and x.grad_fn is not None else None


def _crop(view: Tensor) -> Crop:
    """A function from the gradient of a view's base to that of the view."""
    base: Any = eager.base_of(view)
    strides, layout = base.stride(), (view.shape, view.stride())
    offset = view.storage_offset() - base.storage_offset()
    return lambda x: x.new_empty_strided(x.shape, strides).copy_(x).as_strided(*layout, offset)


class _Port(NamedTuple):
    """Where a gradient enters or leaves the call. A write to a view goes through its base."""

    part: Part | None  # None for the base of a returned view, where nothing should enter
    crop: Crop = Tensor.clone


class Entry:
    """Where a call's inputs lie in the autograd graph, just before the call."""

    def __init__(self, arguments: Sequence[Any], written: Collection[int]) -> None:
        self.leaves = {id(x): n for n, x in enumerate(arguments) if isinstance(x, Tensor)}
        self.edges: dict[Edge, _Port] = {}
        for n, x in enumerate(arguments):
            if edge := _edge(x):
                self.edges[edge] = _Port(Part("gradient", n))
                if n in written and (base := _edge(eager.base_of(x))):
                    self.edges.setdefault(base, _Port(Part("gradient", n), _crop(x)))
        self.nodes = {node for node, _ in self.edges}
        self.first = eager.next_sequence_number()

    def port_at(self, node: Node | None, slot: int) -> _Port | None:
        if (n := self.leaves.get(id(getattr(node, "variable", None)))) is not None:
            return _Port(Part("gradient", n))
        return None if node is None else self.edges.get((node, slot))

    def is_inside(self, node: Node | None) -> TypeGuard[Node]:
        if node is None or hasattr(node, "variable") or node in self.nodes:
            return False
        return eager.sequence_number(node) >= self.first


def _find_roots(entry: Entry, results: Results) -> dict[Edge, _Port]:
    """The edges at which gradients enter: those of the outputs, and of the written inputs."""
    inputs = {part: x for part, x in results.items() if part.kind == "input" and is_plain(x)}
    storages = Counter(x.untyped_storage() for x in inputs.values())
    roots: dict[Edge, _Port] = {}
    for part, x in inputs.items():
        base = eager.base_of(x)
        if (edge := _edge(x if base is None else base)) and entry.is_inside(edge[0]):
            if storages[x.untyped_storage()] > 1:
                raise UntraceableError("it writes to one of two inputs that share memory")
            roots[edge] = _Port(part) if base is None else _Port(part, _crop(x))
    written = {node for node, _ in roots}

    def is_view_of_input(x: Tensor) -> bool:
        """An autograd.Function may return such a view too, with a gradient of its own."""
        node = x.grad_fn
        while entry.is_inside(node) and node not in written:
            if isinstance(node, BackwardCFunction):
                return False
            node = node.next_functions[0][0]
        return True

    bases = []
    for part, x in results.items():
        if part.kind != "output" or not (edge := _edge(x)) or not entry.is_inside(edge[0]):
            continue
        if not (is_plain(x) and x.untyped_storage() in storages and is_view_of_input(x)):
            roots.setdefault(edge, _Port(part))
            bases.append(_edge(eager.base_of(x)))
    return {x: _Port(None) for x in bases if x and entry.is_inside(x[0])} | roots


def listen(entry: Entry, results: Results, listener: Listener) -> None:
    """Tell `listener` of each backward pass that reaches these results."""
    roots = _find_roots(entry, results)
    nodes = list(dict.fromkeys(node for node, _ in roots))
    numbers = {node: n for n, node in enumerate(nodes)}
    for node in nodes:  # it grows as it is read
        for following, _ in node.next_functions:
            if entry.is_inside(following) and following not in numbers:
                numbers[following] = len(nodes)
                nodes.append(following)

    def target(node: Any, slot: int) -> Target:
        return (numbers[node], slot) if (node, slot) in roots else entry.port_at(node, slot)

    tap = _Tap({(numbers[node], slot): port for (node, slot), port in roots.items()}, listener)
    for node, number in numbers.items():
        tap.follow(node, number, [target(*edge) for edge in node.next_functions])


Target = Slot | _Port | None  # where an edge leads: to a result, to an input, or to neither


@dataclass
class _Pass:
    """What has flowed so far in one backward pass."""

    id: int
    pending: int  # nodes
    entered: dict[Slot, Tensor] = field(default_factory=dict)  # from outside the call and within
    from_within: dict[Slot, Tensor] = field(default_factory=dict)
    gradients: dict[Any, Tensor] = field(default_factory=dict)  # by part
    arrived: Counter[Part | None] = field(default_factory=Counter)


class _Tap:
    def __init__(self, roots: dict[Slot, _Port], listener: Listener) -> None:
        self.roots = roots
        self.listener: Listener | None = listener
        self.nodes = 0
        self.edges = Counter[Part | None]()  # how many lead to each input
        self.current: _Pass | None = None
        self.is_last = False

    def follow(self, node: Node, number: int, targets: list[Target]) -> None:
        self.nodes += 1
        self.edges.update(x.part for x in targets if isinstance(x, _Port))
        node.register_prehook(partial(self._guarded, self._enter, number))
        node.register_hook(partial(self._guarded, self._leave, targets))

    @partial(skipped, recursive=True)  # a compiled training step may call `backward`
    def _guarded(self, step: Callable[..., None], *arguments: Any) -> None:
        if (listener := self.listener) is None:
            return
        # After a pass with create_graph, the next one enters through saved tensors too.
        self.is_last = torch.is_grad_enabled() or not eager.backward_keeps_graph()
        try:
            with unobserved(), torch.no_grad():
                step(listener, *arguments)
        except Exception as error:
            self.listener = None
            listener.failed(error)

    def _enter(self, listener: Listener, number: int, gradients: Sequence[Tensor | None]) -> None:
        if self.current is None or self.current.id != eager.backward_id():
            self.current = _Pass(eager.backward_id(), self.nodes)
            eager.after_backward(partial(self._guarded, self._finish))  # if some nodes never run
        aside.code = listener.code
        for slot, x in enumerate(gradients):
            if x is not None and (number, slot) in self.roots:
                self.current.entered[number, slot] = x.clone()

    def _leave(
        self, listener: Listener, targets: list[Target], gradients: Sequence[Any], _: object
    ) -> None:
        aside.code = None
        if (current := self.current) is None:
            return
        for target, x in zip(targets, gradients, strict=True):
            if x is not None and isinstance(target, _Port):
                _accumulate(current.gradients, target.part, target.crop(x))
                current.arrived[target.part] += 1
            elif x is not None and target is not None:
                _accumulate(current.from_within, target, x.clone())
        current.pending -= 1
        if not current.pending:
            self._finish(listener)

    def _finish(self, listener: Listener) -> None:
        current, self.current = self.current, None
        if current is None:
            return
        if self.is_last:
            self.listener = None  # it holds copies of the inputs, and a loss may be kept for long
        cotangents = {}
        for slot, x in current.entered.items():
            outer = x - current.from_within[slot] if slot in current.from_within else x
            if (port := self.roots[slot]).part is not None:
                cotangents[port.part] = port.crop(outer)
            elif outer.nan_to_num(0, 0, 0).any():
                raise UntraceableError("a view that it returned was then written to")
        is_whole = eager.backward_is_whole()
        gradients = {
            part: x
            for part, x in current.gradients.items()
            if is_whole or current.arrived[part] == self.edges[part]
        }
        listener.heard(cotangents, gradients, is_whole)


def _accumulate(sums: dict[Any, Tensor], key: object, x: Tensor) -> None:
    sums[key] = sums[key] + x if key in sums else x
