"""The gated delta rule, as Qwen3.5 has it, and the families that only project it differently.

q, k, v = silu(conv(qkv))
log_decay = −exp(A_log) · softplus(dt + dt_bias)
y = out_proj(norm(delta_rule(q, k, v, log_decay, beta), gate))
"""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from safeops import fused
from safeops.hf.recurrent.kind import RecurrentKind, can_fuse
from safeops.hf.recurrent.past import NoCache, OwnCache, Past
from safeops_kernels.args import DeltaLayerStep, GatedNorm, Gates, Unconvolved


class Projections(NamedTuple):
    """What a layer projects from its input. Each tensor starts with `[batch, time]`."""

    qkv: list[Tensor]  # q, k and v before the convolution, or one tensor of them side by side
    gate: Tensor  # the output gate, before its activation
    gates: Gates | list[Tensor]  # or log_decay and beta, if they are computed already


def _computed(gates: Gates | list[Tensor], backend: str) -> Any:
    return fused.compute_gates(gates, backend) if isinstance(gates, Gates) else gates


class GatedDelta(RecurrentKind):
    rules: ClassVar[tuple[str, ...]] = ("torch_chunk_gated_delta_rule",)
    parts: ClassVar[tuple[str, ...]] = (
        *("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
        *("A_log", "dt_bias"),
    )
    norm: ClassVar[str] = "norm"
    out_proj: ClassVar[str] = "out_proj"

    def parts_of(self, layer: Any) -> set[str]:
        return super().parts_of(layer) | {self.norm, self.out_proj}

    def state_sizes(self, layer: Any) -> tuple[int, int, int]:
        return layer.num_v_heads, layer.head_k_dim, layer.head_v_dim

    def project(self, layer: Any, x: Tensor) -> Projections:
        qkv, gate, beta_logit = layer.in_proj_qkv(x), layer.in_proj_z(x), layer.in_proj_b(x)
        gates = Gates(layer.in_proj_a(x), layer.A_log, layer.dt_bias, beta_logit)
        return Projections([qkv], gate, gates)

    def mix(self, layer: Any, hidden: Tensor, past: Past) -> Any:
        projected = self.project(layer, past.mask(hidden))
        out = self._fused_step(layer, projected, past) if isinstance(past, OwnCache) else None
        if out is None:
            out = self._normalize(layer, self._rule(layer, projected, past), projected.gate)
        return getattr(layer, self.out_proj)(out.reshape(*hidden.shape[:2], -1))

    def _split(self, layer: Any, qkv: Tensor, dim: int = 2) -> list[Tensor]:
        heads, _, value_dim = self.state_sizes(layer)
        keys = (layer.conv_dim - heads * value_dim) // 2
        return list(qkv.split([keys, keys, heads * value_dim], dim))

    def _unconvolved(self, layer: Any, qkv: list[Tensor]) -> Unconvolved:
        weights = self._split(layer, layer.conv1d.weight.squeeze(1), 0)
        return Unconvolved(*(qkv if len(qkv) == 3 else self._split(layer, qkv[0])), *weights)

    def _fused_step(self, layer: Any, projected: Projections, past: OwnCache) -> Tensor | None:
        """All from the convolution to the norm, if this is a plain decode step on the kernels."""
        (qkv, gate, gates), (heads, _, _) = projected, self.state_sizes(layer)
        if layer.conv1d.bias is not None or not isinstance(gates, Gates):
            return None
        tokens, norm = self._unconvolved(layer, qkv), self._fused_norm(layer, gate)
        if norm is None or not fused.can_step(past.cache, past.index, tokens, heads):
            return None
        return fused.step_layer(past.cache, past.index, DeltaLayerStep(tokens, gates, norm))

    def _rule(self, layer: Any, projected: Projections, past: Past) -> Tensor:
        (qkv, _, gates), (heads, key_dim, _) = projected, self.state_sizes(layer)
        log_decay, beta = _computed(gates, layer.safeops_backend)
        if isinstance(past, NoCache) and layer.conv1d.bias is None:
            tokens = self._unconvolved(layer, [past.join_rows(x) for x in qkv])
            log_decay, beta = past.join_rows(past.restart(log_decay)), past.join_rows(beta)
            return fused.convolved_delta_rule(tokens, log_decay, beta, key_dim, **past.options())
        convolved = past.convolve(torch.cat(qkv, 2) if len(qkv) == 3 else qkv[0], layer.conv1d)
        q, k, v = fused.rule_inputs(self._split(layer, convolved), key_dim, heads)
        return past.attend(q, k, v, log_decay=log_decay, beta=beta, qk_l2norm=True)

    def _fused_norm(self, layer: Any, gate: Tensor) -> GatedNorm | None:
        norm, (heads, _, value_dim) = getattr(layer, self.norm), self.state_sizes(layer)
        if not can_fuse(layer, norm) or norm.activation not in ("silu", "sigmoid"):
            return None
        gate = gate.reshape(*gate.shape[:2], heads, value_dim)
        return GatedNorm(norm.weight, norm.variance_epsilon, gate, norm.activation == "sigmoid")

    def _normalize(self, layer: Any, out: Tensor, gate: Tensor) -> Any:
        (heads, _, value_dim), backend = self.state_sizes(layer), layer.safeops_backend
        out = out.reshape(*gate.shape[:2], heads, value_dim)
        if fused.can_normalize(out, backend) and (norm := self._fused_norm(layer, gate)):
            return fused.gated_rms_norm(out, norm, backend)
        return getattr(layer, self.norm)(out.reshape(-1, value_dim), gate.reshape(-1, value_dim))


class Qwen3NextGatedDelta(GatedDelta):
    """Its two fused projections are ordered by key head."""

    parts = ("in_proj_qkvz", "in_proj_ba", "A_log", "dt_bias")

    def project(self, layer: Any, x: Tensor) -> Projections:
        qkvz, ba = layer.in_proj_qkvz(x), layer.in_proj_ba(x)
        q, k, v, gate, beta_logit, dt = layer.fix_query_key_value_ordering(qkvz, ba)
        qkv = torch.cat([q.flatten(2), k.flatten(2), v.flatten(2)], 2)
        return Projections([qkv], gate, Gates(dt, layer.A_log, layer.dt_bias, beta_logit))


class OlmoGatedDelta(GatedDelta):
    parts = ("q_proj", "k_proj", "v_proj", "b_proj", "a_proj", "g_proj", "A_log", "dt_bias")
    norm, out_proj = "o_norm", "o_proj"

    def project(self, layer: Any, x: Tensor) -> Projections:
        qkv, limit = [layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], 1 + layer.allow_neg_eigval
        gates = Gates(layer.a_proj(x), layer.A_log, layer.dt_bias, layer.b_proj(x), limit)
        return Projections(qkv, layer.g_proj(x), gates)
