"""What a back end is given, and the tensors that it fills. Token tensors may have any strides."""

from typing import NamedTuple

import torch
from torch import Tensor

L2NORM_EPS = 1e-6
PADDING, KEPT, DROPPED = range(3)  # a token's mark; one is dropped if its index is bad


def state_dtype(q: Tensor) -> torch.dtype:
    return torch.float64 if q.dtype == torch.float64 else torch.float32


class Homes(NamedTuple):
    """For a forward pass in place: the initial and the final state are one buffer of rows."""

    sources: Tensor  # [N], each sequence's row, or −1 to start from zeros
    targets: Tensor  # [N], its row, or −1 to store nothing
    marks: Tensor  # [B, T], contiguous


class Problem(NamedTuple):
    q: Tensor  # [B, T, H, K], like k
    k: Tensor
    v: Tensor  # [B, T, HV, V]
    initial_state: Tensor | None  # [N, HV, K, V + normalize], contiguous like every state
    log_decay: Tensor | None  # [B, T, HV]
    cu_seqlens: Tensor | None  # [N + 1], not yet validated unless it is on the CPU
    scale: float
    normalize: bool
    eps: float
    qk_l2norm: bool
    beta: Tensor | None = None  # [B, T, HV], for the delta rule
    homes: Homes | None = None
    systems: Tensor | None = None  # see `delta.systems`: a forward pass fills it for the backward

    @property
    def state_shape(self) -> tuple[int, int, int]:
        """K, V, and the columns of a state."""
        value_dim = self.v.shape[3]
        return self.q.shape[3], value_dim, value_dim + self.normalize

    @property
    def rows(self) -> tuple[Tensor | None, Tensor | None]:
        """The sources and targets, as the kernels take them."""
        return (None, None) if self.homes is None else self.homes[:2]

    @property
    def packed(self) -> int:
        """The number of packed sequences, or 0."""
        return 0 if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1


def gather_states(states: Tensor, sources: Tensor) -> Tensor:
    return states[sources].masked_fill_((sources < 0)[:, None, None, None], 0)


class Outputs(NamedTuple):
    out: Tensor  # like v
    final_state: Tensor | None
    denominator: Tensor | None  # [B, HV, T] and contiguous, with normalize


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    initial_state: Tensor | None
    log_decay: Tensor | None  # [B, T, HV], or [HV] for the sum over all tokens
    beta: Tensor | None = None
