"""The launches of the gates and of the gated norm. Each fills in its last argument.

Parameters' gradients are summed from each program's part without atomics, so every run gives the
same bits.
"""

import torch
from torch import Tensor

from safeops_kernels.args import GatedNorm, Gates
from safeops_kernels.common import tile_io
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.launch import launcher
from safeops_kernels.common.partials import add_up
from safeops_kernels.common.tile_io import as_input, as_output, copy_back
from safeops_kernels.gating.gates import gates_bwd, gates_fwd
from safeops_kernels.gating.norm import gated_rms_norm_bwd, gated_rms_norm_fwd

_GATE_TILE = {"ROWS": 64, "BLOCK_H": 16}


def _contiguous(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.contiguous()


def _gate_launch(gates: Gates) -> tuple[tuple[int, int], dict[str, object]]:
    batch, length, heads = gates.step.shape
    grid = cdiv(batch * length, _GATE_TILE["ROWS"]), cdiv(heads, _GATE_TILE["BLOCK_H"])
    return grid, {
        "tokens": batch * length,
        "H": heads,
        "steps": gates.step.contiguous(),
        "log_rate": gates.log_rate.contiguous(),
        "step_bias": gates.step_bias.contiguous(),
        "logits": _contiguous(gates.beta_logit),
        "limit": float(gates.beta_limit),
        **_GATE_TILE,
    }


@launcher
def gates_forward(gates: Gates, results: tuple[Tensor, Tensor]) -> None:
    grid, arguments = _gate_launch(gates)
    gates_fwd[grid](**arguments, log_decay=results[0], beta=results[1])


@launcher
def gates_backward(gates: Gates, d_log_decay: Tensor, d_beta: Tensor, gradients: Gates) -> None:
    grid, arguments = _gate_launch(gates)
    partials = d_log_decay.new_empty(grid[0], 2, gates.step.shape[2])
    gates_bwd[grid](
        **arguments,
        d_log_decay=d_log_decay.contiguous(),
        d_beta=d_beta.contiguous(),
        d_steps=gradients.step,
        d_logits=gradients.beta_logit,
        partials=partials,
    )
    add_up(partials[:, 0], gradients.log_rate)
    add_up(partials[:, 1], gradients.step_bias)


def _norm_arguments(norm: GatedNorm) -> dict[str, object]:
    gates, weight = None if norm.gate is None else as_input(norm.gate), norm.norm_weight
    return {"gates": gates, "weight": weight.contiguous(), "eps": norm.eps, "SIZE": len(weight)}


@launcher
def norm_forward(x: Tensor, norm: GatedNorm, y: Tensor) -> None:
    ys = as_output(y)
    tile_io.launch_tokenwise(gated_rms_norm_fwd, ys, xs=as_input(x), ys=ys, **_norm_arguments(norm))
    copy_back(ys, y)


@launcher
def norm_backward(x: Tensor, norm: GatedNorm, d_y: Tensor, d_x: Tensor, d_norm: GatedNorm) -> None:
    dxs, d_gates = as_output(d_x), None if d_norm.gate is None else as_output(d_norm.gate)
    partials = x.new_empty(tile_io.count_blocks(dxs), x.shape[3], dtype=torch.float32)
    tile_io.launch_tokenwise(
        gated_rms_norm_bwd,
        dxs,
        xs=as_input(x),
        dys=as_input(d_y),
        dxs=dxs,
        d_gates=d_gates,
        partials=partials,
        **_norm_arguments(norm),
    )
    copy_back(dxs, d_x)
    if d_gates is not None and d_norm.gate is not None:
        copy_back(d_gates, d_norm.gate)
    add_up(partials, d_norm.norm_weight)
