"""safeops-check: runs a script under `watch`, and reports."""

import atexit
import json
import os
import runpy
import shutil
import sys
import traceback
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib.util import find_spec
from pathlib import Path

from safeops.diagnostics.places import SAFEOPS, owner_of
from safeops.diagnostics.report import Report, UnrolledLoopError
from safeops.diagnostics.watcher import watch

FOUND, INCOMPLETE, FAILED = 1, 3, 4  # exit statuses; argparse has 2


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="safeops-check",
        usage="%(prog)s [options] (script.py | -m module) [its arguments]",
        description="Run a program, and name the faults in what torch.compile does with it.",
        epilog="Exit status: 0 clean, 1 a finding, 2 bad usage, 3 a check was incomplete, "
        "4 the program failed.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--compare", action="store_true", help="check every compiled call against eager (slow)")
    add("--max-nodes", type=_count, default=2000, metavar="N", help="stop a loop past N operations")
    add("--json", action="store_true", help="print JSON; the program's own output goes to stderr")
    add("--show-code", action="store_true", help="print the generated Triton or C++")
    add("--code-dir", type=Path, metavar="DIR", help="save it in this folder")
    add("-m", dest="module", nargs=REMAINDER, help="run a module, as python -m does")
    add("script", nargs=REMAINDER, help="the program, and then its arguments")
    return parser


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = build_parser()
    options = parser.parse_args(argv)
    # Everything after the program is its own, but argparse hands a `--` on to the positional.
    options.command = (options.module or []) + options.script
    if options.module is None and options.command[:1] == ["--"]:
        del options.command[0]
    if not options.command:
        parser.error("expected a script, or -m and a module")
    program = options.command[0]
    if options.module is None and not Path(program).exists():
        parser.error(f"there is no script {program!r}")
    if options.module is not None and not _is_importable(program.partition(".")[0]):
        parser.error(f"there is no module {program!r}")
    if options.code_dir is not None:
        options.code_dir = options.code_dir.resolve()  # the program may change directory
        try:
            options.code_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--code-dir must be a folder that can be written: {error}")
        if not os.access(options.code_dir, os.W_OK):
            parser.error(f"--code-dir must be a folder that can be written, got {options.code_dir}")
    return options


def _is_importable(package: str) -> bool:
    with _as_python([], Path.cwd()):
        return bool(package) and find_spec(package) is not None


@contextmanager
def _as_python(argv: list[str], folder: Path) -> Iterator[None]:
    earlier = sys.argv, sys.path[:]
    sys.argv, sys.path[:] = list(argv), [str(folder), *sys.path]
    try:
        yield
    finally:
        sys.argv, sys.path[:] = earlier


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """Also that of C code and of child processes."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _run(options: Namespace) -> bool:
    """Whether the program ended well."""
    program = options.command[0]
    try:
        if options.module is not None:
            with _as_python(options.command, Path.cwd()):
                runpy.run_module(program, run_name="__main__", alter_sys=True)
        else:
            with _as_python(options.command, Path(program).resolve().parent):
                runpy.run_path(str(Path(program).absolute()), run_name="__main__")
    except SystemExit as stop:
        if stop.code not in (None, 0):
            print(f"The program exited with {stop.code!r}.", file=sys.stderr)
            return False
    except UnrolledLoopError:  # the report has it
        return False
    except BaseException as error:  # after Ctrl-C too, the findings so far are wanted
        frames = error.__traceback__
        while frames is not None and _is_ours(frames.tb_frame.f_code.co_filename):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return False
    return True


def _is_ours(file: str) -> bool:
    return owner_of(file) == SAFEOPS or "runpy" in file


def _save_code(report: Report, folder: Path) -> None:
    """Inductor names a file by its content, so no other file is overwritten."""
    report.code_paths[:] = [Path(shutil.copy(path, folder)) for path in report.code_paths]


def _show_code(report: Report, *, stderr: bool) -> None:
    from rich.console import Console
    from rich.syntax import Syntax
    from rich.text import Text

    console = Console(stderr=stderr, soft_wrap=True)
    for path in report.code_paths:
        console.print(Text(f"# {path}", style="bold"))
        code = path.read_text(encoding="utf-8")
        # Kernels are strings in a Python file: Triton in Python, or C++.
        for n, part in enumerate(code.split("'''")):
            language = "cpp" if n % 2 and "#include" in part else "python"
            text = Syntax("", language, theme="ansi_dark").highlight(part)
            if not part.endswith("\n"):
                text.remove_suffix("\n")  # the lexer's
            console.print(Text("'''" * (n > 0)) + text, end="")
        console.print()


def main(argv: Sequence[str] | None = None) -> int:
    options = _parse(argv)
    with (
        _output_to_stderr() if options.json else nullcontext(),
        watch(options.compare, options.max_nodes) as report,
    ):
        ended_well = _run(options)
    if options.code_dir is not None:
        _save_code(report, options.code_dir)
    if options.show_code:
        _show_code(report, stderr=options.json)
    if options.json:
        print(json.dumps(report.to_dict() | {"program_failed": not ended_well}, indent=1))
        sys.stdout.flush()
        atexit.register(os.dup2, 2, 1)  # before the program's own handlers, which may print
    else:
        print(f"\n{report}" + " The program didn't finish." * (not ended_well))
    if report.findings:
        return FOUND
    return FAILED if not ended_well else INCOMPLETE if report.unchecked else 0
