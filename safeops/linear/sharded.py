"""Linear attention across ranks: sequence parallelism, and the rules for DTensors.

In sequence parallelism each rank holds a slice of time. A slice's effect on the state is
`S ← exp(D) · S + X`, where D is the sum of its log decays and X its own final state. Each entry of
S has that recurrence over the ranks, so each rank solves it for a shard of the entries. What a rank
sends then doesn't grow with the number of ranks.

The DTensor rules wrap the op instead of being registered on it, so that a user needs no import to
get them, and a rule may communicate.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.nn.functional import pad

from safeops._backend import without_autocast
from safeops._compat.collectives import all_to_all
from safeops.linear.ops import Call, state_shape

Attend = Callable[[Call], tuple[Tensor, Tensor | None]]  # `api.attend`, which imports this file
_SHARDED = ("q", "k", "v", "initial_state", "log_decay", "beta")


def attend_across_ranks(
    attend: Attend, call: Call, group: ProcessGroup
) -> tuple[Tensor, Tensor | None]:
    """This rank's out and the final state, for a checked call on this rank's slice of time."""
    # Only the state is wanted, so any queries will do that keep a denominator from zero.
    alone = call._replace(q=call.k.detach(), initial_state=None, scale=None, eps=1.0)
    _, own = attend(alone._replace(output_final_state=True))
    assert own is not None
    decay = own.new_zeros(own.shape[:2])
    if (log_decay := call.log_decay) is not None:
        if log_decay.ndim == 1 and call.head_first:
            log_decay = log_decay[:, None]
        decay = log_decay.to(own.dtype).expand(call.v.shape[:3]).sum(2 if call.head_first else 1)
    first, final = _pass_states(attend, call, own, decay, group)
    out, _ = attend(call._replace(initial_state=first, output_final_state=False))
    return out, final


def _pass_states(
    attend: Attend, call: Call, own: Tensor, decay: Tensor, group: ProcessGroup
) -> tuple[Tensor, Tensor | None]:
    """The state before this rank's tokens, and the one after all."""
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
    states = states[:, :, 0].transpose(0, 1)  # [ranks + 1, heads, shard]
    if not call.output_final_state:
        return _join(all_to_all(states[:-1], group), own), None
    both = all_to_all(torch.stack([states[:-1], states[-1].expand_as(states[:-1])], 1), group)
    return _join(both[:, 0], own), _join(both[:, 1], own)


def _split(state: Tensor, ranks: int) -> Tensor:
    """`[ranks, batch · heads, shard]`, with zeros to fill the last shards."""
    heads, entries = state.shape[0] * state.shape[1], state.shape[2] * state.shape[3]
    shard = (entries + ranks - 1) // ranks
    padded = pad(state.reshape(heads, entries), (0, ranks * shard - entries))
    return padded.reshape(heads, ranks, shard).transpose(0, 1)


def _join(shards: Tensor, like: Tensor) -> Tensor:
    return shards.transpose(0, 1).flatten(1)[:, : like.shape[2] * like.shape[3]].reshape(like.shape)


class _Rule(NamedTuple):
    """Where tensors lie, along one dimension of the mesh."""

    tokens: Placement
    state: Placement
    per_head: Placement

    def place(self, name: str, x: Tensor) -> Placement:
        if name == "initial_state":
            return self.state
        return self.per_head if x.ndim == 1 else self.tokens


def _choose(placements: list[Placement], time: int) -> _Rule:
    """By the first of q, k and v that is sharded in a way that we can keep."""
    for placement in placements:
        if type(placement) is Shard and placement.dim == 0:
            return _Rule(placement, Shard(0), Replicate())
        if type(placement) is Shard and placement.dim == time:
            return _Rule(placement, Replicate(), Replicate())
        if type(placement) is Shard and placement.dim < 3:
            return _Rule(placement, Shard(1), Shard(0))
    return _Rule(Replicate(), Replicate(), Replicate())


def _check_meshes(tensors: dict[str, Any]) -> None:
    for name, x in tensors.items():
        if x is not None and not isinstance(x, DTensor):
            raise TypeError(
                f"{name} must be a DTensor like the other inputs, got a plain tensor. "
                "Wrap it with distribute_tensor or DTensor.from_local."
            )
        if x is not None and x.device_mesh != tensors["q"].device_mesh:
            raise ValueError(f"{name} must be on q's mesh. Distribute all inputs over one.")


def _check_rules(rules: list[_Rule], call: Call, mesh: DeviceMesh, time: int) -> None:
    q, v, packed = call.q, call.v, call.cu_seqlens is not None
    ranks = [1, 1, 1]  # that share each axis
    for n, rule in enumerate(rules):
        if isinstance(rule.tokens, Shard):
            ranks[rule.tokens.dim] *= mesh.size(n)
    head, by_heads = 3 - time, f"Redistribute q, k and v to Shard({3 - time}), by heads."
    if q.shape[head] % ranks[head] and q.shape[head] != v.shape[head]:
        raise ValueError(
            f"With grouped value heads, q's {q.shape[head]} heads must divide evenly among the "
            f"{ranks[head]} ranks. Repeat q's and k's heads, or shard the batch."
        )
    if packed and ranks[0] > 1:
        raise ValueError(f"With cu_seqlens there is no batch to shard. {by_heads}")
    by_time = [rule for rule in rules if rule.tokens.is_shard(time)]
    if len(by_time) > 1:
        raise ValueError("Time can be sharded over one dimension of the mesh. Flatten the mesh.")
    if by_time and call.beta is not None:
        raise NotImplementedError(f"The delta rule can't be sharded by time. {by_heads}")
    if by_time and packed:
        raise NotImplementedError(
            "cu_seqlens can't be sharded by time. To keep documents apart, set log_decay to -inf "
            "at each one's first token."
        )


def _to_local(name: str, x: DTensor, rules: list[_Rule]) -> Tensor:
    """Ranks that hold all of x, but only some tokens, each find a part of its gradient."""
    placements = [rule.place(name, x) for rule in rules]
    gradient = [
        Partial() if placement.is_replicate() and rule.tokens.is_shard() else placement
        for placement, rule in zip(placements, rules, strict=True)
    ]
    local: Tensor = x.redistribute(placements=placements).to_local(grad_placements=gradient)
    return local


def _from_local(x: Tensor, mesh: DeviceMesh, placements: list[Placement], shape: Any) -> Tensor:
    """The shards may be uneven, so the whole's shape must be given."""
    _, b, c, d = shape
    strides = b * c * d, c * d, d, 1
    return DTensor.from_local(x.contiguous(), mesh, placements, shape=shape, stride=strides)


def attend_dtensors(attend: Attend, call: Call) -> tuple[Tensor, Tensor | None]:
    """The call has been checked, in its whole shapes."""
    tensors: dict[str, Any] = {name: getattr(call, name) for name in _SHARDED}
    decay = call.log_decay
    constant = type(decay) is Tensor and decay.ndim == 1 and not decay.requires_grad
    if constant and isinstance(call.q, DTensor):  # such as retention's
        tensors["log_decay"] = DTensor.from_local(tensors["log_decay"], call.q.device_mesh)
    _check_meshes(tensors)
    mesh, time = tensors["q"].device_mesh, 2 if call.head_first else 1
    rules = [_choose([tensors[x].placements[n] for x in "qkv"], time) for n in range(mesh.ndim)]
    _check_rules(rules, call, mesh, time)

    local: dict[str, Any] = {
        name: _to_local(name, x, rules) for name, x in tensors.items() if x is not None
    }
    if isinstance(call.cu_seqlens, DTensor):
        local["cu_seqlens"] = call.cu_seqlens.full_tensor()
    by_time = [n for n, rule in enumerate(rules) if rule.tokens.is_shard(time)]
    if by_time:
        group = mesh.get_group(by_time[0])
        out, state = attend_across_ranks(attend, call._replace(**local), group)
        if state is not None:  # every rank gets its whole gradient, which must count once
            first = torch.full((), group.rank() == 0, device=state.device)
            state = torch.where(first, state, state.detach())
    else:
        out, state = attend(call._replace(**local))
    if state is not None:
        shape = torch.Size(state_shape(call))
        state = _from_local(state, mesh, [rule.state for rule in rules], shape)
    return _from_local(out, mesh, [rule.tokens for rule in rules], call.v.shape), state
