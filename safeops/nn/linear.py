"""Additive linear attention as a layer."""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from safeops._backend import Backend, Device
from safeops._checks import check_choice, check_eps, check_flag
from safeops._compat import is_plain
from safeops.fused import compute_gates
from safeops.nn.layer import HeadNorm, LowRank, check_cache_heads, local_part, split_heads
from safeops.nn.recurrent import DecayGate, RecurrentLayer
from safeops_kernels.args import Gates, state_dtype

FeatureMap = Literal["elu", "relu", "silu", "identity"] | Callable[[Tensor], Tensor]


class _PositiveElu(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        """elu(x) + 1, which written so would round to 0 in bfloat16 from x = −6 down."""
        return torch.where(x > 0, x + 1, x.clamp(max=0).exp().to(x.dtype))


FEATURE_MAPS = {"elu": _PositiveElu, "relu": nn.ReLU, "silu": nn.SiLU, "identity": nn.Identity}
SIGNED_MAPS = ("silu", "identity")


class FixedDecay(nn.Module):
    """Each head keeps 1 − 1 / span a token. The spans run from 32 to 4096, by equal factors."""

    log_decay: Tensor

    def __init__(self, heads: int, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.register_buffer("log_decay", torch.empty(heads, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        # Counted on a tensor like the buffer, which may be sharded.
        head = torch.ones_like(self.log_decay, dtype=torch.float32).cumsum(0) - 1
        exponents = 5 + 7 * head / max(len(head) - 1, 1)
        self.log_decay.copy_((-(2**-exponents)).log1p())

    def forward(self, x: Tensor) -> Tensor:
        return local_part(self.log_decay)


class ChannelDecay(nn.Module):
    """GLA's: `log_decay = logsigmoid(proj(x) + bias) / 16`, for each key channel."""

    RANK = TEMPERATURE = 16

    def __init__(
        self, dim: int, heads: int, key_dim: int, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.key_dim = key_dim
        self.proj = LowRank(dim, self.RANK, heads * key_dim, device, dtype)
        self.bias = nn.Parameter(torch.zeros(heads * key_dim, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.bias)

    def record(self, step: Tensor) -> Gates:
        """`step` is `proj(x)`. This uses logsigmoid(x) = −softplus(−x)."""
        bias = local_part(self.bias).view(-1, self.key_dim)
        log_rate = bias.new_full((len(bias),), -math.log(self.TEMPERATURE), dtype=state_dtype(bias))
        return Gates(-split_heads(step, self.key_dim), log_rate, -bias)

    def forward(self, x: Tensor) -> Tensor:
        return compute_gates(self.record(self.proj(x)), "torch")[0]


class LinearAttention(RecurrentLayer):
    """`linear_attention` of features of q and k, over a `StateCache`.

    >>> layer, x = LinearAttention(32, 4, decay="gated"), torch.randn(1, 5, 32)
    >>> cached = layer(x, layer.make_cache(batch_size=1, max_length=8), torch.arange(5))
    >>> torch.allclose(cached, layer(x), atol=1e-5)
    True

    Args:
        num_value_heads: A multiple of `num_heads`, which is the default.
        key_dim, value_dim: Of each head. They default to `dim // num_heads` and to `key_dim`.
        feature_map: Applied to q and k: "elu" for elu + 1, "relu", "silu", "identity", or a
            function or module that keeps the shape.
        decay: None, "fixed" for each head, "gated" by each token, or "channel": gated for each key
            channel, as in GLA.
        normalize: Divide by the sum of the scores plus `norm_eps`, which needs features that are
            never negative. Otherwise each head's output gets an RMS norm.
    """

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        num_value_heads: int | None = None,
        key_dim: int | None = None,
        value_dim: int | None = None,
        feature_map: FeatureMap = "elu",
        decay: Literal["fixed", "gated", "channel"] | None = None,
        normalize: bool = True,
        norm_eps: float = 1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(
            dim, num_heads, num_value_heads, key_dim, value_dim, device, dtype, backend
        )
        check_choice("decay", decay, (None, "fixed", "gated", "channel"))
        check_flag("normalize", normalize)
        check_eps(norm_eps, "norm_eps")
        if not callable(feature_map):
            check_choice("feature_map", feature_map, FEATURE_MAPS)
            if normalize and feature_map in SIGNED_MAPS:
                raise ValueError(
                    f"normalize needs features that are never negative, got {feature_map!r}. "
                    "Pass normalize=False, or use 'elu' or 'relu'."
                )
        self.feature_map = feature_map if callable(feature_map) else FEATURE_MAPS[feature_map]()
        self.normalize, self.eps = normalize, float(norm_eps)
        self.decay: Any = None
        if decay == "fixed":
            self.decay = FixedDecay(self._value_heads, device, dtype)
        elif decay == "gated":
            self.decay = DecayGate(dim, self._value_heads, device, dtype)
        elif decay == "channel":
            self.decay = ChannelDecay(dim, self._value_heads, self.key_dim, device, dtype)
        self.norm = (
            nn.Identity() if normalize else HeadNorm(self.value_dim, norm_eps, device, dtype)
        )

    def _cache_options(self) -> dict[str, Any]:
        return {"normalize": self.normalize}

    def _mix(self, x: Tensor, cache: Any, index: Any, cu_seqlens: Tensor | None) -> Tensor:
        q, k = (
            self.feature_map(split_heads(p(x), self.key_dim)) for p in (self.q_proj, self.k_proj)
        )
        v = split_heads(self.v_proj(x), self.value_dim)
        options: dict[str, Any] = {"eps": self.eps}
        if is_plain(self.decay, DecayGate) or is_plain(self.decay, ChannelDecay):
            gates = self.decay.record(self.decay.proj(x))
            options["log_decay"], _ = compute_gates(gates, self.backend)
        elif self.decay is not None:
            options["log_decay"] = self.decay(x)
        if cache is None:
            out = self._attend(q, k, v, cu_seqlens=cu_seqlens, normalize=self.normalize, **options)
        elif cache.normalize != self.normalize:
            raise ValueError(
                f"The cache has normalize={cache.normalize}, unlike this layer. "
                "Use the cache from this layer's make_cache."
            )
        else:
            check_cache_heads(cache.states.shape[1], v.shape[2])
            out = cache(q, k, v, index, **options)
        return self._normalize(out)
