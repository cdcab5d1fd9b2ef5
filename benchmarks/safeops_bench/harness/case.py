"""What a benchmark is made of. A case is one job, and its contenders are ours and the peers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safeops_bench.harness.tolerance import MODEL_TOLERANCE, PEER_TOLERANCE, TOLERANCE


@dataclass
class Setup:
    """What the command line or a suite asks for."""

    shape: dict[str, int]
    dtype: torch.dtype
    device: torch.device
    variant: str = "plain"
    compiled: bool = True  # whether our block runs under torch.compile

    @property
    def on_cuda(self) -> bool:
        return self.device.type == "cuda"

    def sizes(self, *names: str) -> list[int]:
        return [self.shape[name] for name in names]

    def randn(self, *sizes: int) -> Tensor:
        return torch.randn(sizes, dtype=self.dtype, device=self.device)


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
    layout: Callable[[Tensor], Tensor] = lambda x: x  # gives its inputs their strides, untimed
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
    model_dtype: torch.dtype | None = None  # for a whole model, whose inputs are token ids
    least_runs: int = 0
    runs: int | None = None  # up to so many, for a job that takes seconds
    judge: Callable[[Any], float] | None = None  # a result's error, where none is `expected`
    host_bound: bool = False  # time many calls back to back, and capture no CUDA graph
    cpu_peak_memory: bool = False  # find peak memory on a CPU too, which takes the profiler

    def bind(self, function: Callable[..., Any], contender: Contender) -> Callable[[], Any]:
        """The call to time. It returns a tensor, or several in the order of `expected`."""
        inputs = list(map(contender.layout, self.inputs))
        if self.d_out is None:
            return lambda: function(*inputs)
        d_out = contender.layout(self.d_out)

        def forward_and_backward() -> list[Tensor]:
            leaves = [x.detach().requires_grad_() for x in inputs]
            out = function(*leaves)
            return [out.detach(), *torch.autograd.grad(out, leaves, d_out, allow_unused=True)]

        return forward_and_backward

    def error(self, results: Tensor | Sequence[Tensor]) -> float:
        """The largest relative error. For integers it is the share of entries that differ."""
        if self.judge is not None:
            return self.judge(results)
        errors = []
        results = [results] if isinstance(results, Tensor) else results
        for result, expected in zip(results, self.expected, strict=True):
            result = result.to(expected.device)
            if expected.is_floating_point():
                errors.append((result.double() - expected).norm() / expected.norm())
            else:
                errors.append((result != expected).double().mean())
        return torch.stack(errors).max().item()

    @property
    def tolerance(self) -> float:
        if self.model_dtype is None:
            return TOLERANCE.get(self.inputs[0].dtype, 0.0)
        return MODEL_TOLERANCE if self.model_dtype == torch.float32 else PEER_TOLERANCE


def for_reference(x: Tensor) -> Tensor:
    """x on a device that has float64, which Apple's GPUs don't."""
    return x if x.is_cuda else x.cpu()


def total_bytes(*tensors: Tensor) -> int:
    return sum(x.nbytes for x in tensors)
