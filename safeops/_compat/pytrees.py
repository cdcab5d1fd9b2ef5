"""torch's pytrees, and the registration of our types there, so that they export and save."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree

from safeops._compat.intercept import expected_spec

tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten


def tree_paths(tree: Any) -> list[str]:
    """How each leaf is reached, such as `['h'][0]`, in the order of `tree_flatten`."""
    return [_pytree.keystr(path) for path, _ in _pytree.tree_flatten_with_path(tree)[0]]


class _Format1(list[str]):
    """The names of a dataclass's fields, in a program that was saved in format 1."""


def _dump(present: list[str]) -> Any:
    return json.dumps(present) if isinstance(present, _Format1) else present


def _load(dumped: Any) -> list[str]:
    return _Format1(json.loads(dumped)) if isinstance(dumped, str) else list(dumped)


def _is_format_1(spec: Any) -> bool:
    if spec is None:
        return False
    return isinstance(spec.context, _Format1) or any(map(_is_format_1, spec.children()))


def register_dataclass(
    cls: type[Any], serialized_name: str, since_format_2: Sequence[str] = ()
) -> None:
    """Make a dataclass a pytree whose structure names only the fields that aren't None.

    torch's own registration also records the fields that are None, so adding an optional field
    would make saved exports reject their inputs. A program saved in format 1 has no input for
    the fields in `since_format_2`, so it isn't given them.
    """
    names = [field.name for field in dataclasses.fields(cls)]

    def flatten(value: Any) -> tuple[list[Any], list[str]]:
        present = [name for name in names if getattr(value, name) is not None]
        if any(name in since_format_2 for name in present) and _is_format_1(expected_spec()):
            present = [name for name in present if name not in since_format_2]
        return [getattr(value, name) for name in present], present

    def flatten_with_keys(value: Any) -> tuple[list[tuple[Any, Any]], list[str]]:
        leaves, present = flatten(value)
        return list(zip(map(_pytree.GetAttrKey, present), leaves, strict=True)), present

    _pytree.register_pytree_node(
        cls,
        flatten,
        lambda leaves, present: cls(**dict(zip(present, leaves, strict=True))),
        serialized_type_name=serialized_name,
        to_dumpable_context=_dump,
        from_dumpable_context=_load,
        flatten_with_keys_fn=flatten_with_keys,
    )
    torch.serialization.add_safe_globals([cls])  # a saved export holds its example inputs


def register_namedtuple(cls: type[NamedTuple], serialized_name: str) -> None:
    """Let torch.export.save name this type."""
    _pytree._register_namedtuple(cls, serialized_type_name=serialized_name)
    torch.serialization.add_safe_globals([cls])
