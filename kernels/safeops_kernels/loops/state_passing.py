"""The carry at the start of each segment, for a step that is affine in its carry.

Over a segment the carry goes from h to slope · h + offset. A `where` in the step may drop h
altogether, even if it is NaN, so a NaN was also sent through each segment to see if it came out.
"""

import triton
import triton.language as tl

from safeops_kernels.common.launch import entry_point


@entry_point
@triton.jit(do_not_specialize=["segments", "size"])
def scan_state_passing(
    slopes: tl.tensor,
    offsets: tl.tensor,
    probes: tl.tensor,
    starts: tl.tensor,
    segments: int,
    size: int,
    BLOCK: tl.constexpr,
) -> None:
    """All are contiguous [segments, size]. The first row of `starts` is given."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    h = tl.load(starts + at, inside).to(tl.float64)
    for _ in tl.range(segments - 1, num_stages=16):
        slope, probe = tl.load(slopes + at, inside), tl.load(probes + at, inside)
        # The slope may have overflowed or underflowed, where no step's result did.
        kept = tl.where(
            h == 0,
            h,
            tl.where(tl.abs(h) == float("inf"), h * tl.where(slope < 0, -1, 1), slope * h),
        )
        h = tl.where(probe != probe, kept, 0) + tl.load(offsets + at, inside)
        at += size
        tl.store(starts + at, h, inside)
