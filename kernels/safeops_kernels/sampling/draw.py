"""Draws a token from each row of logits, in two launches.

    weights = exp((scores − max) / temperature), and 0 for what a filter removes
    token   = argmax(weights / E), with each E ~ Exponential(1)

That is the Gumbel-max trick. It runs twice: over the sums of blocks of the vocabulary, and then in
the winning block. So `sample_summarize` reads the logits once, with the whole GPU, and
`sample_draw` needs one program a row. The random numbers are those of the PyTorch path.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from safeops_kernels import args
from safeops_kernels.args import Choice
from safeops_kernels.common.launch import entry_point
from safeops_kernels.sampling.cutoff import (
    BLOCKS_AT_ONCE,
    Candidates,
    Cutoff,
    find_cutoff,
    gather_candidates,
    kth_largest_or_less,
    list_blocks,
    next_blocks,
)
from safeops_kernels.sampling.scores import (
    BLOCK,
    Rows,
    as_scores,
    ids_in,
    load_logits,
    load_scores,
    setting,
    temperature_of,
    weigh,
)

STEP = tl.constexpr(args.SPLITMIX_STEP)
SHIFTS, FACTORS = map(tl.constexpr, zip(*args.SPLITMIX_ROUNDS, strict=True))
# A block's summary: its largest score, and its weight against that. Then the same for its logits.
FIELDS = tl.constexpr(4)
PEAK, MASS, LOGIT_PEAK, LOGIT_MASS = map(tl.constexpr, range(4))


class Scratch(NamedTuple):
    summaries: Any  # [N, FIELDS, B]
    listed: Any  # [N, B], int32. This and the next two are None if no row has a filter
    scores: Any  # [N, V], for the candidates
    ids: Any  # [N, V], int32


@triton.jit
def _summarize(summary: tl.tensor, x: tl.tensor, temperature: tl.tensor, B: tl.constexpr) -> None:
    peaks = tl.max(x, 1)
    tl.store(summary, peaks)
    tl.store(summary + B, tl.sum(weigh(x, peaks[:, None], temperature), 1))


@entry_point
@triton.jit
def sample_summarize(
    rows: Rows, summaries: tl.tensor, V: tl.constexpr, B: tl.constexpr, TILE: tl.constexpr
) -> None:
    """B is the number of blocks, rounded up to whole tiles."""
    n = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * TILE + tl.arange(0, TILE)
    ids, summary = ids_in(blocks), summaries + n * FIELDS * B + blocks
    logits = load_logits(rows, n, ids, V)
    _summarize(summary + PEAK * B, as_scores(rows, n, ids, logits, V), temperature_of(rows, n), B)
    _summarize(summary + LOGIT_PEAK * B, logits, 1.0, B)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    for i in tl.static_range(3):
        x ^= (x.to(tl.uint64, bitcast=True) >> SHIFTS[i]).to(tl.int64, bitcast=True)
        x *= FACTORS[i]
    return x


@triton.jit
def _race(weights: tl.tensor, state: tl.tensor, first: tl.constexpr) -> tl.tensor:
    """argmax(weights / E), with a row's random numbers from the `first` on."""
    counters = first + 1 + tl.arange(0, weights.shape[0]).to(tl.int64)
    uniform = (_mix(state + counters * STEP) & (2**62 - 1)).to(tl.float32) * 2.0**-62
    uniform = tl.minimum(tl.maximum(uniform, 2.0**-63), 1 - 2.0**-24)
    # −log(1 − u). It is the small numbers that let an unlikely token win, so they take the series.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform / 4)))
    return tl.argmax(weights / tl.where(uniform < 1 / 32, series, -tl.log(1 - uniform)), 0)


class Filter(NamedTuple):
    """All that turns a row's scores into weights."""

    largest: Any
    temperature: Any
    min_p: Any
    cutoff: Cutoff


@triton.jit
def _weights(rows: Rows, n: tl.tensor, ids: tl.tensor, by: Filter, V: tl.constexpr) -> tl.tensor:
    scores = load_scores(rows, n, ids, V)
    weights = weigh(scores, by.largest, by.temperature)
    kept = (scores > by.cutoff.score) | (scores == by.cutoff.score) & (ids >= by.cutoff.id)
    return tl.where(kept & (weights >= by.min_p), weights, 0.0)


# fmt: off
@triton.jit
def _apply_filters(
    rows: Rows, scratch: Scratch, n: tl.tensor, peaks: tl.tensor, masses: tl.tensor, by: Filter,
    V: tl.constexpr, B: tl.constexpr,
) -> tl.tuple:
    # fmt: on
    """The cutoff of top-k and top-p, and each block's mass after all the filters."""
    top_k, top_p = setting(rows.top_k, n, 0, tl.int64), setting(rows.top_p, n, 1.0, tl.float32)
    top_k, cutoff = tl.where(top_k < V, top_k, 0), by.cutoff
    if (top_k > 0) | (top_p < 1) | (by.min_p > 0):
        total, floor = tl.sum(masses), float("-inf")
        if top_k > 0:
            floor = kth_largest_or_less(peaks, top_k, by.largest)
        elif top_p < 1:  # The tokens below it add up to half of what is removed, at most.
            floor = by.largest + by.temperature * tl.log((1 - top_p) * total / (2 * V))
            floor = tl.minimum(floor, by.largest)
        listed, chosen = scratch.listed + n * B, (peaks >= floor) & (peaks > float("-inf"))
        blocks = list_blocks(listed, chosen)
        if (top_k > 0) | (top_p < 1):
            scores, ids = scratch.scores + n * V, scratch.ids + n * V
            count = gather_candidates(rows, n, listed, blocks, floor, scores, ids, V)
            candidates = Candidates(scores, ids, count, by.largest, by.temperature)
            cutoff = find_cutoff(candidates, top_k, top_p, total, V)
        stored = scratch.summaries + (n * FIELDS + MASS) * B
        full = Filter(by.largest, by.temperature, by.min_p, cutoff)
        for first in range(0, blocks, BLOCKS_AT_ONCE):
            some = next_blocks(listed, first, blocks, V)
            tl.store(stored + some, tl.sum(_weights(rows, n, ids_in(some), full, V), 1), some < B)
        tl.debug_barrier()
        masses = tl.load(stored + tl.arange(0, peaks.shape[0]), chosen, 0.0)
    return cutoff, masses


@entry_point
@triton.jit
def sample_draw(
    rows: Rows,
    scratch: Scratch,
    choice: Choice,
    V: tl.constexpr,
    B: tl.constexpr,
    BLOCK_B: tl.constexpr,
) -> None:
    n, blocks, inside = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_B), tl.arange(0, BLOCK)
    summary = scratch.summaries + n * FIELDS * B + blocks
    peaks = tl.load(summary + PEAK * B, blocks < B, float("-inf"))
    masses = tl.load(summary + MASS * B, blocks < B, 0.0)
    logit_peaks = tl.load(summary + LOGIT_PEAK * B, blocks < B, float("-inf"))
    logit_masses = tl.load(summary + LOGIT_MASS * B, blocks < B, 0.0)
    largest, block = tl.max(peaks, 0, return_indices=True)
    is_finite, temperature = tl.abs(largest) < float("inf"), temperature_of(rows, n)

    sampled_logprob = 0.0
    if is_finite & (temperature > 0):
        masses *= weigh(peaks, largest, temperature)
        min_p = setting(rows.min_p, n, 0.0, tl.float32)
        cutoff = Cutoff(tl.full([], float("-inf"), tl.float32), tl.zeros([], tl.float32))
        if scratch.listed is not None:
            by = Filter(largest, temperature, min_p, cutoff)
            cutoff, masses = _apply_filters(rows, scratch, n, peaks, masses, by, V, B)
        state = _mix(setting(rows.seeds, n, 0, tl.int64) + STEP)
        state = _mix(state + setting(rows.positions, n, 0, tl.int64))
        block = _race(masses, state, BLOCK)
        by = Filter(largest, temperature, min_p, cutoff)
        weights = _weights(rows, n, block * BLOCK + inside, by, V)
        offset = _race(weights, state, 0)
        sampled_logprob = tl.log(tl.sum(tl.where(inside == offset, weights, 0.0)) / tl.sum(masses))
    else:
        offset = tl.argmax(load_scores(rows, n, block * BLOCK + inside, V), 0)

    token, top = block * BLOCK + offset, tl.max(logit_peaks)
    total = tl.sum(logit_masses * weigh(logit_peaks, top, 1.0))
    tl.store(choice.tokens + n, tl.where(is_finite, token, -1))
    tl.store(choice.logprobs + n, load_logits(rows, n, token, V) - top - tl.log(total))
    tl.store(choice.sampled_logprobs + n, sampled_logprob)
