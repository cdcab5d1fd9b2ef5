"""Runs an algorithm that knows nothing of padding, by making padding leave the state alone."""

from collections.abc import Callable

import torch
from torch import Tensor

from safeops_kernels.linear.problem import DROPPED, KEPT, Outputs, Problem


def as_marked(result: Tensor, marks: Tensor) -> Tensor:
    """In place: zeros for padding, and NaN for tokens with a bad index."""
    marks = marks.view(*marks.shape, *[1] * (result.ndim - 2))
    return result.masked_fill_(marks != KEPT, 0).masked_fill_(marks == DROPPED, torch.nan)


def run_padded(
    forward: Callable[[Problem, Outputs], None], problem: Problem, outputs: Outputs, marks: Tensor
) -> None:
    """A query affects its own output alone, so q needs no copy."""
    kept = marks == KEPT
    k, v = (x.where(kept[..., None, None], 0) for x in (problem.k, problem.v))
    log_decay, beta = (
        None if x is None else x.where(kept[..., None], 0)
        for x in (problem.log_decay, problem.beta)
    )
    forward(problem._replace(k=k, v=v, log_decay=log_decay, beta=beta), outputs)
    as_marked(outputs.out, marks)
