"""safeops-check's own stdout and stderr, which outlast whatever the program does to its."""

import os
import sys
from contextlib import suppress
from io import UnsupportedOperation
from typing import Any, TextIO


class Output:
    """Writes to where `stream` leads now. Characters that its encoding lacks are escaped."""

    def __init__(self, stream: TextIO | None) -> None:
        self.stream, self.encoding = stream, getattr(stream, "encoding", None) or "utf-8"
        self.is_terminal = stream is not None and stream.isatty()
        self.descriptors: list[int] = []  # our copy, and the original
        if stream is not None:
            with suppress(UnsupportedOperation):  # it is in memory
                self.descriptors = [os.dup(stream.fileno()), stream.fileno()]
                self.file = os.fstat(self.descriptors[0])

    def write(self, text: str) -> bool:
        """Whether all of it was written."""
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
        """The program may have closed it, and been given the same number for a file of its own."""
        try:
            return os.path.samestat(os.fstat(descriptor), self.file)
        except OSError:
            return False


def fill_standard_descriptors() -> None:
    """If one was closed when the command started, our copy of another would take its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


def flush_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        _flushes(stream)


def drop_broken_streams() -> None:
    """Otherwise Python's own flush at exit fails, and changes our status to 120."""
    for name in ("stdout", "stderr"):
        if not _flushes(getattr(sys, name, None)):
            setattr(sys, name, None)


def _flushes(stream: Any) -> bool:
    try:
        stream.flush()
    except Exception:  # the program may have put any object there
        return False
    return True
