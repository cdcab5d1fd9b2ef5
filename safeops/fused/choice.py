"""Whether a fused op may stand in for its definition. Unlike a block's, this choice is traced."""

import torch
from torch import Tensor

from safeops._compat import in_forward_mode_ad, is_dtensor, is_exporting
from safeops._compat.frames import traced_as_constant
from safeops_kernels.limits import FLOAT_DTYPES, MAX_HEAD_SIZE, device_obstacle


@traced_as_constant
def _has_kernels(device: torch.device) -> bool:
    return device_obstacle(device) is None


def check_shape(name: str, x: Tensor | None, *shape: int) -> None:
    """A layer's part may have been replaced, and a kernel would read past a smaller one."""
    if x is not None and x.shape != shape:
        raise ValueError(f"The layer's {name} must be {list(shape)}, got {list(x.shape)}.")


def on_kernels(backend: str, x: Tensor, *head_sizes: int) -> bool:
    if backend == "torch" or (backend == "auto" and not x.is_cuda):
        return False
    if is_exporting() or in_forward_mode_ad() or is_dtensor(x) or x.dtype not in FLOAT_DTYPES:
        return False
    fits = x.numel() > 0 and all(size <= MAX_HEAD_SIZE for size in head_sizes)
    return fits and _has_kernels(x.device)
