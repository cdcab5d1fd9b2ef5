"""Warp-specialised kernels in Gluon, for bfloat16 on Hopper. Each has a portable twin one level up.

Triton overlaps loads with work only inside a loop of few tiles, and waits for each product before
it goes on. The kernels that take a chunk at a time have too many tiles for that, and in Triton they
stall for most of their time. Here some warps only load, while the others work on the chunk before.
"""
