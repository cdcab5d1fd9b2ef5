"""Two ways to run a sweep: as generated kernels, and as a Python loop over its operations."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Protocol

import torch
from torch import Tensor

from safeops.loops.fused import affine
from safeops.loops.fused.lower import input_name, lower
from safeops.loops.fused.program import Key, evaluate
from safeops.loops.fused.sweeps import Sweep
from safeops.loops.pytrees import copies
from safeops_kernels.common import hardware
from safeops_kernels.loops import configs
from safeops_kernels.loops.plan import make_plan

if TYPE_CHECKING:
    from safeops_kernels.loops.launch import Kernel


class Results(NamedTuple):
    last: list[Tensor]
    sums: list[Tensor]


class Runner(Protocol):
    def __call__(
        self, inputs: Mapping[Key, Tensor], stacks: Sequence[Tensor], length: int
    ) -> Results:
        """Fills `stacks`. Those have time first, as do the inputs with a slice for each step."""


def _new_sums(sweep: Sweep, like: Tensor, *first: int) -> list[Tensor]:
    wide = [torch.promote_types(x.meta.dtype, torch.float32) for x in sweep.summed]
    pairs = zip(sweep.summed, wide, strict=True)
    return [like.new_empty([*first, *x.meta.shape], dtype=dtype) for x, dtype in pairs]


class TorchRunner(NamedTuple):
    """For a program that was exported on a GPU, and runs elsewhere."""

    sweep: Sweep
    device: torch.device
    reverse: bool

    def __call__(
        self, inputs: Mapping[Key, Tensor], stacks: Sequence[Tensor], length: int
    ) -> Results:
        sweep, now = self.sweep, dict(inputs)
        sums = [x.zero_() for x in _new_sums(sweep, inputs["x", 0])]
        sliced = [key for key in inputs if key[0] != "closure" and key not in sweep.carried]
        for t in reversed(range(length)) if self.reverse else range(length):
            now |= {key: inputs[key][t] for key in sliced}
            results = iter(evaluate(sweep.results, now, self.device))
            now |= {key: next(results) for key in sweep.carried}
            for stack in stacks:
                stack[t] = next(results)
            for total in sums:
                total += next(results)
        return Results(copies([now[key] for key in sweep.carried]), sums)


class TritonRunner:
    """Making one raises `Unfusable`, or writes its source. Its first call compiles that."""

    def __init__(self, sweep: Sweep, device: torch.device, reverse: bool) -> None:
        self.sweep, self.device, self.reverse = sweep, device, reverse
        self.kernel = self._generate(sweep)

    def _generate(self, sweep: Sweep) -> "Kernel":
        from safeops_kernels.loops.launch import Kernel

        plan = make_plan(hardware.describe(self.device), *lower(sweep))
        return Kernel(plan, reverse=self.reverse)

    @cached_property
    def summary(self) -> tuple[Sweep, "Kernel"] | None:
        sweep = affine.summary(self.sweep)
        return None if sweep is None else (sweep, self._generate(sweep))

    def __call__(
        self, inputs: Mapping[Key, Tensor], stacks: Sequence[Tensor], length: int
    ) -> Results:
        plan, carried = self.kernel.plan, self.sweep.carried
        count = configs.segments(hardware.describe(self.device), plan.warps, length)
        span = hardware.cdiv(length, count if count > 1 and (self.summary or not carried) else 1)
        count = hardware.cdiv(length, span)
        buffers = {input_name(key): x for key, x in inputs.items()}
        firsts = [inputs[key][None] for key in carried]
        if count > 1 and carried:
            firsts = self._segment_starts(buffers, firsts, length, span)

        sums = _new_sums(self.sweep, inputs["x", 0], count)
        buffers |= {f"stack{n}": x for n, x in enumerate(stacks)}
        buffers |= {f"sum{n}": x for n, x in enumerate(sums)}
        lasts = [x.new_empty(x.shape[count == 1 :]) for x in firsts]
        ends = [x[None] for x in lasts] if count == 1 else lasts
        _launch(self.kernel, dict(zip(carried, firsts, strict=True)), ends, buffers, length, span)
        if count > 1:
            lasts = [x[-1].clone() for x in lasts]
        return Results(lasts, [x.sum(0) for x in sums])

    def _segment_starts(
        self, buffers: dict[str, Tensor], firsts: list[Tensor], length: int, span: int
    ) -> list[Tensor]:
        from safeops_kernels.loops.launch import pass_states

        assert self.summary is not None
        (sweep, kernel), count = self.summary, hardware.cdiv(length, span)
        seeds = {
            key: firsts[0]
            .new_full((), {"slope": 1, "probe": torch.nan}.get(key[0], 0), dtype=x.meta.dtype)
            .expand(count, *x.meta.shape)
            for key, x in sweep.carried.items()
        }
        ends = [x.new_empty(x.shape) for x in seeds.values()]
        _launch(kernel, seeds, ends, buffers, length, span)
        starts = [x.expand(count, *x.shape[1:]).contiguous() for x in firsts]
        for n, start in enumerate(starts):
            offsets, slopes, probes = ends[n :: len(starts)]
            pass_states(slopes, offsets, probes, start)
        return starts


def _launch(
    kernel: "Kernel",
    firsts: dict[Key, Tensor],
    lasts: list[Tensor],
    buffers: dict[str, Tensor],
    length: int,
    span: int,
) -> None:
    """`firsts` and `lasts` have each segment's first and last carry."""
    buffers = buffers | {input_name(key): x for key, x in firsts.items()}
    kernel(buffers | {f"last{n}": x for n, x in enumerate(lasts)}, length, span)
