"""The short causal convolution in PyTorch, as a sum of shifted copies of x.

z_t = bias + Σ_d weight[:, W − 1 − d] · x_{t − d}          y_t = z_t, or silu(z_t)
"""

import torch
from torch import Tensor
from torch.nn.functional import silu

from safeops._varlen import are_bad_offsets, positions_in
from safeops_kernels.args import ConvGradients, ConvInputs, state_dtype


def convolve_padded(padded: Tensor, weight: Tensor) -> Tensor:
    """For a StateCache, whose x has the W − 1 inputs before its first token in front of it."""
    reach = weight.shape[1] - 1
    length = padded.shape[1] - reach
    taps = weight.to(torch.promote_types(weight.dtype, torch.float32)).T.contiguous()
    y = padded[:, reach:] * taps[reach]
    for back in range(1, reach + 1):
        y.addcmul_(padded[:, reach - back : reach - back + length], taps[reach - back])
    return y.to(padded.dtype)


class _Windows:
    """What each token sees."""

    def __init__(self, inputs: ConvInputs) -> None:
        x, cu_seqlens, positions = inputs.x, inputs.cu_seqlens, inputs.positions
        self.x, self.bias, self.filler = x.to(state_dtype(x)), inputs.bias, None
        self.taps = inputs.weight.to(self.x.dtype).T.flip(0).contiguous()  # the token's own first
        self.reach = range(min(len(self.taps), x.shape[1]))
        if cu_seqlens is not None:
            bad = are_bad_offsets(cu_seqlens, x.shape[1])
            covered = (torch.arange(x.shape[1], device=x.device) < cu_seqlens[-1]) & ~bad
            positions = positions_in(x, cu_seqlens).where(covered, -1)[None]
            self.filler = self.x.new_zeros(()).masked_fill(bad, torch.nan)
        self.positions = None if positions is None else positions[..., None]

    def within(self, x: Tensor, back: int) -> Tensor:
        """x has a row for each token from `back` on. Zeros where its sequence starts later."""
        return x if self.positions is None else x.where(self.positions[:, back:] >= back, 0)

    def earlier(self, back: int) -> Tensor:
        return self.within(self.x[:, : self.x.shape[1] - back], back)

    def convolve(self) -> Tensor:
        z = self.earlier(0) * self.taps[0]
        for back in self.reach[1:]:
            z[:, back:].addcmul_(self.earlier(back), self.taps[back])
        return z if self.bias is None else z.add_(self.bias)

    def fill(self, x: Tensor) -> Tensor:
        """Zeros past the last offset, and NaN if any offset is bad."""
        if self.filler is None or self.positions is None:
            return x
        return x.where(self.positions >= 0, self.filler)


def forward(inputs: ConvInputs, y: Tensor) -> None:
    windows = _Windows(inputs)
    z = windows.convolve()
    y.copy_(windows.fill(silu(z, inplace=True) if inputs.silu else z))


def backward(inputs: ConvInputs, d_y: Tensor, gradients: ConvGradients) -> None:
    windows = _Windows(inputs)
    d_z = d_y.to(windows.x.dtype)
    if inputs.silu:
        d_z = torch.ops.aten.silu_backward(d_z, windows.convolve())
    d_z, d_taps = windows.fill(d_z), torch.zeros_like(windows.taps)
    d_x = d_z * windows.taps[0]
    for back in windows.reach:
        d_taps[back] = (d_z[:, back:] * windows.earlier(back)).sum((0, 1))
        if back:
            d_x[:, :-back].addcmul_(windows.within(d_z[:, back:], back), windows.taps[back])
    gradients.x.copy_(d_x)
    gradients.weight.copy_(d_taps.flip(0).T)
    if gradients.bias is not None:
        gradients.bias.copy_(d_z.sum((0, 1)))
