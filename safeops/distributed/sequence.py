"""Sequence parallelism's public function. `safeops.linear.across_ranks` has the method."""

from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from safeops._backend import Backend
from safeops._compat import is_dtensor
from safeops.linear.across_ranks import attend_across_ranks, check_across_ranks
from safeops.linear.api import attend, check_call
from safeops.linear.ops import Call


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
    beta: Tensor | None = None,
    normalize: bool = False,
    eps: float = 1e-10,
    qk_l2norm: bool = False,
    cu_seqlens: Tensor | None = None,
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
        cu_seqlens: Offsets over all ranks' tokens, and the same on every rank.

    Returns:
        This rank's `out`, and the state after the last rank's tokens or None.
    """
    group = process_group(group)
    if any(is_dtensor(x) for x in (q, k, v, initial_state, log_decay, beta, cu_seqlens)):
        raise TypeError(
            "sequence_parallel_linear_attention takes each rank's own tensors, got a DTensor. "
            "Pass DTensors that are sharded by time to linear_attention."
        )
    call = Call(
        q,
        k,
        v,
        initial_state=initial_state,
        log_decay=log_decay,
        beta=beta,
        cu_seqlens=cu_seqlens,
        scale=scale,
        eps=eps,
        output_final_state=output_final_state,
        normalize=normalize,
        qk_l2norm=qk_l2norm,
        head_first=head_first,
        backend=backend,
    )
    check_call(call)  # before any exchange, which would hang if only one rank raised
    check_across_ranks(call)
    return attend_across_ranks(attend, call, group)


def process_group(group: ProcessGroup | DeviceMesh) -> ProcessGroup:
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
