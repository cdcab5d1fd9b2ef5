"""Small device functions that all kernels share."""

import math

import torch
import triton
import triton.language as tl

from safeops_kernels import args

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(math.log2(math.e))
PADDING, VALID, REFUSED = map(tl.constexpr, (args.PADDING, args.VALID, args.REFUSED))
SMALLEST_DOT = tl.constexpr(16)  # no side of a matrix product may be shorter


# An empty tensor is a null pointer. Unlike None, it compiles no second kernel.
ABSENT = torch.empty(0, dtype=torch.float32, device="cpu")


def or_absent(x: torch.Tensor | None) -> torch.Tensor:
    return ABSENT if x is None else x


@triton.jit
def given(pointer: tl.tensor) -> tl.tensor:
    """Whether an argument is a tensor rather than `ABSENT`."""
    return pointer.to(tl.int64) != 0


@triton.jit
def only_if(flag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """flag & mask, to which the interpreter gives the wrong dtype when flag is a scalar."""
    return tl.where(flag, mask, False) if INTERPRETED else flag & mask


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """total + a @ b in float32, as accurate as the operands' dtype allows."""
    if a.dtype == tl.float32:
        # Triton's default, one tf32 product, keeps 10 bits. Three keep about 21.
        total = tl.dot(a, b, total, input_precision="tf32x3")
    elif INTERPRETED:
        # The interpreter multiplies bfloat16 as if it were integers.
        total = tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest value of dtype."""
    if INTERPRETED and dtype == tl.bfloat16:
        # The interpreter truncates, which would double the error and bias it.
        bits = x.to(tl.uint32, bitcast=True)
        rounded = ((bits + 0x8000) >> 16 << 16).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, x)
    return x.to(dtype)


@triton.jit
def times(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """x · factor in x's dtype, which for 16 bits takes half the instructions and registers."""
    factor = narrow(factor, x.dtype)
    if INTERPRETED:
        x = narrow(x.to(tl.float32) * factor.to(tl.float32), x.dtype)
    else:
        x *= factor
    return x


@triton.jit
def settled(x: tl.tensor) -> tl.tensor:
    """x, computed by now. The compiler would put that off, and spill what x is computed from."""
    if not INTERPRETED:
        PACK: tl.constexpr = 32 // x.dtype.primitive_bitwidth
        x = tl.inline_asm_elementwise("", "=r,0", [x], x.dtype, is_pure=False, pack=PACK)
    return x


@triton.jit
def masked_by_status(result: tl.tensor, status: tl.tensor) -> tl.tensor:
    """Zeros for padding, and NaN for a token whose cache index was refused."""
    return tl.where(status == VALID, result, tl.where(status == REFUSED, float("nan"), 0.0))


@triton.jit
def first_column(x: tl.tensor) -> tl.tensor:
    """A vector as a matrix that `dot` can take, whose other columns are zeros."""
    return tl.where(tl.arange(0, SMALLEST_DOT)[None, :] == 0, x[:, None], 0.0)


@triton.jit
def in_two_columns(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A matrix of dtype whose rows sum to x. Its second column has what the first one loses."""
    high, column = narrow(x, dtype).to(tl.float32), tl.arange(0, SMALLEST_DOT)[None, :]
    halves = tl.where(column == 0, high[:, None], tl.where(column == 1, (x - high)[:, None], 0.0))
    return narrow(halves, dtype)


@triton.jit
def offsets(
    rows: tl.tensor, row_stride: tl.tensor, columns: tl.tensor, column_stride: tl.tensor
) -> tl.tensor:
    """A tile's element offsets, in 64 bits: tensors may hold more than 2³¹ elements."""
    return rows.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride


@triton.jit
def diagonal(X: tl.tensor) -> tl.tensor:
    c = tl.arange(0, X.shape[0])
    return tl.sum(tl.where(c[:, None] == c[None, :], X, 0.0), 1)
