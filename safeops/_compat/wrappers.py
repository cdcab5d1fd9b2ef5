"""Sees through what training puts around a model: DDP, torch.compile, autocast and FSDP's hooks."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

# The attribute that holds the wrapped module, by the wrapper's class. Importing these is slow.
_INNER = {
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
}
_AUTOCAST = "torch.amp.autocast_mode"
_TRANSPARENT = ("torch._dynamo.", _AUTOCAST, "accelerate.utils.operations")


def wrapped_module(module: Any) -> Any:
    """The module inside one of torch's wrappers, or None if this isn't one."""
    for cls in type(module).__mro__:
        if cls.__name__ in _INNER and cls.__module__.startswith("torch."):
            return getattr(module, _INNER[cls.__name__])
    return None


def bare_module(module: Any) -> Any:
    while (inner := wrapped_module(module)) is not None:
        module = inner
    return module


class Forward(NamedTuple):
    is_replaced: bool  # by anything but its class's own, compiled or under autocast
    autocast: torch.dtype | None


def read_forward(module: nn.Module) -> Forward:
    """What a `forward` that was set on this instance does."""
    function, autocast = vars(module).get("forward"), None
    if function is None:
        return Forward(False, None)
    own = [vars(cls).get("forward") for cls in type(module).__mro__]
    while not any(function is forward for forward in own):
        if isinstance(function, MethodType) and function.__self__ is module:
            function = function.__func__
            continue
        # functools.wraps copies `__module__`, but not the globals.
        is_function = inspect.isfunction(function)
        home = (
            function.__globals__.get("__name__", "") if is_function else type(function).__module__
        )
        if not home.startswith(_TRANSPARENT) or "__wrapped__" not in vars(function):
            return Forward(True, autocast)
        if home == _AUTOCAST:
            context = inspect.getclosurevars(function).nonlocals["autocast_instance"]
            autocast = context.fast_dtype if context._enabled else None
        function = vars(function)["__wrapped__"]
    return Forward(False, autocast)


@contextmanager
def without_fsdp_hooks(modules: list[nn.Module]) -> Iterator[None]:
    """Their forward passes then neither gather nor reshard. The hooks come back in their order."""
    saved = []
    for hooks in (x for m in modules for x in (m._forward_pre_hooks, m._forward_hooks)):
        theirs = {key: hook for key, hook in hooks.items() if _is_fsdp_hook(hook)}
        saved.append((hooks, list(hooks), theirs))
    try:
        for hooks, _, theirs in saved:
            for key in theirs:
                del hooks[key]
        yield
    finally:
        for hooks, order, theirs in saved:
            merged = {**hooks, **theirs}
            hooks.clear()
            hooks.update({key: merged[key] for key in [*order, *merged] if key in merged})


def _is_fsdp_hook(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp")
