"""Two ways to run the segment machine's steps [B, T] on torch's loop operators."""

from collections.abc import Callable

import torch
from torch import Tensor

from safeops.fsm import words
from safeops.fsm.machine import STATES
from safeops.loops import scan, while_loop

UNROLL = 8


def _step(fields: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
    fields = words.apply(steps, fields)
    return fields, fields


def _by_scan(steps: Tensor, fields: Tensor) -> Tensor:
    history: Tensor = scan(_step, fields, steps, dim=1, unroll=UNROLL)[1]
    return history


def _by_while_loop(steps: Tensor, fields: Tensor) -> Tensor:
    """Each round doubles how many tokens a step covers.

    A round for each token would copy all the results so far, as the operator can't write in place.
    """
    t = torch.arange(steps.shape[1], device=steps.device)

    def double(reach: Tensor, steps: Tensor) -> tuple[Tensor, Tensor]:
        both = words.compose(STATES, steps[:, (t - reach).clamp(min=0)], steps)
        return 2 * reach, torch.where(t >= reach, both, steps)

    _, steps = while_loop(lambda reach, _: reach <= t[-1], double, (t.new_ones(()), steps))
    return words.apply(steps, fields[:, None])


BACKENDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "scan": _by_scan,
    "while_loop": _by_while_loop,
}
