"""Finds the Python behind a graph's custom ops and Triton kernels."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple


class CustomOp(NamedTuple):
    name: str
    schema: str
    mutates: list[str]
    function: Callable[..., Any]
    fake: Callable[..., Any] | None
    backward: Callable[..., Any] | None
    setup_context: Callable[..., Any] | None


def custom_op(op: Any) -> CustomOp | None:
    """Its parts, if `torch.library.custom_op` made it."""
    overload = getattr(op, "default", op)
    made = import_module("torch._library.custom_ops").OPDEFS.get(overload._schema.name)
    if made is None:
        return None
    mutates = [x.name for x in overload._schema.arguments if x.is_write]
    functions = made._init_fn, made._abstract_fn, made._backward_fn, made._setup_context_fn
    return CustomOp(made._qualname, made._schema, mutates, *functions)


def triton_kernel(kernel_index: int, constants_index: int) -> tuple[Any, dict[str, Any]]:
    """The kernel that a graph's node launches, and the arguments that the node leaves out."""
    table = import_module("torch._higher_order_ops.triton_kernel_wrap").kernel_side_table
    return table.get_kernel(kernel_index), table.get_constant_args(constants_index)
