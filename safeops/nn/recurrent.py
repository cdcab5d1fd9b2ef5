"""What the two layers with a recurrent state share."""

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
from safeops.nn.layer import HeadNorm, Layer, check_groups, head_size, local_part, projector
from safeops_kernels.args import ConvInputs, Gates


class AcrossRanks(Protocol):
    """`linear_attention` and `causal_conv1d`, of one rank's slice of time."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor: ...

    def convolve(self, inputs: ConvInputs, backend: Backend) -> Tensor: ...


class RecurrentLayer(Layer):
    """A fused kernel stands in for a submodule only while that `is_plain`."""

    cache_type = StateCache
    norm: Any
    across_ranks: AcrossRanks | None = None  # TimeParallel sets it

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

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        if self.across_ranks is not None:
            return self.across_ranks.attend(q, k, v, backend=self.backend, **options)
        return linear_attention(q, k, v, backend=self.backend, **options)[0]

    def _normalize(self, out: Tensor, gate: Tensor | None = None) -> Tensor:
        if is_plain(self.norm, HeadNorm):
            return gated_rms_norm(out, self.norm.record(gate), self.backend)
        normed: Tensor = self.norm(out)
        return normed if gate is None else normed * silu(gate)

    def _cache_options(self) -> dict[str, Any]:
        raise NotImplementedError

    def extra_repr(self) -> str:
        return f"key_dim={self.key_dim}, value_dim={self.value_dim}"


class DecayGate(nn.Module):
    """Mamba-2's: `log_decay = −exp(log_rate) · softplus(proj(x) + bias)`, for each head."""

    RATES = 1.0, 16.0
    STEPS = 1e-3, 1e-1  # of the softplus, at the start

    def __init__(self, dim: int, heads: int, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.proj = projector(device, dtype)(dim, heads)
        self.log_rate = nn.Parameter(torch.empty(heads, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(heads, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        with torch.no_grad():
            self.log_rate.uniform_(*self.RATES).log_()
            self.bias.uniform_(*map(math.log, self.STEPS))  # softplus is nearly exp down there

    def record(self, step: Tensor, beta_logit: Tensor | None = None, beta_limit: int = 1) -> Gates:
        """`step` is `proj(x)`."""
        return Gates(step, local_part(self.log_rate), local_part(self.bias), beta_logit, beta_limit)

    def forward(self, x: Tensor) -> Tensor:
        return compute_gates(self.record(self.proj(x)), "torch")[0]
