"""Runs a graph again, in eager mode or compiled, and compares the two."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from safeops._compat.backends import Backend, Compiled
from safeops._compat.eager import is_higher_order
from safeops._compat.graphs import version
from safeops.diagnostics.compare.difference import (
    Difference,
    find_aliasing,
    find_difference,
    mark_unwritten,
)
from safeops.diagnostics.compare.modes import FixedDraws, Noise, random_state
from safeops.diagnostics.compare.snapshot import Snapshot, copy_inputs, isolated
from safeops.diagnostics.nodes import CHECKPOINT, fakes, is_custom_op, name_of
from safeops.diagnostics.source import is_users
from safeops.diagnostics.tensors import is_plain, plain_tensors


class Part(NamedTuple):
    """One result of a call: an output, an input as the call leaves it, or an input's gradient."""

    kind: Literal["output", "input", "gradient"]
    number: int


Results = dict[Part, Any]


class OtherDrawsError(Exception):
    """The two sides draw their random numbers with different operators."""


def results_of(outputs: Sequence[Any], inputs: Sequence[Any]) -> Results:
    results = {Part("output", n): x for n, x in enumerate(outputs)}
    return results | {Part("input", n): x for n, x in enumerate(inputs)}


@dataclass(frozen=True)
class Call:
    """A call of a graph. With `cotangents`, its results' gradients, it has a backward pass."""

    module: fx.GraphModule
    snapshot: Snapshot
    gpus: list[int]
    cotangents: dict[Part, Tensor] | None = None
    is_random: bool = False
    lockstep: bool = False  # other processes must run it just as often

    def run(
        self, function: Compiled, noise: Noise | None = None, draws: FixedDraws | None = None
    ) -> Results:
        """The outputs and inputs, or with cotangents the gradients."""
        with isolated(self.gpus), ExitStack() as modes:
            inputs, leaves = self.snapshot.restore()
            parts = list(self.cotangents or ())
            cotangents = copy_inputs(list((self.cotangents or {}).values()))
            if noise is not None:
                own = [x for n, x in enumerate(inputs) if n not in self.snapshot.shared]
                for x in own + cotangents:
                    noise.disturb(x)
            for mode in filter(None, (draws, noise)):
                modes.enter_context(mode)
            with self.snapshot.modes.entered():
                results = results_of(function(*inputs), inputs)
            if self.cotangents is None:
                return results
            if draws is not None:
                draws.is_backward = True
            roots = [(results[part], x) for part, x in zip(parts, cotangents, strict=True)]
            roots = [(y, x) for y, x in roots if y.requires_grad]
            gradients: Sequence[Any] = [None] * len(leaves)
            if roots and leaves:
                ys, xs = zip(*roots, strict=True)
                gradients = torch.autograd.grad(ys, list(leaves.values()), xs, allow_unused=True)
        return {
            Part("gradient", n): zeros_for(leaf) if x is None else x
            for (n, leaf), x in zip(leaves.items(), gradients, strict=True)
        }

    def draws(self) -> FixedDraws | None:
        return FixedDraws(self.gpus) if self.is_random else None

    def compile(self, backend: Backend, *, dynamic: bool) -> Compiled:
        with isolated(self.gpus), self.snapshot.modes.entered():
            return backend.compile(self.module, None if dynamic else self.snapshot.restore().values)

    def check(self, compiled: Compiled) -> Difference[Part] | None:
        """Run `compiled` and eager mode, with the same random numbers, and compare them."""
        ours, theirs = self.draws(), self.draws()
        found = self.run(compiled, draws=ours)
        expected = self.run(Replay(self.module, self.gpus), draws=theirs)
        if ours and theirs and not ours.draws <= theirs.draws:
            raise OtherDrawsError(min(ours.draws - theirs.draws)[0])
        return self.compare(found, expected)

    def compare(
        self, found: Results, expected: Results, ignored: Sequence[Part] = ()
    ) -> Difference[Part] | None:
        values = {part: x for part, x in expected.items() if part not in ignored}
        if self.cotangents is not None and self._overflowed(expected):
            values = {}

        def rerun(noise: Noise) -> Results:
            return self.run(Eager(self.module).run, noise, self.draws())

        difference = find_difference(found, values, rerun, lockstep=self.lockstep)
        if difference is not None or self.cotangents is not None:
            return difference
        for part, x in expected.items():
            if is_plain(x) and x.requires_grad and not found[part].requires_grad:
                return Difference(part, "requires gradients in eager, but not compiled")
        return find_aliasing(found, expected, lambda part: part.kind == "output")

    def with_cotangents(self, cotangents: dict[Part, Tensor]) -> "Call":
        return replace(self, cotangents=cotangents)

    def _overflowed(self, gradients: Results) -> bool:
        """A loss scaler overflows float16 on purpose. Fused kernels overflow in other places."""
        dtypes = {x.dtype for node in self.module.graph.nodes for x in fakes(node)}
        dtypes |= {dtype for enabled, dtype in self.snapshot.modes.autocast.values() if enabled}
        checked = plain_tensors([self.cotangents, gradients if torch.float16 in dtypes else None])
        return not all(x.isfinite().all() for x in checked)


def zeros_for(x: Tensor) -> Tensor:
    """A gradient that didn't arrive, in no memory."""
    return x.new_zeros(()).expand(x.shape) if is_plain(x) else torch.zeros_like(x)


class Eager(fx.Interpreter):
    """Runs a graph as eager mode would run its Python."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = target.__name__ if is_higher_order(target) else None
        if name == CHECKPOINT:  # as it is, it would recompute with new random numbers
            body, *inputs = args
            return checkpoint(Eager(body).run, *inputs, use_reentrant=False, early_stop=False)
        if name == "scan" and args[2] and len(args[2][0]):  # as it is, it would trace at each call
            return _loop(*args[:4])
        return target(*args, **kwargs)


def _loop(step: fx.GraphModule, carry: Any, xs: Any, constants: Any) -> list[Any]:
    count, outputs = len(carry), []
    for slices in zip(*(x.unbind() for x in xs), strict=True):
        results = Eager(step).run(*carry, *slices, *constants)
        carry = results[:count]
        outputs.append(results[count:])
    return [*carry, *(None if y[0] is None else torch.stack(y) for y in zip(*outputs, strict=True))]


class Replay(Eager):
    """One eager run of a graph, which notes the results that depend on random numbers."""

    def __init__(self, module: fx.GraphModule, gpus: list[int]) -> None:
        super().__init__(module)
        self.gpus = gpus
        self.random_nodes: set[fx.Node] = set()
        self.random_storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        # A custom op, its result, and the fake of that result, if their shapes or dtypes differ.
        self.wrong_fake: tuple[fx.Node, Tensor, Tensor] | None = None

    def __call__(self, *inputs: Any) -> Any:
        try:
            return self.run(*inputs)
        finally:
            self.env.clear()

    def is_random(self, x: object, node: object) -> bool:
        drawn = is_plain(x) and x.untyped_storage() in self.random_storages
        return drawn or (isinstance(node, fx.Node) and node in self.random_nodes)

    def run_node(self, n: fx.Node) -> Any:
        if not n.op.startswith("call_"):
            return super().run_node(n)
        given = plain_tensors([self.env[source] for source in n.all_input_nodes])
        versions = [version(x) for x in given]
        runs_python = is_custom_op(n) or is_higher_order(n.target) or is_users(n.target)
        state = random_state(self.gpus, of_python=runs_python)
        result = super().run_node(n)
        drew = state != random_state(self.gpus, of_python=runs_python)
        mark_unwritten(name_of(n), result)
        if self.wrong_fake is None and is_custom_op(n):
            pairs = zip(plain_tensors(result), fakes(n), strict=False)
            wrong = ((n, real, fake) for real, fake in pairs if not _alike(real, fake))
            self.wrong_fake = next(wrong, None)
        random = drew or not self.random_nodes.isdisjoint(n.all_input_nodes)
        if random or (self.random_nodes and any(self.is_random(x, None) for x in given)):
            self.random_nodes.add(n)
            written = [
                x
                for x, before in zip(given, versions, strict=True)
                if (result is None if before is None else before != version(x))
            ]
            self.random_storages.update(
                x.untyped_storage() for x in plain_tensors(result) + written
            )
        return result


def _alike(real: Tensor, fake: Tensor) -> bool:
    sizes = zip(real.shape, fake.shape, strict=False)
    same = all(a == b for a, b in sizes if type(b) is int)  # the other sizes are symbolic
    return same and (real.ndim, real.dtype) == (fake.ndim, fake.dtype)
