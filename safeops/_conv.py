"""The short causal convolution in PyTorch. Its kernel is `safeops_kernels.cache.conv`.

y_t = Σ_d weight[:, W − 1 − d] · x_{t − d}        d from 0 to W − 1
"""

import torch
from torch import Tensor
from torch.nn.functional import pad


def causal_conv(
    x: Tensor, weight: Tensor, *, history: Tensor | None = None, positions: Tensor | None = None
) -> Tensor:
    """Convolve each channel of x, `[batch, time, channels]`, with its row of `weight`.

    Args:
        history: `[batch, W − 1, channels]`, the inputs before x. It defaults to zeros.
        positions: Each token's position in its sequence. The convolution restarts at each 0.
    """
    length, reach = x.shape[1], weight.shape[1] - 1
    padded = pad(x, (0, 0, reach, 0)) if history is None else torch.cat([history, x], 1)
    taps = weight.to(torch.promote_types(weight.dtype, torch.float32)).T
    y = x * taps[reach]
    for back in range(1, reach + 1):
        earlier = padded[:, reach - back : reach - back + length]
        if positions is not None:
            earlier = earlier.where(positions[..., None] >= back, 0)
        y = torch.addcmul(y, earlier, taps[reach - back])
    return y.to(x.dtype)
