"""Finds the faults that torch.compile keeps quiet about.

| Finding | Check |
|---|---|
| graph_break, unrolled_loop | tracing.py |
| recompile | recompiles.py |
| cudagraph_skipped, many_shapes | cuda_graphs.py |
| moving_input | moving_input.py |
| not_compiled | uncompiled.py |
| mismatch | compare/, and dropped.py for what needs no comparison |

watcher.py connects the checks to torch. cli.py and program.py are the command safeops-check.
"""

from safeops.diagnostics.report import CompileFaultError, Finding, Report, UnrolledLoopError
from safeops.diagnostics.watcher import watch

__all__ = ["CompileFaultError", "Finding", "Report", "UnrolledLoopError", "watch"]
