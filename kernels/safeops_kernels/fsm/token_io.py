"""Loads what every kernel here reads: tokens, their classes, masks, resets and initial states."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Inputs(NamedTuple):
    """Pointers and strides, as one kernel argument. The code for a field that is None is left out.

    Triton compiles apart for an int in a tuple that is 1 or a multiple of 16.
    """

    table: Any = None  # [states, classes], the transition table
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


@triton.jit
def load_tokens(inputs: Inputs, b: tl.tensor, t: tl.tensor, in_row: tl.tensor) -> tl.tensor:
    at = inputs.tokens + b * inputs.token_row_stride + t * inputs.token_stride
    return tl.load(at, in_row, 0).to(tl.int64)


@triton.jit
def load_classes(inputs: Inputs, tokens: tl.tensor) -> tl.tensor:
    """An id outside the vocabulary has class 0."""
    return tl.load(inputs.classes + tokens, (tokens >= 0) & (tokens < inputs.vocabulary), 0)


@triton.jit
def load_mask(inputs: Inputs, b: tl.tensor, t: tl.tensor, in_row: tl.tensor) -> tl.tensor:
    """Find the tokens that move the state. Without a mask, all those in the row do."""
    moves = in_row
    if inputs.mask is not None:
        at = inputs.mask + b * inputs.mask_row_stride + t * inputs.mask_stride
        moves = tl.load(at, in_row, 0)
    return moves != 0


@triton.jit
def load_reset(inputs: Inputs, b: tl.tensor, t: tl.tensor, in_row: tl.tensor) -> tl.tensor:
    at = inputs.reset + b * inputs.reset_row_stride + t * inputs.reset_stride
    return tl.load(at, in_row, 0) != 0


@triton.jit
def load_initial_state(
    state_ptr: tl.tensor, at: tl.tensor, start: tl.tensor, S: tl.tensor
) -> tl.tuple:
    """Return a row's initial state, and whether it is valid. An invalid one is replaced by 0."""
    state = start + tl.zeros_like(at) if state_ptr is None else tl.load(state_ptr + at).to(tl.int64)
    valid = (state >= 0) & (state < S)
    return tl.where(valid, state, 0).to(tl.int32), valid
