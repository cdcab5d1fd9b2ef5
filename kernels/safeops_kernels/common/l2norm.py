"""What happens to q and k around the chunked kernels: l2norm, and the sum over GQA groups.

    y = x / sqrt(Σ x² + eps)

With GQA (grouped value heads, or fla's GVA), value head h reads head h // group of q and k, which
are never repeated in memory. The kernels find a gradient of q and k for each value head. One kernel
then adds up each group's, and goes back through the norm.
"""

import triton
import triton.language as tl

from safeops_kernels.args import L2NORM_EPS, LinearGradients, LinearInputs
from safeops_kernels.common import tile_io
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.tile_io import QKV, Tokens

_L2NORM_EPS = tl.constexpr(L2NORM_EPS)


@triton.jit
def inverse_norm(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return 1 / tl.sqrt(tl.sum(x * x, axis, keep_dims=True) + _L2NORM_EPS)


@entry_point
@triton.jit(do_not_specialize=["T", "H"])
def l2norm_fwd(
    T: tl.tensor, H: tl.tensor, xs: Tokens, ys: Tokens, D: tl.constexpr, BLOCK_D: tl.constexpr
) -> None:
    block = tile_io.find_block(T, H, BLOCK_D)
    x = tile_io.load_block(xs, block, block.h, D)
    tile_io.store_block(ys, block, D, x * inverse_norm(x, 1))


def forward(inputs: LinearInputs, given: QKV) -> QKV:
    """The tokens that the chunked kernels read."""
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


def new_gradients(inputs: LinearInputs, gradients: LinearGradients) -> QKV:
    """Where the chunked kernels write the gradients of what `forward` gave them."""
    if inputs.group == 1:
        dq, dk = tile_io.as_output(gradients.q), tile_io.as_output(gradients.k)
    else:
        dq, dk = (tile_io.allocate(x, heads=inputs.v.shape[2]) for x in (gradients.q, gradients.k))
    return QKV(dq, dk, tile_io.as_output(gradients.v))


def backward(inputs: LinearInputs, given: QKV, found: QKV, gradients: LinearGradients) -> None:
    """Fill in the gradients of q, k and v, from those `found` in `new_gradients`."""
    for x, dy, gradient in (given.q, found.q, gradients.q), (given.k, found.k, gradients.k):
        dx = dy if inputs.group == 1 else tile_io.as_output(gradient)
        if inputs.group > 1 or inputs.qk_l2norm:
            xs = x if inputs.qk_l2norm else None
            tile_io.launch_tokenwise(l2norm_gqa_bwd, dx, dys=dy, xs=xs, dxs=dx, group=inputs.group)
        tile_io.copy_back(dx, gradient)
    tile_io.copy_back(found.v, gradients.v)
