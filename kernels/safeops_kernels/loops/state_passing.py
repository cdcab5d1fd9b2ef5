"""The carry at the start of each segment, for a step that is affine in its carry.

Over a segment the carry goes from h to slope · h + offset. A `where` in the step may drop h
altogether, even if it is NaN, so a NaN was also sent through each segment to see if it came out.
"""

import triton
import triton.language as tl

from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import only_if

_ROUND = tl.constexpr(8)


@triton.jit
def _apply(h: tl.tensor, slope: tl.tensor, offset: tl.tensor, probe: tl.tensor) -> tl.tensor:
    """The slope may have overflowed or underflowed, where no step's result did."""
    at_infinity = h * tl.where(slope < 0, -1, 1)
    kept = tl.where(h == 0, h, tl.where(tl.abs(h) == float("inf"), at_infinity, slope * h))
    return tl.where(probe != probe, kept, 0) + offset


@entry_point
@triton.jit(do_not_specialize=["segments", "size"])
def scan_state_passing(
    slopes: tl.tensor,
    offsets: tl.tensor,
    probes: tl.tensor,
    starts: tl.tensor,
    segments: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """All are contiguous [segments, size]. The first row of `starts` is given."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    h = tl.load(starts + at, inside).to(tl.float64)
    for first in tl.range(0, segments - 1, _ROUND, num_stages=4):
        queue: tl.tuple = ()  # so that Triton starts a whole round of loads ahead
        for n in tl.static_range(_ROUND):
            row = at + (first + n) * size.to(tl.int64)
            live = only_if(first + n < segments - 1, inside)
            slope, offset = tl.load(slopes + row, live), tl.load(offsets + row, live)
            queue += ((slope, offset, tl.load(probes + row, live)),)
        for n in tl.static_range(_ROUND):
            h = _apply(h, queue[n][0], queue[n][1], queue[n][2])
            row = at + (first + n + 1) * size.to(tl.int64)
            tl.store(starts + row, h, only_if(first + n < segments - 1, inside))
