"""The short causal convolution in PyTorch. Its kernel is `safeops_kernels.cache.conv`.

    y_t = Σ_d weight[:, W − 1 − d] · x_{t − d}        d from 0 to W − 1

Each channel of x, which is `[batch, time, channels]`, has its own row of `weight`.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


def causal_conv(x: Tensor, weight: Tensor, *, positions: Tensor | None = None) -> Tensor:
    """With zeros before the first token. Given the tokens' positions, it restarts at each 0."""
    return convolve_padded(pad(x, (0, 0, weight.shape[1] - 1, 0)), weight, positions)


def convolve_padded(padded: Tensor, weight: Tensor, positions: Tensor | None = None) -> Tensor:
    """For an x that has the W − 1 inputs before its first token in front of it."""
    reach = weight.shape[1] - 1
    length = padded.shape[1] - reach
    taps = weight.to(torch.promote_types(weight.dtype, torch.float32)).T.contiguous()
    y = padded[:, reach:] * taps[reach]
    for back in range(1, reach + 1):
        earlier = padded[:, reach - back : reach - back + length]
        if positions is not None:
            earlier = earlier.where(positions[..., None] >= back, 0)
        y.addcmul_(earlier, taps[reach - back])
    return y.to(padded.dtype)
