"""mismatch: compares a compiled graph's outputs, and its writes to its inputs, with eager's.

Compiled code rounds differently, and how far that carries depends on the graph and the data. So a
difference is a fault only if eager runs with a rounding's worth of noise don't differ as much.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from safeops._compat.graphs import Graph, Line, copy_module, stack_of
from safeops._compat.pytrees import tree_flatten
from safeops.diagnostics.replay import Replay, Snapshot, is_custom_op, rounding, unwritten
from safeops.diagnostics.report import Recorder
from safeops.diagnostics.source import locate, plain_name

# The noise of each try, in roundings. An argmax flips only by chance, so integers get many tries.
_INTEGER_NOISES = (1, 2, 4, *[8] * 13)
_FLOAT_TRIES = 4  # each with one rounding's noise
_MARGIN = 4  # a fault differs from eager by more than this many times what noise does


def _values(result: Any) -> Tensor:
    x = torch.as_tensor(result).detach()
    x = x.to_dense() if x.is_sparse else x
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _differences(result: Any, expected: Any) -> Tensor:
    """The absolute difference at each entry. It is infinite where only one side is a number."""
    a, b = _values(result), _values(expected)
    if not b.is_floating_point():
        return (a != b).float()
    same = (a == b) | (a.isnan() & b.isnan())
    if isinstance(expected, Tensor):
        same |= b == unwritten(expected.dtype.to_real())
    return (a - b).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _distance(result: Any, expected: Any) -> float:
    """The largest difference beyond a few roundings; for integers, how many entries differ."""
    b = _values(expected)
    if b.numel() == 0 or torch.equal(_values(result), b):
        return 0
    differences = _differences(result, expected)
    if not b.is_floating_point():
        return differences.sum().item()
    sizes = b.abs().nan_to_num(0, 0)
    dtype = expected.dtype.to_real() if isinstance(expected, Tensor) else torch.float32
    return max(0, (differences - 2 * rounding(dtype) * (sizes + sizes.median())).max().item())


def _outline(x: Any) -> str:
    return f"{list(x.shape)} of {x.dtype}" if isinstance(x, Tensor) else "a number"


def _describe(result: Any, expected: Any) -> str:
    if _outline(result) != _outline(expected):
        return f"is {_outline(result)} compiled, and {_outline(expected)} in eager"
    worst = _differences(result, expected).argmax()
    ours, theirs = (_values(x).flatten()[worst].item() for x in (result, expected))
    place = [int(i) for i in torch.unravel_index(worst, _values(expected).shape or (1,))]
    where = f", at {place}" * (_values(expected).numel() > 1)
    return f"is {ours:.6g} compiled, and {theirs:.6g} in eager{where}"


class Comparison:
    """Checks one graph's calls against eager, until one fails."""

    def __init__(self, recorder: Recorder, graph: Graph) -> None:
        self.recorder, self.graph, self.module = recorder, graph, copy_module(graph.module)
        self.outputs = tree_flatten(self.module.graph.output_node().args[0])[0]
        self.calls, self.done = 0, False

    def call(self, compiled: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        self.calls += 1
        if self.done or (self.graph.on_cuda and torch.cuda.is_current_stream_capturing()):
            return compiled(*arguments)
        try:
            before, eager = Snapshot(self.graph, arguments), Replay(self.module)
            expected = eager(before)
        except Exception as error:
            results = compiled(*arguments)  # if the fault is the program's, this raises it too
            self._give_up(error)
            return results
        if eager.wrong_fake is not None:  # reported first, since inductor's code may raise on it
            node, real, fake = eager.wrong_fake
            what = f"`{node.target}` returns {_outline(real)}, but its fake gives {_outline(fake)}."
            fix = "Correct the fake: the graph is compiled for its result."
            self._add(what, stack_of(node), fix)
            return compiled(*arguments)
        results = compiled(*arguments)
        try:
            found = [*results, *arguments]
            if (n := self._find_mismatch(found, expected, eager, before)) is not None:
                self._report(n, found[n], expected[n])
        except Exception as error:
            self._give_up(error)
        return results

    def _give_up(self, error: Exception) -> None:
        name = self.graph.code.co_name
        reason = f"a call of `{name}` couldn't be compared ({type(error).__name__}: {error})."
        self.recorder.mark_unchecked("mismatch", reason)

    def _find_mismatch(
        self, results: list[Any], expected: list[Any], eager: Replay, before: Snapshot
    ) -> int | None:
        nodes = [*self.outputs, *[None] * len(before.inputs)]
        distances = {}
        for n, (result, wanted, node) in enumerate(zip(results, expected, nodes, strict=True)):
            if isinstance(wanted, (Tensor, int, float)) and not eager.is_random(wanted, node):
                if _outline(result) != _outline(wanted):
                    return n
                if distance := _distance(result, wanted):
                    distances[n] = distance
        # Drop each difference that a noisy replay explains.
        for turn, noise in enumerate(_INTEGER_NOISES):
            floats = [n for n in distances if _values(expected[n]).is_floating_point()]
            if not distances or (floats and turn == _FLOAT_TRIES):
                return next(iter(floats), None)
            noisy = Replay(self.module, 1 if floats else noise, seed=turn << 32)(before)
            distances = {
                n: distance
                for n, distance in distances.items()
                if _outline(noisy[n]) == _outline(expected[n])
                and distance > _MARGIN * _distance(noisy[n], expected[n])
            }
        return next(iter(distances), None)

    def _report(self, n: int, result: Any, expected: Any) -> None:
        node = self.outputs[n] if n < len(self.outputs) else None
        if isinstance(node, fx.Node):
            subject, stack = "The result of this line", stack_of(node)
        else:
            written = self.graph.inputs[n - len(self.outputs)]
            subject, stack = f"After the call, `{plain_name(written.source)}`", written.stack
        what = f"{subject} {_describe(result, expected)}, in call {self.calls} of its graph."
        self._add(what, stack, self._fix())

    def _add(self, what: str, stack: list[Line], fix: str) -> None:
        self.done = True
        self.recorder.add("mismatch", what, locate(stack), fix)

    def _fix(self) -> str:
        fixes = []
        if floats := self.graph.floats:
            fixes.append(
                f"torch can compile a stale value of the float `{plain_name(floats[0])}` into the "
                "graph: keep it in a safeops.nn.Scalar."
            )
        if ops := sorted(filter(None, set(map(_custom_name, self.module.graph.nodes)))):
            fixes.append(
                f"Check {', '.join(ops[:4])}. A kernel belongs in a custom op, which must list "
                "what it writes in mutates_args, and whose fake must give the real shapes, "
                "strides and dtypes. torch.library.opcheck tests that."
            )
        bisect = "Try backend='aot_eager'. If that is right, report it to torch as inductor's."
        return " ".join(fixes) or bisect


def _custom_name(node: fx.Node) -> str | None:
    """What to call an operation in a message, or None if its code is torch's own."""
    name = str(node.target)
    if "triton_kernel" in name or "autograd_function" in name:
        return "its Triton kernels" if "triton" in name else "its autograd.Function"
    return f"`{name}`" if is_custom_op(node) else None
