"""Checks of the tensors that every machine takes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from safeops._checks import check_device, check_tensor

TOKEN_DTYPES = (
    *(torch.int64, torch.int32, torch.int16, torch.int8),
    *(torch.uint64, torch.uint32, torch.uint16, torch.uint8),
)


def check_tokens(tokens: Tensor) -> None:
    check_tensor("tokens", tokens, TOKEN_DTYPES)
    if tokens.ndim not in (1, 2):
        raise ValueError(f"tokens must be [batch, time] or [time], got {list(tokens.shape)}.")


def as_flags(
    name: str, flags: Tensor | None, tokens: Tensor, dtypes: Sequence[torch.dtype] = (torch.bool,)
) -> Tensor | None:
    """One bool for each token. Integers might be ids of documents rather than flags."""
    if flags is None:
        return None
    check_tensor(name, flags, dtypes)
    check_device(name, flags, "tokens", tokens.device)
    if flags.shape != tokens.shape:
        raise ValueError(
            f"{name} must be {list(tokens.shape)} like tokens, got {list(flags.shape)}."
        )
    return flags.bool()


def as_mask(name: str, mask: Tensor | None, tokens: Tensor) -> Tensor | None:
    """Tokenizers give masks as integers."""
    return as_flags(name, mask, tokens, (torch.bool, *TOKEN_DTYPES))
