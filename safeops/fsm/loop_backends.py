"""The "scan" and "while_loop" back ends of `segment_fsm`, which run in the graph and not in an op.

Each is a `torch_scan.PackedScan`.
"""

import torch
from torch import Tensor

from safeops.fsm.torch_scan import PackedScan, apply, compose
from safeops.loops import scan, while_loop

UNROLL = 8


def _step(shifts: Tensor, transitions: Tensor) -> tuple[Tensor, Tensor]:
    shifts = apply(transitions, shifts)
    return shifts, shifts


def _sequential_scan(num_states: int, transitions: Tensor, initial: Tensor) -> Tensor:
    history: Tensor = scan(_step, initial, transitions, dim=1, unroll=UNROLL)[1]
    return history


def _doubling_scan(num_states: int, transitions: Tensor, initial: Tensor) -> Tensor:
    """The Hillis-Steele scan, in which each round doubles the tokens that a transition covers.

    A round for each token would copy all the results so far, as the operator can't write in place.
    """
    t = torch.arange(transitions.shape[1], device=transitions.device)

    def double(reach: Tensor, prefixes: Tensor) -> tuple[Tensor, Tensor]:
        both = compose(num_states, [prefixes[:, (t - reach).clamp(min=0)], prefixes])
        return 2 * reach, torch.where(t >= reach, both, prefixes)

    _, prefixes = while_loop(lambda reach, _: reach <= t[-1], double, (t.new_ones(()), transitions))
    return apply(prefixes, initial[:, None])


LOOP_BACKENDS: dict[str, PackedScan] = {"scan": _sequential_scan, "while_loop": _doubling_scan}
