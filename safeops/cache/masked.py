"""The PyTorch path on CUDA, for what the kernels don't cover.

Learning the live length would sync with the host and break CUDA graphs, so this path masks where
`sliced` slices. Its time follows a sequence's capacity, or the window if there is one.
"""

from operator import itemgetter

import torch
from einops import einsum, rearrange
from torch import Tensor

from safeops.cache import ledger_device
from safeops.cache.entries import decode, encode
from safeops.cache.screen import Screened, oldest_seen, record_faults, screen
from safeops_kernels.cache.formats import Fault
from safeops_kernels.cache.problem import RING_POSITIONS, STAMPS, Index, Scoring, Store, capacity

SLOT_BLOCKS = 16, 512  # the fewest and the most that a sequence takes at a time
MAX_GATHERED = 2**16  # slots, over all sequences

locate = screen


def refusals(store: Store, index: Index, ledgers: list[Tensor]) -> Tensor:
    found = screen(store, index, written=False)
    span = found.homes, oldest_seen(store, found.start), found.start
    lacks = torch.stack([ledger_device.lacks_history(x, index, *span) for x in ledgers], 1)
    lacks &= found.size[:, None] > 0
    record_faults(store, lacks.any(1) * Fault.UNWRITTEN.value)
    return (lacks | found.refused[:, None])[:-1]


def _place(store: Store, screened: Screened, sequence: Tensor, p: Tensor) -> tuple[Tensor, Tensor]:
    """The (row or page, slot) of positions, which are forced into range."""
    slots = store.keys.shape[1]
    return screened.homes[sequence, (p // slots).clamp(0, screened.homes.shape[1] - 1)], p % slots


def write(store: Store, screened: Screened, k: Tensor, v: Tensor) -> Screened:
    positions, kept = screened.given.positions, screened.kept.flatten()
    # Shapes can't depend on values, so every token writes. A dropped one repeats a kept one's
    # write; if none is kept, they all write back what one slot already holds.
    source = torch.where(kept, torch.arange(len(kept), device=kept.device), kept.int().argmax())
    tokens = source // positions.shape[1], source % positions.shape[1]
    owner, position, any_kept = screened.sequence[tokens], positions[tokens].long(), kept.any()
    place = _place(store, screened, owner, position)
    pairs = encode(store, k, v)
    if store.held is not None:
        pairs.append((store.held, positions.long() + 1))
    if store.ledger is not None:
        stamps = ledger_device.stamp_of(screened.given, screened.sequence, positions)
        pairs.append((store.ledger[:, STAMPS:], stamps))
    for buffer, new in pairs:
        buffer[place] = torch.where(any_kept, new[tokens], buffer[place])
    if store.ledger is not None:
        spans = screened.homes, screened.start, screened.start + screened.size
        paged = screened.given.page_table is not None
        ledger_device.record(store.ledger, spans, (owner, position, any_kept), paged=paged)
    return screened


def attend(store: Store, screened: Screened, q: Tensor, scoring: Scoring) -> Tensor:
    scale, softcap, sinks = scoring
    dtype, kv_heads = torch.promote_types(q.dtype, torch.float32), store.keys.shape[2]
    query = rearrange(q.to(dtype) * scale, "b t (h g) d -> b t h g d", h=kv_heads)
    positions = torch.where(screened.kept, screened.given.positions.long(), -1)
    sequence = screened.sequence
    if screened.given.cu_seqlens is not None:  # each token gathers for itself
        query, positions, sequence = (x.transpose(0, 1) for x in (query, positions, sequence))

    reach, oldest = capacity(store, screened.given), torch.zeros_like(positions)
    if store.window is not None:
        reach = min(reach, store.window + positions.shape[1] - 1)
        oldest = (positions - store.window + 1).clamp(min=0)
    base = oldest.masked_fill(positions < 0, RING_POSITIONS).amin(1, keepdim=True)

    out = torch.zeros_like(query)
    total = query.new_zeros(*query.shape[:-1], 1)
    maximum = torch.full_like(total, torch.finfo(dtype).min)
    if sinks is not None:
        sinks = rearrange(sinks.to(dtype), "(h g) -> h g 1", h=kv_heads)
        maximum = torch.maximum(maximum, sinks)
        total = (sinks - maximum).exp()

    block = min(max(MAX_GATHERED // len(query), SLOT_BLOCKS[0]), SLOT_BLOCKS[1])
    for begin in range(0, reach, block):
        p = base + torch.arange(begin, min(begin + block, reach), device=q.device)
        read = itemgetter(_place(store, screened, sequence[:, :1], p))
        k, v = (x.to(dtype) for x in decode(store, read))
        hidden = (p[:, None] > positions[:, :, None]) | (p[:, None] < oldest[:, :, None])
        v.masked_fill_(hidden.all(1)[:, :, None, None], 0)  # a zero weight doesn't cancel NaN
        scores = einsum(query, k, "b t h g d, b n h d -> b t h g n")
        if softcap is not None:
            scores.div_(softcap).tanh_().mul_(softcap)
        scores.masked_fill_(hidden[:, :, None, None], -torch.inf)
        new_maximum = torch.maximum(maximum, scores.amax(-1, keepdim=True))
        weights, shrink = (scores - new_maximum).exp(), (maximum - new_maximum).exp()
        out = out * shrink + einsum(weights, v, "b t h g n, b n h d -> b t h g d")
        total = total * shrink + weights.sum(-1, keepdim=True)
        maximum = new_maximum

    out = q.new_empty(q.shape).copy_((out / total).reshape(q.shape))
    out.masked_fill_(~screened.kept[:, :, None, None], torch.nan)
    return out.masked_fill_(~screened.live[:, :, None, None], 0)
