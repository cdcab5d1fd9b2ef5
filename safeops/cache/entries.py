"""What PyTorch's paths put in the buffers and take out. fp8 has a scale per token and head."""

from collections.abc import Callable

import torch
from torch import Tensor

from safeops_kernels.cache.problem import FP8, FP8_MAX, SMALLEST_SCALE, Store


def raw(x: Tensor) -> Tensor:
    """fp8 as bytes, because few indexing operators take it."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def encode(store: Store, k: Tensor, v: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each buffer, with what it gets for these tokens."""
    if store.key_scales is None or store.value_scales is None:
        return [(store.keys, k), (store.values, v)]
    pairs = []
    for data, scales, x in (store.keys, store.key_scales, k), (store.values, store.value_scales, v):
        x = x.float()
        scale = (x.abs().amax(-1) * (1 / FP8_MAX)).clamp_(min=SMALLEST_SCALE)
        pairs += [(raw(data), raw((x / scale[..., None]).to(FP8))), (scales, scale)]
    return pairs


def decode(store: Store, read: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """The keys and values that `read` picks from a buffer's first two axes."""
    if store.key_scales is None or store.value_scales is None:
        return read(store.keys), read(store.values)
    k, v = (
        read(raw(data)).view(FP8).float().mul_(read(scales)[..., None])
        for data, scales in ((store.keys, store.key_scales), (store.values, store.value_scales))
    )
    return k, v
