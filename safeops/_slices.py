"""Where one rank's slice of time lies among all ranks' tokens. Nothing here syncs on CUDA."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from safeops._compat.collectives import all_to_all
from safeops._varlen import are_bad_offsets, check_offsets


def gather(x: Tensor, group: ProcessGroup) -> Tensor:
    """`[ranks, ...]`: every rank's x, with gradients."""
    return all_to_all(x.expand(group.size(), *x.shape), group)


class Slice(NamedTuple):
    start: Tensor
    length: int
    ends: Tensor  # [ranks], of every rank's slice

    @classmethod
    def among(cls, group: ProcessGroup, length: int, device: torch.device) -> "Slice":
        """Slices may differ in length, so the ranks tell each other."""
        ends = gather(torch.full((), length, device=device), group).cumsum(0)
        return cls(ends[group.rank()] - length, length, ends)

    def own_offsets(self, cu_seqlens: Tensor, before: int = 0) -> Tensor:
        """Offsets over all ranks' tokens, as those of this slice and so many tokens before it.

        Sequences elsewhere are empty. If the given offsets are bad, so are these.
        """
        if cu_seqlens.is_cpu and not torch.compiler.is_compiling():
            check_offsets(cu_seqlens, int(self.ends[-1]))
        own = (cu_seqlens - self.start + before).clamp(0, self.length + before)
        own = torch.cat([torch.zeros_like(own[:1]), own[1:]])
        return own.masked_fill(are_bad_offsets(cu_seqlens, self.ends[-1]), -1)
