"""Finds the user's source lines, and shows them and dynamo's names as the user wrote them."""

import linecache
import re
import site
import sysconfig
from enum import IntEnum
from functools import cache
from inspect import currentframe
from pathlib import Path
from traceback import walk_stack

import torch

from safeops._compat.graphs import Line


class Owner(IntEnum):
    """Whose code a file holds, in order of nearness to the user."""

    TORCH = 0
    SAFEOPS = 1
    LIBRARY = 2
    USER = 3


_REWRITES = [
    (r"___(?:as_tensor|from_numpy)\((.*?)\)(?:\.item\(\))?$", r"\1"),
    (r"\bG\['__import_(\w+)'\]", lambda match: match[1].replace("_dot_", ".")),
    (r"\b[LG]\['(\w+)'\]", r"\1"),
    (r"\._(?:modules|parameters|buffers)\['(\d+)'\]", r"[\1]"),
    (r"\.(?:_modules|_parameters|_buffers|__dict__)\['(\w+)'\]", r".\1"),
]


def plain_name(source: str) -> str:
    """Turn one of dynamo's source expressions into the Python that it stands for.

    >>> plain_name("L['self']._modules['layers']._modules['0']._buffers['slots']")
    'self.layers[0].slots'
    """
    for pattern, replacement in _REWRITES:
        source = re.sub(pattern, replacement, source)  # type: ignore[call-overload]
    return source


@cache
def owner_of(file: str) -> Owner:
    if file.startswith("<eval_with_key>"):  # an fx graph's code
        return Owner.TORCH
    path = Path(file).resolve()
    if path.is_relative_to(Path(torch.__file__).resolve().parent):
        return Owner.TORCH
    if path.is_relative_to(Path(__file__).resolve().parents[1]):
        return Owner.SAFEOPS
    roots = [sysconfig.get_path(name) for name in ("stdlib", "scripts")]
    roots += [*site.getsitepackages(), site.getusersitepackages()]
    installed = any(path.is_relative_to(Path(root).resolve()) for root in roots)
    return Owner.LIBRARY if installed or file.startswith("<frozen ") else Owner.USER


def innermost(stack: list[Line], least: Owner) -> Line | None:
    return next(((file, n) for file, n in reversed(stack) if owner_of(file) >= least), None)


def locate(stack: list[Line]) -> list[Line]:
    """The user's innermost line, followed by a library's line if the stack goes on into one.

    `stack` comes from tracing, so it starts at the compiled function. If it has no line of the
    user's, we look among that function's callers, which are still running.
    """
    if (user := innermost(stack, Owner.USER)) is None:
        callers = [(frame.f_code.co_filename, n or 0) for frame, n in walk_stack(currentframe())]
        user = innermost(callers[::-1], Owner.USER)
    library = innermost(stack, Owner.LIBRARY)
    return list(dict.fromkeys(line for line in (user, library) if line is not None))


def show(line: Line) -> str:
    file, number = line
    text = linecache.getline(file, number).strip()
    return f"{printable(file)}:{number}" + f": {shorten(text)}" * bool(text)


def printable(text: str, keep: str = "") -> str:
    """Escape the control characters that a terminal would obey, except for those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def shorten(text: str, most: int = 200) -> str:
    """Make the text one printable line of at most `most` characters."""
    text = printable(" ".join(text.split()))
    return text if len(text) <= most else text[: most - 1] + "…"
