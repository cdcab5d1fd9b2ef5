"""The engine's caches, how large they are, and one call's allocation of their pages.

Layers that have the same sliding window, or none, form a pool with one page table. So a page that
has left a window is released there, while the layers of full attention keep theirs.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from safeops._backend import Backend
from safeops.cache import CacheFullError, CacheIndex, KVCache, PageAllocator, StateCache
from safeops.engine.requests import Request
from safeops.engine.shapes import Shape
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.limits import attention_obstacle, device_obstacle, kv_obstacle

MEMORY_SHARE = 0.5  # of what is free. The rest is for activations, and for training between calls.
SPARE_ROWS = 32  # for prefixes that wait to be forked. Recurrent states are large, and get one.


@dataclass(frozen=True)
class CacheOptions:
    max_length: int
    num_pages: int | None
    page_size: int
    cache_dtype: torch.dtype | None
    backend: Backend


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    import psutil

    return int(psutil.virtual_memory().available)


class Layout:
    """What a model's caches are like, learned from a sample of each with one row or page."""

    def __init__(self, mixers: Sequence[Any], options: CacheOptions) -> None:
        if not mixers or not all(hasattr(mixer, "make_cache") for mixer in mixers):
            found = [type(mixer).__name__ for mixer in mixers]
            raise TypeError(f"The model's mixers must be safeops.nn layers, got {found}.")
        self.mixers, self.options = mixers, options
        samples = [self._make_cache(mixer, 1, 1) for mixer in mixers]
        self.device = next(samples[0].buffers()).device
        self.signature = [repr(cache) for cache in samples], self.device
        paged = [cache for cache in samples if isinstance(cache, KVCache)]
        self.windows = list(dict.fromkeys(cache.window for cache in paged)) or [None]
        self.pools = [self.windows.index(x.window) if x in paged else 0 for x in samples]
        self.page_bytes = [_bytes([x for x in paged if x.window == w]) for w in self.windows]
        self.has_kernels = all(_runs_on_kernels(cache, self.device) for cache in samples)
        self.row_bytes = _bytes([cache for cache in samples if isinstance(cache, StateCache)])

    def _make_cache(self, mixer: Any, rows: int, pages: int) -> KVCache | StateCache:
        size, dtype = self.options.page_size, self.options.cache_dtype
        cache = mixer.make_cache(rows, size, num_pages=pages, page_size=size, cache_dtype=dtype)
        if self.options.backend != "auto":
            cache.backend = self.options.backend
        made: KVCache | StateCache = cache
        return made

    def pages_held(self, tokens: int, chunk: int = 1) -> list[int]:
        """The most that a sequence of so many tokens holds in each pool, while it feeds a chunk."""
        size = self.options.page_size
        whole = cdiv(tokens, size)
        return [min(whole, cdiv(w - 1 + chunk, size) + 1) if w else whole for w in self.windows]

    def check_fits(self, request: Request) -> None:
        needed, options = max(self.pages_held(request.max_cached)), self.options
        if options.num_pages is not None and needed > options.num_pages:
            raise ValueError(
                f"Prompt {request.prompt_index} and its {request.max_new_tokens} new tokens need "
                f"{needed} pages of {options.page_size}, but num_pages is {options.num_pages}. "
                "Shorten it, or lower max_new_tokens, or raise num_pages."
            )

    def rows(self, sequences: int) -> int:
        return sequences + (1 if self.row_bytes else SPARE_ROWS)

    def pages_wanted(self, lengths: list[int], max_batch_tokens: int) -> list[int]:
        """Enough for these sequences at once, and for one prefix that waits to be forked."""
        wanted = np.sum([self.pages_held(n) for n in (*lengths, max(lengths))], 0) + len(lengths)
        prefill = cdiv(min(max_batch_tokens, sum(lengths)), self.options.page_size)
        wanted += [prefill if window else 0 for window in self.windows]
        return [min(int(pages), self.options.num_pages or int(pages)) for pages in wanted]

    def make_caches(self, rows: int, wanted: list[int], longest: Request) -> "Caches":
        """With the wanted pages, or by default as many as fit in our share of the free memory."""
        needed, free = self.pages_held(longest.max_cached), free_memory(self.device)

        def size(limit: int) -> int:
            pools = zip(self.page_bytes, wanted, strict=True)
            return rows * self.row_bytes + sum(each * min(limit, pages) for each, pages in pools)

        limit = max(wanted)
        if self.options.num_pages is None and size(limit) > MEMORY_SHARE * free:
            limit = max(bisect_right(range(limit), MEMORY_SHARE * free, key=size) - 1, 0)
            # It is compiled into the layers. Rounded, it is the same in the next process too.
            limit = max(limit >> (shift := max(limit.bit_length() - 2, 0)) << shift, *needed)
        if size(limit) > free:
            raise ValueError(
                f"Prompt {longest.prompt_index} needs caches of {size(limit) >> 20:,} MiB, but "
                f"{free >> 20:,} MiB is free. Lower max_new_tokens, max_batch_size or num_pages."
            )
        pages = [min(limit, pages) for pages in wanted]
        layers = zip(self.mixers, self.pools, strict=True)
        return Caches(
            [self._make_cache(x, rows, pages[pool]) for x, pool in layers],
            rows,
            pages,
            self.signature,
        )


def _runs_on_kernels(cache: KVCache | StateCache, device: torch.device) -> bool:
    """Without them, a step of fixed shape goes through every page that it might have."""
    if isinstance(cache, KVCache):
        dtype = cache.keys.dtype if cache.key_scales is None else torch.bfloat16
        obstacle = kv_obstacle(cache.keys, cache.value_dim, dtype, 1)
    else:
        obstacle = attention_obstacle(cache.states.dtype, 1, cache.states.shape[-1])
    return (
        device.type == "cuda"
        and cache.backend != "torch"
        and not (obstacle or device_obstacle(device))
    )


def _bytes(caches: Sequence[KVCache | StateCache]) -> int:
    return sum(buffer.nbytes for cache in caches for buffer in cache.buffers())


@dataclass
class Caches:
    layers: list[KVCache | StateCache]
    rows: int
    pages: list[int]  # in each pool
    signature: object  # their layout's

    def hold(self, layout: Layout, rows: int, pages: list[int]) -> bool:
        enough = rows <= self.rows and all(np.less_equal(pages, self.pages))
        return self.signature == layout.signature and enough


class Pages:
    """An allocator for each pool. Each call has new ones, so none inherits a page or a token."""

    def __init__(self, layout: Layout, caches: Caches, longest: int) -> None:
        self._layout, size = layout, layout.options.page_size
        self._allocators = [
            PageAllocator(pages, size, longest, max_sequences=caches.rows, device="cpu")
            for pages in caches.pages
        ]
        self._caches = [
            [x for x, own in zip(caches.layers, layout.pools, strict=True) if own == pool]
            for pool in range(len(caches.pages))
        ]
        # A sequence that outgrows a window's pool must feed no more at once than the pool holds.
        pools = zip(layout.windows, caches.pages, strict=True)
        chunks = [(n - 1) * size - w + 1 for w, n in pools if w and n * size < longest]
        self.max_chunk = min(chunks, default=longest)

    def free(self) -> NDArray[np.int64]:
        return np.array([allocator.free_pages for allocator in self._allocators])

    def estimate(self, tokens: int, *, forks: bool) -> NDArray[np.int64]:
        """The pages that so many more tokens will take. A fork copies a partly filled one."""
        return np.array([pages + forks for pages in self._layout.pages_held(tokens)])

    def fork(self, pairs: list[tuple[object, object]]) -> None:
        for allocator, caches in zip(self._allocators, self._caches, strict=True) if pairs else ():
            allocator.fork_many(pairs, caches)

    def reserve(self, keys: list[object], counts: list[int], shape: Shape) -> list[CacheIndex]:
        """In every pool, or with CacheFullError in none. The pools' rows are always alike."""
        if any(x.pages_needed(keys, counts) > x.free_pages for x in self._allocators[1:]):
            raise CacheFullError
        indices = [x.reserve(keys, counts, **shape._asdict()) for x in self._allocators]
        for allocator, window in zip(self._allocators, self._layout.windows, strict=True):
            for key in keys if window else ():
                allocator.release_before(key, max(allocator.length(key) - (window or 0) + 1, 0))
        return indices

    def release(self, key: object) -> None:
        for allocator in self._allocators:
            if key in allocator:
                allocator.free(key)
