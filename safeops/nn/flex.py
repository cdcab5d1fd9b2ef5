"""Packed or windowed attention on FlexAttention. Tensors are `[batch, heads, time, dim]`."""

from collections.abc import Callable
from functools import cache
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops._backend import autocast_dtype
from safeops._compat import is_exporting, make_block_mask
from safeops._ops import define_op
from safeops._varlen import are_bad_offsets

BLOCK = 128
SMALLEST_HEAD = 16


def serves(q: Tensor) -> bool:
    if not q.is_cuda or is_exporting():  # torch can't save a program that holds FlexAttention
        return False
    return q.dtype != torch.float64 and q.shape[3] >= SMALLEST_HEAD and q.numel() > 0


def _new_padded(earliest: Tensor) -> Tensor:
    return earliest.new_empty((earliest.shape[0] + 2 * BLOCK - 1) // BLOCK * BLOCK)


# An op, or inductor may copy the code that finds `earliest` into the attention kernel, and fail.
@define_op("pad_earliest(Tensor earliest) -> Tensor", fake=_new_padded)
def _padded(earliest: Tensor) -> Tensor:
    """To whole blocks and one more, with tokens that see only themselves."""
    padded = _new_padded(earliest)
    torch.arange(len(padded), out=padded)[: len(earliest)] = earliest
    return padded


def block_mask(earliest: Tensor) -> Any:
    """For token t to see tokens `earliest[t]` to t, in a row padded by a block.

    `earliest` never falls. So each block of queries sees one run of blocks, and no T² pairs need be
    tested.
    """
    padded: Tensor = _padded(earliest)
    count = padded.shape[0] // BLOCK
    n = torch.arange(count, device=earliest.device)
    first = padded[n * BLOCK] // BLOCK
    first_full = ((padded[n * BLOCK + BLOCK - 1] + BLOCK - 1) // BLOCK).minimum(n)
    # For the backward pass, where the run of queries that see each block of keys ends.
    end, full_end = ((x <= n[:, None]).sum(1) for x in (first, first_full))
    # Partly seen are the diagonal, and the blocks beyond the full ones.
    own, earlier, later = n[:, None], first[:, None] + n, full_end[:, None] + n - 1
    runs = (
        (first_full - first + 1, earlier.where(earlier < first_full[:, None], own)),
        (n - first_full, first_full[:, None] + n),
        (end - full_end + 1, later.where(n > 0, own)),
        (full_end - n - 1, own + n + 1),
    )
    lists = [x for size, blocks in runs for x in (size, blocks.clamp(max=count - 1))]

    def visible(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (kv <= q) & (kv >= padded[q])

    length = earliest.shape[0] + BLOCK
    return make_block_mask([x.int()[None, None] for x in lists], length, BLOCK, visible)


def _attend(q: Tensor, k: Tensor, v: Tensor, earliest: Tensor) -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    # With one block more, no length is a special case. Up to one block, torch would compile
    # another graph, and take its decoding kernel, which fails on many groups.
    q, k, v = (pad(x, (0, 0, 0, BLOCK)) for x in (q, k, v))
    out: Any = flex_attention(q, k, v, block_mask=block_mask(earliest), enable_gqa=True)
    return out[:, :, :-BLOCK]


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
    sizes = batch == 1, length == 1  # that torch would specialise on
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
    q, k, v = (x.where(covered, 0) for x in (q, k, v))
    out = run(q, k, v, earliest.where(~bad, tokens))
    return torch.where(bad, torch.nan, out.where(covered, 0))
