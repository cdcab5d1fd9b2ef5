"""Mamba-1's selective scan, from a row's state and over its new tokens.

    h ← exp(dt · rate) · h + dt · x · B        y = Σ h · C

One program takes some channels of one sequence, and holds their states while it loops over time.
"""

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import SelectiveInputs, StateRows
from safeops_kernels.cache.conv import Strided
from safeops_kernels.cache.state_update import StateUpdate
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import VALID, masked_by_status, offsets, only_if

TILE = 512  # entries of the state. A small tile makes many programs, which hide each other's loads.
STAGES = 4  # tokens loaded ahead


@triton.jit
def _token(x: Strided, row: tl.tensor, t: tl.tensor, c: tl.tensor, mask: tl.tensor) -> tl.tensor:
    ptrs = x.data + row * x.batch_stride + t * x.time_stride + c.to(tl.int64) * x.channel_stride
    return tl.load(ptrs, mask, 0.0).to(tl.float32)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["T"])
def selective_scan_update(
    x: Strided, dt: Strided, B: Strided, C: Strided, rate: tl.tensor, states: Strided,
    y: tl.tensor, rows: StateRows, spans: tl.tensor, T: tl.tensor,
    G: tl.constexpr, D: tl.constexpr, N: tl.constexpr, VARLEN: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr, STAGES: tl.constexpr,
) -> None:
    # fmt: on
    """There are G groups of D channels, and each group has its own B and C of N entries."""
    blocks: tl.constexpr = (D + BLOCK_D - 1) // BLOCK_D
    n = (tl.program_id(0) // (G * blocks)).to(tl.int64)
    group = tl.program_id(0) // blocks % G
    d, s = tl.program_id(0) % blocks * BLOCK_D + tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_N)
    c, inside = group * D + d, (d < D)[:, None] & (s < N)[None, :]
    entry = n * (1 - VARLEN)  # of the batch
    begin, end = tl.load(spans + 4 * n), tl.load(spans + 4 * n + 1)
    source, target = tl.load(rows.sources + n), tl.load(rows.targets + n)

    tile = states.data + offsets(c, states.time_stride, s, states.channel_stride)
    h = tl.load(tile + source * states.batch_stride, only_if(source >= 0, inside), 0.0)
    A = tl.load(rate + offsets(c, N, s, 1), inside, 0.0)
    for done in tl.range(0, (end - begin).to(tl.int32), num_stages=STAGES):
        t = begin + done
        status = tl.load(rows.status + entry * T + t)
        step = _token(dt, entry, t, c, d < D)
        written = (step * _token(x, entry, t, c, d < D))[:, None]
        b = _token(B, entry, t, group * N + s, s < N)[None, :]
        h = tl.where(status == VALID, tl.exp(step[:, None] * A) * h + written * b, h)
        out = tl.sum(h * _token(C, entry, t, group * N + s, s < N)[None, :], 1)
        tl.store(y + (entry * T + t) * (G * D) + c, masked_by_status(out, status), d < D)
    tl.store(tile + target * states.batch_stride, h, only_if(target >= 0, inside))


def launch_selective_scan(
    update: StateUpdate, states: Tensor, inputs: SelectiveInputs, y: Tensor, *, varlen: bool
) -> None:
    (_, length, groups, size), width = inputs.B.shape, inputs.x.shape[2] // inputs.B.shape[2]
    x, dt, B, C, held = (
        Strided(each, *each.stride()[:3])
        for each in (inputs.x, inputs.dt, inputs.B.flatten(2), inputs.C.flatten(2), states)
    )
    block_n = next_power_of_2(size)
    block_d = TILE // block_n
    selective_scan_update[(len(update.spans) * groups * cdiv(width, block_d),)](
        x=x,
        dt=dt,
        B=B,
        C=C,
        rate=inputs.rate.contiguous(),
        states=held,
        y=y,
        rows=update.rows,
        spans=update.spans,
        T=length,
        G=groups,
        D=width,
        N=size,
        VARLEN=int(varlen),
        BLOCK_D=block_d,
        BLOCK_N=block_n,
        STAGES=STAGES,
        num_warps=1,
    )
