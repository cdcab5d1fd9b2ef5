"""Every use of a private torch name."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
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


def register_namedtuple(cls: type[NamedTuple], serialized_name: str) -> None:
    """Let torch.export.save name this type."""
    _pytree._register_namedtuple(cls, serialized_type_name=serialized_name)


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
