"""Checks, times and reports a case. It knows nothing of any particular block."""
