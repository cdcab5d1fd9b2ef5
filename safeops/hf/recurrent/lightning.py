"""MiniMax's lightning attention, which is linear attention with a fixed decay for each head.

q, k, v = activation(qkv_proj(hidden))
y = out_proj(sigmoid(output_gate(hidden)) · norm(linear_attention(q, k, v, −slope_rate)))
"""

from typing import Any

from torch import Tensor

from safeops.hf.recurrent.kind import RecurrentKind
from safeops.hf.recurrent.past import NoCache, Past, StockCache


class _MiniMaxCache(StockCache):
    """The model has a class of cache to itself, which never rolls back."""

    def store(self, states: Tensor | list[Tensor]) -> None:
        self.cache.set_linear_cache(self.layer.layer_idx, states)

    def guessed_tokens(self) -> int:
        return 0


class Lightning(RecurrentKind):
    rules = ("key_decay",)
    parts = (
        *("qkv_proj", "act_fn", "slope_rate", "norm", "output_gate", "out_proj"),
        *("query_decay", "key_decay", "diagonal_decay"),  # powers of exp(−slope_rate)
    )
    conv = None

    def state_sizes(self, layer: Any) -> tuple[int, int, int]:
        return layer.num_attention_heads, layer.head_dim, layer.head_dim

    def open_cache(self, layer: Any, cache: Any, fresh: NoCache) -> StockCache:
        state = cache.get_linear_cache(layer.layer_idx)
        return _MiniMaxCache(layer, cache, fresh, state is not None, state)

    def mix(self, layer: Any, hidden: Tensor, past: Past) -> Any:
        shape = *hidden.shape[:2], layer.num_attention_heads
        qkv = past.mask(layer.act_fn(layer.qkv_proj(hidden))).reshape(*shape, -1).chunk(3, 3)
        out = past.attend(*qkv, log_decay=(-layer.slope_rate.flatten()).expand(shape), scale=1.0)
        gated = layer.output_gate(hidden).sigmoid() * layer.norm(out.flatten(2))
        return layer.out_proj(gated), None
