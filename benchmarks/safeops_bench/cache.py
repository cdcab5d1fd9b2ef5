"""KVCache's attention, beside SDPA or beside its own plain form."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from safeops import CacheIndex, KVCache
from safeops.cache import reference
from safeops_bench.case import Case, Contender, for_reference
from safeops_kernels.common.hardware import cdiv

GPU_SHAPE = {"batch": 32, "capacity": 8192, "live": 1024, "heads": 32, "kv_heads": 8, "dim": 128}
CPU_SHAPE = {"batch": 4, "capacity": 4096, "live": 512, "heads": 16, "kv_heads": 4, "dim": 64}
VARIANTS = ("plain", "paged", "fp8", "roomy", "prefill")
PAGE_SIZE = 16
SDPA_KERNELS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def check_shape(shape: dict[str, int]) -> None:
    if shape["live"] > shape["capacity"]:
        raise ValueError(f"live must be at most capacity={shape['capacity']}, got {shape['live']}")
    if shape.get("heads", 1) % shape.get("kv_heads", 1):
        raise ValueError(
            f"heads must be a multiple of kv_heads={shape['kv_heads']}, got {shape['heads']}"
        )


def _filled(
    k: Tensor, v: Tensor, capacity: int, variant: str = "plain"
) -> tuple[KVCache, Tensor | None]:
    """A cache that holds these tokens, and its page table. Pages are in random order."""
    batch, live, kv_heads, dim = k.shape
    dtype, table = torch.float8_e4m3fn if variant == "fp8" else k.dtype, None
    if variant == "paged":
        pages = batch * cdiv(capacity, PAGE_SIZE)
        cache = KVCache.paged(pages, PAGE_SIZE, kv_heads, dim, dtype=dtype, device=k.device)
        table = torch.randperm(pages, dtype=torch.int32, device=k.device).view(batch, -1)
    else:
        cache = KVCache(batch, capacity, kv_heads, dim, dtype=dtype, device=k.device)
    cache.write(k, v, CacheIndex(torch.arange(live, device=k.device), page_table=table))
    return cache, table


def _attend(cache: KVCache, table: Tensor | None, q: Tensor, positions: Tensor) -> Tensor:
    return cache.attend(q, CacheIndex(positions, page_table=table))


def _sdpa(
    k: Tensor, v: Tensor, mask: Tensor | None, kernel: str | None, q: Tensor, _: Tensor
) -> Tensor:
    """For k and v with heads first. q is one token, or all of them."""
    with nullcontext() if kernel is None else sdpa_kernel(SDPA_KERNELS[kernel]):
        if q.shape[1] > 1 or (q.is_cuda and q.dtype != torch.float32 and kernel != "efficient"):
            return scaled_dot_product_attention(
                q.transpose(1, 2), k, v, mask, is_causal=q.shape[1] > 1, enable_gqa=True
            ).transpose(1, 2)
        # SDPA's other kernels are faster when a group of heads poses as several queries.
        groups = q.view(len(q), k.shape[1], -1, q.shape[3])
        return scaled_dot_product_attention(groups, k, v, mask).reshape(q.shape)


def _sdpa_peers(k: Tensor, v: Tensor, capacity: int, prefill: bool) -> list[Contender]:
    """They get their own layout, heads first, and a mask that is ready for the kernel."""
    live, name = k.shape[1], "causal SDPA" if prefill else "sliced SDPA"
    spare = (0, 0, 0, 0 if prefill else capacity - live)
    k, v = (torch.nn.functional.pad(x.transpose(1, 2), spare).contiguous() for x in (k, v))
    peers = []
    if not prefill:
        mask = k.new_zeros(len(k), 1, 1, capacity)
        mask[..., live:] = -torch.inf
        peers.append(Contender("masked SDPA", partial(_sdpa, k, v, mask, None)))
    sliced = partial(_sdpa, k[:, :, :live], v[:, :, :live], None)
    peers.append(Contender(name, partial(sliced, None)))
    if k.is_cuda and k.dtype != torch.float32:
        kernels = ("flash", "cuDNN") if prefill else SDPA_KERNELS
        peers += [Contender(f"{name}, {kernel}", partial(sliced, kernel)) for kernel in kernels]
    return peers


def cases(
    shape: dict[str, int],
    dtype: torch.dtype,
    device: torch.device,
    variant: str = "plain",
    compiled: bool = True,
) -> Iterator[Case]:
    batch, capacity, live, heads, kv_heads, dim = shape.values()
    prefill = variant == "prefill"
    k, v = torch.randn(2, batch, live, kv_heads, dim, dtype=dtype, device=device)
    q = torch.randn(batch, live if prefill else 1, heads, dim, dtype=dtype, device=device)
    positions = torch.arange(live - q.shape[1], live, device=device).repeat(batch, 1)
    cache, table = _filled(k, v, capacity, variant)
    kept = [for_reference(x) for x in (k, v)]
    if variant == "fp8":
        kept = [reference.through_fp8(x) for x in kept]
    expected = reference.attend(kept[0], kept[1], for_reference(q), positions, torch.arange(batch))

    def ours(q: Tensor, positions: Tensor) -> Tensor:
        out: Tensor = cache(q, k, v, positions) if prefill else _attend(cache, table, q, positions)
        return out

    if variant in ("plain", "prefill"):
        peers = _sdpa_peers(k, v, capacity, prefill)
    else:
        slots = min(capacity, 4 * live) if variant == "roomy" else capacity
        name = f"safeops, capacity {slots}" if variant == "roomy" else "safeops, plain"
        plain = _filled(kept[0].to(k), kept[1].to(v), slots)
        peers = [Contender(name, partial(_attend, *plain))]
    vector_bytes = dim + 4 if variant == "fp8" else dim * dtype.itemsize
    yield Case(
        "KVCache",
        {"plain": "decode attention", "prefill": "prefill"}.get(variant, f"decode, {variant}"),
        shape,
        (q, positions),
        [expected],
        2 * (1 + prefill) * batch * live * kv_heads * vector_bytes + 2 * q.nbytes,
        Contender("safeops", ours, compiled=compiled),
        peers,
    )
