"""Lets an algorithm that knows nothing of a StateCache's rows and padding serve one."""

import torch
from torch import Tensor

from safeops_kernels.args import REFUSED, VALID, LinearInputs


def gather_states(states: Tensor, sources: Tensor) -> Tensor:
    """A copy of each sequence's row, or zeros where its source is −1."""
    return states[sources].masked_fill_((sources < 0)[:, None, None, None], 0)


def zero_padding(inputs: LinearInputs, status: Tensor) -> LinearInputs:
    """Inputs in which only valid tokens change the state. A query can't, so q needs no copy."""
    valid = status == VALID
    return inputs._replace(
        k=inputs.k.where(valid[..., None, None], 0),
        v=inputs.v.where(valid[..., None, None], 0),
        log_decay=None if inputs.log_decay is None else inputs.log_decay.where(valid[..., None], 0),
        beta=None if inputs.beta is None else inputs.beta.where(valid[..., None], 0),
    )


def mask_by_status_(result: Tensor, status: Tensor) -> Tensor:
    """In place: zeros for padding, and NaN for a token whose cache index was refused."""
    status = status.view(*status.shape, *[1] * (result.ndim - 2))
    return result.masked_fill_(status != VALID, 0).masked_fill_(status == REFUSED, torch.nan)
