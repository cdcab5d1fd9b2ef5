"""A chunk's matrix products, with the care that each dtype needs.

States and scores are float32, and must be narrowed to the inputs' dtype to be multiplied. In
float16 they leave its range long before the output does, so they are first divided by a unit.

Only loaded tiles are transposed: on Hopper, Triton up to 3.7.0 can miscompile a dot whose operand
is another dot's transposed result.
"""

import triton
import triton.language as tl

from safeops_kernels.common.primitives import LOG2_E, dot, narrow, times
from safeops_kernels.linear.decay import Weights, split_decay


@triton.jit
def _unit(largest: tl.tensor) -> tl.tensor:
    """A power of two, so that it changes no rounding, which brings `largest` under 2¹⁵."""
    bits = tl.maximum(largest * 2.0**-14, 2.0**-50).to(tl.int32, bitcast=True)
    return (bits & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def _leading(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The digits of float32 that dtype holds."""
    if dtype == tl.bfloat16:  # there and back, each number would take a slow scalar conversion
        x = (x.to(tl.int32, bitcast=True) + 0x8000 & -0x10000).to(tl.float32, bitcast=True)
    else:
        x = x.to(dtype).to(tl.float32)
    return x


@triton.jit
def split(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """float32 as the sum of two numbers of 16 bits, which keeps twice the digits of one."""
    high = _leading(x, dtype)
    return narrow(high, dtype), narrow(x - high, dtype)


@triton.jit
def read_state(q: tl.tensor, S: tl.tensor, SPLIT: tl.constexpr = False) -> tl.tensor:
    """q S. With SPLIT, a second product takes in what narrowing S would lose."""
    if q.dtype == tl.float16:
        unit = _unit(tl.max(tl.abs(S)))
        S *= 1 / unit
    if SPLIT and q.dtype != tl.float32:
        high = _leading(S, q.dtype)
        o = dot(q, narrow(high, q.dtype))
        o = dot(q, narrow(S - high, q.dtype), o)  # only now, so that the halves share one buffer
    else:
        o = dot(q, narrow(S, q.dtype))
    if q.dtype == tl.float16:
        o *= unit
    return o


@triton.jit
def read_chunk(A: tl.tensor, v: tl.tensor, o: tl.tensor) -> tl.tensor:
    """o + A v"""
    if v.dtype == tl.float16:
        unit = _unit(tl.max(tl.abs(A), 1))[:, None]
        o = dot((A * (1 / unit)).to(tl.float16), v, o * (1 / unit)) * unit
    else:
        o = dot(narrow(A, v.dtype), v, o)
    return o


@triton.jit
def weigh(v: tl.tensor, weights: Weights | None) -> tl.tensor:
    """v decayed to the chunk's end, for `write_chunk`."""
    if weights is not None:
        # Going backward all the weights can be tiny, so in float16 their common factor is left out.
        exponents = weights.write - (weights.largest_write if v.dtype == tl.float16 else 0.0)
        v = times(v, tl.exp2(exponents)[:, None])
    return v


@triton.jit
def as_weighed(v: tl.tensor, weights: Weights) -> tl.tensor:
    """In float32, exactly what `weigh` and `write_chunk` put in the state for v."""
    weighed = weigh(v, weights).to(tl.float32)
    if v.dtype == tl.float16:
        # Small weights underflow there. Their rounding is negligible, but their terms may not be.
        exact = v.to(tl.float32) * tl.exp2(weights.write)[:, None]
        small = (weights.write - weights.largest_write < -10)[:, None]
        weighed = tl.where(small, exact, weighed * tl.exp2(weights.largest_write))
    return weighed


@triton.jit
def write_chunk(S: tl.tensor, kT: tl.tensor, v: tl.tensor, weights: Weights | None) -> tl.tensor:
    """S decayed to the chunk's end, plus kᵀ v."""
    if weights is None:
        S = dot(kT, v, S)
    elif v.dtype == tl.float32:
        kept, lost = split_decay(weights.total / LOG2_E)
        S = S * kept + dot(kT, v, S * lost)
    elif v.dtype == tl.float16:
        S *= tl.exp2(weights.total - weights.largest_write)
        S = dot(kT, v, S) * tl.exp2(weights.largest_write)
    else:
        S = dot(kT, v, S * tl.exp2(weights.total))
    return S
