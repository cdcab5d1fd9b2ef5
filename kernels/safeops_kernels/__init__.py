"""Triton kernels and their launchers. They trust their arguments: safeops checks them.

`hardware`, `limits` and `faults` import without Triton.
"""
