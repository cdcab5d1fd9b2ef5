"""Sends a step's inputs to the device. Each copy takes microseconds, so they share one."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.launch import ALIGNMENT

Arrays = dict[str, NDArray[Any]]
Inputs = dict[str, Tensor]


def _staged(x: NDArray[Any], device: torch.device) -> Tensor:
    """From pinned memory, a copy to a GPU never makes the host wait."""
    return torch.from_numpy(x).pin_memory() if device.type == "cuda" else torch.from_numpy(x)


def send(x: NDArray[Any], device: torch.device) -> Tensor:
    return _staged(x, device).to(device, non_blocking=True)


def _is_page_table(name: str) -> bool:
    """A later one may be far narrower than its buffer, so it is copied by itself."""
    return name.startswith("page_table")


class StepInputs:
    """Tensors that hold these arrays, and can be filled again with others like them."""

    def __init__(self, arrays: Arrays, device: torch.device) -> None:
        self._device, self._spans, size = device, dict[str, slice](), 0
        for name, x in arrays.items():
            if not _is_page_table(name):
                self._spans[name] = slice(size, size + x.nbytes)
                size += cdiv(x.nbytes, ALIGNMENT) * ALIGNMENT
        self._bytes = torch.empty(size, dtype=torch.uint8, device=device)
        self.tensors = {name: self._place(name, x) for name, x in arrays.items()}
        self.fill(arrays)

    def _place(self, name: str, x: NDArray[Any]) -> Tensor:
        tensor = torch.from_numpy(x).new_empty(0, device=self._device)
        if _is_page_table(name):
            return tensor.new_empty(x.shape)
        # With a storage of its own, the compiler doesn't take it for a view of the others.
        return tensor.set_(self._bytes.untyped_storage()[self._spans[name]]).resize_(x.shape)

    def fill(self, arrays: Arrays) -> None:
        joined = np.empty(len(self._bytes), np.uint8)
        for name, x in arrays.items():
            if _is_page_table(name):
                table = self.tensors[name][:, : x.shape[1]]
                table.copy_(_staged(x, self._device), non_blocking=True)
            else:
                joined[self._spans[name]].view(x.dtype)[:] = x.ravel()
        self._bytes.copy_(_staged(joined, self._device), non_blocking=True)
