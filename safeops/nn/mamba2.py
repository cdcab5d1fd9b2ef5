"""Mamba-2 as a layer. Its C, B and x are linear attention's q, k and v, and are named so here."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from safeops import fused
from safeops._backend import Backend, Device
from safeops._checks import check_eps, check_size
from safeops._compat import is_plain
from safeops.nn import layer
from safeops.nn.layer import HeadNorm, local_part, split_heads
from safeops.nn.recurrent import DecayGate, RecurrentLayer, ShortConvolution
from safeops_kernels.args import GatedNorm, Unconvolved
from safeops_kernels.limits import MAX_CONV_SIZE

EXPANSION = 2  # of all heads together over dim, by default


class Discretization(DecayGate):
    def forward(self, x: Tensor) -> Any:
        """Each head's step, dt, and the log_decay over that step."""
        return fused.discretize(self.record(self.proj(x)))


class Skip(nn.Module):
    """Holds the paper's D: how much of each head's x passes the state by."""

    def __init__(self, heads: int, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(heads, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(self) -> Tensor:
        return local_part(self.weight)


class GroupNorm(HeadNorm):
    """RMS norm over each group of heads, with a weight for every channel."""

    def __init__(
        self, groups: int, size: int, eps: float, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__(groups * size, eps, device, dtype)
        self.size = size

    def record(self, gate: Tensor | None) -> GatedNorm:
        weight = local_part(self.weight).view(-1, self.size)
        return GatedNorm(weight, self.eps, gate, gate_first=True)


class Mamba2(RecurrentLayer):
    """The state-space dual between a short convolution and a gated norm, over a `StateCache`.

    >>> layer, x = Mamba2(32, 4, state_dim=16), torch.randn(1, 5, 32)
    >>> cached = layer(x, layer.make_cache(batch_size=1, max_length=8), torch.arange(5))
    >>> torch.allclose(cached, layer(x), atol=1e-5)
    True

    Args:
        head_dim: Defaults to `2 * dim // num_heads`.
        state_dim: The size of B and C. Each head's state is `[state_dim, head_dim]`.
        num_groups: Divides `num_heads`. A group's heads share B and C, and are normalized together.
        conv_size: The tokens that the convolution of x, B and C spans.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        head_dim: int | None = None,
        state_dim: int = 128,
        num_groups: int = 1,
        conv_size: int = 4,
        norm_eps: float = 1e-5,
        device: Device = None,
        dtype: torch.dtype | None = None,
        backend: Backend = "auto",
    ) -> None:
        check_size("dim", dim)
        layer.check_groups("num_heads", num_heads, "num_groups", num_groups)
        if head_dim is None and EXPANSION * dim % num_heads:
            raise ValueError(
                f"{EXPANSION} · dim must be a multiple of num_heads, got dim={dim} and {num_heads} "
                "heads. Or give head_dim."
            )
        head_dim = EXPANSION * dim // num_heads if head_dim is None else head_dim
        check_size("head_dim", head_dim)
        check_size("state_dim", state_dim)
        check_size("conv_size", conv_size, most=MAX_CONV_SIZE)
        check_eps(norm_eps, "norm_eps")
        super().__init__(dim, num_groups, num_heads, state_dim, head_dim, device, dtype, backend)
        self.conv_size, self.group_size = int(conv_size), int(num_heads * head_dim // num_groups)
        self.q_conv, self.k_conv, self.v_conv = (
            ShortConvolution(p.out_features, conv_size, device, dtype, bias=True)
            for p in self._qkv()
        )
        self.decay = Discretization(dim, num_heads, device, dtype)
        self.skip = Skip(num_heads, device, dtype)
        self.gate_proj = layer.projector(device, dtype)(dim, num_heads * head_dim)
        self.norm = GroupNorm(num_groups, self.group_size, norm_eps, device, dtype)

    def _cache_options(self) -> dict[str, Any]:
        return {"conv_dim": sum(map(self._local_size, self._qkv())), "conv_size": self.conv_size}

    def _mix(self, x: Tensor, cache: Any, index: Any, cu_seqlens: Tensor | None) -> Tensor:
        convs = self.q_conv, self.k_conv, self.v_conv
        qkv = fused.project_sequences(x, self._qkv(), self.backend)
        tokens = Unconvolved(*qkv, *[conv() for conv in convs])
        biases = [local_part(conv.bias) for conv in convs]
        dt, log_decay = self.decay(x)
        ssm = fused.SSM(dt, log_decay, self.skip(), self.key_dim)
        if cache is not None:
            layer.check_cache_heads(cache.states.shape[1], dt.shape[2])
            xbc, weight, bias = qkv[::-1], tokens[:2:-1], biases[::-1]
            joined = torch.cat(xbc, 2), torch.cat(weight), torch.cat(bias)
            out = fused.ssd_on_cache(cache, index, *joined, ssm)
        elif self.across_ranks is None:
            options: dict[str, Any] = {"cu_seqlens": cu_seqlens, "backend": self.backend}
            out = fused.convolved_ssd(tokens, fused.ConvBiases(*biases), ssm, **options)
        else:
            C, B, mixed = (
                self.across_ranks.convolve(inputs, self.backend)
                for inputs in fused.convolutions(tokens, cu_seqlens, None, biases)
            )
            out = fused.ssd(partial(self._attend, cu_seqlens=cu_seqlens), C, B, mixed, ssm)
        out, gate = (split_heads(y, self.group_size) for y in (out.flatten(2), self.gate_proj(x)))
        if is_plain(self.norm, GroupNorm):
            return fused.gated_rms_norm(out, self.norm.record(gate), self.backend)
        normed: Tensor = self.norm(out * silu(gate))
        return normed

    def extra_repr(self) -> str:
        return f"head_dim={self.value_dim}, state_dim={self.key_dim}"
