"""Steers dynamo, and tells when a module has changed in a way that a CUDA graph wouldn't follow."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

# Modules keep these for training, or for themselves. None changes what a forward pass computes.
_IGNORED = {"training", "gradient_checkpointing", "_is_hf_initialized", "_modules"}
_IGNORED |= {"_require_grads_hooks", "_backward_hooks", "_backward_pre_hooks"}
_IGNORED |= {"_is_full_backward_hook"}


def mark_dynamic(x: Tensor, axis: int) -> None:
    torch._dynamo.maybe_mark_dynamic(x, axis)


def sharing_graphs() -> AbstractContextManager[Any]:
    """For one compiled function that serves many modules: any number, with or without hooks."""
    config: Any = torch._dynamo.config
    limits = {"recompile_limit": 2**30, "accumulated_recompile_limit": 2**30}
    return cast(
        AbstractContextManager[Any], config.patch(skip_nnmodule_hook_guards=False, **limits)
    )


def is_graph_break(error: Exception) -> bool:
    return isinstance(error, (torch._dynamo.exc.Unsupported, torch._dynamo.exc.UserError))


@contextmanager
def own_cublas_workspace() -> Iterator[None]:
    """Around a capture, this puts cuBLAS's workspace in the graph's pool, as inductor does.

    Otherwise the graph would use one that any later capture of inductor's frees.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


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
    if isinstance(x, dict) and not x:  # Most attributes are empty tables of hooks.
        return False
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
