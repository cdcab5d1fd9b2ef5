"""Makes the cache for each token mixer of a transformers model."""

from dataclasses import dataclass
from typing import Any

import torch

from safeops._backend import Backend
from safeops._compat.wrappers import bare_module
from safeops.cache import KVCache, StateCache
from safeops.cache.pages import pool_sizes
from safeops.hf.models import spec_of


@dataclass
class StockMixer:
    """One layer's attention or delta rule, with the `make_cache` of a `safeops.nn` layer."""

    module: Any
    kv_heads: int | None  # None for the delta rule
    window: int | None
    dtype: torch.dtype  # that it computes in
    device: torch.device
    backend: Backend

    def make_cache(
        self,
        batch_size: int,
        max_length: int,
        *,
        num_pages: int | None = None,
        page_size: int | None = None,
        cache_dtype: torch.dtype | None = None,
    ) -> KVCache | StateCache:
        if cache_dtype not in (None, self.dtype, torch.float8_e4m3fn):
            raise ValueError(
                f"cache_dtype must be the model's {self.dtype} or torch.float8_e4m3fn, "
                f"got {cache_dtype!r}."
            )
        mixer, pool = self.module, pool_sizes(batch_size, max_length, num_pages, page_size)
        options: dict[str, Any] = {"device": self.device, "backend": self.backend}
        if self.kv_heads is None:
            return StateCache(
                batch_size,
                mixer.num_v_heads,
                mixer.head_k_dim,
                mixer.head_v_dim,
                conv_dim=mixer.conv_dim,
                conv_size=mixer.conv_kernel_size,
                dtype=torch.promote_types(self.dtype, torch.float32),
                **options,
            )
        options |= {"window": self.window, "dtype": cache_dtype or self.dtype}
        if pool is None:
            return KVCache(batch_size, max_length, self.kv_heads, mixer.head_dim, **options)
        num_pages, page_size = pool
        return KVCache.paged(num_pages, page_size, self.kv_heads, mixer.head_dim, **options)


def stock_mixers(model: Any, autocast: torch.dtype | None, backend: Backend) -> list[StockMixer]:
    spec, base_model = spec_of(model), bare_module(model.base_model)
    layers, windows = spec.decoder_layers(base_model), spec.windows(base_model)
    dtype, device = autocast or model.dtype, model.device
    return [
        StockMixer(
            spec.mixer(layer),
            None if spec.is_gated_delta(layer) else getattr(model.config, spec.kv_heads),
            window,
            dtype,
            device,
            backend,
        )
        for layer, window in zip(layers, windows, strict=True)
    ]


def first_kv_cache(caches: Any) -> KVCache:
    return next(cache for cache in caches if isinstance(cache, KVCache))


def check_cache_fits(
    base_model: Any, cache: KVCache, autocast: torch.dtype | None, remedy: str
) -> None:
    """Raise if the model was moved or cast after its caches were made."""
    weight, keys = base_model.get_input_embeddings().weight, cache.keys
    if weight.device != keys.device or (
        keys.dtype not in (weight.dtype, autocast) and cache.key_scales is None
    ):
        raise ValueError(
            f"The model is now {weight.dtype} on {weight.device}, but its caches are "
            f"{keys.dtype} on {keys.device}. {remedy}"
        )
