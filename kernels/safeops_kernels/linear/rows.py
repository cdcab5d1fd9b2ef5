"""What happens to each token on its own, before or after the sweeps."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import L2NORM_EPS, LinearGradients, LinearInputs
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.primitives import LAUNCH_OPTIONS, narrow, offsets
from safeops_kernels.linear import tokens
from safeops_kernels.linear.tokens import Tokens, head_of

_L2NORM_EPS = tl.constexpr(L2NORM_EPS)
_TILE = tl.constexpr(4096)


@triton.jit
def inverse_norm(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    return 1 / tl.sqrt(tl.sum(x * x, axis, keep_dims=True) + _L2NORM_EPS)


@triton.jit
def _place(T: tl.tensor, H: tl.tensor, BLOCK_D: tl.constexpr) -> tl.tuple:
    ROWS: tl.constexpr = _TILE // BLOCK_D
    block, blocks = tl.program_id(0) // H, tl.cdiv(T, ROWS)
    t = block % blocks * ROWS + tl.arange(0, ROWS)
    return block // blocks, t, tl.program_id(0) % H, tl.arange(0, BLOCK_D), t < T


@triton.jit
def _pointers(x: Tokens, place: tl.tuple, h: tl.tensor, D: tl.constexpr) -> tl.tuple:
    b, t, _, d, live = place
    start, stride, width = head_of(x, b, h, D)
    return start + offsets(t, stride, d, 1), live[:, None] & (d < width)[None, :]


@triton.jit
def _load(x: Tokens, place: tl.tuple, h: tl.tensor, D: tl.constexpr) -> tl.tensor:
    pointers, inside = _pointers(x, place, h, D)
    return tl.load(pointers, inside, 0.0).to(tl.float32)


@triton.jit
def _store(x: Tokens, place: tl.tuple, D: tl.constexpr, tile: tl.tensor) -> None:
    pointers, inside = _pointers(x, place, place[2], D)
    tl.store(pointers, narrow(tile, x.data.dtype.element_ty), inside)


def _launch(kernel: triton.JITFunction, like: Tokens, *arguments: object) -> None:
    batch, length, heads, width = like.data.shape
    block = next_power_of_2(width)
    kernel[(batch * cdiv(length, _TILE.value // block) * heads,)](
        length, heads, *arguments, D=width, BLOCK_D=block, **LAUNCH_OPTIONS
    )


@triton.jit(do_not_specialize=["T", "H"])
def _l2norm(
    T: tl.tensor, H: tl.tensor, xs: Tokens, ys: Tokens, D: tl.constexpr, BLOCK_D: tl.constexpr
) -> None:
    place = _place(T, H, BLOCK_D)
    x = _load(xs, place, place[2], D)
    _store(ys, place, D, x * inverse_norm(x, 1))


def l2norm(x: Tokens) -> Tokens:
    result = tokens.allocate(x.data)
    _launch(_l2norm, x, x, result)
    return result


@triton.jit(do_not_specialize=["T", "H", "group"])
def _gather_gradient(
    T: tl.tensor,
    H: tl.tensor,
    parts: Tokens,
    xs: Tokens,
    dxs: Tokens,
    group: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    place = _place(T, H, BLOCK_D)
    h = place[2]
    dx = _load(parts, place, h * group, D)
    for member in range(1, group):
        dx += _load(parts, place, h * group + member, D)
    if xs is not None:
        # Padding has no gradient, and must get none from a NaN in it.
        x = tl.where(tl.sum(tl.abs(dx), 1, keep_dims=True) == 0, 0.0, _load(xs, place, h, D))
        r = inverse_norm(x, 1)
        dx = r * (dx - x * r * tl.sum(x * r * dx, 1, keep_dims=True))
    _store(dxs, place, D, dx)


def deliver_gradients(
    problem: LinearInputs,
    given: tuple[Tokens, ...],
    parts: tuple[Tokens, Tokens],
    results: tuple[Tokens, ...],
    gradients: LinearGradients,
) -> None:
    """Sum dq and dk over each group of value heads, go back through l2norm, and hand all over.

    `given` starts with q and k. `parts` are their gradients for each value head, and `results` are
    from `tokens.writable`.
    """
    group = problem.v.shape[2] // problem.q.shape[2]
    if group > 1 or problem.qk_l2norm:
        for part, source, result in zip(parts, given, results, strict=False):
            normed = source if problem.qk_l2norm else None
            _launch(_gather_gradient, result, part, normed, result, group)
    for result, gradient in zip(results, gradients[:3], strict=True):
        tokens.deliver(result, gradient)


@triton.jit(do_not_specialize=["T", "H"])
def _undivide(
    T: tl.tensor,
    H: tl.tensor,
    dos: Tokens,
    os: Tokens,
    denominators: tl.tensor,
    d_numerators: Tokens,
    d_denominators: tl.tensor,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    place = _place(T, H, BLOCK_D)
    b, t, h, _, live = place
    scalars = (b.to(tl.int64) * H + h) * T + t
    denominator = tl.load(denominators + scalars, live, 1.0)
    d_numerator = _load(dos, place, h, D) / denominator[:, None]
    # The two gradients largely cancel, so the second must come from the first as it is stored.
    d_numerator = narrow(d_numerator, dos.data.dtype.element_ty).to(tl.float32)
    _store(d_numerators, place, D, d_numerator)
    tl.store(d_denominators + scalars, -tl.sum(d_numerator * _load(os, place, h, D), 1), live)


def undivide(d_out: Tokens, out: Tokens, denominator: Tensor) -> tuple[Tokens, Tensor]:
    """The gradients of the numerator and the denominator whose quotient was `out`."""
    results = tokens.allocate(d_out.data), torch.empty_like(denominator)
    _launch(_undivide, d_out, d_out, out, denominator, *results)
    return results
