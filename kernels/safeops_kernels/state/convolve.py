"""The short causal convolution, over a row's history and then its new tokens.

    y_t = Σ_d weight[:, W − 1 − d] · x_{t − d}        d from 0 to W − 1

One program takes some channels of one sequence, so it alone touches their history.
"""

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.primitives import (
    LAUNCH_OPTIONS,
    launching_on,
    masked_by_status,
    narrow,
    offsets,
    only_if,
)
from safeops_kernels.state.advance import Step

DECODE_TILE = 1, 512  # tokens, channels
PREFILL_TILE = 32, 64


@triton.jit
def _inputs(sequence: tl.tuple, t: tl.tensor, c: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Tokens t, where those just before the first kept one come from the history."""
    x, x_t, x_c, history, h_t, h_c, remembers, first, stop, C = sequence
    inside = (c < C)[None, :]
    new = (t >= first) & (t < stop)
    old = only_if(remembers, (t < first) & (t > first - W))
    given = tl.load(x + offsets(t, x_t, c, x_c), new[:, None] & inside, 0.0)
    earlier = tl.load(history + offsets(t - first + W - 1, h_t, c, h_c), old[:, None] & inside, 0.0)
    return given.to(tl.float32) + earlier


# fmt: off
@triton.jit(do_not_specialize=["T"])
def _convolve(
    x: tl.tensor, x_b: tl.tensor, x_t: tl.tensor, x_c: tl.tensor,
    history: tl.tensor, h_b: tl.tensor, h_t: tl.tensor, h_c: tl.tensor,
    weight: tl.tensor, w_c: tl.tensor, w_d: tl.tensor, y: tl.tensor,
    sources: tl.tensor, targets: tl.tensor, marks: tl.tensor, spans: tl.tensor,
    T: tl.tensor, C: tl.constexpr, W: tl.constexpr, PACKED: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:
    # fmt: on
    blocks: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    n = (tl.program_id(0) // blocks).to(tl.int64)
    c = tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    if not PACKED:
        x, y, marks = x + n * x_b, y + n * T * C, marks + n * T
    begin, end = tl.load(spans + 4 * n), tl.load(spans + 4 * n + 1)
    first, stop = tl.load(spans + 4 * n + 2), tl.load(spans + 4 * n + 3)
    row = tl.load(targets + n)
    history += row * h_b
    sequence = x, x_t, x_c, history, h_t, h_c, tl.load(sources + n) >= 0, first, stop, C

    for done in range(0, (end - begin).to(tl.int32), BLOCK_T):
        t = begin + done + tl.arange(0, BLOCK_T)
        total = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
        for d in tl.static_range(W):
            taps = tl.load(weight + c.to(tl.int64) * w_c + (W - 1 - d) * w_d, c < C, 0.0)
            total += taps.to(tl.float32)[None, :] * _inputs(sequence, t - d, c, W)
        total = masked_by_status(total, tl.load(marks + t, t < end, 0)[:, None])
        inside = (t < end)[:, None] & (c < C)[None, :]
        tl.store(y + offsets(t, C, c, 1), narrow(total, y.dtype.element_ty), inside)

    if row >= 0:
        slot = tl.arange(0, BLOCK_W)
        latest = _inputs(sequence, stop - (W - 1) + slot, c, W)
        tl.debug_barrier()  # every warp has read the old history
        held = (slot < W - 1)[:, None] & (c < C)[None, :]
        tl.store(history + offsets(slot, h_t, c, h_c), latest, held)


def convolve(history: Tensor, step: Step, x: Tensor, weight: Tensor) -> Tensor:
    (_, length, channels), width = x.shape, weight.shape[1]
    packed = step.cu_seqlens is not None
    y = x.new_zeros(x.shape) if packed else x.new_empty(x.shape)
    block_t, block_c = DECODE_TILE if length == 1 else PREFILL_TILE

    def launch() -> None:
        _convolve[(len(step.spans) * cdiv(channels, block_c),)](
            *(argument for z in (x, history, weight) for argument in (z, *z.stride())),
            *(y, *step.homes, step.spans, length, channels, width, int(packed)),
            *(block_t, block_c, next_power_of_2(max(width - 1, 1))),
            **LAUNCH_OPTIONS,
        )

    launching_on(x, launch)
    return y
