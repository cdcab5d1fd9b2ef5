"""The command safeops-check, which runs a program under `watch` and prints the report."""

import json
import os
import sys
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from io import StringIO
from pathlib import Path

from safeops.diagnostics import program
from safeops.diagnostics.compare.repro import Repros
from safeops.diagnostics.program import Output
from safeops.diagnostics.report import Recorder
from safeops.diagnostics.source import printable
from safeops.diagnostics.watcher import Watcher

FOUND, INCOMPLETE, FAILED = 1, 3, 4  # exit statuses; argparse has 2


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)


def _folder(text: str) -> Path:
    if not text or Path(text).is_file():
        raise ArgumentTypeError(f"must be a folder that can be written, got {text!r}")
    return Path(text)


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
    add("--compare", action="store_true", help="check results and gradients against eager (slow)")
    add(
        "--repro", type=_folder, metavar="DIR", help="compare, and write a script for each mismatch"
    )
    add("--repro-data", action="store_true", help="give those scripts your real inputs and weights")
    add("--max-nodes", type=_count, default=2000, metavar="N", help="stop a loop past N operations")
    add("--json", action="store_true", help="print JSON; the program's own output goes to stderr")
    add("--show-code", action="store_true", help="print the generated Triton or C++")
    add("--code-dir", type=_folder, metavar="DIR", help="save it in this folder")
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
    name = options.command[0]
    if options.module is None and not Path(name).exists():
        parser.error(f"there is no script {name!r}")
    if options.module is not None and not program.is_importable(name.partition(".")[0]):
        parser.error(f"there is no module {name!r}")
    if options.repro_data and options.repro is None:
        parser.error("--repro-data needs --repro")
    options.code_dir = _make_folder(parser, "--code-dir", options.code_dir)
    options.repro = _make_folder(parser, "--repro", options.repro)
    return options


def _make_folder(parser: ArgumentParser, flag: str, folder: Path | None) -> Path | None:
    if folder is not None:
        folder = folder.resolve()  # the program may change directory
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"{flag} must be a folder that can be written: {error}")
        if not os.access(folder, os.W_OK):
            parser.error(f"{flag} must be a folder that can be written, got {str(folder)!r}")
    return folder


def _save_code(recorder: Recorder, folder: Path) -> None:
    """Copy inductor's files. It names each by its content, so no other file is overwritten."""
    files = dict(recorder.code)  # a daemon thread may still be adding to it
    try:
        folder.mkdir(parents=True, exist_ok=True)  # the program may have removed it
        for path, code in files.items():
            (folder / path.name).write_text(code, encoding="utf-8")
    except OSError as error:
        recorder.mark_unchecked(
            "code_paths", f"the code couldn't be saved in --code-dir ({error})."
        )
    else:
        recorder.code = {folder / path.name: code for path, code in files.items()}
        recorder.report.code_paths[:] = recorder.code


def _render_code(files: dict[Path, str], *, terminal: bool) -> str:
    from rich.console import Console
    from rich.syntax import Syntax
    from rich.text import Text

    console = Console(file=(shown := StringIO()), force_terminal=terminal or None, soft_wrap=True)
    for path, code in files.items():
        console.print(Text(f"# {printable(str(path))}", style="bold"))
        # Kernels are strings in a Python file: Triton in Python, or C++.
        for n, part in enumerate(printable(code, keep="\n\t").split("'''")):
            language = "cpp" if n % 2 and "#include" in part else "python"
            text = Syntax("", language, theme="ansi_dark").highlight(part)
            if not part.endswith("\n"):
                text.remove_suffix("\n")  # the lexer's
            console.print(Text("'''" * (n > 0)) + text, end="")
        console.print()
    return shown.getvalue()


def _report(
    options: Namespace, recorder: Recorder, stdout: Output, stderr: Output, failed: bool
) -> int:
    report = recorder.report
    if options.code_dir is not None:
        _save_code(recorder, options.code_dir)
    if options.show_code:
        output = stderr if options.json else stdout
        output.write(_render_code(dict(recorder.code), terminal=output.is_terminal))
    if options.json:
        text = json.dumps(report.to_dict() | {"program_failed": failed}, indent=1) + "\n"
    else:
        text = f"\n{report}" + " The program didn't finish." * failed + "\n"
    incomplete = bool(report.unchecked)
    if not stdout.write(text):
        stderr.write(f"safeops-check: stdout can't be written, so here is the report.\n{text}")
        incomplete |= options.json  # whatever reads the JSON has none
    return FOUND if report.findings else FAILED if failed else INCOMPLETE if incomplete else 0


def main(argv: Sequence[str] | None = None) -> int:
    """Run safeops-check, and return its exit status.

    Without `argv` this is the command, and it follows the program until the process exits. With
    `argv` the process is the caller's, so its threads, signals and exit handlers are left alone.
    """
    options = _parse(argv)
    program.fill_standard_descriptors()
    program.flush_standard_streams()
    stdout, stderr = Output(sys.stdout), Output(sys.stderr)
    hooks, undo = ExitStack(), ExitStack()
    undo.callback(stdout.close)
    undo.callback(stderr.close)
    if options.json:  # send the program's stdout to stderr, also for C code and child processes
        if argv is not None:
            undo.callback(os.close, saved := os.dup(1))
            undo.callback(os.dup2, saved, 1)
        os.dup2(2, 1)
    repros = options.repro and Repros(options.repro, options.repro_data)
    recorder = Watcher(hooks, options.compare, options.max_nodes, repros).recorder

    def report(failed: bool) -> int:
        hooks.close()
        try:
            return _report(options, recorder, stdout, stderr, failed)
        except KeyboardInterrupt:  # as when a pager has stopped reading
            return FOUND if recorder.report.findings else FAILED

    supervisor = program.Supervisor(recorder, stderr, report)
    start = partial(program.run, options.command, options.module is not None, undo)
    if argv is not None:
        with undo:
            return supervisor.follow(start)
    if hasattr(os, "register_at_fork"):  # our copies would keep a pipe open after a child detaches
        for output in (stdout, stderr):
            os.register_at_fork(after_in_child=output.close)
    return supervisor.follow_to_exit(start)
