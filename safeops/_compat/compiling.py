"""Steers dynamo, and tells when a module has changed in a way that a CUDA graph wouldn't follow."""

from contextlib import AbstractContextManager
from typing import Any, cast

import torch
from torch import Tensor, nn

# Modules keep these for training, or for themselves. None changes what a forward pass computes.
_IGNORED = {"training", "gradient_checkpointing", "_is_hf_initialized", "_modules"}
_IGNORED |= {"_require_grads_hooks", "_backward_hooks", "_backward_pre_hooks"}
_IGNORED |= {"_is_full_backward_hook"}


def mark_dynamic(x: Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(x, axis)


def without_recompile_limit() -> AbstractContextManager[Any]:
    config: Any = torch._dynamo.config
    limits = config.patch(recompile_limit=2**30, accumulated_recompile_limit=2**30)
    return cast(AbstractContextManager[Any], limits)


def fingerprint(root: nn.Module) -> list[Any]:
    """Its modules, hooks and plain attributes, and where its tensors are, but not their values."""
    return [
        (
            type(module),
            id(module),
            [(k, _summary(x)) for k, x in vars(module).items() if _counts(k, x)],
        )
        for module in root.modules()
    ]


def _counts(name: str, x: object) -> bool:
    is_plain = isinstance(x, (Tensor, bool, int, float, str, dict, list, tuple, torch.dtype))
    return name == "forward" or (is_plain and name not in _IGNORED)


def _summary(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.data_ptr(), x.shape, x.stride(), x.dtype, x.device
    if isinstance(x, dict):
        return [(key, _summary(value)) for key, value in x.items()]
    if isinstance(x, (list, tuple)):
        return [_summary(part) for part in x]
    return x if isinstance(x, (bool, int, float, str, torch.dtype)) else id(x)
