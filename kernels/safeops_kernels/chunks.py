"""Moves a chunk of one head's tokens between a [B, H, T, D] tensor and a program.

On Hopper, a tensor descriptor hands the copy and its bounds to the tensor memory accelerator.
That frees the registers that addresses and masks would take from the state. Other GPUs get
masked pointers: before Hopper, Triton's stand-in for descriptors doesn't vectorise.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from safeops_kernels.hardware import Hardware
from safeops_kernels.primitives import offsets

# Descriptors need strides that are multiples of 16 bytes, and pointers of 16 elements.
ALIGNMENT = 16
_ALIGNMENT = tl.constexpr(ALIGNMENT)


@triton.jit
def _pointers(
    x: tl.tuple, corner: tl.tuple, T: tl.tensor, D: tl.constexpr, C: tl.constexpr, N: tl.constexpr
) -> tl.tuple:
    start, strides = x
    b, h, t, column = corner
    c, d = tl.arange(0, C), column + tl.arange(0, N)
    start += b.to(tl.int64) * strides[0] + h.to(tl.int64) * strides[1] + t.to(tl.int64) * strides[2]
    padded: tl.constexpr = (D + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
    return start + offsets(c, strides[2], d, 1), (c < T - t)[:, None] & (d < padded)[None, :]


@triton.jit
def load_chunk(
    x: tl.core.base_value,
    corner: tl.tuple,
    T: tl.tensor,
    D: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
) -> tl.tensor:
    """The [C, N] tile at corner = (b, h, t, column), with zeros past T and D."""
    if isinstance(x, tl.tensor_descriptor):
        tile = x.load(corner).reshape(C, N)
    else:
        pointers, inside = _pointers(x, corner, T, D, C, N)
        tile = tl.load(pointers, inside, 0.0)
    return tile


@triton.jit
def store_chunk(
    x: tl.core.base_value, corner: tl.tuple, T: tl.tensor, D: tl.constexpr, tile: tl.tensor
) -> None:
    if isinstance(x, tl.tensor_descriptor):
        x.store(corner, tile.reshape(1, 1, tile.shape[0], tile.shape[1]))
    else:
        pointers, inside = _pointers(x, corner, T, D, tile.shape[0], tile.shape[1])
        tl.store(pointers, tile, inside)


def _aligned_strides(x: Tensor) -> tuple[int, int, int] | None:
    """x's first three strides, or None if a kernel can't take x as it is."""
    batch, heads, length, width = x.shape
    batch_stride, head_stride, time_stride, last_stride = x.stride()
    # An axis of size 1 may have any stride, so it gets an aligned one.
    batch_stride = batch_stride if batch > 1 else ALIGNMENT
    head_stride = head_stride if heads > 1 else ALIGNMENT
    time_stride = time_stride if length > 1 else ALIGNMENT
    combined = x.data_ptr() | width | batch_stride | head_stride | time_stride
    if last_stride != 1 or combined % ALIGNMENT:
        return None
    return batch_stride, head_stride, time_stride


def _aligned_zeros_like(x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:3], x.shape[3] + -x.shape[3] % ALIGNMENT)


def writable(out: Tensor) -> Tensor:
    """`out`, or if a kernel can't write to it, a padded tensor to copy from afterwards."""
    return out if _aligned_strides(out) else _aligned_zeros_like(out)


def describe(x: Tensor, chunk: int, width: int, gpu: Hardware) -> object:
    """x as a kernel argument: a descriptor, or (pointer, strides).

    An x that isn't aligned is first copied, zero-padded. With one layout, a new T never selects
    a new compilation.
    """
    strides = _aligned_strides(x)
    if strides is None:
        padded = _aligned_zeros_like(x)
        padded[..., : x.shape[3]] = x
        return describe(padded, chunk, width, gpu)
    if not gpu.uses_tma:
        return x, strides
    # Not inside a tuple: there Triton 3.6's launcher wouldn't encode it.
    return TensorDescriptor(x, list(x.shape), [*strides, 1], [1, 1, chunk, width])
