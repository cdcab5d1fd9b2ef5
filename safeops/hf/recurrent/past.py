"""Where a layer's earlier tokens are: nowhere, in a cache of transformers', or in one of ours.

Each of the three can mask the padding, convolve, and run `linear_attention`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn.functional import silu

from safeops._backend import Backend
from safeops.cache import CacheIndex, StateCache
from safeops.conv.api import convolve
from safeops.linear import linear_attention
from safeops_kernels.args import ConvInputs, state_dtype

# It takes a state or None, and tensors that start with `[batch, time]`. It returns out and a state.
Recurrence = Callable[..., tuple[Tensor, Any]]


def _by_token(flags: Tensor, like: Tensor) -> Tensor:
    return flags.reshape(*flags.shape, *[1] * (like.ndim - 2))


@dataclass
class NoCache:
    """Every sample starts in this call."""

    backend: Backend
    real: Tensor | None  # [batch, time], 0 for padding
    positions: Tensor | None  # [batch, time], which count from 0 in each packed sample
    cu_seqlens: Tensor | None  # the same samples, if known, over the rows laid end to end

    def mask(self, x: Tensor) -> Tensor:
        return x if self.real is None else x * _by_token(self.real, x).to(x.dtype)

    def restart(self, log_decay: Tensor) -> Tensor:
        """Have each packed sample start by forgetting the state."""
        if self.positions is None:
            return log_decay
        return log_decay.masked_fill(_by_token(self.positions == 0, log_decay), -torch.inf)

    def join_rows(self, x: Any) -> Any:
        """As `cu_seqlens` wants it."""
        return x if x is None or self.cu_seqlens is None else x.flatten(0, 1)[None]

    def options(self) -> dict[str, Any]:
        """For a fused op, whose other arguments went through `join_rows`."""
        positions = self.join_rows(self.positions)
        return {"cu_seqlens": self.cu_seqlens, "positions": positions, "backend": self.backend}

    def convolve(self, x: Tensor, conv: Any, with_silu: bool = True) -> Tensor:
        inputs = ConvInputs(x, conv.weight.squeeze(1), conv.bias, with_silu, None, self.positions)
        return convolve(inputs, self.backend)

    def attend(
        self, *qkv: Tensor, log_decay: Tensor, beta: Tensor | None = None, **options: Any
    ) -> Tensor:
        q, k, v, log_decay, beta = map(self.join_rows, (*qkv, self.restart(log_decay), beta))
        options |= {"cu_seqlens": self.cu_seqlens, "backend": self.backend}
        out, _ = linear_attention(q, k, v, log_decay=log_decay, beta=beta, **options)
        return out.reshape(qkv[2].shape)

    def recur(self, run: Recurrence, *tokens: Tensor | None) -> Tensor:
        return run(None, *tokens)[0]


@dataclass
class StockCache:
    """One layer's part of a cache of transformers'. The states keep the stock layer's layout."""

    layer: Any
    cache: Any
    fresh: NoCache  # Packed samples come only with an empty cache, in a compiled call.
    continues: bool
    state: Tensor | None
    transposed: bool = False  # whether a state ends in [value_dim, key_dim]

    @classmethod
    def open(cls, layer: Any, cache: Any, fresh: NoCache, transposed: bool = False) -> Self:
        """The state is read first, since the convolution marks a cache as having one."""
        continues = cache.has_previous_state(layer.layer_idx, state_idx=0)
        state = cache.layers[layer.layer_idx].recurrent_states[0] if continues else None
        return cls(layer, cache, fresh, continues, state, transposed)

    def store(self, states: Tensor | list[Tensor]) -> None:
        self.cache.update_recurrent_state(states, self.layer.layer_idx)

    def mask(self, x: Tensor) -> Tensor:
        return self.fresh.mask(x)

    def convolve(self, x: Tensor, conv: Any, with_silu: bool = True) -> Tensor:
        cache, number = self.cache, self.layer.layer_idx
        if self.continues and x.shape[1] == 1 and not cache.layers[number].record_past:
            return self._convolve_one_token(x, conv, "silu" if with_silu else None)
        joined = cache.update_conv_state(x.mT, number, conv_kernel_size=conv.weight.shape[2]).mT
        if not self.continues:
            return self.fresh.convolve(x, conv, with_silu)
        return self.fresh.convolve(joined, conv, with_silu)[:, -x.shape[1] :]

    def _convolve_one_token(self, x: Tensor, conv: Any, activation: str | None) -> Tensor:
        """transformers' fused decode step, which updates the cache's last inputs in place."""
        cache, number = self.cache, self.layer.layer_idx
        if hasattr(cache, "increase_count"):  # transformers 5.17 keeps no count of tokens here.
            cache.increase_count(number, 0)
        history, weight = cache.layers[number].conv_states[0], conv.weight.squeeze(1)
        update = self.layer.safeops_modeling.causal_conv1d_update
        y: Tensor = update(x.mT, history, weight, conv.bias, activation=activation)
        return y.mT

    def attend(
        self, *qkv: Tensor, log_decay: Tensor, beta: Tensor | None = None, **options: Any
    ) -> Tensor:
        options |= {"output_final_state": True, "backend": self.fresh.backend}

        def run(state: Any, q: Any, k: Any, v: Any, decay: Any, beta: Any) -> tuple[Tensor, Any]:
            if state is not None:
                state = (state.mT if self.transposed else state).to(state_dtype(q))
            out, state = linear_attention(
                q, k, v, log_decay=decay, beta=beta, initial_state=state, **options
            )
            return out, state.mT if self.transposed else state

        return self.recur(run, *qkv, self.fresh.restart(log_decay), beta)

    def recur(self, run: Recurrence, *tokens: Any) -> Tensor:
        """Go on from the state, and store the new one.

        From transformers 5.27, a cache that may roll back guessed tokens wants the state after
        each. Those tokens then run one by one, after the others.
        """
        if not (guessed := self.guessed_tokens()):
            out, state = run(self.state, *tokens)
            self.store(state)
            return out
        length, state, outputs, states = tokens[0].shape[1], self.state, [], []
        for start, end in pairwise([0, *range(max(length - guessed, 1), length + 1)]):
            out, state = run(state, *(None if x is None else x[:, start:end] for x in tokens))
            outputs.append(out)
            states.append(state)
        self.store(states)
        return torch.cat(outputs, 1)

    def guessed_tokens(self) -> Any:
        count = getattr(self.cache, "get_recurrent_states_to_keep", None)
        return 0 if count is None else count(self.layer.layer_idx)


@dataclass
class OwnCache:
    """A `StateCache`, in a view. Its index says where the padding is."""

    cache: StateCache
    index: CacheIndex | Tensor

    def mask(self, x: Tensor) -> Tensor:
        return x

    def convolve(self, x: Tensor, conv: Any, with_silu: bool = True) -> Tensor:
        y = self.cache.convolve(x, conv.weight.squeeze(1), self.index)
        y = y if conv.bias is None else y + conv.bias.to(y.dtype)
        return silu(y) if with_silu else y

    def attend(self, *qkv: Tensor, **options: Any) -> Any:
        return self.cache(*qkv, self.index, **options)


Past = NoCache | StockCache | OwnCache
