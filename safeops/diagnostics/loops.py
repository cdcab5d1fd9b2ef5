"""unrolled_loop: counts operations as dynamo traces them, by source line and by loop."""

from collections import Counter
from dataclasses import dataclass

from safeops._compat.graphs import Line
from safeops.diagnostics.places import LIBRARY, SAFEOPS, TORCH, innermost, locate, owner_of
from safeops.diagnostics.report import Recorder, UnrolledLoopError, counted, make_finding

LEAST_ROUNDS = 32  # a shorter loop isn't worth a scan
CURE = (
    "Write the loop's body as a step for safeops.scan or safeops.while_loop, which compile it "
    "once. For a state machine over tokens, use safeops.TokenFSM."
)


def _is_device_mode(file: str) -> bool:
    """Under torch.set_default_device, every operation passes through one line of this file."""
    return file.endswith("_device.py") and owner_of(file) == TORCH


@dataclass
class _Loop:
    """One run of a loop, and the attempt's counts when it last went round."""

    operations: int
    inputs: int
    rounds: int = 1


class LoopCounter:
    """Follows one attempt to trace a function.

    A round that reads a tensor which the graph hadn't yet is another layer, or another parameter
    of an optimizer. Only the other rounds repeat themselves, and count.
    """

    def __init__(self, recorder: Recorder, max_nodes: int) -> None:
        self.recorder, self.max_nodes = recorder, max_nodes
        self.operations = self.inputs = 0
        self.by_line: Counter[tuple[Line | None, Line]] = Counter()
        self.by_loop: Counter[tuple[Line, ...]] = Counter()
        self.open_loop: list[Line] = []  # the stack of the last one that repeated itself
        self.stopped: str | None = None  # why

    def input(self) -> None:
        self.inputs += 1

    def operation(self, stack: list[Line]) -> None:
        self.operations += 1
        # One call into torch, of a whole encoder or optimizer, is many lines.
        last = next(line for line in reversed(stack) if not _is_device_mode(line[0]))
        self.by_line[key := (innermost(stack, LIBRARY), last)] += 1
        if self.by_line[key] > self.max_nodes and self.stopped is None:
            within = self.open_loop and stack[: len(self.open_loop) - 1] == self.open_loop[:-1]
            stack = self.open_loop if within else stack
            count = max(self.by_line[key], self.by_loop[tuple(locate(stack))])
            self._report(stack, f"{'A loop' if within else 'One line'} unrolled", count, stop=True)

    def jumped_back(self, state: dict[int, _Loop], target: int, stack: list[Line]) -> None:
        for inner in [start for start in state if start > target]:
            del state[inner]
        if (loop := state.get(target)) is None:
            state[target] = _Loop(self.operations, self.inputs)
            return
        added, repeats = self.operations - loop.operations, self.inputs == loop.inputs
        loop.operations, loop.inputs = self.operations, self.inputs
        if not added or not repeats or owner_of(stack[-1][0]) == SAFEOPS:
            return
        loop.rounds += 1
        if loop.rounds == 2:
            added *= 2  # for the first round, which began before it was known to be one
        self.open_loop, key = stack, tuple(locate(stack))
        self.by_loop[key] += added
        count = self.by_loop[key]
        if loop.rounds >= LEAST_ROUNDS and count > self.max_nodes // 4:
            what = f"A loop of {counted(loop.rounds, 'round')} unrolled"
            self._report(stack, what, count, stop=count > self.max_nodes)

    def check(self) -> None:
        if self.stopped is not None:
            raise UnrolledLoopError(self.stopped) from None

    def _report(self, stack: list[Line], what: str, count: int, *, stop: bool) -> None:
        what, cure, where = f"{what} into {counted(count, 'operation')}", CURE, locate(stack)
        if stop:
            what += f" so far. That is past max_nodes={self.max_nodes}, so tracing was stopped."
            cure += " If a graph of this size is meant, raise max_nodes."
        else:
            what += ". Compile time grows with its length."
        finding = make_finding("unrolled_loop", what, where, cure)
        self.recorder.add(tuple(where), finding)
        if stop:
            self.stopped = finding.message
