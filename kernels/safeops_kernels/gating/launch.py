"""The launches of the gates, the gated norm and Mamba-2's parts. Each fills in its last arguments.

Parameters' gradients are summed from each program's part without atomics, so every run gives the
same bits.
"""

import torch
from torch import Tensor

from safeops_kernels.args import GatedNorm, Gates
from safeops_kernels.common import tile_io
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.launch import launcher
from safeops_kernels.common.partials import add_up
from safeops_kernels.common.tile_io import as_input, as_output, copy_back
from safeops_kernels.gating import ssd
from safeops_kernels.gating.gates import gates_bwd, gates_fwd
from safeops_kernels.gating.norm import Tiles, gated_rms_norm_bwd, gated_rms_norm_fwd

# For the gates: a step for each head, and for each channel. A backward program takes TURNS tiles.
_GATES_FORWARD = {"ROWS": 64, "COLUMNS": 16}, {"ROWS": 16, "COLUMNS": 256}
_GATES_BACKWARD = {"ROWS": 64, "COLUMNS": 16, "TURNS": 1}, {"ROWS": 8, "COLUMNS": 128, "TURNS": 16}
_NORM_TILE = 4096  # elements, unless one row has more
_NORM_ROWS = 32  # at least, in a backward program: each leaves a row of the weight's gradient
_NORM_COLUMNS = 512  # of a wide row, for each warp
_NORM_BUFFER = 2**16  # bytes of shared memory, for x, the gate and dy of the turns ahead


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _gate_launch(
    gates: Gates, tiles: tuple[dict[str, int], ...]
) -> tuple[tuple[int, int], dict[str, object]]:
    batch, length, heads, *channels = gates.step.shape
    K, tile = (channels[0], tiles[1]) if channels else (1, tiles[0])
    rows = tile["ROWS"] * tile.get("TURNS", 1)
    return (cdiv(batch * length, rows), cdiv(heads * K, tile["COLUMNS"])), {
        "tokens": batch * length,
        "H": heads,
        "steps": gates.step.contiguous(),
        "log_rate": gates.log_rate.contiguous(),
        "step_bias": gates.step_bias.contiguous(),
        "floor": gates.floor,
        "logits": _contiguous(gates.beta_logit),
        "limit": float(gates.beta_limit),
        "K": K,
        **tile,
    }


@launcher
def gates_forward(gates: Gates, results: tuple[Tensor, Tensor]) -> None:
    grid, arguments = _gate_launch(gates, _GATES_FORWARD)
    gates_fwd[grid](**arguments, log_decay=results[0], beta=results[1])


@launcher
def gates_backward(gates: Gates, d_log_decay: Tensor, d_beta: Tensor, gradients: Gates) -> None:
    grid, arguments = _gate_launch(gates, _GATES_BACKWARD)
    partials = d_log_decay.new_empty(grid[0], 2, *gates.step_bias.shape)
    gates_bwd[grid](
        **arguments,
        d_log_decay=d_log_decay.contiguous(),
        d_beta=d_beta.contiguous(),
        d_steps=gradients.step,
        d_logits=gradients.beta_logit,
        partials=partials,
    )
    add_up(partials[:, 1], gradients.step_bias)
    rate_parts = partials[:, 0]
    if rate_parts.ndim == 3:  # Each channel's total is then one part of its head's.
        rate_parts = partials.new_empty(gates.step_bias.shape[::-1])
        add_up(partials[:, 0], rate_parts.T)
    add_up(rate_parts, gradients.log_rate)


def _norm_launch(x: Tensor, norm: GatedNorm, least_rows: int) -> tuple[int, dict[str, object]]:
    (batch, length, heads, size), weight = x.shape, norm.norm_weight
    block_d = max(tile_io.ALIGNMENT, next_power_of_2(size))
    rows, weight_stride = cdiv(_NORM_TILE, block_d), size * (weight.ndim - 1)
    turns = cdiv(least_rows, rows)
    stages = min(turns, 1 + _NORM_BUFFER // (3 * rows * block_d * x.element_size()))
    tiles = Tiles(size, weight_stride, norm.sigmoid, norm.gate_first, block_d, rows, turns, stages)
    return batch * cdiv(length, rows * turns) * heads, {
        "T": length,
        "H": heads,
        "xs": as_input(x),
        "gates": None if norm.gate is None else as_input(norm.gate),
        "weight": weight.contiguous(),
        "eps": norm.eps,
        "TILES": tiles,
        "num_warps": min(32, max(4, block_d // _NORM_COLUMNS)),
    }


@launcher
def norm_forward(x: Tensor, norm: GatedNorm, y: Tensor) -> None:
    programs, arguments = _norm_launch(x, norm, 1)
    gated_rms_norm_fwd[(programs,)](**arguments, ys=(ys := as_output(y)))
    copy_back(ys, y)


@launcher
def norm_backward(x: Tensor, norm: GatedNorm, d_y: Tensor, d_x: Tensor, d_norm: GatedNorm) -> None:
    programs, arguments = _norm_launch(x, norm, _NORM_ROWS)
    dxs, d_gates = as_output(d_x), None if d_norm.gate is None else as_output(d_norm.gate)
    partials = x.new_empty(programs, x.shape[3], dtype=torch.float32)
    gated_rms_norm_bwd[(programs,)](
        **arguments, dys=as_input(d_y), dxs=dxs, d_gates=d_gates, partials=partials
    )
    copy_back(dxs, d_x)
    if d_gates is not None and d_norm.gate is not None:
        copy_back(d_gates, d_norm.gate)
    add_up(partials.view(-1, *norm.norm_weight.shape), d_norm.norm_weight)


@launcher
def ssd_values(x: Tensor, dt: Tensor, v: Tensor) -> None:
    vs = as_output(v)
    tile_io.launch_tokenwise(ssd.ssd_values, vs, xs=as_input(x), dt=dt.contiguous(), vs=vs)
    copy_back(vs, v)


@launcher
def ssd_add_skip(x: Tensor, skip: Tensor, y: Tensor) -> None:
    ys = as_input(y)
    tile_io.launch_tokenwise(ssd.ssd_add_skip, ys, xs=as_input(x), skip=skip.contiguous(), ys=ys)
    copy_back(ys, y)


@launcher
def ssd_backward(
    x: Tensor, dt: Tensor, skip: Tensor, d_y: Tensor, d_v: Tensor, d_dt: Tensor, d_skip: Tensor
) -> None:
    """d_v becomes x's gradient."""
    dvs = as_input(d_v)
    partials = x.new_empty(tile_io.count_blocks(dvs), dtype=torch.float32)
    tile_io.launch_tokenwise(
        ssd.ssd_bwd,
        dvs,
        xs=as_input(x),
        dt=dt.contiguous(),
        skip=skip.contiguous(),
        dys=as_input(d_y),
        dvs=dvs,
        d_dt=d_dt,
        partials=partials,
    )
    copy_back(dvs, d_v)
    add_up(partials.view(-1, len(skip)), d_skip)
