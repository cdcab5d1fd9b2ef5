"""Runs the user's program for safeops-check as `python` would, and follows it to its end.

The program shares our process. It may exit in any way, fork, or close its standard streams, and
the report must still come out exactly once.
"""

import atexit
import builtins
import operator
import os
import pkgutil
import runpy
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from importlib.util import find_spec
from io import UnsupportedOperation
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import NoReturn, TextIO, cast

import torch

from safeops.diagnostics.report import Recorder, UnrolledLoopError
from safeops.diagnostics.source import printable

_LAUNCHERS = (__name__, runpy.__name__)
_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


def is_importable(package: str) -> bool:
    sys.path.insert(0, str(Path.cwd()))
    try:
        return bool(package) and find_spec(package) is not None
    finally:
        del sys.path[0]


def run(command: Sequence[str], is_module: bool, undo: ExitStack) -> None:
    """Run the program. Its `__main__`, argv and path stay until `undo` closes, for its threads."""
    undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
    undo.callback(setattr, sys, "argv", sys.argv)
    undo.callback(setattr, sys, "path", sys.path)
    sys.modules["__main__"] = main = ModuleType("__main__")
    sys.argv, name = list(command), command[0]
    path = Path(name).absolute()
    # The interpreter calls this for -m, a folder and a zip file. `run_module` and `run_path` take
    # `__main__` away again at the program's last line.
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    vars(main).update(__builtins__=builtins)
    if is_module:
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


def _describe_failure(error: BaseException) -> str:
    """A traceback that starts in the program, or the status that it exited with."""
    if isinstance(error, SystemExit):
        return printable(f"The program exited with {error.code!r}.") + "\n"
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals.get("__name__") in _LAUNCHERS:
        frames = frames.tb_next
    return printable("".join(traceback.format_exception(type(error), error, frames)), keep="\n\t")


class Output:
    """Writes to where `stream` leads now, whatever the program later does to that stream.

    Characters that the stream's encoding lacks are escaped.
    """

    def __init__(self, stream: TextIO | None) -> None:
        self.stream, self.encoding = stream, getattr(stream, "encoding", None) or "utf-8"
        self.is_terminal = stream is not None and stream.isatty()
        self.descriptors: list[int] = []  # our copy, and the original
        if stream is not None:
            with suppress(UnsupportedOperation):  # a stream in memory has no descriptor
                self.descriptors = [os.dup(stream.fileno()), stream.fileno()]
                self.file = os.fstat(self.descriptors[0])

    def write(self, text: str) -> bool:
        """Return whether all of the text was written."""
        data = text.encode(self.encoding, "backslashreplace")
        try:
            for descriptor in filter(self._is_unchanged, self.descriptors):
                with open(descriptor, "wb", closefd=False) as file:
                    file.write(data)
                return True
            if self.descriptors or self.stream is None:
                return False
            self.stream.write(data.decode(self.encoding))
        except (OSError, ValueError):  # a broken pipe, a full disk, a closed stream
            return False
        return True

    def close(self) -> None:
        for descriptor in filter(self._is_unchanged, self.descriptors[:1]):
            os.close(descriptor)
        self.descriptors, self.stream = [], None

    def _is_unchanged(self, descriptor: int) -> bool:
        """The program may have closed the descriptor, and reused its number for another file."""
        try:
            return os.path.samestat(os.fstat(descriptor), self.file)
        except OSError:
            return False


def fill_standard_descriptors() -> None:
    """Open any of descriptors 0 to 2 that is closed, or a copy of ours would take its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def flush_standard_streams(*, drop_broken: bool = False) -> None:
    """A broken stream must be dropped before exit, or Python would make our status 120."""
    for name in ("stdout", "stderr", "__stdout__", "__stderr__"):
        try:
            getattr(sys, name).flush()
        except Exception:  # the program may have put any object there
            if drop_broken and name in ("stdout", "stderr"):
                setattr(sys, name, None)


class Supervisor:
    """Follows a program to its end, and then calls `report(failed)` for the exit status.

    The call comes once, and in this process only, never in a fork of it.
    """

    def __init__(self, recorder: Recorder, errors: Output, report: Callable[[bool], int]) -> None:
        self.recorder, self.errors, self.report = recorder, errors, report
        self.pid, self.failed, self.status = os.getpid(), False, 0
        self.lock, self.finishing = threading.RLock(), False
        self.exiting = False  # only daemon threads are left
        self.successor: subprocess.Popen[bytes] | None = None
        self.real_exit, self.real_execve = os._exit, os.execve
        # An end may come inside a compiled function, where dynamo would trace our code too.
        self.handler = torch.compiler.disable(self._signalled)

    def follow(self, run: Callable[[], None]) -> int:
        """Follow the program only to its last line, for a caller whose process goes on."""
        self._attempt(run)
        return self._finish()

    def follow_to_exit(self, run: Callable[[], None]) -> int:
        """Follow it through Python's shutdown too. The caller must then exit with the result."""
        self._intercept()
        if self._attempt(run):  # after Ctrl-C, the report waits for no thread
            # These are the interpreter's own steps. The first stops executors and joins threads.
            if not self._attempt(threading._shutdown):  # type: ignore[attr-defined]
                threading._shutdown = lambda: None  # type: ignore[attr-defined]
            self.exiting = True
            self._attempt(atexit._run_exitfuncs)
        status = self._finish()
        flush_standard_streams(drop_broken=True)
        return status

    def _attempt(self, run: Callable[[], None]) -> bool:
        """Call `run`, and show any failure. Return False after Ctrl-C."""
        try:
            run()
        except BaseException as error:
            if os.getpid() != self.pid:
                raise
            if not (isinstance(error, SystemExit) and error.code in (None, 0)):
                self._fail(error)
            return not isinstance(error, KeyboardInterrupt)
        if os.getpid() != self.pid:
            raise SystemExit(0)
        return True

    def _fail(self, error: BaseException) -> None:
        self.failed = True
        self._show(error)

    def _show(self, error: BaseException, heading: str = "") -> None:
        if not isinstance(error, UnrolledLoopError):  # the report has that
            flush_standard_streams()
            self.errors.write(heading + _describe_failure(error))

    def _finish(self) -> int:
        with self.lock:
            if not self.finishing:
                self.finishing = True
                flush_standard_streams()
                self.status = self.report(self.failed)
        return self.status

    def _intercept(self) -> None:
        os._exit = torch.compiler.disable(self._exit)
        # The other forms of exec call these two.
        os.execv = os.execve = torch.compiler.disable(self._exec)
        threading.excepthook = self._thread_failed
        for number in _SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup, for one, ignores SIGHUP
                signal.signal(number, self.handler)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_child)

    def _leave_child(self) -> None:
        if threading.excepthook == self._thread_failed:
            threading.excepthook = threading.__excepthook__
        for number in _SIGNALS:
            if signal.getsignal(number) is self.handler:
                signal.signal(number, signal.SIG_DFL)

    def _thread_failed(self, hook: threading.ExceptHookArgs) -> None:
        error, name = hook.exc_value, (hook.thread or threading.current_thread()).name
        if error is not None and not isinstance(error, SystemExit):  # that only ends the thread
            self.failed |= not self.exiting  # exit handlers close what daemon threads are using
            self._show(error, f"Exception in thread {printable(name)}:\n")

    def _exit(self, status: int) -> NoReturn:
        status = operator.index(status)
        if os.getpid() == self.pid:
            if status != 0:
                self._fail(SystemExit(status))
            status = self._finish()
        self.real_exit(status)

    def _signalled(self, number: int, _: FrameType | None) -> None:
        # A handler of the program's may call the one that it replaced, and expects to go on.
        if signal.getsignal(number) is not self.handler:
            return
        if os.getpid() != self.pid:  # a child has put back the handler that its parent had saved
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif self.successor is not None:
            self.successor.send_signal(number)
        else:
            self.failed = True
            self.errors.write(f"The program was stopped by {signal.Signals(number).name}.\n")
            # If the report itself was interrupted, it has given no status.
            self.real_exit(self._finish() or 128 + number)

    def _exec(self, path: str, argv: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        """Run the new program as a child. If it replaced us, its exit status would too."""
        if os.getpid() != self.pid:
            self.real_execve(path, list(argv), os.environ if env is None else env)
        name = os.fsdecode(path)
        file = os.path.join(os.curdir, name)  # noqa: PTH118 (no search of PATH)
        self.successor = subprocess.Popen(argv, executable=file, env=env, close_fds=False)
        self.recorder.mark_unchecked("exec", f"the program replaced itself with {name}.")
        self._exit(self.successor.wait())
