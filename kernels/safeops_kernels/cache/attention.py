"""Causal softmax attention over a cache's live slots, for prefill and decode alike.

    s_n = softcap · tanh(scale · q·k_n / softcap)       or just scale · q·k_n
    o = Σ_n exp(s_n) v_n / (exp(sink) + Σ_n exp(s_n))   for p − window < n ≤ p, at position p

It uses FlashAttention's online softmax, with scores in base 2.

GQA: a tile's rows are (token, query head) pairs that share one KV head, so a group of query heads
reads its keys once.

Split-KV (flash-decoding): when tiles are too few to fill the GPU, several programs each take a part
of a tile's keys, and `kv_attention_combine` weighs their results by their log-sum-exp. The number
of splits follows from shapes alone. Where each begins and ends is worked out on the device, so a
captured CUDA graph serves any positions.

A long prefill is bound by arithmetic. It masks only the blocks at the causal edge and the window's,
and on Hopper leaves the copies of consecutive slots to TMA.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from safeops_kernels.args import KVBuffers, Query
from safeops_kernels.cache import configs
from safeops_kernels.cache.buffers import (
    Buffer,
    as_buffer,
    in_float16,
    largest_entry,
    unit_for,
)
from safeops_kernels.cache.ledger import Ledger, lacks_positions
from safeops_kernels.cache.online_softmax import Softmax, Tile, accumulate, describe
from safeops_kernels.cache.paging import IndexArgs, Sizes, oldest_seen
from safeops_kernels.cache.plan import (
    KernelIndex,
    count_varlen_tiles,
    find_sequence,
    find_varlen_tile,
)
from safeops_kernels.cache.validate import FAULT_SPAN, UNWRITTEN
from safeops_kernels.common import hardware
from safeops_kernels.common.hardware import cdiv
from safeops_kernels.common.launch import ALIGNMENT, entry_point, is_aligned
from safeops_kernels.common.primitives import LOG2_E, narrow, offsets

# Stands for the maximum of no scores. −inf would give NaN when subtracted from itself.
LOWEST = tl.constexpr(-3e38)


# fmt: off
@entry_point
@triton.jit(do_not_specialize=[*Sizes._fields, "splits"])
def kv_attention(
    q_ptr: tl.tensor, q_strides: tl.tuple,  # [B, T, H * G, D]
    keys: Buffer, values: Buffer,
    o_ptr: tl.tensor,  # [B, T, H * G, splits, V], contiguous
    lse_ptr: tl.tensor,  # [B, T, H * G, splits], contiguous; None if not split
    sinks_ptr: tl.tensor,  # [H * G], contiguous, or None
    scale: tl.float32,  # times log2(e), or over softcap
    cap: tl.tensor,  # softcap times log2(e), or None
    splits: tl.tensor,
    index: IndexArgs, ledger: Ledger, sequence_stride: tl.tensor, token_stride: tl.tensor,
    row_stride: tl.tensor, N: tl.tensor, T: tl.tensor, num_pages: tl.tensor, capacity: tl.tensor,
    H: tl.constexpr, G: tl.constexpr,  # KV heads, and GQA's group size
    D: tl.constexpr, V: tl.constexpr,  # the sizes of a key and a value
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_REST: tl.constexpr, BLOCK_V: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    # fmt: on
    sizes = Sizes(sequence_stride, token_stride, row_stride, N, T, num_pages, capacity)
    program = tl.program_id(0)
    tiles = tl.num_programs(0) // H // splits if index.VARLEN else tl.cdiv(T * G, BLOCK_M)
    h = (program % H).to(tl.int64)
    split = program // H % splits
    number = tiles - 1 - program // H // splits % tiles  # late tokens take longest, so start first
    b = (program // H // splits // tiles).to(tl.int64)
    n, offset, tokens, readable = b, 0, T, T
    if index.VARLEN:
        n, number, offset, tokens = find_varlen_tile(index.plan, N, number, G, BLOCK_M)
        readable = tl.where(n < N, tokens, 0)  # past the last offset, all is padding

    m = number * BLOCK_M + tl.arange(0, BLOCK_M)
    t, head = (m // G).to(tl.int64), h * G + m % G
    d, inside = tl.arange(0, BLOCK_D), (t < tokens)[:, None]
    batch_stride, time_stride, head_stride, dim_stride = q_strides
    q_rows = b * batch_stride + (offset + t) * time_stride + head * head_stride
    q = tl.load(q_ptr + offsets(q_rows, 1, d, dim_stride), inside & (d < D)[None, :], 0.0)
    q_rest = None
    if BLOCK_REST > 0:
        d = BLOCK_D + tl.arange(0, BLOCK_REST)
        q_rest = tl.load(q_ptr + offsets(q_rows, 1, d, dim_stride), inside & (d < D)[None, :], 0.0)
    position_ptrs = index.positions + b * sequence_stride + (offset + t) * token_stride
    given = tl.load(position_ptrs, t < readable, -1)

    # With no plan, each split checks the ledger for its own pages, and only after its loop.
    CHECKS_LATER: tl.constexpr = index.plan is None and index.PAGE > 0 and ledger is not None
    seq = find_sequence(index, sizes, None if CHECKS_LATER else ledger, n)
    bad = seq.fault != 0
    positions = tl.where(bad | (given < 0), -1, given - seq.base).to(tl.int32)

    # The tile's live tokens, counted from the sequence's first, see positions oldest..length − 1.
    earliest = tl.maximum(number * BLOCK_M // G - seq.first, 0)
    latest = tl.minimum((number * BLOCK_M + BLOCK_M - 1) // G - seq.first, seq.count - 1)
    length = tl.where(earliest <= latest, seq.start + latest + 1, 0)
    oldest = tl.where(length > 0, oldest_seen(index, seq.start + earliest), 0)
    share = tl.cdiv(tl.cdiv(length - oldest, BLOCK_N), splits) * BLOCK_N
    begin = oldest + split * share
    end = tl.minimum(begin + share, length)
    # A split's check starts one position early, to cover the link to the page before its first.
    check_from, check_to = tl.maximum(begin - 1, oldest), tl.where(begin < end, end, 0)

    if keys.scales is not None and q.dtype == tl.bfloat16:
        # fp8 converts far faster to float16, whose range each query must first be scaled into.
        largest = largest_entry(q)
        if BLOCK_REST > 0:
            largest = tl.maximum(largest, largest_entry(q_rest))
            q_rest = in_float16(q_rest, unit_for(largest)[:, None])
        unit = unit_for(largest)[:, None]
        q, scale = in_float16(q, unit), scale * unit
    maximum, total = tl.full([BLOCK_M], LOWEST, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    softmax = Softmax(tl.zeros([BLOCK_M, BLOCK_V], tl.float32), total, maximum, total)
    row = tl.where(begin < end, seq.row, 0)  # A bad sequence may name none.
    k_view = describe(keys, row, h, end, D, BLOCK_N, BLOCK_D) if TMA else None
    rest_view = describe(keys, row, h, end, D, BLOCK_N, BLOCK_REST) if TMA and BLOCK_REST else None
    HAS_VALUES: tl.constexpr = values.data is not None
    v_view = describe(values, row, h, end, V, BLOCK_N, BLOCK_V) if TMA and HAS_VALUES else None
    shared = oldest_seen(index, length - 1), tl.minimum(seq.start + earliest + 1, end)
    tile = Tile(
        q, q_rest, positions, scale, cap, keys, values, h, sizes, seq, shared,
        k_view, rest_view, v_view,
    )  # fmt: skip
    if begin < end:  # or an empty split would still fill the loop's pipeline
        softmax = accumulate(tile, index, softmax, begin, end, D, V, BLOCK_N)
    if CHECKS_LATER:
        is_last = end == length
        lacks = lacks_positions(ledger, index, sizes, n, seq, check_from, check_to, is_last, 128)
        tl.store(index.fault, n * FAULT_SPAN + UNWRITTEN, lacks)
        bad |= lacks  # one split's NaN reaches the result

    maximum, total, shrink = softmax.maximum, softmax.total, 1.0
    if sinks_ptr is not None:
        sinks = tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E
        sinks = tl.where(split == 0, sinks, float("-inf"))
        new_maximum = tl.maximum(maximum, sinks)
        shrink = tl.exp2(maximum - new_maximum)
        maximum, total = new_maximum, total * shrink + tl.exp2(sinks - new_maximum)
    total = tl.where(total == 0, 1.0, total)
    o = softmax.o * (shrink / total)[:, None]
    if keys.scales is not None:
        o *= unit_for(softmax.peak)[:, None]
    o = tl.where((given < 0)[:, None], 0.0, tl.where(bad, float("nan"), o))
    o_rows = ((b * T + offset + t) * (H * G) + head) * splits + split
    e, o = tl.arange(0, BLOCK_V), narrow(o, o_ptr.dtype.element_ty)
    tl.store(o_ptr + offsets(o_rows, V, e, 1), o, inside & (e < V)[None, :])
    if lse_ptr is not None:
        tl.store(lse_ptr + o_rows, tl.where(given < 0, 0.0, maximum + tl.log2(total)), t < tokens)


@entry_point
@triton.jit
def kv_attention_combine(
    parts_ptr: tl.tensor,  # [queries, SPLITS, D]
    lse_ptr: tl.tensor,  # [queries, SPLITS]
    o_ptr: tl.tensor,  # [queries, D]
    SPLITS: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """The second half of split-KV."""
    query = tl.program_id(0).to(tl.int64)
    s = query * SPLITS + tl.arange(0, SPLITS)
    d = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    lse = tl.load(lse_ptr + s)
    parts = tl.load(parts_ptr + offsets(s, D, d, 1), (d < D)[None, :], 0.0)
    weights = tl.exp2(lse - tl.max(lse))
    o = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(o_ptr + query * D + d, narrow(o, o_ptr.dtype.element_ty), d < D)


def _suits_tma(buffers: KVBuffers, index: KernelIndex) -> bool:
    """TMA copies consecutive slots, whose address and strides are multiples of 16 bytes."""
    return (index.args.table is None and buffers.held is None) and all(
        x.stride(3) == 1
        and is_aligned(x)
        and all(n > 0 and n * x.element_size() % ALIGNMENT == 0 for n in x.stride()[:3])
        for x, _ in buffers.stored
    )


def launch_attention(buffers: KVBuffers, index: KernelIndex, query: Query, out: Tensor) -> None:
    q, scale, softcap = query.q, query.softmax_scale, query.softcap
    batch, length, heads, head_dim = q.shape
    kv_heads, sequences, capacity = buffers.keys.shape[2], index.sizes.N, index.sizes.capacity
    rows = length * (heads // kv_heads)
    gpu, value_dim = hardware.describe(q.device), buffers.value_dim
    widths = configs.choose_widths(head_dim, value_dim, latent=buffers.values is None)
    tokens = batch * length // max(sequences, 1)
    work = configs.Workload(
        q.element_size(),
        widths,
        rows=batch * rows // max(sequences, 1),
        all_rows=batch * length * heads,
        consecutive_keys=min(tokens, buffers.window or tokens) * _suits_tma(buffers, index),
        paged=index.args.table is not None,
        fp8=buffers.key_scales is not None,
    )
    config = configs.choose_attention(gpu, work)
    if index.args.VARLEN:
        programs = kv_heads * count_varlen_tiles(sequences, rows, config.block_m)
    else:
        programs = kv_heads * batch * cdiv(rows, config.block_m)
    splits = configs.count_splits(gpu, config, programs, min(capacity, buffers.window or capacity))

    parts, lse = out, None
    if splits > 1:
        parts = q.new_empty(batch, length, heads, splits, value_dim, dtype=torch.float32)
        lse = q.new_empty(batch, length, heads, splits, dtype=torch.float32)
    kv_attention[(programs * splits,)](
        q_ptr=q,
        q_strides=q.stride(),
        keys=as_buffer(buffers.keys, buffers.key_scales),
        values=as_buffer(buffers.values, buffers.value_scales),
        o_ptr=parts,
        lse_ptr=lse,
        sinks_ptr=None if query.sinks is None else query.sinks.contiguous(),
        scale=scale * LOG2_E.value if softcap is None else scale / softcap,
        cap=None if softcap is None else softcap * LOG2_E.value,
        splits=splits,
        H=kv_heads,
        G=heads // kv_heads,
        D=head_dim,
        V=value_dim,
        BLOCK_M=config.block_m,
        BLOCK_N=config.block_n,
        BLOCK_D=widths.key,
        BLOCK_REST=widths.rest,
        BLOCK_V=widths.result,
        TMA=config.tma,
        maxnreg=config.registers,
        num_warps=config.warps,
        num_stages=config.stages,
        **index.keywords,
    )
    if splits > 1:
        columns = min(widths.result, configs.COMBINE_TILE // splits)
        kv_attention_combine[batch * length * heads, cdiv(value_dim, columns)](
            parts, lse, out, SPLITS=splits, D=value_dim, BLOCK_D=columns, num_warps=1
        )
