"""qk_l2norm, and the sum over GQA groups.

    y = x / sqrt(Σ x² + eps)

No normalised q or k is ever stored. A kernel that loads whole rows finds their norms itself, and
a forward pass keeps those for the backward one, which loads blocks of columns.

With GQA (grouped value heads, or fla's GVA), value head h reads head h // group of q and k, which
are never repeated in memory. Where the kernels leave a gradient of q and k for each value head,
one more adds up each group's, and goes back through the norm.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import L2NORM_EPS, LinearGradients, LinearInputs
from safeops_kernels.common import tile_io
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import narrow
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
def normalized(x: tl.tensor) -> tl.tuple:
    """A tile of whole rows, and their inverse norms."""
    factors = inverse_norm_of(tl.sum(x.to(tl.float32) * x.to(tl.float32), 1))
    return scale_rows(x, factors), factors


@triton.jit
def norms_at(norms: tl.tensor, head: tl.tensor, T: tl.tensor, of_k: tl.tensor) -> tl.tensor:
    """In a [B · H, 2, T] tensor of q's and k's inverse norms."""
    return norms + (2 * head.to(tl.int64) + of_k) * T


@entry_point
@triton.jit(do_not_specialize=["T", "H"])
def l2norm_fwd(
    T: tl.tensor,
    H: tl.tensor,
    qs: Tokens,
    ks: Tokens,
    norms: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    block = tile_io.find_block(T, H, BLOCK_D)
    for of_k in tl.static_range(2):
        x = tile_io.load_block(ks if of_k else qs, block, block.h, D)
        at = norms_at(norms, block.b * H + block.h, T, of_k) + block.t
        tl.store(at, inverse_norm_of(tl.sum(x * x, 1)), block.live)


def kept_norms(inputs: LinearInputs) -> Tensor | None:
    """Where a forward pass without beta keeps them, if it does."""
    return None if inputs.kept is None or not inputs.qk_l2norm else inputs.kept.view(torch.float32)


def find_norms(tokens: QKV, norms: Tensor | None = None) -> Tensor:
    """In a pass of their own, for a forward pass that went token by token, or kept nothing."""
    if norms is None:
        norms = tokens.q.data.new_empty(2, *tokens.q.data.shape[:3], dtype=torch.float32)
    tile_io.launch_tokenwise(l2norm_fwd, tokens.q, qs=tokens.q, ks=tokens.k, norms=norms)
    return norms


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
