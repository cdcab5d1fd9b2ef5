"""The functions that generated kernels call, where Triton's own would differ from torch's."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from safeops_kernels.common.primitives import INTERPRETED, LOG2_E, dot, narrow

__all__ = [
    "amax",
    "amin",
    "checked",
    "dot",
    "math",
    "narrow",
    "part_of",
    "scale",
    "shift_left",
    "shift_right",
    "tanh",
    "tl",
    "triton",
    "word_at",
]


class _TorchMath:
    """For the interpreter, which has no libdevice."""

    def __getattr__(self, name: str) -> Callable[..., tl.tensor]:
        function = getattr(torch, {"rint": "round", "fast_dividef": "div"}.get(name, name))

        def call(*operands: tl.tensor) -> tl.tensor:
            result = function(*(torch.tensor(x.handle.data) for x in operands)).numpy()
            handle, dtype = operands[0].handle, operands[0].dtype
            shape = tl.block_type(dtype, list(result.shape))
            return tl.tensor(type(handle)(result, handle.dtype), shape)

        return call


math = _TorchMath() if INTERPRETED else libdevice


@triton.jit
def word_at(pointer: tl.tensor) -> tl.tensor:
    """The aligned 4 bytes around a smaller number."""
    return tl.load((pointer.to(tl.int64) & -4).to(tl.pointer_type(tl.int32)))


@triton.jit
def part_of(word: tl.tensor, address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    bits = word >> (address & 3) * 8
    if dtype == tl.int1:
        number = bits & 0xFF != 0
    else:
        number = bits.to(tl.int16 if dtype.primitive_bitwidth == 16 else tl.int8)
        number = number.to(dtype, bitcast=True)
    return number


@triton.jit
def amax(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """tl.max skips NaN."""
    return _or_nan(tl.max(x, axis).to(x.dtype), x, axis)


@triton.jit
def amin(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return _or_nan(tl.min(x, axis).to(x.dtype), x, axis)


@triton.jit
def _or_nan(result: tl.tensor, x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    if x.dtype.is_floating():
        result += tl.sum(tl.where(x != x, x, 0), axis)
    return result


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """As accurate as libdevice's, whose branch keeps a GPU from overlapping it with other work."""
    if x.dtype == tl.float64:
        result = math.tanh(x)
    else:
        size = tl.abs(x)
        power = math.exp2(size * (2 * LOG2_E))
        far = 1 - math.fast_dividef(tl.full(x.shape, 2, x.dtype), power + 1)
        # Near 0 that would cancel. This minimax polynomial is within 5e-9 up to 0.625.
        square = x * x
        series = tl.fma(square, -0.00570498471, 0.0206390858)
        series = tl.fma(tl.fma(series, square, -0.0537397148), square, 0.133314422)
        near = x * tl.fma(tl.fma(series, square, -0.333332819), square, 1.0)
        result = tl.where(size < 0.625, near, tl.where(x < 0, far * -1, far))
    return result


@triton.jit
def scale(gradient: tl.tensor, product: tl.tensor) -> tl.tensor:
    return tl.where(gradient == 0, gradient, product)


@triton.jit
def shift_left(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    inside = (count >= 0) & (count < x.dtype.primitive_bitwidth)
    return tl.where(inside, x << tl.where(inside, count, 0), 0)


@triton.jit
def shift_right(x: tl.tensor, count: tl.tensor) -> tl.tensor:
    last: tl.constexpr = x.dtype.primitive_bitwidth - 1
    inside = (count >= 0) & (count <= last)
    shifted = x >> tl.where(inside, count, last)
    return shifted if x.dtype.is_int_signed() else tl.where(inside, shifted, 0)


def _raise_unless(fine: tl.tensor) -> None:
    if not fine.handle.data.all():
        raise IndexError("the step's index is out of range")


@triton.jit
def _assert(fine: tl.tensor) -> None:
    tl.device_assert(fine, "safeops.scan: the step's index is out of range")


_require = _raise_unless if INTERPRETED else _assert


@triton.jit
def checked(index: tl.tensor, size: tl.constexpr, matters: tl.tensor) -> tl.tensor:
    """The index, or 0 if it is out of range. Where it matters, that is an error, as in torch."""
    inside = (index >= 0) & (index < size)
    _require(tl.where(matters, inside, True))
    return tl.where(inside, index, 0)
