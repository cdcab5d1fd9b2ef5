"""Starts a script or a module as `python` does, and describes how it failed."""

import builtins
import pkgutil
import runpy
import sys
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple, cast

from safeops.diagnostics.places import printable

_LAUNCHERS = ("safeops.diagnostics.endings", __name__, runpy.__name__)


class Program(NamedTuple):
    command: Sequence[str]  # its name, and its arguments
    is_module: bool


def is_importable(package: str) -> bool:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return bool(package) and find_spec(package) is not None
    finally:
        del sys.path[0]


def run(program: Program, undo: ExitStack) -> None:
    """Its `__main__`, arguments and path stay until `undo` is closed, for its threads' sake."""
    undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
    undo.callback(setattr, sys, "argv", sys.argv)
    undo.callback(setattr, sys, "path", sys.path)
    sys.modules["__main__"] = main = ModuleType("__main__")
    sys.argv, name = list(program.command), program.command[0]
    path = Path(name).absolute()
    # The interpreter calls this for -m, a folder and a zip file. `run_module` and `run_path` take
    # `__main__` away again at the program's last line.
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    vars(main).update(__builtins__=builtins)
    if program.is_module:
        sys.path = [str(Path.cwd()), *sys.path]
        run_as_main(name)
    elif pkgutil.get_importer(str(path)) is not None:
        sys.path = [str(path), *sys.path]
        run_as_main("__main__", alter_argv=False)
    else:
        sys.path = [str(path.resolve().parent), *sys.path]
        if path.suffix == ".pyc":
            main.__loader__ = SourcelessFileLoader("__main__", str(path))
            code = main.__loader__.get_code("__main__")
        else:
            main.__loader__ = SourceFileLoader("__main__", str(path))
            code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
        vars(main).update(__file__=str(path), __cached__=None)
        exec(cast(CodeType, code), vars(main))


def describe_failure(error: BaseException) -> str:
    """A traceback that starts in the program, or the status that it exited with."""
    if isinstance(error, SystemExit):
        return printable(f"The program exited with {error.code!r}.") + "\n"
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in _LAUNCHERS:
        frames = frames.tb_next
    return printable("".join(traceback.format_exception(type(error), error, frames)), keep="\n\t")
