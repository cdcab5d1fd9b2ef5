"""Python's own parser of regular expressions, which it keeps private."""

import re
from importlib import import_module
from typing import Any

Item = tuple[str, Any]  # an operation's name, such as "LITERAL", and its argument

_parser = import_module("re._parser")
UNBOUNDED: int = _parser.MAXREPEAT


def parse(pattern: str) -> tuple[Any, int]:
    """Return its tree, and the flags of the whole pattern. `re.ASCII` is one of them."""
    tree = _parser.parse(pattern, re.ASCII)
    return tree, tree.state.flags


def set_counts(tree: Any, index: int, least: int, most: int) -> None:
    """Change how often the repeat at `index` may match."""
    operation, (_, _, body) = tree[index]
    tree[index], tree.width = (operation, (least, most, body)), None


def items(tree: Any) -> list[Item]:
    return [(str(operation), argument) for operation, argument in tree]
