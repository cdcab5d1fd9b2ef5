"""Reads a row's scores: its logits after the repetition penalty, and −inf where not allowed.

Scores are never stored. Each pass works them out again, for the blocks that it needs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels import args
from safeops_kernels.common.primitives import LOG2_E

BLOCK = tl.constexpr(args.SAMPLE_BLOCK)


class Rows(NamedTuple):
    """`SampleInputs` as a kernel takes it. Only `logits` and `allowed` may be strided."""

    logits: Any
    logit_row_stride: Any
    logit_stride: Any
    allowed: Any
    allowed_row_stride: Any
    allowed_stride: Any
    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any
    seeds: Any
    positions: Any
    factors: Any = None  # these are `Penalty`'s fields
    seen: Any = None
    slots: Any = None
    table: Any = None  # and these are `ClassMask`'s
    starts: Any = None
    classes: Any = None
    machines: Any = None


@triton.jit
def setting(values: tl.tensor, n: tl.tensor, default: tl.constexpr, dtype: tl.dtype) -> tl.tensor:
    return tl.full([], default, dtype) if values is None else tl.load(values + n).to(dtype)


@triton.jit
def temperature_of(rows: Rows, n: tl.tensor) -> tl.tensor:
    """It is 0 for a greedy row."""
    temperature = setting(rows.temperature, n, 1.0, tl.float32)
    return tl.zeros([], tl.float32) if rows.seeds is None else temperature


@triton.jit
def ids_in(blocks: tl.tensor) -> tl.tensor:
    return blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def load_logits(rows: Rows, n: tl.tensor, ids: tl.tensor, V: tl.constexpr) -> tl.tensor:
    pointers = rows.logits + n * rows.logit_row_stride + ids.to(tl.int64) * rows.logit_stride
    return tl.load(pointers, ids < V, float("-inf")).to(tl.float32)


@triton.jit
def as_scores(
    rows: Rows, n: tl.tensor, ids: tl.tensor, logits: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    """NaN becomes +inf, which a maximum can't lose."""
    scores = tl.where(logits == logits, logits, float("inf"))
    if rows.factors is not None:
        factor = tl.load(rows.factors + n)
        if factor != 1:
            seen = tl.load(rows.seen + tl.load(rows.slots + n) * V + ids, ids < V, 0)
            scores = tl.where(seen, tl.where(scores < 0, scores * factor, scores / factor), scores)
    if rows.allowed is not None:
        row = rows.allowed + n * rows.allowed_row_stride
        allowed = tl.load(row + ids.to(tl.int64) * rows.allowed_stride, ids < V, 0)
        scores = tl.where(allowed, scores, float("-inf"))
    if rows.table is not None:
        classes = tl.load(rows.classes + tl.load(rows.machines + n) * V + ids, ids < V, 0)
        following = tl.load(rows.table + tl.load(rows.starts + n) + classes)
        scores = tl.where(following >= 0, scores, float("-inf"))
    return scores


@triton.jit
def load_scores(rows: Rows, n: tl.tensor, ids: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return as_scores(rows, n, ids, load_logits(rows, n, ids, V), V)


@triton.jit
def weigh(scores: tl.tensor, largest: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    """exp((scores − largest) / temperature), which is 0 for −inf whatever the largest is."""
    rate = LOG2_E / tl.maximum(temperature, 2.0**-126)
    return tl.where(scores > float("-inf"), tl.exp2((scores - largest) * rate), 0.0)
