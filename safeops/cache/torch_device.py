"""The PyTorch back end on CUDA, for what the kernels don't cover.

Learning the live length would sync with the host and break CUDA graphs, so it masks where
`torch_host` slices. Its time follows a sequence's capacity, or the window if there is one.
"""

from collections.abc import Sequence

import torch
from einops import einsum, rearrange
from torch import Tensor

from safeops._backend import without_autocast
from safeops.cache import fp8
from safeops.cache.validate_device import (
    Validated,
    lacks_history,
    oldest_seen,
    progress_faults,
    record_writes,
    report,
    stamp_of,
    validate,
)
from safeops.conv.torch_conv import convolve_padded
from safeops_kernels.args import (
    REFUSED,
    VALID,
    Index,
    KVBuffers,
    LinearForward,
    LinearInputs,
    LinearOutputs,
    NewKV,
    Pool,
    Progress,
    Query,
    StateRows,
    StateStep,
)
from safeops_kernels.cache.formats import RING_POSITIONS, STAMPS, Fault
from safeops_kernels.common.padding import gather_states, mask_by_status_, zero_padding

SLOT_BLOCKS = 16, 512  # the fewest and the most that a sequence takes at a time
MAX_GATHERED = 2**16  # slots, over all sequences


def _slots(pool: Pool, found: Validated, sequence: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    """The (row or page, slot) of positions, which are forced into range."""
    column = (p // pool.page_size).clamp(0, found.pages.shape[1] - 1)
    return found.pages[sequence, column], p % pool.page_size


def _write(buffers: KVBuffers, found: Validated, new: NewKV) -> None:
    positions, valid = found.given.positions, found.valid.flatten()
    # Shapes can't depend on values, so every token writes. One that mustn't repeats a valid one's
    # write. If none is valid, they all write back what one slot already holds.
    source = torch.where(valid, torch.arange(len(valid), device=valid.device), valid.int().argmax())
    tokens = source // positions.shape[1], source % positions.shape[1]
    sequence, position, wrote = found.sequence[tokens], positions[tokens].long(), valid.any()
    slots, pairs = _slots(buffers.pool, found, sequence, position), fp8.encode(buffers, new)
    if buffers.held is not None:
        pairs.append((buffers.held, positions.long() + 1))
    if buffers.ledger is not None:
        pairs.append((buffers.ledger[:, STAMPS:], stamp_of(found.given, found.sequence, positions)))
    for buffer, entries in pairs:
        buffer[slots] = torch.where(wrote, entries[tokens], buffer[slots])
    if buffers.ledger is not None:
        record_writes(buffers.ledger, found, sequence, position, wrote)


def append(buffers: KVBuffers, index: Index, new: NewKV) -> None:
    _write(buffers, validate(buffers.pool, index), new)


def attend(buffers: KVBuffers, index: Index, new: NewKV | None, query: Query) -> Tensor:
    found = validate(buffers.pool, index, read_only=new is None)
    if new is not None:
        _write(buffers, found, new)
    with without_autocast(query.q.device):
        out = _online_softmax(buffers, found, query)
    shape = buffers.result_shape(query.q)
    out = query.q.new_empty(shape).copy_(out.reshape(shape))
    out.masked_fill_(~found.valid[:, :, None, None], torch.nan)
    return out.masked_fill_(~found.live[:, :, None, None], 0)


def _online_softmax(buffers: KVBuffers, found: Validated, query: Query) -> Tensor:
    dtype, kv_heads = torch.promote_types(query.q.dtype, torch.float32), buffers.keys.shape[2]
    q = rearrange(query.q.to(dtype) * query.softmax_scale, "b t (h g) d -> b t h g d", h=kv_heads)
    positions = torch.where(found.valid, found.given.positions.long(), -1)
    sequence = found.sequence
    if found.given.cu_seqlens is not None:  # each token gathers for itself
        q, positions, sequence = (x.transpose(0, 1) for x in (q, positions, sequence))

    reach, oldest = buffers.pool.capacity(found.given), oldest_seen(buffers.window, positions)
    if buffers.window is not None:
        reach = min(reach, buffers.window + positions.shape[1] - 1)
    base = oldest.masked_fill(positions < 0, RING_POSITIONS).amin(1, keepdim=True)

    out = q.new_zeros(*q.shape[:-1], buffers.value_dim)
    total = q.new_zeros(*q.shape[:-1], 1)
    maximum = torch.full_like(total, torch.finfo(dtype).min)
    if query.sinks is not None:
        sinks = rearrange(query.sinks.to(dtype), "(h g) -> h g 1", h=kv_heads)
        maximum = torch.maximum(maximum, sinks)
        total = (sinks - maximum).exp()

    block = min(max(MAX_GATHERED // len(q), SLOT_BLOCKS[0]), SLOT_BLOCKS[1])
    for begin in range(0, reach, block):
        p = base + torch.arange(begin, min(begin + block, reach), device=q.device)
        slots = _slots(buffers.pool, found, sequence[:, :1], p)
        stored = [x.to(dtype) for x in fp8.decode(buffers, slots)]
        k, v = stored[0], stored[-1][..., : buffers.value_dim]
        hidden = (p[:, None] > positions[:, :, None]) | (p[:, None] < oldest[:, :, None])
        v.masked_fill_(hidden.all(1)[:, :, None, None], 0)  # a zero weight doesn't cancel NaN
        scores = einsum(q, k, "b t h g d, b n h d -> b t h g n")
        if query.softcap is not None:
            scores.div_(query.softcap).tanh_().mul_(query.softcap)
        scores.masked_fill_(hidden[:, :, None, None], -torch.inf)
        new_maximum = torch.maximum(maximum, scores.amax(-1, keepdim=True))
        weights, shrink = (scores - new_maximum).exp(), (maximum - new_maximum).exp()
        out = out * shrink + einsum(weights, v, "b t h g n, b n h d -> b t h g d")
        total = total * shrink + weights.sum(-1, keepdim=True)
        maximum = new_maximum
    return out / total


def _store_rows(buffer: Tensor, targets: Tensor, new: Tensor) -> None:
    """A sequence with no target repeats another's write, or if none has one, rewrites row 0."""
    stored = targets >= 0
    numbers = torch.arange(len(targets), device=targets.device)
    writer = numbers.where(stored, stored.int().argmax())
    buffer[targets[writer].clamp(min=0)] = new[writer].where(stored.any(), buffer[:1])


def _advance(step: StateStep) -> tuple[Validated, StateRows]:
    pool, index, progress, _ = step
    found = validate(pool, index)
    start, end, faults = found.start, found.start + found.size, progress_faults(found, progress)
    report(pool, faults)
    targets = found.pages[:, 0].where((found.size > 0) & (faults == 0), -1)[:-1]
    _store_rows(progress.next_positions, targets, end[:-1])
    if progress.last_stamps is not None:
        numbers = torch.arange(len(targets), device=targets.device)
        _store_rows(progress.last_stamps, targets, stamp_of(index, numbers, end[:-1] - 1))
    valid = found.valid & (faults == 0)[found.sequence]
    status = (found.live * torch.where(valid, VALID, REFUSED)).contiguous()
    return found, StateRows(targets.where(start[:-1] > 0, -1), targets, status)


def recur(
    step: StateStep, forward: LinearForward, inputs: LinearInputs, outputs: LinearOutputs
) -> None:
    (_, rows), states = _advance(step), outputs.final_state
    assert states is not None
    initial = gather_states(states, rows.sources)
    final = torch.empty_like(initial)
    inputs = zero_padding(inputs, rows.status)._replace(initial_state=initial)
    forward(inputs, outputs._replace(final_state=final))
    mask_by_status_(outputs.out, rows.status)
    _store_rows(states, rows.targets, final)


def convolve(step: StateStep, history: Tensor, x: Tensor, weight: Tensor, y: Tensor) -> None:
    """Joins all into one row, where each sequence has its history and then its valid tokens."""
    (found, rows), (_, reach, channels) = _advance(step), history.shape
    ends = (found.size[:-1] + reach).cumsum(0)
    first = torch.cat([ends - found.size[:-1], ends.new_zeros(1)])  # each one's first token's place
    spare = len(ends) * reach + found.valid.numel()  # the place of every other token
    places = (first - found.start)[found.sequence] + step.cache_index.positions
    places = places.where(found.valid, spare)
    earlier = torch.arange(-reach, 0, device=x.device)

    joined = history.new_zeros(spare + 1, channels)
    joined[first[:-1, None] + earlier] = gather_states(history[:, None], rows.sources)[:, 0]
    joined[places] = x.to(history.dtype)
    result = convolve_padded(joined[None], weight.to(history.dtype))[0]
    y.copy_(mask_by_status_(result[places - reach], rows.status))
    _store_rows(history, rows.targets, joined[ends[:, None] + earlier])


def screen_kv(pool: Pool, index: Index, ledgers: Sequence[Tensor], refused: Tensor) -> None:
    found = validate(pool, index)
    lacks = torch.stack(
        [lacks_history(x, index, found.pages, found.oldest, found.start) for x in ledgers], 1
    )
    lacks &= found.size[:, None] > 0
    report(pool, lacks.any(1) * Fault.UNWRITTEN.value)
    refused.copy_((lacks | found.refused[:, None])[:-1])


def screen_states(pool: Pool, index: Index, layers: Sequence[Progress], refused: Tensor) -> None:
    found = validate(pool, index)
    faults = torch.stack([progress_faults(found, progress) for progress in layers], 1)
    report(pool, faults.amax(1))
    refused.copy_(((faults > 0) | found.refused[:, None])[:-1])
