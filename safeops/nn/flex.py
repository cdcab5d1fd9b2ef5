"""Packed or windowed attention on FlexAttention. Tensors are `[batch, heads, time, dim]`."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from safeops._backend import autocast_dtype
from safeops._checks import are_bad_offsets

BLOCK = 128
SMALLEST_HEAD = 16


def serves(q: Tensor) -> bool:
    return q.is_cuda and q.dtype != torch.float64 and q.shape[3] >= SMALLEST_HEAD and q.numel() > 0


def block_mask(earliest: Tensor) -> Any:
    """For token t to see tokens `earliest[t]` to t. `earliest` never falls.

    So each block of queries sees one run of blocks, and no T² pairs need be tested.
    """
    from torch.nn.attention.flex_attention import BlockMask

    length, device = earliest.shape[0], earliest.device
    count = (length + BLOCK - 1) // BLOCK
    padded = earliest[torch.arange(count * BLOCK, device=device).clamp(max=length - 1)]
    n = torch.arange(count, device=device)
    first = padded[n * BLOCK] // BLOCK
    first_full = ((padded[n * BLOCK + BLOCK - 1] + BLOCK - 1) // BLOCK).minimum(n)
    # Partly seen are the blocks before the full ones, and the diagonal.
    partial = first[:, None] + n
    partial = partial.where(partial < first_full[:, None], n[:, None])
    full = (first_full[:, None] + n).clamp(max=count - 1)

    def visible(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (kv <= q) & (kv >= padded[q])

    lists = first_full - first + 1, partial, n - first_full, full
    counts, blocks, full_counts, full_blocks = (x.int()[None, None] for x in lists)
    return BlockMask.from_kv_blocks(
        counts, blocks, full_counts, full_blocks, BLOCK, visible, (length, length)
    )


def _attend(q: Tensor, k: Tensor, v: Tensor, earliest: Tensor) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    # Left to choose, torch takes its decoding kernel below 128 tokens, which fails on many groups.
    options: Any = {"BACKEND": "TRITON"}
    mask = block_mask(earliest)
    return flex_attention(q, k, v, block_mask=mask, enable_gqa=True, kernel_options=options)


@cache
def _compiled(*_: object) -> Callable[..., Any]:
    """Uncompiled, FlexAttention would make all T² scores.

    torch allows a function's code eight graphs, so each kind of call gets a copy of its own.
    """
    return torch.compile(FunctionType(_attend.__code__.replace(), globals()), fullgraph=True)


def _attend_eagerly(q: Tensor, k: Tensor, v: Tensor, earliest: Tensor) -> Any:
    batch, heads, length, size = q.shape
    layer = q.device, q.dtype, heads, k.shape[1], size
    modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast_dtype(q.device)
    sizes = batch == 1, length == 1, length <= BLOCK  # that torch would specialise on
    return _compiled(layer, modes, sizes, *(x.requires_grad for x in (q, k, v)))(q, k, v, earliest)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cu_seqlens: Tensor | None,
    window: int | None,
) -> Tensor:
    tokens = torch.arange(q.shape[2], device=q.device)
    earliest = tokens - (positions if window is None else positions.clamp(max=window - 1))
    run: Callable[..., Any] = _attend if torch.compiler.is_compiling() else _attend_eagerly
    if cu_seqlens is None:
        out: Tensor = run(q, k, v, earliest)
        return out
    # Bad offsets give NaN, as in linear_attention: raising would take a sync.
    bad = are_bad_offsets(cu_seqlens.long(), q.shape[2])
    covered = tokens[:, None] < cu_seqlens[-1]  # a NaN past it would spoil its block, masked or not
    out = run(*(x.where(covered, 0) for x in (q, k, v)), earliest.where(~bad, tokens))
    return torch.where(bad, torch.nan, out.where(covered, 0))
