"""Tells each watch what a thread is doing on a comparison's behalf. Watches may be nested."""

import threading
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from safeops._compat.intercept import replaced

GraphRunner = Callable[[Sequence[Any]], Any]


class Aside(threading.local):
    is_active = False  # what compiles now is a check's, and not the user's
    runner: GraphRunner | None = None  # it stands in for any compiled graph
    code: dict[Path, str] | None = None  # where to add what inductor generates for the user

    def active(self) -> AbstractContextManager[None]:
        return replaced(self, "is_active", True)

    def diverting(self, runner: GraphRunner) -> AbstractContextManager[None]:
        return replaced(self, "runner", runner)

    def collecting(self, code: dict[Path, str]) -> AbstractContextManager[None]:
        return replaced(self, "code", code)


aside = Aside()
