"""How a call of a module runs: which hooks it has, and whether it goes through torch.compile."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from safeops._compat.frames import skipped

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def hooks_of(module: nn.Module) -> dict[str, dict[int, Any]]:
    """The hooks that a call runs, its own and all modules', for each kind that it has any of."""
    found = {kind: vars(module).get(kind) for kind in _HOOKS}
    found |= {f"_global{kind}": getattr(nn.modules.module, f"_global{kind}") for kind in _HOOKS}
    return {kind: hooks for kind, hooks in found.items() if hooks}


def hooks_registered() -> int:
    """How many hooks this process has ever registered."""
    return RemovableHandle.next_id


def is_compiled_module(wrapper: nn.Module) -> bool:
    """Whether torch.compile made this wrapper. `torch.compiler.disable` makes the same class."""
    return isinstance(vars(wrapper).get("dynamo_ctx"), torch._dynamo.eval_frame.OptimizeContext)


@skipped
def is_in_compiled_call() -> bool:
    return torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def probe_calls(module: nn.Module, heard: Callable[[nn.Module, bool], None]) -> None:
    """Call `heard(module, is_compiled)` before each call of the module, until `remove_probe`.

    A hook would be saved and copied with the module. This slot, which `Module.compile` uses, isn't.
    """
    if module._compiled_call_impl is None:
        vars(module)["_compiled_call_impl"] = _Probe(module, heard)


def remove_probe(module: nn.Module) -> None:
    if isinstance(vars(module).get("_compiled_call_impl"), _Probe):
        del vars(module)["_compiled_call_impl"]


class _Probe:
    def __init__(self, module: nn.Module, heard: Callable[[nn.Module, bool], None]) -> None:
        self.module, self.heard = weakref.ref(module), heard

    @skipped
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = sys._getframe(1).f_locals["self"]  # a shallow copy of ours has the probe too
        self._announce(module, is_in_compiled_call())
        return module._call_impl(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # some modules save the slot all the same, as LSTM does

    @partial(skipped, recursive=True)
    def _announce(self, module: nn.Module, is_compiled: bool) -> None:
        if module is self.module():
            self.heard(module, is_compiled)
        else:
            remove_probe(module)
