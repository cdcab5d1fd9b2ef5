"""The KV cache module: its buffers, checks and defaults."""

import torch
from torch import Tensor

from safeops._backend import Backend, autocast_dtype, check_backend
from safeops._checks import (
    FLOAT_DTYPES,
    check_device,
    check_scale,
    check_size,
    check_tensor,
    refuse_forward_mode,
)
from safeops._compat import ModuleWithExactBuffers
from safeops.cache import ops
from safeops.cache.faults import explain
from safeops.cache.index import CacheIndex, unpack_index
from safeops_kernels.faults import FAULT_SPAN, Fault
from safeops_kernels.limits import MAX_TOKENS


class KVCache(ModuleWithExactBuffers):
    """One layer's keys and values, in buffers that never move.

    The cache holds no length. A query at position p attends to slots 0..p of its row, so to reset,
    roll back or reuse a row, just write at the earlier position. It is for inference: it keeps no
    autograd history, and its buffers are no part of a `state_dict`.

    A bad index raises IndexError on the CPU, before anything is written. On CUDA that sequence
    writes nothing, its queries return NaN, and `check` raises.

    >>> cache = KVCache(batch_size=2, max_length=16, num_kv_heads=1, head_dim=8)
    >>> q, k, v = torch.randn(2, 3, 4, 8), torch.randn(2, 3, 1, 8), torch.randn(2, 3, 1, 8)
    >>> cache(q, k, v, torch.tensor([[0, 1, 2], [0, 1, -1]])).shape
    torch.Size([2, 3, 4, 8])

    Attributes:
        keys, values: `[batch_size, max_length, num_kv_heads, head_dim]`.
    """

    keys: Tensor
    values: Tensor
    _fault: Tensor  # the last bad index met on the GPU, or 0
    exact_buffers = ("_fault",)

    def __init__(
        self,
        batch_size: int,
        max_length: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        shape = batch_size, max_length, num_kv_heads, head_dim
        names = "batch_size", "max_length", "num_kv_heads", "head_dim"
        for name, size in zip(names, shape, strict=True):
            check_size(name, size)
        if max_length > MAX_TOKENS:
            raise ValueError(f"max_length must be at most {MAX_TOKENS}, got {max_length}.")
        if dtype is not None and dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype must be one of {list(FLOAT_DTYPES)}, got {dtype!r}.")
        check_backend(backend)
        self.backend = backend

        # Keys and values stay apart: inductor copies a tensor that is written through a view.
        # Made in inference mode, they couldn't be written outside it.
        with torch.inference_mode(False):
            for name in ("keys", "values"):
                buffer = torch.zeros(shape, dtype=dtype, device=device)
                self.register_buffer(name, buffer, persistent=False)
            fault = torch.zeros(1, dtype=torch.int64, device=device)
            self.register_buffer("_fault", fault, persistent=False)

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        index: CacheIndex | Tensor,
        *,
        scale: float | None = None,
    ) -> Tensor:
        """`write`, then `attend`."""
        self._check_query(q, scale)  # now, so that a bad q leaves the cache as it was
        self._check_entries(k, v)
        if q.shape[:2] != k.shape[:2]:
            raise ValueError(
                f"q must start with [batch, time] = {list(k.shape[:2])} like k, "
                f"got {list(q.shape)}."
            )
        positions, rows = unpack_index(index, k.shape[0], k.shape[1], self.keys)
        self._write(k, v, positions, rows)
        return ops.refuse_gradients(self._attend(q, positions, rows, scale), q, k, v)

    def write(self, k: Tensor, v: Tensor, index: CacheIndex | Tensor) -> None:
        """Store k and v, both `[batch, time, num_kv_heads, head_dim]`. Padding is skipped."""
        self._check_entries(k, v)
        positions, rows = unpack_index(index, k.shape[0], k.shape[1], self.keys)
        self._write(k, v, positions, rows)

    def attend(
        self, q: Tensor, index: CacheIndex | Tensor, *, scale: float | None = None
    ) -> Tensor:
        """Softmax attention of each query over the slots up to its own position.

        Args:
            q: `[batch, time, heads, head_dim]`, with heads a multiple of `num_kv_heads`.
            scale: Defaults to `head_dim ** -0.5`.

        Returns:
            A tensor like q, with zeros for padding.
        """
        self._check_query(q, scale)
        positions, rows = unpack_index(index, q.shape[0], q.shape[1], self.keys)
        return ops.refuse_gradients(self._attend(q, positions, rows, scale), q)

    def check(self) -> None:
        """Raise IndexError if the GPU has met a bad index since the last check. Syncs."""
        sequence, fault = divmod(int(self._fault.item()), FAULT_SPAN)
        if fault != Fault.NONE:
            self._fault.zero_()
            raise IndexError(
                f"In an earlier call, {explain(Fault(fault), sequence, self.keys)} "
                "That sequence wrote nothing, and its queries returned NaN."
            )

    def extra_repr(self) -> str:
        return f"{', '.join(map(str, self.keys.shape))}, dtype={self.keys.dtype}"

    def _write(self, k: Tensor, v: Tensor, positions: Tensor, rows: Tensor | None) -> None:
        k, v = k.detach().to(self.keys.dtype), v.detach().to(self.keys.dtype)
        ops.write(self.keys, self.values, self._fault, k, v, positions, rows, self.backend)

    def _attend(
        self, q: Tensor, positions: Tensor, rows: Tensor | None, scale: float | None
    ) -> Tensor:
        query = q.detach().to(self.keys.dtype)
        out: Tensor = ops.attend(
            self.keys, self.values, self._fault, query, positions, rows, scale, self.backend
        )
        return out.to(q.dtype)

    def _check_like_cache(self, name: str, x: Tensor) -> None:
        # Under autocast the caller doesn't choose the dtypes, so we convert them.
        autocast = autocast_dtype(self.keys.device) is not None
        check_tensor(name, x, FLOAT_DTYPES if autocast else [self.keys.dtype])
        check_device(name, x, "the cache", self.keys.device)

    def _check_entries(self, k: Tensor, v: Tensor) -> None:
        self._check_like_cache("k", k)
        self._check_like_cache("v", v)
        _, _, kv_heads, head_dim = self.keys.shape
        if k.ndim != 4 or k.shape[2:] != (kv_heads, head_dim):
            raise ValueError(
                f"k must be [batch, time, num_kv_heads={kv_heads}, head_dim={head_dim}], got "
                f"{list(k.shape)}. For [batch, heads, time, dim] pass k.transpose(1, 2)."
            )
        if v.shape != k.shape:
            raise ValueError(f"v must be {list(k.shape)} like k, got {list(v.shape)}.")

    def _check_query(self, q: Tensor, scale: float | None) -> None:
        check_scale(scale)
        refuse_forward_mode("KVCache")
        self._check_like_cache("q", q)
        _, _, kv_heads, head_dim = self.keys.shape
        if q.ndim != 4 or q.shape[3] != head_dim or q.shape[2] % kv_heads != 0:
            raise ValueError(
                f"q must be [batch, time, heads, head_dim={head_dim}], with heads a multiple of "
                f"num_kv_heads={kv_heads}, got {list(q.shape)}. "
                "For [batch, heads, time, dim] pass q.transpose(1, 2)."
            )
