"""Compares each call of a graph with eager mode: its outputs, its writes and its gradients.

Inductor draws other random numbers than eager mode. So whatever depends on them is checked in a
twin: the same graph, compiled a second time to use eager mode's random operators.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from safeops._compat.backends import Compiled, copy_module
from safeops._compat.eager import backward_is_traced, outside_function_modes, unobserved
from safeops._compat.graphs import Graph, Line, stack_of
from safeops.diagnostics.compare import explain, gradients
from safeops.diagnostics.compare.aside import aside
from safeops.diagnostics.compare.difference import Difference, outline
from safeops.diagnostics.compare.journal import Journal, is_alone
from safeops.diagnostics.compare.narrow import narrow
from safeops.diagnostics.compare.replay import (
    Call,
    OtherDrawsError,
    Part,
    Replay,
    Results,
    results_of,
    zeros_for,
)
from safeops.diagnostics.compare.repro import Repros
from safeops.diagnostics.compare.snapshot import Snapshot, Weights, gpus_of
from safeops.diagnostics.nodes import communicates, fakes, operations, outputs_of
from safeops.diagnostics.report import Recorder
from safeops.diagnostics.source import callers, is_users, locate


@dataclass
class Context:
    """What the comparisons of one watch share."""

    recorder: Recorder
    repros: Repros | None
    weights: Weights = field(default_factory=Weights)
    is_open: bool = True

    def close(self) -> None:
        """A backward pass that runs after the watch has ended isn't checked."""
        self.is_open = False


class Comparison:
    """Checks one graph's calls against eager, until one fails."""

    def __init__(self, context: Context, graph: Graph) -> None:
        self.context, self.module = context, copy_module(graph.module)
        self.held = _lift(self.module, graph.held)
        self.graph = replace(graph, inputs=[*graph.inputs, *graph.held.values()])
        self.gpus = gpus_of([x for node in self.module.graph.nodes for x in fakes(node)])
        self.written = [n for n, x in enumerate(self.graph.inputs) if x.mutated]
        self.lockstep = communicates(self.module)
        self.calls_modules = any(x.op == "call_module" for x in operations(self.module))
        # A function under allow_in_graph is one node, so a replay runs its Python.
        self.functions = [x.target for x in operations(self.module) if is_users(x.target)]
        self.code: dict[Path, str] = {}  # what inductor generated for it
        self.twin: Compiled | None = None
        self.callers = callers()
        self.calls, self.done = 0, False

    def call(self, compiled: Compiled, arguments: Sequence[Any]) -> Any:
        self.calls += 1
        if self._is_over() or (self.gpus and torch.cuda.is_current_stream_capturing()):
            return compiled(*arguments)
        inputs = [*arguments, *self.held]
        try:
            with self._checking():
                if self.calls_modules:
                    raise ValueError("it calls a module whose state can't be copied")
                before = Snapshot(inputs, self.written, self.context.weights)
                call = Call(self.module, before, self.gpus, lockstep=self.lockstep)
                expected = call.run(eager := Replay(self.module, self.gpus))
                expected = {part: _without_history(x) for part, x in expected.items()}
                call = replace(call, is_random=bool(eager.random_nodes))
                entry = gradients.Entry(inputs, self.written)
        except Exception as error:
            outputs = compiled(*arguments)  # if the fault is the program's, this raises it too
            self._give_up(error)
            return outputs
        if eager.wrong_fake is not None:  # reported first, since inductor's code may raise on it
            self._report_fake(*eager.wrong_fake)
            return compiled(*arguments)
        outputs = compiled(*arguments)
        try:
            with self._checking():
                found = results_of(outputs, inputs)
                self._check_forward(call, found, expected, eager)
                if before.is_leaf and not self._is_over() and not backward_is_traced():
                    heard = partial(self._check_backward, call, self.calls)
                    listener = gradients.Listener(heard, self._give_up, self.code)
                    gradients.listen(entry, found, listener)
        except Exception as error:
            self._give_up(error)
        return outputs

    def undoing_python(self) -> AbstractContextManager[object]:
        """Undoes the side effects that the user's functions in the graph have within it."""
        if not (self.functions and is_alone()):
            return nullcontext()
        journal = Journal()
        for function in self.functions:
            journal.follow("", function)
        return journal

    def _is_over(self) -> bool:
        return not self.context.is_open or (self.done and not self.lockstep)

    @contextmanager
    def _checking(self) -> Iterator[None]:
        with aside.active(), unobserved(), outside_function_modes(), self.undoing_python():
            yield

    def _check_forward(self, call: Call, found: Results, expected: Results, eager: Replay) -> None:
        nodes = results_of(outputs_of(self.module), ())
        random = [part for part, x in expected.items() if eager.is_random(x, nodes.get(part))]
        difference = call.compare(found, expected, ignored=random)
        if call.is_random and (difference is None or self.lockstep):
            difference = self._check_twin(call) or difference
        if difference is not None:
            self._report(call, difference, self.calls)

    def _check_backward(
        self, call: Call, number: int, cotangents: dict[Part, Tensor], found: Results, whole: bool
    ) -> None:
        if self._is_over():
            return
        call = call.with_cotangents(cotangents)
        with self._checking():
            if call.is_random:
                difference = self._check_twin(call)
            else:
                expected = call.run(Replay(self.module, self.gpus))
                unknown = [] if whole else [part for part in expected if part not in found]
                found = {part: zeros_for(x) for part, x in expected.items()} | found
                difference = call.compare(found, expected, ignored=unknown)
            if difference is not None:
                if not call.is_random and self.context.weights.changed(call.snapshot):
                    raise gradients.UntraceableError("a weight changed between the two passes")
                self._report(call, difference, number)

    def _check_twin(self, call: Call) -> Difference[Part] | None:
        if self.twin is None:
            self.twin = call.compile(self.graph.backend, dynamic=True)
        return call.check(self.twin)

    def _give_up(self, error: Exception) -> None:
        name = self.graph.code.co_name
        if isinstance(error, OtherDrawsError):
            reason = f"`{name}` draws its random numbers in another way compiled ({error})."
        elif isinstance(error, gradients.UntraceableError):
            reason = f"the gradients of `{name}` couldn't be compared, since {error}."
        else:
            reason = f"a call of `{name}` couldn't be compared ({type(error).__name__}: {error})."
        self.context.recorder.mark_unchecked("mismatch", reason)

    def _report_fake(self, node: fx.Node, real: Tensor, fake: Tensor) -> None:
        self.done = True
        what = f"`{node.target}` returns {outline(real)}, but its fake gives {outline(fake)}."
        fix = "Correct the fake: the graph is compiled for its result."
        details = {
            "operation": explain.operation_of(node),
            "direction": "forward",
            "stage": "tracing",
        }
        self.context.recorder.add("mismatch", what, locate(stack_of(node)), fix, details=details)

    def _report(self, call: Call, difference: Difference[Part], number: int) -> None:
        """The finding stands at once, in case the search for its origin is cut short."""
        if self.done:
            return
        self.done = True
        graph, recorder, key = self.graph, self.context.recorder, (self.graph.code, difference.key)
        direction = "forward" if call.cotangents is None else "backward"
        what = f"{explain.describe(graph, self.module, difference)}, in call {number} of its graph."
        where = self._locate(explain.subject(graph, self.module, difference.key)[1])
        details: dict[str, str | None] = {"direction": direction}
        recorder.add("mismatch", what, where, None, key, details)
        if self.lockstep:  # the other processes wouldn't join the search
            return
        culprit = narrow(call, graph.backend)
        if culprit is not None:
            details["stage"] = explain.stage_of(culprit)
            if culprit.first is not None:
                details["operation"] = explain.operation_of(culprit.first)
                where = self._locate(stack_of(culprit.first)) or where
        details["kernel"] = explain.find_kernel(self.code, culprit, direction)
        what += " " + explain.origin(culprit, direction, graph)
        fix = explain.advise(graph, call, culprit, difference.other is not None)
        recorder.add("mismatch", what, where, fix, key, details)
        if self.context.repros is not None:
            try:
                details["repro"] = str(self.context.repros.write(culprit, direction))
            except Exception as error:
                what += f" No script was written: {error}."
            recorder.add("mismatch", what, where, fix, key, details)

    def _locate(self, stack: list[Line]) -> list[Line]:
        """A backward pass may run on a thread that has none of the user's frames."""
        return locate([*self.callers, *stack])


def _lift(module: fx.GraphModule, held: Collection[str]) -> list[Tensor]:
    """Make inputs of the tensors that a module holds, so that a replay can be given copies."""
    graph, tensors = module.graph, [attrgetter(name)(module) for name in held]
    first = next(x for x in graph.nodes if x.op != "placeholder")
    inputs = {}
    for n, name in enumerate(held):
        with graph.inserting_before(first):
            inputs[name] = graph.placeholder(f"held_{n}")
    for node in graph.find_nodes(op="get_attr"):
        if node.target in inputs:
            inputs[node.target].meta.update(node.meta)
            node.replace_all_uses_with(inputs[node.target])
            graph.erase_node(node)
    module.recompile()
    return tensors


def _without_history(x: Any) -> Any:
    """Lets go of the activations that autograd saved."""
    return x.detach().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
