"""Finds the user's source lines, and shows them and dynamo's names as the user wrote them."""

import linecache
import re
import site
import sys
import sysconfig
from collections.abc import Mapping
from enum import IntEnum
from functools import cache, partial
from inspect import currentframe, isroutine
from pathlib import Path
from traceback import walk_stack
from types import CodeType, FunctionType, ModuleType
from typing import Any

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


def function_name(code: CodeType, variables: Mapping[str, Any]) -> str:
    """As the user knows it, also for dynamo's own wrappers and for what follows a graph break."""
    if code.co_name == "inner" and owner_of(code.co_filename) == Owner.TORCH and "fn" in variables:
        wrapped = variables["fn"].func if isinstance(variables["fn"], partial) else variables["fn"]
        return wrapped.__name__ if isroutine(wrapped) else type(wrapped).__name__
    return re.sub(r"^torch_dynamo_resume_in_|_at_\d+$", "", code.co_name)


def _installed() -> list[Path]:
    roots = [sysconfig.get_path(name) for name in ("stdlib", "scripts")]
    return [
        Path(x).resolve() for x in [*roots, *site.getsitepackages(), site.getusersitepackages()]
    ]


@cache
def owner_of(file: str) -> Owner:
    if file.startswith("<eval_with_key>"):  # an fx graph's code
        return Owner.TORCH
    path = Path(file).resolve()
    if path.is_relative_to(Path(torch.__file__).resolve().parent):
        return Owner.TORCH
    if path.is_relative_to(Path(__file__).resolve().parents[1]):
        return Owner.SAFEOPS
    installed = any(map(path.is_relative_to, _installed()))
    return Owner.LIBRARY if installed or file.startswith("<frozen ") else Owner.USER


def is_users(x: object) -> bool:
    """Whether it is a Python function or a module of the user's."""
    file = getattr(x, "__file__", None) if isinstance(x, ModuleType) else None
    file = x.__code__.co_filename if isinstance(x, FunctionType) else file
    return file is not None and owner_of(file) == Owner.USER


def library_of(where: list[Line]) -> str | None:
    """The third-party package that the last of these lines is in, if it is in one."""
    if not where or owner_of(file := where[-1][0]) != Owner.LIBRARY:
        return None
    path = Path(file).resolve()
    roots = [root for root in _installed() if path.is_relative_to(root)]
    name = path.relative_to(max(roots)).parts[0].removesuffix(".py") if roots else None
    return None if name in sys.stdlib_module_names else name


def callers() -> list[Line]:
    return [(frame.f_code.co_filename, n or 0) for frame, n in walk_stack(currentframe())][::-1]


def scope_of(code: CodeType) -> dict[str, Any]:
    """The locals and globals, as dynamo's sources name them, of the running call of this code."""
    for frame, _ in walk_stack(currentframe()):
        if (frame.f_code.co_name, frame.f_code.co_filename) == (code.co_name, code.co_filename):
            return {"L": frame.f_locals, "G": frame.f_globals}
    raise LookupError(f"no frame of {code.co_name} called its graph")


def innermost(stack: list[Line], least: Owner) -> Line | None:
    return next(((file, n) for file, n in reversed(stack) if owner_of(file) >= least), None)


def locate(stack: list[Line]) -> list[Line]:
    """The user's innermost line, followed by a library's line if the stack goes on into one.

    `stack` comes from tracing, so it starts at the compiled function. If it has no line of the
    user's, we look among that function's callers, which are still running.
    """
    if (user := innermost(stack, Owner.USER)) is None:
        user = innermost(callers(), Owner.USER)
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
