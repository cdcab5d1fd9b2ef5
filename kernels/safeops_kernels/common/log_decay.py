"""A layer's log-decay, as `args.Gates` defines it. Training and decoding share it."""

import triton
import triton.language as tl

from safeops_kernels.common.activations import sigmoid, softplus


@triton.jit
def log_decay_of(step: tl.tensor, rate: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """The step has its bias, and `floor` may be None."""
    return -rate * softplus(step) if floor is None else floor * sigmoid(rate * step)
