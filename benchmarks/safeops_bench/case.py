"""What a benchmark is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1e-2}
# A peer may trade accuracy for speed, as fla does with tf32. It only has to do the same job.
PEER_TOLERANCE = 5e-2


@dataclass
class Contender:
    """One way to do a case's job."""

    name: str
    function: Callable[..., Any] | None = None
    unavailable: str | None = None  # why there is no function
    compiled: bool = False  # under torch.compile(fullgraph=True)
    mode: str | None = None  # torch.compile's
    watched: bool = False  # inside safeops.watch
    capturable: bool = True  # worth capturing in a CUDA graph
    same_result: bool = True  # False for another function that people use for the same purpose
    cold_tries: int = 0  # if any, the first call is the fastest of these, with torch's caches off


@dataclass
class Case:
    """One block at one shape."""

    block: str
    task: str
    shape: dict[str, int]
    inputs: Sequence[Tensor]
    expected: Sequence[Tensor]  # from the float64 reference, or from a stock model
    bytes_moved: int  # each input read once, and each output written once
    ours: Contender
    peers: list[Contender]
    d_out: Tensor | None = None  # if given, the inputs' gradients are timed and checked too
    dtype: torch.dtype | None = None  # if not the first input's
    own_tolerance: float | None = None  # if not that dtype's
    least_runs: int = 0
    weigh_on_cpu: bool = False  # find peak memory there too, which takes the profiler

    def bind(self, function: Callable[..., Any]) -> Callable[[], Sequence[Tensor]]:
        """The call to time. It returns tensors in the order of `expected`."""

        def call() -> Sequence[Tensor]:
            if self.d_out is None:
                with torch.no_grad():
                    out = function(*self.inputs)
                return [out] if isinstance(out, Tensor) else list(out)
            leaves = [x.detach().requires_grad_() for x in self.inputs]
            out = function(*leaves)
            return [out.detach(), *torch.autograd.grad(out, leaves, self.d_out, allow_unused=True)]

        return call

    def error(self, results: Sequence[Tensor]) -> float:
        """The largest relative error. For integers it is the share of entries that differ."""
        errors = []
        for result, expected in zip(results, self.expected, strict=True):
            result = result.to(expected.device)
            if expected.is_floating_point():
                errors.append((result.double() - expected).norm() / expected.norm())
            else:
                errors.append((result != expected).double().mean())
        return torch.stack(errors).max().item()

    @property
    def tolerance(self) -> float:
        return self.own_tolerance or TOLERANCE.get(self.inputs[0].dtype, 0.0)


def model_tolerance(dtype: torch.dtype) -> float:
    """For a whole model, where both sides round at every layer."""
    return 1e-4 if dtype == torch.float32 else PEER_TOLERANCE


def for_reference(x: Tensor) -> Tensor:
    """x on a device that has float64, which Apple's GPUs don't."""
    return x if x.is_cuda else x.cpu()
