"""What the layers with a recurrent state share."""

import math
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from safeops._backend import Backend, Device
from safeops._compat import is_plain
from safeops.cache import StateCache
from safeops.cache.pages import pool_sizes
from safeops.fused import compute_gates, gated_rms_norm
from safeops.linear import linear_attention
from safeops.nn.layer import (
    HeadNorm,
    Layer,
    LowRank,
    check_groups,
    head_size,
    local_part,
    projector,
    split_heads,
)
from safeops_kernels.args import ConvInputs, GatedNorm, Gates


class AcrossRanks(Protocol):
    """`linear_attention` and `causal_conv1d`, of one rank's slice of time."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor: ...

    def convolve(self, inputs: ConvInputs, backend: Backend) -> Tensor: ...


class RecurrentLayer(Layer):
    """A fused kernel stands in for a submodule only while that `is_plain`."""

    cache_type = StateCache
    norm: Any
    across_ranks: AcrossRanks | None = None  # TimeParallel sets it
    sigmoid_gate = False  # whether the norm's gate is a sigmoid, rather than SiLU

    def __init__(
        self,
        dim: int,
        num_heads: int,
        num_value_heads: int | None,
        key_dim: int | None,
        value_dim: int | None,
        device: Device,
        dtype: torch.dtype | None,
        backend: Backend,
    ) -> None:
        super().__init__(dim, num_heads, dtype, backend)
        num_value_heads = num_heads if num_value_heads is None else num_value_heads
        check_groups("num_value_heads", num_value_heads, "num_heads", num_heads)
        self.key_dim = head_size("key_dim", key_dim, dim, num_heads)
        value_dim = self.key_dim if value_dim is None else value_dim
        self.value_dim = head_size("value_dim", value_dim, dim, num_heads)
        linear = projector(device, dtype)
        self.q_proj = linear(dim, num_heads * self.key_dim)
        self.k_proj = linear(dim, num_heads * self.key_dim)
        self.v_proj = linear(dim, num_value_heads * self.value_dim)
        self.o_proj = linear(num_value_heads * self.value_dim, dim)

    def make_cache(
        self,
        batch_size: int,
        max_length: int,
        *,
        num_pages: int | None = None,
        page_size: int | None = None,
        ring: bool = False,
        cache_dtype: torch.dtype | None = None,
    ) -> StateCache:
        """A row for each sequence, on the weights' device.

        A state's size doesn't depend on the other arguments. They are those of `Attention`'s, so
        that one call serves every layer of a model.
        """
        pool_sizes(batch_size, max_length, num_pages, page_size)
        weight = self.v_proj.weight
        return StateCache(
            batch_size,
            self._value_heads,
            self.key_dim,
            self.value_dim,
            dtype=torch.promote_types(weight.dtype, torch.float32),
            device=weight.device,
            backend=self.backend,
            **self._cache_options(),
        )

    @property
    def key_heads(self) -> int:
        return self._local_size(self.k_proj) // self.key_dim

    @property
    def _value_heads(self) -> int:
        return self._local_size(self.v_proj) // self.value_dim

    def _qkv(self) -> list[nn.Linear]:
        return [self.q_proj, self.k_proj, self.v_proj]

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if self.across_ranks is not None:
            return self.across_ranks.attend(q, k, v, backend=self.backend, **options)
        return linear_attention(q, k, v, backend=self.backend, **options)[0]

    def _norm_record(self, gate: Tensor | None) -> GatedNorm:
        norm: GatedNorm = self.norm.record(gate)
        return norm._replace(sigmoid=self.sigmoid_gate)

    def _normalize(self, out: Tensor, gate: Tensor | None = None) -> Tensor:
        if is_plain(self.norm, HeadNorm):
            return gated_rms_norm(out, self._norm_record(gate), self.backend)
        normed: Tensor = self.norm(out)
        if gate is None:
            return normed
        return normed * (gate.sigmoid() if self.sigmoid_gate else silu(gate))

    def _cache_options(self) -> dict[str, Any]:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"key_dim={self.key_dim}, value_dim={self.value_dim}"


class ShortConvolution(nn.Module):
    """Holds the weight of a `causal_conv1d`, and maybe a bias."""

    def __init__(
        self,
        channels: int,
        size: int,
        device: Device,
        dtype: torch.dtype | None,
        *,
        bias: bool = False,
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels, size, device=device, dtype=dtype))
        if bias:
            self.bias = nn.Parameter(torch.empty(channels, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.weight.shape[1] ** -0.5  # as in nn.Conv1d
        for x in self.parameters():
            nn.init.uniform_(x, -bound, bound)

    def forward(self) -> Tensor:
        return local_part(self.weight)


class DecayGate(nn.Module):
    """Mamba-2's: `log_decay = −exp(log_rate) · softplus(proj(x) + bias)`, for each head.

    With `key_dim` it is KDA's: each key channel has a step, from a projection of that rank.
    """

    RATES = 1.0, 16.0
    STEPS = 1e-3, 1e-1  # of the softplus, at the start
    key_dim: int | None = None
    proj: nn.Module

    def __init__(
        self,
        dim: int,
        heads: int,
        device: Device,
        dtype: torch.dtype | None,
        key_dim: int | None = None,
    ) -> None:
        super().__init__()
        self.key_dim, steps = key_dim, heads * (key_dim or 1)
        if key_dim is None:
            self.proj = projector(device, dtype)(dim, steps)
        else:
            self.proj = LowRank(dim, key_dim, steps, device, dtype)
        self.log_rate = nn.Parameter(torch.empty(heads, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(steps, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        with torch.no_grad():
            self.log_rate.uniform_(*self.RATES).log_()
            self.bias.uniform_(*map(math.log, self.STEPS))  # softplus is nearly exp down there

    def record(self, step: Tensor, beta_logit: Tensor | None = None, beta_limit: int = 1) -> Gates:
        """`step` is `proj(x)`."""
        bias = local_part(self.bias)
        if self.key_dim is not None:
            step, bias = split_heads(step, self.key_dim), bias.view(-1, self.key_dim)
        return Gates(step, local_part(self.log_rate), bias, beta_logit, beta_limit)

    def forward(self, x: Tensor) -> Tensor:
        return compute_gates(self.record(self.proj(x)), "torch")[0]
