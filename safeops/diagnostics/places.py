"""Names and source lines, as the user wrote them."""

import inspect
import linecache
import re
import site
import sysconfig
from functools import cache
from pathlib import Path

import torch

from safeops._compat.graphs import Line

TORCH, SAFEOPS, LIBRARY, USER = range(4)  # whose a file is

_REWRITES = [
    (r"___(?:as_tensor|from_numpy)\((.*?)\)(?:\.item\(\))?$", r"\1"),
    (r"\bG\['__import_(\w+)'\]", lambda match: match[1].replace("_dot_", ".")),
    (r"\b[LG]\['(\w+)'\]", r"\1"),
    (r"\._(?:modules|parameters|buffers)\['(\d+)'\]", r"[\1]"),
    (r"\.(?:_modules|_parameters|_buffers|__dict__)\['(\w+)'\]", r".\1"),
]


def plain_name(source: str) -> str:
    """
    >>> plain_name("L['self']._modules['layers']._modules['0']._buffers['slots']")
    'self.layers[0].slots'
    """
    for pattern, replacement in _REWRITES:
        source = re.sub(pattern, replacement, source)  # type: ignore[call-overload]
    return source


@cache
def owner_of(file: str) -> int:
    if file.startswith("<eval_with_key>"):  # an fx graph's code
        return TORCH
    path = Path(file).resolve()
    if path.is_relative_to(Path(torch.__file__).resolve().parent):
        return TORCH
    if path.is_relative_to(Path(__file__).resolve().parents[1]):
        return SAFEOPS
    roots = [sysconfig.get_path(name) for name in ("stdlib", "scripts")]
    roots += [*site.getsitepackages(), site.getusersitepackages()]
    installed = any(path.is_relative_to(Path(root).resolve()) for root in roots)
    return LIBRARY if installed or file.startswith("<frozen ") else USER


def live_stack() -> list[Line]:
    lines, frame = [], inspect.currentframe()
    while frame is not None:
        lines.append((frame.f_code.co_filename, frame.f_lineno or 0))
        frame = frame.f_back
    return lines[::-1]


def innermost(stack: list[Line], least: int) -> Line | None:
    return next((line for line in reversed(stack) if owner_of(line[0]) >= least), None)


def locate(stack: list[Line]) -> list[Line]:
    """The user's innermost line, and then a library's if the matter lies deeper, in one.

    `stack` is from tracing, so it starts at the compiled function. Its callers are still running.
    """
    user = innermost(stack, USER) or innermost(live_stack(), USER)
    library = innermost(stack, LIBRARY)
    return list(dict.fromkeys(line for line in (user, library) if line is not None))


def show(line: Line) -> str:
    text = linecache.getline(*line).strip()
    return f"{printable(line[0])}:{line[1]}" + f": {shorten(text)}" * bool(text)


def printable(text: str, keep: str = "") -> str:
    """With each control character that a terminal would obey spelt out, but for those in `keep`."""
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


def shorten(text: str, most: int = 200) -> str:
    """Printable, and on one line."""
    text = printable(" ".join(text.split()))
    return text if len(text) <= most else text[: most - 1] + "…"
