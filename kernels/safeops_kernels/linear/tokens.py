"""Moves a chunk of one head's tokens between a [B, T, H, D] tensor and a program.

On Hopper, a tensor descriptor hands the copy and its bounds to the tensor memory accelerator.
That frees the registers that addresses and masks would take from the state. Programs make their
own descriptors, because only they know where a packed sequence ends. Other GPUs get masked
pointers: before Hopper, Triton's stand-in for descriptors doesn't vectorise.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.common.primitives import offsets

# Descriptors need strides that are multiples of 16 bytes, and pointers of 16 elements.
ALIGNMENT = 16
_ALIGNMENT = tl.constexpr(ALIGNMENT)


class Tokens(NamedTuple):
    """A tensor as a kernel takes it. With this one layout, a new T is never a new compilation."""

    data: Any  # zero-padded to an aligned width: a tensor, which a kernel sees as a pointer
    batch_stride: int
    time_stride: int
    head_stride: int


@triton.jit
def head_of(x: Tokens, b: tl.tensor, h: tl.tensor, D: tl.constexpr) -> tl.tuple:
    """One head's [T, D] matrix, as (pointer, time stride, padded width)."""
    start = x.data + b.to(tl.int64) * x.batch_stride + h.to(tl.int64) * x.head_stride
    return (
        start,
        tl.cast(x.time_stride, tl.int64),
        tl.cdiv(tl.cast(D, tl.int32), _ALIGNMENT) * _ALIGNMENT,
    )


@triton.jit
def window(
    head: tl.tuple, piece: tl.tuple, C: tl.constexpr, N: tl.constexpr, TMA: tl.constexpr
) -> tl.core.base_value:
    """A piece's tokens, to be moved in [C, N] tiles. Nothing outside them is read or written."""
    start, stride, width = head
    start += piece.start * stride
    if TMA:
        shape = [tl.maximum(piece.length, 1), width]
        view = tl.make_tensor_descriptor(start, shape, [stride, 1], [C, N])
    else:
        view = start, stride, width, piece.length, tl.arange(0, C), tl.arange(0, N)
    return view


@triton.jit
def _pointers(view: tl.tuple, t: tl.tensor, column: tl.tensor) -> tl.tuple:
    start, stride, width, length, c, d = view
    inside = (c < length - t)[:, None] & (column + d < width)[None, :]
    return start + t * stride + offsets(c, stride, column + d, 1), inside


@triton.jit
def load_chunk(view: tl.core.base_value, t: tl.tensor, column: tl.tensor) -> tl.tensor:
    if isinstance(view, tl.tensor_descriptor):
        tile = view.load([t, column])
    else:
        pointers, inside = _pointers(view, t, column)
        tile = tl.load(pointers, inside, 0.0)
    return tile


@triton.jit
def store_chunk(view: tl.core.base_value, t: tl.tensor, column: tl.tensor, tile: tl.tensor) -> None:
    if isinstance(view, tl.tensor_descriptor):
        view.store([t, column], tile)
    else:
        pointers, inside = _pointers(view, t, column)
        tl.store(pointers, tile, inside)


def _in_place(x: Tensor) -> Tokens | None:
    batch, length, heads, width = x.shape
    batch_stride, time_stride, head_stride, last_stride = x.stride()
    # An axis of size 1 may have any stride, so it gets an aligned one.
    batch_stride = batch_stride if batch > 1 else ALIGNMENT
    time_stride = time_stride if length > 1 else ALIGNMENT
    head_stride = head_stride if heads > 1 else ALIGNMENT
    combined = x.data_ptr() | width | batch_stride | time_stride | head_stride
    if last_stride != 1 or combined % ALIGNMENT:
        return None
    return Tokens(x, batch_stride, time_stride, head_stride)


def allocate(like: Tensor, heads: int | None = None) -> Tokens:
    """Uninitialised tokens, of `like`'s shape or with another number of heads."""
    batch, length, own_heads, width = like.shape
    data = like.new_empty(batch, length, heads or own_heads, width + -width % ALIGNMENT)
    return Tokens(data, *data.stride()[:3])


def readable(x: Tensor) -> Tokens:
    """x itself, or an aligned copy."""
    if (tokens := _in_place(x)) is None:
        tokens = allocate(x)
        tokens.data[..., : x.shape[3]] = x
        tokens.data[..., x.shape[3] :] = 0
    return tokens


def writable(x: Tensor) -> Tokens:
    """x itself, or an aligned stand-in. Call `deliver` once it is written."""
    return _in_place(x) or allocate(x)


def deliver(tokens: Tokens, x: Tensor) -> None:
    if tokens.data is not x:
        x.copy_(tokens.data[..., : x.shape[3]])


def with_column(x: Tokens, width: int, column: Tensor | float) -> Tokens:
    """A copy of x's first `width` columns, and one more."""
    wider = x.data.new_zeros(*x.data.shape[:3], width + 1 + -(width + 1) % ALIGNMENT)
    wider[..., :width] = x.data[..., :width]
    wider[..., width] = column
    return readable(wider)
