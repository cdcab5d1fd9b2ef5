"""graph_break, unrolled_loop and unfused_scan: the faults that show while dynamo traces a function.

A graph break ends the graph at code that dynamo can't trace. An unrolled loop is found by counting
operations as they are traced, by source line and by loop.
"""

import re
from collections import Counter
from dataclasses import dataclass

from safeops._compat.graphs import Line
from safeops._compat.hooks import GraphBreak
from safeops._compat.steps import Unfused
from safeops.diagnostics.report import Recorder, UnrolledLoopError, counted
from safeops.diagnostics.source import Owner, innermost, locate, owner_of

# torch breaks the graph at these on purpose, in every training step that is compiled whole.
_TRAINING = re.compile(
    r"Tensor\.backward\(\)|`(Optimizer|DistributedDataParallel)\.\w+`|optim[/\\]lr_scheduler\.py`"
)
_TRAINING_FILES = re.compile(r"torch[/\\](optim|nn[/\\]parallel)[/\\]")
_REASON = re.compile(r"^(.+)\n  Explanation: (.+)", re.MULTILINE)
_HINT = re.compile(r"^  Hint: (.+)", re.MULTILINE)
_BREAK_FIXES = {
    "Data-dependent branching": "Compute both sides and pick with torch.where, or use torch.cond. "
    "For a loop that a tensor ends, use safeops.while_loop.",
    r"Tensor\.item|Tensor\.tolist": "Keep the value in a tensor, or read it after the call.",
    "`print`": "Print outside the compiled call.",
}

_MIN_ROUNDS = 32  # a shorter loop isn't worth a scan
_LOOP_FIX = (
    "Write the loop's body as a step for safeops.scan or safeops.while_loop, which compile it "
    "once. For a state machine over tokens, use safeops.TokenFSM."
)


def report_graph_break(recorder: Recorder, graph_break: GraphBreak) -> None:
    reason, stack = graph_break
    file, _ = stack[-1] if stack else ("", 0)
    if _TRAINING.search(reason) or (_TRAINING_FILES.search(file) and owner_of(file) == Owner.TORCH):
        return
    where = locate(stack)
    # Dynamo meets a break once in each function that leads to it.
    if recorder.has("graph_break", where):
        return
    parts, hint = _REASON.search(reason), _HINT.search(reason)
    what = f"{parts[1].rstrip('.')}. {parts[2]}" if parts else reason.strip().partition("\n")[0]
    fixes = [fix for pattern, fix in _BREAK_FIXES.items() if re.search(pattern, what)]
    fixes += [hint[1] if hint else "Move this line out of the compiled call."]
    if "Skipping the function" in reason or "graph break in loop" in reason:
        what += " The whole function around it runs uncompiled."
    what = f"The graph ends here: {what}"
    if not recorder.add_to_library("graph_break", what, where):
        recorder.add("graph_break", what, where, fixes[0])


def report_unfused_scan(recorder: Recorder, unfused: Unfused) -> None:
    what = f"This scan runs a step at a time, and not as one kernel: {unfused.reason}."
    fix = "Move that out of the step, or pass backend='torch' to accept the loop."
    recorder.add("unfused_scan", what, [unfused.line] if unfused.line else [], fix, key=unfused)


def _is_device_mode(file: str) -> bool:
    """Under torch.set_default_device, every operation passes through one line of this file."""
    return file.endswith("_device.py") and owner_of(file) == Owner.TORCH


@dataclass
class _Loop:
    """One run of a loop, with the counts of operations and inputs at the end of its last round."""

    operations: int
    inputs: int
    rounds: int = 1


class LoopCounter:
    """Follows one attempt to trace a function.

    A round that adds an input to the graph works on something new, such as another layer or another
    parameter of an optimizer. Only the rounds that add none repeat themselves, so only they count.
    """

    def __init__(self, recorder: Recorder, max_nodes: int) -> None:
        self.recorder, self.max_nodes = recorder, max_nodes
        self.operations = self.inputs = 0
        self.by_line: Counter[tuple[Line | None, Line]] = Counter()
        self.by_loop: Counter[tuple[Line, ...]] = Counter()
        self.open_loop: list[Line] = []  # the stack of the last loop that repeated itself
        self.stopped: str | None = None  # the message to stop the tracing with

    def input(self) -> None:
        self.inputs += 1

    def operation(self, stack: list[Line]) -> None:
        self.operations += 1
        # One line of the user's may run a whole encoder, so torch's line is part of the key too.
        last = next((file, n) for file, n in reversed(stack) if not _is_device_mode(file))
        self.by_line[key := (innermost(stack, Owner.LIBRARY), last)] += 1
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
        file, _ = stack[-1]
        if not added or not repeats or owner_of(file) == Owner.SAFEOPS:
            return
        loop.rounds += 1
        if loop.rounds == 2:
            added *= 2  # for the first round, which began before it was known to be one
        self.open_loop, key = stack, tuple(locate(stack))
        self.by_loop[key] += added
        count = self.by_loop[key]
        if loop.rounds >= _MIN_ROUNDS and count > self.max_nodes // 4:
            what = f"A loop of {counted(loop.rounds, 'round')} unrolled"
            self._report(stack, what, count, stop=count > self.max_nodes)

    def check(self) -> None:
        if self.stopped is not None:
            raise UnrolledLoopError(self.stopped) from None

    def _report(self, stack: list[Line], what: str, count: int, *, stop: bool) -> None:
        what, fix, where = f"{what} into {counted(count, 'operation')}", _LOOP_FIX, locate(stack)
        if stop:
            what += f" so far. That is past max_nodes={self.max_nodes}, so tracing was stopped."
            fix += " If a graph of this size is meant, raise max_nodes."
        else:
            what += ". Compile time grows with its length."
        finding = self.recorder.add("unrolled_loop", what, where, fix)
        if stop:
            self.stopped = finding.message
