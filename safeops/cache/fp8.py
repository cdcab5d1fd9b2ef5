"""What the PyTorch back ends put in a KVCache's buffers and take out, which matters for fp8."""

import torch
from torch import Tensor

from safeops_kernels.args import KVBuffers, NewKV
from safeops_kernels.cache.formats import FP8, FP8_MAX, SMALLEST_SCALE


def raw(x: Tensor) -> Tensor:
    """fp8 as bytes, because few indexing operators take it."""
    return x.view(torch.uint8) if x.dtype == FP8 else x


def _quantise(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each vector as raw fp8, and its scale."""
    x = x.float()
    scale = (x.abs().amax(-1) * (1 / FP8_MAX)).clamp_(min=SMALLEST_SCALE)
    return raw((x / scale[..., None]).to(FP8)), scale


def dequantise(x: Tensor, scales: Tensor) -> Tensor:
    return x.view(FP8).float().mul_(scales[..., None])


def encode(buffers: KVBuffers, new: NewKV) -> list[tuple[Tensor, Tensor]]:
    """Each buffer, with what it gets for these tokens."""
    pairs: list[tuple[Tensor, Tensor]] = []
    for (data, scales), x in zip(buffers.stored, new.tensors, strict=True):
        pairs += (
            [(data, x)] if scales is None else zip((raw(data), scales), _quantise(x), strict=True)
        )
    return pairs


def decode(buffers: KVBuffers, slots: tuple[Tensor | slice, Tensor | slice]) -> list[Tensor]:
    """The keys and any values at `slots`, which indexes a buffer's first two axes."""
    return [
        data[slots] if scales is None else dequantise(raw(data)[slots], scales[slots])
        for data, scales in buffers.stored
    ]
