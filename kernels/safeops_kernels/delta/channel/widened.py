"""Turns a call in float16, or with normalize, into a plain one in float32.

A decayed q or k would soon fall below float16's range. To normalize, v gets a column of ones, whose
output is the denominator. The two then have gradients that largely cancel, which takes float32 too.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from safeops_kernels.args import LinearForward, LinearGradients, LinearInputs, LinearOutputs
from safeops_kernels.common import varlen


def is_needed(inputs: LinearInputs) -> bool:
    return inputs.normalize or inputs.v.dtype == torch.float16


def _widen(inputs: LinearInputs) -> LinearInputs:
    q, k, v = inputs.q.float(), inputs.k.float(), inputs.v.float()
    v = pad(v, (0, 1), value=1) if inputs.normalize else v
    return inputs._replace(q=q, k=k, v=v, normalize=False, owns_v=False)


def _new_like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def forward(plain: LinearForward, inputs: LinearInputs, outputs: LinearOutputs) -> None:
    wide = _widen(inputs)
    plain(wide, LinearOutputs(out := _new_like(wide.v), outputs.final_state, None))
    if outputs.denominator is None:
        outputs.out.copy_(out)
        return
    outputs.denominator.copy_((denominator := out[..., -1] + inputs.eps).mT)
    outputs.out.copy_(out[..., :-1].div_(denominator[..., None]))
    varlen.fill_outputs(varlen.plan_segments(inputs, out.shape[1]), inputs, outputs)


def prepare_backward(
    plain: LinearForward, inputs: LinearInputs, d_out: Tensor, gradients: LinearGradients
) -> tuple[LinearInputs, Tensor, LinearGradients]:
    """The plain call, its output's gradient, and where its own gradients go."""
    wide, d_out = _widen(inputs), d_out.float()
    if inputs.normalize:  # A 16-bit output is too coarse to use here.
        plain(wide, LinearOutputs(out := _new_like(wide.v), None, None))
        denominator = out[..., -1:] + inputs.eps
        d_out = d_out / denominator
        d_out = torch.cat([d_out, -(d_out * out[..., :-1]).sum(3, True) / denominator], 3)
    q, k, v = map(_new_like, wide[:3])
    return wide, d_out, gradients._replace(q=q, k=k, v=v)


def narrow_gradients(found: LinearGradients, gradients: LinearGradients) -> None:
    for wide, gradient in (found.q, gradients.q), (found.k, gradients.k), (found.v, gradients.v):
        gradient.copy_(wide[..., : gradient.shape[3]])
