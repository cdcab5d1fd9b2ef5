"""Mamba-2, which is linear attention with q = C, k = B and v = dt · x.

gate, x, B, C, dt = in_proj(hidden)
x, B, C = silu(conv(x, B, C))
y = out_proj(norm((linear_attention(C, B, dt · x, log_decay = dt · A) + D · x) · silu(gate)))
"""

from typing import Any

from torch import Tensor
from torch.nn.functional import silu

from safeops import fused
from safeops.hf.recurrent.kind import RecurrentKind, can_fuse
from safeops.hf.recurrent.past import NoCache, OwnCache, Past, StockCache
from safeops_kernels.args import GatedNorm, Gates, Unconvolved


def _conv_sizes(layer: Any) -> list[int]:
    """The channels of x, B and C."""
    return [layer.intermediate_size, *[layer.n_groups * layer.ssm_state_size] * 2]


def _as_qkv(layer: Any, x: Tensor, dim: int) -> list[Tensor]:
    return list(x.split(_conv_sizes(layer), dim))[::-1]


class Mamba2(RecurrentKind):
    rules = ("mamba2_scan_forward", "mamba2_chunk_scan")
    parts = ("in_proj", "dt_bias", "A_log", "D", "norm", "out_proj")

    def state_sizes(self, layer: Any) -> tuple[int, int, int]:
        return layer.num_heads, layer.ssm_state_size, layer.head_dim

    def open_cache(self, layer: Any, cache: Any, fresh: NoCache) -> StockCache:
        return StockCache.open(layer, cache, fresh, transposed=True)

    def project(self, layer: Any, hidden: Tensor) -> Any:
        return layer.in_proj(hidden)

    def norm_layout(self, norm: Any) -> tuple[int, bool]:
        """Its groups, and whether it gates first. In transformers 5.17, some have no groups."""
        return len(norm.weight) // getattr(norm, "group_size", len(norm.weight)), True

    def mix(self, layer: Any, hidden: Tensor, past: Past) -> Any:
        # The backward pass joins the gradients of one split in one copy.
        convolved = _conv_sizes(layer) if isinstance(past, NoCache) else [layer.conv_dim]
        sizes = [layer.intermediate_size, *convolved, layer.num_heads]
        gate, *xbc, step = self.project(layer, past.mask(hidden)).split(sizes, 2)
        y = past.mask(_scan(layer, xbc, step, past).reshape(gate.shape))
        return layer.out_proj(self.normalize(layer, y, gate))

    def normalize(self, layer: Any, y: Tensor, gate: Tensor) -> Any:
        if not can_fuse(layer, norm := layer.norm):
            return norm(y, gate).reshape(y.shape).to(y.dtype)
        groups, gate_first = self.norm_layout(norm)
        y, gate = (x.reshape(*x.shape[:2], groups, -1) for x in (y, gate))
        weight, eps = norm.weight.view(groups, -1), norm.variance_epsilon
        record = GatedNorm(weight, eps, gate, gate_first=gate_first)
        return fused.gated_rms_norm(y, record, layer.safeops_backend).flatten(2)


def _scan(layer: Any, xbc: list[Tensor], step: Tensor, past: Past) -> Tensor:
    conv, gates = layer.conv1d, Gates(step, layer.A_log, layer.dt_bias)
    dt, log_decay = fused.discretize(gates, limits=tuple(layer.time_step_limit))
    ssm = fused.SSM(past.mask(dt), log_decay, layer.D, layer.ssm_state_size)
    if isinstance(past, OwnCache):
        weight = conv.weight.squeeze(1)
        return fused.ssd_on_cache(past.cache, past.index, xbc[0], weight, conv.bias, ssm)
    if isinstance(past, StockCache):
        C, B, x = _as_qkv(layer, past.convolve(xbc[0], conv), 2)
        return fused.ssd(past.attend, C, B, x, ssm)
    weights = _as_qkv(layer, conv.weight.squeeze(1), 0)
    tokens = Unconvolved(*[past.join_rows(x) for x in xbc[::-1]], *weights)
    biases = fused.ConvBiases(*([None] * 3 if conv.bias is None else _as_qkv(layer, conv.bias, 0)))
    dt, log_decay = past.join_rows(ssm.dt), past.join_rows(past.restart(log_decay))
    ssm = ssm._replace(dt=dt, log_decay=log_decay)
    return fused.convolved_ssd(tokens, biases, ssm, **past.options())


class FalconMamba2(Mamba2):
    """Falcon-H1's has multipliers, and a norm that may come before the gate or not at all."""

    def parts_of(self, layer: Any) -> set[str]:
        parts = super().parts_of(layer) | {"mup_vector"}
        return parts if layer.mamba_rms_norm else parts - {"norm"}

    def project(self, layer: Any, hidden: Tensor) -> Any:
        projected = layer.in_proj(hidden * layer.ssm_in_multiplier)
        return (projected * layer.mup_vector).to(projected.dtype)

    def norm_layout(self, norm: Any) -> tuple[int, bool]:
        return norm.n_groups, not norm.norm_before_gate

    def normalize(self, layer: Any, y: Tensor, gate: Tensor) -> Any:
        return super().normalize(layer, y, gate) if layer.mamba_rms_norm else y * silu(gate)
