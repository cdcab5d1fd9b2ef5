"""Triton kernels and their launchers. They trust their arguments: safeops checks them.

`hardware`, `limits`, `cache.faults`, `state.padding` and each `problem` import without Triton.
"""
