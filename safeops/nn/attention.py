"""Softmax attention as a layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from safeops._backend import Backend, Device
from safeops._checks import check_eps, check_flag, check_positive, check_size
from safeops._varlen import positions_in
from safeops.cache import KVCache
from safeops.cache.index import unpack_index
from safeops.cache.pages import pool_sizes
from safeops.nn import flex, layer, spans
from safeops.nn.layer import HeadNorm, Layer, split_heads
from safeops.nn.rotary import rotate


class Attention(Layer):
    """Causal softmax attention, with grouped heads and rotary positions, over a `KVCache`.

    >>> layer, x = Attention(32, 4, num_kv_heads=2), torch.randn(1, 5, 32)
    >>> cached = layer(x, layer.make_cache(batch_size=1, max_length=8), torch.arange(5))
    >>> torch.allclose(cached, layer(x), atol=1e-5)
    True

    Args:
        num_kv_heads: Divides `num_heads`, which is the default.
        head_dim: Defaults to `dim // num_heads`.
        window: A token sees only this many positions, its own included.
        rope_base: Of the rotary frequencies, or None for no rotary positions.
        qk_norm: Apply an RMS norm to each head of q and k, with `norm_eps`.
        qkv_bias: Give those three projections a bias.
        backend: Of its caches.
    """

    cache_type = KVCache

    def __init__(
        self,
        dim: int,
        num_heads: int,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        window: int | None = None,
        rope_base: float | None = 10_000.0,
        qk_norm: bool = False,
        norm_eps: float = 1e-6,
        qkv_bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__(dim, num_heads, dtype, backend)
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        layer.check_groups("num_heads", num_heads, "num_kv_heads", num_kv_heads)
        self.head_dim = size = layer.head_size("head_dim", head_dim, dim, num_heads)
        if window is not None:
            check_size("window", window)
        if rope_base is not None:
            check_positive("rope_base", rope_base)
            if size % 2:
                raise ValueError(
                    f"Rotary positions need an even head_dim, got {size}. For none, pass "
                    "rope_base=None."
                )
        check_flag("qk_norm", qk_norm)
        check_flag("qkv_bias", qkv_bias)
        check_eps(norm_eps, "norm_eps")
        self.window = None if window is None else int(window)
        self.rope_base = None if rope_base is None else float(rope_base)

        linear = layer.projector(device, dtype)
        self.q_proj = linear(dim, num_heads * size, bias=qkv_bias)
        self.k_proj = linear(dim, num_kv_heads * size, bias=qkv_bias)
        self.v_proj = linear(dim, num_kv_heads * size, bias=qkv_bias)
        self.o_proj = linear(num_heads * size, dim)
        self.q_norm = HeadNorm(size, norm_eps, device, dtype) if qk_norm else nn.Identity()
        self.k_norm = HeadNorm(size, norm_eps, device, dtype) if qk_norm else nn.Identity()

    def make_cache(
        self,
        batch_size: int,
        max_length: int,
        *,
        num_pages: int | None = None,
        page_size: int | None = None,
        ring: bool = False,
        cache_dtype: torch.dtype | None = None,
    ) -> KVCache:
        """A cache on the weights' device, and by default in their dtype.

        Args:
            num_pages, page_size: Either makes it paged. By default a page has 16 slots, and there
                are enough for every sequence to reach `max_length`.
            ring: With a window, keep only the latest `max_length` tokens.
        """
        weight, pool = self.k_proj.weight, pool_sizes(batch_size, max_length, num_pages, page_size)
        options: dict[str, Any] = {"window": self.window, "backend": self.backend}
        options |= {"dtype": cache_dtype or weight.dtype, "device": weight.device}
        if pool is None:
            return KVCache(
                batch_size, max_length, self.key_heads, self.head_dim, ring=ring, **options
            )
        if ring:
            raise ValueError("A paged cache can't be a ring. Pass ring=True or pages, not both.")
        num_pages, page_size = pool
        return KVCache.paged(num_pages, page_size, self.key_heads, self.head_dim, **options)

    @property
    def key_heads(self) -> int:
        return self._local_size(self.k_proj) // self.head_dim

    def _mix(self, x: Tensor, cache: Any, index: Any, cu_seqlens: Tensor | None) -> Tensor:
        q, k, v = (
            split_heads(p(x), self.head_dim) for p in (self.q_proj, self.k_proj, self.v_proj)
        )
        q, k = self.q_norm(q), self.k_norm(k)
        if cache is None:
            positions = positions_in(x, cu_seqlens)
        elif cache.window != self.window:
            raise ValueError(
                f"The cache has a window of {cache.window}, and this layer one of {self.window}. "
                "Use the cache from this layer's make_cache."
            )
        else:
            layer.check_cache_heads(cache.keys.shape[2], k.shape[2])
            positions = unpack_index(index, x.shape[0], x.shape[1], x.device).positions
        if self.rope_base is not None:
            q, k = rotate([q, k], positions, self.rope_base)
        if cache is not None:
            out: Tensor = cache(q, k, v, index)
            return out

        q, k, v = (z.transpose(1, 2) for z in (q, k, v))
        # Compiled on torch 2.11, SDPA's backward fails in float64 on a CPU.
        if cu_seqlens is None and self.window is None and q.dtype != torch.float64:
            out = _causal(q, k, v)
        elif flex.serves(q):
            out = flex.attend(q, k, v, positions, cu_seqlens, self.window)
        else:
            out = spans.attend(spans.Inputs(q, k, v, cu_seqlens, self.window))
        return out.transpose(1, 2)

    def extra_repr(self) -> str:
        return f"head_dim={self.head_dim}, window={self.window}, rope_base={self.rope_base}"


def _causal(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if q.is_cuda and q.dtype == torch.float32:  # with grouped heads, SDPA would make T² scores
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
