"""Kimi delta attention (KDA): the gated delta rule, with a decay for each key channel.

log_decay = −exp(A_log) · softplus(dt + dt_bias)
    or, with a floor,  floor · sigmoid(exp(A_log) · (dt + dt_bias))
"""

from typing import Any, ClassVar

from torch import Tensor

from safeops.hf.recurrent.gated_delta import GatedDelta, Projections
from safeops.hf.recurrent.kind import can_fuse
from safeops_kernels.args import Gates

_PARTS = "q_proj", "k_proj", "v_proj", "b_proj", "forget_gate"


class KDA(GatedDelta):
    rules = ("chunk_kimi_delta_attention",)
    parts: ClassVar[tuple[str, ...]] = (*_PARTS, "g_a_proj", "g_b_proj")
    norm, out_proj = "o_norm", "o_proj"

    def state_sizes(self, layer: Any) -> tuple[int, int, int]:
        return layer.num_heads, layer.head_dim, layer.head_dim

    def project(self, layer: Any, x: Tensor) -> Projections:
        qkv, gate = [layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)], self.output_gate(layer, x)
        forget, beta_logit = layer.forget_gate, layer.b_proj(x)
        if not can_fuse(layer, forget):
            return Projections(qkv, gate, [forget(x), beta_logit.sigmoid()])
        shape = layer.num_heads, layer.head_dim
        dt = self.time_step(forget, x).reshape(*x.shape[:2], *shape)
        rate, bias = forget.A_log.flatten(), forget.dt_bias.view(shape)
        return Projections(qkv, gate, Gates(dt, rate, bias, beta_logit, floor=self.floor(forget)))

    def output_gate(self, layer: Any, x: Tensor) -> Any:
        return layer.g_b_proj(layer.g_a_proj(x))

    def time_step(self, forget: Any, x: Tensor) -> Any:
        return forget.f_b_proj(forget.f_a_proj(x))

    def floor(self, forget: Any) -> Any:
        return None


class GlmKDA(KDA):
    def floor(self, forget: Any) -> Any:
        return forget.safe_gate_lower_bound


class BailingKDA(KDA):
    """Its two gates have full rank."""

    parts = (*_PARTS, "g_proj")

    def output_gate(self, layer: Any, x: Tensor) -> Any:
        return layer.g_proj(x)

    def time_step(self, forget: Any, x: Tensor) -> Any:
        return forget.f_proj(x)

    def floor(self, forget: Any) -> Any:
        return forget.lower_bound if forget.safe_gate else None
