"""Rotary position embeddings (RoPE), with angles that are exact at any position."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from safeops._compat import constant, plain_tensors
from safeops.cache.validate_host import wrap


def _frequencies(half: int, base: float, device: torch.device) -> Tensor:
    """In int64, as the 2⁻⁶⁴ths of a turn that each pair makes from one position to the next.

    Python finds them, so that eager, compiled and exported calls all use the very same bits.
    """
    turns = [wrap(int(base ** (-i / half) / math.tau * 2**64)) for i in range(half)]
    # With a second row, inductor can't fold them into index arithmetic, which mustn't overflow.
    return torch.tensor([turns, [0] * half], device=device)[0]


@cache  # for good, since a captured graph may hold the tensor's address
def _kept_frequencies(half: int, base: float, device: torch.device) -> Tensor:
    """Only a layer's first eager call copies them to the GPU, and it doesn't wait for that."""
    with plain_tensors():
        return _frequencies(half, base, torch.device("cpu")).to(device, non_blocking=True)


def rotate(tensors: list[Tensor], positions: Tensor, base: float) -> list[Tensor]:
    """Rotary embedding of `[batch, time, heads, dim]`, which pairs entries i and i + dim / 2.

    An integer product overflows by whole turns, so an angle is as exact at 2⁶² as it is at 1.
    """
    half, dtype = tensors[0].shape[3] // 2, torch.promote_types(tensors[0].dtype, torch.float32)
    jit: Any = torch.jit  # whose stubs hide is_tracing
    traced = torch.compiler.is_compiling() or jit.is_tracing() or type(positions) is not Tensor
    find = _frequencies if traced else _kept_frequencies
    turns = positions[..., None, None] * find(int(half), constant(base), positions.device)
    angles = turns.to(dtype) * (math.tau / 2**64)
    cos, sin = angles.cos(), angles.sin()
    halves = [(x[..., :half], x[..., half:]) for x in tensors]
    return [torch.cat([a * cos - b * sin, b * cos + a * sin], 3).to(a.dtype) for a, b in halves]
