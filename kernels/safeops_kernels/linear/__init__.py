"""Linear attention. Start at `passes`, which says which kernels run in what order.

`problem` imports without Triton.
"""
