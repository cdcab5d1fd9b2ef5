"""What becomes of each token of a call: it is kept, it is padding, or its index is bad."""

import triton
import triton.language as tl

from safeops_kernels.linear import problem

PADDING = tl.constexpr(problem.PADDING)
KEPT = tl.constexpr(problem.KEPT)
DROPPED = tl.constexpr(problem.DROPPED)


@triton.jit
def as_marked(result: tl.tensor, mark: tl.tensor) -> tl.tensor:
    return tl.where(mark == KEPT, result, tl.where(mark == DROPPED, float("nan"), 0.0))
