"""Additive linear attention over a sequence of which each rank holds a slice.

A slice's effect on the state is `S ← exp(D) · S + X`, where D is the sum of its log decays and X
its own final state. Each entry of S has that recurrence over the ranks, so each rank solves it for
a piece of the entries. What a rank sends then doesn't grow with their number.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.functional import pad

from safeops._backend import Backend, without_autocast
from safeops._compat import is_dtensor
from safeops._compat.collectives import all_to_all
from safeops.linear.api import check_arguments, linear_attention


def sequence_parallel_linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: ProcessGroup | DeviceMesh,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    log_decay: Tensor | None = None,
    normalize: bool = False,
    eps: float = 1e-10,
    qk_l2norm: bool = False,
    head_first: bool = False,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor | None]:
    """`linear_attention` of the ranks' tokens, joined along time in the order of the ranks.

    Every rank calls it, with the same sizes but for time, and every rank runs its backward pass.
    The gradients are those of the sum of the ranks' losses.

    Args:
        group: A process group, or a mesh of one dimension.
        initial_state: Before the first rank's tokens, and the same on every rank. Each gets a part
            of its gradient, as of a `log_decay` for each head.

    Returns:
        This rank's `out`, and the state after the last rank's tokens or None.
    """
    group = _process_group(group)
    if any(is_dtensor(x) for x in (q, k, v, initial_state, log_decay)):
        raise TypeError(
            "sequence_parallel_linear_attention takes each rank's own tensors, got a DTensor. "
            "Pass DTensors that are sharded by time to linear_attention."
        )
    options: dict[str, Any] = {"log_decay": log_decay, "normalize": normalize, "backend": backend}
    options["head_first"] = head_first
    check_arguments(q, k, v, scale=scale, initial_state=initial_state, eps=eps, **options)
    options["qk_l2norm"] = qk_l2norm

    # Only the state is wanted, so any queries will do that keep a denominator from zero.
    _, own = linear_attention(k.detach(), k, v, output_final_state=True, eps=1.0, **options)
    assert own is not None
    decay, time = own.new_zeros(own.shape[:2]), 2 if head_first else 1
    if log_decay is not None:
        if log_decay.ndim == 1:
            log_decay = log_decay[:, None] if head_first else log_decay
        decay = log_decay.to(own.dtype).expand(v.shape[:3]).sum(time)
    first, final = _carry(own, decay, initial_state, bool(output_final_state), group)
    return linear_attention(q, k, v, initial_state=first, scale=scale, eps=eps, **options)[0], final


def _process_group(group: ProcessGroup | DeviceMesh) -> ProcessGroup:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(
                f"group must be a mesh of one dimension, got {group.ndim}. Pass mesh['name']."
            )
        return group.get_group()
    if not isinstance(group, ProcessGroup):
        raise TypeError(
            f"group must be a ProcessGroup or a DeviceMesh, got {type(group).__name__}. "
            "For all ranks, pass torch.distributed.group.WORLD."
        )
    return group


def _carry(
    own: Tensor, decay: Tensor, initial: Tensor | None, with_final: bool, group: ProcessGroup
) -> tuple[Tensor, Tensor | None]:
    """The state before this rank's tokens, and the one after all."""
    ranks = group.size()
    sent = torch.cat([_split(own, ranks), decay.reshape(1, -1, 1).expand(ranks, -1, 1)], 2)
    steps = all_to_all(sent, group)  # [ranks, heads, piece + 1]
    start = torch.zeros_like(steps[0])
    if initial is not None:
        start = pad(_split(initial, ranks)[group.rank()], (0, 1))
    steps = torch.cat([start[None], steps]).transpose(0, 1)[:, :, None]

    # It is linear attention itself, with a token for each rank, and keys and queries of 1.
    ones, pieces, decays = torch.ones_like(steps[..., :1]), steps[..., :-1], steps[..., -1]
    with without_autocast(own.device):
        states, _ = linear_attention(ones, ones, pieces, log_decay=decays, backend="torch")
    states = states[:, :, 0].transpose(0, 1)  # [ranks + 1, heads, piece]
    if not with_final:
        return _join(all_to_all(states[:-1], group), own), None
    both = all_to_all(torch.stack([states[:-1], states[-1].expand_as(states[:-1])], 1), group)
    return _join(both[:, 0], own), _join(both[:, 1], own)


def _split(state: Tensor, ranks: int) -> Tensor:
    """`[ranks, batch · heads, piece]`, with zeros to fill the last pieces."""
    heads, entries = state.shape[0] * state.shape[1], state.shape[2] * state.shape[3]
    piece = (entries + ranks - 1) // ranks
    padded = pad(state.reshape(heads, entries), (0, ranks * piece - entries))
    return padded.reshape(heads, ranks, piece).transpose(0, 1)


def _join(pieces: Tensor, like: Tensor) -> Tensor:
    return pieces.transpose(0, 1).flatten(1)[:, : like.shape[2] * like.shape[3]].reshape(like.shape)
