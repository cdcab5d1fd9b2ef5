"""Sequence parallelism: each rank holds a slice of time, and starts from the state before it.

A slice's effect on the state is affine, `S ← T S + H`, where H is its own final state from zeros.

Where T is one decay, each entry of S has its own recurrence over the ranks, so each rank solves it
for a shard of the entries. Otherwise T is a matrix, and each rank chains the maps of a shard of the
heads. Either way, what a rank sends doesn't grow with the number of ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from safeops._backend import without_autocast
from safeops._compat.collectives import all_to_all
from safeops._slices import Slice
from safeops.linear.ops import Call

Attend = Callable[[Call], tuple[Tensor, Tensor | None]]  # `api.attend`, which imports this file


def check_across_ranks(call: Call) -> None:
    if call.cu_seqlens is not None and (call.initial_state is not None or call.output_final_state):
        raise NotImplementedError(
            "Packed sequences that are split across ranks have no initial or final states. Leave "
            "those out, or shard by heads."
        )


def attend_across_ranks(
    attend: Attend, call: Call, group: ProcessGroup
) -> tuple[Tensor, Tensor | None]:
    """This rank's out and the final state, for a checked call on this rank's slice of time."""
    if call.cu_seqlens is not None:
        return _attend_packed(attend, call, call.cu_seqlens, group), None
    own = _final_state(attend, call)
    if call.beta is None and (call.log_decay is None or call.log_decay.ndim < 4):
        first, final = _pass_states(attend, call, own, _log_decays(call, own).sum((2, 3)), group)
    else:
        if call.beta is None:
            transition = _diagonal(_log_decays(call, own), own)
        else:
            transition = _transition(attend, call, own)
        always = torch.ones((), dtype=torch.bool, device=own.device)
        first, final = _chain_maps(call, own, transition, always, group)
    out, _ = attend(call._replace(initial_state=first, output_final_state=False))
    return out, final


def _final_state(attend: Attend, call: Call, initial_state: Tensor | None = None) -> Tensor:
    # Only the state is wanted, so any queries will do that keep a denominator from zero.
    alone = call._replace(q=call.k.detach(), initial_state=initial_state, scale=None, eps=1.0)
    _, state = attend(alone._replace(output_final_state=True))
    assert state is not None
    return state


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[2], dtype=like.dtype, device=like.device)


def _transition(attend: Attend, call: Call, own: Tensor) -> Tensor:
    """The delta rule's T: the final state from the identity, with values of zero."""
    zeros = call.v.new_zeros(*call.v.shape[:3], own.shape[2])
    return _final_state(attend, call._replace(v=zeros), _identity(own).repeat(*own.shape[:2], 1, 1))


def _diagonal(log_decays: Tensor, own: Tensor) -> Tensor:
    """T without beta."""
    return log_decays.sum(2).exp()[..., None] * _identity(own)


def _log_decays(call: Call, like: Tensor) -> Tensor:
    """`[batch, heads, time, 1 or key_dim]`, in the state's dtype."""
    log_decay = like.new_zeros(()) if call.log_decay is None else call.log_decay.to(like.dtype)
    if log_decay.ndim < 4:
        log_decay = log_decay[:, None] if call.head_first and log_decay.ndim == 1 else log_decay
        log_decay = log_decay.expand(call.v.shape[:3])[..., None]
    return log_decay if call.head_first else log_decay.transpose(1, 2)


def _along_time(mask: Tensor, x: Tensor, call: Call) -> Tensor:
    """A mask of tokens, to broadcast against x."""
    return mask.view(mask.shape[0], *[1] * (x.ndim - (3 if call.head_first else 2)))


def _only(call: Call, kept: Tensor) -> Call:
    """With zeros for other tokens, whose NaNs would reach one another's gradients."""

    def masked(x: Any) -> Any:
        return x if x is None or x.ndim == 1 else x.where(_along_time(kept, x, call), 0)

    gates = {"log_decay": masked(call.log_decay), "beta": masked(call.beta)}
    return call._replace(k=masked(call.k), v=masked(call.v), **gates)


def _attend_packed(attend: Attend, call: Call, cu_seqlens: Tensor, group: ProcessGroup) -> Tensor:
    """Only a slice's first sequence can come from the rank before, and only its last go on."""
    time, device = 2 if call.head_first else 1, call.v.device
    place = Slice.among(group, call.v.shape[time], device)
    offsets, tokens = place.own_offsets(cu_seqlens), torch.arange(place.length, device=device)
    end, zero = place.start + place.length, offsets.new_zeros(())
    # The sequences that are under way at the slice's two edges.
    enters_until = cu_seqlens.where(cu_seqlens >= place.start, cu_seqlens[-1]).min() - place.start
    leaves_from = cu_seqlens.where(cu_seqlens <= end, 0).max() - place.start
    passes = leaves_from < 0
    enters_until = enters_until.clamp(0, place.length)
    leaves_from = leaves_from.clamp(min=0).minimum(offsets[-1])

    last = _only(call, tokens >= leaves_from)
    last = last._replace(cu_seqlens=torch.stack([zero, leaves_from, offsets[-1]]))
    own = _final_state(attend, last)
    if call.beta is None:
        counted = passes & (tokens < offsets[-1])
        transition = _diagonal(_log_decays(call, own).where(counted[:, None], 0), own)
    else:
        transition = _transition(attend, last, own)[1:]
    first, _ = _chain_maps(call, own[1:], transition, passes, group)

    # A state for every sequence would take memory for all ranks' sequences.
    entering = call._replace(cu_seqlens=torch.stack([zero, enters_until]), initial_state=first)
    is_entering = _along_time((tokens < enters_until) & (offsets[0] == 0), call.v, call)
    return attend(entering)[0].where(is_entering, attend(call._replace(cu_seqlens=offsets))[0])


def _chain_maps(
    call: Call, own: Tensor, transition: Tensor, passes: Tensor, group: ProcessGroup
) -> tuple[Tensor, Tensor | None]:
    """The state before this rank's tokens, and the one after all.

    Unless `passes`, no sequence spans this slice, and so nothing of the state before it is read.
    """
    ranks, columns = group.size(), own.shape[3]
    sent = torch.cat(
        [own, transition.where(passes, 0), passes.to(own.dtype).expand_as(own[..., :1])], 3
    )
    maps = all_to_all(_split_heads(sent, ranks), group)
    states = [torch.zeros_like(maps[0, ..., :columns])]
    if call.initial_state is not None:
        states = [_split_heads(call.initial_state, ranks)[group.rank()]]
    with without_autocast(own.device):
        for step in maps.unbind():
            read = states[-1].where(step[..., -1:] != 0, 0)
            states.append(torch.baddbmm(step[..., :columns], step[..., columns:-1], read))
    return _send_back(call, torch.stack(states), group, lambda x: _join_heads(x, own))


def _pass_states(
    attend: Attend, call: Call, own: Tensor, decay: Tensor, group: ProcessGroup
) -> tuple[Tensor, Tensor | None]:
    """The same, where the transition is `exp(decay)`."""
    ranks = group.size()
    sent = torch.cat([_split(own, ranks), decay.reshape(1, -1, 1).expand(ranks, -1, 1)], 2)
    steps = all_to_all(sent, group)  # [ranks, heads, shard + 1]
    start = torch.zeros_like(steps[0])
    if call.initial_state is not None:
        start = pad(_split(call.initial_state, ranks)[group.rank()], (0, 1))
    steps = torch.cat([start[None], steps]).transpose(0, 1)[:, :, None]

    # It is linear attention itself, with a token for each rank, and keys and queries of 1.
    ones, shards, decays = torch.ones_like(steps[..., :1]), steps[..., :-1], steps[..., -1]
    with without_autocast(own.device):
        states, _ = attend(Call(ones, ones, shards, log_decay=decays, backend="torch"))
    return _send_back(call, states[:, :, 0].transpose(0, 1), group, lambda x: _join(x, own))


def _send_back(
    call: Call, states: Tensor, group: ProcessGroup, join: Callable[[Tensor], Tensor]
) -> tuple[Tensor, Tensor | None]:
    """`states` is this rank's shard of the state before each rank, and then of the last one."""
    if not call.output_final_state:
        return join(all_to_all(states[:-1], group)), None
    both = all_to_all(torch.stack([states[:-1], states[-1].expand_as(states[:-1])], 1), group)
    return join(both[:, 0]), join(both[:, 1])


def _split(state: Tensor, ranks: int) -> Tensor:
    """`[ranks, batch · heads, shard]`, with zeros to fill the last shards."""
    heads, entries = state.shape[0] * state.shape[1], state.shape[2] * state.shape[3]
    shard = (entries + ranks - 1) // ranks
    padded = pad(state.reshape(heads, entries), (0, ranks * shard - entries))
    return padded.reshape(heads, ranks, shard).transpose(0, 1)


def _join(shards: Tensor, like: Tensor) -> Tensor:
    return shards.transpose(0, 1).flatten(1)[:, : like.shape[2] * like.shape[3]].reshape(like.shape)


def _split_heads(state: Tensor, ranks: int) -> Tensor:
    """`[ranks, shard of batch · heads, key_dim, columns]`, likewise."""
    heads = state.shape[0] * state.shape[1]
    shard = (heads + ranks - 1) // ranks
    padded = pad(state.flatten(0, 1), (0, 0, 0, 0, 0, ranks * shard - heads))
    return padded.reshape(ranks, shard, *state.shape[2:])


def _join_heads(shards: Tensor, like: Tensor) -> Tensor:
    return shards.flatten(0, 1)[: like.shape[0] * like.shape[1]].reshape(like.shape)
