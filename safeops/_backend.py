"""Chooses between the Triton kernels and the PyTorch path."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import torch

from safeops._checks import check_choice
from safeops_kernels.limits import device_obstacle

Backend = Literal["auto", "triton", "torch"]
BACKENDS = ("auto", "triton", "torch")
Device = torch.device | str | int | None


def check_backend(backend: str, choices: Sequence[str] = BACKENDS) -> None:
    check_choice("backend", backend, choices)


def use_triton(backend: str, device: torch.device, obstacle: str | None) -> bool:
    """Whether this call runs on Triton; `obstacle` says which limit it exceeds, if any.

    Ops ask when they run, so a traced or exported program isn't tied to one kind of device.
    """
    if backend == "torch" or (backend == "auto" and device.type != "cuda"):
        return False
    obstacle = obstacle or device_obstacle(device)
    if obstacle is not None and backend == "triton":
        raise ValueError(f"backend='triton' can't run this call: {obstacle}. Use backend='auto'.")
    return obstacle is None


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype that autocast computes in on this device, or None when it is off."""
    if (kind := device.type) != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def as_autocast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """x as autocast gives it to a matrix product, which leaves float64 alone."""
    return x if x.dtype == torch.float64 else x.to(dtype)


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Autocast reaches inside registered ops, where it would narrow our float32 sums."""
    if autocast_dtype(device) is None:
        return nullcontext()
    return torch.autocast(device.type, enabled=False)
