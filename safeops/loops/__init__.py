"""Loops that torch.compile doesn't unroll."""

from safeops.loops.api import scan, while_loop

__all__ = ["scan", "while_loop"]
