"""The KV cache module: its buffers, checks and defaults."""

from typing import Any, Self

import torch
from torch import Tensor

from safeops._backend import Backend, Device, autocast_dtype, check_backend
from safeops._checks import (
    FLOAT_DTYPES,
    check_device,
    check_flag,
    check_local,
    check_scale,
    check_size,
    check_softcap,
    check_tensor,
    refuse_forward_mode,
)
from safeops._compat import ModuleWithPrivateState, constant
from safeops.cache import ops
from safeops.cache.faults import raise_recorded
from safeops.cache.gradients import refuse_gradients
from safeops.cache.index import CacheIndex, Rows, as_row_pairs, check_fits, unpack_index
from safeops.cache.ledger import full_ledger
from safeops_kernels.cache.problem import FP8, STAMPS, Index, Store, ring_slack
from safeops_kernels.limits import MAX_TOKENS


class KVCache(ModuleWithPrivateState):
    """One layer's keys and values, in buffers that never move.

    Each call says where its tokens go. A query at position p attends to positions 0..p of its
    sequence, so to reset, roll back or reuse a row, just write at the earlier position. It is for
    inference: it keeps no autograd history, and its buffers are no part of a `state_dict`.

    A bad index, such as one that would read a position that its sequence didn't write, raises
    IndexError on the CPU, before anything is written. On CUDA that sequence writes nothing, its
    queries return NaN, and `check` raises.

    >>> cache = KVCache(batch_size=2, max_length=16, num_kv_heads=1, head_dim=8)
    >>> q, k, v = torch.randn(2, 3, 4, 8), torch.randn(2, 3, 1, 8), torch.randn(2, 3, 1, 8)
    >>> cache(q, k, v, torch.tensor([[0, 1, 2], [0, 1, -1]])).shape
    torch.Size([2, 3, 4, 8])

    Args:
        window: A query sees only this many positions, its own included.
        ring: Keep position p in slot `p % max_length`, so that positions have no bound. It needs a
            window, and a call of T tokens needs `max_length >= window + T - 1`.
        dtype: Of the buffers. `torch.float8_e4m3fn` takes q, k and v in any float dtype.

    Attributes:
        keys, values: `[rows or pages, slots, num_kv_heads, head_dim]`, not always contiguous.
        key_scales, value_scales: In fp8, the float32 factor of each of their vectors. Else None.
    """

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None
    value_scales: Tensor | None
    _held: Tensor | None  # in a ring: 1 + each slot's position, or 0
    _ledger: Tensor  # what each row or page holds, and whose it is
    _fault: Tensor  # the last bad index met on the GPU, or 0
    is_paged = False

    def __init__(
        self,
        batch_size: int,
        max_length: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        window: int | None = None,
        ring: bool = False,
        dtype: torch.dtype | None = None,
        device: Device = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        check_size("batch_size", batch_size)
        check_size("max_length", max_length, most=MAX_TOKENS)
        check_size("num_kv_heads", num_kv_heads)
        check_size("head_dim", head_dim)
        if window is not None:
            check_size("window", window, most=MAX_TOKENS)
        check_flag("ring", ring)
        if ring and (window is None or window > max_length):
            raise ValueError(
                f"ring=True needs a window of at most max_length={max_length}, got {window}."
            )
        if dtype is not None and dtype not in (*FLOAT_DTYPES, FP8):
            raise TypeError(f"dtype must be one of {[*FLOAT_DTYPES, FP8]}, got {dtype!r}.")
        check_backend(backend)
        self.window, self.backend = None if window is None else int(window), backend

        def zeros(*shape: int, dtype: torch.dtype | None, by_head: bool = False) -> Tensor:
            """`by_head` puts each head's slots side by side in memory."""
            order = [0, 2, 1, 3][: len(shape)] if by_head else range(len(shape))
            return torch.empty_permuted(shape, list(order), dtype=dtype, device=device).zero_()

        # On a CPU, SDPA reads a row faster by head. Pages are gathered whole.
        by_head = torch.empty(0, device=device).is_cpu and not self.is_paged
        shape, fp8 = (batch_size, max_length, num_kv_heads, head_dim), dtype == FP8
        # Keys and values stay apart: inductor copies a tensor that is written through a view.
        # Made in inference mode, they couldn't be written outside it.
        with torch.inference_mode(False):
            buffers: dict[str, Tensor | None] = {
                name: zeros(*shape, dtype=dtype, by_head=by_head) for name in ("keys", "values")
            }
            for name in ("key_scales", "value_scales"):
                buffers[name] = (
                    zeros(*shape[:3], dtype=torch.float32, by_head=True) if fp8 else None
                )
            buffers["_held"] = zeros(*shape[:2], dtype=torch.int64) if ring else None
            buffers["_ledger"] = zeros(batch_size, STAMPS + max_length, dtype=torch.int64)
            buffers["_fault"] = zeros(1, dtype=torch.int64)
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self.exact_buffers = tuple(buffers) if fp8 else ("_held", "_ledger", "_fault")

    @classmethod
    def paged(
        cls,
        num_pages: int,
        page_size: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        window: int | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
        backend: Backend = "auto",
    ) -> Self:
        """A cache whose sequences take pages from one pool. Its index needs a `page_table`."""
        check_size("num_pages", num_pages)
        check_size("page_size", page_size, most=MAX_TOKENS)
        sizes = num_pages, page_size, num_kv_heads, head_dim
        cache = cls.__new__(cls)
        cache.is_paged = True  # first, because it decides the buffers' strides
        cls.__init__(cache, *sizes, window=window, dtype=dtype, device=device, backend=backend)
        return cache

    @property
    def ring(self) -> bool:
        return self._held is not None

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        index: CacheIndex | Tensor,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`write`, then `attend`."""
        store = self._store()
        query, plain_sinks = _prepare_query(store, q, scale, softcap, sinks)
        entries = _prepare_entries(store, k, v)
        if q.shape[:2] != k.shape[:2]:
            raise ValueError(
                f"q must start with [batch, time] = {list(k.shape[:2])} like k, "
                f"got {list(q.shape)}."
            )
        found = self._resolve(store, index, *k.shape[:2])
        out = ops.write_attend(
            *(*store[:3], query, *entries, *found[:2], constant(scale), self.backend),
            *(*found[2:4], *store[3:7], constant(softcap), plain_sinks, store.ledger, found.stamps),
        )
        return _finish(out, q, k, v, sinks)

    def write(self, k: Tensor, v: Tensor, index: CacheIndex | Tensor) -> None:
        """Store k and v, both `[batch, time, num_kv_heads, head_dim]`. Padding is skipped."""
        store = self._store()
        entries = _prepare_entries(store, k, v)
        found = self._resolve(store, index, *k.shape[:2])
        ops.write(
            *(*store[:3], *entries, *found[:2], self.backend),
            *(*found[2:4], *store[3:], found.stamps),
        )

    def attend(
        self,
        q: Tensor,
        index: CacheIndex | Tensor,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Softmax attention of each query over the positions up to its own.

        Args:
            q: `[batch, time, heads, head_dim]`, with heads a multiple of `num_kv_heads`.
            scale: Defaults to `head_dim ** -0.5`.
            softcap: Replaces each scaled score s by `softcap * tanh(s / softcap)`.
            sinks: `[heads]`, one more score in each head's softmax, whose value is zero.

        Returns:
            A tensor like q, with zeros for padding.
        """
        store = self._store()
        query, plain_sinks = _prepare_query(store, q, scale, softcap, sinks)
        found = self._resolve(store, index, *q.shape[:2])
        out = ops.attend(
            *(*store[:3], query, *found[:2], constant(scale), self.backend),
            *(*found[2:4], *store[3:7], constant(softcap), plain_sinks, store.ledger, found.stamps),
        )
        return _finish(out, q, sinks)

    def copy_rows(self, source: Rows, target: Rows, *, length: int | None = None) -> None:
        """Copy rows, or a paged cache's pages. All are read before any is written.

        Args:
            source, target: One int each, or as many in a list or tensor. Targets are distinct.
            length: Copy only each one's first `length` slots, after which its history then ends.
        """
        store = self._store()
        source, target = as_row_pairs(source, target, store.keys.device)
        if length is not None:
            check_size("length", length, least=0)
        ops.copy_rows(*store[:3], source, target, length, *store[3:6], store.ledger)

    def check(self) -> None:
        """Raise IndexError if the GPU has met a bad index since the last check. Syncs."""
        raise_recorded(self._store(), self.is_paged)

    def extra_repr(self) -> str:
        options = [f"window={self.window}"] * (self.window is not None)
        options += ["ring=True"] * self.ring + ["paged"] * self.is_paged
        return ", ".join([*map(str, self.keys.shape), *options, f"dtype={self.keys.dtype}"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_ledger"):  # format 1
            self._add_exact_buffer("_ledger", lambda: full_ledger(self.keys, ring=self.ring))

    def _store(self) -> Store:
        keys, values, fault, key_scales, value_scales, held, ledger = self._state_buffers(
            "keys", "values", "_fault", "key_scales", "value_scales", "_held", "_ledger"
        )
        store = Store(keys, values, fault, key_scales, value_scales, held, self.window, ledger)
        if store.key_scales is None and store.keys.dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"The cache was cast to {store.keys.dtype}, which it can't use. For float8, make "
                f"it with dtype={FP8}."
            )
        return store

    def _resolve(self, store: Store, index: CacheIndex | Tensor, batch: int, length: int) -> Index:
        """The parts of an index that this cache uses."""
        homes, slots = store.keys.shape[:2]
        found = unpack_index(index, batch, length, store.keys.device)
        positions, rows, page_table, cu_seqlens, stamps = found
        if self.is_paged:
            if page_table is None:
                raise ValueError(
                    "A paged cache needs an index with a page_table. Get one from "
                    "PageAllocator.reserve."
                )
            if page_table.shape[1] * slots > MAX_TOKENS:
                raise ValueError(
                    f"page_table must span at most {MAX_TOKENS} slots, got {page_table.shape[1]} "
                    f"pages of {slots}."
                )
            return Index(positions, None, page_table, cu_seqlens, stamps)
        if rows is None and page_table is not None:
            raise ValueError(
                "The index has a page_table and no rows, but the cache isn't paged. Make it with "
                "KVCache.paged."
            )
        check_fits(found, homes)
        if store.held is not None and cu_seqlens is None and length > ring_slack(store):
            raise ValueError(
                f"This ring takes max_length - window + 1 = {ring_slack(store)} tokens a call, got "
                f"{length}. Feed them in pieces, or make a longer ring."
            )
        return Index(positions, rows, None, cu_seqlens, stamps)


def _prepare(name: str, x: Tensor, store: Store) -> Tensor:
    """x as the ops take it."""
    dtype, device = store.keys.dtype, store.keys.device
    check_tensor(name, x, FLOAT_DTYPES)
    check_local(name, x)
    check_device(name, x, "the cache", device)
    if x.requires_grad or torch.compiler.is_compiling():  # an export may get other inputs later
        x = x.detach()
    if x.dtype == dtype or dtype == FP8:
        return x
    if autocast_dtype(device) is None:  # under autocast the caller doesn't choose the dtypes
        check_tensor(name, x, [dtype])
    return x.to(dtype)


def _prepare_entries(store: Store, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    k, v = _prepare("k", k, store), _prepare("v", v, store)
    _, _, kv_heads, head_dim = store.keys.shape
    if k.ndim != 4 or k.shape[2:] != (kv_heads, head_dim):
        raise ValueError(
            f"k must be [batch, time, num_kv_heads={kv_heads}, head_dim={head_dim}], got "
            f"{list(k.shape)}. For [batch, heads, time, dim] pass k.transpose(1, 2)."
        )
    if v.shape != k.shape:
        raise ValueError(f"v must be {list(k.shape)} like k, got {list(v.shape)}.")
    return k, v


def _prepare_query(
    store: Store, q: Tensor, scale: float | None, softcap: float | None, sinks: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    check_scale(scale)
    check_softcap(softcap)
    refuse_forward_mode("KVCache")
    q = _prepare("q", q, store)
    _, _, kv_heads, head_dim = store.keys.shape
    if q.ndim != 4 or q.shape[3] != head_dim or q.shape[2] % kv_heads != 0 or q.shape[2] == 0:
        raise ValueError(
            f"q must be [batch, time, heads, head_dim={head_dim}], with heads a multiple of "
            f"num_kv_heads={kv_heads}, got {list(q.shape)}. "
            "For [batch, heads, time, dim] pass q.transpose(1, 2)."
        )
    if sinks is None:
        return q, None
    check_tensor("sinks", sinks, FLOAT_DTYPES)
    check_device("sinks", sinks, "the cache", store.keys.device)
    if sinks.shape != (q.shape[2],):
        raise ValueError(f"sinks must be [heads] = {[q.shape[2]]}, got {list(sinks.shape)}.")
    return q, sinks.detach()


def _finish(out: Tensor, q: Tensor, *others: Tensor | None) -> Tensor:
    out = out if out.dtype == q.dtype else out.to(q.dtype)
    return refuse_gradients(out, q, *others)
