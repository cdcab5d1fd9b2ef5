"""The Triton back end of the state machines, which chooses kernels, tiles and grids.

A machine with few states takes `packed_scan.py`, and any other takes `chunk_scan.py`. For one with
very many, each row is a single chunk.
"""

import torch
from torch import Tensor

from safeops_kernels.args import (
    MOST_PACKED_STATES,
    MOST_SCANNED_STATES,
    MarkerMachine,
    TableMachine,
    TokenBatch,
)
from safeops_kernels.common import hardware
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.launch import launcher
from safeops_kernels.fsm.chunk_scan import fsm_chunk_compose, fsm_chunk_walk
from safeops_kernels.fsm.packed_scan import Outputs, fsm_packed_scan
from safeops_kernels.fsm.token_io import Inputs
from safeops_kernels.limits import MAX_TOKENS

# The packed scan takes the first of these (tokens a block, warps) that holds a row, or the last.
PACKED_TILES = ((256, 1), (4096, 8), (2048, 4))
MAX_SPLITS = 256
PROGRAMS_PER_MULTIPROCESSOR = 2

# The chunked scan's programs are one warp each.
CHUNK = 16
UNROLL = 8  # tokens whose loads are in flight together, and whose states fill a memory sector
COMPOSE_TILE = 256  # chunks × states
WALK_TILE = 32  # chunks


def run_table_machine(machine: TableMachine, batch: TokenBatch) -> Tensor:
    states = batch.tokens.new_empty(batch.tokens.shape, dtype=torch.int32)
    if machine.states <= MOST_PACKED_STATES:
        _packed_scan(machine, batch, Outputs(states))
    else:
        _chunk_scan(machine, batch, states)
    return states


def run_marker_machine(machine: MarkerMachine, batch: TokenBatch) -> list[Tensor]:
    dtypes = Outputs(states=torch.int32, counts=torch.int32, inside=torch.bool, ends=torch.bool)
    out = Outputs._make(batch.tokens.new_empty(batch.tokens.shape, dtype=x) for x in dtypes)
    _packed_scan(machine, batch, out)
    return list(out)


def _stride(x: Tensor | None, dim: int) -> int | None:
    return None if x is None else x.stride(dim)


def _inputs(machine: TableMachine | MarkerMachine, batch: TokenBatch) -> Inputs:
    inputs = Inputs(
        tokens=batch.tokens,
        token_row_stride=batch.tokens.stride(0),
        token_stride=batch.tokens.stride(1),
        mask=batch.mask,
        mask_row_stride=_stride(batch.mask, 0),
        mask_stride=_stride(batch.mask, 1),
        reset=batch.reset,
        reset_row_stride=_stride(batch.reset, 0),
        reset_stride=_stride(batch.reset, 1),
    )
    if isinstance(machine, MarkerMachine):
        return inputs
    return inputs._replace(
        table=machine.transitions,
        state_stride=machine.transitions.stride(0),
        class_stride=machine.transitions.stride(1),
        classes=machine.token_classes.contiguous(),
        vocabulary=machine.token_classes.shape[0],
    )


def _marker_constants(machine: MarkerMachine) -> dict[str, object]:
    start_ids, end_ids, newline_ids = machine.ids
    return {
        "START_IDS": start_ids,
        "END_IDS": end_ids,
        "NEWLINE_IDS": newline_ids,
        "TRANSITIONS": machine.steps,
        "FIRST_INSIDE": machine.first_inside,
    }


@launcher
def _packed_scan(machine: TableMachine | MarkerMachine, batch: TokenBatch, out: Outputs) -> None:
    rows, length = batch.tokens.shape
    block, warps = next(((n, w) for n, w in PACKED_TILES if length <= n), PACKED_TILES[-1])
    # When rows are too few to fill the GPU, each is split between several programs.
    programs = PROGRAMS_PER_MULTIPROCESSOR * hardware.describe(batch.tokens.device).multiprocessors
    split_length = block * cdiv(length, block * max(min(programs // rows, MAX_SPLITS), 1))
    splits = cdiv(length, split_length)
    aggregates = batch.tokens.new_empty(rows, splits, 2, dtype=torch.int32) if splits > 1 else None
    markers = _marker_constants(machine) if isinstance(machine, MarkerMachine) else {}
    inputs = _inputs(machine, batch)
    for outputs in [out] if aggregates is None else [Outputs(), out]:
        fsm_packed_scan[(rows * splits,)](
            inputs,
            state_ptr=batch.state,
            count_ptr=batch.starts,
            aggregates_ptr=aggregates,
            out=outputs,
            start=machine.start,
            state_stride=_stride(batch.state, 0) or 0,
            count_stride=_stride(batch.starts, 0) or 0,
            splits=splits,
            split_length=split_length,
            T=length,
            S=machine.states,
            BLOCK=block,
            THREADS=32 * warps,
            MAX_SPLITS=MAX_SPLITS,
            **markers,
            num_warps=warps,
        )


@launcher
def _chunk_scan(machine: TableMachine, batch: TokenBatch, out: Tensor) -> None:
    _scan_level(machine, _inputs(machine, batch), batch.state, out)


def _scan_level(machine: TableMachine, inputs: Inputs, state: Tensor | None, out: Tensor) -> None:
    """Each level of the recursion has one token for every chunk of the level before."""
    rows, length = out.shape
    chunk = CHUNK if machine.states <= MOST_SCANNED_STATES else MAX_TOKENS
    chunks = cdiv(length, chunk)
    sizes = {"start": machine.start, "S": machine.states, "B": rows, "T": length}
    options = {"CHUNK": chunk, "UNROLL": UNROLL, "num_warps": 1}
    chunk_states = None
    if chunks > 1:
        width = next_power_of_2(machine.states)
        composed = out.new_empty(rows * chunks, width, dtype=torch.uint8)
        lanes = COMPOSE_TILE // width
        fsm_chunk_compose[(cdiv(rows * chunks, lanes),)](
            inputs, composed_ptr=composed, **sizes, WIDTH=width, LANES=lanes, **options
        )
        chunk_states = out.new_empty(rows, chunks)
        shorter = Inputs(table=composed, state_stride=1, class_stride=width)
        _scan_level(machine, shorter, state, chunk_states)
    fsm_chunk_walk[(cdiv(rows * chunks, WALK_TILE),)](
        inputs,
        state_ptr=state,
        chunk_states_ptr=chunk_states,
        states_ptr=out,
        state_stride=_stride(state, 0) or 0,
        **sizes,
        LANES=WALK_TILE,
        **options,
    )
