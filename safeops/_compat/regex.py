"""Python's own parser of regular expressions, which it keeps private."""

import re
from importlib import import_module
from typing import Any

Item = tuple[str, Any]  # an operation's name, such as "LITERAL", and its argument

_parser = import_module("re._parser")
UNBOUNDED: int = _parser.MAXREPEAT


def parse(pattern: str) -> tuple[Any, int]:
    """Return its tree, and the flags that it sets for the whole pattern."""
    tree = _parser.parse(pattern)
    return tree, tree.state.flags & ~re.UNICODE


def items(tree: Any) -> list[Item]:
    return [(str(operation), argument) for operation, argument in tree]
