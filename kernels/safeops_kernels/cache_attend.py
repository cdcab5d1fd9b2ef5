"""Causal softmax attention over a cache's live slots, for prefill and decode alike.

    o = Σ_{n ≤ p} softmax_n(scale · q·k_n) v_n          for a query at position p

A tile's rows are (token, query head) pairs that share one KV head, so a group of heads reads its
keys once. When tiles are too few to fill the GPU, each is split over the length, and `_merge`
weighs the splits by their log-sum-exp. The number of splits follows from shapes alone; where each
begins and ends is worked out on the device, so a captured graph serves any positions.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels import hardware
from safeops_kernels.cache_index import INDEX_SCALARS, index_arguments, locate
from safeops_kernels.hardware import cdiv, next_power_of_2
from safeops_kernels.primitives import LAUNCH_OPTIONS, dot, narrow, offsets

MAX_SPLITS = 64
PROGRAMS_PER_MULTIPROCESSOR = 2
# Stands for the maximum of no scores. −inf would give NaN when subtracted from itself.
LOWEST = tl.constexpr(-3e38)


class Tiles(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int


# By (bytes per element, BLOCK_D): one for decode, one for prefill.
LARGE_TILES = {
    (2, 64): (Tiles(16, 64, 4, 3), Tiles(128, 64, 4, 3)),
    (2, 128): (Tiles(16, 64, 4, 3), Tiles(128, 128, 8, 3)),
    (2, 256): (Tiles(16, 32, 4, 3), Tiles(64, 32, 4, 2)),
    (4, 64): (Tiles(16, 32, 4, 2), Tiles(32, 32, 4, 2)),
    (4, 128): (Tiles(16, 32, 4, 2), Tiles(32, 32, 4, 2)),
    (4, 256): (Tiles(16, 16, 4, 2), Tiles(16, 16, 4, 2)),
}
SMALL_TILES = LARGE_TILES | {
    (2, 128): (Tiles(16, 64, 4, 2), Tiles(64, 32, 4, 3)),
    (2, 256): (Tiles(16, 32, 4, 2), Tiles(32, 32, 4, 2)),
    (4, 256): (Tiles(16, 16, 4, 1), Tiles(16, 16, 4, 1)),
}


@triton.jit
def _accumulate(
    softmax: tl.tuple,  # running (o, maximum, total) of each row
    queries: tl.tuple,  # q, its positions, and the scale
    slots: tl.tuple,  # pointers to the first tile of keys and of values, and their slot strides
    begin: tl.tensor,
    end: tl.tensor,
    in_head: tl.tensor,
    BLOCK_N: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tuple:
    """Take in slots begin..end − 1. Unless MASKED, they are whole tiles that every row sees."""
    o, maximum, total = softmax
    q, p, scale = queries
    k_ptr, v_ptr, k_stride, v_stride = slots
    for first in range(begin, end, BLOCK_N):
        n = first + tl.arange(0, BLOCK_N)
        # Mask the loads too: a zero weight doesn't cancel a NaN in an unused slot.
        live = (n < end)[:, None] & in_head if MASKED else in_head
        k = tl.load(k_ptr + tl.cast(first, tl.int64) * k_stride, live, 0.0)
        v = tl.load(v_ptr + tl.cast(first, tl.int64) * v_stride, live, 0.0)
        scores = dot(q, tl.trans(k)) * scale
        if MASKED:
            scores = tl.where(n[None, :] <= p[:, None], scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp2(scores - new_maximum[:, None])
        shrink = tl.exp2(maximum - new_maximum)
        o = dot(narrow(weights, v.dtype), v, o * shrink[:, None])
        total = total * shrink + tl.sum(weights, 1)
        maximum = new_maximum
    return o, maximum, total


@triton.jit(do_not_specialize=[*INDEX_SCALARS, "splits"])
def _attend(
    q_ptr: tl.tensor,  # [B, T, H * G, D]
    keys_ptr: tl.tensor,  # [R, L, H, D], like values
    values_ptr: tl.tensor,
    o_ptr: tl.tensor,  # [B, T, H * G, splits, D], contiguous
    lse_ptr: tl.tensor,  # [B, T, H * G, splits], contiguous; None if not split
    q_strides: tl.tuple,
    keys_strides: tl.tuple,
    values_strides: tl.tuple,
    scale: tl.float32,  # times log2(e)
    splits: tl.tensor,
    fault_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    sequence_stride: tl.tensor,
    token_stride: tl.tensor,
    row_stride: tl.tensor,
    B: tl.tensor,
    T: tl.tensor,
    R: tl.tensor,
    L: tl.tensor,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    tiles = tl.cdiv(T * G, BLOCK_M)
    h = (program % H).to(tl.int64)
    split = program // H % splits
    tile = tiles - 1 - program // H // splits % tiles  # late tokens take longest: start them first
    b = (program // H // splits // tiles).to(tl.int64)

    m = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    t, head = (m // G).to(tl.int64), h * G + m % G
    d = tl.arange(0, BLOCK_D)
    in_head = (d < D)[None, :]
    q_rows = b * q_strides[0] + t * q_strides[1] + head * q_strides[2]
    q = tl.load(q_ptr + offsets(q_rows, 1, d, q_strides[3]), (t < T)[:, None] & in_head, 0.0)
    given = tl.load(positions_ptr + b * sequence_stride + t * token_stride, t < T, -1)

    index = (positions_ptr, rows_ptr, sequence_stride, token_stride, row_stride, B, T)
    row, first, count, start, bad = locate(index, fault_ptr, b, R, L, BLOCK_T)
    p = tl.where(bad | (given < 0), -1, given).to(tl.int32)

    # The tile's live tokens, counted from the sequence's first, see slots 0..length − 1.
    earliest = tl.maximum(tile * BLOCK_M // G - first, 0)
    latest = tl.minimum((tile * BLOCK_M + BLOCK_M - 1) // G - first, count - 1)
    length = tl.where(earliest <= latest, start + latest + 1, 0)
    share = tl.cdiv(tl.cdiv(length, BLOCK_N), splits) * BLOCK_N
    begin = split * share
    end = tl.minimum(begin + share, length)

    n = tl.arange(0, BLOCK_N)
    keys_ptr += row * keys_strides[0] + h * keys_strides[2]
    values_ptr += row * values_strides[0] + h * values_strides[2]
    slots = (
        keys_ptr + offsets(n, keys_strides[1], d, keys_strides[3]),
        values_ptr + offsets(n, values_strides[1], d, values_strides[3]),
        keys_strides[1],
        values_strides[1],
    )
    softmax = (
        tl.zeros([BLOCK_M, BLOCK_D], tl.float32),
        tl.full([BLOCK_M], LOWEST, tl.float32),
        tl.zeros([BLOCK_M], tl.float32),
    )
    queries = (q, p, scale)
    if BLOCK_M >= 64:
        # Large tiles are bound by arithmetic, so they skip the masks below the diagonal.
        diagonal = tl.maximum(tl.minimum(start + earliest + 1, end) // BLOCK_N * BLOCK_N, begin)
        softmax = _accumulate(softmax, queries, slots, begin, diagonal, in_head, BLOCK_N, False)
        begin = diagonal
    o, maximum, total = _accumulate(softmax, queries, slots, begin, end, in_head, BLOCK_N, True)

    total = tl.where(total == 0, 1.0, total)
    o = tl.where(bad, float("nan"), o * (1 / total)[:, None])
    o = tl.where((given < 0)[:, None], 0.0, o)
    o_rows = ((b * T + t) * (H * G) + head) * splits + split
    o = narrow(o, o_ptr.dtype.element_ty)
    tl.store(o_ptr + offsets(o_rows, D, d, 1), o, (t < T)[:, None] & in_head)
    if lse_ptr is not None:
        tl.store(lse_ptr + o_rows, tl.where(given < 0, 0.0, maximum + tl.log2(total)), t < T)


@triton.jit
def _merge(
    parts_ptr: tl.tensor,  # [queries, SPLITS, D]
    lse_ptr: tl.tensor,  # [queries, SPLITS]
    o_ptr: tl.tensor,  # [queries, D]
    SPLITS: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    query = tl.program_id(0).to(tl.int64)
    s = query * SPLITS + tl.arange(0, SPLITS)
    d = tl.arange(0, BLOCK_D)
    lse = tl.load(lse_ptr + s)
    parts = tl.load(parts_ptr + offsets(s, D, d, 1), (d < D)[None, :], 0.0)
    weights = tl.exp2(lse - tl.max(lse))
    o = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(o_ptr + query * D + d, narrow(o, o_ptr.dtype.element_ty), d < D)


def _count_splits(tiles: int, slot_blocks: int, multiprocessors: int) -> int:
    """The largest power of two that neither overfills the GPU nor leaves a split too little."""
    most = min(PROGRAMS_PER_MULTIPROCESSOR * multiprocessors // tiles, slot_blocks // 2, MAX_SPLITS)
    return 1 << (max(most, 1).bit_length() - 1)


def attend(
    keys: Tensor,
    values: Tensor,
    fault: Tensor,
    q: Tensor,
    positions: Tensor,
    rows: Tensor | None,
    scale: float,
) -> Tensor:
    batch, length, heads, head_dim = q.shape
    _, capacity, kv_heads, _ = keys.shape
    group = heads // kv_heads
    gpu = hardware.describe(q.device)
    block_d = max(64, next_power_of_2(head_dim))
    table = LARGE_TILES if gpu.fits_large_tiles else SMALL_TILES
    decode, prefill = table[q.element_size(), block_d]
    tiles = decode if length * group <= 2 * decode.block_m else prefill
    programs = batch * kv_heads * cdiv(length * group, tiles.block_m)
    splits = _count_splits(programs, capacity // tiles.block_n, gpu.multiprocessors)

    out = parts = q.new_empty(q.shape)
    lse = None
    if splits > 1:
        parts = q.new_empty(batch, length, heads, splits, head_dim, dtype=torch.float32)
        lse = parts.new_empty(parts.shape[:-1])
    with hardware.device_of(q):
        _attend[(programs * splits,)](
            *(q, keys, values, parts, lse),
            *(x.stride() for x in (q, keys, values)),
            scale * math.log2(math.e),
            splits,
            **index_arguments(keys, fault, positions, rows),
            H=kv_heads,
            G=group,
            D=head_dim,
            BLOCK_M=tiles.block_m,
            BLOCK_N=tiles.block_n,
            BLOCK_D=block_d,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **LAUNCH_OPTIONS,
        )
        if splits > 1:
            _merge[(batch * length * heads,)](
                *(parts, lse, out),
                SPLITS=splits,
                D=head_dim,
                BLOCK_D=block_d,
                num_warps=1 if splits <= 8 else 4,
                **LAUNCH_OPTIONS,
            )
    return out
