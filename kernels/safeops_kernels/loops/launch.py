"""Compiles generated source, and launches it."""

import hashlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import torch
import triton
from torch import Tensor
from triton.runtime.errors import PTXASError

from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.launch import entry_point, launcher
from safeops_kernels.common.primitives import INTERPRETED
from safeops_kernels.loops import device
from safeops_kernels.loops.generate import generate
from safeops_kernels.loops.ir import Unfusable
from safeops_kernels.loops.lanes import BLOCKS
from safeops_kernels.loops.plan import Plan
from safeops_kernels.loops.state_passing import scan_state_passing

_INTERPRETED_UNROLL = 2  # so that a few steps reach all of a kernel's loops


@lru_cache(maxsize=1024)
def _load(text: str) -> tuple[entry_point, Path]:
    """Triton reads a kernel's source from its file, so that goes in Triton's own cache."""
    cache = triton.runtime.cache.get_cache_manager(hashlib.sha256(text.encode()).hexdigest())
    path = cache.put(text, "scan.py", binary=False)
    names = {name: getattr(device, name) for name in device.__all__} | {"__name__": __name__}
    exec(compile(text, path, "exec"), names)
    return entry_point(names["scan"]), Path(path)


class Kernel:
    def __init__(self, plan: Plan, *, reverse: bool) -> None:
        if INTERPRETED:
            unroll = min(plan.config.unroll, _INTERPRETED_UNROLL)
            plan = plan._replace(config=plan.config._replace(unroll=unroll))
        self.reverse = reverse
        self._adopt(plan)

    def _adopt(self, plan: Plan) -> None:
        self.plan, self.source = plan, generate(plan, reverse=self.reverse)
        self.function, self.path = _load(self.source.text)

    def __call__(self, buffers: Mapping[str, Tensor], length: int, span: int) -> None:
        """Run each `span` steps as a segment, all at once."""
        summed = self.plan.lanes.shares
        shares = {name: self._shares(buffers[name], axes) for name, axes in summed.items()}
        self._launch([shares.get(x, buffers[x]) for x in self.source.buffers], length, span)
        for name, axes in summed.items():
            buffers[name].copy_(shares[name].sum(tuple(range(len(axes)))))

    def _launch(self, tensors: list[Tensor], length: int, span: int) -> None:
        plan, source = self.plan, self.source
        arguments: list[object] = [part for x in tensors for part in (x, *x.stride())]
        arguments += [*source.numbers, *plan.lanes.sizes, length, span]
        try:
            with torch.cuda.device_of(tensors[0]):
                self.function[plan.programs, cdiv(length, span)](
                    *arguments,
                    num_warps=plan.config.warps,
                    enable_fp_fusion=False,  # so that a step rounds as in eager, each time
                    sanitize_overflow=False,
                    debug=source.checks_indices,
                )
        except (triton.OutOfResources, triton.CompilationError, PTXASError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "PassManager" not in str(error):
                raise
            # Only Triton knows how much shared memory the loads take, or where its passes fail.
            if (plainest := plan.config._replace(unroll=1, stages=1)) != plan.config:
                self._adopt(plan._replace(config=plainest))
                self._launch(tensors, length, span)
            elif isinstance(error, triton.OutOfResources):
                raise Unfusable(f"its kernel needs more {error.name} than the GPU has") from None
            else:
                raise Unfusable(f"Triton can't compile its kernel, {self.path}") from error

    def _shares(self, total: Tensor, axes: tuple[int, ...]) -> Tensor:
        sizes = [self.plan.blocks if x == BLOCKS else self.plan.lanes.sizes[x] for x in axes]
        wide = torch.promote_types(total.dtype, torch.float32)
        return total.new_empty([*sizes, *total.shape], dtype=wide)


@launcher
def pass_states(slopes: Tensor, offsets: Tensor, probes: Tensor, starts: Tensor) -> None:
    size = starts[0].numel()
    grid = (cdiv(size, 32),)
    scan_state_passing[grid](slopes, offsets, probes, starts, len(starts), size, 32, num_warps=1)
