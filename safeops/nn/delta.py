"""The gated delta rule as a layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from safeops._backend import Backend, Device
from safeops._checks import check_eps, check_flag, check_size
from safeops._conv import causal_conv
from safeops._varlen import positions_in
from safeops.linear import linear_attention
from safeops.nn import layer
from safeops.nn.layer import HeadNorm, local_part, split_heads, widened
from safeops.nn.recurrent import DecayGate, RecurrentLayer
from safeops_kernels.limits import MAX_CONV_SIZE


class ShortConvolution(nn.Module):
    """A causal convolution of each channel with its own `weight[channel]`."""

    def __init__(self, channels: int, size: int, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, size, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5  # as in nn.Conv1d
        nn.init.uniform_(self.weight, -bound, bound)

    def forward(self, x: Tensor, positions: Tensor | None) -> Tensor:
        return causal_conv(x, local_part(self.weight), positions=positions)


class GatedDeltaNet(RecurrentLayer):
    """The gated delta rule between a short convolution and a gated norm, over a `StateCache`.

    >>> layer, x = GatedDeltaNet(32, 2, num_value_heads=4), torch.randn(1, 5, 32)
    >>> cached = layer(x, layer.make_cache(batch_size=1, max_length=8), torch.arange(5))
    >>> torch.allclose(cached, layer(x), atol=1e-5)
    True

    Args:
        num_value_heads: A multiple of `num_heads`, which is the default.
        key_dim, value_dim: Of each head. They default to `dim // num_heads` and to `key_dim`.
        conv_size: The tokens that the convolution of q, k and v spans, or 0 for none.
        negative_eigenvalues: Let beta reach 2 rather than 1, so that a key can flip what it finds.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        num_value_heads: int | None = None,
        key_dim: int | None = None,
        value_dim: int | None = None,
        conv_size: int = 4,
        negative_eigenvalues: bool = False,
        norm_eps: float = 1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(
            dim, num_heads, num_value_heads, key_dim, value_dim, device, dtype, backend
        )
        check_size("conv_size", conv_size, least=0, most=MAX_CONV_SIZE)
        check_flag("negative_eigenvalues", negative_eigenvalues)
        check_eps(norm_eps, "norm_eps")
        self.conv_size, self.negative_eigenvalues = int(conv_size), negative_eigenvalues
        linear, heads = layer.projector(device, dtype), self._value_heads
        if conv_size:
            self.q_conv, self.k_conv, self.v_conv = (
                ShortConvolution(p.out_features, conv_size, device, dtype) for p in self._qkv()
            )
        self.decay = DecayGate(dim, heads, device, dtype)
        self.beta_proj = linear(dim, heads)
        self.gate_proj = linear(dim, heads * self.value_dim)
        self.norm = HeadNorm(self.value_dim, norm_eps, device, dtype)

    def _qkv(self) -> list[nn.Linear]:
        return [self.q_proj, self.k_proj, self.v_proj]

    def _cache_options(self) -> dict[str, Any]:
        channels = sum(map(self._local_size, self._qkv())) if self.conv_size else 0
        return {"conv_dim": channels, "conv_size": self.conv_size}

    def _mix(self, x: Tensor, cache: Any, index: Any, cu_seqlens: Tensor | None) -> Tensor:
        parts = [projection(x) for projection in self._qkv()]
        if cache is not None:
            layer.check_cache_heads(cache.states.shape[1], parts[2].shape[2] // self.value_dim)
        if self.conv_size:
            parts = self._convolve(parts, cache, index, cu_seqlens)
        sizes = self.key_dim, self.key_dim, self.value_dim
        q, k, v = (split_heads(silu(z), size) for z, size in zip(parts, sizes, strict=True))
        beta = widened(self.beta_proj(x)).sigmoid()
        beta = 2 * beta if self.negative_eigenvalues else beta
        options: dict[str, Any] = {"log_decay": self.decay(x), "beta": beta, "qk_l2norm": True}
        if cache is None:
            options |= {"cu_seqlens": cu_seqlens, "backend": self.backend}
            out, _ = linear_attention(q, k, v, **options)
        else:
            out = cache(q, k, v, index, **options)
        gated: Tensor = self.norm(out) * silu(split_heads(self.gate_proj(x), self.value_dim))
        return gated

    def _convolve(
        self, parts: list[Tensor], cache: Any, index: Any, cu_seqlens: Tensor | None
    ) -> list[Tensor]:
        convolutions = self.q_conv, self.k_conv, self.v_conv
        if cache is None:
            positions = None if cu_seqlens is None else positions_in(parts[0], cu_seqlens)
            return [conv(x, positions) for conv, x in zip(convolutions, parts, strict=True)]
        weight = torch.cat([local_part(conv.weight) for conv in convolutions])
        mixed = cache.convolve(torch.cat(parts, 2), weight, index)
        return list(mixed.split([x.shape[2] for x in parts], 2))
