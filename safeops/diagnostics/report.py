"""The report that `watch` returns, and the recorder through which the checks write to it."""

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from textwrap import indent
from typing import Any, Literal

from safeops._compat.graphs import Line
from safeops.diagnostics.source import shorten, show

Kind = Literal[
    "moving_input",
    "recompile",
    "graph_break",
    "unrolled_loop",
    "cudagraph_skipped",
    "mismatch",
    "unfused_scan",
]
FORMAT_VERSION = 1


class CompileFaultError(AssertionError):
    """Raised by `Report.raise_if_any`."""


class UnrolledLoopError(RuntimeError):
    """Tracing was stopped, because it had passed `max_nodes`."""


@dataclass(frozen=True)
class Finding:
    """One fault. Its message says what happened, where, and what to change."""

    kind: Kind
    message: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.kind}: {indent(self.message, '  ').lstrip()}"


class Report:
    """What `watch` found. It can be read at any time, also after an error has ended the `watch`.

    Attributes:
        graphs: How many graphs were compiled.
        code_paths: The files of Triton or C++ generated for them, backward passes too.
        recordings: How many CUDA graphs torch recorded.
        unchecked: Why a check didn't see all that ran, by the check's name.
    """

    def __init__(self) -> None:
        self.graphs = 0
        self.code_paths: list[Path] = []
        self.recordings = 0
        self.unchecked: dict[str, str] = {}
        self._findings: dict[int, Finding] = {}

    @property
    def findings(self) -> list[Finding]:
        """The findings, in the order in which they were found."""
        return list(self._findings.values())

    def raise_if_any(self) -> None:
        """Raise `CompileFaultError` if there is a finding, or if a check was incomplete."""
        if self._findings or self.unchecked:
            raise CompileFaultError(str(self))

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "findings": [asdict(finding) for finding in self.findings],
            "unchecked": dict(self.unchecked),
            "graphs": self.graphs,
            "recordings": self.recordings,
            "code_paths": list(map(str, self.code_paths)),
        }

    def __str__(self) -> str:
        parts = list(map(str, self.findings))
        parts += [f"Not checked, {name}: {reason}" for name, reason in dict(self.unchecked).items()]
        if not parts and not self.graphs:
            return "Nothing was compiled, so nothing was checked."
        summary = f"{counted(len(self._findings), 'finding')} in {counted(self.graphs, 'graph')}"
        if self.recordings:
            summary += f", and {counted(self.recordings, 'CUDA-graph recording')}"
        if self.unchecked:
            summary += ", with checks incomplete"
        return "\n\n".join([*parts, f"{summary}."])

    __repr__ = __str__


class Recorder:
    """The side of a report that the checks write to."""

    def __init__(self) -> None:
        self.report = Report()
        self.code: dict[Path, str] = {}  # the text of `code_paths`, which torch may delete
        # A key may hold a code object, which would keep the report from being pickled.
        self._numbers: dict[Hashable, int] = {}
        self._counter = itertools.count()

    def add(
        self, kind: Kind, what: str, where: list[Line], fix: str, key: Hashable = None
    ) -> Finding:
        """Add a finding. It replaces one of the same kind and `key`, which defaults to `where`."""
        places = [f"{word} {show(line)}" for word, line in zip(("At", "In"), where, strict=False)]
        message = "\n".join([shorten(what, 600), *places, f"Fix: {shorten(fix, 600)}"])
        file, line = where[0] if where else (None, None)
        finding = Finding(kind, message, file, line)
        key = kind, tuple(where) if key is None else key
        self.report._findings[self._numbers.setdefault(key, next(self._counter))] = finding
        return finding

    def has(self, kind: Kind, where: list[Line]) -> bool:
        return (kind, tuple(where)) in self._numbers

    def mark_unchecked(self, name: str, reason: str) -> None:
        self.report.unchecked.setdefault(name, shorten(reason, 400))

    @contextmanager
    def catch(self, *names: str) -> Iterator[None]:
        """Mark these checks as incomplete if the block raises, and let the user's program go on."""
        try:
            yield
        except Exception as error:
            for name in names:
                self.mark_unchecked(
                    name, f"it fails on this torch ({type(error).__name__}: {error})."
                )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
