"""Listens to the backward pass of one compiled call: what goes into it, and what comes out.

The call's part of the autograd graph is mostly one node. Views of its results, and the pieces that
DistributedDataParallel cuts a graph into, make it several. So each of its nodes gets hooks, which
change nothing. They hold no node, since that would keep the graph alive.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from safeops._compat import eager, skipped
from safeops._compat.eager import unobserved
from safeops.diagnostics.compare.aside import aside
from safeops.diagnostics.compare.replay import Part, Results
from safeops.diagnostics.tensors import is_plain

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


class Entry:
    """Where a call's inputs lie in the autograd graph, just before the call."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.edges = {edge: n for n, x in enumerate(arguments) if (edge := _edge(x))}
        self.leaves = {id(x): n for n, x in enumerate(arguments) if isinstance(x, Tensor)}
        self.first = eager.next_sequence_number()

    def input_at(self, node: Node, slot: int) -> int | None:
        leaf = getattr(node, "variable", None)
        return self.edges.get((node, slot)) if leaf is None else self.leaves.get(id(leaf))

    def is_inside(self, node: Node | None) -> bool:
        is_operation = node is not None and not hasattr(node, "variable")
        is_new = is_operation and eager.sequence_number(node) >= self.first  # type: ignore[arg-type]
        return is_new and not any(node is known for known, _ in self.edges)


def listen(entry: Entry, results: Results, listener: Listener) -> None:
    """Tell `listener` of each backward pass that reaches these results."""
    inputs = {part: x for part, x in results.items() if part.kind == "input" and is_plain(x)}
    written = {part: x for part, x in inputs.items() if x.grad_fn and entry.is_inside(x.grad_fn)}
    storages = Counter(x.untyped_storage() for x in inputs.values())
    if any(
        storages[x.untyped_storage()] > 1 or eager.base_of(x) is not None for x in written.values()
    ):
        raise UntraceableError("it writes to a view that requires gradients")
    unchanged = storages.keys() - {x.untyped_storage() for x in written.values()}
    roots: dict[Edge, Part | None] = {}
    for part, x in results.items():
        edge = _edge(x)
        is_input = is_plain(x) and x.untyped_storage() in unchanged  # or a mere view of one
        if edge and entry.is_inside(edge[0]) and not is_input:
            roots[edge] = roots.get(edge) or part
            # After a write to a view, its gradient goes straight to the base.
            if (base := _edge(eager.base_of(x))) and entry.is_inside(base[0]):
                roots.setdefault(base, None)
    nodes = list(dict.fromkeys(node for node, _ in roots))
    numbers = {node: n for n, node in enumerate(nodes)}
    for node in nodes:  # it grows as it is read
        for following, _ in node.next_functions:
            if following not in numbers and entry.is_inside(following):
                numbers[following] = len(nodes)  # type: ignore[index]
                nodes.append(following)  # type: ignore[arg-type]
    tap = _Tap({(numbers[node], n): part for (node, n), part in roots.items()}, listener)
    for node, number in numbers.items():
        targets: list[Slot | Part | None] = []
        for following, slot in node.next_functions:
            n = None if following is None else entry.input_at(following, slot)
            inner = (numbers.get(following, -1), slot)  # type: ignore[arg-type]
            targets.append(
                Part("gradient", n) if n is not None else inner if inner in tap.roots else None
            )
        tap.follow(node, number, targets)


class _Tap:
    def __init__(self, roots: dict[Slot, Part | None], listener: Listener) -> None:
        self.roots = roots
        self.listener: Listener | None = listener
        self.nodes, self.edges = 0, Counter[Slot | Part]()  # how many lead to each target
        self.backward: int | None = None
        self.pending, self.arrived = 0, Counter[Slot | Part]()
        self.entered: dict[Slot, Tensor] = {}  # from outside the call, and from within
        self.sums: dict[Slot | Part, Tensor] = {}

    def follow(self, node: Node, number: int, targets: list[Slot | Part | None]) -> None:
        self.nodes += 1
        self.edges.update(filter(None, targets))
        node.register_prehook(partial(self._guarded, self._enter, number))
        node.register_hook(partial(self._guarded, self._leave, targets))

    @partial(skipped, recursive=True)  # a compiled training step may call `backward`
    def _guarded(self, step: Callable[..., None], *arguments: Any) -> None:
        if (listener := self.listener) is not None:
            try:
                with unobserved(), torch.no_grad():
                    step(*arguments)
            except Exception as error:
                self.listener = None
                listener.failed(error)

    def _enter(self, number: int, gradients: Sequence[Tensor | None]) -> None:
        if self.backward != eager.backward_id():
            self.backward, self.pending = eager.backward_id(), self.nodes
            self.entered, self.sums, self.arrived = {}, {}, Counter()
            eager.after_backward(partial(self._guarded, self._finish))  # if some nodes never run
        aside.code = self.listener and self.listener.code
        for slot, x in enumerate(gradients):
            if x is not None and (number, slot) in self.roots:
                self.entered[number, slot] = x.clone()

    def _leave(self, targets: list[Any], gradients: Sequence[Tensor | None], _: object) -> None:
        aside.code = None
        for target, x in zip(targets, gradients, strict=True):
            if target is not None and x is not None:
                self.sums[target] = self.sums[target] + x if target in self.sums else x.clone()
                self.arrived[target] += 1
        self.pending -= 1
        if not self.pending:
            self._finish()

    def _finish(self) -> None:
        listener, entered, sums, self.entered, self.sums = (
            self.listener,
            self.entered,
            self.sums,
            {},
            {},
        )
        if listener is None or not entered:
            return
        if not eager.backward_keeps_graph():
            self.listener = None  # it holds copies of the inputs, and a loss may be kept for long
        cotangents = {}
        for slot, x in entered.items():
            outer = x - sums[slot] if slot in sums else x
            if (part := self.roots[slot]) is not None:
                cotangents[part] = outer
            elif outer.nan_to_num(0, 0, 0).any():
                raise UntraceableError("a view that it returned was then written to")
        is_whole = eager.backward_is_whole()
        gradients = {
            part: x
            for part, x in sums.items()
            if isinstance(part, Part) and (is_whole or self.arrived[part] == self.edges[part])
        }
        listener.heard(cotangents, gradients, is_whole)
