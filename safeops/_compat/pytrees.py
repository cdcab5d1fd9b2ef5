"""Registers our types with torch's pytrees, so that they can be exported and saved."""

import dataclasses
from typing import Any, NamedTuple

import torch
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
