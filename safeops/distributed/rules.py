"""`linear_attention` of DTensors: where each argument goes, and each result and gradient lies.

These rules wrap the op instead of being registered on it, so that no import is needed to get them,
and a rule may communicate.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from safeops.distributed.sequence import sequence_parallel_linear_attention
from safeops.linear.api import linear_attention
from safeops.linear.ops import state_shape


class _Rule(NamedTuple):
    """For one dimension of the mesh."""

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


def _check_rules(
    rules: list[_Rule], q: DTensor, v: Tensor, time: int, delta: bool, packed: bool
) -> None:
    ranks = [1, 1, 1]  # that share each axis
    for n, rule in enumerate(rules):
        if isinstance(rule.tokens, Shard):
            ranks[rule.tokens.dim] *= q.device_mesh.size(n)
    head, by_heads = 3 - time, f"Redistribute q, k and v to Shard({3 - time}), by heads."
    if q.shape[head] % ranks[head] and q.shape[head] != v.shape[head]:
        raise ValueError(
            f"With grouped value heads, q's {q.shape[head]} heads must divide evenly among the "
            f"{ranks[head]} ranks. Repeat q's and k's heads, or shard the batch."
        )
    if packed and ranks[0] > 1:
        raise ValueError(f"With cu_seqlens there is no batch to shard. {by_heads}")
    cuts = [rule for rule in rules if rule.tokens.is_shard(time)]
    if len(cuts) > 1:
        raise ValueError("Time can be sharded over one dimension of the mesh. Flatten the mesh.")
    if cuts and delta:
        raise NotImplementedError(f"The delta rule can't be sharded by time. {by_heads}")
    if cuts and packed:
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


def sharded_linear_attention(
    tensors: dict[str, Any], cu_seqlens: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """The arguments have been checked, in their whole shapes."""
    q, k, v, decay = (tensors[name] for name in ("q", "k", "v", "log_decay"))
    constant = type(decay) is Tensor and decay.ndim == 1 and not decay.requires_grad
    if constant and isinstance(q, DTensor):  # such as retention's
        tensors = tensors | {"log_decay": DTensor.from_local(decay, q.device_mesh)}
    _check_meshes(tensors)
    mesh, time = q.device_mesh, 2 if options["head_first"] else 1
    rules = [_choose([x.placements[n] for x in (q, k, v)], time) for n in range(mesh.ndim)]
    _check_rules(rules, q, v, time, tensors["beta"] is not None, cu_seqlens is not None)
    shape = torch.Size(state_shape(q, v, options["head_first"], options["normalize"], cu_seqlens))

    local: dict[str, Any] = {
        name: _to_local(name, x, rules) for name, x in tensors.items() if x is not None
    }
    cuts = [n for n, rule in enumerate(rules) if rule.tokens.is_shard(time)]
    if cuts:
        group = mesh.get_group(cuts[0])
        out, state = sequence_parallel_linear_attention(**local, group=group, **options)
        if state is not None:  # every rank gets its whole gradient, which must count once
            first = torch.full((), group.rank() == 0, device=state.device)
            state = torch.where(first, state, state.detach())
    else:
        offsets = cu_seqlens.full_tensor() if isinstance(cu_seqlens, DTensor) else cu_seqlens
        out, state = linear_attention(**local, cu_seqlens=offsets, **options)
    if state is not None:
        state = _from_local(state, mesh, [rule.state for rule in rules], shape)
    return _from_local(out, mesh, [rule.tokens for rule in rules], v.shape), state
