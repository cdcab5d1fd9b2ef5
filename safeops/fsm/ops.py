"""The op behind `TokenFSM` and `segment_fsm`. A whole scan is one graph node, at any length.

It runs a table machine, whose transition table is a tensor, or the marker machine of `segment_fsm`,
whose table is the constant below and whose token classes are lists of ids.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from safeops._backend import use_triton
from safeops._ops import define_op
from safeops.fsm import torch_scan
from safeops_kernels.args import (
    MOST_SCANNED_STATES,
    MarkerMachine,
    TableMachine,
    TokenBatch,
    pack_step,
)
from safeops_kernels.limits import marker_obstacle, walk_obstacle

OUTSIDE, HEADER, HEADER_NEWLINE, BODY, CLOSED = range(5)
# Each state has a row. The columns are for start, end, newline and other tokens.
SEGMENT_TABLE = (
    (HEADER, OUTSIDE, OUTSIDE, OUTSIDE),
    (HEADER, HEADER, HEADER_NEWLINE, HEADER),
    (BODY, BODY, BODY, BODY),
    (BODY, CLOSED, BODY, BODY),
    (CLOSED, CLOSED, OUTSIDE, CLOSED),
)
_PACKED_COLUMNS = tuple(map(pack_step, zip(*SEGMENT_TABLE, strict=True)))


class FSMBackend(Protocol):
    """A back end gets at least one token, and returns contiguous tensors shaped like the tokens."""

    def run_table_machine(self, machine: TableMachine, batch: TokenBatch) -> Tensor:
        """Return the int32 state after each token."""

    def run_marker_machine(self, machine: MarkerMachine, batch: TokenBatch) -> list[Tensor]:
        """Return the fields of `Segments`."""


class Tables(NamedTuple):
    """The fields of a `TableMachine`, which the marker machine leaves at their defaults."""

    transitions: Tensor | None = None
    token_classes: Tensor | None = None
    start: int = 0


class Markers(NamedTuple):
    start_ids: list[int]
    end_ids: list[int]
    newline_ids: list[int]
    include_prefix: bool


NO_MARKERS = Markers([], [], [], include_prefix=False)


def marker_machine(markers: Markers) -> MarkerMachine:
    return MarkerMachine(
        ids=(tuple(markers.start_ids), tuple(markers.end_ids), tuple(markers.newline_ids)),
        steps=_PACKED_COLUMNS,
        states=len(SEGMENT_TABLE),
        first_inside=HEADER if markers.include_prefix else BODY,
    )


def check_states(machine: TableMachine | MarkerMachine, state: Tensor | None) -> None:
    """Validate the initial states, if their values can be read without a sync."""
    if state is None or not state.is_cpu or torch.compiler.is_compiling():
        return
    if (wrong := state[(state < 0) | (state >= machine.states)]).numel() > 0:
        raise ValueError(
            f"The states must be from 0 to {machine.states - 1}, got "
            f"{wrong.unique()[:8].tolist()}. Pass what this machine returned for the tokens before."
        )


def _select_backend(
    backend: str, tokens: Tensor, machine: TableMachine | MarkerMachine
) -> FSMBackend:
    if isinstance(machine, MarkerMachine):
        obstacle = marker_obstacle(sum(map(len, machine.ids)))
    else:
        obstacle = walk_obstacle(tokens.shape[1]) if machine.states > MOST_SCANNED_STATES else None
    if not use_triton(backend, tokens.device, obstacle):
        return torch_scan
    from safeops_kernels.fsm import launch

    return launch


@define_op(
    "allowed_tokens(Tensor states, Tensor transitions, Tensor token_classes, SymInt dead) "
    "-> Tensor",
    fake=lambda states, transitions, token_classes, dead: states.new_empty(
        (*states.shape, token_classes.shape[0]), dtype=torch.bool
    ),
)
def allowed_tokens(states: Tensor, transitions: Tensor, token_classes: Tensor, dead: int) -> Tensor:
    """It is plain PyTorch on every device. On CUDA, a state that is out of range allows nothing."""
    machine = TableMachine(transitions, token_classes, 0)
    check_states(machine, states)
    flat = states.reshape(-1)
    known = flat.clamp(0, machine.states - 1)
    of_classes = (transitions[known].int() != dead) & (known == flat)[:, None]
    return of_classes.index_select(1, token_classes).view(*states.shape, len(token_classes))


def _new_outputs(batch: TokenBatch, tables: Tables, *_: object) -> list[Tensor]:
    segments = [torch.int32, torch.int32, torch.bool, torch.bool]
    dtypes = segments if tables.transitions is None else [torch.int32]
    return [batch.tokens.new_empty(batch.tokens.shape, dtype=dtype) for dtype in dtypes]


@define_op(
    "token_fsm(Tensor tokens, Tensor? transitions, Tensor? token_classes, SymInt start, "
    "Tensor? state, Tensor? mask, Tensor? reset, SymInt[] start_ids, SymInt[] end_ids, "
    "SymInt[] newline_ids, Tensor? count, bool include_prefix, str backend) -> Tensor[]",
    fake=_new_outputs,
)
def token_fsm(
    batch: TokenBatch, tables: Tables, markers: Markers, count: Tensor | None, backend: str
) -> list[Tensor]:
    """With tables, return a list of just the states. Without, return the fields of `Segments`.

    The schema's name for `batch.starts` is `count`, so it is passed apart.
    """
    machine: TableMachine | MarkerMachine
    if tables.transitions is None or tables.token_classes is None:
        machine = marker_machine(markers)
    else:
        machine = TableMachine(tables.transitions, tables.token_classes, tables.start)
    selected = _select_backend(backend, batch.tokens, machine)
    check_states(machine, batch.state)
    if batch.tokens.numel() == 0:
        return _new_outputs(batch, tables)
    if isinstance(machine, TableMachine):
        return [selected.run_table_machine(machine, batch)]
    return selected.run_marker_machine(machine, batch._replace(starts=count))
