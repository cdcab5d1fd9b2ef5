"""A scan as one kernel: trace → program → sweeps → lower, and on to the kernels' `loops/`."""

from safeops.loops.fused.api import require_scan, try_scan

__all__ = ["require_scan", "try_scan"]
