"""Every use of a private torch name."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _pytree


def register_dataclass(cls: type[Any], serialized_name: str) -> None:
    """Make a dataclass a pytree whose structure names only the fields that aren't None.

    torch's own registration also records the fields that are None, so adding an optional field
    would make saved exports reject their inputs.
    """
    names = [field.name for field in dataclasses.fields(cls)]

    def flatten(value: Any) -> tuple[list[Any], list[str]]:
        present = [name for name in names if getattr(value, name) is not None]
        return [getattr(value, name) for name in present], present

    def flatten_with_keys(value: Any) -> tuple[list[tuple[Any, Any]], list[str]]:
        leaves, present = flatten(value)
        return list(zip(map(_pytree.GetAttrKey, present), leaves, strict=True)), present

    _pytree.register_pytree_node(
        cls,
        flatten,
        lambda leaves, present: cls(**dict(zip(present, leaves, strict=True))),
        serialized_type_name=serialized_name,
        flatten_with_keys_fn=flatten_with_keys,
    )
    torch.serialization.add_safe_globals([cls])  # a saved export holds its example inputs


def register_namedtuple(cls: type[NamedTuple], serialized_name: str) -> None:
    """Let torch.export.save name this type."""
    _pytree._register_namedtuple(cls, serialized_type_name=serialized_name)
    torch.serialization.add_safe_globals([cls])


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def alias_module(module: nn.Module, **children: nn.Module) -> Any:
    """A second module object over the same weights, hooks and children, except those given."""
    alias = copy.copy(module)
    if children:
        alias._modules = module._modules | children
    return alias


def in_forward_mode_ad() -> bool:
    return forward_ad._current_level >= 0


class ModuleWithExactBuffers(nn.Module):
    """Its `exact_buffers` follow a move between devices, but no cast and no `to_empty`."""

    exact_buffers: ClassVar[tuple[str, ...]] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = {name: self.get_buffer(name) for name in self.exact_buffers}
        nn.Module._apply(self, fn, recurse)
        for name, old in before.items():
            device = self.get_buffer(name).device
            kept = torch.zeros_like(old, device=device) if old.is_meta else old.to(device)
            setattr(self, name, kept)
        return self


def _allow_scalar_outputs() -> bool:
    """Let the graph being traced call .item(), as fullgraph=True does and scan's lowering needs."""
    context = torch._guards.TracingContext.try_get()
    if context is not None and context.fake_mode is not None:
        shapes = context.fake_mode.shape_env
        if shapes is not None:
            shapes.settings = dataclasses.replace(shapes.settings, allow_scalar_outputs=True)
    return True


# What torch.compiler.assume_constant_result does, without its second-long import of dynamo:
# dynamo runs the function while tracing, rather than tracing into it.
_allow_scalar_outputs._dynamo_marked_constant = True  # type: ignore[attr-defined]


def scan(
    step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], carry: Tensor, xs: Tensor
) -> tuple[Tensor, Tensor]:
    """torch's scan operator along axis 0, which must not be empty, with or without fullgraph."""
    if torch.compiler.is_dynamo_compiling():
        _allow_scalar_outputs()
    carry, ys = torch._higher_order_ops.scan(step, carry, xs)
    return carry, ys
