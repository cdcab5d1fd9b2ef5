"""The gated delta rule as a layer."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import silu

from safeops import fused
from safeops._backend import Backend, Device
from safeops._checks import check_choice, check_eps, check_flag, check_size
from safeops._compat import is_plain
from safeops.nn import layer
from safeops.nn.layer import HeadNorm, LowRank, split_heads
from safeops.nn.recurrent import DecayGate, RecurrentLayer, ShortConvolution
from safeops_kernels.args import DeltaLayerStep, Unconvolved, state_dtype
from safeops_kernels.limits import MAX_CONV_SIZE


class GatedDeltaNet(RecurrentLayer):
    """The gated delta rule between a short convolution and a gated norm, over a `StateCache`.

    >>> layer, x = GatedDeltaNet(32, 2, num_value_heads=4), torch.randn(1, 5, 32)
    >>> cached = layer(x, layer.make_cache(batch_size=1, max_length=8), torch.arange(5))
    >>> torch.allclose(cached, layer(x), atol=1e-5)
    True

    Args:
        num_value_heads: A multiple of `num_heads`, which is the default.
        key_dim, value_dim: Of each head. They default to `dim // num_heads` and to `key_dim`.
        decay: "gated" for each head, or "channel" for each key channel. That is Kimi Delta
            Attention (KDA), whose output gate is a sigmoid. Both of its gates have a low rank.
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
        decay: Literal["gated", "channel"] = "gated",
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
        check_choice("decay", decay, ("gated", "channel"))
        check_size("conv_size", conv_size, least=0, most=MAX_CONV_SIZE)
        check_flag("negative_eigenvalues", negative_eigenvalues)
        check_eps(norm_eps, "norm_eps")
        self.conv_size, self.negative_eigenvalues = int(conv_size), negative_eigenvalues
        linear, heads = layer.projector(device, dtype), self._value_heads
        if conv_size:
            self.q_conv, self.k_conv, self.v_conv = (
                ShortConvolution(p.out_features, conv_size, device, dtype) for p in self._qkv()
            )
        self.sigmoid_gate = is_kda = decay == "channel"
        self.decay = DecayGate(dim, heads, device, dtype, self.key_dim if is_kda else None)
        self.beta_proj, width = linear(dim, heads), heads * self.value_dim
        self.gate_proj = (
            LowRank(dim, self.value_dim, width, device, dtype) if is_kda else linear(dim, width)
        )
        self.norm = HeadNorm(self.value_dim, norm_eps, device, dtype)

    def _cache_options(self) -> dict[str, Any]:
        channels = sum(map(self._local_size, self._qkv())) if self.conv_size else 0
        return {"conv_dim": channels, "conv_size": self.conv_size}

    def _mix(self, x: Tensor, cache: Any, index: Any, cu_seqlens: Tensor | None) -> Tensor:
        weights = [self.q_conv(), self.k_conv(), self.v_conv()] if self.conv_size else []
        if cache is None:
            out = self._mix_sequences(x, weights, cu_seqlens)
        elif weights and (stepped := self._step(x, weights, cache, index)) is not None:
            return stepped
        else:
            out = self._mix_on_cache(x, weights, cache, index)
        # The gate comes last, so that the backward pass is done with its gradient first.
        return self._normalize(out, split_heads(self.gate_proj(x), self.value_dim))

    def _step(self, x: Tensor, weights: list[Tensor], cache: Any, index: Any) -> Tensor | None:
        """All of a decode step, or None if it has to go part by part."""
        is_stock = is_plain(self.decay, DecayGate) and is_plain(self.norm, HeadNorm)
        if not (is_stock and fused.may_step(cache, index, x.shape[1])):
            return None
        projections = *self._qkv(), self.decay.proj, self.beta_proj, self.gate_proj
        q, k, v, step, logit, gate = self._together(fused.project_token, x, projections)
        tokens = Unconvolved(q, k, v, *weights)
        if not fused.can_step(cache, index, tokens, logit.shape[2]):
            return None
        gates = self.decay.record(step, logit, self._beta_limit)
        norm = self._norm_record(split_heads(gate, self.value_dim))
        return fused.step_layer(cache, index, DeltaLayerStep(tokens, gates, norm))

    @property
    def _beta_limit(self) -> int:
        return 2 if self.negative_eigenvalues else 1

    def _together(
        self, project: Callable[..., list[Tensor]], x: Tensor, layers: Sequence[Any]
    ) -> list[Tensor]:
        """Each layer's result. Of a `LowRank`, only the first half reads x."""
        halves = [(p.down, p.up) if is_plain(p, LowRank) else (p, None) for p in layers]
        ys = project(x, [first for first, _ in halves], self.backend)
        return [y if up is None else up(y) for y, (_, up) in zip(ys, halves, strict=True)]

    def _project(self, x: Tensor) -> tuple[list[Tensor], Tensor, Any]:
        """q, k and v; log_decay; and beta."""
        layers = *self._qkv(), self.beta_proj
        if is_plain(self.decay, DecayGate):
            *qkv, logit, step = self._together(
                fused.project_sequences, x, (*layers, self.decay.proj)
            )
            gates = self.decay.record(step, logit, self._beta_limit)
            return qkv, *fused.compute_gates(gates, self.backend)
        *qkv, logit = fused.project_sequences(x, layers, self.backend)
        return qkv, self.decay(x), self._beta_limit * logit.to(state_dtype(logit)).sigmoid()

    def _mix_sequences(self, x: Tensor, weights: list[Tensor], cu_seqlens: Tensor | None) -> Tensor:
        qkv, log_decay, beta = self._project(x)
        options: dict[str, Any] = {"cu_seqlens": cu_seqlens, "backend": self.backend}
        if not weights:
            qkv = [silu(part) for part in qkv]
        elif self.across_ranks is None:
            tokens = Unconvolved(*qkv, *weights)
            return fused.convolved_delta_rule(tokens, log_decay, beta, self.key_dim, **options)
        else:
            convs = fused.convolutions(Unconvolved(*qkv, *weights), cu_seqlens)
            qkv = [self.across_ranks.convolve(inputs, self.backend) for inputs in convs]
        q, k, v = fused.rule_inputs(qkv, self.key_dim, beta.shape[2])
        rule = {"log_decay": log_decay, "beta": beta, "qk_l2norm": True}
        return self._attend(q, k, v, cu_seqlens=cu_seqlens, **rule)

    def _mix_on_cache(self, x: Tensor, weights: list[Tensor], cache: Any, index: Any) -> Tensor:
        qkv, log_decay, beta = self._project(x)
        layer.check_cache_heads(cache.states.shape[1], qkv[2].shape[2] // self.value_dim)
        if weights:
            mixed = cache.convolve(torch.cat(qkv, 2), torch.cat(weights), index)
            qkv = mixed.split([part.shape[2] for part in qkv], 2)
        q, k, v = fused.rule_inputs([silu(part) for part in qkv], self.key_dim, beta.shape[2])
        out: Tensor = cache(q, k, v, index, log_decay=log_decay, beta=beta, qk_l2norm=True)
        return out
