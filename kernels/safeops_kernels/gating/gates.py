"""A recurrence's gates from their projections, in one pass each way.

log_decay = −exp(log_rate) · softplus(step + step_bias)          beta = limit · sigmoid(logit)
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels.common.activations import sigmoid, softplus
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.primitives import narrow, offsets


class Tile(NamedTuple):
    """Some tokens of contiguous [tokens, H] tensors."""

    at: Any
    inside: Any
    h: Any
    step: Any  # with its bias
    rate: Any


# fmt: off
@triton.jit
def _load_tile(
    tokens: tl.tensor, H: tl.tensor, steps: tl.tensor, log_rate: tl.tensor, step_bias: tl.tensor,
    ROWS: tl.constexpr, BLOCK_H: tl.constexpr,
) -> Tile:
    # fmt: on
    t = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    h = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    at, inside = offsets(t, H, h, 1), (t < tokens)[:, None] & (h < H)[None, :]
    bias = tl.load(step_bias + h, h < H, 0.0).to(tl.float32)[None, :]
    rate = tl.exp(tl.load(log_rate + h, h < H, 0.0).to(tl.float32))[None, :]
    return Tile(at, inside, h, tl.load(steps + at, inside, 0.0).to(tl.float32) + bias, rate)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["tokens", "H"])
def gates_fwd(
    tokens: tl.int64, H: tl.tensor, steps: tl.tensor, log_rate: tl.tensor, step_bias: tl.tensor,
    logits: tl.tensor, limit: tl.float32,  # without logits there is no beta
    log_decay: tl.tensor, beta: tl.tensor, ROWS: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:
    # fmt: on
    tile = _load_tile(tokens, H, steps, log_rate, step_bias, ROWS, BLOCK_H)
    if logits is not None:
        logit = tl.load(logits + tile.at, tile.inside, 0.0).to(tl.float32)
        tl.store(beta + tile.at, limit * sigmoid(logit), tile.inside)
    tl.store(log_decay + tile.at, -tile.rate * softplus(tile.step), tile.inside)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["tokens", "H"])
def gates_bwd(
    tokens: tl.int64, H: tl.tensor, steps: tl.tensor, log_rate: tl.tensor, step_bias: tl.tensor,
    logits: tl.tensor, limit: tl.float32, d_log_decay: tl.tensor, d_beta: tl.tensor,
    d_steps: tl.tensor, d_logits: tl.tensor,
    partials: tl.tensor,  # [programs, 2, H], for log_rate and step_bias
    ROWS: tl.constexpr, BLOCK_H: tl.constexpr,
) -> None:
    # fmt: on
    tile = _load_tile(tokens, H, steps, log_rate, step_bias, ROWS, BLOCK_H)
    scaled = tl.load(d_log_decay + tile.at, tile.inside, 0.0) * -tile.rate
    if logits is not None:
        logit = tl.load(logits + tile.at, tile.inside, 0.0).to(tl.float32)
        d_logit = tl.load(d_beta + tile.at, tile.inside, 0.0) * limit
        d_logit *= sigmoid(logit) * sigmoid(-logit)
        tl.store(d_logits + tile.at, narrow(d_logit, d_logits.dtype.element_ty), tile.inside)
    d_step = scaled * sigmoid(tile.step)
    tl.store(d_steps + tile.at, narrow(d_step, d_steps.dtype.element_ty), tile.inside)
    partials += tl.program_id(0).to(tl.int64) * 2 * H + tile.h
    tl.store(partials, tl.sum(scaled * softplus(tile.step), 0), tile.h < H)
    tl.store(partials + H, tl.sum(d_step, 0), tile.h < H)
