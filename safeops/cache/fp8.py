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
    if buffers.key_scales is None or buffers.value_scales is None:
        return [(buffers.keys, new.k), (buffers.values, new.v)]
    (k, k_scales), (v, v_scales) = _quantise(new.k), _quantise(new.v)
    return [
        (raw(buffers.keys), k),
        (raw(buffers.values), v),
        (buffers.key_scales, k_scales),
        (buffers.value_scales, v_scales),
    ]


def decode(
    buffers: KVBuffers, slots: tuple[Tensor | slice, Tensor | slice]
) -> tuple[Tensor, Tensor]:
    """The keys and values at `slots`, which indexes a buffer's first two axes."""
    if buffers.key_scales is None or buffers.value_scales is None:
        return buffers.keys[slots], buffers.values[slots]
    k = dequantise(raw(buffers.keys)[slots], buffers.key_scales[slots])
    return k, dequantise(raw(buffers.values)[slots], buffers.value_scales[slots])
