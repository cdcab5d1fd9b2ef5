"""A fused scan's forward and backward passes, for one program at one set of shapes.

The backward pass needs the carry that each step was given. If that is small beside the step's
inputs and outputs, the forward pass stores it all. Otherwise time is cut into a fixed number of
chunks, and it stores the carry at the start of each; the backward pass runs one chunk again at a
time. Either way, what is kept grows no faster than the inputs and outputs.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safeops._backend import use_triton
from safeops._compat import plain_tensors
from safeops.loops.fused import program, sweeps
from safeops.loops.fused.backends import Results, Runner, TorchRunner, TritonRunner
from safeops.loops.fused.program import Key, Step
from safeops.loops.fused.sweeps import Sweep
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.loops.ir import Unfusable

MAX_CHUNKS, MIN_CHUNK = 32, 32  # in number, and in steps


class Scan(NamedTuple):
    """The ops' arguments."""

    program: str
    init: list[Tensor]
    xs: list[Tensor]  # with time first
    closures: list[Tensor]
    sizes: list[int]
    dim: int  # where time lies in the ys
    reverse: bool
    chunks: int  # 0 to keep nothing for a backward pass, and 1 to keep every carry
    backend: str

    @property
    def length(self) -> int:
        return self.xs[0].shape[0]

    @property
    def tensors(self) -> dict[Key, Tensor]:
        groups: Any = ("carry", self.init), ("x", self.xs), ("closure", self.closures)
        return {(role, n): x for role, group in groups for n, x in enumerate(group)}

    def step_inputs(self, make: Callable[[Tensor, Sequence[int]], Any]) -> dict[Key, Any]:
        """`make(tensor, shape)` for each tensor, with its shape in one step; and the sizes."""
        made = {key: make(x, x.shape[key[0] == "x" :]) for key, x in self.tensors.items()}
        return made | {("size", n): size for n, size in enumerate(self.sizes)}

    def new_ys(self, likes: Sequence[Tensor]) -> list[Tensor]:
        places = [self.dim % (y.ndim + 1) for y in likes]
        return [
            self.xs[0].new_empty([*y.shape[:n], self.length, *y.shape[n:]], dtype=y.dtype)
            for y, n in zip(likes, places, strict=True)
        ]

    def time_first(self, y: Tensor) -> Tensor:
        return y.movedim(self.dim % y.ndim, 0)

    def new_history(self, kept: Sequence[Tensor], length: int) -> list[Tensor]:
        likes = [*self.init, *kept]
        return [self.xs[0].new_empty([length, *x.shape], dtype=x.dtype) for x in likes]

    def new_saved(self, kept: Sequence[Tensor]) -> list[Tensor]:
        if self.chunks == 1:
            return self.new_history(kept, self.length)
        return self.new_history([], self.chunks) if self.chunks else []


def count_chunks(step: Step, x_bytes: int) -> int:
    """For a specialized step. A chunk's history takes about as much as all the xs and ys."""
    history = sum(x.meta.nbytes for x in (*step.outputs[: step.carried], *step.kept))
    streams = x_bytes + sum(x.meta.nbytes for x in step.outputs[step.carried :])
    return 1 if history <= 2 * streams else min(cdiv(history, streams), MAX_CHUNKS)


class Passes:
    def __init__(self, step: Step, device: torch.device, reverse: bool, backend: str) -> None:
        self.step, self.device, self.reverse, self.backend = step, device, reverse, backend
        self.on_triton = use_triton(backend, device, None)
        self.runners: dict[object, Runner] = {}
        self.backwards: dict[object, sweeps.Backward] = {}

    def _run(
        self,
        name: object,
        make: Callable[[], Sweep],
        reverse: bool,
        *arguments: Any,
    ) -> Results:
        """The step fused when it was traced, but a dynamic size or the GPU may differ now."""
        try:
            if name not in self.runners:
                with plain_tensors():
                    runner = TritonRunner if self.on_triton else TorchRunner
                    self.runners[name] = runner(make(), self.device, reverse)
            return self.runners[name](*arguments)
        except Unfusable as error:
            if self.backend == "triton":
                raise ValueError(refusal(error)) from None
            warnings.warn(f"scan runs as a Python loop at these sizes: {error}.", stacklevel=2)
            self.runners[name] = TorchRunner(make(), self.device, reverse)
            return self.runners[name](*arguments)

    def _sweep_forward(
        self,
        scan: Scan,
        carry: Sequence[Tensor],
        span: slice,
        ys: list[Tensor],
        history: list[Tensor],
    ) -> list[Tensor]:
        inputs = scan._replace(init=list(carry), xs=[x[span] for x in scan.xs]).tensors
        options = {"ys": bool(ys), "history": bool(history)}
        make = lambda: sweeps.forward(self.step, **options)  # noqa: E731
        arguments = inputs, [*ys, *history], span.stop - span.start
        return self._run(tuple(options.values()), make, self.reverse, *arguments).last

    def _spans(self, scan: Scan) -> list[slice]:
        """The chunks, in the order of the forward pass. A short scan has fewer than it could."""
        count = max(1, min(scan.chunks, scan.length // MIN_CHUNK))
        spans = [slice(*x) for x in pairwise(n * scan.length // count for n in range(count + 1))]
        return spans[::-1] if self.reverse else spans

    def forward(self, scan: Scan) -> list[Tensor]:
        """The last carry, the ys, and what the backward pass needs."""
        ys = scan.new_ys([x.meta for x in self.step.outputs[self.step.carried :]])
        carry, saved = scan.init, scan.new_saved([x.meta for x in self.step.kept])
        for n, span in enumerate(self._spans(scan)):
            for checkpoints, x in zip(saved, carry, strict=True) if scan.chunks > 1 else ():
                checkpoints[n if n else slice(None)] = x  # The first also fills those left unused.
            parts = [scan.time_first(y)[span] for y in ys]
            carry = self._sweep_forward(scan, carry, span, parts, saved * (scan.chunks == 1))
        return [*carry, *ys, *saved]

    def backward(
        self, scan: Scan, saved: list[Tensor], seeds: Mapping[int, Tensor], wanted: Sequence[Key]
    ) -> list[Tensor]:
        """The gradients of the `wanted` inputs, each of which some seed must reach."""
        name = frozenset(seeds), frozenset(wanted)
        if name not in self.backwards:
            with plain_tensors():
                self.backwards[name] = sweeps.backward(self.step, *name)
        plan = self.backwards[name]
        carried = {
            key: seeds[key[1]] if key[1] in seeds else torch.zeros_like(scan.init[key[1]])
            for key in plan.sweep.carried
        }
        d_xs = {n: torch.empty_like(scan.xs[n]) for n in plan.xs}
        totals: list[Tensor] = []
        for n, span in reversed(list(enumerate(self._spans(scan)))):
            length, history = span.stop - span.start, saved
            if scan.chunks > 1:
                history = scan.new_history([x.meta for x in self.step.kept], length)
                self._sweep_forward(scan, [x[n] for x in saved], span, [], history)
            count = self.step.carried
            inputs = scan._replace(init=history[:count], xs=[x[span] for x in scan.xs]).tensors
            inputs |= {("kept", i): x for i, x in enumerate(history[count:])} | carried
            inputs |= {
                ("gradient", i): scan.time_first(x)[span] for i, x in seeds.items() if i >= count
            }
            factors = [
                scan.xs[0].new_empty([length, *x.meta.shape], dtype=x.meta.dtype)
                for x in plan.sweep.stacked[len(d_xs) :]
            ]
            stacks = [*(x[span] for x in d_xs.values()), *factors]
            last, sums = self._run(
                name, lambda: plan.sweep, not self.reverse, inputs, stacks, length
            )
            carried, sums = dict(zip(carried, last, strict=True)), sums + plan.sum_products(factors)
            totals = list(map(torch.add, totals, sums)) if totals else sums
            del inputs, history, factors, stacks  # before the next chunk's are made

        found: dict[Key, Tensor] = {("carry", n): x for (_, n), x in carried.items()}
        found |= {("x", n): x for n, x in d_xs.items()}
        for n, x in plan.finish(totals, scan.tensors).items():
            found["closure", n] = scan.closures[n].new_empty(x.shape).copy_(x)
        return [found[key] for key in wanted]


def refusal(error: Unfusable | str) -> str:
    return f"backend='triton' can't run this scan: {error}. Use backend='auto'."


def passes_for(scan: Scan) -> Passes:
    inputs = scan.step_inputs(lambda x, shape: (tuple(shape), x.dtype))
    device = scan.xs[0].device
    return _passes(scan.program, tuple(inputs.items()), device, scan.reverse, scan.backend)


@lru_cache(maxsize=256)
def _passes(
    text: str,
    inputs: tuple[tuple[Key, Any], ...],
    device: torch.device,
    reverse: bool,
    backend: str,
) -> Passes:
    with plain_tensors():
        metas = {
            key: x if key[0] == "size" else torch.empty(x[0], dtype=x[1], device="meta")
            for key, x in inputs
        }
        return Passes(program.specialize(program.loads(text), metas), device, reverse, backend)
