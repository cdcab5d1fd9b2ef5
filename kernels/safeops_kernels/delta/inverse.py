"""The inverse of a chunk's unit lower triangular matrix, by matrix products alone."""

import triton
import triton.language as tl

from safeops_kernels.common.primitives import INTERPRETED, dot


@triton.jit
def mask_pairs(x: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """In float16, x where a equals b and else zeros. The compiler would unpack each pair."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 equal; set.eq.u32.f16x2 equal, $2, $3; and.b32 $0, $1, equal; }",
        "=r,r,r,r",
        [x, a, b],
        tl.float16,
        is_pure=True,
        pack=2,
    )


@triton.jit
def block_sizes(row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Of the two diagonal blocks that each entry lies between: the highest bit of row ^ column."""
    apart = (row[:, None] ^ column[None, :]).to(tl.float32).to(tl.int32, bitcast=True)
    return (apart & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def invert(L: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """(I + L)⁻¹ for a triangular L, whose diagonal is ignored, by Gauss–Jordan elimination.

    The diagonal blocks double in size. With M their inverse, X is −I − M on them and −M L
    below. So one product joins each pair, and X stays small. The series in powers of L takes more
    products, and its terms grow like binomial coefficients when keys repeat.
    """
    C: tl.constexpr = L.shape[0]
    tl.static_assert(C <= 64)
    c = tl.arange(0, C)
    own, sizes = c[:, None] == c[None, :], block_sizes(c, c).to(dtype)
    X = tl.where(own, -2.0, -L)
    for level in tl.static_range(6):
        if C >> level > 1:
            rounded = X.to(dtype)
            if dtype == tl.float16 and not INTERPRETED:
                joining = mask_pairs(rounded, sizes, tl.full([C, C], 1 << level, dtype))
            else:
                joining = tl.where(sizes == 1 << level, rounded, 0.0)
            X = dot(joining, rounded, X)
    return tl.where(own, 1.0, -X)


@triton.jit
def refine(L: tl.tensor, M: tl.tensor) -> tl.tensor:
    """One Newton step towards (I + L)⁻¹, from a float16 M and with all of L's digits."""
    c = tl.arange(0, L.shape[0])
    L = tl.where(c[None, :] != c[:, None], L, 0.0)
    high = L.to(M.dtype)
    missed = M.to(tl.float32) - tl.where(c[:, None] == c[None, :], 1.0, 0.0)
    missed = dot((L - high.to(tl.float32)).to(M.dtype), M, dot(high, M, missed))
    return dot(M, (-missed).to(M.dtype), M.to(tl.float32))
