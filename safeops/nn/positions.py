"""What depends on a token's place in its sequence: rotary angles, and a convolution's reach."""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops._compat import constant, plain_tensors
from safeops.cache.runs import wrap
from safeops.nn.layer import widened


def positions_in(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """`[time]`, from 0 in each sequence. Tokens past the last offset count as one more."""
    tokens = torch.arange(x.shape[1], device=x.device)
    if cu_seqlens is None:
        return tokens
    offsets = cu_seqlens.long().contiguous()
    sequence = torch.searchsorted(offsets, tokens, right=True) - 1
    return tokens - offsets[sequence.clamp(min=0)].clamp(min=0).minimum(tokens)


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


def convolve(x: Tensor, weight: Tensor, positions: Tensor | None) -> Tensor:
    """`StateCache.convolve` of whole sequences. Given their positions, it restarts at each 0."""
    length, held = x.shape[1], weight.shape[1] - 1
    padded, taps = pad(x, (0, 0, held, 0)), widened(weight).T
    y = x * taps[held]
    for back in range(1, held + 1):
        earlier = padded[:, held - back : held - back + length]
        if positions is not None:
            earlier = earlier.where(positions[..., None] >= back, 0)
        y = torch.addcmul(y, earlier, taps[held - back])
    return y.to(x.dtype)
