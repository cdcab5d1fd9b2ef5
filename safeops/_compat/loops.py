"""torch's loop operators, and its pytrees."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

Leaves = list[Tensor]

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten


def tree_paths(tree: Any) -> list[str]:
    """How each leaf is reached, such as `['h'][0]`, in the order of `tree_flatten`."""
    return [_pytree.keystr(path) for path, _ in _pytree.tree_flatten_with_path(tree)[0]]


def scan(
    step: Callable[[Leaves, Leaves], tuple[Leaves, Leaves]], init: Leaves, xs: Leaves
) -> tuple[Leaves, Leaves]:
    carry, ys = torch._higher_order_ops.scan(step, init, xs)
    return carry, ys


def while_loop(
    cond: Callable[..., Tensor], body: Callable[..., Sequence[Tensor]], init: Leaves
) -> Leaves:
    return list(torch._higher_order_ops.while_loop(cond, body, tuple(init)))
