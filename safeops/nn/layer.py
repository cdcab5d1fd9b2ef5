"""What the layers share: one way to call them, and to make their caches."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from safeops._backend import Backend, Device, check_backend
from safeops._checks import FLOAT_DTYPES, check_local, check_size, check_tensor
from safeops._compat import is_dtensor
from safeops._varlen import check_cu_seqlens
from safeops.cache import CacheIndex, KVCache, StateCache
from safeops.fused import gated_rms_norm
from safeops_kernels.args import GatedNorm


class Layer(nn.Module):
    """Mixes `[batch, time, dim]` tokens along time. Subclasses give `_mix` and `make_cache`."""

    cache_type: type[KVCache | StateCache]
    o_proj: nn.Linear

    def __init__(
        self, dim: int, num_heads: int, dtype: torch.dtype | None, backend: Backend
    ) -> None:
        super().__init__()
        check_size("dim", dim)
        check_size("num_heads", num_heads)
        if dtype is not None and dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype must be one of {list(FLOAT_DTYPES)}, got {dtype!r}.")
        check_backend(backend)
        self.dim, self.backend = int(dim), backend

    def forward(
        self,
        x: Tensor,
        cache: KVCache | StateCache | None = None,
        index: CacheIndex | Tensor | None = None,
        *,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """Mix whole sequences, or with a cache and an index, go on from their earlier tokens.

        Args:
            x: `[batch, time, dim]`, like the result.
            cache: From this layer's `make_cache`.
            cu_seqlens: Without a cache, the offsets of sequences packed into a batch of 1.
        """
        check_tensor("x", x, FLOAT_DTYPES)
        if x.ndim != 3 or x.shape[2] != self.dim:
            raise ValueError(f"x must be [batch, time, dim={self.dim}], got {list(x.shape)}.")
        if is_dtensor(x) and not is_dtensor(self.o_proj.weight):
            check_local("x", x)
        if cache is not None and not isinstance(cache, self.cache_type):
            raise TypeError(
                f"cache must be the {self.cache_type.__name__} from this layer's make_cache, got "
                f"{type(cache).__name__}. To pack sequences, pass cu_seqlens= by name."
            )
        if (cache is None) != (index is None):
            raise ValueError("cache and index go together. Pass both, or to train neither.")
        if cu_seqlens is not None:
            if cache is not None:
                raise ValueError("With a cache, cu_seqlens goes in the CacheIndex.")
            check_cu_seqlens(cu_seqlens, x.shape[0], "x", x.device)
        y: Tensor = self.o_proj(self._mix(x, cache, index, cu_seqlens).flatten(2))
        return y

    def _mix(self, x: Tensor, cache: Any, index: Any, cu_seqlens: Tensor | None) -> Tensor:
        """`[batch, time, heads, dim]`, with zeros for padding."""
        raise NotImplementedError

    @property
    def key_heads(self) -> int:
        """In this process."""
        raise NotImplementedError

    def _local_size(self, projection: nn.Linear) -> int:
        """Its outputs in this process. Tensor parallelism splits o_proj's columns; FSDP doesn't."""
        size, weight = len(projection.weight), cast(Any, self.o_proj.weight)
        for n, placement in enumerate(weight.placements if is_dtensor(weight) else []):
            size //= weight.device_mesh.size(n) if placement.is_shard(1) else 1
        return size


def local_part(weight: Any) -> Tensor:
    """For this process's heads. Where they all share it, its gradient is summed over processes."""
    if is_dtensor(weight):
        from torch.distributed.tensor import Partial

        parts = [Partial() if x.is_replicate() else x for x in weight.placements]
        weight = weight.redistribute(placements=weight.placements).to_local(grad_placements=parts)
    return cast(Tensor, weight)


def projector(device: Device, dtype: torch.dtype | None) -> "partial[nn.Linear]":
    return partial(nn.Linear, bias=False, device=device, dtype=dtype)


class LowRank(nn.Module):
    """A projection by way of `rank` channels."""

    def __init__(
        self, dim: int, rank: int, size: int, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        linear = projector(device, dtype)
        self.down, self.up = linear(dim, rank), linear(rank, size)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.up(self.down(x))
        return y


def head_size(name: str, size: int | None, dim: int, num_heads: int) -> int:
    if size is None and dim % num_heads:
        raise ValueError(
            f"dim must be a multiple of num_heads, got {dim} and {num_heads}. Or give {name}."
        )
    size = dim // num_heads if size is None else size
    check_size(name, size)
    return int(size)


def check_groups(name: str, count: int, part_name: str, part: int) -> None:
    check_size(name, count)
    check_size(part_name, part)
    if count % part:
        raise ValueError(f"{name} must be a multiple of {part_name}, got {count} and {part}.")


def check_cache_heads(cached: int, heads: int) -> None:
    if cached != heads:
        raise ValueError(
            f"The cache has {cached} heads, and this layer {heads} in this process. "
            "Use the cache from this layer's make_cache, called after any HeadParallel."
        )


def split_heads(x: Tensor, size: int) -> Tensor:
    """Their number comes from x, so that a projection may be one shard of a larger one."""
    return x.reshape(*x.shape[:2], x.shape[2] // size, size)


class HeadNorm(nn.Module):
    """RMS norm over each head, computed in float32 whatever the dtypes of x and the weight."""

    def __init__(self, size: int, eps: float, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.eps = float(eps)
        self.weight = nn.Parameter(torch.ones(size, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def record(self, gate: Tensor | None) -> GatedNorm:
        return GatedNorm(local_part(self.weight), self.eps, gate)

    def forward(self, x: Tensor) -> Tensor:
        return gated_rms_norm(x, self.record(None), "torch")
