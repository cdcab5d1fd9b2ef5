"""What every back end of the caches offers, and the choice among the three."""

from collections.abc import Sequence
from functools import cache
from typing import Protocol

import torch
from torch import Tensor

from safeops._backend import use_triton
from safeops.cache import torch_device, torch_host
from safeops_kernels.args import (
    Index,
    KVBuffers,
    LinearForward,
    LinearInputs,
    LinearOutputs,
    NewKV,
    Pool,
    Progress,
    Query,
    StateStep,
)


class CacheBackend(Protocol):
    """Each function validates the index first. All back ends must agree on which one is bad."""

    def append(self, buffers: KVBuffers, index: Index, new: NewKV, /) -> None:
        """Store keys and values."""

    def attend(
        self, buffers: KVBuffers, index: Index, new: NewKV | None, query: Query, /
    ) -> Tensor:
        """Store any new keys and values, and then attend."""

    def recur(
        self,
        step: StateStep,
        forward: LinearForward,
        inputs: LinearInputs,
        outputs: LinearOutputs,
        /,
    ) -> None:
        """Run linear attention's `forward` in place, on the rows of `outputs.final_state`."""

    def convolve(
        self, step: StateStep, history: Tensor, x: Tensor, weight: Tensor, y: Tensor, /
    ) -> None:
        """Fill in y, and update the history."""

    def screen_kv(
        self, pool: Pool, index: Index, ledgers: Sequence[Tensor], refused: Tensor, /
    ) -> None:
        """Fill in `[sequences, layers]`, whether each layer would refuse each sequence."""

    def screen_states(
        self, pool: Pool, index: Index, layers: Sequence[Progress], refused: Tensor, /
    ) -> None:
        """The same, for recurrent states and convolution histories."""


def raises_at_once(device: torch.device) -> bool:
    """Whether an index can be read on the host. On CUDA that would be a sync."""
    return device.type != "cuda"


@cache
def _triton() -> CacheBackend:
    from safeops_kernels.cache import launch

    return launch


def select_backend(backend: str, device: torch.device, obstacle: str | None) -> CacheBackend:
    """`obstacle` says which of the kernels' limits the call exceeds, if any."""
    if use_triton(backend, device, obstacle):
        return _triton()
    return torch_host if raises_at_once(device) else torch_device


def is_triton(backend: CacheBackend) -> bool:
    return backend is not torch_host and backend is not torch_device
