"""Stores new keys and values at their positions, for the live tokens of good sequences."""

import torch
import triton
import triton.language as tl

from safeops_kernels.args import KVBuffers, NewKV
from safeops_kernels.cache import configs
from safeops_kernels.cache.buffers import Buffer, as_buffer, store_vectors
from safeops_kernels.cache.ledger import STAMPS, Ledger, entry_at, record_write, stamp_of
from safeops_kernels.cache.paging import IndexArgs, Sizes, held_at, slot_of
from safeops_kernels.cache.plan import (
    FIELDS,
    KernelIndex,
    count_varlen_tiles,
    find_sequence,
    find_varlen_tile,
    hand_on,
)
from safeops_kernels.common import hardware
from safeops_kernels.common.hardware import cdiv, next_power_of_2
from safeops_kernels.common.launch import entry_point


@triton.jit
def _vectors(
    x: tl.tensor, strides: tl.tuple, b: tl.tensor, t: tl.tensor, h: tl.tensor, d: tl.tensor
) -> tl.tensor:
    """Pointers to x[b, t[m], h[m], d]."""
    batch_stride, time_stride, head_stride, dim_stride = strides
    starts = x + b * batch_stride + t * time_stride + h * head_stride
    return starts[:, None] + d.to(tl.int64)[None, :] * dim_stride


# fmt: off
@entry_point
@triton.jit(do_not_specialize=[*Sizes._fields, "workers"])
def kv_append(
    k_ptr: tl.tensor, k_strides: tl.tuple, v_ptr: tl.tensor, v_strides: tl.tuple,  # [B, T, H, ·]
    keys: Buffer, values: Buffer,  # A latent cache has no v.
    workers: tl.tensor,  # programs for each sequence, or with varlen in all
    new_plan: tl.tensor,  # to fill in, or None if there is a plan
    index: IndexArgs, ledger: Ledger, sequence_stride: tl.tensor, token_stride: tl.tensor,
    row_stride: tl.tensor, N: tl.tensor, T: tl.tensor, num_pages: tl.tensor, capacity: tl.tensor,
    H: tl.constexpr, D: tl.constexpr, V: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr, BLOCK_P: tl.constexpr,
) -> None:
    # fmt: on
    sizes = Sizes(sequence_stride, token_stride, row_stride, N, T, num_pages, capacity)
    b = (tl.program_id(0) // workers).to(tl.int64)
    n, worker, offset = b, tl.program_id(0) % workers, 0
    if index.VARLEN:
        n, worker, offset, _ = find_varlen_tile(index.plan, N, worker, H, BLOCK_M)
    seq = find_sequence(index, sizes, ledger, n, BLOCK_P)

    d, e = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_V)
    vectors = seq.count.to(tl.int64) * H
    for block in range(worker, tl.cdiv(vectors, BLOCK_M).to(tl.int32), workers):
        m = tl.cast(block, tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
        t, h, live = m // H, m % H, m < vectors
        in_k, in_v = live[:, None] & (d < D)[None, :], live[:, None] & (e < V)[None, :]
        k = tl.load(_vectors(k_ptr, k_strides, b, offset + seq.first + t, h, d), in_k, 0.0)
        if values.data is not None:
            v = tl.load(_vectors(v_ptr, v_strides, b, offset + seq.first + t, h, e), in_v, 0.0)
        page, slot = slot_of(index, sizes, seq, seq.start + t, live)
        store_vectors(keys, k, page, slot, h, live, in_k)
        if values.data is not None:
            store_vectors(values, v, page, slot, h, live, in_v)
        position = seq.base + seq.start + t
        if index.held is not None:
            tl.store(held_at(index, page, slot), position + 1, live & (h == 0))
        if ledger is not None:
            stamp = stamp_of(index, n, position, seq.count > 0)
            tl.store(entry_at(ledger, page, slot + STAMPS), stamp, live & (h == 0))

    if worker == 0:
        if ledger is not None:
            record_write(ledger, index, sizes, seq)
        if new_plan is not None:
            hand_on(new_plan, N, n, seq)


def launch_append(buffers: KVBuffers, index: KernelIndex, new: NewKV) -> KernelIndex:
    """Returns the index with a plan, so that the attention after this needn't validate it."""
    batch, length, heads, head_dim = new.k.shape
    block_d, block_v = next_power_of_2(head_dim), next_power_of_2(buffers.value_dim)
    block_m = configs.APPEND_TILE // max(block_d, block_v, 32)
    if index.args.VARLEN:
        workers = count_varlen_tiles(index.sizes.N, length * heads, block_m)
    else:
        # Each worker may check all of a sequence's positions, so their number mustn't grow with T.
        gpu = hardware.describe(new.k.device)
        programs = configs.APPEND_PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors
        workers = min(cdiv(length * heads, block_m), cdiv(programs, batch))
    plan = None
    if index.args.plan is None:
        plan = new.k.new_empty(FIELDS.value * (batch + 1), dtype=torch.int64)
    kv_append[(batch * workers,)](
        k_ptr=new.k,
        k_strides=new.k.stride(),
        v_ptr=new.v,
        v_strides=None if new.v is None else new.v.stride(),
        keys=as_buffer(buffers.keys, buffers.key_scales),
        values=as_buffer(buffers.values, buffers.value_scales),
        workers=workers,
        new_plan=plan,
        H=heads,
        D=head_dim,
        V=buffers.value_dim,
        BLOCK_M=block_m,
        BLOCK_D=block_d,
        BLOCK_V=block_v,
        **index.keywords,
        **configs.validation_options(index.pages_to_validate),
    )
    return index if plan is None else index._replace(args=index.args._replace(plan=plan))
