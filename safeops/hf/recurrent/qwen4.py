"""The mixers that Qwen4 has beside the gated delta rule, on our caches. Each is a `MixerKind`.

Its sparse attention is plain attention up to its indexer's budget. Its per-layer embeddings (PLE)
look up each token's n-gram, and pass through a dilated convolution.
"""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from safeops.cache import KVCache, StateCache
from safeops.hf.latent import NoIndexer
from safeops.hf.mixers import CacheRequest
from safeops.hf.recurrent.parts import PartKind, cache_of
from safeops.hf.subclass import Mixin, by_name

IMPLEMENTATION = "safeops_unindexed"


class UnindexedMixin(Mixin):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """transformers 5.17 adds the indexer's result to the mask, where a view has none."""
        given = by_name(self, args, kwargs)
        given["attention_mask"] = given["hidden_states"].new_zeros(())
        return super().forward(**given)  # type: ignore[misc]


def _attend(module: Any, *qkv_mask: Tensor, scaling: float, **_: object) -> tuple[Tensor, None]:
    cache, index = cache_of(module)
    return cache(*(x.transpose(1, 2) for x in qkv_mask[:3]), index, scale=scaling), None


class SparseAttention(PartKind):
    suffix, mixin = "TextAttention", UnindexedMixin

    def adapt(self, module: Any) -> None:
        from transformers import AttentionInterface

        super().adapt(module)
        AttentionInterface.register(IMPLEMENTATION, _attend)
        module.config = copy.deepcopy(module.config)
        module.config._attn_implementation = IMPLEMENTATION
        vars(module)["indexer"] = NoIndexer()  # Its children may be shared with the original.

    def make_cache(self, module: Any, request: CacheRequest) -> KVCache:
        return request.kv_cache(module.config.num_key_value_heads, module.head_dim)


class NGramMixin(Mixin):
    def forward(self: Any, input_ids: Tensor, *_: object, **__: object) -> Any:
        """The stock forward gets each token's n-gram as a sequence of its own.

        A convolution whose taps are an identity gathers those. It runs on each id plus 1, so that
        the zeros before a sequence's start can become the end token, as the stock layer has it.
        """
        (cache, index), size = cache_of(self), self.ngram_size
        ids = (input_ids + 1).to(cache.history.dtype)[..., None].expand(-1, -1, size)
        taps = torch.eye(size, dtype=ids.dtype, device=ids.device)
        ngrams = cache.convolve(ids, taps, index).flatten(0, 1)
        ngrams = (ngrams - 1).where(ngrams > 0, self.eos_token_id).long()
        embedded = super().forward(ngrams, None)  # type: ignore[misc]
        return embedded[:, -1].reshape(*input_ids.shape, -1)


class NGramEmbedding(PartKind):
    suffix, mixin = "NGramEmbedding", NGramMixin

    def make_cache(self, module: Any, request: CacheRequest) -> StateCache:
        size = module.ngram_size
        return request.state_cache(0, 0, 0, conv_dim=size, conv_size=size)


class DilatedMixin(Mixin):
    def _short_conv(self: Any, x: Tensor, *_: object, **__: object) -> Tensor:
        """A dilated convolution is a plain one with zeros between its taps."""
        (cache, index), gap = cache_of(self), self.conv1d.dilation[0] - 1
        taps = pad(self.conv1d.weight.mT, (gap, 0)).flatten(1)[:, gap:]
        return silu(cache.convolve(x, taps, index))


class PerLayerEmbedding(PartKind):
    suffix, mixin = "PLELayer", DilatedMixin

    def make_cache(self, module: Any, request: CacheRequest) -> StateCache:
        channels, size = module.conv1d.in_channels, module.short_conv_state_len + 1
        return request.state_cache(0, 0, 0, conv_dim=channels, conv_size=size)


MIXERS = SparseAttention(), NGramEmbedding(), PerLayerEmbedding()
