"""Registers ops with torch's dispatcher, and spots the calls that they can't serve."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from safeops._compat.frames import untraced

_library = torch.library.Library("safeops", "FRAGMENT")
_DEVICE_KEYS = (torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CPU)


def define_op(
    name: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    save: Callable[..., None],
    differentiate: Callable[..., tuple[Tensor | None, ...]],
) -> Callable[..., Any]:
    """`torch.library.custom_op` and its registrations, for an op that mutates nothing.

    For an op with many arguments, torch's wrappers take longer than launching its kernels.
    `save(ctx, inputs, outputs)` gets all arguments, and `differentiate` returns one for each.
    """
    schema = torch.library.infer_schema(run, mutates_args=())
    _library.define(name + schema, tags=[torch.Tag.pt2_compliant_tag])
    op: Callable[..., Any] = getattr(torch.ops.safeops, name).default
    defaults = [parameter.default for parameter in inspect.signature(run).parameters.values()]

    def below_autograd(keys: Any, *arguments: Any) -> Any:
        keys &= torch._C._after_autograd_keyset
        with torch._C._AutoDispatchBelowAutograd():
            if keys.highestPriorityTypeId() in _DEVICE_KEYS:  # no mode or subclass is listening
                return run(*arguments)
            return op.redispatch(keys, *arguments)  # type: ignore[attr-defined]

    def forward(ctx: Any, *arguments: Any) -> Any:
        *inputs, keys = arguments
        outputs = below_autograd(keys, *inputs)
        save(ctx, inputs, outputs)
        return outputs

    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return *differentiate(ctx, *gradients), None

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"safeops_{name}", (torch.autograd.Function,), methods)

    def with_autograd(keys: Any, *arguments: Any) -> Any:
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            if torch._C._are_functorch_transforms_active():
                raise NotImplementedError(
                    f"torch.func can't differentiate {name}. Use torch.autograd.grad or backward."
                )
            # The dispatcher drops trailing arguments that have their default values.
            return function.apply(*arguments, *defaults[len(arguments) :], keys)
        return below_autograd(keys, *arguments)

    _library.impl(name, untraced(run), "CompositeExplicitAutograd")
    _library.impl(name, untraced(with_autograd), "Autograd", with_keyset=True)
    torch.library.register_fake(f"safeops::{name}", fake, lib=_library)
    return op


def define_mutating_op(
    name: str, run: Callable[..., Any], fake: Callable[..., Any], mutates: Sequence[str]
) -> Callable[..., Any]:
    """`torch.library.custom_op` without its wrappers, for an op that has no gradient.

    It must get only detached tensors. `mutates` names the arguments that it writes, if any.
    """
    _library.define(
        name + torch.library.infer_schema(run, mutates_args=mutates),
        tags=[torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides],
    )
    places = [list(inspect.signature(run).parameters).index(name) for name in mutates]

    def call(*arguments: Any) -> Any:
        # So that autograd notices if it has saved one. Trailing defaults are dropped on the way.
        changed = [arguments[place] for place in places if place < len(arguments)]
        torch.autograd.graph.increment_version([x for x in changed if x is not None])
        return run(*arguments)

    _library.impl(name, untraced(call), "CompositeExplicitAutograd")
    torch.library.register_fake(f"safeops::{name}", fake, lib=_library)
    op: Callable[..., Any] = getattr(torch.ops.safeops, name).default
    return op
