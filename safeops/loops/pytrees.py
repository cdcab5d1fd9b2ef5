"""Converts between the user's pytrees and the flat lists of tensors that the loops run on."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from safeops._checks import check_device
from safeops._compat.pytrees import tree_flatten, tree_paths, tree_unflatten

Leaves = list[Tensor]


class Structure:
    """A pytree of tensors and Nones, without its tensors."""

    def __init__(self, name: str, tree: Any) -> None:
        leaves, self.spec = tree_flatten(tree)
        self.paths = tree_paths(tree)
        for path, leaf in zip(self.paths, leaves, strict=True):
            if leaf is not None and not isinstance(leaf, Tensor):
                raise TypeError(
                    f"{name}{path} must be a tensor or None, got {type(leaf).__name__}. "
                    "Wrap a number in torch.tensor()."
                )
        self.present = [leaf is not None for leaf in leaves]
        self.tensor_paths = [path for i, path in enumerate(self.paths) if self.present[i]]

    def flatten(self, tree: Any) -> Leaves:
        return [leaf for leaf in tree_flatten(tree)[0] if leaf is not None]

    def unflatten(self, tensors: Leaves) -> Any:
        remaining = iter(tensors)
        return tree_unflatten([next(remaining) if x else None for x in self.present], self.spec)

    def flatten_like(self, name: str, tree: Any, owner: str, expected: Leaves) -> Leaves:
        """The tensors of `tree`, which must match `expected` in all but values and strides."""
        leaves, spec = tree_flatten(tree)
        if spec != self.spec:  # a dict's keys may come in another order
            paths = tree_paths(tree)
            if sorted(paths) != sorted(self.paths):
                raise ValueError(
                    f"{name} must have the structure of {owner}, {_outline(self.paths)}, "
                    f"got {_outline(paths)}. Return the same entries at every step."
                )
            leaves = [leaves[paths.index(path)] for path in self.paths]
        remaining = iter(expected)
        for path, leaf, present in zip(self.paths, leaves, self.present, strict=True):
            _check_like(name + path, leaf, owner + path, next(remaining) if present else None)
        return [leaf for leaf in leaves if leaf is not None]


def _outline(paths: list[str]) -> str:
    if paths == [""]:
        return "a single value"
    return "entries " + ", ".join(paths) if paths else "no entries"


def _check_like(name: str, x: object, owner: str, expected: Tensor | None) -> None:
    if expected is None:
        if x is not None:
            raise TypeError(
                f"{name} must be None like {owner}, got {type(x).__name__}. Start from a tensor."
            )
    elif not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor like {owner}, got {type(x).__name__}.")
    elif x.shape != expected.shape:
        raise ValueError(
            f"{name} must be {shape_text(expected.shape)} like {owner}, got {shape_text(x.shape)}. "
            "Give it the same shape before and after every step."
        )
    elif x.dtype != expected.dtype:
        raise TypeError(
            f"{name} must be {expected.dtype} like {owner}, got {x.dtype}. Convert it with .to()."
        )
    else:
        check_device(name, x, owner, expected.device)


def copies(tensors: Sequence[Tensor]) -> Leaves:
    """New, contiguous tensors, which is what the loops return both eager and compiled.

    torch's operators refuse tensors that alias each other, and a carry whose strides change.
    """
    return [x.clone(memory_format=torch.contiguous_format) for x in tensors]


def shape_text(shape: Sequence[int]) -> str:
    """A shape for an error message. Use it nowhere else, since it specializes symbolic sizes."""
    return str([operator.index(size) for size in shape])
