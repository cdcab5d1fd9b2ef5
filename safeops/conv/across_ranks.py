"""The convolution of one rank's slice of time, whose first tokens see the slices before it."""

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from safeops._backend import Backend
from safeops._slices import Slice, gather
from safeops.conv.api import convolve
from safeops_kernels.args import ConvInputs


def convolve_across_ranks(inputs: ConvInputs, backend: Backend, group: ProcessGroup) -> Tensor:
    """`inputs.cu_seqlens` runs over all ranks' tokens."""
    x, reach = inputs.x, inputs.weight.shape[1] - 1
    place, halo = Slice.among(group, x.shape[1], x.device), x[:, :0]
    if reach:
        # Every rank's last tokens are gathered, because a slice may be shorter than the reach.
        tails = gather(pad(x[:, -reach:], (0, 0, reach, 0))[:, -reach:], group)
        tokens = place.start + torch.arange(-reach, 0, device=x.device)
        owners = (place.ends <= tokens[:, None]).sum(1).clamp(max=group.size() - 1)
        slots = (tokens - place.ends[owners] + reach).clamp(0, reach - 1)
        halo = tails[owners, :, slots].transpose(0, 1).where(tokens[:, None] >= 0, 0)
    if inputs.cu_seqlens is not None:
        inputs = inputs._replace(cu_seqlens=place.own_offsets(inputs.cu_seqlens, reach))
    return convolve(inputs._replace(x=torch.cat([halo, x], 1)), backend)[:, reach:]
