"""Small device functions that the kernels share."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Triton 3.9 warns unless this is stated, because 3.10 stops fusing multiply-adds by default.
LAUNCH_OPTIONS = {"enable_fp_fusion": True}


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
def offsets(
    rows: tl.tensor, row_stride: tl.tensor, columns: tl.tensor, column_stride: tl.tensor
) -> tl.tensor:
    """A tile's element offsets, in 64 bits: tensors may hold more than 2³¹ elements."""
    return rows.to(tl.int64)[:, None] * row_stride + columns.to(tl.int64)[None, :] * column_stride
