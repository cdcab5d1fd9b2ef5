"""The short causal convolution, over a row's history and then its new tokens.

    y_t = Σ_d weight[:, W − 1 − d] · x_{t − d}        d from 0 to W − 1

One program takes some channels of one sequence, so it alone touches their history.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import StateRows
from safeops_kernels.cache import configs
from safeops_kernels.cache.state_update import StateUpdate
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import masked_by_status, narrow, offsets, only_if


class Strided(NamedTuple):
    """A `[batch, time, channels]` tensor as the kernel takes it."""

    data: Any
    batch_stride: int
    time_stride: int
    channel_stride: int


class Source(NamedTuple):
    """One sequence's inputs."""

    x: Any  # points to its entry of the batch
    history: Any  # points to its row
    resumes: Any  # whether that row is its own past, rather than zeros
    first: Any  # its valid tokens are first..stop − 1
    stop: Any


# fmt: off
@triton.jit
def _inputs(
    source: Source, x: Strided, history: Strided, t: tl.tensor, c: tl.tensor,
    C: tl.constexpr, W: tl.constexpr,
) -> tl.tensor:
    # fmt: on
    """Tokens t, where those just before the first valid one come from the history."""
    inside = (c < C)[None, :]
    is_new = (t >= source.first) & (t < source.stop)
    is_old = only_if(source.resumes, (t < source.first) & (t > source.first - W))
    new_ptrs = source.x + offsets(t, x.time_stride, c, x.channel_stride)
    new = tl.load(new_ptrs, is_new[:, None] & inside, 0.0)
    slot = t - source.first + W - 1
    old_ptrs = source.history + offsets(slot, history.time_stride, c, history.channel_stride)
    return new.to(tl.float32) + tl.load(old_ptrs, is_old[:, None] & inside, 0.0)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["T"])
def causal_conv_update(
    x: Strided, history: Strided, y: tl.tensor,
    weight: tl.tensor, weight_channel_stride: tl.tensor, weight_tap_stride: tl.tensor,
    rows: StateRows, spans: tl.tensor, T: tl.tensor,
    C: tl.constexpr, W: tl.constexpr, VARLEN: tl.constexpr,
    BLOCK_T: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_W: tl.constexpr,
) -> None:
    # fmt: on
    blocks: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    n = (tl.program_id(0) // blocks).to(tl.int64)
    c = tl.program_id(0) % blocks * BLOCK_C + tl.arange(0, BLOCK_C)
    x_ptr, status = x.data, rows.status
    if not VARLEN:
        x_ptr, y, status = x_ptr + n * x.batch_stride, y + n * T * C, status + n * T
    begin, end = tl.load(spans + 4 * n), tl.load(spans + 4 * n + 1)
    first, stop = tl.load(spans + 4 * n + 2), tl.load(spans + 4 * n + 3)
    row = tl.load(rows.targets + n)
    history_ptr = history.data + row * history.batch_stride
    source = Source(x_ptr, history_ptr, tl.load(rows.sources + n) >= 0, first, stop)

    for done in range(0, (end - begin).to(tl.int32), BLOCK_T):
        t = begin + done + tl.arange(0, BLOCK_T)
        total = tl.zeros([BLOCK_T, BLOCK_C], tl.float32)
        for d in tl.static_range(W):
            channels = weight + c.to(tl.int64) * weight_channel_stride
            taps = tl.load(channels + (W - 1 - d) * weight_tap_stride, c < C, 0.0)
            total += taps.to(tl.float32)[None, :] * _inputs(source, x, history, t - d, c, C, W)
        total = masked_by_status(total, tl.load(status + t, t < end, 0)[:, None])
        inside = (t < end)[:, None] & (c < C)[None, :]
        tl.store(y + offsets(t, C, c, 1), narrow(total, y.dtype.element_ty), inside)

    if row >= 0:
        slot = tl.arange(0, BLOCK_W)
        latest = _inputs(source, x, history, stop - (W - 1) + slot, c, C, W)
        tl.debug_barrier()  # every warp has read the old history
        held = (slot < W - 1)[:, None] & (c < C)[None, :]
        slots = offsets(slot, history.time_stride, c, history.channel_stride)
        tl.store(history_ptr + slots, latest, held)


def launch_conv(
    update: StateUpdate, history: Tensor, x: Tensor, weight: Tensor, y: Tensor, *, varlen: bool
) -> None:
    (_, length, channels), width = x.shape, weight.shape[1]
    block_t, block_c = configs.CONV_DECODE_TILE if length == 1 else configs.CONV_PREFILL_TILE
    causal_conv_update[(len(update.spans) * cdiv(channels, block_c),)](
        x=Strided(x, *x.stride()),
        history=Strided(history, *history.stride()),
        y=y,
        weight=weight,
        weight_channel_stride=weight.stride(0),
        weight_tap_stride=weight.stride(1),
        rows=update.rows,
        spans=update.spans,
        T=length,
        C=channels,
        W=width,
        VARLEN=int(varlen),
        BLOCK_T=block_t,
        BLOCK_C=block_c,
        BLOCK_W=next_power_of_2(max(width - 1, 1)),
    )
