"""Where a tensor's values lie in memory."""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from safeops._compat.graphs import is_transformed
from safeops._compat.pytrees import tree_flatten

_PIECE = 2**24  # elements


def is_plain(x: object) -> TypeGuard[Tensor]:
    """Whether it is a tensor whose values are just those in its storage."""
    if not isinstance(x, Tensor) or type(x) not in (Tensor, nn.Parameter) or is_transformed(x):
        return False
    return x.layout == torch.strided and not (x.is_meta or x.is_nested or x.is_quantized)


def plain_tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_flatten(tree)[0] if is_plain(x)]


def bytes_of(x: Tensor) -> Tensor:
    """All of its storage."""
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


def bytes_spanned(x: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    first = int(x.storage_offset())
    return range(first * x.itemsize, (first + last + 1) * x.itemsize)


def pieces(x: Tensor) -> Sequence[Tensor]:
    """Views that cover x, so that temporaries stay small even for a language model's logits."""
    if x.numel() <= _PIECE or not is_plain(x):
        return [x]
    rows = x.split(max(1, _PIECE * len(x) // x.numel()))
    return rows if len(rows[0]) > 1 else [y for row in x for y in pieces(row)]


def overlap(a: object, b: object) -> bool:
    if not (is_plain(a) and is_plain(b) and a.numel() and b.numel()):
        return False
    one, other = bytes_spanned(a), bytes_spanned(b)
    meet = one.start < other.stop and other.start < one.stop
    return meet and a.untyped_storage() is b.untyped_storage()
