"""Follows a program to its end, however that comes, and then reports once."""

import atexit
import operator
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import NoReturn

import torch

from safeops.diagnostics.output import Output, drop_broken_streams, flush_standard_streams
from safeops.diagnostics.places import printable
from safeops.diagnostics.program import describe_failure
from safeops.diagnostics.report import Recorder, UnrolledLoopError

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


class Ending:
    """`report(failed)` is called once, in this process and no fork of it, and gives the status."""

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
        """To the program's last line only, for a caller whose process goes on afterwards."""
        self._attempt(run)
        return self._finish()

    def follow_to_exit(self, run: Callable[[], None]) -> int:
        """Also through all that Python does at exit. The caller must then exit with the result."""
        self._intercept()
        if self._attempt(run):  # after Ctrl-C, the report waits for no thread
            # The interpreter's own steps. The first stops executors and joins threads.
            if not self._attempt(threading._shutdown):  # type: ignore[attr-defined]
                threading._shutdown = lambda: None  # type: ignore[attr-defined]
            self.exiting = True
            self._attempt(atexit._run_exitfuncs)
        status = self._finish()
        drop_broken_streams()
        return status

    def _attempt(self, run: Callable[[], None]) -> bool:
        """False after Ctrl-C."""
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
            self.errors.write(heading + describe_failure(error))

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
        for number in SIGNALS:
            if signal.getsignal(number) == signal.SIG_DFL:  # nohup, for one, ignores SIGHUP
                signal.signal(number, self.handler)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._leave_child)

    def _leave_child(self) -> None:
        if threading.excepthook == self._thread_failed:
            threading.excepthook = threading.__excepthook__
        for number in SIGNALS:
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
        """The new program runs as a child, since in our place it would also give the status."""
        if os.getpid() != self.pid:
            self.real_execve(path, list(argv), os.environ if env is None else env)
        file = os.path.join(os.curdir, os.fsdecode(path))  # noqa: PTH118 (no search of PATH)
        self.successor = subprocess.Popen(argv, executable=file, env=env, close_fds=False)
        self.recorder.miss("exec", f"the program replaced itself with {os.fsdecode(path)}.")
        self._exit(self.successor.wait())
