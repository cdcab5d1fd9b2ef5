"""Varlen (packed) sequences in PyTorch: validating `cu_seqlens`, and placing each token.

The kernels' counterpart is `safeops_kernels.common.varlen`.
"""

import torch
from torch import Tensor

from safeops._checks import INDEX_DTYPES, check_device, check_tensor


def check_cu_seqlens(cu_seqlens: Tensor, batch: int, owner: str, device: torch.device) -> None:
    """Check the dtype, device and shape. It reads no values, so it traces."""
    check_tensor("cu_seqlens", cu_seqlens, INDEX_DTYPES)
    check_device("cu_seqlens", cu_seqlens, owner, device)
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(
            f"cu_seqlens must be [sequences + 1], got {list(cu_seqlens.shape)}. "
            "For sequences of 3 and 5 tokens, pass [0, 3, 8]."
        )
    if batch != 1:
        raise ValueError(
            f"With cu_seqlens the batch size must be 1, got {batch}. "
            "Join the sequences along the time axis."
        )


def are_bad_offsets(cu_seqlens: Tensor, length: int | Tensor) -> Tensor:
    """True unless the offsets start at 0, never fall and end within `length`. It doesn't sync."""
    offsets = cu_seqlens.long()
    return (offsets[0] != 0) | (offsets[-1] > length) | (offsets[1:] < offsets[:-1]).any()


def describe_bad_offsets(cu_seqlens: Tensor, length: int) -> str | None:
    """What is wrong with the offsets, or None. It syncs on CUDA, and only ops may call it."""
    if not are_bad_offsets(cu_seqlens, length):
        return None
    if cu_seqlens[0] != 0:
        return f"it starts at {cu_seqlens[0].item()}"
    if len(falls := (cu_seqlens[1:] < cu_seqlens[:-1]).nonzero()):
        place = int(falls[0])
        return f"entries {place} and {place + 1} are {cu_seqlens[place : place + 2].tolist()}"
    return f"it ends at {cu_seqlens[-1].item()}"


def check_offsets(cu_seqlens: Tensor, length: int) -> None:
    """Validate the values of `cu_seqlens`. It syncs on CUDA."""
    if (fault := describe_bad_offsets(cu_seqlens, length)) is not None:
        raise ValueError(
            f"cu_seqlens must start at 0, never fall, and end at or before time = {length}, but "
            f"{fault}. For sequences of 3 and 5 tokens, pass [0, 3, 8]."
        )


def sequence_ids(cu_seqlens: Tensor, length: int) -> Tensor:
    """`[length]`, each token's sequence. Tokens past the last offset count as one more."""
    tokens = torch.arange(length, device=cu_seqlens.device)
    return (torch.searchsorted(cu_seqlens.long().contiguous(), tokens, right=True) - 1).clamp(min=0)


def positions_in(x: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """`[time]`: each token's position in its sequence, for an x of `[batch, time, ...]`."""
    tokens = torch.arange(x.shape[1], device=x.device)
    if cu_seqlens is None:
        return tokens
    starts = cu_seqlens.long()[sequence_ids(cu_seqlens, x.shape[1])]
    return tokens - starts.clamp(min=0).minimum(tokens)
