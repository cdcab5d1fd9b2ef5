"""mismatch: a compiled graph's results, and its writes to its inputs, against eager's.

Compiled code rounds differently, and how far that carries depends on the graph and the data. So a
difference is a fault only if eager runs with a rounding's worth of noise don't differ as much.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from safeops._compat.graphs import Graph, Line, copy_module, stack_of
from safeops._compat.loops import tree_flatten
from safeops.diagnostics.places import locate, plain_name
from safeops.diagnostics.precision import rounding
from safeops.diagnostics.replay import Replay, copy_inputs, is_custom_op, unwritten
from safeops.diagnostics.report import Recorder, make_finding

FLOAT_TRIES = 4  # each with one rounding's noise
DISCRETE_NOISES = (1, 2, 4, *[8] * 13)  # an argmax flips only by chance, so it gets more tries
MARGIN = 4


def _values(result: Any) -> Tensor:
    x = torch.as_tensor(result).detach()
    x = x.to_dense() if x.is_sparse else x
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _differences(result: Any, expected: Any) -> Tensor:
    """For each entry. It is infinite where only one of the two is a number."""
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
    """Checks one graph's calls, until one fails."""

    def __init__(self, recorder: Recorder, graph: Graph) -> None:
        self.recorder, self.graph, self.module = recorder, graph, copy_module(graph.module)
        self.outputs = tree_flatten(self.module.graph.output_node().args[0])[0]
        self.calls, self.done = 0, False

    def call(self, compiled: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        self.calls += 1
        if self.done or (self.graph.on_cuda and torch.cuda.is_current_stream_capturing()):
            return compiled(*arguments)
        try:
            before = copy_inputs(arguments)
            # Weights are seldom written, so one copy of them serves every eager run.
            weights = [isinstance(x, nn.Parameter) for x in arguments]
            weights = [a and not x.mutated for a, x in zip(weights, self.graph.inputs, strict=True)]
            eager = Replay(self.module)
            expected = self._replay(eager, before, weights)
        except Exception as error:
            results = compiled(*arguments)  # if the fault is the program's, this raises it too
            self._give_up(error)
            return results
        if eager.wrong_fake is not None:  # first, as inductor may raise at it
            node, real, fake = eager.wrong_fake
            what = f"`{node.target}` returns {_outline(real)}, but its fake gives {_outline(fake)}."
            self._add(
                what, stack_of(node), "Correct the fake: the graph is compiled for its result."
            )
            return compiled(*arguments)
        results = compiled(*arguments)
        try:
            self._check([*results, *arguments], expected, eager, before, weights)
        except Exception as error:
            self._give_up(error)
        return results

    def _give_up(self, error: Exception) -> None:
        name = self.graph.code.co_name
        reason = f"a call of `{name}` couldn't be compared ({type(error).__name__}: {error})."
        self.recorder.miss("mismatch", reason)

    @staticmethod
    def _replay(replay: Replay, before: list[Any], weights: list[bool]) -> list[Any]:
        """The outputs, and then the inputs as it leaves them."""
        copies = copy_inputs(
            [None if shared else x for x, shared in zip(before, weights, strict=True)]
        )
        inputs = [
            x if shared else copy for x, copy, shared in zip(before, copies, weights, strict=True)
        ]
        outputs = replay(inputs, [x for x, shared in zip(before, weights, strict=True) if shared])
        return [x.detach() if isinstance(x, Tensor) else x for x in (*outputs, *inputs)]

    def _check(
        self,
        results: list[Any],
        expected: list[Any],
        eager: Replay,
        before: list[Any],
        weights: list[bool],
    ) -> None:
        nodes = [*self.outputs, *[None] * len(before)]
        distances = {}
        for n, (result, wanted, node) in enumerate(zip(results, expected, nodes, strict=True)):
            if isinstance(wanted, (Tensor, int, float)) and not eager.is_random(wanted, node):
                if _outline(result) != _outline(wanted):
                    return self._report(n, result, wanted)
                if distance := _distance(result, wanted):
                    distances[n] = distance
        for turn, noise in enumerate(DISCRETE_NOISES):
            for n in distances:
                if _values(expected[n]).is_floating_point() and turn == FLOAT_TRIES:
                    return self._report(n, results[n], expected[n])
            if not distances:
                return None
            floats = any(_values(expected[n]).is_floating_point() for n in distances)
            replay = Replay(self.module, 1 if floats else noise, seed=turn << 32)
            noisy = self._replay(replay, before, weights)
            distances = {
                n: distance
                for n, distance in distances.items()
                if _outline(noisy[n]) == _outline(expected[n])
                and distance > MARGIN * _distance(noisy[n], expected[n])
            }
        for n in list(distances)[:1]:
            self._report(n, results[n], expected[n])
        return None

    def _report(self, n: int, result: Any, expected: Any) -> None:
        node = self.outputs[n] if n < len(self.outputs) else None
        if isinstance(node, fx.Node):
            subject, stack = "The result of this line", stack_of(node)
        else:
            written = self.graph.inputs[n - len(self.outputs)]
            subject, stack = f"After the call, `{plain_name(written.source)}`", written.stack
        what = f"{subject} {_describe(result, expected)}, in call {self.calls} of its graph."
        self._add(what, stack, self._cure())

    def _add(self, what: str, stack: list[Line], cure: str) -> None:
        self.done, where = True, locate(stack)
        self.recorder.add(tuple(where), make_finding("mismatch", what, where, cure))

    def _cure(self) -> str:
        cures = []
        if floats := self.graph.floats:
            cures.append(
                f"torch can compile a stale value of the float `{plain_name(floats[0])}` into the "
                "graph: keep it in a safeops.nn.Scalar."
            )
        if ops := sorted(filter(None, set(map(_custom_name, self.module.graph.nodes)))):
            cures.append(
                f"Check {', '.join(ops[:4])}. A kernel belongs in a custom op, which must list "
                "what it writes in mutates_args, and whose fake must give the real shapes, "
                "strides and dtypes. torch.library.opcheck tests that."
            )
        bisect = "Try backend='aot_eager'. If that is right, report it to torch as inductor's."
        return " ".join(cures) or bisect


def _custom_name(node: fx.Node) -> str | None:
    """For an operation whose code isn't torch's."""
    name = str(node.target)
    if "triton_kernel" in name or "autograd_function" in name:
        return "its Triton kernels" if "triton" in name else "its autograd.Function"
    return f"`{name}`" if is_custom_op(node) else None
