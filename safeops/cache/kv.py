"""The KV cache module: its buffers, checks and defaults."""

from operator import itemgetter
from typing import Any, Self

import torch
from torch import Tensor

from safeops._backend import Backend, Device, check_backend
from safeops._checks import (
    FLOAT_DTYPES,
    check_flag,
    check_size,
)
from safeops._compat import ModuleWithPrivateState
from safeops._plans import planned
from safeops.cache import ops
from safeops.cache.errors import raise_recorded
from safeops.cache.index import CacheIndex, RowIds, as_row_pairs, by_rows, unpack_index
from safeops.cache.kv_arguments import prepare_new, prepare_query
from safeops.cache.kv_ops import KV_OPS, LATENT_OPS, KVOps
from safeops.cache.no_backward import refuse_gradients
from safeops_kernels.args import Index, KVBuffers, NewKV, Query
from safeops_kernels.cache.formats import FILLED, FP8, RING_POSITIONS, STAMPS
from safeops_kernels.limits import MAX_TOKENS

# A migrated cache has its buffers in another order.
_by_name = itemgetter("keys", "values", "key_scales", "value_scales", "_held", "_ledger", "_fault")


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
        value_dim: The size of a value. By default it is `head_dim`, that of a key.
        latent: A value is the first `value_dim` entries of its key, as in DeepSeek's latent
            attention. Only keys are stored, and each call's v is None.
        window: A query sees only this many positions, its own included.
        ring: Keep position p in slot `p % max_length`, so that positions have no bound. It needs a
            window, and a call of T tokens needs `max_length >= window + T - 1`.
        dtype: Of the buffers. `torch.float8_e4m3fn` takes q, k and v in any float dtype.

    Attributes:
        keys: `[rows or pages, slots, num_kv_heads, head_dim]`, not always contiguous.
        values: The same with `value_dim`, or in a latent cache None.
        key_scales, value_scales: In fp8, the float32 factor of each of their vectors. Else None.
    """

    keys: Tensor
    values: Tensor | None
    key_scales: Tensor | None
    value_scales: Tensor | None
    _held: Tensor | None  # in a ring: 1 + each slot's position, or 0
    _ledger: Tensor  # what each row or page holds, and whose it is
    _fault: Tensor  # the last bad index met on the GPU, or 0
    _latent_dim = 0  # a latent cache's value_dim
    is_paged = False

    def __init__(
        self,
        batch_size: int,
        max_length: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        value_dim: int | None = None,
        latent: bool = False,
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
        check_flag("latent", latent)
        value_dim = head_dim if value_dim is None else value_dim
        check_size("value_dim", value_dim)
        if latent and value_dim > head_dim:
            raise ValueError(
                f"With latent=True a value is part of its key, so value_dim must be at most "
                f"head_dim={head_dim}, got {value_dim}."
            )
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
        self._latent_dim = int(value_dim) if latent else 0

        def zeros(*shape: int, dtype: torch.dtype | None, by_head: bool = False) -> Tensor:
            """`by_head` puts each head's slots side by side in memory."""
            order = [0, 2, 1, 3][: len(shape)] if by_head else range(len(shape))
            return torch.empty_permuted(shape, list(order), dtype=dtype, device=device).zero_()

        by_head = torch.empty(0, device=device).is_cpu  # where SDPA reads that layout faster
        shape, fp8 = (batch_size, max_length, num_kv_heads), dtype == FP8
        # Keys and values stay apart: inductor copies a tensor that is written through a view.
        # Made in inference mode, they couldn't be written outside it.
        with torch.inference_mode(False):
            buffers: dict[str, Tensor | None] = {
                name: zeros(*shape, size, dtype=dtype, by_head=by_head) if size else None
                for name, size in (("keys", head_dim), ("values", 0 if latent else value_dim))
            }
            for name, scaled in ("key_scales", fp8), ("value_scales", fp8 and not latent):
                buffers[name] = zeros(*shape, dtype=torch.float32, by_head=True) if scaled else None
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
        value_dim: int | None = None,
        latent: bool = False,
        window: int | None = None,
        dtype: torch.dtype | None = None,
        device: Device = None,
        backend: Backend = "auto",
    ) -> Self:
        """A cache whose sequences take pages from one pool. Its index needs a `page_table`."""
        check_size("num_pages", num_pages)
        check_size("page_size", page_size, most=MAX_TOKENS)
        options: dict[str, Any] = {"window": window, "dtype": dtype, "device": device}
        options |= {"value_dim": value_dim, "latent": latent}
        cache = cls(num_pages, page_size, num_kv_heads, head_dim, backend=backend, **options)
        cache.is_paged = True
        return cache

    @property
    def ring(self) -> bool:
        return self._held is not None

    @property
    def latent(self) -> bool:
        return self._latent_dim > 0

    @property
    def value_dim(self) -> int:
        return self._latent_dim if self.values is None else self.values.shape[3]

    @property
    def _ops(self) -> KVOps:
        return LATENT_OPS if self._latent_dim else KV_OPS

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor | None,
        index: CacheIndex | Tensor,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """`write`, then `attend`."""
        return self._attend(Query(q, scale, softcap, sinks), NewKV(k, v), index)

    def write(self, k: Tensor, v: Tensor | None, index: CacheIndex | Tensor) -> None:
        """Store k and v, `[batch, time, num_kv_heads, head_dim or value_dim]`, but no padding."""
        buffers = self._kv_buffers()
        new = prepare_new(buffers, NewKV(k, v))
        self._ops.write(buffers, self._index(buffers, index, k), new, self.backend)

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
            `[batch, time, heads, value_dim]` in q's dtype, with zeros for padding.
        """
        return self._attend(Query(q, scale, softcap, sinks), None, index)

    @planned
    def _attend(self, given: Query, new: NewKV | None, index: CacheIndex | Tensor) -> Tensor:
        buffers, q = self._kv_buffers(), given.q
        query = prepare_query(buffers, given)
        if new is None:
            out = self._ops.attend(buffers, self._index(buffers, index, q), query, self.backend)
        else:
            prepared = prepare_new(buffers, new)
            if q.shape[:2] != new.k.shape[:2]:
                raise ValueError(
                    f"q must start with [batch, time] = {list(new.k.shape[:2])} like k, "
                    f"got {list(q.shape)}."
                )
            found = self._index(buffers, index, q)
            out = self._ops.write_attend(buffers, found, query, prepared, self.backend)
        out = out if query.q is q else out.to(q.dtype)
        return refuse_gradients(out, q, given.sinks, *new or ())

    def copy_rows(self, source: RowIds, target: RowIds, *, length: int | None = None) -> None:
        """Copy rows, or a paged cache's pages. All are read before any is written.

        Args:
            source, target: One int each, or as many in a list or tensor. Targets are distinct.
            length: Copy only each one's first `length` slots, after which its history then ends.
        """
        buffers = self._kv_buffers()
        source, target = as_row_pairs(source, target, buffers.keys.device)
        if length is not None:
            check_size("length", length, least=0)
        self._ops.copy_rows(buffers, source, target, length)

    def check(self) -> None:
        """Raise IndexError if the GPU has met a bad index since the last check. Syncs."""
        raise_recorded(self._kv_buffers().pool, self.is_paged)

    def extra_repr(self) -> str:
        options = [f"value_dim={self.value_dim}"] * (self.value_dim != self.keys.shape[3])
        options += ["latent=True"] * self.latent
        options += [f"window={self.window}"] * (self.window is not None)
        options += ["ring=True"] * self.ring + ["paged"] * self.is_paged
        return ", ".join([*map(str, self.keys.shape), *options, f"dtype={self.keys.dtype}"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_ledger"):  # format 1
            self._add_exact_buffer("_ledger", lambda: full_ledger(self.keys, ring=self.ring))

    def _plan_parts(self) -> tuple[object, ...]:
        return *_by_name(self._buffers), self._latent_dim, self.window, self.is_paged, self.backend

    def _kv_buffers(self) -> KVBuffers:
        found = self._state_buffers()
        buffers = KVBuffers(
            keys=found["keys"],
            values=found["values"],
            fault=found["_fault"],
            key_scales=found["key_scales"],
            value_scales=found["value_scales"],
            held=found["_held"],
            window=self.window,
            ledger=found["_ledger"],
            latent_dim=self._latent_dim,
        )
        if buffers.key_scales is None and buffers.keys.dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"The cache was cast to {buffers.keys.dtype}, which it can't use. For float8, make "
                f"it with dtype={FP8}."
            )
        return buffers

    def _index(self, buffers: KVBuffers, index: CacheIndex | Tensor, x: Tensor) -> Index:
        """The index for tokens x, checked as far as shapes allow."""
        batch, length, _, _ = x.shape
        return self._select(buffers, unpack_index(index, batch, length, buffers.keys.device))

    def _select(self, buffers: KVBuffers, index: Index) -> Index:
        """The index with either its rows or its page table, whichever this cache uses."""
        num_pages, page_size, _, _ = buffers.keys.shape
        if self.is_paged:
            if index.page_table is None:
                raise ValueError(
                    "A paged cache needs an index with a page_table. Get one from "
                    "PageAllocator.reserve."
                )
            if index.page_table.shape[1] * page_size > MAX_TOKENS:
                raise ValueError(
                    f"page_table must span at most {MAX_TOKENS} slots, got "
                    f"{index.page_table.shape[1]} pages of {page_size}."
                )
            return index if index.rows is None else index._replace(rows=None)
        if index.rows is None and index.page_table is not None:
            raise ValueError(
                "The index has a page_table and no rows, but the cache isn't paged. Make it with "
                "KVCache.paged."
            )
        index = by_rows(index, num_pages)
        if buffers.held is not None and index.cu_seqlens is None:
            slack, length = buffers.pool.ring_slack, index.positions.shape[1]
            if length > slack:
                raise ValueError(
                    f"This ring takes max_length - window + 1 = {slack} tokens a call, got "
                    f"{length}. Feed them in pieces, or make a longer ring."
                )
        return index

    def _kind(self, unique: int) -> tuple[Any, ...]:
        """`screen_index` checks caches of one kind together. A ring is always checked alone."""
        found = self._state_buffers()
        own = None if found["_held"] is None else unique
        return *found["_ledger"].shape, self.is_paged, self.window, own

    def _refusals(self, alike: list[Self], index: Index) -> Tensor:
        """`[sequences, caches]` for `screen_index`. This cache gets the fault."""
        own, ledgers = self._kv_buffers(), [x._state_buffers()["_ledger"] for x in alike]
        index = self._select(own, index)
        return ops.kv_refusals(own.fault, index, ledgers, own.held, own.window, self.backend)


def full_ledger(keys: Tensor, *, ring: bool) -> Tensor:
    """For a cache that was stored without one: until its next write, every slot counts."""
    num_pages, page_size = keys.shape[:2]
    ledger = keys.new_zeros(num_pages, STAMPS + page_size, dtype=torch.int64)
    ledger[:, FILLED] = RING_POSITIONS if ring else page_size
    return ledger
