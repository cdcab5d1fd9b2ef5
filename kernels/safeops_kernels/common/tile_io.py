"""Moves tiles of one head's tokens between a [B, T, H, D] tensor and a program.

On Hopper, a tensor descriptor hands the copy and its bounds to the tensor memory accelerator (TMA).
That frees the registers that addresses and masks would take from the state. Programs make their
own descriptors, because only they know where a packed sequence ends. Other GPUs get masked
pointers: before Hopper, Triton's stand-in for descriptors doesn't vectorise.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import LinearInputs
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.launch import entry_point, is_aligned
from safeops_kernels.common.primitives import narrow, offsets

# Descriptors need strides that are multiples of 16 bytes, and pointers of 16 elements.
ALIGNMENT = 16
_ALIGNMENT = tl.constexpr(ALIGNMENT)
_TOKENWISE_TILE = tl.constexpr(4096)  # elements


class Tokens(NamedTuple):
    """A tensor as a kernel takes it. With this one layout, a new T is never a new compilation."""

    data: Any  # zero-padded to an aligned width: a tensor, which a kernel sees as a pointer
    batch_stride: int
    time_stride: int
    head_stride: int


class QKV(NamedTuple):
    """q, k and v, or their gradients."""

    q: Tokens
    k: Tokens
    v: Tokens


def _in_place(x: Tensor) -> Tokens | None:
    batch, length, heads, width = x.shape
    batch_stride, time_stride, head_stride, last_stride = x.stride()
    # An axis of size 1 may have any stride, so it gets an aligned one.
    batch_stride = batch_stride if batch > 1 else ALIGNMENT
    time_stride = time_stride if length > 1 else heads * width
    head_stride = head_stride if heads > 1 else ALIGNMENT
    sizes = width | batch_stride | time_stride | head_stride
    if last_stride != 1 or sizes % ALIGNMENT or not is_aligned(x):
        return None
    return Tokens(x, batch_stride, time_stride, head_stride)


def allocate(like: Tensor, *, heads: int | None = None, width: int | None = None) -> Tokens:
    """Uninitialised tokens of `like`'s shape, unless the heads or the width are given."""
    batch, length, own_heads, own_width = like.shape
    padded = cdiv(width or own_width, ALIGNMENT) * ALIGNMENT
    data = like.new_empty(batch, length, heads or own_heads, padded)
    return Tokens(data, data.stride(0), data.stride(1), data.stride(2))


def as_input(x: Tensor) -> Tokens:
    """x itself, or an aligned copy."""
    if (tokens := _in_place(x)) is None:
        tokens = allocate(x)
        tokens.data[..., : x.shape[3]] = x
        tokens.data[..., x.shape[3] :] = 0
    return tokens


def read_qkv(inputs: LinearInputs) -> QKV:
    return QKV(as_input(inputs.q), as_input(inputs.k), as_input(inputs.v))


def as_output(x: Tensor) -> Tokens:
    """x itself, or an aligned stand-in. Call `copy_back` once it is written."""
    return _in_place(x) or allocate(x)


def copy_back(tokens: Tokens, x: Tensor) -> None:
    if tokens.data is not x:
        x.copy_(tokens.data[..., : x.shape[3]])


def with_known_strides(arguments: dict[str, object]) -> dict[str, object]:
    """A launch's keywords, with each time stride compiled in. A tile then takes one address."""
    return {
        name: x._replace(time_stride=tl.constexpr(x.time_stride)) if isinstance(x, Tokens) else x
        for name, x in arguments.items()
    }


# A tensor that a kernel reads as it comes, with any strides, is passed as x, x_b, x_t, x_h and so
# on. In a record, Triton would specialise on each stride, and compile again for a new length.


def stride_names(**axes: str) -> list[str]:
    """For do_not_specialize: `stride_names(beta="bth")` is beta_b, beta_t and beta_h."""
    return [f"{name}_{axis}" for name, letters in axes.items() for axis in letters]


def strided(axes: str, **tensors: Tensor | None) -> dict[str, object]:
    """The keywords for such tensors and their strides, which are zeros for None."""
    return tensors | {
        f"{name}_{axis}": stride
        for name, x in tensors.items()
        for axis, stride in zip(axes, [0] * len(axes) if x is None else x.stride(), strict=True)
    }


# Kernels that go by chunks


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
def tile_view(
    head: tl.tuple, span: tl.tuple, C: tl.constexpr, N: tl.constexpr, TMA: tl.constexpr
) -> tl.core.base_value:
    """A span's or a sequence's tokens, to be moved in [C, N] tiles. No others are touched."""
    start, stride, width = head
    start += span.start * stride
    if TMA:
        shape = [tl.maximum(span.length, 1), width]
        view = tl.make_tensor_descriptor(start, shape, [stride, 1], [C, N])
    else:
        view = start, stride, width, span.length, tl.arange(0, C), tl.arange(0, N)
    return view


@triton.jit
def _tile_pointers(view: tl.tuple, t: tl.tensor, column: tl.tensor) -> tl.tuple:
    start, stride, width, length, c, d = view
    inside = (c < length - t)[:, None] & (column + d < width)[None, :]
    return start + t * stride + offsets(c, stride, column + d, 1), inside


@triton.jit
def load_tile(view: tl.core.base_value, t: tl.tensor, column: tl.tensor) -> tl.tensor:
    if isinstance(view, tl.tensor_descriptor):
        tile = view.load([t, column])
    else:
        pointers, inside = _tile_pointers(view, t, column)
        tile = tl.load(pointers, inside, 0.0)
    return tile


@triton.jit
def store_tile(view: tl.core.base_value, t: tl.tensor, column: tl.tensor, tile: tl.tensor) -> None:
    if isinstance(view, tl.tensor_descriptor):
        view.store([t, column], tile)
    else:
        pointers, inside = _tile_pointers(view, t, column)
        tl.store(pointers, tile, inside)


# Kernels that treat each token on its own


class Block(NamedTuple):
    """The tokens of one head that such a program takes, at their whole width."""

    b: tl.tensor
    t: tl.tensor
    h: tl.tensor
    d: tl.tensor
    live: tl.tensor


@triton.jit
def find_block(T: tl.tensor, H: tl.tensor, BLOCK_D: tl.constexpr) -> Block:
    ROWS: tl.constexpr = _TOKENWISE_TILE // BLOCK_D
    block, blocks = tl.program_id(0) // H, tl.cdiv(T, ROWS)
    t = block % blocks * ROWS + tl.arange(0, ROWS)
    return Block(block // blocks, t, tl.program_id(0) % H, tl.arange(0, BLOCK_D), t < T)


@triton.jit
def _block_pointers(x: Tokens, block: Block, h: tl.tensor, D: tl.constexpr) -> tl.tuple:
    start, stride, width = head_of(x, block.b, h, D)
    pointers = start + offsets(block.t, stride, block.d, 1)
    return pointers, block.live[:, None] & (block.d < width)[None, :]


@triton.jit
def load_block(x: Tokens, block: Block, h: tl.tensor, D: tl.constexpr) -> tl.tensor:
    pointers, inside = _block_pointers(x, block, h, D)
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def store_block(x: Tokens, block: Block, D: tl.constexpr, tile: tl.tensor) -> None:
    pointers, inside = _block_pointers(x, block, block.h, D)
    tl.store(pointers, narrow(tile, x.data.dtype.element_ty), inside)


def count_blocks(like: Tokens) -> int:
    batch, length, heads, width = like.data.shape
    blocks: int = batch * heads * cdiv(length, _TOKENWISE_TILE.value // next_power_of_2(width))
    return blocks


def launch_tokenwise(kernel: entry_point, like: Tokens, **arguments: object) -> None:
    """Launch a kernel that calls `find_block`, over all of `like`."""
    _, length, heads, width = like.data.shape
    sizes = {"T": length, "H": heads, "D": width, "BLOCK_D": next_power_of_2(width)}
    kernel[(count_blocks(like),)](**sizes, **arguments)
