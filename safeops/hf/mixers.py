"""Kinds of token mixer, and the cache that each mixer of a transformers model gets."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch

from safeops._backend import Backend
from safeops.cache import KVCache, StateCache
from safeops.cache.pages import pool_sizes


@dataclass(frozen=True)
class CacheRequest:
    """All that a mixer's cache is made from, but for the mixer's own sizes."""

    batch_size: int
    max_length: int
    dtype: torch.dtype  # that the model computes in
    device: torch.device
    backend: Backend
    window: int | None = None
    pool: tuple[int, int] | None = None  # the number of pages, and their size
    cache_dtype: torch.dtype | None = None

    def kv_cache(self, num_kv_heads: int, head_dim: int, **options: Any) -> KVCache:
        options |= {"window": self.window, "dtype": self.cache_dtype or self.dtype}
        options |= {"device": self.device, "backend": self.backend}
        if self.pool is None:
            return KVCache(self.batch_size, self.max_length, num_kv_heads, head_dim, **options)
        return KVCache.paged(*self.pool, num_kv_heads, head_dim, **options)

    def state_cache(self, *sizes: int, **options: Any) -> StateCache:
        options |= {"dtype": torch.promote_types(self.dtype, torch.float32)}
        options |= {"device": self.device, "backend": self.backend}
        return StateCache(self.batch_size, *sizes, **options)


class CacheMaker(Protocol):
    def make_cache(self, module: Any, request: CacheRequest) -> KVCache | StateCache: ...


class MixerKind(CacheMaker, Protocol):
    """A kind of module that mixes tokens in another way than by the attention interface."""

    def recognizes(self, module: Any) -> bool:
        """Each module inside a decoder layer is offered."""

    def refusal(self, module: Any) -> str:
        """Why this one can't be served, or ""."""

    def adapt(self, copy: Any) -> None:
        """Have a view's copy of it run on what `take_cache` gives. It may have been adapted."""


@dataclass
class StockMixer:
    """One mixer of a transformers model, with the `make_cache` of a `safeops.nn` layer."""

    module: Any
    maker: CacheMaker
    window: int | None
    dtype: torch.dtype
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
        pool = pool_sizes(batch_size, max_length, num_pages, page_size)
        place = self.dtype, self.device, self.backend
        request = CacheRequest(batch_size, max_length, *place, self.window, pool, cache_dtype)
        return self.maker.make_cache(self.module, request)


def first_kv_cache(caches: Any) -> KVCache | None:
    return next((cache for cache in caches if isinstance(cache, KVCache)), None)


def check_caches_fit(body: Any, caches: Any, autocast: torch.dtype | None, remedy: str) -> None:
    """Raise if the model was moved or cast after its caches were made."""
    weight, cache = body.get_input_embeddings().weight, first_kv_cache(caches)
    stored = caches[0]._fault if cache is None else cache.keys
    has_any_dtype = cache is None or cache.key_scales is not None
    # A model of 16 bits may keep some parts, its embedding among them, in float32.
    may_be_kept = weight.dtype == torch.float32 and body._keep_in_fp32_modules_strict
    fits = has_any_dtype or stored.dtype in (weight.dtype, autocast) or may_be_kept
    if weight.device != stored.device or not fits:
        dtype = "" if has_any_dtype else f"{stored.dtype} "
        raise ValueError(
            f"The model is now {weight.dtype} on {weight.device}, but its caches are "
            f"{dtype}on {stored.device}. {remedy}"
        )
