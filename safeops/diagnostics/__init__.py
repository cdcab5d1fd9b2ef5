"""Names the faults that torch.compile keeps quiet about."""

from safeops.diagnostics.report import CompileFaultError, Finding, Report, UnrolledLoopError
from safeops.diagnostics.watcher import watch

__all__ = ["CompileFaultError", "Finding", "Report", "UnrolledLoopError", "watch"]
