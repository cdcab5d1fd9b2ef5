"""The activations of a gated layer, in float32. Training and decoding share them."""

import triton
import triton.language as tl

from safeops_kernels.common.primitives import LOG2_E


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Five instructions, where `tl.sigmoid` takes 13 to handle subnormal numbers."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * sigmoid(x)


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    s = sigmoid(x)
    return s * (1 + x * (1 - s))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + eˣ), to full relative accuracy even where 1 + eˣ rounds."""
    small = tl.exp(-tl.abs(x))
    kept = (1 + small) - 1
    log1p = tl.where(kept == 0, small, tl.log(1 + small) * (small / tl.where(kept == 0, 1.0, kept)))
    return tl.where(x > 0, x, 0.0) + log1p


@triton.jit
def inverse_rms(squares: tl.tensor, size: tl.constexpr, eps: tl.tensor) -> tl.tensor:
    return 1 / tl.sqrt(squares / size + eps)
