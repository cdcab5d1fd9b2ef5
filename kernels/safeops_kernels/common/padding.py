"""Lets an algorithm that knows nothing of a StateCache's rows and padding serve one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from safeops_kernels.args import REFUSED, VALID, LinearInputs, LinearOutputs


def gather_states(states: Tensor, sources: Tensor) -> Tensor:
    """A copy of each sequence's row, or zeros where its source is −1."""
    return states[sources].masked_fill_((sources < 0)[:, None, None, None], 0)


def _like_tokens(status: Tensor, x: Tensor) -> Tensor:
    """A [B, T] tensor, with as many axes as x."""
    return status.view(*status.shape, *[1] * (x.ndim - 2))


def zero_padding(inputs: LinearInputs, status: Tensor) -> LinearInputs:
    """Inputs in which only valid tokens change the state. A query can't, so q needs no copy."""
    valid = status == VALID
    writing = {"k": inputs.k, "v": inputs.v, "log_decay": inputs.log_decay, "beta": inputs.beta}
    zeroed: dict[str, Any] = {
        name: x.where(_like_tokens(valid, x), 0) for name, x in writing.items() if x is not None
    }
    return inputs._replace(**zeroed)


def mask_by_status_(result: Tensor, status: Tensor) -> Tensor:
    """In place: zeros for padding, and NaN for a token whose cache index was refused."""
    status = _like_tokens(status, result)
    return result.masked_fill_(status != VALID, 0).masked_fill_(status == REFUSED, torch.nan)


def honouring_status(
    forward: Callable[[LinearInputs, LinearOutputs], None],
    inputs: LinearInputs,
    outputs: LinearOutputs,
) -> None:
    """Run a forward pass whose kernels don't read `state_rows.status` themselves."""
    if inputs.state_rows is None:
        forward(inputs, outputs)
    else:
        forward(zero_padding(inputs, inputs.state_rows.status), outputs)
        mask_by_status_(outputs.out, inputs.state_rows.status)
