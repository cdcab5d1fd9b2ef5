"""The registered op: the whole scan is one node of the graph, whatever the length."""

import torch
from torch import Tensor

from safeops._backend import use_triton
from safeops.fsm import machine, scans
from safeops_kernels.limits import marker_obstacle


def _new_segments(tokens: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    states, counts, inside, ends = (
        tokens.new_empty(tokens.shape, dtype=dtype)
        for dtype in (torch.int32, torch.int32, torch.bool, torch.bool)
    )
    return states, counts, inside, ends


@torch.library.custom_op("safeops::segment_fsm", mutates_args=())
def segment(
    tokens: Tensor,
    start_ids: list[int],
    end_ids: list[int],
    newline_ids: list[int],
    state: Tensor | None,
    count: Tensor | None,
    include_prefix: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    ids = start_ids, end_ids, newline_ids
    on_triton = use_triton(backend, tokens.device, marker_obstacle(sum(map(len, ids))))
    if state is not None and state.is_cpu:
        machine.check_states(state)
    if tokens.numel() == 0:
        return _new_segments(tokens)
    if on_triton:
        from safeops_kernels import fsm

        inside = machine.first_inside(include_prefix)
        return fsm.segment(tokens, ids, state, count, machine.STEPS, inside)
    return machine.segment(scans.blocked, tokens, ids, state, count, include_prefix)


@segment.register_fake
def _(
    tokens: Tensor,
    start_ids: list[int],
    end_ids: list[int],
    newline_ids: list[int],
    state: Tensor | None,
    count: Tensor | None,
    include_prefix: bool,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _new_segments(tokens)
