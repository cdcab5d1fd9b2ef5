"""safeops-check: runs a script under `watch`, and reports."""

import json
import os
import sys
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from safeops.diagnostics import generated
from safeops.diagnostics.endings import Ending
from safeops.diagnostics.output import Output, fill_standard_descriptors, flush_standard_streams
from safeops.diagnostics.program import Program, is_importable, run
from safeops.diagnostics.report import Recorder
from safeops.diagnostics.watcher import attach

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
    if options.module is not None and not is_importable(program.partition(".")[0]):
        parser.error(f"there is no module {program!r}")
    if options.code_dir is not None:
        options.code_dir = options.code_dir.resolve()  # the program may change directory
        try:
            options.code_dir.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            parser.error(f"--code-dir must be a folder that can be written: {error}")
        if not os.access(folder := str(options.code_dir), os.W_OK):
            parser.error(f"--code-dir must be a folder that can be written, got {folder!r}")
    return options


def _report(
    options: Namespace, recorder: Recorder, stdout: Output, stderr: Output, failed: bool
) -> int:
    report = recorder.report
    if options.code_dir is not None:
        generated.save(recorder, options.code_dir)
    if options.show_code:
        output = stderr if options.json else stdout
        output.write(generated.render(dict(recorder.code), terminal=output.is_terminal))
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
    """Without `argv` it is the command, and the process is the program's until it exits.

    With `argv` the process is the caller's: its threads, signals and exit handlers are left alone.
    """
    options = _parse(argv)
    fill_standard_descriptors()
    flush_standard_streams()
    stdout, stderr = Output(sys.stdout), Output(sys.stderr)
    hooks, undo = ExitStack(), ExitStack()
    undo.callback(stdout.close)
    undo.callback(stderr.close)
    if options.json:  # also for C code and child processes
        if argv is not None:
            undo.callback(os.close, saved := os.dup(1))
            undo.callback(os.dup2, saved, 1)
        os.dup2(2, 1)
    recorder = attach(hooks, options.compare, options.max_nodes)

    def report(failed: bool) -> int:
        hooks.close()
        try:
            return _report(options, recorder, stdout, stderr, failed)
        except KeyboardInterrupt:  # as when a pager has stopped reading
            return FOUND if recorder.report.findings else FAILED

    ending = Ending(recorder, stderr, report)
    start = partial(run, Program(options.command, options.module is not None), undo)
    if argv is not None:
        with undo:
            return ending.follow(start)
    if hasattr(os, "register_at_fork"):  # our copies would keep a pipe open after a child detaches
        for output in (stdout, stderr):
            os.register_at_fork(after_in_child=output.close)
    return ending.follow_to_exit(start)
