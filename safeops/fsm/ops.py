"""The registered op: a whole scan is one node of the graph, whatever the length."""

import torch
from torch import Tensor

from safeops._backend import use_triton
from safeops._compat import define_mutating_op
from safeops.fsm import blocked
from safeops.fsm import machine as segment_machine
from safeops.fsm.states import check_states
from safeops_kernels.args import MarkerMachine, TableMachine, TokenBatch
from safeops_kernels.limits import marker_obstacle

OUTPUT_DTYPES = (torch.int32, torch.int32, torch.bool, torch.bool)


def _new_outputs(tokens: Tensor, transitions: Tensor | None, *_: object) -> list[Tensor]:
    dtypes = OUTPUT_DTYPES if transitions is None else OUTPUT_DTYPES[:1]
    return [tokens.new_empty(tokens.shape, dtype=dtype) for dtype in dtypes]


def _token_fsm(
    tokens: Tensor,
    transitions: Tensor | None,
    token_classes: Tensor | None,
    start: int,
    state: Tensor | None,
    mask: Tensor | None,
    reset: Tensor | None,
    start_ids: list[int],
    end_ids: list[int],
    newline_ids: list[int],
    count: Tensor | None,
    include_prefix: bool,
    backend: str,
) -> list[Tensor]:
    """With tables, their machine's states. Without, the fields of `Segments` for the ids."""
    ids = start_ids, end_ids, newline_ids
    machine: TableMachine | MarkerMachine
    if transitions is None or token_classes is None:
        machine = segment_machine.describe(ids, include_prefix)
    else:
        machine = TableMachine(transitions, token_classes, start)
    on_triton = use_triton(backend, tokens.device, marker_obstacle(sum(map(len, ids))))
    check_states(machine, state)
    rows = TokenBatch(tokens, state, mask, reset, count)
    if tokens.numel() > 0 and not on_triton:
        return blocked.run(machine, rows)
    outputs = _new_outputs(tokens, transitions)
    if tokens.numel() > 0:
        from safeops_kernels.fsm import launch

        launch.run(machine, rows, outputs)
    return outputs


token_fsm = define_mutating_op("token_fsm", _token_fsm, _new_outputs, [])
