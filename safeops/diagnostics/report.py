"""The report that `watch` returns, and the recorder through which the checks write to it."""

import itertools
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from textwrap import indent
from types import CodeType
from typing import Any, Literal

from safeops._compat.graphs import Line
from safeops.diagnostics.source import function_name, library_of, locate, printable, shorten, show

Kind = Literal[
    "moving_input",
    "recompile",
    "graph_break",
    "unrolled_loop",
    "cudagraph_skipped",
    "mismatch",
    "unfused_scan",
    "many_shapes",
    "not_compiled",
]
FORMAT_VERSION = 1
_MAX_LISTED = 5  # items in one part of a report


class CompileFaultError(AssertionError):
    """Raised by `Report.raise_if_any`."""


class UnrolledLoopError(RuntimeError):
    """Tracing was stopped, because it had passed `max_nodes`."""


@dataclass(frozen=True)
class Finding:
    """One fault. Its message says what happened, where, and what to change if that is known.

    Attributes:
        library: The package whose own code is at fault, if the finding groups that package's.
        operation: A mismatch's first operation that differs.
        direction: Its pass, "forward" or "backward".
        stage: What brought it in: "tracing", "autograd", "inductor" or another back end.
        kernel: The generated code that has the operation.
        repro: The path of a script that shows it.
    """

    kind: Kind
    message: str
    file: str | None = None
    line: int | None = None
    library: str | None = None
    operation: str | None = None
    direction: str | None = None
    stage: str | None = None
    kernel: str | None = None
    repro: str | None = None

    def __str__(self) -> str:
        return f"{self.kind}: {indent(self.message, '  ').lstrip()}"


class Report:
    """What `watch` found. It can be read at any time, also after an error has ended the `watch`.

    Attributes:
        graphs: How many graphs were compiled.
        code_paths: The files of Triton or C++ generated for them, backward passes too.
        recordings: How many CUDA graphs torch recorded.
        unchecked: Why a check didn't see all that ran, by the check's name.
        skipped_traces: Why `compare` couldn't safely run a function's Python beside its trace, by
            its name and line. Its graphs were still compared, so this fails nothing.
    """

    def __init__(self) -> None:
        self.graphs = 0
        self.code_paths: list[Path] = []
        self.recordings = 0
        self.unchecked: dict[str, str] = {}
        self.skipped_traces: dict[str, str] = {}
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
            "skipped_traces": dict(self.skipped_traces),
            "graphs": self.graphs,
            "recordings": self.recordings,
            "code_paths": list(map(str, self.code_paths)),
        }

    def __str__(self) -> str:
        parts = list(map(str, self.findings))
        parts += [f"Not checked, {name}: {reason}" for name, reason in dict(self.unchecked).items()]
        if skipped := [f"{name}: {why}" for name, why in dict(self.skipped_traces).items()]:
            title = "Compared as graphs, but not with their Python:"
            parts.append("\n  ".join([title, *_listed(skipped)]))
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
        # For each kind and library: the user's line that first led there, and its faults.
        self._groups: dict[tuple[Kind, str], tuple[Line, dict[Hashable, str]]] = {}
        self._counter = itertools.count()

    def add(
        self,
        kind: Kind,
        what: str,
        where: list[Line],
        fix: str | None,
        key: Hashable = None,
        details: Mapping[str, str | None] | None = None,
    ) -> Finding:
        """Add a finding. It replaces one of the same kind and `key`, which defaults to `where`."""
        details = details or {}
        lines = [shorten(what, 800)]
        lines += [f"{word} {show(line)}" for word, line in zip(("At", "In"), where, strict=False)]
        lines += [
            f"{x.title()}: {printable(text)}"
            for x in ("kernel", "repro")
            if (text := details.get(x))
        ]
        lines += [f"Fix: {shorten(fix, 600)}"] if fix else []
        file, line = where[0] if where else (None, None)
        finding = Finding(kind, "\n".join(lines), file, line, **details)
        return self._put(finding, tuple(where) if key is None else key)

    def add_to_library(
        self, kind: Kind, what: str, where: list[Line], key: Hashable = None
    ) -> bool:
        """Add a fault that only a change to its code can cure, if that code is a library's."""
        if (library := library_of(where)) is None:
            return False
        first, faults = self._groups.setdefault((kind, library), (where[0], {}))
        faults[key or where[-1]] = f"{shorten(what, 400)}\n  In {show(where[-1])}"
        lines = [f"{counted(len(faults), 'place')} in the code of {printable(library)}."]
        lines += [f"At {show(first)}", *_listed(list(faults.values()))]
        self._put(Finding(kind, "\n".join(lines), *first, library=library), library)
        return True

    def _put(self, finding: Finding, key: Hashable) -> Finding:
        number = self._numbers.setdefault((finding.kind, key), next(self._counter))
        self.report._findings[number] = finding
        return finding

    def has(self, kind: Kind, where: list[Line]) -> bool:
        return (kind, tuple(where)) in self._numbers

    def mark_unchecked(self, name: str, reason: str) -> None:
        self.report.unchecked.setdefault(name, shorten(reason, 400))

    def skip_trace(self, code: CodeType, variables: Mapping[str, Any], reason: str) -> None:
        where = locate([(code.co_filename, code.co_firstlineno)])
        at = " at {}:{}".format(*where[0]) if where else ""
        name = printable(function_name(code, variables) + at)
        self.report.skipped_traces.setdefault(name, shorten(f"{reason}.", 400))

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


def _listed(items: list[str]) -> list[str]:
    more = len(items) - _MAX_LISTED
    return [f"- {x}" for x in items[:_MAX_LISTED] + [f"And {more:,} more."] * (more > 0)]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
