"""Reads what moves a machine: tokens, their classes, masks and resets."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels.args import MarkerMachine, TableMachine, TokenBatch


class Source(NamedTuple):
    """A kernel argument. Whatever is None compiles to nothing."""

    table: Any = None  # [states, classes]
    state_stride: Any = None
    class_stride: Any = None
    classes: Any = None  # [vocabulary], contiguous
    vocabulary: Any = None
    tokens: Any = None  # [B, T], like mask and reset
    token_row_stride: Any = None
    token_stride: Any = None
    mask: Any = None
    mask_row_stride: Any = None
    mask_stride: Any = None
    reset: Any = None
    reset_row_stride: Any = None
    reset_stride: Any = None


def make_source(machine: TableMachine | MarkerMachine, rows: TokenBatch) -> Source:
    fields: list[Any] = [None] * 5
    if isinstance(machine, TableMachine):
        table, classes, _ = machine
        fields = [table, *table.stride(), classes.contiguous(), len(classes)]
    for x in (rows.tokens, rows.mask, rows.reset):
        fields += [None] * 3 if x is None else [x, *x.stride()]
    return Source(*fields)


@triton.jit
def tokens_at(source: Source, b: tl.tensor, t: tl.tensor, inside: tl.tensor) -> tl.tensor:
    at = source.tokens + b * source.token_row_stride + t * source.token_stride
    return tl.load(at, inside, 0).to(tl.int64)


@triton.jit
def classes_of(source: Source, tokens: tl.tensor) -> tl.tensor:
    return tl.load(source.classes + tokens, (tokens >= 0) & (tokens < source.vocabulary), 0)


@triton.jit
def moves_at(source: Source, b: tl.tensor, t: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if source.mask is not None:
        inside = tl.load(
            source.mask + b * source.mask_row_stride + t * source.mask_stride, inside, 0
        )
    return inside != 0


@triton.jit
def resets_at(source: Source, b: tl.tensor, t: tl.tensor, inside: tl.tensor) -> tl.tensor:
    at = source.reset + b * source.reset_row_stride + t * source.reset_stride
    return tl.load(at, inside, 0) != 0


@triton.jit
def first_state(
    state_ptr: tl.tensor, at: tl.tensor, start: tl.tensor, states: tl.tensor
) -> tl.tuple:
    """A row's initial state, made safe to look up, and whether it was a state."""
    state = start + tl.zeros_like(at) if state_ptr is None else tl.load(state_ptr + at).to(tl.int64)
    known = (state >= 0) & (state < states)
    return tl.where(known, state, 0).to(tl.int32), known
