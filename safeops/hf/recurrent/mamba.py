"""Mamba-1, whose selective scan has a decay for each entry of its state.

x, gate = in_proj(hidden)
x = silu(conv(x))
dt, B, C = x_proj(x),  dt = softplus(dt_proj(dt))
y = out_proj((selective_scan(x, dt, A, B, C) + D · x) · silu(gate))
"""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu, softplus

from safeops import fused
from safeops._compat import is_plain
from safeops.hf.recurrent.kind import RecurrentKind
from safeops.hf.recurrent.past import OwnCache, Past, StockCache
from safeops_kernels.args import SelectiveInputs, state_dtype


class Selection(NamedTuple):
    """The scan's inputs that depend on x. A group is a run of channels that share B and C."""

    step: Tensor  # [batch, time, channels], dt before its softplus
    B: Tensor  # [batch, time, groups, state_dim], like C
    C: Tensor


class Mamba(RecurrentKind):
    rules = ("mamba_scan_forward", "mamba_selective_scan")
    parts: ClassVar[tuple[str, ...]] = ("in_proj", "x_proj", "dt_proj", "A_log", "D", "out_proj")

    def state_sizes(self, layer: Any) -> tuple[int, int, int]:
        return layer.intermediate_size, layer.ssm_state_size, 1

    def project(self, layer: Any, hidden: Tensor) -> Any:
        """x and the gate."""
        return layer.in_proj(hidden).chunk(2, 2)

    def split(self, layer: Any, projected: Tensor) -> Any:
        """The low-rank dt, B and C."""
        return projected.split([layer.time_step_rank, *[layer.ssm_state_size] * 2], -1)

    def select(self, layer: Any, x: Tensor) -> Selection:
        (low_rank, b, c), up = self.split(layer, layer.x_proj(x)), layer.dt_proj
        if is_plain(up, nn.Linear):  # 16 bits are too few for its sum with the bias.
            step = linear(low_rank, up.weight).to(state_dtype(x)) + up.bias
        else:
            step = up(low_rank).to(state_dtype(x))
        return Selection(step, b[:, :, None], c[:, :, None])

    def mix(self, layer: Any, hidden: Tensor, past: Past) -> Any:
        x, gate = self.project(layer, past.mask(hidden))
        x = past.mask(past.convolve(x, layer.conv1d))
        step, b, c = self.select(layer, x)
        rate = -layer.A_log.to(step.dtype).exp().flatten(0, -2)
        y = _scan(layer, past, SelectiveInputs(x, softplus(step), b, c, rate))
        return layer.out_proj(((y + layer.D.flatten() * x) * silu(gate)).to(x.dtype))


def _scan(layer: Any, past: Past, inputs: SelectiveInputs) -> Tensor:
    if isinstance(past, OwnCache):
        return fused.selective_scan_on_cache(past.cache, past.index, inputs)

    def run(state: Any, x: Any, dt: Any, B: Any, C: Any, starts: Any) -> tuple[Tensor, Tensor]:
        piece = SelectiveInputs(x, dt, B, C, inputs.rate)
        y, state = fused.selective_scan(piece, state, starts, layer.safeops_backend)
        return y, state.reshape(-1, *layer.A_log.shape)

    positions = (past.fresh if isinstance(past, StockCache) else past).positions
    return past.recur(run, *inputs[:4], None if positions is None else positions == 0)


class NormedMamba(Mamba):
    """Falcon Mamba and Jamba normalize dt, B and C."""

    parts = (*Mamba.parts, "dt_layernorm", "b_layernorm", "c_layernorm")

    def split(self, layer: Any, projected: Tensor) -> Any:
        low_rank, b, c = super().split(layer, projected)
        return layer.dt_layernorm(low_rank), layer.b_layernorm(b), layer.c_layernorm(c)


class ZambaMamba(Mamba):
    """Zamba's channels fall into heads, each with projections of its own."""

    parts = ("in_proj", "x_proj_weight", "dt_proj_weight", "dt_proj_bias", "A_log", "D", "out_proj")

    def project(self, layer: Any, hidden: Tensor) -> Any:
        return layer.in_proj(hidden).reshape(*hidden.shape[:2], -1, 2).unbind(3)

    def select(self, layer: Any, x: Tensor) -> Selection:
        heads = x.reshape(*x.shape[:2], layer.n_mamba_heads, -1)
        low_rank, b, c = self.split(
            layer, torch.einsum("bthc,hrc->bthr", heads, layer.x_proj_weight)
        )
        step = torch.einsum("bthr,hcr->bthc", low_rank, layer.dt_proj_weight)
        return Selection((step.to(state_dtype(x)) + layer.dt_proj_bias).flatten(2), b, c)
