"""A recurrence's gates from their projections, in one pass each way.

    log_decay = −exp(log_rate) · softplus(step + step_bias)
          or floor · sigmoid(exp(log_rate) · (step + step_bias))
    beta = limit · sigmoid(logit)

Each head has K steps: one, or one for each key channel.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels.common.activations import sigmoid, softplus
from safeops_kernels.common.launch import entry_point
from safeops_kernels.common.log_decay import log_decay_of
from safeops_kernels.common.primitives import narrow, offsets


class Tile(NamedTuple):
    """Some tokens and columns of a contiguous [tokens, width] tensor."""

    at: Any
    inside: Any
    column: Any


@triton.jit
def _find_tile(
    number: tl.tensor,
    tokens: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> Tile:
    t = tl.cast(number, tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = (t < tokens)[:, None] & (column < width)[None, :]
    return Tile(offsets(t, width, column, 1), inside, column)


@triton.jit
def _load_parameters(
    column: tl.tensor, log_rate: tl.tensor, step_bias: tl.tensor, H: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    """Each column's bias and rate."""
    bias = tl.load(step_bias + column, column < H * K, 0.0).to(tl.float32)
    rate = tl.exp(tl.load(log_rate + column // K, column < H * K, 0.0).to(tl.float32))
    return bias[None, :], rate[None, :]


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["tokens", "H"])
def gates_fwd(
    tokens: tl.int64, H: tl.tensor, steps: tl.tensor, log_rate: tl.tensor, step_bias: tl.tensor,
    floor: tl.tensor, logits: tl.tensor,  # Either may be None. Without logits there is no beta.
    limit: tl.float32, log_decay: tl.tensor, beta: tl.tensor,
    K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    # fmt: on
    tile = _find_tile(tl.program_id(0), tokens, H * K, ROWS, COLUMNS)
    bias, rate = _load_parameters(tile.column, log_rate, step_bias, H, K)
    step = tl.load(steps + tile.at, tile.inside, 0.0).to(tl.float32) + bias
    tl.store(log_decay + tile.at, log_decay_of(step, rate, floor), tile.inside)
    if logits is not None:  # noqa: SIM102 (one is decided when compiling)
        if tl.program_id(1) * COLUMNS < H:
            heads = _find_tile(tl.program_id(0), tokens, H, ROWS, COLUMNS)
            logit = tl.load(logits + heads.at, heads.inside, 0.0).to(tl.float32)
            tl.store(beta + heads.at, limit * sigmoid(logit), heads.inside)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=["tokens", "H"])
def gates_bwd(
    tokens: tl.int64, H: tl.tensor, steps: tl.tensor, log_rate: tl.tensor, step_bias: tl.tensor,
    floor: tl.tensor, logits: tl.tensor, limit: tl.float32, d_log_decay: tl.tensor,
    d_beta: tl.tensor, d_steps: tl.tensor, d_logits: tl.tensor,
    partials: tl.tensor,  # [programs, 2, H · K], for log_rate and step_bias
    K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TURNS: tl.constexpr,
) -> None:
    # fmt: on
    first, column = tl.program_id(0) * TURNS, _find_tile(0, tokens, H * K, ROWS, COLUMNS).column
    bias, rate = _load_parameters(column, log_rate, step_bias, H, K)
    d_log_rate = tl.zeros([ROWS, COLUMNS], tl.float32)
    d_bias = tl.zeros_like(d_log_rate)
    for turn in tl.range(TURNS, num_stages=3):
        tile = _find_tile(first + turn, tokens, H * K, ROWS, COLUMNS)
        step = tl.load(steps + tile.at, tile.inside, 0.0).to(tl.float32) + bias
        scaled = tl.load(d_log_decay + tile.at, tile.inside, 0.0) * rate
        if floor is None:
            d_step = -scaled * sigmoid(step)
            d_log_rate -= scaled * softplus(step)
        else:
            d_step = scaled * floor * sigmoid(rate * step) * sigmoid(-rate * step)
            d_log_rate += d_step * step
        d_bias += d_step
        tl.store(d_steps + tile.at, narrow(d_step, d_steps.dtype.element_ty), tile.inside)
    partials += tl.program_id(0).to(tl.int64) * 2 * H * K + column
    tl.store(partials, tl.sum(d_log_rate, 0), column < H * K)
    tl.store(partials + H * K, tl.sum(d_bias, 0), column < H * K)
    if logits is not None:
        for turn in range(tl.where(tl.program_id(1) * COLUMNS < H, TURNS, 0)):
            heads = _find_tile(first + turn, tokens, H, ROWS, COLUMNS)
            logit = tl.load(logits + heads.at, heads.inside, 0.0).to(tl.float32)
            d_logit = tl.load(d_beta + heads.at, heads.inside, 0.0) * limit
            d_logit *= sigmoid(logit) * sigmoid(-logit)
            tl.store(d_logits + heads.at, narrow(d_logit, d_logits.dtype.element_ty), heads.inside)
