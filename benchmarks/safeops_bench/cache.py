"""One decode step's attention: KVCache beside SDPA over a static cache."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from safeops import KVCache
from safeops.cache import reference
from safeops_bench.case import Case, Contender, for_reference

GPU_SHAPE = {"batch": 32, "capacity": 8192, "live": 1024, "heads": 32, "kv_heads": 8, "dim": 128}
CPU_SHAPE = {"batch": 4, "capacity": 4096, "live": 512, "heads": 16, "kv_heads": 4, "dim": 64}


def check_shape(shape: dict[str, int]) -> None:
    if shape["live"] > shape["capacity"]:
        raise ValueError(f"live must be at most capacity={shape['capacity']}, got {shape['live']}")
    if shape["heads"] % shape["kv_heads"]:
        raise ValueError(
            f"heads must be a multiple of kv_heads={shape['kv_heads']}, got {shape['heads']}"
        )


def cases(shape: dict[str, int], dtype: torch.dtype, device: torch.device) -> Iterator[Case]:
    batch, capacity, live, heads, kv_heads, dim = shape.values()
    cache = KVCache(batch, capacity, kv_heads, dim, dtype=dtype, device=device)
    buffers = cache.keys.normal_(), cache.values.normal_()
    q = torch.randn(batch, 1, heads, dim, dtype=dtype, device=device)
    positions = torch.full((batch, 1), live - 1, device=device)
    live_keys, live_values = (for_reference(x[:, :live]) for x in buffers)
    expected = reference.attend(
        live_keys, live_values, for_reference(q), positions, torch.arange(batch)
    )

    # The peers get their own layout, heads first, and a mask that is ready for the kernel.
    keys, values = (x.transpose(1, 2).contiguous() for x in buffers)
    mask = q.new_zeros(batch, 1, 1, capacity)
    mask[..., live:] = -torch.inf

    def sdpa(q: Tensor, length: int, mask: Tensor | None) -> Tensor:
        k, v = keys[:, :, :length], values[:, :, :length]
        if device.type == "cuda" and dtype != torch.float32:
            out = scaled_dot_product_attention(q.transpose(1, 2), k, v, mask, enable_gqa=True)
        else:  # SDPA's other kernels are faster when a group of heads poses as several queries
            out = scaled_dot_product_attention(q.view(batch, kv_heads, -1, dim), k, v, mask)
        return out.reshape(q.shape)

    yield Case(
        "KVCache",
        "decode attention",
        shape,
        (q, positions),
        [expected],
        live_keys.nbytes + live_values.nbytes + 2 * q.nbytes,
        Contender("safeops", lambda q, positions: cache.attend(q, positions), compiled=True),
        [
            Contender("masked SDPA", lambda q, _: sdpa(q, capacity, mask)),
            Contender("sliced SDPA", lambda q, _: sdpa(q, live, None)),
        ],
    )
