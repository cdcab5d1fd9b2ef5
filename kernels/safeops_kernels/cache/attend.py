"""Causal softmax attention over a cache's live slots, for prefill and decode alike.

    s_n = softcap · tanh(scale · q·k_n / softcap)       or just scale · q·k_n
    o = Σ_n exp(s_n) v_n / (exp(sink) + Σ_n exp(s_n))   for p − window < n ≤ p, at position p

A tile's rows are (token, query head) pairs that share one KV head, so a group of heads reads its
keys once. When tiles are too few to fill the GPU, each is split over the length, and `_merge`
weighs the splits by their log-sum-exp. The number of splits follows from shapes alone; where each
begins and ends is worked out on the device, so a captured graph serves any positions.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.cache import tiles as tiling
from safeops_kernels.cache.buffers import Buffer, buffers
from safeops_kernels.cache.layout import Layout
from safeops_kernels.cache.ledger import lacks_positions
from safeops_kernels.cache.locate import FAULT_SPAN, Located, find_sequence
from safeops_kernels.cache.plan import INDEX_SCALARS, UNWRITTEN, count_packed_tiles, find_tile
from safeops_kernels.cache.problem import Scoring, Store
from safeops_kernels.cache.softmax import accumulate, in_float16, unit_for
from safeops_kernels.common import hardware
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.primitives import LAUNCH_OPTIONS, LOG2_E, narrow, offsets

# Stands for the maximum of no scores. −inf would give NaN when subtracted from itself.
LOWEST = tl.constexpr(-3e38)


@triton.jit(do_not_specialize=[*INDEX_SCALARS, "splits"])
def _attend(
    q_ptr: tl.tensor,  # [B, T, H * G, D]
    keys: Buffer,
    values: Buffer,
    o_ptr: tl.tensor,  # [B, T, H * G, splits, D], contiguous
    lse_ptr: tl.tensor,  # [B, T, H * G, splits], contiguous; None if not split
    sinks_ptr: tl.tensor,  # [H * G], contiguous, or None
    q_strides: tl.tuple,
    scale: tl.float32,  # times log2(e), or over softcap
    cap: tl.tensor,  # softcap times log2(e), or None
    splits: tl.tensor,
    fault_ptr: tl.tensor,
    plan_ptr: tl.tensor,
    ledger: tl.tuple,
    layout: Layout,
    positions_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    sequence_stride: tl.tensor,
    token_stride: tl.tensor,
    row_stride: tl.tensor,
    N: tl.tensor,
    T: tl.tensor,
    R: tl.tensor,
    L: tl.tensor,
    PAGE: tl.constexpr,
    WRITTEN: tl.constexpr,
    PACKED: tl.constexpr,
    BLOCK_T: tl.constexpr,
    H: tl.constexpr,
    G: tl.constexpr,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    tiles = tl.num_programs(0) // H // splits if PACKED else tl.cdiv(T * G, BLOCK_M)
    h = (program % H).to(tl.int64)
    split = program // H % splits
    tile = tiles - 1 - program // H // splits % tiles  # late tokens take longest: start them first
    b = (program // H // splits // tiles).to(tl.int64)
    sequence, offset, tokens, readable = b, 0, T, T
    if PACKED:
        sequence, tile, offset, tokens = find_tile(plan_ptr, N, tile, G, BLOCK_M)
        readable = tl.where(sequence < N, tokens, 0)  # past the last offset, all is padding

    m = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    t, head = (m // G).to(tl.int64), h * G + m % G
    d = tl.arange(0, BLOCK_D)
    inside = (t < tokens)[:, None] & (d < D)[None, :]
    q_rows = b * q_strides[0] + (offset + t) * q_strides[1] + head * q_strides[2]
    q = tl.load(q_ptr + offsets(q_rows, 1, d, q_strides[3]), inside, 0.0)
    position_ptrs = positions_ptr + b * sequence_stride + (offset + t) * token_stride
    given = tl.load(position_ptrs, t < readable, -1)

    index = (positions_ptr, rows_ptr, sequence_stride, token_stride, row_stride, N, T, R, L)
    # With no plan, each split checks the ledger for its own pages, and only after its loop.
    CHECKS_LATER: tl.constexpr = plan_ptr is None and PAGE > 0 and ledger is not None
    home, first, count, start, fault = find_sequence(
        index,
        None if CHECKS_LATER else ledger,
        layout,
        plan_ptr,
        fault_ptr,
        sequence,
        BLOCK_T,
        PAGE,
        WRITTEN,
    )
    bad = fault != 0
    p = tl.where(bad | (given < 0), -1, given - home[1]).to(tl.int32)

    # The tile's live tokens, counted from the sequence's first, see positions oldest..length − 1.
    earliest = tl.maximum(tile * BLOCK_M // G - first, 0)
    latest = tl.minimum((tile * BLOCK_M + BLOCK_M - 1) // G - first, count - 1)
    length = tl.where(earliest <= latest, start + latest + 1, 0)
    oldest = 0
    if layout.window is not None:
        oldest = tl.where(length > 0, tl.maximum(start + earliest - layout.window + 1, 0), 0)
    share = tl.cdiv(tl.cdiv(length - oldest, BLOCK_N), splits) * BLOCK_N
    begin = oldest + split * share
    end = tl.minimum(begin + share, length)
    checked = tl.maximum(begin - 1, oldest), tl.where(begin < end, end, 0)  # from the page before

    if keys.scales is not None and q.dtype == tl.bfloat16:
        q, scale = in_float16(q, scale)
    maximum, total = tl.full([BLOCK_M], LOWEST, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    softmax = (tl.zeros([BLOCK_M, BLOCK_D], tl.float32), total, maximum, total)
    queries, slots = (q, p, scale, cap), (keys, values, layout, home, h)
    if BLOCK_M >= 64:
        # Large tiles are bound by arithmetic, so they skip the masks between the two edges.
        if layout.window is not None:
            steps = tl.cdiv(tl.maximum(length - layout.window - begin, 0), BLOCK_N)
            edge = tl.maximum(tl.minimum(begin + steps * BLOCK_N, end), begin)
            softmax = accumulate(softmax, queries, slots, begin, edge, D, PAGE, BLOCK_N, True)
            begin = edge
        below = tl.maximum(tl.minimum(start + earliest + 1, end) - begin, 0)
        diagonal = begin + tl.where(length > 0, below, 0) // BLOCK_N * BLOCK_N
        softmax = accumulate(softmax, queries, slots, begin, diagonal, D, PAGE, BLOCK_N, False)
        begin = diagonal
    if begin < end:  # or an empty split would still fill the loop's pipeline
        softmax = accumulate(softmax, queries, slots, begin, end, D, PAGE, BLOCK_N, True)
    o, peak, maximum, total = softmax
    if CHECKS_LATER:
        lacks = lacks_positions(ledger, layout, sequence, home, *checked, end == length, PAGE, 128)
        tl.store(fault_ptr, sequence * FAULT_SPAN + UNWRITTEN, lacks)
        bad |= lacks  # one split's NaN reaches the result

    shrink = 1.0
    if sinks_ptr is not None:
        sinks = tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E
        sinks = tl.where(split == 0, sinks, float("-inf"))
        new_maximum = tl.maximum(maximum, sinks)
        shrink = tl.exp2(maximum - new_maximum)
        maximum, total = new_maximum, total * shrink + tl.exp2(sinks - new_maximum)
    total = tl.where(total == 0, 1.0, total)
    o *= (shrink / total)[:, None]
    if values.scales is not None:
        o *= unit_for(peak)[:, None]
    o = tl.where((given < 0)[:, None], 0.0, tl.where(bad, float("nan"), o))
    o_rows = ((b * T + offset + t) * (H * G) + head) * splits + split
    tl.store(o_ptr + offsets(o_rows, D, d, 1), narrow(o, o_ptr.dtype.element_ty), inside)
    if lse_ptr is not None:
        tl.store(lse_ptr + o_rows, tl.where(given < 0, 0.0, maximum + tl.log2(total)), t < tokens)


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
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    lse = tl.load(lse_ptr + s)
    parts = tl.load(parts_ptr + offsets(s, D, d, 1), (d < D)[None, :], 0.0)
    weights = tl.exp2(lse - tl.max(lse))
    o = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(o_ptr + query * D + d, narrow(o, o_ptr.dtype.element_ty), d < D)


def attend(store: Store, located: Located, q: Tensor, scoring: Scoring) -> Tensor:
    batch, length, heads, head_dim = q.shape
    kv_heads, sequences = store.keys.shape[2], located["N"]
    rows = length * (heads // kv_heads)
    gpu = hardware.describe(q.device)
    block_d = max(64, next_power_of_2(head_dim))
    typical = batch * rows // max(sequences, 1)
    paged, fp8 = located["PAGE"] > 0, store.key_scales is not None
    tiles = tiling.choose(gpu, q.element_size(), block_d, typical, paged=paged, fp8=fp8)
    if located["PACKED"]:
        programs = kv_heads * count_packed_tiles(sequences, rows, tiles.block_m)
    else:
        programs = kv_heads * batch * cdiv(rows, tiles.block_m)
    slots = min(located["L"], store.window or located["L"])
    splits = tiling.count_splits(gpu, tiles, programs, slots)

    scale, softcap, sinks = scoring
    out = parts = q.new_empty(q.shape)
    lse = None
    if splits > 1:
        parts = q.new_empty(batch, length, heads, splits, head_dim, dtype=torch.float32)
        lse = parts.new_empty(parts.shape[:-1])
    with hardware.device_of(q):
        _attend[(programs * splits,)](
            *(q, *buffers(store), parts, lse, None if sinks is None else sinks.contiguous()),
            q.stride(),
            scale * LOG2_E.value if softcap is None else scale / softcap,
            None if softcap is None else softcap * LOG2_E.value,
            splits,
            **located,
            H=kv_heads,
            G=heads // kv_heads,
            D=head_dim,
            BLOCK_M=tiles.block_m,
            BLOCK_N=tiles.block_n,
            BLOCK_D=block_d,
            num_warps=tiles.warps,
            num_stages=tiles.stages,
            **LAUNCH_OPTIONS,
        )
        if splits > 1:
            columns = min(block_d, tiling.MERGED_AT_ONCE // splits)
            _merge[batch * length * heads, cdiv(head_dim, columns)](
                *(parts, lse, out),
                SPLITS=splits,
                D=head_dim,
                BLOCK_D=columns,
                num_warps=1,
                **LAUNCH_OPTIONS,
            )
    return out
