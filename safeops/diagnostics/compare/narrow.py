"""Finds the stage that brings a mismatch in, and the first operation that differs.

Both are found by compiling again, on copies. The stage is the first that goes wrong of AOTAutograd
alone and the whole back end. In the forward pass, the operation ends the shortest beginning of the
graph that goes wrong. The backward pass runs the other way, so there it starts the shortest ending.

torch's bisector turns off passes for the whole process, and its minifier needs a graph that has
lost the user's lines. Neither can run inside a program whose results must stay the same.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from torch import fx

from safeops._compat.backends import Backend
from safeops.diagnostics.compare.cut import cut, cuttable, without_checkpoints
from safeops.diagnostics.compare.replay import Call
from safeops.diagnostics.nodes import fakes

SECONDS = 300  # no compilation starts later than this after the search did


@dataclass
class Culprit:
    backend: Backend  # the first that goes wrong
    dynamic: bool  # it does so only with symbolic sizes
    call: Call  # the smallest piece of the graph that shows it
    first: fx.Node | None  # the first that differs, unless the search couldn't finish


def narrow(call: Call, backend: Backend) -> Culprit | None:
    """None if the mismatch doesn't show when the graph is compiled afresh."""
    deadline = time.monotonic() + SECONDS
    backends = [backend.without_inductor()] * (backend.name == "inductor") + [backend]
    for dynamic in (False, True) if _is_symbolic(call.module) else (False,):
        for stage in backends:
            if (search := _Search(call, stage, dynamic, deadline)).differs(cuttable(call.module)):
                return search.shrink()
    return None


def _is_symbolic(module: fx.GraphModule) -> bool:
    """Whether it takes a size, or a Python float, which dynamo passes as a tensor."""
    inputs = module.graph.find_nodes(op="placeholder")
    return any(not fakes(x) or any(y.target == "item" for y in x.users) for x in inputs)


class _Search:
    def __init__(self, call: Call, backend: Backend, dynamic: bool, deadline: float) -> None:
        self.call, self.backend, self.dynamic, self.deadline = call, backend, dynamic, deadline
        self.smallest = call  # the last piece that differed

    def differs(self, nodes: list[fx.Node]) -> bool:
        """For no nodes, it tries the whole graph."""
        try:
            piece = cut(self.call, nodes, dynamic=self.dynamic) if nodes else self.call
            if piece.check(piece.compile(self.backend, dynamic=self.dynamic)) is None:
                return False
        except Exception:  # not every piece can stand alone, or be compiled
            return False
        self.smallest = piece
        return True

    def shrink(self) -> Culprit:
        culprit = self._shrink(cuttable(self.call.module))
        # A checkpoint is one node for a whole layer. Look inside, unless it is itself the cause.
        module = without_checkpoints(self.smallest.module)
        if module is not None and not self._is_late():
            self.call = replace(self.smallest, module=module)
            if self.differs(nodes := cuttable(module)):
                return self._shrink(nodes)
        return culprit

    def _shrink(self, nodes: list[fx.Node]) -> Culprit:
        def from_the_start(nodes: list[fx.Node]) -> list[fx.Node]:
            return nodes[: self._fewest(len(nodes), lambda n: self.differs(nodes[:n]))]

        def from_the_end(nodes: list[fx.Node]) -> list[fx.Node]:
            return nodes[-self._fewest(len(nodes), lambda n: self.differs(nodes[-n:])) :]

        backward = self.call.cotangents is not None and not self.dynamic
        nodes = from_the_end(nodes) if backward else from_the_start(nodes)
        first = nodes[0 if backward else -1] if nodes and not self._is_late() else None
        if not self.dynamic:
            (from_the_start if backward else from_the_end)(nodes)  # for the smallest piece
        return Culprit(self.backend, self.dynamic, self.smallest, first)

    def _fewest(self, most: int, differs: Callable[[int], bool]) -> int:
        """`most` is known to differ. Small pieces come first, since they compile fastest."""
        right = 0
        while most - right > 1 and not self._is_late():
            count = min(2 * right + 1, (right + most) // 2)
            right, most = (right, count) if differs(count) else (count, most)
        return most

    def _is_late(self) -> bool:
        return time.monotonic() > self.deadline
