"""The short causal convolution and its gradients, with a window that slides through registers.

    z_t = bias + Σ_d weight[:, W − 1 − d] · x_{t − d}          y_t = z_t, or silu(z_t)

A program walks through L tokens of some channels, so each input is loaded once. The backward pass
computes z again, and never stores it. A tap counts only if its token's position is at least d.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels.common.activations import silu, silu_slope
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import narrow, only_if
from safeops_kernels.common.varlen import BAD_POSITION


class Tiles(NamedTuple):
    """The compile-time options."""

    channels: int
    W: int
    silu: bool
    unit: int  # Strides are passed in multiples of it, which tells the compiler their alignment.
    BLOCK_C: int
    rows: int  # that are loaded before any is used, so that they wait for memory together


class Stretch(NamedTuple):
    """One program's share."""

    b: Any
    start: Any
    stop: Any
    T: Any
    c: Any
    inside: Any  # which of the channels c exist


@triton.jit
def _find_stretch(T: tl.tensor, L: tl.tensor, TILES: tl.constexpr) -> Stretch:
    blocks: tl.constexpr = (TILES.channels + TILES.BLOCK_C - 1) // TILES.BLOCK_C
    number, per_row = tl.program_id(0) // blocks, tl.cdiv(T, L)
    c = tl.program_id(0) % blocks * TILES.BLOCK_C + tl.arange(0, TILES.BLOCK_C)
    b, start = (number // per_row).to(tl.int64), number % per_row * L
    return Stretch(b, start, tl.minimum(start + L, T), T, c, c < TILES.channels)


@triton.jit
def _load_rows(
    x: tl.tensor, stride: tl.tensor, at: Stretch, first: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    """Zeros for tokens that don't exist."""
    rows, x = (), x + first * stride + at.c
    for n in tl.static_range(COUNT):
        exists = (first + n >= 0) & (first + n < at.T)
        rows += (tl.load(x + n * stride, only_if(exists, at.inside), 0.0),)
    return rows


@triton.jit
def _widened(rows: tl.tuple) -> tl.tuple:
    wide = ()
    for n in tl.static_range(len(rows)):
        wide += (rows[n].to(tl.float32),)
    return wide


@triton.jit
def _zeros(at: Stretch, COUNT: tl.constexpr) -> tl.tuple:
    rows = ()
    for _ in tl.static_range(COUNT):
        rows += (tl.zeros(at.c.shape, tl.float32),)
    return rows


@triton.jit
def _load_parameters(weight: tl.tensor, bias: tl.tensor, at: Stretch, W: tl.constexpr) -> tl.tuple:
    taps = ()
    for n in tl.static_range(W):
        taps += (tl.load(weight + at.c.to(tl.int64) * W + n, at.inside, 0.0).to(tl.float32),)
    if bias is None:
        offset = tl.zeros(at.c.shape, tl.float32)
    else:
        offset = tl.load(bias + at.c, at.inside, 0.0).to(tl.float32)
    return taps, offset


@triton.jit
def _load_positions(
    positions: tl.tensor, at: Stretch, first: tl.tensor, TILES: tl.constexpr
) -> tl.tuple:
    """Without packing, no tap is masked: tokens before the first were read as zeros."""
    ROWS: tl.constexpr = TILES.rows
    found = ()
    for n in tl.static_range(ROWS):
        if positions is None:
            found += (tl.full([], TILES.W, tl.int32),)
        else:
            found += (tl.load(positions + at.b * at.T + first + n, first + n < at.T, 0),)
    return found


@triton.jit
def _seen(window: tl.tuple, position: tl.tensor) -> tl.tuple:
    """The window, with zeros for what is outside its last token's sequence."""
    seen = ()
    for n in tl.static_range(len(window)):
        seen += (tl.where(position >= len(window) - 1 - n, window[n], 0.0),)
    return seen


@triton.jit
def _convolve(window: tl.tuple, taps: tl.tuple, z: tl.tensor) -> tl.tensor:
    for n in tl.static_range(len(taps)):
        z += taps[n] * window[n]
    return z


@triton.jit
def _or_filler(x: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Zeros past the last offset, and NaN if any offset is bad."""
    return tl.where(position >= 0, x, tl.where(position == BAD_POSITION, float("nan"), 0.0))


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["T", "L", "x_b", "x_t"])
def causal_conv1d_fwd(
    T: tl.tensor, L: tl.tensor, x: tl.tensor, x_b: tl.int64, x_t: tl.int64,
    weight: tl.tensor, bias: tl.tensor, positions: tl.tensor,  # the last two may be None
    y: tl.tensor,  # contiguous, to fill
    TILES: tl.constexpr,
) -> None:
    # fmt: on
    W: tl.constexpr = TILES.W
    ROWS: tl.constexpr = TILES.rows
    at = _find_stretch(T, L, TILES)
    x, x_t = x + at.b * x_b * TILES.unit, x_t * TILES.unit
    taps, offset = _load_parameters(weight, bias, at, W)
    window = _widened(_load_rows(x, x_t, at, at.start - W, W))
    for first in range(at.start, at.stop, ROWS):
        rows = _load_rows(x, x_t, at, first, ROWS)
        places = _load_positions(positions, at, first, TILES)
        out = y + (at.b * T + first) * TILES.channels + at.c
        for n in tl.static_range(ROWS):
            window = window[1:] + (rows[n].to(tl.float32),)  # noqa: RUF005 (Triton has no *)
            z = _convolve(_seen(window, places[n]), taps, offset)
            z = narrow(_or_filler(silu(z) if TILES.silu else z, places[n]), y.dtype.element_ty)
            tl.store(out + n * TILES.channels, z, only_if(first + n < at.stop, at.inside))


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["T", "L", "x_b", "x_t", "dy_b", "dy_t"])
def causal_conv1d_bwd(
    T: tl.tensor, L: tl.tensor, x: tl.tensor, x_b: tl.int64, x_t: tl.int64,
    dy: tl.tensor, dy_b: tl.int64, dy_t: tl.int64,
    weight: tl.tensor, bias: tl.tensor, positions: tl.tensor,
    dx: tl.tensor,  # contiguous, to fill
    partials: tl.tensor,  # [stretches, W + 1, channels] to fill, for the weight and then the bias
    TILES: tl.constexpr,
) -> None:
    # fmt: on
    W: tl.constexpr = TILES.W
    ROWS: tl.constexpr = TILES.rows
    at = _find_stretch(T, L, TILES)
    x, x_t = x + at.b * x_b * TILES.unit, x_t * TILES.unit
    dy, dy_t = dy + at.b * dy_b * TILES.unit, dy_t * TILES.unit
    taps, offset = _load_parameters(weight, bias, at, W)
    window = _widened(_load_rows(x, x_t, at, at.start - W, W))
    d_window, d_taps, d_offset = _zeros(at, W), _zeros(at, W), tl.zeros_like(offset)

    # A token's gradient is complete W − 1 tokens later, so the walk goes on past its stretch.
    for first in range(at.start, at.stop + W - 1, ROWS):
        rows, d_rows = _load_rows(x, x_t, at, first, ROWS), _load_rows(dy, dy_t, at, first, ROWS)
        places = _load_positions(positions, at, first, TILES)
        out = dx + (at.b * T + first - (W - 1)) * TILES.channels + at.c
        for n in tl.static_range(ROWS):
            window = window[1:] + (rows[n].to(tl.float32),)  # noqa: RUF005
            seen, dz = _seen(window, places[n]), d_rows[n].to(tl.float32)
            if TILES.silu:
                dz *= silu_slope(_convolve(seen, taps, offset))
            dz = _or_filler(dz, places[n])
            own = tl.where(first + n < at.stop, dz, 0.0)
            d_offset += own
            sums, d_inputs = (), ()
            for tap in tl.static_range(W):
                sums += (d_taps[tap] + own * seen[tap],)
                if tap == W - 1:
                    d_inputs += (taps[tap] * dz,)
                else:
                    reached = tl.where(places[n] >= W - 1 - tap, dz, 0.0)
                    d_inputs += (d_window[tap + 1] + taps[tap] * reached,)
            d_taps, d_window, t = sums, d_inputs, first + n - (W - 1)
            live = only_if((t >= at.start) & (t < at.stop), at.inside)
            tl.store(out + n * TILES.channels, narrow(d_window[0], dx.dtype.element_ty), live)

    number = at.b * tl.cdiv(T, L) + at.start // L
    partials += number * ((W + 1) * TILES.channels) + at.c
    for tap in tl.static_range(W):
        tl.store(partials + tap * TILES.channels, d_taps[tap], at.inside)
    tl.store(partials + W * TILES.channels, d_offset, at.inside)
