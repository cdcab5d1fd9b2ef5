"""Triton kernels and their launchers. They trust their arguments, because safeops checks them.

These modules import without Triton, since the PyTorch back ends use them too: `args`, `limits`,
`cache.formats`, `delta.configs`, and `hardware`, `launch` and `padding` in `common`.
"""
