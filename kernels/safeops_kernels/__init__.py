"""Triton kernels and their launchers. They trust their arguments: safeops checks them.

`hardware`, `limits`, `cache.faults` and each `problem` import without Triton.
"""
