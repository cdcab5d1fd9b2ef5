"""The rules for DTensors.

They wrap the op instead of being registered on it, so that a user needs no import to
get them, and a rule may communicate.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from safeops.linear.across_ranks import Attend, attend_across_ranks, check_across_ranks
from safeops.linear.ops import Call, state_shape

_SHARDED = ("q", "k", "v", "initial_state", "log_decay", "beta")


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
    if by_time:
        check_across_ranks(call)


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
