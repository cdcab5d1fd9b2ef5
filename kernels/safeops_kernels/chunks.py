"""Moves a chunk of one head's tokens between a [B, H, T, D] tensor and a program.

From Hopper on, a tensor descriptor hands the copy and its bounds to the tensor memory accelerator.
That frees the registers that addresses and masks would take from the state. Earlier GPUs get
masked pointers, because Triton's stand-in for descriptors there doesn't vectorise.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from safeops_kernels.hardware import Hardware
from safeops_kernels.primitives import offsets

# Descriptors need strides that are multiples of 16 bytes, and pointers of 16 elements.
ALIGNMENT = tl.constexpr(16)


@triton.jit
def _pointers(
    x: tl.tuple, corner: tl.tuple, T: tl.tensor, D: tl.constexpr, C: tl.constexpr, N: tl.constexpr
) -> tl.tuple:
    start, strides = x
    b, h, t, column = corner
    c, d = tl.arange(0, C), column + tl.arange(0, N)
    start += b.to(tl.int64) * strides[0] + h.to(tl.int64) * strides[1] + t.to(tl.int64) * strides[2]
    padded: tl.constexpr = (D + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT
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


def _outer_strides(x: Tensor) -> tuple[int, ...]:
    """An axis of size 1 may have any stride, so it gets an aligned one."""
    shape, strides = x.shape, x.stride()
    return tuple(strides[axis] if shape[axis] > 1 else ALIGNMENT.value for axis in range(3))


def is_aligned(x: Tensor) -> bool:
    steps = (x.data_ptr(), x.shape[3], *_outer_strides(x))
    return x.stride(3) == 1 and not any(step % ALIGNMENT.value for step in steps)


def aligned_zeros_like(x: Tensor) -> Tensor:
    return x.new_zeros(*x.shape[:3], x.shape[3] + -x.shape[3] % ALIGNMENT.value)


def describe(x: Tensor, chunk: int, width: int, gpu: Hardware) -> object:
    """x as a kernel argument: a descriptor, or (pointer, strides).

    An x that isn't aligned is first copied, zero-padded. With one layout, a new T never selects
    a new compilation.
    """
    if not is_aligned(x):
        padded = aligned_zeros_like(x)
        padded[..., : x.shape[3]] = x
        x = padded
    if not gpu.has_tma:
        return x, _outer_strides(x)
    if x.is_cuda:
        # Encoding a descriptor needs a current context, which a thread such as autograd's lacks
        # until it first calls the CUDA runtime.
        torch.cuda.set_device(x.device)
    return TensorDescriptor(x, list(x.shape), [*_outer_strides(x), 1], [1, 1, chunk, width])
