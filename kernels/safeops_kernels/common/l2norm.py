"""qk_l2norm, and the sum over GQA groups.

    y = x / sqrt(Σ x² + eps)

The kernels take the norms from the diagonals of Q Qᵀ and K Kᵀ, and scale their products by them.
Only the backward pass without beta normalises copies first: its scans load q and k in blocks of
columns, and have no registers to spare.

With GQA (grouped value heads, or fla's GVA), value head h reads head h // group of q and k, which
are never repeated in memory. Where the kernels leave a gradient of q and k for each value head,
one more adds up each group's, and goes back through the norm.
"""

import triton
import triton.language as tl

from safeops_kernels.args import L2NORM_EPS, LinearGradients, LinearInputs
from safeops_kernels.common import tile_io
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import diagonal, dot, narrow
from safeops_kernels.common.tile_io import QKV, Tokens

_L2NORM_EPS = tl.constexpr(L2NORM_EPS)


@triton.jit
def inverse_norm_of(squares: tl.tensor) -> tl.tensor:
    return 1 / tl.sqrt(squares + _L2NORM_EPS)


@triton.jit
def inverse_norm(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return inverse_norm_of(tl.sum(x * x, axis, keep_dims=True))


@triton.jit
def scale_rows(x: tl.tensor, factors: tl.tensor) -> tl.tensor:
    return narrow(x.to(tl.float32) * factors[:, None], x.dtype)


@triton.jit
def with_norms(x: tl.tensor) -> tl.tuple:
    """A tile of whole rows, and the factors that are still to normalise them.

    In float16 a factor could take what it scales out of range, so there the tile gets them.
    """
    factors = inverse_norm_of(diagonal(dot(x, tl.trans(x))))
    if x.dtype == tl.float16:
        x, factors = scale_rows(x, factors), tl.full(factors.shape, 1, tl.float32)
    return x, factors


@entry_point
@triton.jit(do_not_specialize=["T", "H"])
def l2norm_fwd(
    T: tl.tensor, H: tl.tensor, xs: Tokens, ys: Tokens, D: tl.constexpr, BLOCK_D: tl.constexpr
) -> None:
    block = tile_io.find_block(T, H, BLOCK_D)
    x = tile_io.load_block(xs, block, block.h, D)
    tile_io.store_block(ys, block, D, x * inverse_norm(x, 1))


def normalized_copies(inputs: LinearInputs, given: QKV) -> QKV:
    if not inputs.qk_l2norm:
        return given
    q, k = tile_io.allocate(given.q.data), tile_io.allocate(given.k.data)
    tile_io.launch_tokenwise(l2norm_fwd, q, xs=given.q, ys=q)
    tile_io.launch_tokenwise(l2norm_fwd, k, xs=given.k, ys=k)
    return QKV(q, k, given.v)


@entry_point
@triton.jit(do_not_specialize=["T", "H", "group"])
def l2norm_gqa_bwd(
    T: tl.tensor,
    H: tl.tensor,
    dys: Tokens,  # one head for each value head
    xs: Tokens,  # or None without l2norm
    dxs: Tokens,
    group: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    block = tile_io.find_block(T, H, BLOCK_D)
    h = block.h
    dx = tile_io.load_block(dys, block, h * group, D)
    for member in range(1, group):
        dx += tile_io.load_block(dys, block, h * group + member, D)
    if xs is not None:
        # Padding has no gradient, and must get none from a NaN in it.
        is_padding = tl.sum(tl.abs(dx), 1, keep_dims=True) == 0
        x = tl.where(is_padding, 0.0, tile_io.load_block(xs, block, h, D))
        r = inverse_norm(x, 1)
        dx = r * (dx - x * r * tl.sum(x * r * dx, 1, keep_dims=True))
    tile_io.store_block(dxs, block, D, dx)


def new_gradients(gradients: LinearGradients, group: int) -> QKV:
    """Where a chunked kernel writes dv, and `group` gradients for each head of q and k."""
    if group == 1:
        dq, dk = tile_io.as_output(gradients.q), tile_io.as_output(gradients.k)
    else:
        dq, dk = (tile_io.allocate(x, heads=group * x.shape[2]) for x in (gradients.q, gradients.k))
    return QKV(dq, dk, tile_io.as_output(gradients.v))


def backward(given: QKV | None, found: QKV, gradients: LinearGradients) -> None:
    """Fill in dq, dk and dv from those `found`, and go back through the norm of any `given`."""
    group = found.q.data.shape[2] // gradients.q.shape[2]
    for n, gradient in enumerate((gradients.q, gradients.k)):
        dx = found[n] if group == 1 else tile_io.as_output(gradient)
        if group > 1 or given is not None:
            xs = None if given is None else given[n]
            tile_io.launch_tokenwise(l2norm_gqa_bwd, dx, dys=found[n], xs=xs, dxs=dx, group=group)
        tile_io.copy_back(dx, gradient)
    tile_io.copy_back(found.v, gradients.v)
